//! Logs, metrics and traces. All three derive from the entries of the history as those end, and hold no text of a call.

mod collector;
mod metrics;
mod otlp;
mod traces;

use sandboxctl_config::PROVIDER_SEPARATOR;
use sandboxctl_host::store::Entry;
use sandboxctl_policy::is_built_in;

pub use self::collector::Collector;
pub(crate) use self::metrics::{Gauges, render_usage};
use self::{metrics::Metrics, traces::Exporter};

#[derive(Default)]
pub struct Telemetry {
    pub(crate) metrics: Metrics,
    exporter: Option<Exporter>,
}

impl Telemetry {
    pub fn new(collector: Option<Collector>) -> Self {
        Self {
            metrics: Metrics::default(),
            exporter: collector.map(Exporter::start),
        }
    }

    /// Logs, counts and traces an entry that has ended. An administrative entry is only logged.
    pub(crate) fn record(&self, entry: &Entry) {
        let tool = tool_label(entry);
        let duration = entry.began.elapsed();
        tracing::info!(
            call_id = entry.id,
            sandbox = entry.sandbox,
            team = entry.team,
            actor = entry.actor,
            tool,
            status = entry.status.name(),
            decision = entry.decision,
            duration_ms = duration.as_millis() as u64,
            trace_id = entry.trace.map(|parent| hex::encode(parent.trace)),
            "call ended",
        );
        // Administrative entries are for operators only, and an orchestrator can read its team's metrics.
        if entry.is_administrative() {
            return;
        }
        self.metrics.count(
            &entry.team,
            tool,
            entry.status.name(),
            duration.saturating_sub(entry.waited),
        );
        if let Some(exporter) = &self.exporter {
            exporter.add(entry, tool, duration);
        }
    }

    pub(crate) async fn flush(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }
}

/// The name under which an entry is counted: its tool, or the provider of that.
///
/// A caller can name any tool, and so can a provider. Each such name would otherwise be a series of its own.
fn tool_label(entry: &Entry) -> &str {
    let tool_exists = entry.decision.is_some() || is_built_in(&entry.tool);
    if !tool_exists {
        return "unknown";
    }
    match entry.tool.split_once(PROVIDER_SEPARATOR) {
        Some((provider, _)) => provider,
        None => &entry.tool,
    }
}
