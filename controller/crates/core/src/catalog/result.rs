//! The results that a call can have.

use sandboxctl_host::store::{Entry, Status};
use sandboxctl_tools::tool::{MAX_SHOWN, RenderedOutput, ToolOutcome};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, HistoryEntry, ToolError, ToolResult},
};
use serde_json::json;

pub(super) fn ended(
    entry: &Entry,
    outcome: Result<ToolOutcome>,
    shown: RenderedOutput,
) -> ToolResult {
    let (mut done, error) = match outcome {
        Ok(done) => (done, None),
        Err(failure) => (ToolOutcome::new("", json!({})), Some(error(failure))),
    };
    if shown.dropped > 0 {
        done.data["dropped_bytes"] = shown.dropped.into();
    }
    ToolResult {
        call_id: entry.id.clone(),
        tool: entry.tool.clone(),
        status: entry.status.name().into(),
        text: shown.text,
        truncated: shown.body_bytes.is_none() || done.cut_short,
        data_json: done.data.to_string(),
        error,
        images: done.images,
    }
}

/// The `data_json` of a call that named a tool which does not exist.
pub(super) const UNKNOWN_TOOL_DATA: &str = r#"{"unknown_tool":true}"#;

/// Whether the call failed because its tool does not exist. The reason `not_found` alone could also mean a missing file.
pub fn is_unknown_tool(result: &ToolResult) -> bool {
    result.error.is_some() && result.data_json == UNKNOWN_TOOL_DATA
}

/// For a caller that does not wait for the operator.
pub fn pending(
    Approval {
        call_id: asking,
        parent_call_id,
        tool,
        questions,
        ..
    }: Approval,
) -> ToolResult {
    let (call_id, principal, tool) = match parent_call_id {
        Some(parent) => (parent, format!("its call of {tool}"), String::new()),
        None => (asking.clone(), "it".into(), tool),
    };
    let (what, command) = if questions.is_empty() {
        ("an operator's approval, and has not run yet", "approve")
    } else {
        ("the user's answers", "answer")
    };
    let text = format!(
        "Call {call_id} is pending: {principal} waits for {what}. The operator's command is `sandboxctl {command} \
         {asking}`. Do not repeat the call: read_tool_result with this call_id waits for its outcome."
    );
    ToolResult {
        call_id,
        tool,
        status: Status::Pending.name().into(),
        text,
        data_json: "{}".into(),
        ..Default::default()
    }
}

/// For a caller that waits no longer.
pub fn running(call_id: String) -> ToolResult {
    let text = format!(
        "Call {call_id} is pending: it is still running. Do not repeat it: read_tool_result with this call_id waits for its outcome."
    );
    ToolResult {
        call_id,
        status: Status::Pending.name().into(),
        text,
        data_json: "{}".into(),
        ..Default::default()
    }
}

/// For a call that was open when its controller ended.
pub fn cut_off(entry: &HistoryEntry) -> ToolResult {
    let failure = if entry.status == Status::Pending.name() {
        Reason::Cancelled
            .because("the controller stopped before this call was approved, so it did not run")
            .hint("make the call again")
    } else {
        Reason::OutcomeUnknown
            .because("the controller stopped during this call")
            .hint("check what was done before you repeat it")
    };
    ToolResult {
        call_id: entry.call_id.clone(),
        tool: entry.tool.clone(),
        status: Status::Error.name().into(),
        text: failure.to_string(),
        data_json: "{}".into(),
        error: Some(error(failure)),
        ..Default::default()
    }
}

pub(super) fn oversized() -> Failure {
    Reason::LimitExceeded
        .because("the arguments are larger than 16 MiB")
        .hint("send a large file in parts, or with `sandboxctl cp`")
}

fn error(
    Failure {
        reason,
        mut message,
        hint,
    }: Failure,
) -> ToolError {
    message.truncate(message.floor_char_boundary(MAX_SHOWN));
    ToolError {
        reason: reason.name().into(),
        message,
        hint,
        retryable: reason.retryable(),
    }
}
