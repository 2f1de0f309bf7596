//! Converts rmcp's connection errors to failures that a caller can act on.

use std::error::Error;

use rmcp::{
    service::ClientInitializeError, transport::streamable_http_client::StreamableHttpError,
};
use sandboxctl_host::net;
use sandboxctl_sandbox::RunningProgram;
use sandboxd_proto::Reason;

use crate::{declared::auth::Credential, tool::ActionError};

/// How much of the end of a server's standard error a failure quotes.
const MAX_STDERR_BYTES: usize = 600;

pub(super) fn from_handshake(
    error: &ClientInitializeError,
    program: Option<&RunningProgram>,
    credential: &Credential,
) -> ActionError {
    match error {
        ClientInitializeError::LegacyFallbackFailed { fallback, .. } => {
            from_handshake(fallback, program, credential)
        }
        ClientInitializeError::TransportError { error, .. } => {
            from_transport(&*error.error, program, credential)
        }
        other => from_transport(other, program, credential),
    }
}

/// Converts a transport error. A rejected credential becomes `Unauthorized`, and anything else `Unavailable`.
pub(super) fn from_transport(
    error: &(dyn Error + 'static),
    program: Option<&RunningProgram>,
    credential: &Credential,
) -> ActionError {
    let http = error.downcast_ref::<StreamableHttpError<reqwest::Error>>();
    let stderr = program.map(RunningProgram::stderr_tail).unwrap_or_default();
    let message = if !stderr.is_empty() {
        let start = stderr.ceil_char_boundary(stderr.len().saturating_sub(MAX_STDERR_BYTES));
        format!("it ended, and said: {}", &stderr[start..])
    } else if let Some(StreamableHttpError::Client(error)) = http {
        net::root_cause(error)
    } else if program.is_some() {
        "it ended, or does not speak MCP".into()
    } else {
        error.to_string()
    };
    let is_challenge = matches!(
        http,
        Some(StreamableHttpError::AuthRequired(_) | StreamableHttpError::InsufficientScope(_))
    );
    // rmcp reports a 401 without a `WWW-Authenticate` header only as text.
    if is_challenge || (http.is_some() && message.contains("HTTP 401")) {
        let failure = Reason::Unauthorized.because("the server refused the credential");
        return ActionError::harmless(failure.hint("the operator must check the provider's auth"));
    }
    let failure = Reason::Unavailable.because(format!("{:.700}", credential.redact_text(&message)));
    let is_harmless =
        matches!(http, Some(StreamableHttpError::Client(error)) if error.is_connect());
    ActionError {
        is_harmless,
        ..failure
            .hint("the operator must check its url or its command")
            .into()
    }
}
