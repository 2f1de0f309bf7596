//! Operations on the controller itself.

use std::time::Duration;

use sandboxctl_host::{principal::Principal, store::RETENTION};
use sandboxd_proto::{
    Result,
    controller::{PruneRequest, PruneResponse, StatusResponse, StopRequest, StopResponse},
};
use serde_json::json;

use super::{Operation, Service};
use crate::{
    controller::{Change, Controller, run_to_completion},
    telemetry::{Gauges, render_usage},
};

impl Service {
    /// The response has no `url`, which only the server knows.
    pub fn status(&self, principal: &Principal) -> Result<StatusResponse> {
        let controller = self.authorize(principal, Operation::Status)?;
        let gauges = gauges(controller, principal);
        Ok(StatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_ms: controller.started_ms,
            sandboxes: gauges.sandboxes as u64,
            pending_approvals: gauges.pending_approvals as u64,
            warm: gauges.warm_sandboxes as u64,
            role: principal.role.to_string(),
            team: principal.team.clone(),
            sandbox: principal.sandbox.clone(),
            url: None,
            api_level: sandboxd_proto::API_LEVEL,
        })
    }

    /// The metrics of the principal's teams, in Prometheus's text format.
    pub async fn metrics(&self, principal: &Principal) -> Result<String> {
        let controller = self.authorize(principal, Operation::Metrics)?;
        let gauges = gauges(controller, principal);
        let sandboxes = controller.sandboxes.list(principal);
        let usage = render_usage(&sandboxes).await;
        controller.sandboxes.refresh_disk_usage(&sandboxes);
        Ok(controller.telemetry.metrics.render(principal, &gauges) + &usage)
    }

    pub fn stop(&self, principal: &Principal, request: StopRequest) -> Result<StopResponse> {
        let controller = self.authorize(principal, Operation::Stop)?;
        principal.require_host_owner("stop the controller")?;
        controller.request_stop(principal, request.now);
        Ok(StopResponse {})
    }

    /// Removes the sandboxes that have ended, and old history.
    pub async fn prune(
        &self,
        principal: &Principal,
        request: PruneRequest,
    ) -> Result<PruneResponse> {
        let controller = self.authorize(principal, Operation::Prune)?.clone();
        let principal = principal.clone();
        let older_than = request
            .older_than_ms
            .map_or(RETENTION, Duration::from_millis);
        run_to_completion(async move {
            let sandboxes = controller.sandboxes.prune(&principal).await?;
            let histories = controller.prune_records(&principal, older_than).await?;
            let change = Change {
                command: "prune",
                team: principal.team.as_deref(),
                summary: &format!("sandboxes: {}, histories: {histories}", sandboxes.len()),
                arguments: json!({"older_than_ms": request.older_than_ms}),
            };
            controller.record_change(&principal, change);
            Ok(PruneResponse {
                sandboxes,
                histories: histories as u64,
            })
        })
        .await
    }
}

fn gauges(controller: &Controller, principal: &Principal) -> Gauges {
    Gauges {
        sandboxes: controller.sandboxes.list(principal).len(),
        pending_approvals: controller.approvals.list(principal).len(),
        warm_sandboxes: controller.sandboxes.count_warm(),
    }
}
