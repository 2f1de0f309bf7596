//! The controller itself.

use std::time::Duration;

use sandboxctl_host::{principal::Principal, store::RETENTION};
use sandboxd_proto::controller::{controller_service_server::ControllerService, *};
use tonic::{Request, Response, Status};

use super::{Api, open, to_the_end};

#[tonic::async_trait]
impl ControllerService for Api {
    async fn status(
        &self,
        request: Request<StatusRequest>,
    ) -> Result<Response<StatusResponse>, Status> {
        let (principal, _) = open(request);
        let [(.., sandboxes), (.., pending_approvals), (.., warm)] = self.gauges(&principal);
        Ok(Response::new(StatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_ms: self.controller.started_ms,
            sandboxes: sandboxes as u64,
            pending_approvals: pending_approvals as u64,
            warm: warm as u64,
            role: principal.role.to_string(),
            team: principal.team,
            sandbox: principal.sandbox,
            url: self.url.clone(),
        }))
    }

    async fn stop(&self, request: Request<StopRequest>) -> Result<Response<StopResponse>, Status> {
        let (principal, StopRequest { now }) = open(request);
        principal.must_own_host("stop the controller")?;
        if now {
            self.controller.hurried.cancel();
        }
        self.controller.stopping.cancel();
        Ok(Response::new(StopResponse {}))
    }

    async fn prune(
        &self,
        request: Request<PruneRequest>,
    ) -> Result<Response<PruneResponse>, Status> {
        let ((principal, request), controller) = (open(request), self.controller.clone());
        let older_than = request
            .older_than_ms
            .map_or(RETENTION, Duration::from_millis);
        Ok(Response::new(
            to_the_end(async move { controller.prune(&principal, older_than).await }).await?,
        ))
    }
}

impl Api {
    /// Each has its name as a metric, what it means, and its value.
    pub(super) fn gauges(&self, principal: &Principal) -> [(&'static str, &'static str, usize); 3] {
        let (sandboxes, approvals) = (&self.controller.sandboxes, &self.controller.approvals);
        [
            (
                "sandboxes",
                "Sandboxes that exist.",
                sandboxes.list(principal).len(),
            ),
            (
                "pending_approvals",
                "Calls that wait for approval.",
                approvals.list(principal).len(),
            ),
            (
                "warm_sandboxes",
                "Sandboxes that wait in pools, which all teams share.",
                sandboxes.count_warm(),
            ),
        ]
    }
}
