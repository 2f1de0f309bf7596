//! A listed tool in the forms that model APIs take.

use sandboxd_proto::controller::Tool;
use serde_json::{Value, json};

/// A tool, as a model is told of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolDefinition {
    /// The name by which the tool is called.
    pub name: String,
    /// What the tool does, written for the model.
    pub description: String,
    /// The JSON Schema of the input.
    pub input_schema: Value,
}

impl ToolDefinition {
    #[doc(hidden)]
    pub fn new(tool: Tool) -> Self {
        Self {
            name: tool.name,
            description: tool.description,
            input_schema: serde_json::from_str(&tool.input_schema_json).unwrap_or_default(),
        }
    }

    /// An item of `tools` in a request to an OpenAI-compatible chat API.
    pub fn to_openai(&self) -> Value {
        json!({"type": "function", "function": {"name": self.name, "description": self.description, "parameters": self.input_schema}})
    }

    /// An item of `tools` in a request to Anthropic's Messages API.
    pub fn to_anthropic(&self) -> Value {
        json!({"name": self.name, "description": self.description, "input_schema": self.input_schema})
    }
}
