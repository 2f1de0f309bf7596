//! The commands of an operator or an orchestrator.

use std::{sync::Arc, time::Duration};

use sandboxctl_host::principal::Role;
use sandboxctl_sandbox::{Sandbox, describe_exit};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{control_request::Action, exec_service_server::ExecService, *},
    daemon::{StartRequest, start_response::Event},
};
use serde_json::json;
use tokio::time::{self, Instant};
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, open, respond};

/// How long the daemon has to start or signal a command, and after its timeout to report its end.
const GRACE: Duration = Duration::from_secs(30);
const MAX_WAIT_MS: u64 = 600_000;

#[tonic::async_trait]
impl ExecService for Api {
    type ExecStream = Stream<ExecResponse>;

    async fn exec(
        &self,
        request: Request<ExecRequest>,
    ) -> Result<Response<Self::ExecStream>, Status> {
        let (store, (principal, request)) = (self.controller.store.clone(), open(request));
        let sandbox = self.using(&principal, &request.sandbox)?;
        let command = StartRequest {
            init: sandbox.spec.init.clone().unwrap_or_default(),
            ..request.command.unwrap_or_default()
        };
        if !command.user.is_empty() {
            principal.must_be(Role::Operator, "choose the user")?;
        }
        let argv: Vec<_> = command
            .argv
            .iter()
            .map(|word| String::from_utf8_lossy(word))
            .collect();
        // The values of variables stay out of the history.
        let arguments = json!({"argv": argv, "script": command.script, "cwd": command.cwd, "user": command.user, "env": Vec::from_iter(command.env.keys())});
        let entry = sandbox.recorder.command(
            &principal,
            "exec",
            &command.script.clone().unwrap_or_else(|| argv.join(" ")),
            &arguments,
        )?;
        store.begin(&entry);
        respond(|replies| async move {
            let ended = replies
                .while_wanted(forward(&sandbox, command, &replies))
                .await;
            let ended = match ended {
                Err(_) if sandbox.removed.is_cancelled() => Err(sandbox.gone()),
                Err(failure) => Err(sandbox.explain(failure).await),
                ended => ended,
            };
            store.conclude(entry, ended.as_ref().map(|(outcome, _)| outcome.as_str()));
            let (_, last_event) = ended?;
            replies
                .send(ExecResponse {
                    history_warning: store.history_warning(),
                    ..last_event
                })
                .await
        })
    }

    async fn control(
        &self,
        request: Request<ControlRequest>,
    ) -> Result<Response<ControlResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self.using(&principal, &request.sandbox)?;
        // Input for a paused command waits in its pipe.
        let mut processes = sandbox.daemon_even_if_paused().await?.processes();
        match request.action {
            // A command may leave its input unread for as long as it likes.
            Some(Action::Input(input)) => drop(processes.write_input(input).await?),
            Some(Action::Signal(signal)) => {
                drop(answer(&sandbox, GRACE, processes.signal(signal)).await?)
            }
            Some(Action::Resize(size)) => {
                drop(answer(&sandbox, GRACE, processes.resize(size)).await?)
            }
            Some(Action::Kill(kill)) => drop(answer(&sandbox, GRACE, processes.kill(kill)).await?),
            None => return Err(Reason::InvalidInput.because("no action is given").into()),
        }
        Ok(Response::new(ControlResponse {}))
    }

    async fn read_process(
        &self,
        request: Request<ReadProcessRequest>,
    ) -> Result<Response<ReadProcessResponse>, Status> {
        let (principal, ReadProcessRequest { sandbox, read }) = open(request);
        let (sandbox, mut read) = (self.using(&principal, &sandbox)?, read.unwrap_or_default());
        read.wait_ms = read.wait_ms.min(MAX_WAIT_MS);
        let (mut processes, patience) = (
            sandbox.daemon().await?.processes(),
            GRACE + Duration::from_millis(read.wait_ms),
        );
        let output = answer(&sandbox, patience, processes.read_output(read))
            .await?
            .into_inner();
        Ok(Response::new(ReadProcessResponse {
            output: Some(output),
        }))
    }

    async fn list_processes(
        &self,
        request: Request<ListProcessesRequest>,
    ) -> Result<Response<ListProcessesResponse>, Status> {
        let (principal, request) = open(request);
        let sandbox = self.using(&principal, &request.sandbox)?;
        let listed = answer(
            &sandbox,
            GRACE,
            sandbox.daemon_even_if_paused().await?.list_processes(),
        )
        .await?;
        Ok(Response::new(ListProcessesResponse {
            processes: listed.into_inner().processes,
        }))
    }
}

/// Returns how the command ended, and the last event, which is sent only once that is on record.
async fn forward(
    sandbox: &Arc<Sandbox>,
    command: StartRequest,
    replies: &Replies<ExecResponse>,
) -> Result<(String, ExecResponse)> {
    let (background, timeout) = (
        command.background,
        Some(command.timeout_ms).filter(|timeout| *timeout > 0),
    );
    // Only time spent waiting for the daemon counts, and not time spent frozen or waiting for a slow reader.
    let mut patience = timeout.map_or(Duration::MAX, |timeout| {
        Duration::from_millis(timeout) + GRACE
    });
    let (daemon, mut started, start) = (sandbox.daemon().await?, false, Instant::now());
    let mut events = answer(sandbox, GRACE, daemon.processes().start(command))
        .await?
        .into_inner();
    loop {
        let asked = sandbox.clock.now();
        let event = match sandbox
            .clock
            .timeout(if started { patience } else { GRACE }, events.message())
            .await
        {
            Some(event) => event?,
            None => return Err(stopped_answering(sandbox).await),
        };
        started = true;
        patience = patience.saturating_sub(sandbox.clock.now().saturating_sub(asked));
        let outcome = match event.as_ref().and_then(|event| event.event.as_ref()) {
            Some(Event::Exit(exit)) => describe_exit(exit),
            Some(Event::Started(_)) if background => "started".to_owned(),
            Some(_) => {
                replies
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
        return Ok((
            outcome,
            ExecResponse {
                event,
                refusals,
                history_warning: None,
            },
        ));
    }
}

/// Waits for a call that the daemon answers even while the sandbox is frozen.
async fn answer<T>(
    sandbox: &Sandbox,
    patience: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    match time::timeout(patience, call).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(stopped_answering(sandbox).await),
    }
}

async fn stopped_answering(sandbox: &Sandbox) -> Failure {
    sandbox.end_if_hung().await;
    Reason::OutcomeUnknown
        .because("the sandbox stopped answering")
        .hint("it starts again with its files on its next use")
}
