//! Makes all of the controller's outbound connections, except git's own. Redirects are never followed here.
//!
//! A [`Net`] holds one profile's network settings: its static host names, upstream proxy and CA certificates. Each
//! request also takes a [`Guard`], which checks the addresses that a name resolves to. Only the addresses that passed are
//! connected to, so there is no second lookup whose answer could differ.

mod certificates;
mod errors;
mod guard;
mod headers;
mod http;
mod resolver;
mod upstream;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use reqwest::{Certificate, Client, Method, Proxy, RequestBuilder, Url, redirect};
use sandboxctl_config::{HostPattern, NetworkSettings};
use sandboxd_proto::{Reason, Result};
use tokio::net::TcpStream;

use self::{
    certificates::CustomCertificates,
    resolver::{GuardedResolver, Lookup, system_lookup},
    upstream::UpstreamProxy,
};
pub use self::{
    errors::{failure, proxy_refusal, root_cause},
    guard::{Guard, HOST_LOOPBACK_NAME, is_loopback},
    headers::{charset, retry_after, retry_after_seconds, sensitive},
    http::{body, next_chunk, send, whole_body},
};
use crate::{lock, secrets::Secrets};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The time between the starts of connection attempts to a host's addresses.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Bounds the cache of HTTP clients. Each port has its own client, and a sandbox chooses the ports.
const MAX_CLIENTS: usize = 32;

/// Whether a compressed response body is decompressed, or passed on as it came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Decoded,
    Untouched,
}

pub struct Net {
    lookup: Lookup,
    upstream: Option<UpstreamProxy>,
    custom_certificates: Option<CustomCertificates>,
    clients: Mutex<BTreeMap<String, Client>>,
    /// An HTTP client that a user of the library supplied. Only requests to the services that they configured use it.
    pub own_client: OnceLock<Client>,
}

impl Net {
    /// `scratch` is a directory for temporary files.
    pub fn new(settings: &NetworkSettings, secrets: Arc<Secrets>, scratch: &Path) -> Result<Self> {
        let custom_certificates = match &settings.ca_file {
            Some(path) => Some(CustomCertificates::load(path, scratch)?),
            None => None,
        };
        Ok(Self {
            lookup: system_lookup(settings),
            upstream: UpstreamProxy::new(settings, secrets),
            custom_certificates,
            clients: Mutex::default(),
            own_client: OnceLock::new(),
        })
    }

    /// A `Net` with default settings, for requests that belong to no profile.
    pub fn plain() -> Self {
        Self {
            lookup: system_lookup(&NetworkSettings::default()),
            upstream: None,
            custom_certificates: None,
            clients: Mutex::default(),
            own_client: OnceLock::new(),
        }
    }

    /// Starts an HTTP request that can connect only to addresses that `guard` allows.
    pub fn request(
        &self,
        method: Method,
        url: Url,
        guard: &Guard,
        encoding: Encoding,
    ) -> Result<RequestBuilder> {
        let (host, port) = endpoint(&url)?;
        guard.check_name(&host, port)?;
        if let Some(own_client) = self.own_client.get()
            && guard.allows_everything()
            && encoding == Encoding::Decoded
        {
            return Ok(own_client.request(method, url));
        }

        let proxy = self.proxy_url_for(&host, port)?;
        // A client keeps connections open, so it must never be shared between guards.
        let key = format!(
            "{port} {encoding:?} {:?} {:?}",
            guard.allowed_private,
            proxy.as_ref().map(Url::as_str)
        );
        let mut clients = lock(&self.clients);
        if let Some(client) = clients.get(&key) {
            return Ok(client.request(method, url));
        }
        if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        // Behind a proxy, the only name that is resolved here is the proxy's own.
        let resolver = match proxy {
            Some(_) => self.resolver(&Guard::TRUSTING, port),
            None => self.resolver(guard, port),
        };
        let client = self
            .build_client(resolver, proxy, encoding)
            .map_err(|error| {
                Reason::Setup
                    .because(format!("cannot set up HTTPS: {}", root_cause(&error)))
                    .hint("install the system's CA certificates")
            })?;
        let request = client.request(method, url);
        clients.insert(key, client);
        Ok(request)
    }

    /// Opens a TCP connection, through the upstream proxy if there is one. `host` must be normalized.
    pub async fn connect(&self, host: &str, port: u16, guard: &Guard) -> Result<TcpStream> {
        guard.check_name(host, port)?;
        let connect = async {
            let Some(upstream) = self.upstream_for(host, port) else {
                return self.connect_directly(host, port, guard).await;
            };
            let (proxy_host, proxy_port) = endpoint(&upstream.url_with_credentials()?)?;
            let stream = self
                .connect_directly(&proxy_host, proxy_port, &Guard::TRUSTING)
                .await?;
            upstream.tunnel(stream, host, port).await
        };
        tokio::time::timeout(2 * CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| Reason::Unavailable.because(format!("{host}:{port} does not answer")))?
    }

    /// The certificates of `network.ca_file`, in PEM. Empty if that is not set.
    pub fn certificates(&self) -> &str {
        match &self.custom_certificates {
            Some(certificates) => &certificates.pem,
            None => "",
        }
    }

    /// The git settings for the same proxy and certificates. They may contain the proxy's password.
    pub fn git_settings(&self, url: &Url) -> Result<Vec<(&'static str, String)>> {
        let (host, port) = endpoint(url)?;
        let mut settings = Vec::new();
        if let Some(proxy) = self.proxy_url_for(&host, port)? {
            settings.push(("http.proxy", proxy.into()));
            settings.push(("http.proxyAuthMethod", "basic".into()));
        }
        if let Some(certificates) = &self.custom_certificates {
            let bundle = certificates.bundle.path().to_string_lossy();
            settings.push(("http.sslCAInfo", bundle.into_owned()));
        }
        Ok(settings)
    }

    fn upstream_for(&self, host: &str, port: u16) -> Option<&UpstreamProxy> {
        self.upstream
            .as_ref()
            .filter(|upstream| host != HOST_LOOPBACK_NAME && upstream.applies_to(host, port))
    }

    fn proxy_url_for(&self, host: &str, port: u16) -> Result<Option<Url>> {
        match self.upstream_for(host, port) {
            Some(upstream) => Ok(Some(upstream.url_with_credentials()?)),
            None => Ok(None),
        }
    }

    fn resolver(&self, guard: &Guard, port: u16) -> GuardedResolver {
        GuardedResolver {
            lookup: self.lookup.clone(),
            guard: guard.clone(),
            port,
        }
    }

    /// Races staggered attempts on the host's addresses, so that an address without a route costs little time.
    async fn connect_directly(&self, host: &str, port: u16, guard: &Guard) -> Result<TcpStream> {
        let addresses = self.resolver(guard, port).allowed_addresses(host).await?;
        let mut attempts = Vec::new();
        let mut delay = Duration::ZERO;
        for address in addresses {
            attempts.push(Box::pin(async move {
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                TcpStream::connect((address, port)).await
            }));
            delay += ATTEMPT_DELAY;
        }
        let (stream, _) = futures_util::future::select_ok(attempts)
            .await
            .map_err(|error| errors::unreachable(host, &error))?;
        let _ = stream.set_nodelay(true);
        Ok(stream)
    }

    fn build_client(
        &self,
        resolver: GuardedResolver,
        proxy: Option<Url>,
        encoding: Encoding,
    ) -> reqwest::Result<Client> {
        #[allow(
            deprecated,
            reason = "it is the provider that bollard brings, and the other needs a long C build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let decodes = encoding == Encoding::Decoded;
        // Untouched bodies are a sandbox's own traffic. It chooses the hosts, and could leave a connection open to each.
        let max_idle_connections = if decodes { 8 } else { 0 };
        let certificates = Certificate::from_pem_bundle(self.certificates().as_bytes())?;
        let mut builder = Client::builder()
            .user_agent(concat!("sandboxctl/", env!("CARGO_PKG_VERSION")))
            .no_proxy()
            .dns_resolver(resolver)
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_max_idle_per_host(max_idle_connections)
            .gzip(decodes)
            .deflate(decodes)
            .brotli(decodes)
            .tls_certs_merge(certificates);
        if let Some(url) = proxy {
            builder = builder.proxy(Proxy::all(url)?);
        }
        builder.build()
    }
}

/// Returns the normalized host and the port of an HTTP or HTTPS URL.
pub fn endpoint(url: &Url) -> Result<(String, u16)> {
    let host = url.host_str().and_then(HostPattern::normalize);
    match (url.scheme(), host, url.port_or_known_default()) {
        ("http" | "https", Some(host), Some(port)) => Ok((host, port)),
        _ => Err(Reason::InvalidInput
            .because("that is not a web address")
            .hint("give one that starts with https:// or http://")),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        net::{IpAddr, TcpListener},
        sync::atomic::{AtomicUsize, Ordering},
    };

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_name_whose_answer_moves_is_connected_to_only_where_it_was_checked() {
        let open = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = open.local_addr().unwrap().port();
        let blocked = TcpListener::bind(("127.0.0.2", port)).unwrap();
        blocked.set_nonblocking(true).unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = open.accept().await {
                let _ = stream.read(&mut [0; 1024]).await;
                let _ = stream
                    .write_all(b"HTTP/1.1 204 -\r\nConnection: close\r\n\r\n")
                    .await;
            }
        });
        let lookups = AtomicUsize::new(0);
        let lookup: Lookup = Arc::new(move |_| {
            let last_parts = [&[1][..], &[2], &[2, 1]][lookups.fetch_add(1, Ordering::SeqCst) % 3];
            Box::pin(async move {
                Ok(last_parts
                    .iter()
                    .map(|last| IpAddr::from([127, 0, 0, *last]))
                    .collect())
            })
        });
        let net = Net {
            lookup,
            ..Net::plain()
        };
        let guard = Guard::new("", &[format!("127.0.0.1:{port}").parse().unwrap()]);
        let expected = [None, Some(Reason::BlockedAddress), None];
        for reason in expected {
            let url = format!("http://moving.example.com:{port}").parse().unwrap();
            let request = net.request(Method::GET, url, &guard, Encoding::Decoded);
            let outcome = send(request.unwrap()).await;
            assert_eq!(outcome.err().map(|failure| failure.reason), reason);
        }
        for reason in expected {
            let outcome = net.connect("moving.example.com", port, &guard).await;
            assert_eq!(outcome.err().map(|failure| failure.reason), reason);
        }
        assert_eq!(
            blocked.accept().unwrap_err().kind(),
            std::io::ErrorKind::WouldBlock
        );
    }
}
