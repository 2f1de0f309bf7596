//! Logs, metrics and traces. All three derive from the entries of the history as those end, and hold no text of a call.

mod metrics;
mod traces;

use sandboxctl_config::JOINT;
use sandboxctl_host::store::Entry;
use sandboxctl_policy::is_built_in;

pub use self::traces::Collector;
use self::{metrics::Metrics, traces::Exporter};

#[derive(Default)]
pub struct Telemetry {
    pub metrics: Metrics,
    exporter: Option<Exporter>,
}

impl Telemetry {
    pub fn new(collector: Option<Collector>) -> Self {
        Self {
            metrics: Metrics::default(),
            exporter: collector.map(Exporter::start),
        }
    }

    pub fn record(&self, entry: &Entry) {
        // A caller can name any tool, and so can a provider. Each name would be a series.
        let is_real = entry.decision.is_some() || is_built_in(&entry.tool);
        let (tool, took) = (
            entry
                .tool
                .split(JOINT)
                .next()
                .filter(|_| is_real)
                .unwrap_or("unknown"),
            entry.began.elapsed(),
        );
        tracing::info!(
            call_id = entry.id,
            sandbox = entry.sandbox,
            team = entry.team,
            actor = entry.actor,
            tool,
            status = entry.status.name(),
            decision = entry.decision,
            duration_ms = took.as_millis() as u64,
            trace_id = entry.trace.map(|parent| hex::encode(parent.trace)),
            "call ended",
        );
        self.metrics.count(
            &entry.team,
            tool,
            entry.status.name(),
            took.saturating_sub(entry.waited),
        );
        self.exporter
            .iter()
            .for_each(|exporter| exporter.add(entry, tool, took));
    }

    pub async fn flush(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }
}
