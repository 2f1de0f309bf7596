//! The type `file`: reads one file in the sandbox, or with `content` writes it.

use sandboxd_proto::{Reason, Result, daemon::Target};
use serde_json::{Value, json};

use super::{build::Table, template::Template};
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER};

pub(super) struct File {
    /// One for each part.
    path: Vec<Template>,
    content: Option<Template>,
}

impl File {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        let parts = table
            .required("path", &table.declared.path)?
            .split('/')
            .map(|part| table.template("path", part));
        let content = table
            .declared
            .content
            .as_ref()
            .map(|content| table.template("content", content));
        Ok(Self {
            path: parts.collect::<Result<_>>()?,
            content: content.transpose()?,
        })
    }

    fn path(&self, input: &Value) -> Result<String> {
        let name = |text: &str| match text {
            _ if text.contains(|character: char| character == '/' || character.is_control())
                || text == "~" =>
            {
                Err(
                    "is part of a file's name, and so cannot be `~`, or hold `/` or a control character",
                )
            }
            _ => Ok(text.to_owned()),
        };
        Ok(self
            .path
            .iter()
            .map(|part| part.fill_part(input, name))
            .collect::<Result<Vec<_>>>()?
            .join("/"))
    }
}

#[tonic::async_trait]
impl Action for File {
    fn location(&self) -> Location {
        Location::Sandbox
    }

    fn describe(&self, input: &Value) -> Result<Option<String>> {
        Ok(Some(match &self.content {
            Some(content) => format!(
                "write {}\n\n{}",
                self.path(input)?,
                content.fill_plain(input)?
            ),
            None => format!("read {}", self.path(input)?),
        }))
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
            let (content, _writing) = (content.fill_plain(input)?, context.sandbox.writing().await);
            let written = json!({"path": path, "size": content.len()});
            daemon
                .write_file(
                    Target {
                        path,
                        resolved: true,
                        expected_sha256: None,
                    },
                    content.into(),
                )
                .await?;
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
        let value = serde_json::from_str(&text)
            .ok()
            .filter(|_| path.ends_with(".json"));
        Ok(ActionOutput {
            value: value.unwrap_or_else(|| text.as_ref().into()),
            text: Some(text.into()),
            ..Default::default()
        })
    }
}
