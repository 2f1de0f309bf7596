//! Runs one tool call for an MCP client.
//!
//! Each call has an idempotency key, so it keeps running in the controller after the request that started it has ended.
//! To answer an approval, a client of the newer protocol repeats the request with its user's answer and the
//! [`RequestState`]. The key in that state finds the call again, and only if the arguments are the same.

use std::{convert::Infallible, future::pending, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use rmcp::{
    ErrorData,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ElicitRequest,
        ElicitRequestParams, ElicitResult, InputRequest, InputRequiredResult,
        ProgressNotificationParam, ProtocolVersion,
    },
};
use sandboxctl_core::catalog::is_unknown_tool;
use sandboxctl_host::id::new_id;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        Approval, AwaitResultRequest, CallRequest, CancelRequest, ToolResult, call_response::Event,
    },
};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{self, Instant},
};

use super::{Context, Server, elicitation};
use crate::client::Client;

/// The longest gap between two progress notifications.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// How long to keep trying to reach a controller that has become unavailable.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(45);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);
/// Stands in for a response timeout that is too long to add to an `Instant`.
const FAR_FUTURE: Duration = Duration::from_secs(1 << 30);
/// The name of the only input request that this server makes.
const APPROVAL_INPUT: &str = "approval";
/// The key of the end user's token in a request's `_meta`.
const USER_TOKEN_KEY: &str = "sandboxctl/user_token";

enum Outcome {
    Result(ToolResult),
    /// The client must show `form` to its user, and repeat the request with the answer.
    InputRequired {
        /// The call that is waiting for the answer.
        call_id: String,
        form: ElicitRequestParams,
    },
}

/// What a client carries from one request to its repetition, as words separated by spaces.
struct RequestState {
    idempotency_key: String,
    /// The calls that the user has been asked about: this call, or those that its code cell made.
    asked_calls: Vec<String>,
}

impl RequestState {
    fn parse(state: &str) -> Self {
        let mut words = state.split(' ').map(str::to_owned);
        Self {
            idempotency_key: words.next().unwrap_or_default(),
            asked_calls: words.collect(),
        }
    }
}

/// Handles a `tools/call` request.
pub(super) async fn handle(
    server: &Server,
    request: CallToolRequestParams,
    context: &Context,
) -> Result<CallToolResponse, ErrorData> {
    let state = match request.request_state.clone() {
        Some(state) => state,
        None => new_id(16).map_err(|failure| ErrorData::internal_error(failure.message, None))?,
    };
    let (status, status_updates) = watch::channel("running".to_owned());
    let outcome = tokio::select! {
        outcome = run_call(server, request, RequestState::parse(&state), context, status) => outcome,
        never = report_progress(context, status_updates) => match never {},
    };
    match outcome {
        // MCP makes an unknown tool a protocol error, and every other failure a result.
        Ok(Outcome::Result(result)) if is_unknown_tool(&result) => {
            Err(ErrorData::invalid_params(result.text, None))
        }
        Ok(Outcome::Result(result)) => Ok(to_mcp_result(result).into()),
        Ok(Outcome::InputRequired { call_id, form }) => {
            let input = InputRequest::Elicitation(ElicitRequest::new(form));
            let inputs = [(APPROVAL_INPUT.into(), input)].into();
            let next_state = format!("{state} {call_id}");
            Ok(InputRequiredResult::new(Some(inputs), Some(next_state)).into())
        }
        Err(failure) => {
            let content = vec![ContentBlock::text(failure.to_string())];
            Ok(CallToolResult::error(content).into())
        }
    }
}

fn to_mcp_result(result: ToolResult) -> CallToolResult {
    let mut content = vec![ContentBlock::text(result.text)];
    for image in result.images {
        let data = BASE64_STANDARD.encode(image.data);
        content.push(ContentBlock::image(data, image.media_type));
    }
    if result.error.is_some() {
        CallToolResult::error(content)
    } else {
        CallToolResult::success(content)
    }
}

/// Waits for the sandbox, and then makes the call.
async fn run_call(
    server: &Server,
    request: CallToolRequestParams,
    state: RequestState,
    context: &Context,
    status: watch::Sender<String>,
) -> Result<Outcome> {
    let now = Instant::now();
    let deadline = now
        .checked_add(server.response_timeout)
        .unwrap_or(now + FAR_FUTURE);
    let client = connect(server, context).await?;
    let sandbox = tokio::select! {
        biased;
        sandbox = server.source.ensure_sandbox(&client, status.clone()) => sandbox?,
        () = context.ct.cancelled() => return Err(cancelled()),
        () = time::sleep_until(deadline) => {
            let status = status.borrow();
            return Err(Reason::Unavailable
                .because(format!("the sandbox is still being created ({}), so the call did not run", *status))
                .hint("retry the call"));
        }
    };
    let mut call = ActiveCall::new(request, state, sandbox, context, status, deadline);
    let outcome = call.follow(&client).await;
    if let Err(failure) = &outcome
        && failure.reason == Reason::NotFound
        && call.call_id.is_none()
        && server.source.forget_sandbox(&call.request.sandbox)
    {
        return Err(Reason::NotFound
            .because("the sandbox has been removed, along with its processes and its own files, so the call did not run")
            .hint("retry the call, which starts a new sandbox"));
    }
    call.reconnect_while_unavailable(server, outcome).await
}

/// Connects to the controller, as part of the MCP client's trace if it sent one.
async fn connect(server: &Server, context: &Context) -> Result<Client> {
    let client = server.source.connect(context).await?;
    match context.meta.get_traceparent() {
        Some(traceparent) => client.with_traceparent(traceparent),
        None => Ok(client),
    }
}

fn cancelled() -> Failure {
    Reason::Cancelled.because("the client cancelled this call")
}

/// The user's answer to the form of an earlier request.
struct CarriedAnswer {
    call_id: String,
    answer: ElicitResult,
}

/// The forms that a client of the older protocol is showing. Each yields `None` if the client fails to answer.
type OpenForms<'a> = FuturesUnordered<BoxFuture<'a, Option<(Approval, ElicitResult)>>>;

/// A call in the controller, which may be followed over several connections.
struct ActiveCall<'a> {
    request: CallRequest,
    /// Set once the controller has started the call.
    call_id: Option<String>,
    context: &'a Context,
    status: watch::Sender<String>,
    /// When to respond with the call's ID instead of its result.
    deadline: Option<Instant>,
    /// See [`RequestState::asked_calls`].
    asked_calls: Vec<String>,
    /// Submitted when the controller reports that its call is still waiting.
    carried_answer: Option<CarriedAnswer>,
}

impl<'a> ActiveCall<'a> {
    fn new(
        params: CallToolRequestParams,
        state: RequestState,
        sandbox: String,
        context: &'a Context,
        status: watch::Sender<String>,
        deadline: Instant,
    ) -> Self {
        let mut carried_answer = None;
        if let Some(call_id) = state.asked_calls.last()
            && let Some(mut responses) = params.input_responses
            && let Some(response) = responses.remove(APPROVAL_INPUT)
            && let Ok(answer) = serde_json::from_value(response)
        {
            let call_id = call_id.clone();
            carried_answer = Some(CarriedAnswer { call_id, answer });
        }
        let user_token = context.meta.get(USER_TOKEN_KEY).and_then(Value::as_str);
        let request = CallRequest {
            sandbox,
            tool: params.name.into(),
            arguments_json: Value::Object(params.arguments.unwrap_or_default()).to_string(),
            no_wait: false,
            idempotency_key: Some(state.idempotency_key),
            user_token: user_token.map(str::to_owned),
            as_host: false,
        };
        // `read_tool_result` has its own timeout, and responding with the ID of that call would be useless.
        let deadline = if request.tool == "read_tool_result" {
            None
        } else {
            Some(deadline)
        };
        Self {
            request,
            call_id: None,
            context,
            status,
            deadline,
            asked_calls: state.asked_calls,
            carried_answer,
        }
    }

    /// Starts the call, or finds it again by its key, and follows its events until there is something to respond with.
    async fn follow(&mut self, client: &Client) -> Result<Outcome> {
        let mut events = client
            .tools()
            .call(self.request.clone())
            .await?
            .into_inner();
        // Unlike `self.call_id`, this is set only once the controller on this connection has reported the ID.
        let mut call_id = None::<String>;
        let mut open_forms = OpenForms::new();
        loop {
            let can_time_out =
                self.deadline.is_some() && call_id.is_some() && open_forms.is_empty();
            let deadline = self.deadline.unwrap_or_else(Instant::now);
            let event = tokio::select! {
                biased;
                () = self.context.ct.cancelled(), if call_id.is_some() => {
                    let call_id = call_id.unwrap_or_default();
                    client.tools().cancel(CancelRequest { call_id }).await?;
                    return Err(cancelled());
                }
                response = events.message() => response?.and_then(|response| response.event),
                Some(answered) = open_forms.next() => {
                    if let Some((approval, answer)) = answered {
                        elicitation::submit(client, approval, answer).await?;
                    }
                    continue;
                }
                () = time::sleep_until(deadline), if can_time_out => {
                    return current_result(client, call_id.unwrap_or_default()).await;
                }
            };
            let Some(event) = event else {
                return Err(Reason::Unavailable.because("the controller stopped during the call"));
            };
            match event {
                Event::Started(id) => {
                    self.call_id = Some(id.clone());
                    call_id = Some(id);
                }
                Event::Progress(progress) => {
                    self.status.send_replace(progress.action);
                }
                Event::Result(result) => return Ok(Outcome::Result(result)),
                Event::Asking(approval) => {
                    if let Some(outcome) =
                        self.on_approval(client, approval, &mut open_forms).await?
                    {
                        return Ok(outcome);
                    }
                }
            }
        }
    }

    /// Asks the client's user about a waiting call, at most once. Returns an outcome if asking ends this request.
    async fn on_approval(
        &mut self,
        client: &Client,
        approval: Approval,
        open_forms: &mut OpenForms<'a>,
    ) -> Result<Option<Outcome>> {
        let call_id = approval.call_id.clone();
        self.status
            .send_replace(format!("waiting for `sandboxctl approve {call_id}`"));
        let already_asked = self.asked_calls.contains(&call_id);
        self.asked_calls.push(call_id.clone());
        let context = self.context;
        if !already_asked && let Some(form) = elicitation::form(&approval, client, context) {
            let version = context.protocol_version();
            if version.is_some_and(|version| version >= ProtocolVersion::NO_INITIALIZE) {
                return Ok(Some(Outcome::InputRequired { call_id, form }));
            }
            open_forms.push(Box::pin(async move {
                let answer = context.peer.create_elicitation(form).await.ok()?;
                Some((approval, answer))
            }));
            return Ok(None);
        }
        let carried = self
            .carried_answer
            .take_if(|carried| carried.call_id == call_id);
        if let Some(carried) = carried {
            elicitation::submit(client, approval, carried.answer).await?;
        }
        Ok(None)
    }

    /// If `outcome` says that the controller went away, follows the call on the next one, which knows what became of it.
    async fn reconnect_while_unavailable(
        &mut self,
        server: &Server,
        mut outcome: Result<Outcome>,
    ) -> Result<Outcome> {
        let now = Instant::now();
        let deadline = self.deadline.unwrap_or(now).min(now + RECONNECT_TIMEOUT);
        while let Err(failure) = &outcome
            && failure.reason == Reason::Unavailable
        {
            if Instant::now() > deadline || self.context.ct.is_cancelled() {
                return Err(self.outcome_unknown(failure));
            }
            time::sleep(RECONNECT_INTERVAL).await;
            outcome = match connect(server, self.context).await {
                Ok(client) => self.follow(&client).await,
                Err(failure) => Err(failure),
            };
        }
        outcome
    }

    fn outcome_unknown(&self, cause: &Failure) -> Failure {
        let next_step = match &self.call_id {
            Some(id) => format!("use read_tool_result to get the outcome of call {id}"),
            None => "first check whether it took effect".into(),
        };
        Reason::OutcomeUnknown
            .because(format!("the call may have run: {}", cause.message))
            .hint(format!("do not repeat it yet; {next_step}"))
    }
}

/// Returns the call's result if it has one by now, and otherwise a `pending` result with its ID.
async fn current_result(client: &Client, call_id: String) -> Result<Outcome> {
    let request = AwaitResultRequest {
        call_id,
        no_wait: true,
    };
    let response = client.tools().await_result(request).await?.into_inner();
    Ok(Outcome::Result(response.result.unwrap_or_default()))
}

/// Sends a progress notification at each change of `status`, and at intervals, if the client asked for progress.
///
/// MCP requires the progress value to rise, and a call has no total, so the value is the elapsed seconds.
async fn report_progress(context: &Context, mut status: watch::Receiver<String>) -> Infallible {
    let Some(token) = context.meta.get_progress_token() else {
        return pending().await;
    };
    let start = Instant::now();
    loop {
        if let Ok(Err(_closed)) = time::timeout(PROGRESS_INTERVAL, status.changed()).await {
            return pending().await;
        }
        let progress = ProgressNotificationParam::new(token.clone(), start.elapsed().as_secs_f64());
        let progress = progress.with_message(status.borrow_and_update().clone());
        let _ = context.peer.notify_progress(progress).await;
    }
}
