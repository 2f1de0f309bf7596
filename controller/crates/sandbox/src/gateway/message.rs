//! What changes in an HTTP message on its way through.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method, Response, header};
use reqwest::Body;
use sandboxctl_host::secrets::{Redactor, StreamMasker};
use sandboxd_proto::{Reason, Result};

/// The headers that apply to one connection, and that a proxy must not forward.
const HOP_BY_HOP_HEADERS: [&str; 11] = [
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

/// Removes the standard hop-by-hop headers, and those that `Connection` names.
pub(super) fn strip_hop_by_hop(mut headers: HeaderMap) -> HeaderMap {
    let mut named = Vec::new();
    for value in headers.get_all(header::CONNECTION) {
        for name in value.to_str().unwrap_or_default().split(',') {
            named.push(name.trim().to_owned());
        }
    }
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP_HEADERS) {
        headers.remove(name);
    }
    headers
}

/// The response to TRACE echoes the request, with every credential. Some servers accept the method in lower case too.
pub(super) fn is_trace(method: &Method) -> bool {
    method.as_str().eq_ignore_ascii_case("TRACE")
}

/// Streams a server's response, with each secret in its headers and its body masked.
pub(super) fn mask_response(
    upstream: reqwest::Response,
    redactor: Arc<Redactor>,
) -> Result<Response<Body>> {
    for encoding in upstream.headers().get_all(header::CONTENT_ENCODING) {
        if encoding != "identity" {
            return Err(Reason::Unavailable
                .because("the server answered in an encoding that cannot be checked for secrets"));
        }
    }
    let mut response = Response::builder().status(upstream.status());
    for (name, value) in &strip_hop_by_hop(upstream.headers().clone()) {
        if redactor.contains_secret_lowercase(name.as_str()) {
            continue;
        }
        let mut masker = StreamMasker::new(redactor.clone());
        let masked_value = [masker.push(value.as_bytes()), masker.finish()].concat();
        response = response.header(name, masked_value);
    }
    response
        .body(mask_body(upstream, StreamMasker::new(redactor)))
        .map_err(|error| Reason::Unavailable.because(error.to_string()))
}

fn mask_body(upstream: reqwest::Response, masker: StreamMasker) -> Body {
    // The state is `None` once the masker has been flushed.
    let chunks = futures_util::stream::try_unfold(Some((upstream, masker)), async |state| {
        let Some((mut upstream, mut masker)) = state else {
            return Ok::<_, reqwest::Error>(None);
        };
        let Some(chunk) = upstream.chunk().await? else {
            return Ok(Some((Bytes::from(masker.finish()), None)));
        };
        let masked = Bytes::from(masker.push(&chunk));
        Ok(Some((masked, Some((upstream, masker)))))
    });
    Body::wrap_stream(chunks)
}
