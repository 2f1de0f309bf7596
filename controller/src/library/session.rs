//! A controller in process, its state, and its one sandbox. The program acts as the controller's owner.

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::TryStreamExt;
use sandboxctl_config::Profile;
use sandboxctl_core::{
    catalog::Caller,
    controller::{Controller, take_lock},
    service::{EmbeddedRequest, EmbeddedSandbox, Service},
};
use sandboxctl_host::{home::Home, principal::Principal};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        Approval, CallRequest, CreateRequest, DecideRequest, GetArtifactRequest, ListToolsResponse,
        ToolResult,
    },
};

use super::{ToolsBuilder, setup::Approver};

const LOCK_ATTEMPTS: usize = 500;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

pub(super) struct Session {
    service: Arc<Service>,
    sandbox: EmbeddedSandbox,
    temporary_state: Option<TemporaryState>,
    runtime: tokio::runtime::Handle,
}

impl Session {
    pub(super) async fn start(builder: ToolsBuilder, profile: Profile) -> Result<Self> {
        let setup = builder.setup;
        let catalog = builder.catalog;
        let mut temporary_state = None;
        let state = match &setup.state {
            Some(state) => std::path::absolute(state)
                .map_err(|error| Failure::io("find the state directory", error))?,
            None => temporary_state.insert(TemporaryState::create()?).0.clone(),
        };
        let config = match &setup.profile_source {
            Some(source) => source.file.clone(),
            None => state.join("config.toml"),
        };
        let home = Home { config, state };
        let backends = crate::backends();
        let host_env = backends.host_env();
        let open = tokio::task::spawn_blocking(move || {
            wait_until_unlocked(&home);
            Controller::open(&home, true, Arc::default(), catalog, backends)
        });
        let controller = open
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))??;
        let service = Arc::new(Service::new(controller));

        let request = EmbeddedRequest {
            create: CreateRequest {
                profile: setup.profile_source.map(|source| source.name),
                mount: setup
                    .mount
                    .map(|directory| directory.to_string_lossy().into_owned()),
                share: setup.share,
                ephemeral: true,
                host_env,
                ..Default::default()
            },
            profile,
            secrets: setup.secrets,
            has_temporary_state: temporary_state.is_some(),
            http_client: setup.client,
            caller: Arc::new(ApprovalHandler {
                service: Arc::downgrade(&service),
                approver: setup.approver,
            }),
        };
        let sandbox = service
            .create_embedded(&Principal::owner(), request)
            .await?;
        Ok(Self {
            service,
            sandbox,
            temporary_state,
            runtime: tokio::runtime::Handle::current(),
        })
    }

    pub(super) async fn list_tools(&self, message: Option<&str>) -> Result<ListToolsResponse> {
        self.service
            .list_embedded_tools(&Principal::owner(), &self.sandbox, message)
            .await
    }

    pub(super) async fn call(&self, request: CallRequest) -> Result<ToolResult> {
        self.service
            .call_embedded(&Principal::owner(), &self.sandbox, request)
            .await
    }

    pub(super) async fn read_artifact(&self, id: &str) -> Result<Vec<u8>> {
        let request = GetArtifactRequest {
            artifact: id.into(),
        };
        let mut chunks = self
            .service
            .get_artifact(&Principal::owner(), request)
            .await?;
        let mut content = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            content.extend_from_slice(&chunk.data);
        }
        Ok(content)
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.service
            .remove_embedded(&Principal::owner(), &self.sandbox)
            .await
    }
}

impl Drop for Session {
    /// On a runtime that is ending, the task is dropped with all that it holds, and the daemon ends with its connection.
    fn drop(&mut self) {
        if self.sandbox.is_removed() {
            return;
        }
        let service = self.service.clone();
        let sandbox = self.sandbox.clone();
        let temporary_state = self.temporary_state.take();
        self.runtime.spawn(async move {
            let _ = service
                .discard_embedded(&Principal::owner(), &sandbox)
                .await;
            drop(temporary_state);
        });
    }
}

/// A state directory that is deleted with its session.
struct TemporaryState(PathBuf);

impl TemporaryState {
    fn create() -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("sandboxctl-")
            .tempdir()
            .map_err(|error| Failure::io("make a state directory", error))?;
        Ok(Self(directory.keep()))
    }
}

impl Drop for TemporaryState {
    fn drop(&mut self) {
        let _ = sandboxd_archive::remove_tree(&self.0);
    }
}

/// Waits a few seconds for the state's lock, because a `Tools` that was just dropped may still be removing its sandbox.
fn wait_until_unlocked(home: &Home) {
    for _ in 0..LOCK_ATTEMPTS {
        let is_locked =
            take_lock(home).is_err_and(|failure| failure.reason == Reason::AlreadyExists);
        if !is_locked {
            return;
        }
        std::thread::sleep(LOCK_RETRY_DELAY);
    }
}

/// Decides approvals in place of an operator, by the program's callback.
struct ApprovalHandler {
    service: Weak<Service>,
    approver: Option<Approver>,
}

impl Caller for ApprovalHandler {
    fn asking(&self, approval: Approval) {
        let service = self.service.clone();
        let approver = self.approver.clone();
        tokio::spawn(async move {
            let decision = ask_approver(approver, approval).await;
            if let Some(service) = service.upgrade() {
                // The call may have been cancelled meanwhile.
                let _ = service.decide(&Principal::owner(), decision).await;
            }
        });
    }
}

async fn ask_approver(approver: Option<Approver>, approval: Approval) -> DecideRequest {
    let mut decision = DecideRequest {
        call_id: approval.call_id.clone(),
        approve: false,
        ..Default::default()
    };
    match approver {
        // The callback can only say yes or no, so it is not asked questions.
        Some(approver) if approval.questions.is_empty() => {
            // A callback that panics has not said yes.
            let approved = tokio::spawn(async move { approver(approval).await });
            decision.approve = approved.await.unwrap_or(false);
        }
        _ => {
            let why = approval.reason;
            decision.reason = Some(format!(
                "it needs approval, and nobody is there to ask: {why}"
            ));
        }
    }
    decision
}
