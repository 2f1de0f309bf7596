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
use sandboxd_proto::{Reason, Result, pipe};

use super::{
    Gateway, Record,
    grant::{Destination, Grant, listed_hosts},
    message::{end_to_end, is_trace, masked},
};

impl Gateway {
    /// Sets `latest_grant` to what lets this request out.
    pub(super) async fn proxy(
        &self,
        request: Request<Incoming>,
        latest_grant: &Mutex<Option<Grant>>,
    ) -> Result<Response<Body>> {
        let settings = self.settings();
        let (uri, guard) = (
            request.uri(),
            Guard::new("network.allow_private", &settings.allow_private),
        );
        let grant_for = |host: &str, port| Grant {
            settings: settings.clone(),
            destination: Destination::Host {
                name: host.into(),
                port,
            },
        };
        let wrong = || {
            Reason::InvalidInput
                .because("this is a proxy, and takes CONNECT HOST:PORT or a whole http:// address")
        };
        if request.method() != Method::CONNECT {
            let url = Url::parse(&uri.to_string()).map_err(|_| wrong())?;
            let (host, port) = net::endpoint(&url)?;
            let mut record =
                self.admit(&settings, &format!("{} ", request.method()), &host, port)?;
            *lock(latest_grant) = Some(grant_for(&host, port));
            let response = record.checked(self.pass_on(url, request, &guard).await)?;
            record.done(response.status().as_str());
            return Ok(response);
        }
        let (host, port) = uri
            .host()
            .and_then(HostPattern::normalize)
            .zip(uri.port_u16())
            .ok_or_else(wrong)?;
        let mut record = self.admit(&settings, "", &host, port)?;
        let grant = grant_for(&host, port);
        *lock(latest_grant) = Some(grant.clone());
        let mut server =
            record.checked(async { self.net()?.connect(&host, port, &guard).await }.await)?;
        let mut later_settings = self.settings.subscribe();
        self.spawn(async move {
            let Ok(program) = hyper::upgrade::on(request).await else {
                return;
            };
            let joined = tokio::select! {
                biased;
                _ = later_settings.wait_for(|now| !grant.holds_under(now)) => None,
                joined = pipe::join(TokioIo::new(program), &mut server) => Some(joined),
            };
            let Some(joined) = joined else {
                let _ = server.set_zero_linger();
                return record.done("closed: no longer allowed");
            };
            record.done(&match joined {
                Ok((sent, received)) => format!("{sent} bytes out, {received} in"),
                Err(error) => {
                    let _ = server.set_zero_linger();
                    format!("ended: {}", error.kind())
                }
            });
        });
        Ok(Response::new(Body::default()))
    }

    async fn pass_on(
        &self,
        url: Url,
        request: Request<Incoming>,
        guard: &Guard,
    ) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        if is_trace(&parts.method) {
            return Err(Reason::Denied.because("the proxy does not take TRACE"));
        }
        // An upstream proxy may repeat the request, with its own password, in an error page.
        let (mut headers, has_password) = (
            end_to_end(parts.headers),
            self.settings().upstream_proxy_auth.is_some(),
        );
        if has_password {
            headers.remove(header::ACCEPT_ENCODING);
        }
        let request = self
            .net()?
            .request(parts.method, url, guard, Encoding::Untouched)?;
        let answer = request
            .headers(headers)
            .body(Body::wrap(body))
            .send()
            .await
            .map_err(net::failure)?;
        if has_password && !answer.status().is_success() {
            return masked(answer, self.redactor_for([])?);
        }
        let mut response = Response::from(answer);
        *response.headers_mut() = end_to_end(std::mem::take(response.headers_mut()));
        Ok(response)
    }

    /// A host that is not listed is not even looked up: the lookup itself could carry data out.
    fn admit(
        &self,
        settings: &NetworkSettings,
        method: &str,
        host: &str,
        port: u16,
    ) -> Result<Record> {
        let rule = listed_hosts(settings)
            .find(|pattern| pattern.admits(host, port))
            .map(|pattern| format!("network {pattern}"));
        let (listed, mut record) = (
            rule.is_some(),
            self.record("connect", &format!("{method}{host}:{port}"), rule)?,
        );
        let named = HostPattern {
            host: host.into(),
            subdomains: false,
            port: Some(port).filter(|port| ![80, 443].contains(port)),
        };
        let hint = format!(
            "the operator can allow it with `sandboxctl update {} --allow-host {named}`",
            self.recorder.sandbox
        );
        let unlisted = || {
            Guard::new("network.allow_private", &settings.allow_private).check_name(host, port)?;
            Err(Reason::Denied
                .because(format!("{named} is not an allowed host"))
                .hint(hint))
        };
        record
            .checked(if listed { Ok(()) } else { unlisted() })
            .map(|()| record)
    }
}
