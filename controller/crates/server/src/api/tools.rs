//! The tools of an agent.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use sandboxctl_config as config;
use sandboxctl_config::Permissions;
use sandboxctl_core::{
    catalog,
    catalog::Caller,
    controller::{CallOrigin, CatalogView, client_may_decide},
};
use sandboxctl_host::{principal::Role, secrets::EphemeralSecret, store::Scope};
use sandboxctl_policy::Policy;
use sandboxctl_tools::tool::Via;
use sandboxd_proto::controller::{call_response::Event, tool_service_server::ToolService, *};
use tokio::sync::mpsc::WeakSender;
use tonic::{Request, Response, Status};

use super::{Api, Stream, open, respond};

#[tonic::async_trait]
impl ToolService for Api {
    type CallStream = Stream<CallResponse>;

    async fn list_tools(
        &self,
        request: Request<ListToolsRequest>,
    ) -> Result<Response<ListToolsResponse>, Status> {
        let (principal, mut request) = open(request);
        let (view, message) = (request.view(), request.message.take());
        let user_token = request
            .user_token
            .take()
            .as_deref()
            .map(EphemeralSecret::new)
            .transpose()?;
        let CatalogView {
            tool_session,
            mut means,
            ..
        } = self.controller.outlook(&principal, request)?;
        (means.user_token, means.is_for_host) = (
            user_token,
            view == View::All && principal.role > Role::Caller,
        );
        let mut list = tool_session.list(view, message.as_deref(), &means).await?;
        list.tools
            .retain(|tool| principal.role > Role::Caller || tool.exposure != "hidden");
        Ok(Response::new(list))
    }

    async fn check_policy(
        &self,
        request: Request<CheckPolicyRequest>,
    ) -> Result<Response<CheckPolicyResponse>, Status> {
        let (
            principal,
            CheckPolicyRequest {
                scope,
                mode,
                tool,
                arguments_json,
            },
        ) = open(request);
        let CatalogView {
            tool_session,
            means,
            policy,
        } = self
            .controller
            .outlook(&principal, scope.unwrap_or_default())?;
        let mode = mode.map_or(Ok(policy.permissions.mode), |mode| {
            config::parse_choice("mode", &mode)
        })?;
        let (policy, redactor) = (
            Policy::new(Permissions {
                mode,
                ..policy.permissions.clone()
            })?,
            means.secrets.redactor(),
        );
        let ruling = tool_session
            .check(&policy, &tool, &arguments_json, &means)
            .await
            .map_err(|failure| redactor.failure(failure))?;
        Ok(Response::new(CheckPolicyResponse {
            decision: ruling.decision().name().into(),
            reason: redactor.text(&ruling.why).into(),
            rules: ruling.rules,
            mode: mode.to_string(),
        }))
    }

    async fn call(
        &self,
        request: Request<CallRequest>,
    ) -> Result<Response<Self::CallStream>, Status> {
        let (controller, (principal, request)) = (self.controller.clone(), open(request));
        let CallRequest {
            sandbox,
            tool,
            arguments_json,
            no_wait,
            idempotency_key,
            user_token,
            as_host,
        } = request;
        let mut call_origin =
            controller.call_origin(&principal, &*self.using(&principal, &sandbox)?)?;
        if as_host {
            principal.must_be(Role::Orchestrator, "call as the host")?;
            call_origin.via = Via::Host;
        }
        call_origin.user_token = user_token
            .as_deref()
            .map(EphemeralSecret::new)
            .transpose()?;
        respond(|replies| async move {
            let (progress, may_decide) = (
                replies.reporter(|progress| reply(Event::Progress(progress))),
                client_may_decide(&principal, &call_origin.sandbox),
            );
            let client = Arc::new(Client {
                replies: replies.0.downgrade(),
                no_wait,
                may_decide,
                may_answer: principal.role > Role::Caller || principal.relays_answers,
                left: AtomicBool::new(false),
            });
            let has_left = || client.left.load(Ordering::Acquire);
            let cancelled = async {
                replies.0.closed().await;
                if has_left() {
                    std::future::pending().await
                }
            };
            let call_origin = CallOrigin {
                caller: client.clone(),
                progress,
                ..call_origin
            };
            let result = controller
                .call(
                    call_origin,
                    (&tool, &arguments_json, idempotency_key.as_deref()),
                    cancelled,
                )
                .await?;
            if has_left() {
                Ok(())
            } else {
                replies.send(reply(Event::Result(result))).await
            }
        })
    }

    async fn await_result(
        &self,
        request: Request<AwaitResultRequest>,
    ) -> Result<Response<AwaitResultResponse>, Status> {
        let (store, (principal, request)) = (&self.controller.store, open(request));
        let id = store.find_call(&Scope::of(&principal), &request.call_id)?;
        let result = match store.result(&id)? {
            Some(result) => result,
            None if request.no_wait => match self
                .controller
                .approvals
                .of_call(&id, &[])
                .into_iter()
                .next()
            {
                Some(approval) if approval.call_id == id => catalog::pending(Approval {
                    parent_call_id: None,
                    ..approval
                }),
                Some(approval) => catalog::pending(approval),
                None => catalog::running(id),
            },
            None => store.await_result(&id).await?,
        };
        Ok(Response::new(AwaitResultResponse {
            result: Some(result),
        }))
    }

    async fn cancel(
        &self,
        request: Request<CancelRequest>,
    ) -> Result<Response<CancelResponse>, Status> {
        let (principal, request) = open(request);
        self.controller.cancel(&principal, &request.call_id)?;
        Ok(Response::new(CancelResponse {}))
    }
}

struct Client {
    replies: WeakSender<Result<CallResponse, Status>>,
    no_wait: bool,
    may_decide: bool,
    may_answer: bool,
    /// It was told `pending`, and the call goes on without it.
    left: AtomicBool,
}

impl Client {
    /// Progress leaves room for a few. A cell can ask about more at once, and those then wait their turn.
    fn tell(&self, events: Vec<Event>) {
        let Some(replies) = self.replies.upgrade() else {
            return;
        };
        if let Ok(places) = replies.try_reserve_many(events.len()) {
            return places
                .zip(events)
                .for_each(|(place, event)| place.send(Ok(reply(event))));
        }
        tokio::spawn(async move {
            for event in events {
                let _ = replies.send(Ok(reply(event))).await;
            }
        });
    }
}

impl Caller for Client {
    fn started(&self, call_id: &str) {
        self.tell(vec![Event::Started(call_id.into())]);
    }

    fn asking(&self, approval: Approval) {
        if self.left.swap(self.no_wait, Ordering::AcqRel) {
            return;
        }
        let client_may_decide = if approval.questions.is_empty() {
            self.may_decide
        } else {
            self.may_answer
        };
        let approval = Approval {
            client_may_decide,
            ..approval
        };
        let pending = self.no_wait.then(|| {
            Event::Result(catalog::pending(Approval {
                detail: String::new(),
                ..approval.clone()
            }))
        });
        self.tell(
            [Event::Asking(approval)]
                .into_iter()
                .chain(pending)
                .collect(),
        );
    }
}

fn reply(event: Event) -> CallResponse {
    CallResponse { event: Some(event) }
}
