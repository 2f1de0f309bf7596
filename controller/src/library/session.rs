//! A controller in process, its state, and its one sandbox.

use std::{
    path::PathBuf,
    sync::{Arc, Weak},
};

use sandboxctl_config::Profile;
use sandboxctl_core::{
    catalog::Caller,
    controller::{CallOrigin, Controller, take_lock},
};
use sandboxctl_host::{
    home::Home,
    principal::{DEFAULT_TEAM, Principal},
    progress::ProgressReporter,
};
use sandboxctl_policy::Answer;
use sandboxctl_sandbox::host_env;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, CreateRequest},
};

use super::{ToolsBuilder, setup::Judge};

pub(super) struct Session {
    pub controller: Arc<Controller>,
    pub call_origin: CallOrigin,
    scratch: Option<Scratch>,
    runtime: tokio::runtime::Handle,
}

/// A state folder that goes with its session.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = sandboxd_archive::remove_tree(&self.0);
    }
}

impl Session {
    pub(super) async fn start(builder: ToolsBuilder, profile: Profile) -> Result<Self> {
        let setup = builder.setup.clone();
        let (state, scratch) = match &setup.state {
            Some(state) => (
                std::path::absolute(state)
                    .map_err(|error| Failure::io("find the state folder", error))?,
                None,
            ),
            None => {
                let made = tempfile::Builder::new().prefix("sandboxctl-").tempdir();
                let folder = made
                    .map_err(|error| Failure::io("make a state folder", error))?
                    .keep();
                (folder.clone(), Some(Scratch(folder)))
            }
        };
        let (config, name) = setup.origin.unzip();
        let home = Home {
            config: config.unwrap_or_else(|| state.join("config.toml")),
            state,
        };
        let open = tokio::task::spawn_blocking(move || {
            // A `Tools` that was just dropped may still be removing its sandbox.
            let is_taken = |home: &Home| {
                take_lock(home).is_err_and(|failure| failure.reason == Reason::AlreadyExists)
            };
            (0..500)
                .take_while(|_| is_taken(&home))
                .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(10)));
            Controller::open(&home, true, Arc::default(), builder.catalog)
        });
        let controller = open
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))??;
        if scratch.is_some() {
            controller.vault.of(DEFAULT_TEAM)?.mark_fleeting();
        }
        for (name, value) in setup.secrets {
            controller.vault.of(DEFAULT_TEAM)?.lend(&name, value)?;
        }
        let mount = setup
            .mount
            .map(|folder| folder.to_string_lossy().into_owned());
        let request = CreateRequest {
            profile: name,
            mount,
            share: setup.share,
            ephemeral: true,
            host_env: host_env(),
            ..Default::default()
        };
        let (principal, progress) = (Principal::owner(), ProgressReporter::new(|_| {}));
        // Unoptimized, these futures would fill a small thread's stack.
        let made = Box::pin(controller.create(
            &principal,
            (request, Some(profile)),
            &progress,
            std::future::pending,
        ))
        .await?;
        if let Some(client) = setup.client {
            let _ = made.sandbox.gateway.net()?.own_client.set(client);
        }
        let caller = Arc::new(Callback(Arc::downgrade(&controller), setup.approver));
        let call_origin = CallOrigin {
            caller,
            ..controller.call_origin(&Principal::owner(), &made.sandbox)?
        };
        Ok(Self {
            controller,
            call_origin,
            scratch,
            runtime: tokio::runtime::Handle::current(),
        })
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.controller
            .sandboxes
            .remove(&Principal::owner(), &self.call_origin.sandbox)
            .await
    }
}

impl Drop for Session {
    /// On a runtime that is ending, the task is dropped with all that it holds, and the daemon ends with its connection.
    fn drop(&mut self) {
        if !self.call_origin.sandbox.removed.is_cancelled() {
            let (controller, sandbox, scratch) = (
                self.controller.clone(),
                self.call_origin.sandbox.clone(),
                self.scratch.take(),
            );
            self.runtime.spawn(async move {
                controller.sandboxes.discard(&sandbox).await;
                drop(scratch);
            });
        }
    }
}

/// Stands in for the operator.
struct Callback(Weak<Controller>, Option<Judge>);

impl Caller for Callback {
    fn asking(&self, approval: Approval) {
        let (controller, judge, id) = (self.0.clone(), self.1.clone(), approval.call_id.clone());
        tokio::spawn(async move {
            let answer = match judge.filter(|_| approval.questions.is_empty()) {
                None => Answer::Denied(Some(format!(
                    "it needs approval, and nobody is there to ask: {}",
                    approval.reason
                ))),
                // One that panics has not said yes.
                Some(judge) => match tokio::spawn(async move { judge(approval).await }).await {
                    Ok(true) => Answer::Approved(Vec::new()),
                    _ => Answer::Denied(None),
                },
            };
            controller.upgrade().map(|controller| {
                controller
                    .approvals
                    .answer(&Principal::owner(), &id, answer)
            })
        });
    }
}
