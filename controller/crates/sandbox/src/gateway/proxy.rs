//! The HTTP and CONNECT proxy.

use std::sync::{Arc, Mutex};

use http::{HeaderValue, Method, Request, Response, Uri, header};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use reqwest::{Body, Url};
use sandboxctl_config::HostPattern;
use sandboxctl_host::{
    lock, net,
    net::{Encoding, Guard, HOST_LOOPBACK_NAME, is_loopback},
    principal::Principal,
};
use sandboxd_proto::{Reason, Result, pipe::Pipe};

use super::{
    Endpoint, Gateway, MAX_HTTP_BUFFER_BYTES,
    admit::guard,
    grant::Grant,
    message::{is_trace, mask_response, strip_hop_by_hop},
};
use crate::{InUse, Sandbox};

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
        self: &Arc<Self>,
        target: ProxyTarget,
        request: Request<Incoming>,
        latest_grant: &Mutex<Option<Grant>>,
    ) -> Result<Response<Body>> {
        let ProxyTarget { endpoint, url } = target;
        if url.is_some()
            && let Some(own) = self.own_sandbox_if_named(&endpoint.host)
        {
            self.limits.allowed.wait().await;
            let pipe = own.accept_from_itself(endpoint.port).await?;
            return self
                .forward_to_sandbox(&own, pipe, endpoint.port, request)
                .await;
        }
        let summary = match url {
            Some(_) => format!("{} {endpoint}", request.method()),
            None => endpoint.to_string(),
        };
        let mut admission = self.admit(&endpoint, &summary).await?;
        *lock(latest_grant) = Some(admission.grant.clone());

        if let Some(url) = url {
            let guard = guard(&admission.grant.settings);
            let response = match &admission.peer {
                Some(peer) => match peer.accept_from_group(endpoint.port).await {
                    Ok(pipe) => {
                        self.forward_to_sandbox(peer, pipe, endpoint.port, request)
                            .await
                    }
                    Err(failure) => Err(failure),
                },
                None => self.forward_http(url, request, &guard).await,
            };
            let response = admission.record.end_on_error(response)?;
            admission.record.end_ok(response.status().as_str());
            return Ok(response);
        }
        let server = self.connect(&endpoint, &mut admission).await?;
        let gateway = self.clone();
        self.spawn(async move {
            if let Ok(client) = hyper::upgrade::on(request).await {
                gateway.relay(TokioIo::new(client), server, admission).await;
            }
        });
        Ok(Response::new(Body::default()))
    }

    /// Some clients ignore `no_proxy`, such as the BusyBox `wget` of many health checks. Their requests for localhost go
    /// back into the sandbox, unless the profile has given that name to the host.
    fn own_sandbox_if_named(&self, host: &str) -> Option<Arc<Sandbox>> {
        if !is_loopback(host) || host == HOST_LOOPBACK_NAME || self.settings().lists_by_name(host) {
            return None;
        }
        let sandboxes = self.host.sandboxes.get()?.upgrade()?;
        sandboxes
            .find(&Principal::controller(), &self.recorder.sandbox)
            .ok()
    }

    async fn forward_to_sandbox(
        &self,
        peer: &Arc<Sandbox>,
        pipe: Pipe,
        port: u16,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let failure = |error| {
            let hostname = peer.context.hostname();
            Reason::Unavailable.because(format!("the request to {hostname}:{port} failed: {error}"))
        };
        let (mut sender, connection) = http1::Builder::new()
            .max_buf_size(MAX_HTTP_BUFFER_BYTES)
            .handshake(TokioIo::new(pipe))
            .await
            .map_err(failure)?;
        // A request from another sandbox keeps this one from counting as idle, and its own must not.
        let in_use = (peer.id != self.recorder.sandbox).then(|| InUse::new(peer.clone()));
        self.spawn(async move {
            let _in_use = in_use;
            let _ = connection.await;
        });

        // A server expects only the path, with the host in a header.
        let uri = std::mem::take(request.uri_mut());
        *request.uri_mut() = uri
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
        let mut headers = strip_hop_by_hop(std::mem::take(request.headers_mut()));
        if let Some(Ok(host)) = uri
            .authority()
            .map(|host| HeaderValue::from_str(host.as_str()))
        {
            headers.insert(header::HOST, host);
        }
        *request.headers_mut() = headers;
        let mut response = sender.send_request(request).await.map_err(failure)?;
        *response.headers_mut() = strip_hop_by_hop(std::mem::take(response.headers_mut()));
        Ok(response.map(Body::wrap))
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
}
