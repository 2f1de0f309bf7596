//! Turns a forge's HTTP error responses into failures.

use reqwest::{Response, StatusCode};
use sandboxctl_host::{net, time::now_ms};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

const MAX_ERROR_BODY_BYTES: usize = 64 << 10;

/// Returns `response` if its status is a success, and otherwise a failure that quotes the forge's message.
pub(super) async fn check_status(response: Response) -> Result<Response> {
    if response.status().is_success() {
        return Ok(response);
    }
    Err(status_failure(response).await)
}

async fn status_failure(response: Response) -> Failure {
    let status = response.status();
    let headers = response.headers().clone();
    let body = net::body(response, MAX_ERROR_BODY_BYTES)
        .await
        .unwrap_or_default();
    let explanation = error_message(&body);
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<i64>().ok();
    let is_exhausted = number("x-ratelimit-remaining") == Some(0);
    let mut wait = net::retry_after_seconds(&headers).map(i64::from);
    let throttled =
        is_exhausted || wait.is_some() || explanation.to_lowercase().contains("rate limit");
    if wait.is_none() && is_exhausted {
        wait = number("x-ratelimit-reset").map(|reset| reset.saturating_sub(now_ms() / 1000));
    }

    let mut message = format!("the forge answered {status}");
    if !explanation.is_empty() {
        message += &format!(": {explanation}");
    }
    if status == StatusCode::TOO_MANY_REQUESTS || (status == StatusCode::FORBIDDEN && throttled) {
        let hint = format!("try again in {} seconds", wait.unwrap_or(60).max(1));
        return Reason::RateLimited.because(message).hint(hint);
    }
    let (reason, hint) = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => (
            Reason::Unauthorized,
            "the operator must check that the profile's credential is valid and has this right",
        ),
        StatusCode::NOT_FOUND => (
            Reason::NotFound,
            "check the repository's name, and that the head has been pushed and the base exists",
        ),
        _ if status.is_redirection() => (
            Reason::NotFound,
            "a redirect is never followed; use the repository's current name",
        ),
        _ if status.is_client_error() => (
            Reason::Rejected,
            "check that the branch has been pushed, and differs from its base",
        ),
        _ => (Reason::Unavailable, "try again"),
    };
    reason.because(message).hint(hint)
}

/// Extracts the forge's own explanation from an error body. May be empty.
fn error_message(body: &[u8]) -> String {
    if let Ok(json) = serde_json::from_slice::<Value>(body) {
        let mut messages = Vec::new();
        for key in ["message", "errors", "error", "error_description"] {
            collect_messages(&json[key], &mut messages);
        }
        return messages.join("; ");
    }
    let text = String::from_utf8_lossy(body);
    let text = text.trim();
    // An HTML page says no more than its status does.
    if text.starts_with('<') {
        return String::new();
    }
    text.to_owned()
}

/// Depending on the forge, an error is a string, a list or an object.
fn collect_messages(value: &Value, messages: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::String(text) => messages.push(text.clone()),
        Value::Array(items) => {
            for item in items {
                collect_messages(item, messages);
            }
        }
        other => match other["message"].as_str() {
            Some(message) => messages.push(message.to_owned()),
            None => messages.push(other.to_string()),
        },
    }
}
