//! The front end for Rust programs: a controller of its own in process, with one sandbox.

mod builder;
mod output;
mod session;
mod settings;
mod setup;
mod sources;

use sandboxctl_config::{Profile, ToolExposure};
use sandboxd_proto::{Result, controller::CallRequest};
use serde_json::Value;
use tokio::sync::OnceCell;

use self::session::Session;
pub use self::{
    builder::{ToolSource, ToolsBuildError, ToolsBuilder},
    output::ToolOutput,
    sources::{DeclaredTools, ModelEndpoint, WebSearch, WorkspaceTools},
};
use crate::ToolDefinition;

/// A set of tools, with the sandbox that they work in. The sandbox starts at the first use, on the Tokio runtime of that use, and
/// is removed by [`close`](Self::close), by dropping this, or by the end of the process.
pub struct Tools {
    builder: ToolsBuilder,
    profile: Profile,
    session: OnceCell<Session>,
}

/// How [`Tools::call_with`] makes a call.
#[derive(Clone, Default)]
pub struct CallOptions {
    /// Your program makes the call, and no model. Exposure and selection do not apply, and policy does.
    pub as_host: bool,
    /// For the declared tools whose auth is `user_token`. The token is never stored or shown.
    pub user_token: Option<String>,
}

impl Tools {
    /// Starts with the workspace tools in an empty sandbox, and web search. A model calls them from `run_code`.
    pub fn builder() -> ToolsBuilder {
        let mut builder = ToolsBuilder::default();
        builder.setup.profile = Profile::plain();
        builder.setup.has_defaults = true;
        builder.exposure(ToolExposure::CodeModeOnly)
    }

    /// Returns the builder, to make other tools from. The new tools get a new sandbox.
    pub fn into_builder(self) -> ToolsBuilder {
        self.builder
    }

    /// What a model is to be given now. Any failure to start the sandbox shows here.
    pub async fn definitions(&self) -> Result<Vec<ToolDefinition>> {
        self.list(None).await
    }

    /// The definitions for one message. Under [`selection`](ToolsBuilder::selection) it chooses the tools that fit, and binds them.
    pub async fn select(&self, message: &str) -> Result<Vec<ToolDefinition>> {
        self.list(Some(message)).await
    }

    /// Makes a call as a model would. `input` is a JSON object, or the model's own text of one as a string.
    ///
    /// A call that fails or is denied is an output for the model, and not an `Err`. Dropping the future cancels the call.
    pub async fn call(&self, tool: &str, input: Value) -> Result<ToolOutput> {
        self.call_with(tool, input, CallOptions::default()).await
    }

    /// Like [`call`](Self::call), with options.
    pub async fn call_with(
        &self,
        tool: &str,
        input: Value,
        options: CallOptions,
    ) -> Result<ToolOutput> {
        let session = self.session().await?;
        let arguments_json = match input {
            Value::String(text) => text,
            object => object.to_string(),
        };
        let request = CallRequest {
            tool: tool.into(),
            arguments_json,
            as_host: options.as_host,
            user_token: options.user_token,
            ..Default::default()
        };
        Ok(ToolOutput::new(session.call(request).await?))
    }

    /// The bytes of an artifact, by the ID in a call's `data`. An artifact lasts as long as the [state](ToolsBuilder::state_directory).
    pub async fn artifact(&self, id: &str) -> Result<Vec<u8>> {
        self.session().await?.read_artifact(id).await
    }

    /// Removes the sandbox, and waits for that. A mounted directory stays.
    pub async fn close(self) -> Result<()> {
        match self.session.get() {
            Some(session) => session.close().await,
            None => Ok(()),
        }
    }

    async fn list(&self, message: Option<&str>) -> Result<Vec<ToolDefinition>> {
        let list = self.session().await?.list_tools(message).await?;
        for note in &list.notes {
            tracing::warn!("{note}");
        }
        Ok(list.tools.into_iter().map(ToolDefinition::new).collect())
    }

    async fn session(&self) -> Result<&Session> {
        self.session
            .get_or_try_init(|| {
                Box::pin(Session::start(self.builder.clone(), self.profile.clone()))
            })
            .await
    }
}

impl std::fmt::Debug for Tools {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Tools")
            .field("is_started", &self.session.initialized())
            .finish_non_exhaustive()
    }
}
