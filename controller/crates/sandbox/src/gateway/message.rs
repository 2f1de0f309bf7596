//! What changes in an HTTP message on its way through.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Response, header};
use reqwest::Body;
use sandboxctl_host::secrets::{Redactor, StreamMasker};
use sandboxd_proto::{Reason, Result};

/// The headers that are about the message, and not about one connection.
pub(super) fn end_to_end(mut headers: HeaderMap) -> HeaderMap {
    let named = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.to_str().unwrap_or_default().split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_owned()).collect();
    let own = [
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    for name in named.iter().map(String::as_str).chain(own) {
        headers.remove(name);
    }
    headers
}

/// Its answer is the request, with every credential. Some servers take it in any case.
pub(super) fn is_trace(method: &Method) -> bool {
    method.as_str().eq_ignore_ascii_case("TRACE")
}

/// The answer as it streams, with each secret in its headers and its body blotted out.
pub(super) fn masked(answer: reqwest::Response, redactor: Arc<Redactor>) -> Result<Response<Body>> {
    if answer
        .headers()
        .get_all(header::CONTENT_ENCODING)
        .iter()
        .any(|encoding| encoding != "identity")
    {
        return Err(Reason::Unavailable
            .because("the server answered in an encoding that cannot be checked for secrets"));
    }
    let mut response = Response::builder().status(answer.status());
    let headers = end_to_end(answer.headers().clone());
    for (name, value) in headers
        .iter()
        .filter(|(name, _)| !redactor.contains_secret_lowercase(name.as_str()))
    {
        let mut masking = StreamMasker::new(redactor.clone());
        response = response.header(
            name,
            [masking.push(value.as_bytes()), masking.finish()].concat(),
        );
    }
    let body = futures_util::stream::try_unfold(
        Some((answer, StreamMasker::new(redactor))),
        async |state| {
            let Some((mut answer, mut masking)) = state else {
                return Ok(None);
            };
            Ok::<_, reqwest::Error>(Some(match answer.chunk().await? {
                Some(piece) => (Bytes::from(masking.push(&piece)), Some((answer, masking))),
                None => (masking.finish().into(), None),
            }))
        },
    );
    response
        .body(Body::wrap_stream(body))
        .map_err(|error| Reason::Unavailable.because(error.to_string()))
}
