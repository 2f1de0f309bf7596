//! The commands that an operator or an orchestrator runs in a sandbox.

use std::{sync::Arc, time::Duration};

use sandboxctl_host::{principal::Principal, store::Entry};
use sandboxctl_sandbox::{Sandbox, describe_exit};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        ControlRequest, ControlResponse, ExecRequest, ExecResponse, ListProcessesRequest,
        ListProcessesResponse, ReadProcessRequest, ReadProcessResponse, control_request::Action,
    },
    daemon::{StartRequest, start_response::Event},
    usage::ResourceUsage,
};
use serde_json::json;
use tokio::time::{self, Instant};

use super::{
    Operation, ResponseStream, Service,
    stream::{Responder, spawn_stream},
};

/// How long the daemon has to start or signal a command, and after its timeout to report its end.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_WAIT_MS: u64 = 600_000;

impl Service {
    pub fn exec(
        &self,
        principal: &Principal,
        request: ExecRequest,
    ) -> Result<ResponseStream<ExecResponse>> {
        let controller = self.authorize(principal, Operation::Exec)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let command = StartRequest {
            init: sandbox.spec.machine.init.clone().unwrap_or_default(),
            ..request.command.unwrap_or_default()
        };
        sandbox.check_user(principal, &command.user)?;
        let mut entry = history_entry(principal, &sandbox, &command)?;
        let store = controller.store.clone();
        store.begin(&entry);
        Ok(spawn_stream(|responder| async move {
            let mut was_sent = false;
            let running = run_command(&sandbox, command, &responder, &mut was_sent);
            let end = match responder
                .until_closed(sandbox.unless_rolled_back(running))
                .await
            {
                Ok(end) => Ok(end),
                Err(_) if sandbox.removed.is_cancelled() => Err(sandbox.removed_error()),
                Err(failure) if was_sent => Err(not_retryable(sandbox.explain(failure).await)),
                Err(failure) => Err(sandbox.explain(failure).await),
            };
            if let Ok(end) = &end {
                entry.usage = end.usage;
            }
            sandbox.wait_for_room().await;
            store.conclude(entry, end.as_ref().map(|end| end.outcome.as_str()));
            let mut response = end?.last_response;
            response.history_warning = store.history_warning();
            responder.send(response).await
        }))
    }

    /// Sends input, a signal or a terminal size to a running command, or kills it.
    pub async fn control(
        &self,
        principal: &Principal,
        request: ControlRequest,
    ) -> Result<ControlResponse> {
        let controller = self.authorize(principal, Operation::Control)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        // Input for a paused command waits in its pipe.
        let mut processes = sandbox.daemon_even_if_paused().await?.processes();
        match request.action {
            Some(Action::Input(input)) => {
                // There is no timeout, because a command may leave its input unread for as long as it likes.
                processes.write_input(input).await?;
            }
            Some(Action::Signal(signal)) => {
                let summary = format!("{} to {}", signal.signal, signal.process_id);
                let arguments = json!({"process_id": signal.process_id, "signal": signal.signal});
                let entry = sandbox
                    .recorder
                    .command(principal, "signal", &summary, &arguments)?;
                let outcome =
                    await_daemon(&sandbox, DAEMON_TIMEOUT, processes.signal(signal)).await;
                controller
                    .store
                    .conclude(entry, outcome.as_ref().map(|_| "sent"));
                outcome?;
            }
            Some(Action::Resize(size)) => {
                await_daemon(&sandbox, DAEMON_TIMEOUT, processes.resize(size)).await?;
            }
            Some(Action::Kill(kill)) => {
                let arguments = json!({"process_id": kill.process_id});
                let entry =
                    sandbox
                        .recorder
                        .command(principal, "kill", &kill.process_id, &arguments)?;
                let outcome = await_daemon(&sandbox, DAEMON_TIMEOUT, processes.kill(kill)).await;
                controller
                    .store
                    .conclude(entry, outcome.as_ref().map(|_| "killed"));
                outcome?;
            }
            None => return Err(Reason::InvalidInput.because("no action is given")),
        }
        Ok(ControlResponse {})
    }

    pub async fn read_process(
        &self,
        principal: &Principal,
        request: ReadProcessRequest,
    ) -> Result<ReadProcessResponse> {
        let controller = self.authorize(principal, Operation::ReadProcess)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let mut read = request.read.unwrap_or_default();
        read.wait_ms = read.wait_ms.min(MAX_WAIT_MS);
        let timeout = DAEMON_TIMEOUT + Duration::from_millis(read.wait_ms);
        let reading = async {
            let mut processes = sandbox.daemon().await?.processes();
            await_daemon(&sandbox, timeout, processes.read_output(read)).await
        };
        let output = sandbox.unless_rolled_back(reading).await?;
        Ok(ReadProcessResponse {
            output: Some(output),
        })
    }

    pub async fn list_processes(
        &self,
        principal: &Principal,
        request: ListProcessesRequest,
    ) -> Result<ListProcessesResponse> {
        let controller = self.authorize(principal, Operation::ListProcesses)?;
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let daemon = sandbox.daemon_even_if_paused().await?;
        let list = await_daemon(&sandbox, DAEMON_TIMEOUT, daemon.list_processes()).await?;
        Ok(ListProcessesResponse {
            processes: list.processes,
        })
    }
}

pub(super) fn history_entry(
    principal: &Principal,
    sandbox: &Sandbox,
    command: &StartRequest,
) -> Result<Entry> {
    let argv: Vec<_> = command
        .argv
        .iter()
        .map(|word| String::from_utf8_lossy(word))
        .collect();
    // The values of variables stay out of the history.
    let variable_names: Vec<_> = command.env.keys().collect();
    let arguments = json!({
        "argv": argv,
        "script": command.script,
        "cwd": command.cwd,
        "user": command.user,
        "env": variable_names,
    });
    let summary = command.script.clone().unwrap_or_else(|| argv.join(" "));
    sandbox
        .recorder
        .command(principal, "exec", &summary, &arguments)
}

struct CommandEnd {
    /// How the command ended, for the history.
    outcome: String,
    usage: ResourceUsage,
    /// Held back until the outcome is recorded.
    last_response: ExecResponse,
}

/// A command that was cut off may have done part of its work, so it must not be reported as safe to retry.
fn not_retryable(failure: Failure) -> Failure {
    if failure.reason != Reason::Unavailable {
        return failure;
    }
    let interrupted = Failure {
        reason: Reason::OutcomeUnknown,
        message: format!(
            "the sandbox stopped during the command: {}",
            failure.message
        ),
        ..failure
    };
    interrupted.default_hint("check what the command has done before you run it again")
}

/// Starts a command, and sends the client each of its events but the last. Sets `was_sent` once the command may run.
async fn run_command(
    sandbox: &Arc<Sandbox>,
    command: StartRequest,
    responder: &Responder<ExecResponse>,
    was_sent: &mut bool,
) -> Result<CommandEnd> {
    let in_background = command.background;
    // Only time spent waiting for the daemon counts, and not time spent paused or waiting for a slow reader.
    let mut time_left = match command.timeout_ms {
        0 => Duration::MAX,
        timeout_ms => Duration::from_millis(timeout_ms) + DAEMON_TIMEOUT,
    };
    let daemon = sandbox.daemon().await?;
    let start = Instant::now();
    *was_sent = true;
    let mut events =
        await_daemon(sandbox, DAEMON_TIMEOUT, daemon.processes().start(command)).await?;
    let mut timeout = DAEMON_TIMEOUT;
    loop {
        let wait_start = sandbox.clock.now();
        let Some(event) = sandbox.clock.timeout(timeout, events.message()).await else {
            return Err(handle_unresponsive(sandbox).await);
        };
        let event = event?;
        let waited = sandbox.clock.now().saturating_sub(wait_start);
        time_left = time_left.saturating_sub(waited);
        timeout = time_left;

        let (outcome, usage) = match event.as_ref().and_then(|event| event.event.as_ref()) {
            Some(Event::Exit(exit)) => (describe_exit(exit), exit.into()),
            Some(Event::Started(_)) if in_background => {
                ("started".to_owned(), ResourceUsage::default())
            }
            Some(_) => {
                responder
                    .send(ExecResponse {
                        event,
                        ..Default::default()
                    })
                    .await?;
                continue;
            }
            None => {
                return Err(
                    Reason::OutcomeUnknown.because("the sandbox did not say how the command ended")
                );
            }
        };
        let refusals = sandbox.gateway.refused_since(start.into_std());
        let last_response = ExecResponse {
            event,
            refusals: refusals
                .into_iter()
                .map(|refusal| refusal.message)
                .collect(),
            history_warning: None,
        };
        return Ok(CommandEnd {
            outcome,
            usage,
            last_response,
        });
    }
}

/// Waits for a call that the daemon answers even while the sandbox is paused.
async fn await_daemon<T>(
    sandbox: &Sandbox,
    timeout: Duration,
    call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
) -> Result<T> {
    match time::timeout(timeout, call).await {
        Ok(response) => Ok(response?.into_inner()),
        Err(_) => Err(handle_unresponsive(sandbox).await),
    }
}

/// Ends the daemon if it hangs, and returns the failure to report.
async fn handle_unresponsive(sandbox: &Sandbox) -> Failure {
    sandbox.kill_if_hung().await;
    Reason::OutcomeUnknown
        .because("the sandbox stopped answering")
        .hint("it starts again with its files on its next use")
}
