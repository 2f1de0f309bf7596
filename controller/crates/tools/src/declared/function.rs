//! The type `function`: a command in the sandbox, with JSON on its standard input and output.

use sandboxctl_config::Program;
use sandboxctl_sandbox::{Ran, describe_exit};
use sandboxd_proto::{Reason, Result, daemon::StartRequest};
use serde_json::Value;

use super::{build::Table, template::Template};
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER};

pub(super) struct Function(StartRequest);

/// The table's `command` and `env`.
pub(super) fn command(table: &Table<'_>) -> Result<StartRequest> {
    let (script, words) = match table.required("command", &table.declared.command)? {
        Program::Script(script) => (Some(script.clone()), Vec::new()),
        Program::Words(words) => (None, words.clone()),
    };
    if script
        .iter()
        .chain(&words)
        .all(|text| text.trim().is_empty())
    {
        return Err(table.refuse(
            "command",
            "has an empty command",
            "give a script, or a program and its arguments",
        ));
    }
    let takes_input = |text: &String| {
        Template::parse(text)
            .fields()
            .any(|field| table.input["properties"].get(field).is_some())
    };
    if script
        .iter()
        .chain(&words)
        .chain(table.declared.env.values())
        .any(takes_input)
    {
        return Err(table.refuse(
            "command",
            "has a placeholder in its command",
            "read the input as JSON from standard input",
        ));
    }
    Ok(StartRequest {
        script,
        argv: words.into_iter().map(Into::into).collect(),
        env: table.declared.env.clone(),
        ..Default::default()
    })
}

impl Function {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        command(table).map(Self)
    }
}

#[tonic::async_trait]
impl Action for Function {
    fn location(&self) -> Location {
        Location::Sandbox
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let request = StartRequest {
            init: context
                .sandbox
                .spec
                .machine
                .init
                .clone()
                .unwrap_or_default(),
            ..self.0.clone()
        };
        let daemon = context.daemon().await.map_err(ActionError::harmless)?;
        let Ran {
            stdout,
            complaint,
            exit,
        } = daemon
            .run(request, format!("{input}\n").as_bytes(), MAX_ANSWER)
            .await?;
        let text = encoding_rs::UTF_8.decode(&stdout).0;
        let failure = match serde_json::from_str::<Value>(if text.trim().is_empty() {
            "null"
        } else {
            &text
        }) {
            _ if exit.code != Some(0) => {
                Reason::ToolFailed.because(format!("its command failed: {}", describe_exit(&exit)))
            }
            Ok(value) => {
                return Ok(ActionOutput {
                    text: value.is_null().then(String::new),
                    ..value.into()
                });
            }
            Err(error) => Reason::InvalidOutput
                .because(format!(
                    "its command ran, but did not print one JSON value ({error})"
                ))
                .hint("the command should print all else to standard error"),
        };
        Err(ActionError {
            tool_output: format!("{text}\n{complaint}").trim().into(),
            ..failure.into()
        })
    }
}
