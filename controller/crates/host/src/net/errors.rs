//! Converts network errors into failures with a reason and a hint.

use std::{error::Error, io, iter};

use sandboxd_proto::{Failure, Reason};

/// Converts an error of the HTTP client. The message names only the URL's origin, because the rest may hold a signature.
pub fn failure(error: reqwest::Error) -> Failure {
    // The guard's refusal comes back wrapped in the client's error.
    for source in sources(&error) {
        if let Some(failure) = source.downcast_ref::<Failure>() {
            return failure.clone();
        }
    }

    let origin = match error.url() {
        Some(url) => url.origin().ascii_serialization(),
        None => "the server".to_owned(),
    };
    let cannot_reach =
        |reason: Reason, why: &str| reason.because(format!("cannot reach {origin}: {why}"));

    // The client exposes the errors of proxies and of TLS only as text.
    let cause = root_cause(&error.without_url());
    if cause.ends_with("proxy authorization required") {
        proxy_refusal(407)
    } else if cause == "tunnel error: unsuccessful" {
        proxy_refusal(403)
    } else if cause.contains("UnknownIssuer") {
        let why = "its certificate is not signed by a known authority";
        cannot_reach(Reason::Rejected, why).hint("the operator can add one with network.ca_file")
    } else if cause.contains("invalid peer certificate") {
        // The library's message would repeat the names in the certificate, which the server chooses.
        let why = "its certificate has expired, or is not for that name";
        cannot_reach(Reason::Rejected, why).hint("check the address")
    } else {
        cannot_reach(Reason::Unavailable, &cause).hint("try again")
    }
}

/// The failure for an error status from the upstream proxy.
pub fn proxy_refusal(status: u16) -> Failure {
    match status {
        407 => Reason::Unauthorized
            .because("the upstream proxy requires a valid password")
            .hint("the operator can give one with network.upstream_proxy_auth"),
        _ => Reason::Rejected
            .because("the upstream proxy refused that host, or cannot reach it")
            .hint("check the name, or ask whoever runs the proxy"),
    }
}

/// The message of the innermost source of an error.
pub fn root_cause(error: &dyn Error) -> String {
    match sources(error).last() {
        Some(root) => root.to_string(),
        None => error.to_string(),
    }
}

/// The failure for a lookup or a connection attempt that failed.
pub(super) fn unreachable(host: &str, error: &io::Error) -> Failure {
    Reason::Unavailable
        .because(format!("cannot reach {host}: {error}"))
        .hint("check the name, and try again")
}

fn sources(error: &dyn Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |source| (*source).source())
}
