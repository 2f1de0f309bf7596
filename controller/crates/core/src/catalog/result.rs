//! The results that a call can have.

use sandboxctl_host::store::{Entry, Status};
use sandboxctl_tools::tool::{MAX_SHOWN, RenderedOutput, ToolOutcome};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, HistoryEntry, ToolError, ToolResult},
};
use serde_json::json;

/// The result of a call that has ended, well or badly.
pub(super) fn ended(
    entry: &Entry,
    outcome: Result<ToolOutcome>,
    rendered: RenderedOutput,
) -> ToolResult {
    let (mut outcome, error) = match outcome {
        Ok(outcome) => (outcome, None),
        Err(failure) => (ToolOutcome::new("", json!({})), Some(tool_error(failure))),
    };
    if rendered.dropped > 0 {
        outcome.data["dropped_bytes"] = rendered.dropped.into();
    }
    ToolResult {
        call_id: entry.id.clone(),
        tool: entry.tool.clone(),
        status: entry.status.name().into(),
        text: rendered.text,
        truncated: rendered.body_bytes.is_none() || outcome.cut_short,
        data_json: outcome.data.to_string(),
        error,
        images: outcome.images,
    }
}

/// The `data_json` of a call that named a tool which does not exist.
pub(super) const UNKNOWN_TOOL_DATA: &str = r#"{"unknown_tool":true}"#;

/// Whether the call failed because its tool does not exist. The reason `not_found` alone could also mean a missing file.
pub fn is_unknown_tool(result: &ToolResult) -> bool {
    result.error.is_some() && result.data_json == UNKNOWN_TOOL_DATA
}

/// The result for a caller that does not wait for the operator. If the approval is for a nested call, the result is
/// about the outer call, which is the one that the caller made.
pub fn pending(approval: Approval) -> ToolResult {
    let approval_id = &approval.call_id;
    let (call_id, subject, tool) = match approval.parent_call_id {
        Some(parent) => (
            parent,
            format!("its call of {}", approval.tool),
            String::new(),
        ),
        None => (approval_id.clone(), "it".into(), approval.tool),
    };
    let (awaited, command) = if approval.questions.is_empty() {
        ("an operator's approval, and has not run yet", "approve")
    } else {
        ("the user's answers", "answer")
    };
    let text = format!(
        "Call {call_id} is pending: {subject} waits for {awaited}. The operator's command is `sandboxctl {command} \
         {approval_id}`. Do not repeat the call: read_tool_result with this call_id waits for its outcome."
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

/// The result for a caller that stops waiting while the call still runs.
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

/// The result of a call that was still open when its controller stopped.
pub fn interrupted(entry: &HistoryEntry) -> ToolResult {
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
        error: Some(tool_error(failure)),
        ..Default::default()
    }
}

fn tool_error(failure: Failure) -> ToolError {
    let Failure {
        reason,
        mut message,
        hint,
        detail: _,
    } = failure;
    message.truncate(message.floor_char_boundary(MAX_SHOWN));
    ToolError {
        reason: reason.name().into(),
        message,
        hint,
        retryable: reason.retryable(),
    }
}
