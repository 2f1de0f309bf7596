//! What the library gives back.

use sandboxd_proto::{Failure, controller::ToolResult};
use serde_json::Value;

/// The outcome of a call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ToolOutput {
    /// For `read_tool_result`.
    pub call_id: String,
    /// What the model reads, which is enough on its own.
    pub text: String,
    /// Part of the text was left out, and `read_tool_result` has it.
    pub truncated: bool,
    /// Facts for programs. What one of your own tools returned is its `result`.
    pub data: Value,
    /// Why the call failed, or was denied.
    pub error: Option<Failure>,
    /// The media type and the bytes of each image.
    pub images: Vec<(String, Vec<u8>)>,
}

impl ToolOutput {
    pub(super) fn new(result: ToolResult) -> Self {
        let error = result.error.map(Failure::from);
        let images = result
            .images
            .into_iter()
            .map(|image| (image.media_type, image.data.into()))
            .collect();
        Self {
            call_id: result.call_id,
            text: result.text,
            truncated: result.truncated,
            data: serde_json::from_str(&result.data_json).unwrap_or_default(),
            error,
            images,
        }
    }
}
