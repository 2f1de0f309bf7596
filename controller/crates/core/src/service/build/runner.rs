//! Runs each `RUN` of a build in a sandbox of its own.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use sandboxctl_build::{RunCommand, Runner};
use sandboxctl_config::{BackendName, Profile, SandboxSettings};
use sandboxctl_host::principal::Principal;
use sandboxctl_images::Image;
use sandboxctl_layers::{Holder, Stack};
use sandboxctl_sandbox::{
    CommandEvent, InUse, Refusal, Sandbox, describe_exit, granted_default_hosts, parse_hosts,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{BuildOptions, BuildResponse, CreateRequest, build_response::Event},
    daemon::{Exit, StartRequest},
};
use serde_json::json;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

use super::response;
use crate::{
    controller::Controller,
    service::{exec::history_entry, stream::Responder},
};

#[derive(Clone)]
pub(super) struct SandboxRunner {
    pub controller: Arc<Controller>,
    pub principal: Principal,
    pub responder: Responder<BuildResponse>,
    profile_name: Option<String>,
    profile: Profile,
    allow_hosts: Vec<String>,
    /// Each `RUN` has a task, which outlives a cancelled build to remove its sandbox.
    tasks: TaskTracker,
}

impl SandboxRunner {
    pub(super) fn new(
        controller: Arc<Controller>,
        principal: Principal,
        options: &BuildOptions,
        profile: &Profile,
        responder: Responder<BuildResponse>,
    ) -> Result<Self> {
        parse_hosts(&options.allow_hosts)?;
        let mut allow_hosts = options.allow_hosts.clone();
        allow_hosts.extend(granted_default_hosts(
            &principal,
            profile,
            &options.default_hosts,
        )?);
        Ok(Self {
            controller,
            principal,
            responder,
            profile_name: options.profile.clone(),
            profile: reduce_profile(profile.clone())?,
            allow_hosts,
            tasks: TaskTracker::new(),
        })
    }

    pub(super) async fn wait_for_cleanup(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn run_in_new_sandbox(
        self,
        image: Image,
        command: RunCommand,
        cancelled: CancellationToken,
    ) -> Result<Stack> {
        let sandbox = InUse::new(self.create_sandbox(&image, &command, &cancelled).await?);
        let ran = self.run_recorded(&sandbox, command, &cancelled).await;
        // This keeps the layers past the removal, which ends any process that could still write to them.
        let layers = self
            .controller
            .sandboxes
            .host()
            .layers
            .stack(Holder::Sandbox(&sandbox.id));
        let was_removed = sandbox.removed.is_cancelled();
        let removed = self
            .controller
            .sandboxes
            .remove(&self.principal, &sandbox)
            .await;
        if was_removed {
            return Err(sandbox.removed_error());
        }
        ran.and(removed).and(layers)
    }

    async fn create_sandbox(
        &self,
        image: &Image,
        command: &RunCommand,
        cancelled: &CancellationToken,
    ) -> Result<Arc<Sandbox>> {
        let mut profile = self.profile.clone();
        profile.sandbox.get_or_insert_default().image = Some(image.id.clone());
        let mut request = CreateRequest {
            profile: self.profile_name.clone(),
            working_directory: Some(command.workdir.clone()),
            ephemeral: true,
            ..Default::default()
        };
        if command.has_network {
            request.allow_hosts.clone_from(&self.allow_hosts);
        } else {
            profile.network = None;
        }
        let progress = self
            .responder
            .progress_reporter(|progress| response(Event::Progress(progress)));
        let creating =
            self.controller
                .create(&self.principal, request, Some(profile), &progress, || {
                    cancelled.cancelled()
                });
        Ok(creating.await?.sandbox)
    }

    /// Runs the command with an entry in the sandbox's history, and fails unless it succeeds.
    async fn run_recorded(
        &self,
        sandbox: &Arc<Sandbox>,
        command: RunCommand,
        cancelled: &CancellationToken,
    ) -> Result<()> {
        let request = StartRequest {
            argv: command.argv.into_iter().map(Bytes::from).collect(),
            env: command.env,
            user: command.user,
            merge_output: true,
            ..Default::default()
        };
        let mut entry = history_entry(&self.principal, sandbox, &request)?;
        self.controller.store.begin(&entry);
        let start = Instant::now();
        let exit = match cancelled
            .run_until_cancelled(self.relay_output(sandbox, request))
            .await
        {
            Some(Ok(exit)) => Ok(exit),
            Some(Err(failure)) => Err(sandbox.explain(failure).await),
            None => Err(Failure::caller_gone()),
        };
        if let Ok(exit) = &exit {
            entry.usage = exit.into();
        }
        let outcome = exit.as_ref().map(describe_exit);
        self.controller
            .store
            .conclude(entry, outcome.as_deref().map_err(|failure| *failure));
        let exit = exit?;
        if exit.code == Some(0) {
            return Ok(());
        }
        let failure =
            Reason::ToolFailed.because(format!("the command failed: {}", describe_exit(&exit)));
        Err(
            match sandbox.gateway.refused_since(start).into_iter().next() {
                Some(Refusal {
                    reason: Reason::Denied,
                    endpoint: Some(endpoint),
                    ..
                }) => failure.hint(format!(
                    "it was not allowed to connect; add --allow-host {}",
                    endpoint.pattern()
                )),
                Some(refusal) => failure.hint(refusal.message),
                None => failure,
            },
        )
    }

    async fn relay_output(&self, sandbox: &Arc<Sandbox>, request: StartRequest) -> Result<Exit> {
        let mut events = sandbox.daemon().await?.spawn(request).await?;
        let mut is_in_line = false;
        loop {
            match events.next().await? {
                CommandEvent::Stdout(data) | CommandEvent::Stderr(data) => {
                    is_in_line = !data.ends_with(b"\n");
                    self.responder.send(response(Event::Output(data))).await?;
                }
                CommandEvent::Exit(exit) => {
                    if is_in_line {
                        self.log(String::new()).await?;
                    }
                    return Ok(exit);
                }
            }
        }
    }
}

impl Runner for SandboxRunner {
    async fn run(&self, image: &Image, command: RunCommand) -> Result<Stack> {
        let cancelled = CancellationToken::new();
        let _cancel_on_drop = cancelled.clone().drop_guard();
        let running = self
            .clone()
            .run_in_new_sandbox(image.clone(), command, cancelled);
        let task = self.tasks.spawn(running.in_current_span());
        task.await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }

    fn network_rules(&self) -> String {
        json!([self.profile.network, self.allow_hosts]).to_string()
    }

    async fn log(&self, line: String) -> Result<()> {
        self.responder
            .send(response(Event::Output((line + "\n").into())))
            .await
    }
}

/// Keeps only a profile's limits and network rules. Its variables, `init`, host paths and tools must not reach an image.
fn reduce_profile(profile: Profile) -> Result<Profile> {
    let settings = profile.sandbox.unwrap_or_default();
    if settings.runtime.is_some() {
        let failure = Reason::Setup
            .because(
                "the profile names a `runtime`, and RUN uses the local backend, which has none",
            )
            .hint("name another profile with --profile");
        return Err(profile.origins.locate_error("runtime", failure));
    }
    Ok(Profile {
        sandbox: Some(SandboxSettings {
            backend: Some(BackendName::Local),
            memory: settings.memory,
            cpus: settings.cpus,
            pids: settings.pids,
            disk: settings.disk,
            bare: true,
            ..Default::default()
        }),
        network: profile.network,
        teams: profile.teams,
        max_sandboxes: profile.max_sandboxes,
        origins: profile.origins,
        ..Profile::plain()
    })
}
