//! The one way out for the host's HTTP, but for git's own. It follows no redirect by itself.
//!
//! An address that the operator configured is trusted. Any other must be global, which is checked on the address that
//! is really connected to.

use std::{
    error::Error,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use reqwest::{
    Client, Method, RequestBuilder, Response, Url,
    dns::{Name, Resolve, Resolving},
    redirect,
};
use sandboxd_proto::{Failure, Reason, Result};

const CONNECT: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Net {
    trusting: OnceLock<Result<Client>>,
    guarded: OnceLock<Result<Client>>,
}

impl Net {
    /// `trusted` are the services that the operator configured.
    pub(crate) fn request(&self, method: Method, url: Url, trusted: &[&Url]) -> Result<RequestBuilder> {
        if trusted.iter().any(|service| service.origin() == url.origin()) {
            return Ok(self.trusting.get_or_init(|| client(false)).clone()?.request(method, url));
        }
        let host = url.host_str().unwrap_or_default();
        if host.trim_matches(['[', ']']).parse().is_ok_and(|address| !is_global(address)) {
            return Err(blocked(host));
        }
        Ok(self.guarded.get_or_init(|| client(true)).clone()?.request(method, url))
    }
}

fn client(guarded: bool) -> Result<Client> {
    // It fails only if a provider is installed already.
    #[allow(deprecated, reason = "it is the provider that bollard brings, and the other needs a long C build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder().user_agent(concat!("sandboxctl/", env!("CARGO_PKG_VERSION"))).no_proxy();
    let builder = builder.redirect(redirect::Policy::none()).connect_timeout(CONNECT);
    let built = if guarded { builder.dns_resolver(Arc::new(GlobalOnly)) } else { builder }.build();
    built.map_err(|error| {
        Reason::Setup
            .because(format!("cannot set up HTTPS: {}", cause(&error)))
            .hint("install the system's CA certificates")
    })
}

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

fn cause(error: &dyn Error) -> String {
    std::iter::successors(error.source(), |cause| (*cause).source())
        .last()
        .map_or_else(|| error.to_string(), ToString::to_string)
}

fn blocked(host: &str) -> Failure {
    Reason::BlockedAddress.because(format!("{host} is not a public address"))
}

struct GlobalOnly;

impl Resolve for GlobalOnly {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if !found.iter().all(|address| is_global(address.ip())) {
                return Err(blocked(name.as_str()).into());
            }
            Ok(Box::new(found.into_iter()) as Box<dyn Iterator<Item = SocketAddr> + Send>)
        })
    }
}

/// Whether it is a unicast address of the public internet. An IPv4 address inside an IPv6 one is judged as itself.
fn is_global(address: IpAddr) -> bool {
    const SPECIAL: [([u8; 4], u32); 14] = [
        ([0, 0, 0, 0], 8),
        ([10, 0, 0, 0], 8),
        ([100, 64, 0, 0], 10),
        ([127, 0, 0, 0], 8),
        ([169, 254, 0, 0], 16),
        ([172, 16, 0, 0], 12),
        ([192, 0, 0, 0], 24),
        ([192, 0, 2, 0], 24),
        ([192, 88, 99, 0], 24),
        ([192, 168, 0, 0], 16),
        ([198, 18, 0, 0], 15),
        ([198, 51, 100, 0], 24),
        ([203, 0, 113, 0], 24),
        ([224, 0, 0, 0], 3),
    ];
    match address {
        IpAddr::V4(address) => {
            SPECIAL.iter().all(|(start, bits)| (address.to_bits() ^ u32::from_be_bytes(*start)) >> (32 - bits) != 0)
        }
        IpAddr::V6(address) => match address.segments() {
            // Mapped, NAT64 and 6to4.
            [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_global(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            // Protocol assignments such as Teredo, and documentation.
            [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => first >> 13 == 1,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_unicast_addresses_are_global() {
        for address in ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808", "2002:808:808::"]
        {
            assert!(is_global(address.parse().unwrap()), "{address}");
        }
        let private = [
            "0.0.0.0",
            "10.1.1.1",
            "100.127.0.1",
            "127.0.0.2",
            "169.254.1.1",
            "172.31.0.1",
            "192.168.1.1",
            "255.255.255.255",
        ];
        for address in private.into_iter().chain([
            "::",
            "::1",
            "fe80::1",
            "fd00::1",
            "ff02::1",
            "::ffff:10.0.0.1",
            "64:ff9b::a00:1",
            "2002:a00:1::",
            "2001::1",
        ]) {
            assert!(!is_global(address.parse().unwrap()), "{address}");
        }
    }
}
