//! All that the core knows of the built-in tools. It does not depend on their crate, so an edit to a tool does not
//! rebuild it.

use futures_util::future::BoxFuture;
use sandboxctl_sandbox::Spec;
use sandboxd_proto::Result;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use url::Url;

use super::{AnyTool, schema::parse_input};

/// What the crate of built-in tools gives the core, by way of the facade.
#[derive(Clone, Copy)]
pub struct BuiltIns {
    /// The built-in tools that a spec turns on, in the order in which they are listed.
    pub tools: fn(&Spec) -> Vec<AnyTool>,
    /// For declared tools of the type `browser`.
    pub read_page: PageReader,
}

/// Converts UTF-8 HTML, which came from the URL, to text.
pub type PageReader = fn(Vec<u8>, &Url) -> BoxFuture<'_, Result<Page>>;

pub struct Page {
    pub title: String,
    pub text: String,
}

/// The names of the built-in tools that the core treats specially. Most tools need no entry.
pub mod names {
    pub const ASK_USER: &str = "ask_user";
    pub const CALL_TOOL: &str = "call_tool";
    pub const LOAD_SKILL: &str = "load_skill";
    pub const READ_TOOL_RESULT: &str = "read_tool_result";
    pub const RUN_CODE: &str = "run_code";
    pub const SEARCH_TOOLS: &str = "search_tools";
    pub const SEND_MESSAGE: &str = "send_message";
    pub const SPAWN_AGENT: &str = "spawn_agent";
    pub const TODO_WRITE: &str = "todo_write";
    pub const TOOL_HISTORY: &str = "tool_history";
}

// The core unwraps a call of `call_tool` before it records the call. A doc comment here would enter the schema.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CallToolInput {
    /// The tool's name, from search_tools.
    name: String,
    /// The tool's input, matching the input_schema from search_tools.
    #[serde(default)]
    arguments: Map<String, Value>,
}

impl CallToolInput {
    /// The name and the arguments of the inner call. `None` if `arguments` is not valid input of `call_tool`.
    pub fn inner_call(arguments: &str) -> Option<(String, String)> {
        let input: Self = parse_input(names::CALL_TOOL, arguments).ok()?;
        Some((input.name, Value::Object(input.arguments).to_string()))
    }
}
