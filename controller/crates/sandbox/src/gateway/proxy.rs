//! The HTTP and CONNECT proxy.

use std::sync::Mutex;

use http::{Method, Request, Response, header};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use reqwest::{Body, Url};
use sandboxctl_config::{HostPattern, NetworkSettings};
use sandboxctl_host::{
    lock, net,
    net::{Encoding, Guard},
};
use sandboxd_proto::{Failure, Reason, Result, pipe};
use tokio::net::TcpStream;

use super::{
    Gateway,
    grant::{Destination, Grant, listed_hosts},
    message::{is_trace, mask_response, strip_hop_by_hop},
    record::ConnectionRecord,
};

/// The ports that a host pattern without a port allows.
pub(super) const WEB_PORTS: [u16; 2] = [80, 443];

/// The host and port that a proxy request is for.
#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

pub(super) struct ProxyTarget {
    pub endpoint: Endpoint,
    /// `None` for CONNECT.
    url: Option<Url>,
}

impl ProxyTarget {
    pub(super) fn parse(request: &Request<Incoming>) -> Result<Self> {
        let malformed = || {
            Reason::InvalidInput
                .because("this is a proxy, and takes CONNECT HOST:PORT or a whole http:// address")
        };
        let uri = request.uri();
        if request.method() == Method::CONNECT {
            let host = uri
                .host()
                .and_then(HostPattern::normalize)
                .ok_or_else(malformed)?;
            let port = uri.port_u16().ok_or_else(malformed)?;
            return Ok(Self {
                endpoint: Endpoint { host, port },
                url: None,
            });
        }
        let url = Url::parse(&uri.to_string()).map_err(|_| malformed())?;
        let (host, port) = net::endpoint(&url)?;
        Ok(Self {
            endpoint: Endpoint { host, port },
            url: Some(url),
        })
    }
}

impl Gateway {
    /// Serves a proxy request, and sets `latest_grant` to what allows it.
    pub(super) async fn proxy(
        &self,
        target: ProxyTarget,
        request: Request<Incoming>,
        latest_grant: &Mutex<Option<Grant>>,
    ) -> Result<Response<Body>> {
        let settings = self.settings();
        let guard = Guard::new("network.allow_private", &settings.allow_private);
        let Endpoint { host, port } = target.endpoint;
        let summary = match target.url {
            Some(_) => format!("{} {host}:{port}", request.method()),
            None => format!("{host}:{port}"),
        };
        let mut record = self.admit(&settings, &guard, &summary, &host, port)?;
        let grant = Grant {
            settings: settings.clone(),
            destination: Destination::Host {
                name: host.clone(),
                port,
            },
        };
        *lock(latest_grant) = Some(grant.clone());

        if let Some(url) = target.url {
            let response = record.end_on_error(self.forward_http(url, request, &guard).await)?;
            record.end_ok(response.status().as_str());
            return Ok(response);
        }
        let net = record.end_on_error(self.net())?;
        let server = record.end_on_error(net.connect(&host, port, &guard).await)?;
        self.spawn_tunnel(request, server, grant, record);
        Ok(Response::new(Body::default()))
    }

    /// Copies bytes between the client of a CONNECT and `server`, until one of them closes or `grant` is revoked.
    fn spawn_tunnel(
        &self,
        request: Request<Incoming>,
        mut server: TcpStream,
        grant: Grant,
        mut record: ConnectionRecord,
    ) {
        let mut settings = self.settings.subscribe();
        self.spawn(async move {
            let Ok(client) = hyper::upgrade::on(request).await else {
                return;
            };
            let joined = tokio::select! {
                biased;
                _ = settings.wait_for(|current| !grant.is_valid_under(current)) => None,
                joined = pipe::join(TokioIo::new(client), &mut server) => Some(joined),
            };
            // A zero linger resets the connection, so that the server can tell a cut from a clean end.
            match joined {
                Some(Ok((sent, received))) => {
                    record.end_ok(&format!("{sent} bytes out, {received} in"))
                }
                Some(Err(error)) => {
                    let _ = server.set_zero_linger();
                    record.end_ok(&format!("ended: {}", error.kind()));
                }
                None => {
                    let _ = server.set_zero_linger();
                    record.end_ok("closed: no longer allowed");
                }
            }
        });
    }

    async fn forward_http(
        &self,
        url: Url,
        request: Request<Incoming>,
        guard: &Guard,
    ) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        if is_trace(&parts.method) {
            return Err(Reason::Denied.because("the proxy does not take TRACE"));
        }
        let mut headers = strip_hop_by_hop(parts.headers);
        // An upstream proxy may repeat the request, with its own password, in an error page.
        let has_password = self.settings().upstream_proxy_auth.is_some();
        if has_password {
            headers.remove(header::ACCEPT_ENCODING);
        }
        let request = self
            .net()?
            .request(parts.method, url, guard, Encoding::Untouched)?;
        let upstream = request
            .headers(headers)
            .body(Body::wrap(body))
            .send()
            .await
            .map_err(net::failure)?;
        if has_password && !upstream.status().is_success() {
            return mask_response(upstream, self.redactor_for([])?);
        }
        let mut response = Response::from(upstream);
        *response.headers_mut() = strip_hop_by_hop(std::mem::take(response.headers_mut()));
        Ok(response)
    }

    /// Records the request, and refuses it unless its host is listed. An unlisted host is not even resolved, because the
    /// DNS query itself could carry data out.
    fn admit(
        &self,
        settings: &NetworkSettings,
        guard: &Guard,
        summary: &str,
        host: &str,
        port: u16,
    ) -> Result<ConnectionRecord> {
        let pattern = listed_hosts(settings).find(|pattern| pattern.admits(host, port));
        let rule = pattern.map(|pattern| format!("network {pattern}"));
        let mut record = self.record("connect", summary, rule)?;
        if pattern.is_some() {
            return Ok(record);
        }
        // `--allow-host` would not help with a private address, so that error comes first.
        record.end_on_error(guard.check_name(host, port))?;
        record.end_on_error(Err(self.unlisted_error(host, port)))
    }

    fn unlisted_error(&self, host: &str, port: u16) -> Failure {
        let pattern = HostPattern {
            host: host.into(),
            subdomains: false,
            port: if WEB_PORTS.contains(&port) {
                None
            } else {
                Some(port)
            },
        };
        let hint = format!(
            "the operator can allow it with `sandboxctl update {} --allow-host {pattern}`",
            self.recorder.sandbox
        );
        Reason::Denied
            .because(format!("{pattern} is not an allowed host"))
            .hint(hint)
    }
}
