//! What a tool is.
//!
//! A [`Tool`] is declared once, and its schema, listings and reference page derive from that. It states its intent, and
//! prepares a plan that pins what would happen. It runs that plan only on a permit, and writes what the model reads to an [`Output`].

mod output;
mod schema;
mod terminal;
mod untrusted;

use std::{sync::Arc, time::Duration};

use sandboxd_proto::{Result, controller::Image};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::{
    output::{MAX_SHOWN, Output, Shown},
    schema::{input_schema, parse_input},
    terminal::TerminalText,
    untrusted::{WRAPPER_BYTES, untrusted},
};
use crate::{
    git::{GitHost, GitStore},
    net::Guard,
    policy::{Intent, Permit},
    progress::Reporter,
    sandbox::{Daemon, Sandbox, Spec},
    secrets::Secrets,
    store::Store,
};

/// How long a step may take, unless the tool sets another time.
pub(crate) const DEADLINE: Duration = Duration::from_secs(300);

/// The most that any call of a tool can do.
#[derive(Clone, Copy)]
pub(crate) enum Safety {
    Read,
    Write,
    Execute,
    /// Changes something outside the sandbox.
    Publish,
}

pub(crate) trait Tool: Send + Sync + 'static {
    const NAME: &str;
    /// For the model: the purpose, the result, and the right moment. The input's doc comments describe its fields.
    const DESCRIPTION: &str;
    const SAFETY: Safety;
    /// It reaches an outside service, though it changes nothing there.
    const OUTWARD: bool = false;
    /// How many bytes of text the model gets.
    const SHOWN: usize = MAX_SHOWN;

    /// How long each step may take.
    const PATIENCE: Duration = DEADLINE;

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

    /// What must be set up before any call can work.
    fn needs(_spec: &Spec, _secrets: &Secrets) -> Result<()> {
        Ok(())
    }

    /// All that an operator needs in order to decide. It may pin more of the plan, to match what it shows.
    fn preview(&self, _plan: &mut Self::Plan, _context: &Context) -> impl Future<Output = Result<String>> + Send {
        async { Ok(String::new()) }
    }

    fn deadline(_plan: &Self::Plan) -> Duration {
        Self::PATIENCE
    }

    fn run(
        &self,
        permit: Permit<Self::Plan>,
        context: &Context,
        output: &mut Output,
    ) -> impl Future<Output = Result<Done>> + Send;
}

/// The part of a result that is not text.
#[derive(Default)]
pub(crate) struct Done {
    /// A JSON object of facts for programs.
    pub data: Value,
    /// How it ended, in a few words, for the history.
    pub outcome: String,
    pub images: Vec<Image>,
    /// The tool stopped short of what was asked in order to fit, and its note says how to go on.
    pub cut_short: bool,
}

impl Done {
    pub(crate) fn new(outcome: impl Into<String>, data: Value) -> Self {
        Self { data, outcome: outcome.into(), ..Self::default() }
    }
}

/// What a call may use.
pub(crate) struct Context {
    pub sandbox: Arc<Sandbox>,
    pub store: Arc<Store>,
    pub secrets: Arc<Secrets>,
    pub git: Arc<GitStore>,
    pub progress: Reporter,
}

impl Context {
    pub(crate) fn git(&self) -> Result<GitHost> {
        let storage = Guard::new("network.allow_private", &self.sandbox.spec.network.allow_private);
        Ok(GitHost {
            shared: self.git.clone(),
            net: self.sandbox.gateway.net()?,
            storage,
            secrets: self.secrets.clone(),
        })
    }

    pub(crate) async fn daemon(&self) -> Result<Daemon> {
        self.sandbox.daemon().await
    }
}

/// "1 file", "2 files".
pub(crate) fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

/// The next message from a daemon. However fast they come, a deadline or a cancellation gets its turn in between.
pub(crate) async fn next<T>(stream: &mut tonic::Streaming<T>) -> Result<Option<T>> {
    tokio::task::coop::consume_budget().await;
    Ok(stream.message().await?)
}
