//! `call_tool`. A call of it is opened before it is recorded, and then is a call of the tool that it names.

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::tool::{Context, Output, Safety, Tool, ToolOutcome, parse_input};

pub struct CallTool;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// The tool, as search_tools names it.
    name: String,
    /// Its input, which must fit the input_schema that search_tools gave.
    #[serde(default)]
    arguments: Map<String, Value>,
}

impl CallTool {
    /// The tool that it names, and that one's arguments.
    pub fn open(arguments: &str) -> Option<(String, String)> {
        let Input { name, arguments } = parse_input(Self::NAME, arguments).ok()?;
        Some((name, Value::Object(arguments).to_string()))
    }
}

/// Only a call that could not be opened comes here.
impl Tool for CallTool {
    const NAME: &str = "call_tool";
    const DESCRIPTION: &str = "Calls a tool that search_tools has bound, and returns what that tool does. Use it for a \
        tool that is not in your own list.";
    const SAFETY: Safety = Safety::Execute;

    type Input = Input;
    type Plan = ();

    fn intent(_: &Input, _: &Spec) -> Result<Intent> {
        Err(nested())
    }

    async fn prepare(&self, _: Input, _: &mut Intent, _: &Context) -> Result<()> {
        Err(nested())
    }

    async fn run(&self, _: Permit<()>, _: &Context, _: &mut Output) -> Result<ToolOutcome> {
        Err(nested())
    }
}

fn nested() -> Failure {
    Reason::InvalidInput
        .because("call_tool cannot call itself")
        .hint("name the tool that you want")
}
