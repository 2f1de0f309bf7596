//! A file as it is before a tool changes it.

use sandboxctl_tools::tool::Context;
use sandboxd_proto::{
    Reason, Result,
    daemon::{ReadTextRequest, TextSummary},
};

use super::read::read_text;

/// How much of a file's text is loaded. No tool's arguments are larger.
const MAX_LOADED: usize = 16 << 20;

#[derive(Default)]
pub(super) struct ExistingFile {
    /// The text, or the start of it. Empty for a binary file.
    pub text: String,
    /// Whether `text` is all that the file holds.
    pub is_complete: bool,
    pub summary: TextSummary,
}

impl ExistingFile {
    /// Returns `None` if there is no file at `path`.
    pub(super) async fn load(path: &str, context: &Context) -> Result<Option<Self>> {
        let request = ReadTextRequest {
            path: path.to_owned(),
            skip_lines: 0,
            max_lines: u64::MAX,
            max_bytes: MAX_LOADED as u64,
            ..Default::default()
        };
        let mut text = String::new();
        let keep = |piece: &str| {
            if text.len() < MAX_LOADED {
                text.push_str(piece);
            }
        };
        let summary = match read_text(&context.daemon().await?, request, keep).await {
            Ok(summary) => summary,
            Err(failure) if failure.reason == Reason::NotFound => return Ok(None),
            Err(failure) => return Err(failure),
        };
        let is_complete = !summary.binary && text.len() < MAX_LOADED;
        Ok(Some(Self {
            text,
            is_complete,
            summary,
        }))
    }

    /// The hash that pins a change to this content. A very large file has none.
    pub(super) fn sha256(&self) -> Option<String> {
        super::non_empty(self.summary.sha256.clone())
    }
}
