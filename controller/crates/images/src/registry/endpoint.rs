//! Where a registry or a mirror answers.

use std::net::IpAddr;

use reqwest::{Method, StatusCode, Url};
use sandboxctl_host::{
    docker_login::DEFAULT_REGISTRY,
    net::{self, Encoding, Guard, Net},
};
use sandboxd_proto::{Reason, Result};

/// The host that serves the default registry.
const DEFAULT_HOST: &str = "registry-1.docker.io";

pub(crate) struct Endpoint {
    /// The name that `docker login` takes.
    pub(super) name: String,
    base: Url,
}

impl Endpoint {
    pub(crate) fn mirror(url: &Url) -> Self {
        Self {
            name: url.authority().into(),
            base: url.clone(),
        }
    }

    /// A registry must use HTTPS, unless it is on this machine.
    pub(crate) async fn registry(name: &str, net: &Net, guard: &Guard) -> Result<Self> {
        let host = if name == DEFAULT_REGISTRY {
            DEFAULT_HOST
        } else {
            name
        };
        let with_scheme = |scheme: &str| match Url::parse(&format!("{scheme}://{host}")) {
            Ok(base) => Ok(Self {
                name: name.into(),
                base,
            }),
            Err(_) => Err(Reason::InvalidInput
                .because(format!("{name} is not the address of a registry"))
                .hint("write it as HOST or HOST:PORT")),
        };
        let plain = with_scheme("http")?;
        if plain.is_loopback() {
            let probe = net.request(Method::GET, plain.url(""), guard, Encoding::Untouched)?;
            // A TLS server hangs up on plain HTTP, or calls it a bad request.
            if net::send(probe)
                .await
                .is_ok_and(|response| response.status() != StatusCode::BAD_REQUEST)
            {
                return Ok(plain);
            }
        }
        with_scheme("https")
    }

    pub(super) fn url(&self, resource: &str) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!(
            "{}/v2/{resource}",
            self.base.path().trim_end_matches('/')
        ));
        url
    }

    pub(super) fn is_encrypted(&self) -> bool {
        self.base.scheme() == "https"
    }

    fn is_loopback(&self) -> bool {
        let host = self.base.host_str().unwrap_or_default();
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }
}
