//! The tools of an agent.

use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_proto::controller::{call_response::Event, tool_service_server::ToolService, *};
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, respond};
use crate::{
    catalog::{self, Call, Caller, Catalog},
    config,
};

#[tonic::async_trait]
impl ToolService for Api {
    type CallStream = Stream<CallResponse>;

    async fn list_tools(&self, request: Request<ListToolsRequest>) -> Result<Response<ListToolsResponse>, Status> {
        let spec = self.0.spec_of(request.into_inner())?;
        Ok(Response::new(ListToolsResponse { tools: Catalog::new(&spec).describe(&spec, &self.0.secrets) }))
    }

    async fn check_policy(
        &self,
        request: Request<CheckPolicyRequest>,
    ) -> Result<Response<CheckPolicyResponse>, Status> {
        let CheckPolicyRequest { scope, mode, tool, arguments_json } = request.into_inner();
        let mut spec = self.0.spec_of(scope.unwrap_or_default())?;
        spec.permissions.mode = mode.map_or(Ok(spec.permissions.mode), |mode| config::parse_choice("mode", &mode))?;
        let redactor = self.0.secrets.redactor();
        let ruling =
            Catalog::new(&spec).check(&spec, &tool, &arguments_json).map_err(|failure| redactor.failure(failure))?;
        let (decision, mode) = (ruling.decision().name().into(), spec.permissions.mode.to_string());
        Ok(Response::new(CheckPolicyResponse {
            decision,
            reason: redactor.text(&ruling.why).into(),
            rules: ruling.rules,
            mode,
        }))
    }

    async fn call(&self, request: Request<CallRequest>) -> Result<Response<Self::CallStream>, Status> {
        let (controller, request) = (self.0.clone(), request.into_inner());
        let sandbox = controller.sandboxes.find(&request.sandbox)?;
        respond(|replies| async move {
            let context = controller.context(sandbox, replies.reporter(|progress| reply(Event::Progress(progress))));
            let client = Client { replies, no_wait: request.no_wait, left: AtomicBool::new(false) };
            let call = (request.tool.as_str(), request.arguments_json.as_str());
            let result = Call::make(context, &controller.approvals, call, &client, client.cancelled()).await?;
            if client.left.load(Ordering::Acquire) {
                Ok(())
            } else {
                client.replies.send(reply(Event::Result(result))).await
            }
        })
    }

    async fn await_result(
        &self,
        request: Request<AwaitResultRequest>,
    ) -> Result<Response<AwaitResultResponse>, Status> {
        let store = &self.0.store;
        let (id, mut revision) = (store.find_call(&request.get_ref().call_id)?, store.watch_revision());
        loop {
            if let Some(result) = store.result(&id)? {
                return Ok(Response::new(AwaitResultResponse { result: Some(result) }));
            }
            let _ = revision.changed().await;
        }
    }
}

struct Client {
    replies: Replies<CallResponse>,
    no_wait: bool,
    /// It was told `pending`, and the call goes on without it.
    left: AtomicBool,
}

impl Client {
    async fn cancelled(&self) {
        self.replies.0.closed().await;
        if self.left.load(Ordering::Acquire) {
            std::future::pending().await
        }
    }
}

impl Caller for Client {
    fn asking(&self, approval: Approval) {
        self.left.store(self.no_wait, Ordering::Release);
        let pending = self
            .no_wait
            .then(|| Event::Result(catalog::pending(Approval { detail: String::new(), ..approval.clone() })));
        for event in [Event::Asking(approval)].into_iter().chain(pending) {
            // Progress leaves room for these two.
            let _ = self.replies.0.try_send(Ok(reply(event)));
        }
    }
}

fn reply(event: Event) -> CallResponse {
    CallResponse { event: Some(event) }
}
