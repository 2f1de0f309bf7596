//! What a tool is.
//!
//! A [`Tool`] is declared once, and its schema, listings and reference page derive from that. It states its intent, and
//! prepares a plan that pins what would happen. It runs that plan only on a permit, and writes what the model reads to an [`Output`].
//! A [`Custom`] tool is a user's own, whose declaration is known only at run time.

mod cell_host;
mod context;
mod coordinator;
mod custom;
mod definition;
mod function;
mod output;
mod pace;
mod schema;
mod terminal;
mod typescript;
mod untrusted;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{
    Result,
    controller::{Image, Question},
};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::{
    cell_host::{CellProcess, CodeModeHost, CommandHost},
    context::{Context, Offer, ProviderContext, Toolbox, Via},
    coordinator::{AgentCoordinator, Report, SubagentRequest, WORKING_TIME},
    custom::{
        Action, ActionError, Answer, CallLimits, Custom, MAX_ANSWER, Place, Provider, Supply,
    },
    definition::ToolDefinition,
    function::{Dynamic, DynamicToolProvider, FunctionTool},
    output::{MAX_SHOWN, Output, RenderedOutput},
    pace::RateLimiter,
    schema::{Checker, input_schema, one_or_many, parse_input, parse_object},
    terminal::TerminalText,
    typescript::signature,
    untrusted::{WRAPPER_BYTES, is_wrapped, untrusted, unwrapped, without_hidden},
};

/// How long a step may take, unless the tool sets another time.
pub const DEADLINE: Duration = Duration::from_secs(300);

/// The most that any call of a tool can do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Safety {
    Read,
    Write,
    Execute,
    /// Changes something on a forge, and does nothing twice if it is repeated.
    Publish,
    /// Changes something that may lie anywhere.
    Change,
    /// The same, for good.
    Destroy,
}

impl Safety {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write | Self::Change => "write",
            Self::Execute => "execute",
            Self::Publish => "publish",
            Self::Destroy => "destructive",
        }
    }
}

/// What a model is told of a tool.
pub struct Declaration {
    pub name: String,
    pub description: String,
    pub input: Value,
    pub output: Option<Value>,
    /// Of its name, its description and its input.
    pub digest: u64,
}

impl Declaration {
    pub fn new(name: String, description: String, input: Value, output: Option<Value>) -> Self {
        let mut hasher = DefaultHasher::new();
        (&name, &description, &input).hash(&mut hasher);
        Self {
            name,
            description,
            input,
            output,
            digest: hasher.finish(),
        }
    }
}

pub trait Tool: Send + Sync + 'static {
    const NAME: &str;
    /// For the model: the purpose, the result, and the right moment. The input's doc comments describe its fields.
    const DESCRIPTION: &str;
    const SAFETY: Safety;
    /// It reaches an outside service, though it changes nothing there.
    const OUTWARD: bool = false;
    /// It waits for a user's answers to its `questions`, as others wait for approval.
    const ASKS: bool = false;
    /// How many bytes of text the model gets.
    const SHOWN: usize = MAX_SHOWN;

    /// How long each step may take.
    const TIMEOUT: Duration = DEADLINE;

    type Input: DeserializeOwned + JsonSchema + Send;
    type Plan: Send;

    /// Checks the input, and says what the call would do. It runs, resolves and dials nothing.
    fn intent(input: &Self::Input, spec: &Spec) -> Result<Intent>;

    /// Pins what would happen, and changes nothing. A path in `intent` is resolved where the ruling depends on that.
    fn prepare(
        &self,
        input: Self::Input,
        intent: &mut Intent,
        context: &Context,
    ) -> impl Future<Output = Result<Self::Plan>> + Send;

    /// What follows the description, under these settings.
    fn details(_spec: &Spec) -> String {
        String::new()
    }

    /// What must be set up before any call can work.
    fn needs(_spec: &Spec, _secrets: &Secrets) -> Result<()> {
        Ok(())
    }

    /// All that an operator needs in order to decide. It may pin more of the plan, to match what it shows.
    fn preview(
        &self,
        _plan: &mut Self::Plan,
        _context: &Context,
    ) -> impl Future<Output = Result<String>> + Send {
        async { Ok(String::new()) }
    }

    fn questions(_plan: &Self::Plan) -> Vec<Question> {
        Vec::new()
    }

    fn deadline(_plan: &Self::Plan) -> Duration {
        Self::TIMEOUT
    }

    fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> impl Future<Output = Result<ToolOutcome>> + Send;
}

/// The `Plan` and the `prepare` of a tool that has nothing to pin.
macro_rules! plan_is_input {
    () => {
        type Plan = Self::Input;

        async fn prepare(
            &self,
            input: Self::Input,
            _: &mut Intent,
            _: &Context,
        ) -> Result<Self::Input> {
            Ok(input)
        }
    };
}
pub(crate) use plan_is_input;

/// The part of a result that is not text.
#[derive(Default)]
pub struct ToolOutcome {
    /// A JSON object of facts for programs.
    pub data: Value,
    /// How it ended, in a few words, for the history.
    pub outcome: String,
    pub images: Vec<Image>,
    /// The tool stopped short of what was asked in order to fit, and its note says how to go on.
    pub cut_short: bool,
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

/// "1 file", "2 files".
pub fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// The next message from a daemon. However fast they come, a deadline or a cancellation gets its turn in between.
pub async fn next<T>(stream: &mut tonic::Streaming<T>) -> Result<Option<T>> {
    tokio::task::coop::consume_budget().await;
    Ok(stream.message().await?)
}
