//! Running the agent loop on a task.

use std::{future::pending, pin::pin};

use sandboxctl_host::principal::Principal;
use sandboxd_proto::{
    Result,
    controller::{AgentEnd, RunAgentRequest, RunAgentResponse, run_agent_response::Event},
};
use tokio::sync::{mpsc, oneshot};
use tracing::debug_span;

use super::{
    Operation, ResponseStream, Service,
    stream::{Responder, spawn_stream},
};

impl Service {
    /// Streams the agents' events, and then how the task ended. Dropping the stream cancels the task.
    pub fn run_agent(
        &self,
        principal: &Principal,
        request: RunAgentRequest,
    ) -> Result<ResponseStream<RunAgentResponse>> {
        let controller = self.authorize(principal, Operation::RunAgent)?.clone();
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let _span = debug_span!("service.run_agent", sandbox = sandbox.id).entered();
        let principal = principal.clone();
        Ok(spawn_stream(|responder| async move {
            // The queue is unbounded so that a slow client, such as one that is asking its user, holds up no agent.
            let (event_sender, events) = mpsc::unbounded_channel();
            let (end_sender, end) = oneshot::channel();
            let run = async {
                let end = controller
                    .run_agent(&principal, &sandbox, request, event_sender)
                    .await;
                let _ = end_sender.send(end);
                pending().await
            };
            let run_and_report = async {
                tokio::select! {
                    sent = send_events(&responder, events, end) => sent,
                    never = run => never,
                }
            };
            responder.until_closed(run_and_report).await
        }))
    }
}

/// Sends every queued event before the end.
async fn send_events(
    responder: &Responder<RunAgentResponse>,
    mut events: mpsc::UnboundedReceiver<RunAgentResponse>,
    end: oneshot::Receiver<Result<AgentEnd>>,
) -> Result<()> {
    let mut end = pin!(end);
    let end = loop {
        tokio::select! {
            biased;
            Some(event) = events.recv() => responder.send(event).await?,
            Ok(end) = &mut end => break end?,
        }
    };
    responder
        .send(RunAgentResponse {
            agent: String::new(),
            event: Some(Event::End(end)),
        })
        .await
}
