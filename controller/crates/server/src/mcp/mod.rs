//! The tools of one sandbox, over MCP. It is a client of the controller like any other, and keeps nothing of a call.
//!
//! A [`Source`] gives the connection and the sandbox. [`call`] follows one call, and [`consent`] asks the client's user.

mod call;
mod consent;
mod http;
mod stdio;

use std::{sync::Arc, time::Duration};

use rmcp::{
    ErrorData, RoleServer, ServerHandler,
    model::{
        self, CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig, ToolAnnotations,
    },
    service::RequestContext,
};
use sandboxd_proto::{Result, controller::Tool};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;

pub use self::{
    http::{Dial, Http},
    stdio::Stdio,
};
use crate::client::Client;

/// Many clients give up on an answer after a minute, whatever progress they are sent.
const TIMEOUT: Duration = Duration::from_secs(50);
const INSTRUCTIONS: &str = "These tools work in an isolated sandbox, whose files last between calls. A call that takes long, \
    or waits for approval, is answered with its call_id and goes on: wait for it with read_tool_result, and do not repeat it.";

pub type Context = RequestContext<RoleServer>;

#[tonic::async_trait]
pub trait Source: Send + Sync {
    async fn connect(&self, context: &Context) -> Result<Client>;

    /// It starts no sandbox that it can do without.
    async fn tools(&self, client: &Client) -> Result<Vec<Tool>>;

    /// What to call the sandbox, once it is there. It keeps `news` current meanwhile. Dropping this cancels nothing.
    async fn sandbox(&self, client: &Client, news: watch::Sender<String>) -> Result<String>;

    /// Hears that this sandbox is gone, and says whether the next call will make another.
    fn replace(&self, _sandbox: &str) -> bool {
        false
    }
}

#[derive(Clone)]
pub struct Server {
    pub source: Arc<dyn Source>,
    /// A call that takes longer is answered with its ID.
    pub patience: Duration,
    /// The calls that are being followed or cancelled.
    pub calls: TaskTracker,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandboxctl", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: Context,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = async {
            self.source
                .tools(&self.source.connect(&context).await?)
                .await
        };
        let tools = tools
            .await
            .map_err(|failure| ErrorData::internal_error(failure.to_string(), None))?;
        Ok(ListToolsResult::with_all_items(
            tools.into_iter().map(declare).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: Context,
    ) -> Result<CallToolResponse, ErrorData> {
        // A task of its own, so that a request that is dropped still cancels its call.
        let (server, dropped) = (self.clone(), context.ct.clone().drop_guard());
        let answer = self
            .calls
            .spawn(async move { call::follow(&server, request, &context).await })
            .await;
        dropped.disarm();
        answer.map_err(|error| ErrorData::internal_error(error.to_string(), None))?
    }
}

fn declare(
    Tool {
        name,
        description,
        input_schema_json,
        safety,
        outward,
        ..
    }: Tool,
) -> model::Tool {
    let (schema, reads) = (
        serde_json::from_str::<model::JsonObject>(&input_schema_json).unwrap_or_default(),
        safety == "read",
    );
    let hints = ToolAnnotations::new()
        .read_only(reads)
        .idempotent(reads)
        .open_world(outward);
    // A push is never forced, and a pull request only adds.
    model::Tool::new(name, description, schema).with_annotations(
        hints.destructive(["write", "execute", "destructive"].contains(&&*safety)),
    )
}
