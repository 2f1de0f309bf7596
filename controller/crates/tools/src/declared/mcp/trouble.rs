//! Puts the failures of a connection into words.

use std::error::Error;

use rmcp::{
    service::ClientInitializeError, transport::streamable_http_client::StreamableHttpError,
};
use sandboxctl_host::net;
use sandboxctl_sandbox::Running;
use sandboxd_proto::Reason;

use crate::{declared::auth::Credential, tool::ActionError};

pub(super) fn of_start(
    error: &ClientInitializeError,
    program: Option<&Running>,
    credential: &Credential,
) -> ActionError {
    match error {
        ClientInitializeError::LegacyFallbackFailed { fallback, .. } => {
            of_start(fallback, program, credential)
        }
        ClientInitializeError::TransportError { error, .. } => {
            of_transport(&*error.error, program, credential)
        }
        other => of_transport(other, program, credential),
    }
}

/// A credential that is refused is `Unauthorized`.
pub(super) fn of_transport(
    error: &(dyn Error + 'static),
    program: Option<&Running>,
    credential: &Credential,
) -> ActionError {
    let http = error.downcast_ref::<StreamableHttpError<reqwest::Error>>();
    let tool_output = program
        .map(Running::complaint)
        .filter(|tool_output| !tool_output.is_empty());
    let words = match (tool_output, http) {
        (Some(tool_output), _) => {
            format!(
                "it ended, and said: {}",
                &tool_output
                    [tool_output.ceil_char_boundary(tool_output.len().saturating_sub(600))..]
            )
        }
        (_, Some(StreamableHttpError::Client(error))) => net::cause(error),
        _ if program.is_some() => "it ended, or does not speak MCP".into(),
        _ => error.to_string(),
    };
    let is_challenge = matches!(
        http,
        Some(StreamableHttpError::AuthRequired(_) | StreamableHttpError::InsufficientScope(_))
    );
    if is_challenge || (http.is_some() && words.contains("HTTP 401")) {
        let failure = Reason::Unauthorized.because("the server refused the credential");
        return ActionError::harmless(failure.hint("the operator must check the provider's auth"));
    }
    let failure = Reason::Unavailable.because(format!("{:.700}", credential.hide_in_text(&words)));
    let is_harmless =
        matches!(http, Some(StreamableHttpError::Client(error)) if error.is_connect());
    ActionError {
        is_harmless,
        ..failure
            .hint("the operator must check its url or its command")
            .into()
    }
}
