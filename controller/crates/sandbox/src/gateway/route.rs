//! Credential routes: a plain request from the sandbox goes to one origin with the operator's secret, and its answer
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
    message::{end_to_end, is_trace, masked},
};

/// With these, an answer could carry a secret in parts, or in a form that is not looked into.
const WITHHELD: [HeaderName; 4] = [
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
        let mut record = self.record("route", &summary, Some(format!("route {name}")))?;
        let response = record.checked(self.exchange(route, request).await)?;
        record.done(response.status().as_str());
        Ok(response)
    }

    async fn exchange(&self, route: &Route, request: Request<Incoming>) -> Result<Response<Body>> {
        let (parts, body) = request.into_parts();
        if parts.method == Method::CONNECT || is_trace(&parts.method) {
            return Err(Reason::Denied.because(format!("a route does not take {}", parts.method)));
        }
        let redactor = self.redactor_for(route.secrets())?;
        let (url, mut headers) = (below(&route.url.0, &parts.uri)?, end_to_end(parts.headers));
        WITHHELD.iter().for_each(|name| drop(headers.remove(name)));
        // An answer that is compressed would come in bursts.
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
        let answer = request
            .headers(headers)
            .body(Body::wrap(body))
            .send()
            .await
            .map_err(net::failure)?;
        let mut response = masked(answer, redactor)?;
        // A redirect within the route comes back to the route.
        if let Some(location) = response.headers_mut().get_mut(header::LOCATION)
            && let Some(inside) = location
                .to_str()
                .ok()
                .and_then(|location| relocate(&route.url.0, &url, location))
        {
            *location = inside;
        }
        Ok(response)
    }
}

/// The address that a request stands for. It has the route's origin, and stays below its path.
fn below(base: &Url, asked: &http::Uri) -> Result<Url> {
    let decoded = percent_encoding::percent_decode_str(asked.path()).decode_utf8_lossy();
    if !asked.path().starts_with('/') || decoded.split(['/', '\\', ';']).any(|part| part == "..") {
        return Err(Reason::Denied.because("the path leads out of the route"));
    }
    let mut url = base.clone();
    if asked.path() != "/" {
        url.set_path(&format!(
            "{}{}",
            base.path().trim_end_matches('/'),
            asked.path()
        ));
    }
    url.set_query(asked.query());
    Ok(url)
}

/// A target outside the route gets its whole address, or a client would look for it inside.
fn relocate(base: &Url, asked: &Url, location: &str) -> Option<HeaderValue> {
    let target = asked.join(location).ok()?;
    match target
        .as_str()
        .strip_prefix(base.as_str().trim_end_matches('/'))
    {
        Some(rest) if rest.starts_with('/') && !rest.starts_with("//") => rest.parse(),
        Some(rest) if rest.is_empty() || rest.starts_with('?') => format!("/{rest}").parse(),
        _ => target.as_str().parse(),
    }
    .ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_request_leaves_the_origin_or_the_path_of_its_route(asked in r"(http://example\.org)?(/|/|\.|\.\.|%2e|%2F|%5c|\\|@|:|a|\?){1,7}") {
            let base = Url::parse("https://api.example.com/v1").unwrap();
            if let Some(url) = asked.parse().ok().and_then(|asked| below(&base, &asked).ok()) {
                prop_assert!(url.origin() == base.origin() && format!("{}/", url.path()).starts_with("/v1/"), "{url}");
            }
        }
    }
}
