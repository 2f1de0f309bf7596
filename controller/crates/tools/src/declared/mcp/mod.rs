//! The type `mcp`: a server whose tools become ours, as `NAME__TOOL`.
//!
//! A [`Server`] holds the settings, and a [`Session`] is one sandbox's use of that server. Everything that a server
//! sends is untrusted: its annotations are ignored, its schemas are not evaluated, and its texts have size limits.

mod connection;
mod errors;
mod transport;

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents, Tool};
use sandboxctl_config::{PROVIDER_SEPARATOR, ToolSafety, is_valid_tool_name, matches_wildcard};
use sandboxctl_host::secrets::EphemeralSecret;
use sandboxd_proto::{Failure, Reason, Result, controller::Image};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use self::connection::{Address, Connection};
use super::{auth::Authenticator, build::ToolTable};
use crate::tool::{
    Action, ActionError, ActionOutput, CallLimits, Context, CustomTool, Declaration, Location,
    ToolServices, without_hidden,
};

const MAX_DESCRIPTION: usize = 4000;
const MAX_SCHEMA: usize = 64 << 10;

pub(super) struct Server {
    name: String,
    address: Address,
    limits: CallLimits,
    include: Option<Vec<String>>,
    read_only_tools: Vec<String>,
}

impl Server {
    pub(super) fn new(table: &ToolTable<'_>, limits: CallLimits) -> Result<Self> {
        if table.name.len() > 32 {
            return Err(table.setup_error(
                "",
                "has too long a name to start those of its tools",
                "use up to 32 characters",
            ));
        }
        Ok(Self {
            name: table.name.into(),
            address: Address::new(table)?,
            limits,
            include: table.declared.include.clone(),
            read_only_tools: table.declared.read_only_tools.clone(),
        })
    }

    pub(super) fn is_in_sandbox(&self) -> bool {
        matches!(self.address, Address::Command(_))
    }

    pub(super) fn check_setup(&self, services: &ToolServices) -> Result<()> {
        match self.address.authenticator() {
            Some(authenticator) => authenticator.check_setup(services),
            None => Ok(()),
        }
    }

    /// Returns `NAME__TOOL`. An invalid name is sanitized and gets a digest of the original, so that no permission rule
    /// for another tool matches it.
    fn name_for(&self, tool: &str) -> String {
        let whole = format!("{}{PROVIDER_SEPARATOR}{tool}", self.name);
        if is_valid_tool_name(&whole) {
            return whole;
        }
        let plain = whole.replace(
            |character: char| !character.is_ascii_alphanumeric() && character != '-',
            "_",
        );
        format!("{plain:.55}_{}", hex::encode(&Sha256::digest(tool)[..4]))
    }

    fn includes(&self, tool: &str) -> bool {
        match &self.include {
            Some(patterns) => matches_any(patterns, tool),
            None => true,
        }
    }

    /// Wraps one of the server's tools. `tool` is the server's own name for it.
    fn wrap_tool(
        &self,
        tool: &str,
        declaration: Declaration,
        session: Weak<Session>,
    ) -> Arc<CustomTool> {
        let mut limits = self.limits.clone();
        if matches_any(&self.read_only_tools, tool) {
            limits.safety = ToolSafety::Read;
        }
        let action = Box::new(ServerTool {
            session,
            name: tool.into(),
            location: if self.is_in_sandbox() {
                Location::Sandbox
            } else {
                Location::Remote
            },
        });
        Arc::new(CustomTool {
            declaration: Arc::new(declaration),
            limits,
            input: None,
            output: None,
            action,
        })
    }

    /// A stand-in for the tool `name`, with which the policy can check a call without connecting to the server.
    pub(super) fn placeholder_tool(&self, name: &str) -> Option<Arc<CustomTool>> {
        let (_, tool) = name.split_once(PROVIDER_SEPARATOR)?;
        if !self.includes(tool) {
            return None;
        }
        let declaration = Declaration::new(name.into(), String::new(), Value::Null, None);
        Some(self.wrap_tool(tool, declaration, Weak::new()))
    }

    /// Prefixes a failure with the server's name.
    fn label_failure(&self, failure: Failure) -> Failure {
        Failure {
            message: format!("the provider {}: {}", self.name, failure.message),
            ..failure
        }
    }
}

fn matches_any(patterns: &[String], tool: &str) -> bool {
    patterns
        .iter()
        .any(|pattern| matches_wildcard(pattern.split('*'), tool))
}

pub(super) struct Session {
    pub server: Arc<Server>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    tools: Option<Vec<Arc<CustomTool>>>,
    /// The access token of the last connection.
    access_token: Option<Arc<EphemeralSecret>>,
    /// An access token that the server has rejected.
    rejected_token: Option<Arc<EphemeralSecret>>,
    /// The last listing's timeout, and when it happened. It is cached so that a dead server does not delay every
    /// listing.
    last_timeout: Option<(Failure, tokio::time::Instant)>,
}

impl Session {
    pub(super) fn new(server: Arc<Server>) -> Arc<Self> {
        Arc::new(Self {
            server,
            state: Mutex::default(),
        })
    }

    /// Returns the server's tools. The list is cached until the server reports a change, it expires, or the connection
    /// is replaced.
    pub(super) async fn tools(
        self: &Arc<Self>,
        services: &ToolServices,
    ) -> Result<Vec<Arc<CustomTool>>> {
        let mut state = self.state.lock().await;
        if let Some(tools) = &state.tools
            && let Some(connection) = &state.connection
            && connection.is_current()
        {
            return Ok(tools.clone());
        }
        if let Some((failure, when)) = &state.last_timeout
            && when.elapsed() < connection::TIMEOUT
        {
            return Err(failure.clone());
        }
        let mut result = self.list(&mut state, services).await;
        if let Err(failure) = &result
            && failure.reason == Reason::Unauthorized
            && state.reject_token()
        {
            result = self.list(&mut state, services).await;
        }
        let result = result.map_err(|failure| self.server.label_failure(failure));
        state.last_timeout = match &result {
            Err(failure) if failure.reason == Reason::TimedOut => {
                Some((failure.clone(), tokio::time::Instant::now()))
            }
            _ => None,
        };
        result
    }

    async fn list(
        self: &Arc<Self>,
        state: &mut State,
        services: &ToolServices,
    ) -> Result<Vec<Arc<CustomTool>>> {
        let connection = self.connect(state, services).await?;
        let mut listed = match connection.list().await {
            Ok(listed) => listed,
            Err(failure) => {
                state.connection = None;
                return Err(failure);
            }
        };
        let server_has_tools = !listed.is_empty();
        let mut seen = HashSet::new();
        listed.retain(|tool| self.server.includes(&tool.name) && seen.insert(tool.name.clone()));
        if server_has_tools && listed.is_empty() {
            return Err(Reason::Setup
                .because("its `include` matches none of its tools")
                .hint("the operator must correct that"));
        }
        let mut tools = Vec::new();
        for tool in listed {
            tools.push(self.import_tool(tool, &connection, services));
        }
        state.tools = if self.has_user_token(services) {
            None
        } else {
            Some(tools.clone())
        };
        Ok(tools)
    }

    /// Whether the connection carries an end user's token. That token is for one call, so neither the connection nor
    /// its tool list is cached.
    fn has_user_token(&self, services: &ToolServices) -> bool {
        let authenticator = self.server.address.authenticator();
        services.user_token.is_some() && authenticator.is_some_and(Authenticator::uses_user_token)
    }

    /// Converts a tool that the server lists, with its description and schemas sanitized and limited in size.
    fn import_tool(
        self: &Arc<Self>,
        tool: Tool,
        connection: &Connection,
        services: &ToolServices,
    ) -> Arc<CustomTool> {
        let sanitize = |value: Value| {
            let mut value =
                serde_json::from_str(&without_hidden(&value.to_string())).unwrap_or_default();
            connection.credential.redact_json(&mut value);
            services.secrets.redactor().json(&mut value);
            value
        };
        let sanitize_schema = |schema: &rmcp::model::JsonObject| {
            let schema = sanitize(schema.clone().into());
            if schema.to_string().len() > MAX_SCHEMA {
                return None;
            }
            Some(schema)
        };
        let mut input = match sanitize_schema(&tool.input_schema) {
            Some(schema) if schema.is_object() => schema,
            _ => serde_json::json!({}),
        };
        input["type"] = "object".into();
        let output = tool.output_schema.as_deref().and_then(sanitize_schema);
        let description = without_hidden(tool.description.as_deref().unwrap_or_default());
        let description = sanitize(description.into());
        let description = description.as_str().unwrap_or_default().trim();
        let declaration = Declaration::new(
            self.server.name_for(&tool.name),
            format!("{description:.MAX_DESCRIPTION$}"),
            input,
            output,
        );
        self.server
            .wrap_tool(&tool.name, declaration, Arc::downgrade(self))
    }

    /// Returns the cached connection, or opens a new one if that has closed or its credential has changed.
    async fn connect(&self, state: &mut State, services: &ToolServices) -> Result<Arc<Connection>> {
        let credential = match self.server.address.authenticator() {
            Some(authenticator) => {
                let rejected_token = state.rejected_token.take();
                authenticator
                    .credential(services, rejected_token.as_ref())
                    .await?
            }
            None => Default::default(),
        };
        state.access_token = credential.access_token.clone();
        if let Some(connection) = &state.connection
            && connection.is_open()
            && connection.credential.headers == credential.headers
        {
            return Ok(connection.clone());
        }
        let connection =
            Arc::new(Connection::open(&self.server.address, credential, services).await?);
        if !self.has_user_token(services) {
            state.tools = None;
            state.connection = Some(connection.clone());
        }
        Ok(connection)
    }

    async fn call(
        &self,
        tool: &str,
        input: &Value,
        services: &ToolServices,
    ) -> Result<CallToolResult, ActionError> {
        if let Some(authenticator) = self.server.address.authenticator() {
            authenticator
                .require_user_token(services)
                .map_err(ActionError::harmless)?;
        }
        // The lock is held only while connecting, so calls run concurrently.
        let connection = self.connect(&mut *self.state.lock().await, services).await;
        let connection = connection
            .map_err(|failure| ActionError::harmless(self.server.label_failure(failure)))?;
        connection.call(tool, input).await
    }
}

impl State {
    /// Marks the current access token as rejected, so that the next connection gets a new one. Returns whether there
    /// was a token.
    fn reject_token(&mut self) -> bool {
        self.rejected_token = self.access_token.take();
        self.rejected_token.is_some()
    }
}

/// The action that calls one tool of a server.
struct ServerTool {
    session: Weak<Session>,
    /// The server's own name for the tool.
    name: String,
    location: Location,
}

#[tonic::async_trait]
impl Action for ServerTool {
    fn location(&self) -> Location {
        self.location
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let changed = || {
            ActionError::harmless(
                Reason::StaleFile
                    .because("the operator has changed this tool")
                    .hint("make the call again"),
            )
        };
        let session = self.session.upgrade().ok_or_else(changed)?;
        // Wrong network settings fail the call even if a connection is still open.
        context.net()?;
        let mut result = session.call(&self.name, input, &context.services).await;
        // An access token can be revoked before it expires, so retry once with a new one.
        if let Err(error) = &result
            && error.failure.reason == Reason::Unauthorized
            && session.state.lock().await.reject_token()
        {
            result = session.call(&self.name, input, &context.services).await;
        }
        convert_result(result?)
    }
}

fn convert_result(result: CallToolResult) -> Result<ActionOutput, ActionError> {
    let CallToolResult {
        content,
        structured_content,
        is_error,
        ..
    } = result;
    let mut texts = Vec::new();
    let mut images = Vec::new();
    for block in content {
        match block {
            ContentBlock::Text(block) => texts.push(block.text),
            ContentBlock::Image(image) if let Ok(data) = BASE64_STANDARD.decode(&image.data) => {
                images.push(Image {
                    media_type: format!("{:.40}", image.mime_type),
                    data: data.into(),
                })
            }
            ContentBlock::Resource(ref block)
                if let ResourceContents::TextResourceContents { text, .. } = &block.resource =>
            {
                texts.push(text.clone())
            }
            ContentBlock::ResourceLink(link) => texts.push(format!("{}: {}", link.name, link.uri)),
            _ => texts.push("[Content that is not text or an image is left out]".into()),
        }
    }
    let text = texts.join("\n");
    let text = if text.is_empty() && structured_content.is_some() {
        None
    } else {
        Some(text)
    };
    if is_error == Some(true) {
        let tool_output = text
            .or(structured_content.map(|value| value.to_string()))
            .unwrap_or_default();
        return Err(ActionError {
            tool_output,
            ..Reason::ToolFailed
                .because("the tool reported an error")
                .into()
        });
    }
    let value = match structured_content {
        Some(value) => value,
        None => parse_text(text.as_deref().unwrap_or_default()),
    };
    Ok(ActionOutput {
        value,
        text,
        http_status: None,
        images,
    })
}

/// Parses text that is a JSON object or array. Any other text becomes a string.
fn parse_text(text: &str) -> Value {
    if text.starts_with(['{', '['])
        && let Ok(value) = serde_json::from_str(text)
    {
        return value;
    }
    text.into()
}
