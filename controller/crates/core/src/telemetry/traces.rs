//! Spans, sent in batches as OTLP over HTTP. A collector that is slow or gone costs spans, and never a call's time.

use std::{
    env,
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::{Method, Url, header::HeaderMap};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, Net},
    store::{Entry, Status},
};
use sandboxd_proto::{Reason, Result};
use tokio::sync::{mpsc, oneshot};

const MAX_QUEUED: usize = 8192;
const MAX_BATCH: usize = 512;
const GATHER: Duration = Duration::from_millis(500);
const ANSWER: Duration = Duration::from_secs(10);
const LAST_BATCH: Duration = Duration::from_secs(2);
/// The protocol's numbers.
const SERVER: i32 = 2;
const ERROR: i32 = 2;

pub struct Collector {
    url: Url,
    headers: HeaderMap,
    service: String,
}

impl Collector {
    /// `endpoint` wins over OpenTelemetry's usual variables.
    pub fn find(endpoint: Option<String>) -> Result<Option<Self>> {
        let variable = |name: &str| {
            env::var(format!("OTEL_{name}"))
                .ok()
                .filter(|value| !value.is_empty())
        };
        let setting = |name: &str| {
            variable(&format!("EXPORTER_OTLP_TRACES_{name}"))
                .or_else(|| variable(&format!("EXPORTER_OTLP_{name}")))
        };
        let with_path = |base: String| {
            format!(
                "{}/v1/traces",
                base.trim_end_matches('/').trim_end_matches("/v1/traces")
            )
        };
        let own = endpoint
            .map(with_path)
            .or_else(|| variable("EXPORTER_OTLP_TRACES_ENDPOINT"));
        let Some(url) = own.or_else(|| variable("EXPORTER_OTLP_ENDPOINT").map(with_path)) else {
            return Ok(None);
        };
        let is_ours = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && setting("PROTOCOL").is_none_or(|name| name != "grpc")
        };
        let url = Url::parse(&url).ok().filter(is_ours).ok_or_else(|| {
            Reason::Setup
                .because("traces are sent as OTLP over HTTP, and the endpoint or the protocol is not that")
                .hint(
                    "give an address such as http://127.0.0.1:4318, and do not set OTEL_EXPORTER_OTLP_PROTOCOL to grpc",
                )
        })?;
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            Some((
                name.trim().parse().ok()?,
                net::sensitive(&percent_decode_str(value.trim()).decode_utf8_lossy()).ok()?,
            ))
        };
        let headers = setting("HEADERS")
            .unwrap_or_default()
            .split_terminator(',')
            .map(header)
            .collect::<Option<_>>();
        let headers = headers.ok_or_else(|| {
            Reason::Setup
                .because("OTEL_EXPORTER_OTLP_HEADERS is not valid")
                .hint("write NAME=VALUE,NAME=VALUE")
        })?;
        Ok(Some(Self {
            url,
            headers,
            service: variable("SERVICE_NAME").unwrap_or_else(|| "sandboxctl".into()),
        }))
    }

    async fn send(&self, net: &Net, spans: Vec<Span>) -> Result<()> {
        let resource = Resource {
            attributes: vec![
                attribute("service.name", &self.service),
                attribute("service.version", env!("CARGO_PKG_VERSION")),
            ],
        };
        let batch = Export {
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
            .headers(self.headers.clone());
        let request = request
            .header("content-type", "application/x-protobuf")
            .timeout(ANSWER)
            .body(batch.encode_to_vec());
        match net::send(request).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Reason::Rejected.because(format!("the collector answered {status}"))),
        }
    }
}

pub(super) struct Exporter(mpsc::Sender<Item>);

enum Item {
    Span(Span),
    /// Is told once all before it has been sent.
    Flush(oneshot::Sender<()>),
}

impl Exporter {
    pub(super) fn start(collector: Collector) -> Self {
        let (sender, mut queue) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(async move {
            let (net, mut items) = (Net::plain(), Vec::new());
            while queue.recv_many(&mut items, MAX_BATCH).await > 0 {
                let (mut spans, mut flushes) = (Vec::new(), Vec::new());
                items.drain(..).for_each(|item| match item {
                    Item::Span(span) => spans.push(span),
                    Item::Flush(done) => flushes.push(done),
                });
                let count = spans.len();
                if count > 0
                    && let Err(failure) = collector.send(&net, spans).await
                {
                    tracing::warn!("{count} spans were lost: {}", failure.message);
                }
                drop(flushes);
                if count < MAX_BATCH {
                    tokio::time::sleep(GATHER).await;
                }
            }
        });
        Self(sender)
    }

    pub(super) fn add(&self, entry: &Entry, tool: &str, took: Duration) {
        let mut random = [0; 24];
        if entry.trace.is_some_and(|parent| !parent.is_sampled)
            || getrandom::fill(&mut random).is_err()
        {
            return;
        }
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let facts = [
            ("call_id", &*entry.id),
            ("sandbox", &entry.sandbox),
            ("team", &entry.team),
            ("actor", &entry.actor),
            ("status", entry.status.name()),
            ("decision", entry.decision.unwrap_or("none")),
            ("approval_wait_ms", &entry.waited.as_millis().to_string()),
        ];
        let _ = self.0.try_send(Item::Span(Span {
            trace_id: entry
                .trace
                .map_or_else(|| random[8..].into(), |parent| parent.trace.into()),
            span_id: random[..8].into(),
            parent_span_id: entry
                .trace
                .map(|parent| parent.span.into())
                .unwrap_or_default(),
            name: tool.into(),
            kind: SERVER,
            start_time_unix_nano: end.saturating_sub(took).as_nanos() as u64,
            end_time_unix_nano: end.as_nanos() as u64,
            attributes: facts
                .map(|(name, value)| attribute(&format!("sandboxctl.{name}"), value))
                .into(),
            status: (entry.status == Status::Error).then_some(SpanStatus { code: ERROR }),
        }));
    }

    pub(super) async fn flush(&self) {
        let (done, sent) = oneshot::channel();
        let _ = self.0.try_send(Item::Flush(done));
        let _ = tokio::time::timeout(LAST_BATCH, sent).await;
    }
}

fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue {
            string_value: value.into(),
        }),
    }
}

/// The part of `opentelemetry.proto.collector.trace.v1.ExportTraceServiceRequest` that is used.
#[derive(Message)]
struct Export {
    #[prost(message, repeated, tag = "1")]
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
struct Span {
    #[prost(bytes, tag = "1")]
    trace_id: Vec<u8>,
    #[prost(bytes, tag = "2")]
    span_id: Vec<u8>,
    #[prost(bytes, tag = "4")]
    parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    name: String,
    #[prost(int32, tag = "6")]
    kind: i32,
    #[prost(fixed64, tag = "7")]
    start_time_unix_nano: u64,
    #[prost(fixed64, tag = "8")]
    end_time_unix_nano: u64,
    #[prost(message, repeated, tag = "9")]
    attributes: Vec<KeyValue>,
    #[prost(message, tag = "15")]
    status: Option<SpanStatus>,
}

#[derive(Message)]
struct SpanStatus {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, tag = "2")]
    value: Option<AnyValue>,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, tag = "1")]
    string_value: String,
}
