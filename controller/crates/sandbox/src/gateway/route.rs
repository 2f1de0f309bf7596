//! Credential routes: a plain request from the sandbox goes to one origin with the operator's secret, and its response
//! comes back with no secret in it.

use std::sync::Mutex;

use http::{HeaderName, HeaderValue, Method, Request, Response, header};
use hyper::body::Incoming;
use reqwest::{Body, Url};
use sandboxctl_config::{HeaderSetting, Route};
use sandboxctl_host::{
    lock, net,
    net::{Encoding, Guard},
};
use sandboxd_proto::{Reason, Result};
use secrecy::ExposeSecret;

use super::{
    Gateway,
    grant::{Destination, Grant},
    message::{is_trace, mask_response, strip_hop_by_hop},
};

/// Request headers that are removed. With them, a response could carry a secret in parts, or in an encoding that the
/// redactor does not search.
const REMOVED_HEADERS: [HeaderName; 4] = [
    header::ACCEPT_CHARSET,
    header::ACCEPT_ENCODING,
    header::IF_RANGE,
    header::RANGE,
];

impl Gateway {
    /// Serves a request to the route whose address is in `variable`, and sets `latest_grant` to that route.
    pub(super) async fn forward_route(
        &self,
        variable: &str,
        request: Request<Incoming>,
        latest_grant: &Mutex<Option<Grant>>,
    ) -> Result<Response<Body>> {
        let settings = self.settings();
        let Some((name, route)) = settings
            .routes
            .iter()
            .find(|(name, route)| route.variable(name) == variable)
        else {
            return Err(Reason::Denied.because("the profile no longer has this route"));
        };
        *lock(latest_grant) = Some(Grant {
            settings: settings.clone(),
            destination: Destination::Route(name.clone()),
        });
        let summary = format!("{name}: {} {}", request.method(), request.uri().path());
        self.limits.allowed.wait().await;
        let mut record = self.record("route", &summary, format!("route {name}"))?;
        let response = record.end_on_error(self.send_with_credentials(route, request).await)?;
        record.end_ok(response.status().as_str());
        Ok(response)
    }

    async fn send_with_credentials(
        &self,
        route: &Route,
        request: Request<Incoming>,
    ) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        if parts.method == Method::CONNECT || is_trace(&parts.method) {
            return Err(Reason::Denied.because(format!("a route does not take {}", parts.method)));
        }
        let redactor = self.redactor_for(route.secrets())?;
        let url = upstream_url(&route.url.0, &parts.uri)?;
        let mut headers = strip_hop_by_hop(parts.headers);
        for name in &REMOVED_HEADERS {
            headers.remove(name);
        }
        // A compressed response would arrive in bursts.
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        for (name, setting) in &route.headers {
            let value = match setting {
                HeaderSetting::Text(text) => text.clone(),
                HeaderSetting::Secret { secret, prefix } => {
                    format!(
                        "{prefix}{}",
                        self.recorder.secrets.get(secret)?.expose_secret()
                    )
                }
            };
            let name = HeaderName::try_from(name)
                .map_err(|_| Reason::Setup.because(format!("{name:?} cannot be a header")))?;
            headers.insert(name, net::sensitive(&value)?);
        }
        let request = self.net()?.request(
            parts.method,
            url.clone(),
            &Guard::TRUSTING,
            Encoding::Decoded,
        )?;
        let upstream = request
            .headers(headers)
            .body(Body::wrap(body))
            .send()
            .await
            .map_err(net::failure)?;
        let mut response = mask_response(upstream, redactor)?;
        // A redirect within the route comes back to the route.
        if let Some(location) = response.headers_mut().get_mut(header::LOCATION)
            && let Ok(target) = location.to_str()
            && let Some(rewritten) = rewrite_location(&route.url.0, &url, target)
        {
            *location = rewritten;
        }
        Ok(response)
    }
}

/// The URL that a request is forwarded to, which has the route's origin and stays under its path.
fn upstream_url(base: &Url, requested: &http::Uri) -> Result<Url> {
    let decoded = percent_encoding::percent_decode_str(requested.path()).decode_utf8_lossy();
    if !requested.path().starts_with('/')
        || decoded.split(['/', '\\', ';']).any(|part| part == "..")
    {
        return Err(Reason::Denied.because("the path leads out of the route"));
    }
    let mut url = base.clone();
    if requested.path() != "/" {
        url.set_path(&format!(
            "{}{}",
            base.path().trim_end_matches('/'),
            requested.path()
        ));
    }
    url.set_query(requested.query());
    Ok(url)
}

/// Makes a redirect target within the route relative to the route. Any other target becomes absolute, or the client
/// would look for it within the route.
fn rewrite_location(base: &Url, requested: &Url, location: &str) -> Option<HeaderValue> {
    let target = requested.join(location).ok()?;
    let prefix = base.as_str().trim_end_matches('/');
    let rewritten = match target.as_str().strip_prefix(prefix) {
        Some(rest) if rest.starts_with('/') && !rest.starts_with("//") => rest.parse(),
        Some(rest) if rest.is_empty() || rest.starts_with('?') => format!("/{rest}").parse(),
        _ => target.as_str().parse(),
    };
    rewritten.ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_request_leaves_the_origin_or_the_path_of_its_route(requested in r"(http://example\.org)?(/|/|\.|\.\.|%2e|%2F|%5c|\\|@|:|a|\?){1,7}") {
            let base = Url::parse("https://api.example.com/v1").unwrap();
            if let Some(url) = requested.parse().ok().and_then(|requested| upstream_url(&base, &requested).ok()) {
                prop_assert!(url.origin() == base.origin() && format!("{}/", url.path()).starts_with("/v1/"), "{url}");
            }
        }
    }
}
