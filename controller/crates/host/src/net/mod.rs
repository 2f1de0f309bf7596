//! The one way out, for all that the host sends but git's own traffic. It follows no redirect by itself.
//!
//! A [`Net`] is one profile's way to the network: its names, its upstream proxy and its certificates. Each use brings a
//! [`Guard`], which judges the addresses that a name resolved to. Only those are then connected to.

mod guard;
mod http;
mod upstream;

use std::{
    collections::BTreeMap,
    io::Write,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    path::Path,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use futures_util::future::BoxFuture;
use reqwest::{
    Certificate, Client, Method, RequestBuilder, Url,
    dns::{Name, Resolve, Resolving},
    redirect,
};
use sandboxctl_config::{HostPattern, NetworkSettings};
use sandboxd_proto::{Failure, Reason, Result, trust};
use tempfile::NamedTempFile;
use tokio::{net::TcpStream, sync::Semaphore};

use self::upstream::Upstream;
pub use self::{
    guard::Guard,
    http::{body, cause, failure, piece, proxy_refusal, retry_after, send, sensitive, whole_body},
};
use crate::{lock, secrets::Secrets};

const CONNECT: Duration = Duration::from_secs(20);
/// Each port has a client of its own, and a sandbox chooses the ports.
const MAX_CLIENTS: usize = 32;
const MAX_LOOKUPS: usize = 16;

type Lookup = Arc<dyn Fn(String) -> BoxFuture<'static, std::io::Result<Vec<IpAddr>>> + Send + Sync>;

/// Whether a compressed body is handed on as it came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Decoded,
    Untouched,
}

pub struct Net {
    lookup: Lookup,
    upstream: Option<Upstream>,
    /// The operator's own authorities, in PEM, and a file of those and the system's.
    authorities: Option<(String, NamedTempFile)>,
    clients: Mutex<BTreeMap<String, Client>>,
    /// The library user's own, for the services that they configured.
    pub own_client: OnceLock<Client>,
}

fn lookup(settings: &NetworkSettings) -> Lookup {
    let names: BTreeMap<_, _> = settings
        .hosts
        .iter()
        .filter_map(|(name, address)| Some((HostPattern::spelling(name)?, *address)))
        .collect();
    let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
    Arc::new(move |name| {
        let (known, lookups) = (names.get(&name).copied(), lookups.clone());
        Box::pin(async move {
            if let Some(address) = known {
                return Ok(vec![address]);
            }
            // A lookup cannot be cancelled, so its thread keeps the turn.
            let turn = lookups.acquire_owned().await;
            let (found, _) =
                tokio::task::spawn_blocking(move || ((name, 0).to_socket_addrs(), turn)).await?;
            Ok(found?.map(|address| address.ip()).collect())
        })
    })
}

impl Net {
    /// `scratch` is a folder for its files.
    pub fn new(settings: &NetworkSettings, secrets: Arc<Secrets>, scratch: &Path) -> Result<Self> {
        let bundle = |own: String| {
            let mut file = NamedTempFile::new_in(scratch)?;
            file.write_all((trust::system_bundle() + &own).as_bytes())
                .map(|()| (own, file))
        };
        let authorities = settings
            .ca_file
            .as_deref()
            .map(certificates)
            .transpose()?
            .map(bundle)
            .transpose();
        let authorities =
            authorities.map_err(|error| Failure::io("store the certificates", error))?;
        Ok(Self {
            lookup: lookup(settings),
            upstream: Upstream::new(settings, secrets),
            authorities,
            clients: Mutex::default(),
            own_client: OnceLock::new(),
        })
    }

    /// With no profile's settings.
    pub fn plain() -> Self {
        Self {
            lookup: lookup(&NetworkSettings::default()),
            upstream: None,
            authorities: None,
            clients: Mutex::default(),
            own_client: OnceLock::new(),
        }
    }

    pub fn request(
        &self,
        method: Method,
        url: Url,
        guard: &Guard,
        encoding: Encoding,
    ) -> Result<RequestBuilder> {
        let (host, port) = endpoint(&url)?;
        guard.check_name(&host, port)?;
        if let Some(own) = self
            .own_client
            .get()
            .filter(|_| guard.opened.is_none() && encoding == Encoding::Decoded)
        {
            return Ok(own.request(method, url));
        }
        let proxy = self
            .upstream_for(&host, port)
            .map(Upstream::url)
            .transpose()?;
        // A client keeps connections open, so each must serve one guard only.
        let key = format!(
            "{port} {encoding:?} {:?} {:?}",
            guard.opened,
            proxy.as_ref().map(Url::as_str)
        );
        let mut clients = lock(&self.clients);
        if !clients.contains_key(&key) {
            if clients.len() == MAX_CLIENTS {
                clients.clear();
            }
            // Behind a proxy, the only name that is looked up here is the proxy's own.
            let guard = if proxy.is_some() {
                Guard::TRUSTING
            } else {
                guard.clone()
            };
            clients.insert(
                key.clone(),
                self.client(
                    Resolver {
                        lookup: self.lookup.clone(),
                        guard,
                        port,
                    },
                    proxy,
                    encoding,
                )?,
            );
        }
        Ok(clients[&key].request(method, url))
    }

    /// `host` is in its one spelling.
    pub async fn connect(&self, host: &str, port: u16, guard: &Guard) -> Result<TcpStream> {
        guard.check_name(host, port)?;
        let connect = async {
            let Some(upstream) = self.upstream_for(host, port) else {
                return self.dial(host, port, guard).await;
            };
            let (proxy, proxy_port) = endpoint(&upstream.url()?)?;
            upstream
                .tunnel(
                    self.dial(&proxy, proxy_port, &Guard::TRUSTING).await?,
                    host,
                    port,
                )
                .await
        };
        tokio::time::timeout(2 * CONNECT, connect)
            .await
            .map_err(|_| Reason::Unavailable.because(format!("{host}:{port} does not answer")))?
    }

    /// The operator's own authorities, in PEM.
    pub fn certificates(&self) -> &str {
        self.authorities.as_ref().map_or("", |(own, _)| own)
    }

    /// The settings that send git the same way. They may hold the proxy's password.
    pub fn git_settings(&self, url: &Url) -> Result<Vec<(&'static str, String)>> {
        let (host, port) = endpoint(url)?;
        let proxy = self
            .upstream_for(&host, port)
            .map(Upstream::url)
            .transpose()?;
        let proxy = proxy.into_iter().flat_map(|url| {
            [
                ("http.proxy", url.into()),
                ("http.proxyAuthMethod", "basic".into()),
            ]
        });
        Ok(proxy
            .chain(
                self.authorities.iter().map(|(_, file)| {
                    ("http.sslCAInfo", file.path().to_string_lossy().into_owned())
                }),
            )
            .collect())
    }

    fn upstream_for(&self, host: &str, port: u16) -> Option<&Upstream> {
        self.upstream
            .as_ref()
            .filter(|upstream| upstream.serves(host, port))
    }

    /// Tries each address a moment after the one before, so that one without a route costs little.
    async fn dial(&self, host: &str, port: u16, guard: &Guard) -> Result<TcpStream> {
        let addresses = Resolver {
            lookup: self.lookup.clone(),
            guard: guard.clone(),
            port,
        }
        .checked(host)
        .await?;
        let attempts = (0..).zip(addresses).map(|(index, address)| {
            Box::pin(async move {
                if index > 0 {
                    tokio::time::sleep(Duration::from_millis(250) * index).await;
                }
                TcpStream::connect(address).await
            })
        });
        let (stream, _) = futures_util::future::select_ok(attempts)
            .await
            .map_err(|error| unreachable(host, &error))?;
        let _ = stream.set_nodelay(true);
        Ok(stream)
    }

    fn client(&self, resolver: Resolver, proxy: Option<Url>, encoding: Encoding) -> Result<Client> {
        #[allow(
            deprecated,
            reason = "it is the provider that bollard brings, and the other needs a long C build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let decodes = encoding == Encoding::Decoded;
        let build = || {
            let builder = Client::builder()
                .user_agent(concat!("sandboxctl/", env!("CARGO_PKG_VERSION")))
                .no_proxy()
                .dns_resolver(resolver);
            let builder = builder
                .redirect(redirect::Policy::none())
                .connect_timeout(CONNECT)
                // A sandbox chooses the hosts of what is passed on, and could leave a connection open to each.
                .pool_max_idle_per_host(if decodes { 8 } else { 0 })
                .gzip(decodes)
                .deflate(decodes)
                .brotli(decodes);
            let builder = builder.tls_certs_merge(Certificate::from_pem_bundle(
                self.certificates().as_bytes(),
            )?);
            proxy
                .map(reqwest::Proxy::all)
                .transpose()?
                .into_iter()
                .fold(builder, reqwest::ClientBuilder::proxy)
                .build()
        };
        build().map_err(|error| {
            Reason::Setup
                .because(format!("cannot set up HTTPS: {}", http::cause(&error)))
                .hint("install the system's CA certificates")
        })
    }
}

/// The host of a web address, in its one spelling, and the port.
pub fn endpoint(url: &Url) -> Result<(String, u16)> {
    let found = url
        .host_str()
        .and_then(HostPattern::spelling)
        .zip(url.port_or_known_default());
    found
        .filter(|_| ["http", "https"].contains(&url.scheme()))
        .ok_or_else(|| {
            Reason::InvalidInput
                .because("that is not a web address")
                .hint("give one that starts with https:// or http://")
        })
}

/// Only the certificates of a file. It may hold a key too, and this text goes into sandboxes.
fn certificates(path: &Path) -> Result<String> {
    const MARKS: [&str; 2] = ["-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"];
    let bytes = std::fs::read(path).map_err(|error| {
        Reason::Setup.because(Failure::io(format_args!("read {}", path.display()), error).message)
    })?;
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace('\r', "");
    let blocks = text.split(MARKS[0]).skip(1).filter_map(|block| {
        Some(format!(
            "{}{}{}\n",
            MARKS[0],
            block.split_once(MARKS[1])?.0,
            MARKS[1]
        ))
    });
    Some(blocks.collect::<String>())
        .filter(|pem| Certificate::from_pem_bundle(pem.as_bytes()).is_ok_and(|all| !all.is_empty()))
        .ok_or_else(|| {
            Reason::Setup
                .because(format!("{} holds no certificate in PEM", path.display()))
                .hint("convert it, as with `openssl x509 -inform der`")
        })
}

fn unreachable(host: &str, error: &std::io::Error) -> Failure {
    Reason::Unavailable
        .because(format!("cannot reach {host}: {error}"))
        .hint("check the name, and try again")
}

#[derive(Clone)]
struct Resolver {
    lookup: Lookup,
    guard: Guard,
    port: u16,
}

impl Resolver {
    /// The addresses of `host` that the guard lets through. There is at least one.
    async fn checked(&self, host: &str) -> Result<Vec<SocketAddr>> {
        let found = match guard::address_of(host) {
            Some(address) => vec![address],
            None => (self.lookup)(host.to_owned())
                .await
                .map_err(|error| unreachable(host, &error))?,
        };
        let check = |address: &IpAddr| self.guard.check(host, *address, self.port);
        let passed: Vec<_> = found
            .iter()
            .filter(|address| check(address).is_ok())
            .map(|address| SocketAddr::new(*address, self.port))
            .collect();
        if passed.is_empty() {
            found.iter().try_for_each(check)?;
            return Err(Reason::Unavailable.because(format!("{host} has no address")));
        }
        Ok(passed)
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let resolver = self.clone();
        Box::pin(async move {
            // With port 0, the client puts in that of its own target, which may be a proxy.
            let addresses = resolver
                .checked(name.as_str().trim_end_matches('.'))
                .await?
                .into_iter()
                .map(|address| SocketAddr::new(address.ip(), 0));
            Ok(Box::new(addresses) as Box<dyn Iterator<Item = SocketAddr> + Send>)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        net::TcpListener,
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
            upstream: None,
            authorities: None,
            clients: Mutex::default(),
            own_client: OnceLock::new(),
        };
        let (guard, expected) = (
            Guard::new("", &[format!("127.0.0.1:{port}").parse().unwrap()]),
            [None, Some(Reason::BlockedAddress), None],
        );
        for reason in expected {
            let url = format!("http://moving.example.com:{port}").parse().unwrap();
            assert_eq!(
                send(
                    net.request(Method::GET, url, &guard, Encoding::Decoded)
                        .unwrap()
                )
                .await
                .err()
                .map(|failure| failure.reason),
                reason
            );
        }
        for reason in expected {
            assert_eq!(
                net.connect("moving.example.com", port, &guard)
                    .await
                    .err()
                    .map(|failure| failure.reason),
                reason
            );
        }
        assert_eq!(
            blocked.accept().unwrap_err().kind(),
            std::io::ErrorKind::WouldBlock
        );
    }
}
