//! The `call`, `result`, `cancel` and `policy check` commands.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        Approval, AwaitResultRequest, CallRequest, CallResponse, CancelRequest, CheckPolicyRequest,
        CheckPolicyResponse, ListToolsRequest, ToolResult, View, call_response::Event,
    },
};
use serde_json::{Map, Value, json};
use tonic::Streaming;

use crate::{
    approvals,
    args::{Call, OutputOptions, PolicyCheck},
    bar::Bar,
    display, input,
};

/// The exit code for a call that is still waiting for approval.
const EXIT_PENDING: u8 = 3;

pub(crate) async fn call(client: &Client, args: Call) -> Result<u8> {
    let scope = ListToolsRequest {
        sandbox: Some(args.id.clone()),
        ..Default::default()
    };
    let arguments_json = arguments_json(client, &scope, &args.tool, &args.input).await?;
    let request = CallRequest {
        sandbox: args.id,
        tool: args.tool,
        arguments_json,
        no_wait: args.no_wait,
        idempotency_key: args.idempotency_key,
        user_token: input::read_user_token(args.user_token_file.as_deref())?,
        as_host: args.as_host,
    };
    let mut events = client.tools().call(request).await?.into_inner();
    let mut event = next_event(&mut events).await?;
    let mut bar = None;
    loop {
        if !matches!(event, Event::Progress(_)) {
            // Clear the bar before anything else is printed.
            bar = None;
        }
        event = match event {
            Event::Result(result) => return Ok(print_result(&result, args.json)),
            Event::Progress(progress) => {
                bar.get_or_insert_with(Bar::default).show(progress);
                next_event(&mut events).await?
            }
            Event::Asking(approval) if !args.no_wait => {
                prompt_until_next_event(client, &approval, &mut events).await?
            }
            Event::Started(_) | Event::Asking(_) => next_event(&mut events).await?,
        };
    }
}

async fn next_event(events: &mut Streaming<CallResponse>) -> Result<Event> {
    match events.message().await.map_err(Failure::from) {
        Ok(Some(CallResponse { event: Some(event) })) => Ok(event),
        Err(failure) if failure.reason != Reason::Unavailable => Err(failure),
        _ => Err(Reason::OutcomeUnknown
            .because("the controller stopped during the call")
            .hint("run `sandboxctl log` to see how far the call got")),
    }
}

/// Prompts for approval while waiting for the next event, since the call may be decided in another terminal first.
async fn prompt_until_next_event(
    client: &Client,
    approval: &Approval,
    events: &mut Streaming<CallResponse>,
) -> Result<Event> {
    let prompt = async {
        approvals::prompt_or_notify(client, approval).await;
        std::future::pending().await
    };
    let event = tokio::select! {
        event = next_event(events) => event,
        never = prompt => never,
    };
    event.map_err(|failure| {
        failure.hint(format!(
            "if nobody had answered yet, the call is still pending; get its outcome with `sandboxctl result {}`",
            approval.call_id
        ))
    })
}

pub(crate) async fn await_result(
    client: &Client,
    call_id: String,
    listing: OutputOptions,
) -> Result<u8> {
    let request = AwaitResultRequest {
        call_id,
        no_wait: false,
    };
    let response = client.tools().await_result(request).await?;
    let result = response.into_inner().result.unwrap_or_default();
    Ok(print_result(&result, listing.json))
}

pub(crate) async fn cancel(client: &Client, call_id: String) -> Result<()> {
    client.tools().cancel(CancelRequest { call_id }).await?;
    Ok(())
}

pub(crate) async fn check_policy(client: &Client, args: PolicyCheck) -> Result<()> {
    let scope = ListToolsRequest {
        sandbox: args.sandbox,
        profile: args.profile,
        ..Default::default()
    };
    let arguments_json = arguments_json(client, &scope, &args.tool, &args.input).await?;
    let request = CheckPolicyRequest {
        scope: Some(scope),
        mode: args.mode,
        tool: args.tool,
        arguments_json,
    };
    let CheckPolicyResponse {
        decision,
        reason,
        rules,
        mode,
    } = client.tools().check_policy(request).await?.into_inner();
    if args.listing.json {
        display::json(
            &json!({"decision": decision, "reason": reason, "rules": rules, "mode": mode}),
        );
    } else {
        display::untrusted(&format!("{decision}: {reason}"));
    }
    Ok(())
}

/// Converts a tool's arguments from the command line to JSON. They are `-`, JSON, or `NAME=VALUE` pairs.
async fn arguments_json(
    client: &Client,
    scope: &ListToolsRequest,
    tool: &str,
    arguments: &[String],
) -> Result<String> {
    match arguments {
        [only] if only == "-" => return input::read_stdin(),
        [only] if only.trim_start().starts_with(['{', '[']) => return Ok(only.clone()),
        _ => {}
    }
    let mut fields = Map::new();
    let mut cached_schema = None;
    for pair in arguments {
        let Some((name, text)) = pair.split_once('=') else {
            return Err(Reason::InvalidInput
                .because(format!("{pair:?} is not NAME=VALUE"))
                .hint("quote a value that contains spaces, as in command='ls -l'"));
        };
        let mut value = Value::from(text);
        // `limit=5` is a number and `pattern=5` is a string. Only the tool's schema can tell them apart.
        if let Ok(parsed) = serde_json::from_str::<Value>(text)
            && !parsed.is_string()
        {
            let schema = match &cached_schema {
                Some(schema) => schema,
                None => cached_schema.insert(input_schema(client, scope, tool).await?),
            };
            if schema["properties"][name]["type"] != "string" {
                value = parsed;
            }
        }
        if fields.insert(name.to_owned(), value).is_some() {
            return Err(Reason::InvalidInput
                .because(format!("{name} is given twice"))
                .hint("remove the duplicate"));
        }
    }
    Ok(Value::Object(fields).to_string())
}

/// Returns the tool's JSON Schema, or `null` for an unknown tool.
async fn input_schema(client: &Client, scope: &ListToolsRequest, name: &str) -> Result<Value> {
    let request = ListToolsRequest {
        view: View::All.into(),
        ..scope.clone()
    };
    let tools = client.tools().list_tools(request).await?.into_inner().tools;
    let Some(tool) = tools.iter().find(|tool| tool.name == name) else {
        return Ok(Value::Null);
    };
    Ok(serde_json::from_str(&tool.input_schema_json).unwrap_or_default())
}

/// Prints a call's result, and returns the exit code for it.
fn print_result(result: &ToolResult, json: bool) -> u8 {
    if json {
        display::json(&to_json(result));
    } else {
        display::untrusted(&result.text);
    }
    match result.status.as_str() {
        "ok" => 0,
        "pending" => EXIT_PENDING,
        _ => 1,
    }
}

fn to_json(result: &ToolResult) -> Value {
    let mut object = json!({
        "call_id": result.call_id,
        "tool": result.tool,
        "status": result.status,
        "text": result.text,
        "truncated": result.truncated,
        "data": serde_json::from_str::<Value>(&result.data_json).unwrap_or_default(),
    });
    if let Some(error) = &result.error {
        object["error"] = json!({
            "reason": error.reason,
            "message": error.message,
            "hint": error.hint,
            "retryable": error.retryable,
        });
    }
    if !result.images.is_empty() {
        let images = result.images.iter().map(|image| {
            let data = BASE64_STANDARD.encode(&image.data);
            json!({"media_type": image.media_type, "data": data})
        });
        object["images"] = images.collect();
    }
    object
}
