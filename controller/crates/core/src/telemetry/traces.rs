//! Turns history entries into spans, and sends them in batches. A slow or absent collector costs spans, never a call's time.

use std::time::{Duration, SystemTime};

use sandboxctl_host::{
    net::Net,
    store::{Entry, Status},
};
use tokio::sync::{mpsc, oneshot};

use super::{
    Collector,
    otlp::{SPAN_KIND_SERVER, STATUS_CODE_ERROR, Span, SpanStatus, attribute},
};

const MAX_QUEUED: usize = 8192;
const MAX_BATCH: usize = 512;
/// How long spans gather after a batch that was not full.
const BATCH_DELAY: Duration = Duration::from_millis(500);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Exporter(mpsc::Sender<Item>);

enum Item {
    Span(Span),
    /// The sender is dropped once every span before it has been sent.
    Flush(oneshot::Sender<()>),
}

impl Exporter {
    pub(super) fn start(collector: Collector) -> Self {
        let (sender, queue) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(export_batches(collector, queue));
        Self(sender)
    }

    /// Queues a span for an entry that has just ended, unless the client's trace is not sampled or the queue is full.
    pub(super) fn add(&self, entry: &Entry, tool: &str, duration: Duration) {
        if entry.trace.is_some_and(|parent| !parent.is_sampled) {
            return;
        }
        let mut random = [0; 24];
        if getrandom::fill(&mut random).is_err() {
            return;
        }
        let (span_id, new_trace_id) = random.split_at(8);
        let end = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut span = Span {
            trace_id: new_trace_id.into(),
            span_id: span_id.into(),
            parent_span_id: Vec::new(),
            name: tool.into(),
            kind: SPAN_KIND_SERVER,
            start_time_unix_nano: end.saturating_sub(duration).as_nanos() as u64,
            end_time_unix_nano: end.as_nanos() as u64,
            attributes: vec![
                attribute("sandboxctl.call_id", &entry.id),
                attribute("sandboxctl.sandbox", &entry.sandbox),
                attribute("sandboxctl.team", &entry.team),
                attribute("sandboxctl.actor", &entry.actor),
                attribute("sandboxctl.status", entry.status.name()),
                attribute("sandboxctl.decision", entry.decision.unwrap_or("none")),
                attribute(
                    "sandboxctl.approval_wait_ms",
                    &entry.waited.as_millis().to_string(),
                ),
            ],
            status: None,
        };
        if let Some(parent) = entry.trace {
            span.trace_id = parent.trace.into();
            span.parent_span_id = parent.span.into();
        }
        if entry.status == Status::Error {
            span.status = Some(SpanStatus {
                code: STATUS_CODE_ERROR,
            });
        }
        let _ = self.0.try_send(Item::Span(span));
    }

    pub(super) async fn flush(&self) {
        let (sender, flushed) = oneshot::channel();
        let _ = self.0.try_send(Item::Flush(sender));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushed).await;
    }
}

async fn export_batches(collector: Collector, mut queue: mpsc::Receiver<Item>) {
    let net = Net::plain();
    let mut items = Vec::new();
    while queue.recv_many(&mut items, MAX_BATCH).await > 0 {
        let mut spans = Vec::new();
        let mut flushes = Vec::new();
        for item in items.drain(..) {
            match item {
                Item::Span(span) => spans.push(span),
                Item::Flush(sender) => flushes.push(sender),
            }
        }
        let count = spans.len();
        if count > 0
            && let Err(failure) = collector.send(&net, spans).await
        {
            tracing::warn!("{count} spans were lost: {}", failure.message);
        }
        drop(flushes);
        if count < MAX_BATCH {
            tokio::time::sleep(BATCH_DELAY).await;
        }
    }
}
