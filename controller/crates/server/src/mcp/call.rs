//! Follows one call for an MCP client.
//!
//! Each has an idempotency key, so it goes on without the request that began it. A client of the newer protocol repeats
//! the request with its user's answer and that key, which finds the call again, and only with the same arguments.
//! The request's state is the key, and then the ID of each call that was asked about.

use std::{future::pending, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use rmcp::{
    ErrorData,
    model::{
        CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ElicitRequest,
        ElicitResult, InputRequest, InputRequiredResult, ProgressNotificationParam,
        ProtocolVersion,
    },
};
use sandboxctl_host::stamp;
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

use super::{Context, Server, consent};
use crate::client::Client;

const HEARTBEAT: Duration = Duration::from_secs(2);
/// How long a controller that is away is waited for, and how often it is tried.
const AWAY: Duration = Duration::from_secs(45);
const RETRY: Duration = Duration::from_millis(200);
/// The name of the one request for input.
const APPROVAL: &str = "approval";
/// In a request's `_meta`.
const USER_TOKEN: &str = "sandboxctl/user_token";

enum End {
    Result(ToolResult),
    /// With the ID of the call that asks.
    Ask(String, InputRequest),
}

pub(super) async fn follow(
    server: &Server,
    request: CallToolRequestParams,
    context: &Context,
) -> Result<CallToolResponse, ErrorData> {
    let state = request
        .request_state
        .clone()
        .map_or_else(|| stamp::new_id(16), Ok);
    let state = state.map_err(|failure| ErrorData::internal_error(failure.message, None))?;
    let (news, heard) = watch::channel("running".to_owned());
    let end = tokio::select! { end = attend(server, request, &state, context, news) => end, never = beat(context, heard) => never };
    Ok(match end {
        Ok(End::Result(result))
            if result
                .error
                .as_ref()
                .is_some_and(|error| error.message.starts_with("there is no tool")) =>
        {
            return Err(ErrorData::invalid_params(result.text, None));
        }
        Ok(End::Result(ToolResult {
            text,
            images,
            error,
            ..
        })) => {
            let images = images.into_iter().map(|image| {
                ContentBlock::image(BASE64_STANDARD.encode(image.data), image.media_type)
            });
            let content = [ContentBlock::text(text)]
                .into_iter()
                .chain(images)
                .collect();
            if error.is_some() {
                CallToolResult::error(content)
            } else {
                CallToolResult::success(content)
            }
            .into()
        }
        Ok(End::Ask(id, question)) => InputRequiredResult::new(
            Some([(APPROVAL.into(), question)].into()),
            Some(format!("{state} {id}")),
        )
        .into(),
        Err(failure) => CallToolResult::error(vec![ContentBlock::text(failure.to_string())]).into(),
    })
}

async fn attend(
    server: &Server,
    request: CallToolRequestParams,
    state: &str,
    context: &Context,
    news: watch::Sender<String>,
) -> Result<End> {
    let deadline = Instant::now()
        .checked_add(server.patience)
        .unwrap_or_else(|| Instant::now() + Duration::from_secs(1 << 30));
    let connect = async || {
        let client = server.source.connect(context).await?;
        context
            .meta
            .get_traceparent()
            .into_iter()
            .try_fold(client, Client::in_trace)
    };
    let client = connect().await?;
    let sandbox = tokio::select! {
        biased;
        sandbox = server.source.sandbox(&client, news.clone()) => sandbox?,
        () = context.ct.cancelled() => return Err(Reason::Cancelled.because("the client cancelled this call")),
        () = time::sleep_until(deadline) => {
            return Err(Reason::Unavailable
                .because(format!("the sandbox is still being made ({}), so nothing has run", *news.borrow()))
                .hint("make the call again"));
        }
    };
    let mut asked = Vec::from_iter(state.split(' ').map(str::to_owned));
    let answer = request
        .input_responses
        .and_then(|mut answers| serde_json::from_value(answers.remove(APPROVAL)?).ok());
    let (key, answer) = (asked.remove(0), asked.last().cloned().zip(answer));
    let call = CallRequest {
        sandbox,
        arguments_json: Value::Object(request.arguments.unwrap_or_default()).to_string(),
        tool: request.name.into(),
        no_wait: false,
        idempotency_key: Some(key),
        user_token: context
            .meta
            .get(USER_TOKEN)
            .and_then(Value::as_str)
            .map(str::to_owned),
        as_host: false,
    };
    // It has a patience of its own, and its ID would be of no use.
    let deadline = Some(deadline).filter(|_| call.tool != "read_tool_result");
    let mut follower = Follower {
        id: None,
        call,
        context,
        news,
        deadline,
        asked,
        answer,
    };
    let mut end = follower.run(&client).await;
    let is_unknown = follower.id.is_none()
        && end
            .as_ref()
            .is_err_and(|failure| failure.reason == Reason::NotFound);
    if is_unknown && server.source.replace(&follower.call.sandbox) {
        return Err(Reason::NotFound
            .because("the sandbox has been removed, with its processes and its own files, so nothing has run")
            .hint("make the call again, which starts a new one"));
    }
    let give_up = deadline
        .unwrap_or_else(Instant::now)
        .min(Instant::now() + AWAY);
    // The next controller knows what became of it.
    while let Err(
        failure @ Failure {
            reason: Reason::Unavailable,
            ..
        },
    ) = &end
    {
        if Instant::now() > give_up || context.ct.is_cancelled() {
            let hint = follower.id.map_or("check what was done".into(), |id| {
                format!("read_tool_result has the outcome of call {id}")
            });
            return Err(Reason::OutcomeUnknown
                .because(format!("the call may have run: {}", failure.message))
                .hint(format!("do not repeat it yet; {hint}")));
        }
        time::sleep(RETRY).await;
        end = async { follower.run(&connect().await?).await }.await;
    }
    end
}

struct Follower<'a> {
    call: CallRequest,
    id: Option<String>,
    context: &'a Context,
    news: watch::Sender<String>,
    deadline: Option<Instant>,
    /// The calls that the user has been asked about: this one, or those of its cell.
    asked: Vec<String>,
    /// What they said of the last, for when it has been found again.
    answer: Option<(String, ElicitResult)>,
}

impl Follower<'_> {
    async fn run(&mut self, client: &Client) -> Result<End> {
        let mut events = client.tools().call(self.call.clone()).await?.into_inner();
        let (mut id, mut asking) = (None::<String>, FuturesUnordered::new());
        loop {
            let event = tokio::select! {
                biased;
                () = self.context.ct.cancelled(), if id.is_some() => {
                    client.tools().cancel(CancelRequest { call_id: id.unwrap_or_default() }).await?;
                    return Err(Reason::Cancelled.because("the client cancelled this call"));
                }
                event = events.message() => event?.and_then(|message| message.event),
                Some(answer) = asking.next() => {
                    pass_on(client, answer).await?;
                    continue;
                }
                () = time::sleep_until(self.deadline.unwrap_or_else(Instant::now)), if self.deadline.is_some() && id.is_some() && asking.is_empty() => {
                    return later(client, id.unwrap_or_default()).await;
                }
            };
            match event.ok_or_else(|| {
                Reason::Unavailable.because("the controller stopped during the call")
            })? {
                Event::Started(call_id) => (id, self.id) = (Some(call_id.clone()), Some(call_id)),
                Event::Progress(progress) => drop(self.news.send_replace(progress.action)),
                Event::Result(result) => return Ok(End::Result(result)),
                Event::Asking(approval) => {
                    self.news.send_replace(format!(
                        "waiting for `sandboxctl approve {}`",
                        approval.call_id
                    ));
                    let (own, is_first) = (
                        approval.call_id.clone(),
                        !self.asked.contains(&approval.call_id),
                    );
                    self.asked.push(own.clone());
                    match consent::form(&approval, self.context).filter(|_| is_first) {
                        None => {
                            let answer = self.answer.take_if(|(answered, _)| *answered == own);
                            pass_on(client, answer.map(|(_, answer)| (approval, answer))).await?
                        }
                        Some(form)
                            if self.context.protocol_version().is_some_and(|version| {
                                version >= ProtocolVersion::NO_INITIALIZE
                            }) =>
                        {
                            return Ok(End::Ask(
                                own,
                                InputRequest::Elicitation(ElicitRequest::new(form)),
                            ));
                        }
                        Some(form) => asking.push(
                            self.context
                                .peer
                                .create_elicitation(form)
                                .map(|answer| Some((approval, answer.ok()?))),
                        ),
                    }
                }
            }
        }
    }
}

async fn pass_on(client: &Client, answer: Option<(Approval, ElicitResult)>) -> Result<()> {
    let Some((approval, answer)) = answer else {
        return Ok(());
    };
    match consent::pass_on(client, approval, answer).await {
        // An operator was quicker. Or the answers do not fit, and the call goes on waiting.
        Err(Failure {
            reason: Reason::NotFound | Reason::InvalidInput,
            ..
        }) => Ok(()),
        passed => passed,
    }
}

async fn later(client: &Client, call_id: String) -> Result<End> {
    let status = client
        .tools()
        .await_result(AwaitResultRequest {
            call_id,
            no_wait: true,
        })
        .await?;
    Ok(End::Result(status.into_inner().result.unwrap_or_default()))
}

/// Progress must rise, and nothing here has a total, so it counts seconds.
async fn beat(context: &Context, mut news: watch::Receiver<String>) -> Result<End> {
    let (Some(token), start) = (context.meta.get_progress_token(), Instant::now()) else {
        return pending().await;
    };
    loop {
        if time::timeout(HEARTBEAT, news.changed())
            .await
            .is_ok_and(|changed| changed.is_err())
        {
            return pending().await;
        }
        let progress = ProgressNotificationParam::new(token.clone(), start.elapsed().as_secs_f64());
        let progress = progress.with_message(news.borrow_and_update().clone());
        let _ = context.peer.notify_progress(progress).await;
    }
}
