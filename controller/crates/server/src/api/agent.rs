//! The agent loop.

use sandboxd_proto::controller::{
    RunAgentRequest, RunAgentResponse, agent_service_server::AgentService,
    run_agent_response::Event,
};
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use super::{Api, Stream, open, respond};

#[tonic::async_trait]
impl AgentService for Api {
    type RunAgentStream = Stream<RunAgentResponse>;

    async fn run_agent(
        &self,
        request: Request<RunAgentRequest>,
    ) -> Result<Response<Self::RunAgentStream>, Status> {
        let (controller, (principal, request)) = (self.controller.clone(), open(request));
        let sandbox = self.using(&principal, &request.sandbox)?;
        respond(|replies| async move {
            // A client that is slow to read, as while it asks its user, holds up no agent.
            let ((events, mut queue), (ended, end)) =
                (mpsc::unbounded_channel(), tokio::sync::oneshot::channel());
            let work = async {
                let _ = ended.send(
                    controller
                        .run_agent((&principal, &sandbox), request, events)
                        .await,
                );
                std::future::pending().await
            };
            let tell = async {
                let mut end = std::pin::pin!(end);
                loop {
                    tokio::select! {
                        biased;
                        Some(event) = queue.recv() => replies.send(event).await?,
                        Ok(end) = &mut end => break replies.send(RunAgentResponse { agent: String::new(), event: Some(Event::End(end?)) }).await,
                    }
                }
            };
            replies
                .while_wanted(async {
                    tokio::select! { told = tell => told, never = work => never }
                })
                .await
        })
    }
}
