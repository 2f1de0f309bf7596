//! `call`, `result` and `policy check`.

use std::io::{self, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxctl_core::catalog::MAX_ARGUMENTS;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        AwaitResultRequest, CallRequest, CheckPolicyRequest, CheckPolicyResponse, ListToolsRequest,
        ToolResult, View, call_response::Event,
    },
};
use serde_json::{Map, Value, json};

use super::{
    approvals,
    args::{Call, Check, Listing},
    bar::Bar,
    display,
};

pub(super) async fn call(client: &Client, call: Call) -> Result<u8> {
    let scope = ListToolsRequest {
        sandbox: Some(call.id.clone()),
        ..Default::default()
    };
    let arguments_json = arguments(client, &scope, &call.tool, &call.input).await?;
    let request = CallRequest {
        sandbox: call.id,
        tool: call.tool,
        arguments_json,
        no_wait: call.no_wait,
        idempotency_key: call.idempotency_key,
        user_token: call
            .user_token_file
            .as_deref()
            .map(user_token)
            .transpose()?,
        as_host: call.as_host,
    };
    let mut events = client.tools().call(request).await?.into_inner();
    let mut next = async || {
        let event = match events.message().await.map_err(Failure::from) {
            Err(failure) if failure.reason != Reason::Unavailable => return Err(failure),
            message => message.ok().flatten().and_then(|message| message.event),
        };
        event.ok_or_else(|| {
            Reason::OutcomeUnknown
                .because("the controller stopped during the call")
                .hint("`sandboxctl log` shows how far it came")
        })
    };
    let (mut event, mut bar) = (next().await?, None);
    loop {
        bar.take_if(|_| !matches!(event, Event::Progress(_)));
        event = match event {
            Event::Progress(progress) => {
                bar.get_or_insert_with(Bar::default).show(progress);
                next().await?
            }
            Event::Result(result) => return Ok(print(result, Listing { json: call.json })),
            Event::Started(_) => next().await?,
            Event::Asking(_) if call.no_wait => next().await?,
            Event::Asking(approval) => {
                // The answer may come from another terminal first.
                let ask = async {
                    approvals::ask_or_announce(client, &approval).await;
                    std::future::pending().await
                };
                let may_still_wait = |failure: Failure| {
                    failure.hint(format!(
                        "if it was not yet answered, it still waits: `sandboxctl result {}` has its outcome",
                        approval.call_id
                    ))
                };
                tokio::select! { event = next() => event.map_err(may_still_wait)?, never = ask => never }
            }
        };
    }
}

pub(super) async fn result(client: &Client, call_id: String, listing: Listing) -> Result<u8> {
    Ok(print(
        client
            .tools()
            .await_result(AwaitResultRequest {
                call_id,
                no_wait: false,
            })
            .await?
            .into_inner()
            .result
            .unwrap_or_default(),
        listing,
    ))
}

pub(super) async fn check(client: &Client, check: Check) -> Result<()> {
    let scope = ListToolsRequest {
        sandbox: check.sandbox,
        profile: check.profile,
        ..Default::default()
    };
    let arguments_json = arguments(client, &scope, &check.tool, &check.input).await?;
    let request = CheckPolicyRequest {
        scope: Some(scope),
        mode: check.mode,
        tool: check.tool,
        arguments_json,
    };
    let CheckPolicyResponse {
        decision,
        reason,
        rules,
        mode,
    } = client.tools().check_policy(request).await?.into_inner();
    if check.listing.json {
        display::json(
            &json!({"decision": decision, "reason": reason, "rules": rules, "mode": mode}),
        );
    } else {
        display::untrusted(&format!("{decision}: {reason}"));
    }
    Ok(())
}

async fn arguments(
    client: &Client,
    scope: &ListToolsRequest,
    tool: &str,
    input: &[String],
) -> Result<String> {
    match input {
        [only] if only == "-" => return from_stdin(),
        [only] if only.trim_start().starts_with(['{', '[']) => return Ok(only.clone()),
        _ => {}
    }
    let (mut fields, mut schema) = (Map::new(), None);
    for pair in input {
        let (name, text) = pair.split_once('=').ok_or_else(|| {
            Reason::InvalidInput
                .because(format!("{pair:?} is not NAME=VALUE"))
                .hint("quote a value that holds spaces, as in command='ls -l'")
        })?;
        let mut value = Value::from(text);
        // `limit=5` is a number and `pattern=5` is text. Only the tool's schema can tell.
        if let Some(typed) = serde_json::from_str::<Value>(text)
            .ok()
            .filter(|typed| !typed.is_string())
        {
            if schema.is_none() {
                schema = Some(input_schema(client, scope, tool).await?);
            }
            if schema
                .as_ref()
                .is_some_and(|schema| schema["properties"][name]["type"] != "string")
            {
                value = typed;
            }
        }
        if fields.insert(name.to_owned(), value).is_some() {
            return Err(Reason::InvalidInput
                .because(format!("{name} is given twice"))
                .hint("give it once"));
        }
    }
    Ok(Value::Object(fields).to_string())
}

async fn input_schema(client: &Client, scope: &ListToolsRequest, name: &str) -> Result<Value> {
    let tools = client
        .tools()
        .list_tools(ListToolsRequest {
            view: View::All.into(),
            ..scope.clone()
        })
        .await?
        .into_inner()
        .tools;
    let tool = tools.iter().find(|tool| tool.name == name);
    Ok(tool
        .and_then(|tool| serde_json::from_str(&tool.input_schema_json).ok())
        .unwrap_or_default())
}

/// Reads just past the limit at most. The controller then refuses the call, and records that.
pub(super) fn from_stdin() -> Result<String> {
    let (mut bytes, most) = (Vec::new(), MAX_ARGUMENTS + 8);
    io::stdin()
        .take(most as u64)
        .read_to_end(&mut bytes)
        .map_err(|error| Failure::io("read standard input", error))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        _ if bytes.len() == most => Ok(" ".repeat(most)),
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Reason::InvalidInput
            .because("standard input is not UTF-8")
            .hint("convert it, as with iconv")),
    }
}

pub(super) fn user_token(file: &std::path::Path) -> Result<String> {
    let bytes = std::fs::read(file)
        .map_err(|error| Failure::io(format_args!("read {}", file.display()), error))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim().into())
}

/// Returns the exit code.
fn print(result: ToolResult, listing: Listing) -> u8 {
    if listing.json {
        display::json(&to_json(&result));
    } else {
        display::untrusted(&result.text);
    }
    match result.status.as_str() {
        "ok" => 0,
        "pending" => 3,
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
        object["error"] = json!({"reason": error.reason, "message": error.message, "hint": error.hint, "retryable": error.retryable});
    }
    if !result.images.is_empty() {
        let images = result
            .images
            .iter()
            .map(|image| json!({"media_type": image.media_type, "data": BASE64_STANDARD.encode(&image.data)}));
        object["images"] = images.collect();
    }
    object
}
