//! Waiting for answers, with deadlines, and putting failures into words.

use std::{error::Error, time::Duration};

use reqwest::{RequestBuilder, Response, header::HeaderValue};
use sandboxd_proto::{Failure, Reason, Result};

const SILENCE: Duration = Duration::from_secs(120);

/// Sends a request that has no large body.
pub(crate) async fn send(request: RequestBuilder) -> Result<Response> {
    tokio::time::timeout(SILENCE, request.send()).await.map_err(|_| silent())?.map_err(failure)
}

/// The next piece of a body.
pub(crate) async fn piece(response: &mut Response) -> Result<Option<bytes::Bytes>> {
    tokio::time::timeout(SILENCE, response.chunk()).await.map_err(|_| silent())?.map_err(failure)
}

/// As much of a body as `limit` allows.
pub(crate) async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(piece) = piece(&mut response).await?.filter(|_| body.len() < limit) {
        body.extend_from_slice(&piece);
    }
    Ok(body)
}

fn silent() -> Failure {
    Reason::Unavailable.because("the server stopped answering").hint("try again")
}

/// It names only the origin: the rest of an address may be a signature.
pub(crate) fn failure(error: reqwest::Error) -> Failure {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.filter_map(|cause| cause.downcast_ref::<Failure>()).next().cloned().unwrap_or_else(|| {
        let host = error.url().map_or("the server".to_owned(), |url| url.origin().ascii_serialization());
        Reason::Unavailable.because(format!("cannot reach {host}: {}", cause(&error.without_url()))).hint("try again")
    })
}

pub(super) fn cause(error: &dyn Error) -> String {
    std::iter::successors(error.source(), |cause| (*cause).source())
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// A header that no log of the HTTP client shows.
pub(crate) fn sensitive(value: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::from_str(value).map_err(|_| {
        Reason::Setup
            .because("the credential holds a line break or another character that no header can")
            .hint("set the secret again")
    })?;
    header.set_sensitive(true);
    Ok(header)
}
