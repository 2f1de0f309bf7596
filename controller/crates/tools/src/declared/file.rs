//! The type `file`: reads one file in the sandbox, or with `content` writes it.

use sandboxd_proto::{Reason, Result, daemon::Target};
use serde_json::{Value, json};

use super::{build::ToolTable, template::Template};
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER};

pub(super) struct File {
    /// One template for each segment of the path.
    path: Vec<Template>,
    content: Option<Template>,
}

impl File {
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        let mut path = Vec::new();
        for segment in table.required("path", &table.declared.path)?.split('/') {
            path.push(table.template("path", segment)?);
        }
        let content = match &table.declared.content {
            Some(content) => Some(table.template("content", content)?),
            None => None,
        };
        Ok(Self { path, content })
    }

    fn path(&self, input: &Value) -> Result<String> {
        let mut segments = Vec::new();
        for segment in &self.path {
            segments.push(segment.render_path_segment(input, validate_file_name)?);
        }
        Ok(segments.join("/"))
    }
}

fn validate_file_name(text: &str) -> Result<String, &'static str> {
    if text == "~" || text.contains('/') || text.contains(char::is_control) {
        return Err(
            "is part of a file's name, and so cannot be `~`, or hold `/` or a control character",
        );
    }
    Ok(text.to_owned())
}

#[tonic::async_trait]
impl Action for File {
    fn location(&self) -> Location {
        Location::Sandbox
    }

    fn describe(&self, input: &Value) -> Result<Option<String>> {
        let path = self.path(input)?;
        let description = match &self.content {
            Some(content) => format!("write {path}\n\n{}", content.render_unescaped(input)?),
            None => format!("read {path}"),
        };
        Ok(Some(description))
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let verb = if self.content.is_some() {
            "write"
        } else {
            "read"
        };
        let path = context
            .authorize_path(verb, &self.path(input)?)
            .await
            .map_err(ActionError::harmless)?;
        let daemon = context.daemon().await.map_err(ActionError::harmless)?;
        if let Some(content) = &self.content {
            let content = content.render_unescaped(input)?;
            let _write_guard = context.sandbox.writing().await;
            let written = json!({"path": path, "size": content.len()});
            let target = Target {
                path,
                resolved: true,
                expected_sha256: None,
                ..Default::default()
            };
            daemon.write_file(target, content.into()).await?;
            return Ok(written.into());
        }
        let bytes = daemon.read_file(&path, MAX_ANSWER).await?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed || text.contains('\0') {
            return Err(Reason::InvalidOutput
                .because(format!("{path} is not UTF-8 text"))
                .hint("convert it, as with iconv")
                .into());
        }
        let value = if path.ends_with(".json")
            && let Ok(json) = serde_json::from_str(&text)
        {
            json
        } else {
            Value::from(text.as_ref())
        };
        Ok(ActionOutput {
            value,
            text: Some(text.into()),
            ..Default::default()
        })
    }
}
