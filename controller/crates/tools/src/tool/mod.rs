//! The [`Tool`] trait, which built-in and custom tools both implement. A tool reaches everything else through its
//! [`Context`].
//!
//! A call goes through a tool's methods in this order:
//!
//! 1. [`parse`](Tool::parse) reads the arguments.
//! 2. [`intent`](Tool::intent) says what the call would do. The policy judges that.
//! 3. [`prepare`](Tool::prepare) makes a plan, unless the policy denied the call.
//! 4. [`preview`](Tool::preview) shows the plan to an operator, if the call needs approval.
//! 5. [`run`](Tool::run) carries the plan out. It takes a [`Permit`], which only the policy or an approval can make.

mod any_tool;
mod built_ins;
mod cell_host;
mod coerce;
mod context;
mod coordinator;
mod custom;
mod definition;
mod dynamic;
mod function;
mod image;
mod metadata;
mod output;
mod provider;
mod rate_limiter;
mod schema;
mod services;
mod terminal;
mod typescript;
mod untrusted;

use std::{sync::Arc, time::Duration};

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Intent, Permit, Ruling};
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{
    Result,
    controller::{Image, Question},
    usage::ResourceUsage,
};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::custom::{Action, ActionError, ActionOutput, Location};
pub use self::{
    any_tool::{AnyTool, HeldCall, ParsedCall, PermittedCall, PreparedCall},
    built_ins::{BuiltIns, CallToolInput, Page, PageReader, names},
    cell_host::{CellProcess, CodeModeHost, CommandHost},
    context::{Context, SearchResult, Toolbox, Via, VisibleTool},
    coordinator::{AGENT_TIMEOUT, AgentCoordinator, AgentReport, SubagentRequest},
    custom::{CallLimits, CustomTool, MAX_ANSWER},
    definition::ToolDefinition,
    dynamic::{CachedProvider, DynamicToolProvider},
    function::FunctionTool,
    image::{MAX_IMAGE_BYTES, check_image},
    metadata::{DEFAULT_STEP_TIMEOUT, Declaration, Safety, ToolMetadata},
    output::{MAX_SHOWN, Output, RenderedOutput},
    provider::{ProvidedTools, Provider},
    rate_limiter::RateLimiter,
    schema::{SchemaValidator, one_or_many},
    services::{ModelClient, ToolScope, ToolServices},
    terminal::TerminalText,
    typescript::{code_mode_declarations, signature},
    untrusted::{WRAPPER_BYTES, is_wrapped, untrusted, unwrapped, without_hidden},
};
pub use crate::plan_is_input;

pub trait Tool: Send + Sync + 'static {
    /// The call's arguments. Models read the doc comments of its fields.
    type Input: DeserializeOwned + JsonSchema + Send;
    /// Exactly what the call will do. See [`plan_is_input`] for a tool that needs no more than its input.
    type Plan: Send;

    fn metadata(&self) -> ToolMetadata<'_>;

    /// Text that follows the description and depends on the settings, such as a list of skills.
    fn description_suffix(&self, _spec: &Spec) -> String {
        String::new()
    }

    /// What a model is told of the tool. By default the schema is derived from [`Self::Input`].
    fn declaration(&self, spec: &Spec) -> Arc<Declaration> {
        Declaration::derive(
            self.metadata(),
            &self.description_suffix(spec),
            schema::input_schema::<Self::Input>,
        )
    }

    /// Fails if the operator must set something up, such as a secret, before any call can work. Listings show the failure.
    fn check_setup(&self, _spec: &Spec, _secrets: &Secrets) -> Result<()> {
        Ok(())
    }

    fn parse(&self, arguments: &str) -> Result<Self::Input> {
        schema::parse_input(self.metadata().name, arguments)
    }

    /// Validates the input, and says what the call would do. It must not run, resolve or connect to anything, because
    /// the policy has not seen the call yet.
    fn intent(&self, input: &Self::Input, spec: &Spec) -> Result<Intent>;

    /// Pins down what would happen, and changes nothing. A path in `intent` is already resolved if the ruling depended on it.
    fn prepare(
        &self,
        input: Self::Input,
        intent: &mut Intent,
        context: &Context,
    ) -> impl Future<Output = Result<Self::Plan>> + Send;

    /// All that an operator needs in order to approve the call. If this is empty, the operator sees the arguments. The
    /// method may pin down more of the plan, so that what runs matches what was shown.
    fn preview(
        &self,
        _plan: &mut Self::Plan,
        _context: &Context,
    ) -> impl Future<Output = Result<String>> + Send {
        async { Ok(String::new()) }
    }

    /// The changes in full, for a call whose preview only sums them up. An operator sees them on request.
    fn patch(&self, _plan: &Self::Plan) -> impl Future<Output = Result<String>> + Send {
        async { Ok(String::new()) }
    }

    /// The policy's rulings on what only `prepare` could find out, such as the files that a rename changes. The call must pass
    /// each of them as well as its own.
    fn further_rulings(&self, _plan: &Self::Plan) -> Vec<Ruling> {
        Vec::new()
    }

    /// Whether `prepare` has found nothing to do. Such a call needs no approval, so `run` must then change nothing outside the
    /// sandbox.
    fn is_already_done(&self, _plan: &Self::Plan) -> bool {
        false
    }

    /// Questions that the user answers along with the approval. [`Permit::replies`] has the answers.
    fn questions(&self, _plan: &Self::Plan) -> Vec<Question> {
        Vec::new()
    }

    fn run_timeout(&self, _plan: &Self::Plan) -> Duration {
        self.metadata().step_timeout
    }

    /// Carries out the plan, and writes the text for the model to `output`.
    fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> impl Future<Output = Result<ToolOutcome>> + Send;
}

/// Defines `Plan` and `prepare` for a tool whose plan is just its input.
#[macro_export]
macro_rules! plan_is_input {
    () => {
        type Plan = Self::Input;

        async fn prepare(
            &self,
            input: Self::Input,
            _: &mut sandboxctl_policy::Intent,
            _: &$crate::tool::Context,
        ) -> sandboxd_proto::Result<Self::Input> {
            Ok(input)
        }
    };
}

/// The part of a result that is not text.
#[derive(Default)]
pub struct ToolOutcome {
    /// A JSON object of facts for programs.
    pub data: Value,
    /// How the call ended, in a few words, for the history.
    pub outcome: String,
    pub images: Vec<Image>,
    /// The tool returned less than was asked in order to fit the limit. Its note says how to get the rest.
    pub cut_short: bool,
    /// What the call's command has used, for the history.
    pub usage: ResourceUsage,
}

impl ToolOutcome {
    pub fn new(outcome: impl Into<String>, data: Value) -> Self {
        Self {
            data,
            outcome: outcome.into(),
            ..Self::default()
        }
    }
}

/// A number with its noun: "1 file", "2 files".
pub fn count(number: u64, singular: &str, plural: &str) -> String {
    let noun = if number == 1 { singular } else { plural };
    format!("{number} {noun}")
}

/// A size limit as messages give it: "16 MiB".
pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", bytes >> 20)
}

/// The next message from a daemon. Yields to the runtime, so that a flood of messages cannot starve a timeout or a
/// cancellation.
pub async fn next<T>(stream: &mut tonic::Streaming<T>) -> Result<Option<T>> {
    tokio::task::coop::consume_budget().await;
    Ok(stream.message().await?)
}
