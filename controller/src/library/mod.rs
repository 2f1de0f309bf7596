//! The front end for Rust programs: a controller of its own in process, with one sandbox.

mod builder;
mod output;
mod session;
mod settings;
mod setup;
mod sources;

use sandboxctl_config::{Profile, ToolExposure};
use sandboxctl_core::controller::CallOrigin;
use sandboxctl_host::secrets::EphemeralSecret;
use sandboxctl_tools::tool::Via;
use sandboxd_proto::{Result, controller::View};
use serde_json::Value;
use tokio::sync::OnceCell;

use self::session::Session;
pub use self::{
    builder::{ToolSource, ToolsBuildError, ToolsBuilder},
    output::ToolOutput,
    sources::{DeclaredTools, ModelEndpoint, WebSearch, WorkspaceTools},
};
use crate::ToolDefinition;

/// A set of tools, with the sandbox that they work in. That starts at the first use, on the Tokio runtime of that use, and
/// is removed by [`close`](Self::close), by dropping this, or by the end of the process.
pub struct Tools {
    builder: ToolsBuilder,
    profile: Profile,
    session: OnceCell<Session>,
}

/// How [`Tools::call_with`] makes a call.
#[derive(Clone, Default)]
pub struct CallOptions {
    /// Your program makes it, and no model. Exposure and selection do not apply, and policy does.
    pub as_host: bool,
    /// For the declared tools whose auth is `user_token`. It is never stored or shown.
    pub user_token: Option<String>,
}

impl Tools {
    /// Starts with the workspace tools in an empty sandbox, and web search. A model calls them from `run_code`.
    pub fn builder() -> ToolsBuilder {
        let mut builder = ToolsBuilder::default();
        (builder.setup.profile, builder.setup.has_defaults) = (Profile::plain(), true);
        builder.exposure(ToolExposure::CodeModeOnly)
    }

    /// The builder that made it, to make other tools from. Those get a new sandbox.
    pub fn into_builder(self) -> ToolsBuilder {
        self.builder
    }

    /// What a model is to be given now. Any failure to start the sandbox shows here.
    pub async fn definitions(&self) -> Result<Vec<ToolDefinition>> {
        self.list(None).await
    }

    /// The same for one message. Under [`selection`](ToolsBuilder::selection) it chooses the tools that fit, and binds them.
    pub async fn select(&self, message: &str) -> Result<Vec<ToolDefinition>> {
        self.list(Some(message)).await
    }

    /// Makes a call as a model would. `input` is a JSON object, or the model's own text of one as a string.
    ///
    /// A call that fails or is denied is an output for the model, and not an `Err`. Dropping the future cancels the call.
    pub async fn call(&self, tool: &str, input: Value) -> Result<ToolOutput> {
        self.call_with(tool, input, CallOptions::default()).await
    }

    /// The same, with options.
    pub async fn call_with(
        &self,
        tool: &str,
        input: Value,
        options: CallOptions,
    ) -> Result<ToolOutput> {
        let Session {
            controller,
            call_origin,
            ..
        } = self.session().await?;
        let (via, user_token) = (
            if options.as_host {
                Via::Host
            } else {
                Via::Model
            },
            options.user_token.as_deref().map(EphemeralSecret::new),
        );
        let call_origin = CallOrigin {
            via,
            user_token: user_token.transpose()?,
            ..call_origin.clone()
        };
        let arguments = input
            .as_str()
            .map_or_else(|| input.to_string(), str::to_owned);
        controller
            .call_apart(call_origin, tool.into(), arguments)
            .await
            .map(ToolOutput::new)
    }

    /// The bytes of an artifact, by the ID in a call's `data`. It lasts as long as the [state](ToolsBuilder::state_directory).
    pub async fn artifact(&self, id: &str) -> Result<Vec<u8>> {
        let store = &self.session().await?.controller.store;
        let path = store
            .artifact_path(&store.artifact((None, sandboxctl_host::principal::DEFAULT_TEAM), id)?);
        tokio::fs::read(path)
            .await
            .map_err(|error| crate::Error::io("read the artifact", error))
    }

    /// Removes the sandbox, and waits for that. A mounted folder stays.
    pub async fn close(self) -> Result<()> {
        match self.session.get() {
            Some(session) => session.close().await,
            None => Ok(()),
        }
    }

    async fn list(&self, message: Option<&str>) -> Result<Vec<ToolDefinition>> {
        let Session {
            controller,
            call_origin,
            ..
        } = self.session().await?;
        let list = call_origin
            .tool_session
            .list(
                View::Unspecified,
                message,
                &controller.means_in(&call_origin.sandbox)?,
            )
            .await?;
        list.notes.iter().for_each(|note| tracing::warn!("{note}"));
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
