//! Waiting for answers, with deadlines, and putting failures into words.

use std::{error::Error, time::Duration};

use reqwest::{RequestBuilder, Response, header::HeaderValue};
use sandboxd_proto::{Failure, Reason, Result};

const SILENCE: Duration = Duration::from_secs(120);

/// Sends a request that has no large body.
pub async fn send(request: RequestBuilder) -> Result<Response> {
    tokio::time::timeout(SILENCE, request.send())
        .await
        .map_err(|_| silent())?
        .map_err(failure)
}

/// The next piece of a body.
pub async fn piece(response: &mut Response) -> Result<Option<bytes::Bytes>> {
    tokio::time::timeout(SILENCE, response.chunk())
        .await
        .map_err(|_| silent())?
        .map_err(failure)
}

/// As much of a body as `limit` allows.
pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(piece) = piece(&mut response).await?.filter(|_| body.len() < limit) {
        body.extend_from_slice(&piece);
    }
    Ok(body)
}

/// Refuses one that is longer than `limit`, a whole number of mebibytes.
pub async fn whole_body(response: Response, limit: usize) -> Result<Vec<u8>> {
    Some(body(response, limit + 1).await?)
        .filter(|body| body.len() <= limit)
        .ok_or_else(|| {
            Reason::LimitExceeded
                .because(format!("the answer is larger than {} MiB", limit >> 20))
                .hint("ask for less")
        })
}

/// How long the server asks to be left alone.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let number = |name, unit: f64| {
        Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? * unit).ok()
    };
    let date = || {
        jiff::fmt::rfc2822::DateTimeParser::new()
            .parse_timestamp(header("retry-after")?)
            .ok()
    };
    let until = || {
        date()?
            .duration_since(jiff::Timestamp::now())
            .try_into()
            .ok()
    };
    number("retry-after-ms", 0.001)
        .or_else(|| number("retry-after", 1.0))
        .or_else(until)
}

fn silent() -> Failure {
    Reason::Unavailable
        .because("the server stopped answering")
        .hint("try again")
}

/// It names only the origin: the rest of an address may be a signature.
pub fn failure(error: reqwest::Error) -> Failure {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes
        .filter_map(|cause| cause.downcast_ref::<Failure>())
        .next()
        .cloned()
        .unwrap_or_else(|| {
            let host = error.url().map_or("the server".to_owned(), |url| {
                url.origin().ascii_serialization()
            });
            let (reason, cause, hint) = match cause(&error.without_url()) {
                cause if cause.ends_with("proxy authorization required") => {
                    return proxy_refusal(407);
                }
                cause if cause == "tunnel error: unsuccessful" => return proxy_refusal(403),
                cause if cause.contains("UnknownIssuer") => (
                    Reason::Rejected,
                    "no known authority vouches for its certificate".into(),
                    "the operator can add one with network.ca_file",
                ),
                // The library's words would repeat the names in it, which are the server's to choose.
                cause if cause.contains("invalid peer certificate") => (
                    Reason::Rejected,
                    "its certificate has expired, or is not for that name".into(),
                    "check the address",
                ),
                cause => (Reason::Unavailable, cause, "try again"),
            };
            reason
                .because(format!("cannot reach {host}: {cause}"))
                .hint(hint)
        })
}

pub fn proxy_refusal(status: u16) -> Failure {
    match status {
        407 => Reason::Unauthorized
            .because("the upstream proxy wants a valid password")
            .hint("the operator can give one with network.upstream_proxy_auth"),
        _ => Reason::Rejected
            .because("the upstream proxy refused that host, or cannot reach it")
            .hint("check the name, or ask whoever runs the proxy"),
    }
}

pub fn cause(error: &dyn Error) -> String {
    std::iter::successors(error.source(), |cause| (*cause).source())
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

/// A header that no log of the HTTP client shows.
pub fn sensitive(value: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::from_str(value).map_err(|_| {
        Reason::Setup
            .because("the credential holds a line break or another character that no header can")
            .hint("set the secret again")
    })?;
    header.set_sensitive(true);
    Ok(header)
}
