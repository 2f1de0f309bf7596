//! The type `function`: a command in the sandbox, with JSON on its standard input and output.

use sandboxctl_config::Program;
use sandboxctl_sandbox::{ProgramOutput, describe_exit};
use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};
use serde_json::Value;

use super::{build::ToolTable, template::Template};
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER};

pub(super) struct Function {
    command: StartRequest,
}

/// Validates the table's `command` and `env`, and converts them to a request for the daemon.
pub(super) fn command(table: &ToolTable<'_>) -> Result<StartRequest> {
    let (script, words) = match table.required("command", &table.declared.command)? {
        Program::Script(script) => (Some(script.clone()), Vec::new()),
        Program::Words(words) => (None, words.clone()),
    };
    let command_parts: Vec<&String> = script.iter().chain(&words).collect();
    if command_parts.iter().all(|part| part.trim().is_empty()) {
        return Err(table.setup_error(
            "command",
            "has an empty command",
            "give a script, or a program and its arguments",
        ));
    }
    let takes_input = |text: &String| {
        Template::parse(text)
            .fields()
            .any(|field| table.has_input_field(field))
    };
    if command_parts.into_iter().any(takes_input) || table.declared.env.values().any(takes_input) {
        return Err(table.setup_error(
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
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        Ok(Self {
            command: command(table)?,
        })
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
            ..self.command.clone()
        };
        let daemon = context.daemon().await.map_err(ActionError::harmless)?;
        let ProgramOutput {
            stdout,
            stderr_tail,
            exit,
        } = daemon
            .run(request, format!("{input}\n").as_bytes(), MAX_ANSWER)
            .await?;
        let text = encoding_rs::UTF_8.decode(&stdout).0;
        let with_output = |failure: Failure| ActionError {
            tool_output: format!("{text}\n{stderr_tail}").trim().into(),
            ..failure.into()
        };
        if exit.code != Some(0) {
            let message = format!("its command failed: {}", describe_exit(&exit));
            return Err(with_output(Reason::ToolFailed.because(message)));
        }
        let json = if text.trim().is_empty() {
            "null"
        } else {
            &text
        };
        match serde_json::from_str::<Value>(json) {
            Ok(value) => Ok(ActionOutput {
                text: value.is_null().then(String::new),
                ..value.into()
            }),
            Err(error) => {
                let message =
                    format!("its command ran, but did not print one JSON value ({error})");
                let failure = Reason::InvalidOutput
                    .because(message)
                    .hint("the command should print all else to standard error");
                Err(with_output(failure))
            }
        }
    }
}
