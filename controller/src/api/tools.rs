//! The tools of an agent.

use std::sync::atomic::{AtomicBool, Ordering};

use sandboxd_proto::controller::{call_response::Event, tool_service_server::ToolService, *};
use tonic::{Request, Response, Status};

use super::{Api, Replies, Stream, open, respond};
use crate::{
    catalog::{self, Caller, Catalog},
    config,
    controller::client_may_decide,
    store::Scope,
};

#[tonic::async_trait]
impl ToolService for Api {
    type CallStream = Stream<CallResponse>;

    async fn list_tools(&self, request: Request<ListToolsRequest>) -> Result<Response<ListToolsResponse>, Status> {
        let (who, request) = open(request);
        let (spec, team) = self.controller.spec_of(&who, request)?;
        let secrets = self.controller.vault.of(&team)?;
        Ok(Response::new(ListToolsResponse { tools: Catalog::new(&spec).describe(&spec, &secrets) }))
    }

    async fn check_policy(
        &self,
        request: Request<CheckPolicyRequest>,
    ) -> Result<Response<CheckPolicyResponse>, Status> {
        let (who, CheckPolicyRequest { scope, mode, tool, arguments_json }) = open(request);
        let (mut spec, team) = self.controller.spec_of(&who, scope.unwrap_or_default())?;
        spec.permissions.mode = mode.map_or(Ok(spec.permissions.mode), |mode| config::parse_choice("mode", &mode))?;
        let redactor = self.controller.vault.of(&team)?.redactor();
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
        let (controller, (who, request)) = (self.controller.clone(), open(request));
        let sandbox = self.using(&who, &request.sandbox)?;
        respond(|replies| async move {
            let (progress, may_decide) =
                (replies.reporter(|progress| reply(Event::Progress(progress))), client_may_decide(&who, &sandbox));
            let client = Client { replies, no_wait: request.no_wait, may_decide, left: AtomicBool::new(false) };
            let result = controller.call((&who, sandbox), &request, (&client, progress), client.cancelled()).await?;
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
        let (store, (who, request)) = (&self.controller.store, open(request));
        let id = store.find_call(&Scope::of(&who), &request.call_id)?;
        let result = match store.result(&id)? {
            Some(result) => result,
            None if request.no_wait => match self.controller.approvals.get(&who, &id) {
                Ok((approval, _)) => catalog::pending(approval),
                Err(_) => catalog::running(id),
            },
            None => store.await_result(&id).await?,
        };
        Ok(Response::new(AwaitResultResponse { result: Some(result) }))
    }

    async fn cancel(&self, request: Request<CancelRequest>) -> Result<Response<CancelResponse>, Status> {
        let (who, request) = open(request);
        self.controller.cancel(&who, &request.call_id)?;
        Ok(Response::new(CancelResponse {}))
    }
}

struct Client {
    replies: Replies<CallResponse>,
    no_wait: bool,
    may_decide: bool,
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
    fn started(&self, call_id: &str) {
        let _ = self.replies.0.try_send(Ok(reply(Event::Started(call_id.into()))));
    }

    fn asking(&self, approval: Approval) {
        let approval = Approval { client_may_decide: self.may_decide, ..approval };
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
