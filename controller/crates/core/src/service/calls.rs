//! Making a tool call, waiting for its result and cancelling it.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use sandboxctl_host::{
    principal::{Principal, Role},
    store::Scope,
};
use sandboxctl_tools::tool::Via;
use sandboxd_proto::{
    Result,
    controller::{
        Approval, AwaitResultRequest, AwaitResultResponse, CallRequest, CallResponse,
        CancelRequest, CancelResponse, ToolResult, call_response::Event,
    },
};
use tokio::sync::mpsc::WeakSender;
use tracing::debug_span;

use super::{
    Operation, ResponseStream, Service,
    approvals::client_may_decide,
    stream::{Responder, spawn_stream},
};
use crate::{
    catalog::{self, Caller},
    controller::{CallOrigin, Controller, parse_user_token},
};

impl Service {
    /// Streams progress and requests for approval, and then the result. Dropping the stream cancels the call, unless it has
    /// an idempotency key or was reported as pending.
    pub fn call(
        &self,
        principal: &Principal,
        request: CallRequest,
    ) -> Result<ResponseStream<CallResponse>> {
        let controller = self.authorize(principal, Operation::Call)?.clone();
        let sandbox = controller.use_sandbox(principal, &request.sandbox)?;
        let _span = debug_span!("service.call", sandbox = sandbox.id).entered();
        let mut origin = controller.call_origin(principal, &sandbox)?;
        apply_call_options(&mut origin, &request)?;
        Ok(spawn_stream(|responder| {
            stream_call(controller, origin, request, responder)
        }))
    }

    /// Waits for a call's result. With `no_wait`, a call that has not ended is reported as pending or running.
    pub async fn await_result(
        &self,
        principal: &Principal,
        request: AwaitResultRequest,
    ) -> Result<AwaitResultResponse> {
        let controller = self.authorize(principal, Operation::AwaitResult)?;
        let store = &controller.store;
        let id = store.find_call(&Scope::of(principal), &request.call_id)?;
        let result = match store.result(&id)? {
            Some(result) => result,
            None if request.no_wait => interim_result(controller, id),
            None => store.await_result(&id).await?,
        };
        Ok(AwaitResultResponse {
            result: Some(result),
        })
    }

    pub fn cancel(&self, principal: &Principal, request: CancelRequest) -> Result<CancelResponse> {
        let controller = self.authorize(principal, Operation::Cancel)?;
        let id = controller
            .store
            .find_call(&Scope::of(principal), &request.call_id)?;
        controller.cancel_call(&id);
        Ok(CancelResponse {})
    }
}

/// Applies the request's `as_host` and `user_token`.
pub(super) fn apply_call_options(origin: &mut CallOrigin, request: &CallRequest) -> Result<()> {
    if request.as_host {
        origin
            .principal
            .require_role(Role::Orchestrator, "call as the host")?;
        origin.via = Via::Host;
    }
    origin.user_token = parse_user_token(request.user_token.as_deref())?;
    Ok(())
}

async fn stream_call(
    controller: Arc<Controller>,
    mut origin: CallOrigin,
    request: CallRequest,
    responder: Responder<CallResponse>,
) -> Result<()> {
    let principal = &origin.principal;
    let caller = Arc::new(StreamCaller {
        responses: responder.downgrade(),
        no_wait: request.no_wait,
        may_decide: client_may_decide(principal, &origin.sandbox),
        may_answer: principal.role > Role::Caller || principal.relays_answers,
        detached: AtomicBool::new(false),
    });
    origin.caller = caller.clone();
    origin.progress = responder.progress_reporter(|progress| response(Event::Progress(progress)));
    let disconnected = async {
        responder.closed().await;
        // A client that was told `pending` is expected to leave, so the call goes on.
        if caller.is_detached() {
            pending().await
        }
    };
    let key = request.idempotency_key.as_deref();
    let result = controller
        .call(
            origin,
            &request.tool,
            &request.arguments_json,
            key,
            disconnected,
        )
        .await?;
    if caller.is_detached() {
        return Ok(());
    }
    responder.send(response(Event::Result(result))).await
}

/// Describes a call that has not ended.
fn interim_result(controller: &Controller, call_id: String) -> ToolResult {
    let approvals = controller.approvals.of_call(&call_id, &[]);
    let Some(mut approval) = approvals.into_iter().next() else {
        return catalog::running(call_id);
    };
    if approval.call_id == call_id {
        approval.parent_call_id = None;
    }
    catalog::pending(approval)
}

/// Reports a call's events on its response stream.
struct StreamCaller {
    responses: WeakSender<Result<CallResponse>>,
    no_wait: bool,
    /// The client's user may approve or deny.
    may_decide: bool,
    /// The client's user may answer questions.
    may_answer: bool,
    /// The client was told `pending`, and the call goes on without it.
    detached: AtomicBool,
}

impl StreamCaller {
    fn is_detached(&self) -> bool {
        self.detached.load(Ordering::Acquire)
    }

    /// Sends events without blocking. Progress reports leave room in the channel for a few. If a cell asks for more
    /// approvals than fit, a task sends them as room appears.
    fn send(&self, events: Vec<Event>) {
        let Some(responses) = self.responses.upgrade() else {
            return;
        };
        if let Ok(permits) = responses.try_reserve_many(events.len()) {
            for (permit, event) in permits.zip(events) {
                permit.send(Ok(response(event)));
            }
            return;
        }
        tokio::spawn(async move {
            for event in events {
                let _ = responses.send(Ok(response(event))).await;
            }
        });
    }
}

impl Caller for StreamCaller {
    fn started(&self, call_id: &str) {
        self.send(vec![Event::Started(call_id.into())]);
    }

    fn asking(&self, mut approval: Approval) {
        // With `no_wait`, the first request for approval detaches the client, which is not told of later ones.
        let was_detached = self.detached.swap(self.no_wait, Ordering::AcqRel);
        if was_detached {
            return;
        }
        approval.client_may_decide = if approval.questions.is_empty() {
            self.may_decide
        } else {
            self.may_answer
        };
        if self.no_wait {
            let result = catalog::pending(Approval {
                detail: String::new(),
                ..approval.clone()
            });
            self.send(vec![Event::Asking(approval), Event::Result(result)]);
        } else {
            self.send(vec![Event::Asking(approval)]);
        }
    }
}

fn response(event: Event) -> CallResponse {
    CallResponse { event: Some(event) }
}
