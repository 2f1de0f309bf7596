//! `todo_write`: replaces the sandbox's to-do list.

use sandboxctl_host::store::Notes;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, names};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) struct TodoWrite;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The whole list, in order. Each item has `content` and `status`: pending, in_progress or completed.
    todos: Vec<Todo>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Todo {
    /// The task.
    content: String,
    /// The task's progress.
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Status {
    Pending,
    InProgress,
    Completed,
}

impl Tool for TodoWrite {
    type Input = Input;
    type Plan = Vec<Todo>;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Replaces your task list, which the user can see. Use it to plan work of three or more \
            steps, and update it as each step starts or ends. Send the whole list each time. Returns the stored \
            list.";
        ToolMetadata::new(names::TODO_WRITE, description, Safety::Read)
    }

    fn intent(&self, Input { todos }: &Input, _: &Spec) -> Result<Intent> {
        if let Some(index) = todos.iter().position(|todo| todo.content.trim().is_empty()) {
            return Err(Reason::InvalidInput
                .because(format!("todos[{index}] has no content"))
                .hint("describe it, or leave it out"));
        }
        Ok(Intent::bare(Effect::Read, progress(todos)))
    }

    async fn prepare(&self, input: Input, _: &mut Intent, _: &Context) -> Result<Vec<Todo>> {
        Ok(input.todos)
    }

    async fn run(
        &self,
        permit: Permit<Vec<Todo>>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let todos = permit.into_plan();
        let mut stored = json!(todos);
        context.secrets.redactor().json(&mut stored);
        context
            .store
            .set_notes(&context.sandbox.id, Notes::Todos, &stored.to_string())?;
        for todo in &todos {
            let status = json!(todo.status);
            let status = status.as_str().unwrap_or_default();
            output.push(&format!("[{status}] {}\n", todo.content));
        }
        output.note(progress(&todos));
        Ok(ToolOutcome::new("stored", json!({"todos": todos})))
    }
}

fn progress(todos: &[Todo]) -> String {
    let completed = todos
        .iter()
        .filter(|todo| todo.status == Status::Completed)
        .count();
    format!("{completed} of {} completed", todos.len())
}
