//! The OpenTelemetry collector: finding it in the environment, and sending it spans as OTLP over HTTP.

use std::{env, time::Duration};

use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::{
    Method, Url,
    header::{HeaderMap, HeaderName},
};
use sandboxctl_host::net::{self, Encoding, Guard, Net};
use sandboxd_proto::{Reason, Result};

use super::otlp::{ExportRequest, Resource, ResourceSpans, ScopeSpans, Span, attribute};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Collector {
    url: Url,
    headers: HeaderMap,
    service_name: String,
}

impl Collector {
    /// `endpoint` wins over OpenTelemetry's usual variables. Returns `None` if neither names a collector.
    pub fn from_environment(endpoint: Option<String>) -> Result<Option<Self>> {
        let Some(url) = traces_url(endpoint) else {
            return Ok(None);
        };
        let wants_grpc = exporter_setting("PROTOCOL").as_deref() == Some("grpc");
        let url = match Url::parse(&url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") && !wants_grpc => url,
            _ => {
                return Err(Reason::Setup
                    .because("traces are sent as OTLP over HTTP, and the endpoint or the protocol is not that")
                    .hint("give an address such as http://127.0.0.1:4318, and do not set OTEL_EXPORTER_OTLP_PROTOCOL to grpc"));
            }
        };
        let headers = exporter_setting("HEADERS").unwrap_or_default();
        let headers = parse_headers(&headers).ok_or_else(|| {
            Reason::Setup
                .because("OTEL_EXPORTER_OTLP_HEADERS is not valid")
                .hint("write NAME=VALUE,NAME=VALUE")
        })?;
        let service_name = variable("OTEL_SERVICE_NAME").unwrap_or_else(|| "sandboxctl".into());
        Ok(Some(Self {
            url,
            headers,
            service_name,
        }))
    }

    pub(super) async fn send(&self, net: &Net, spans: Vec<Span>) -> Result<()> {
        let resource = Resource {
            attributes: vec![
                attribute("service.name", &self.service_name),
                attribute("service.version", env!("CARGO_PKG_VERSION")),
            ],
        };
        let batch = ExportRequest {
            resource_spans: vec![ResourceSpans {
                resource: Some(resource),
                scope_spans: vec![ScopeSpans { spans }],
            }],
        };
        let request = net
            .request(
                Method::POST,
                self.url.clone(),
                &Guard::TRUSTING,
                Encoding::Decoded,
            )?
            .headers(self.headers.clone())
            .header("content-type", "application/x-protobuf")
            .timeout(REQUEST_TIMEOUT)
            .body(batch.encode_to_vec());
        let status = net::send(request).await?.status();
        if !status.is_success() {
            return Err(Reason::Rejected.because(format!("the collector answered {status}")));
        }
        Ok(())
    }
}

fn traces_url(endpoint: Option<String>) -> Option<String> {
    if let Some(endpoint) = endpoint {
        return Some(with_traces_path(&endpoint));
    }
    if let Some(url) = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") {
        return Some(url);
    }
    let base = variable("OTEL_EXPORTER_OTLP_ENDPOINT")?;
    Some(with_traces_path(&base))
}

fn with_traces_path(base: &str) -> String {
    let base = base.trim_end_matches('/').trim_end_matches("/v1/traces");
    format!("{base}/v1/traces")
}

/// The setting for traces, or else the one for all signals.
fn exporter_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Parses `NAME=VALUE,NAME=VALUE`, with percent-encoded values.
fn parse_headers(text: &str) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for pair in text.split_terminator(',') {
        let (name, value) = pair.split_once('=')?;
        let name: HeaderName = name.trim().parse().ok()?;
        let value = percent_decode_str(value.trim()).decode_utf8_lossy();
        headers.append(name, net::sensitive(&value).ok()?);
    }
    Some(headers)
}
