//! Serves the tools of one sandbox over MCP. The server is an ordinary client of the controller, and keeps no state
//! about a call.
//!
//! [`Server`] implements the protocol, and gets its connection and its sandbox from a [`SandboxSource`]. It runs over a
//! [`StdioTransport`] or over HTTP. The module `call` runs one tool call, and `elicitation` asks the client's user.

mod call;
mod elicitation;
mod http;
mod stdio;

use std::{sync::Arc, time::Duration};

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        self, CallToolRequestParams, CallToolResponse, DiscoverResult, Implementation,
        InitializeRequestParams, InitializeResult, ListToolsResult, PaginatedRequestParams,
        ServerCapabilities, ServerConfig, ToolAnnotations,
    },
    service::RequestContext,
};
use sandboxd_proto::{
    Failure, Result,
    controller::{GetInstructionsRequest, Tool},
};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

pub(crate) use self::http::{CallerConnector, HttpService};
pub use self::stdio::StdioTransport;
use crate::client::Client;

/// Many clients give up on a request after a minute, even if they receive progress notifications.
const DEFAULT_RESPONSE_TIMEOUT: Duration = Duration::from_secs(50);
/// Clients allow a handshake as little as ten seconds.
const INSTRUCTIONS_TIMEOUT: Duration = Duration::from_secs(5);
const INSTRUCTIONS: &str = "These tools run in an isolated sandbox, whose files persist between calls. A call that is slow \
    or needs approval returns its call_id and keeps running: wait for it with read_tool_result, and do not repeat it.";

pub type Context = RequestContext<RoleServer>;

/// Provides a [`Server`] with a connection to the controller, and with the sandbox to serve.
#[tonic::async_trait]
pub trait SandboxSource: Send + Sync {
    async fn connect(&self, context: &Context) -> Result<Client>;

    /// Lists the tools. Starts the sandbox only if the list cannot be made without it.
    async fn list_tools(&self, client: &Client) -> Result<Vec<Tool>>;

    /// Says which sandbox to describe to the model, without starting one.
    async fn instructions_request(&self, _client: &Client) -> Result<GetInstructionsRequest> {
        Ok(GetInstructionsRequest::default())
    }

    /// Waits until the sandbox exists, and returns how requests should name it. Reports progress to `status`.
    /// Dropping the future does not cancel the sandbox's creation.
    async fn ensure_sandbox(
        &self,
        client: &Client,
        status: watch::Sender<String>,
    ) -> Result<String>;

    /// Called when the sandbox turns out to be gone. Returns whether the next call will create another.
    fn forget_sandbox(&self, _sandbox: &str) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct Server {
    pub source: Arc<dyn SandboxSource>,
    /// A call that takes longer keeps running, and the response has its ID instead of its result.
    pub response_timeout: Duration,
    /// The tasks that are following or cancelling a call.
    pub calls: TaskTracker,
}

impl Server {
    /// A failure does not fail the handshake, since clients show the errors of a later request better.
    async fn instructions(&self, context: &Context) -> String {
        let describe = async {
            let client = self.source.connect(context).await?;
            let request = self.source.instructions_request(&client).await?;
            Ok::<_, Failure>(
                client
                    .tools()
                    .get_instructions(request)
                    .await?
                    .into_inner()
                    .text,
            )
        };
        match tokio::time::timeout(INSTRUCTIONS_TIMEOUT, describe).await {
            Ok(Ok(text)) if !text.is_empty() => format!("{INSTRUCTIONS}\n\n{text}"),
            _ => INSTRUCTIONS.into(),
        }
    }
}

impl ServerHandler for Server {
    async fn initialize(
        &self,
        request: InitializeRequestParams,
        context: Context,
    ) -> Result<InitializeResult, ErrorData> {
        context.peer.set_peer_info(request.clone());
        let result = self.negotiate_initialize(&request)?;
        Ok(result.with_instructions(self.instructions(&context).await))
    }

    async fn discover(&self, context: Context) -> Result<DiscoverResult, ErrorData> {
        let info = self
            .get_info()
            .with_instructions(self.instructions(&context).await);
        Ok(DiscoverResult::from_server_info(
            self.supported_protocol_versions().into_owned(),
            info,
        ))
    }

    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxctl", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        let to_error = |failure: Failure| ErrorData::internal_error(failure.to_string(), None);
        let client = self.source.connect(&context).await.map_err(to_error)?;
        let tools = self.source.list_tools(&client).await.map_err(to_error)?;
        let tools = tools.into_iter().map(to_mcp_tool).collect();
        Ok(ListToolsResult::with_all_items(tools))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        // The call runs in a separate task, so that it can still be cancelled after this future has been dropped.
        let cancel_on_drop = context.ct.clone().drop_guard();
        let server = self.clone();
        let task = async move { call::handle(&server, request, &context).await };
        let response = self.calls.spawn(task).await;
        cancel_on_drop.disarm();
        response.map_err(|error| ErrorData::internal_error(error.to_string(), None))?
    }
}

fn to_mcp_tool(tool: Tool) -> model::Tool {
    let schema: model::JsonObject =
        serde_json::from_str(&tool.input_schema_json).unwrap_or_default();
    let is_read_only = tool.safety == "read";
    // Publishing is not destructive: a push can replace only the sandbox's own commits, and only with approval.
    let is_destructive = matches!(tool.safety.as_str(), "write" | "execute" | "destructive");
    let annotations = ToolAnnotations::new()
        .read_only(is_read_only)
        .idempotent(is_read_only)
        .open_world(tool.outward)
        .destructive(is_destructive);
    model::Tool::new(tool.name, tool.description, schema).with_annotations(annotations)
}
