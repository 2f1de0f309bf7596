//! The board of tasks that a sandbox's agents share.

use std::sync::Mutex;

use sandboxctl_host::{lock, store::Notes};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

const MAX_TASKS: usize = 200;
const MAX_TEXT: usize = 4000;

/// It is stored as JSON, so a change here is a change of format.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Task {
    id: usize,
    description: String,
    creator: String,
    owner: Option<String>,
    status: Status,
    result: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Status {
    Open,
    Claimed,
    Done,
    Failed,
}

impl Task {
    fn line(&self) -> String {
        let (owner, result) = (
            self.owner.iter().map(|name| format!(" by {name}")),
            self.result
                .iter()
                .map(|text| format!("\n   Result: {text}")),
        );
        let status =
            json!(self.status).as_str().unwrap_or_default().to_owned() + &owner.collect::<String>();
        format!(
            "{}. [{status}] {}{}\n",
            self.id,
            self.description,
            result.collect::<String>()
        )
    }
}

/// Makes one change while no other is made, and shows the tasks that `change` returns. That is given the agent's name.
fn on_board(
    context: &Context,
    output: &mut Output,
    change: impl FnOnce(&mut Vec<Task>, String) -> Result<Vec<Task>>,
) -> Result<ToolOutcome> {
    static TURN: Mutex<()> = Mutex::new(());
    let ((sandbox, agent), _turn) = (context.toolbox.membership(), lock(&TURN));
    let before: Vec<Task> = serde_json::from_str(&context.store.notes(&sandbox, Notes::Board)?)
        .map_err(|error| {
            Reason::Internal.because(format!("the stored tasks are damaged: {error}"))
        })?;
    let mut board = before.clone();
    let shown = change(&mut board, agent)?;
    if board != before {
        context
            .store
            .set_notes(&sandbox, Notes::Board, &json!(board).to_string())?;
    }
    shown.iter().for_each(|task| output.push(&task.line()));
    let [open, claimed, done, failed] =
        [Status::Open, Status::Claimed, Status::Done, Status::Failed]
            .map(|status| board.iter().filter(|task| task.status == status).count());
    let counts = format!("{open} open, {claimed} claimed, {done} done, {failed} failed");
    output.note(format!("[{counts}]"));
    Ok(ToolOutcome::new(counts, json!({"tasks": shown})))
}

fn task(board: &mut [Task], id: usize) -> Result<&mut Task> {
    board.iter_mut().find(|task| task.id == id).ok_or_else(|| {
        Reason::NotFound
            .because(format!("there is no task {id}"))
            .hint("team_task_update with no input lists them")
    })
}

fn fit(field: &str, text: &str, context: &Context) -> Result<String> {
    if text.trim().is_empty() || text.len() > MAX_TEXT {
        return Err(Reason::InvalidInput
            .because(format!("{field} is empty, or longer than 4,000 bytes"))
            .hint("put long texts in a file, and name that"));
    }
    Ok(context.secrets.redactor().text(text.trim()).into_owned())
}

pub(crate) struct TeamTaskCreate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CreateInput {
    /// What is to be done, in words that need no other context.
    description: String,
}

impl Tool for TeamTaskCreate {
    type Input = CreateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Puts a task on your team's board, for any one agent to claim. Use it to divide work among \
            agents that run at once. Returns its ID.";
        ToolMetadata::new("team_task_create", description, Safety::Change)
    }

    fn intent(&self, input: &CreateInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, &input.description))
    }

    async fn run(
        &self,
        permit: Permit<CreateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let description = fit("description", &permit.plan().description, context)?;
        on_board(context, output, |board, creator| {
            let id = board.last().map_or(1, |last| last.id + 1);
            if board.len() == MAX_TASKS {
                let full = || {
                    Reason::LimitExceeded
                        .because(format!("the board has {MAX_TASKS} unfinished tasks"))
                        .hint("finish some first")
                };
                board.remove(
                    board
                        .iter()
                        .position(|task| matches!(task.status, Status::Done | Status::Failed))
                        .ok_or_else(full)?,
                );
            }
            let task = Task {
                id,
                description,
                creator,
                owner: None,
                status: Status::Open,
                result: None,
            };
            Ok(vec![board.push_mut(task).clone()])
        })
    }
}

pub(crate) struct TeamTaskClaim;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClaimInput {
    /// By default, the first that is open.
    task_id: Option<usize>,
}

impl Tool for TeamTaskClaim {
    type Input = ClaimInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Makes an open task yours, and returns it. Only one agent can win a task, so claim before you \
            start on it, and mark it with team_task_update when it is over.";
        ToolMetadata::new("team_task_claim", description, Safety::Change)
    }

    fn intent(&self, input: &ClaimInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(
            Effect::Read,
            input.task_id.map_or("next".into(), |id| id.to_string()),
        ))
    }

    async fn run(
        &self,
        permit: Permit<ClaimInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        on_board(context, output, |board, agent| {
            let id = permit
                .plan()
                .task_id
                .or_else(|| Some(board.iter().find(|task| task.status == Status::Open)?.id));
            let task = task(
                board,
                id.ok_or_else(|| {
                    Reason::NotFound
                        .because("no task is open")
                        .hint("there is nothing more to take")
                })?,
            )?;
            if task.status != Status::Open
                && (task.status, task.owner.as_ref()) != (Status::Claimed, Some(&agent))
            {
                return Err(Reason::AlreadyExists
                    .because(format!("that task is taken: {}", task.line().trim()))
                    .hint("leave task_id out to get one that is open"));
            }
            (task.status, task.owner) = (Status::Claimed, Some(agent));
            Ok(vec![task.clone()])
        })
    }
}

pub(crate) struct TeamTaskUpdate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UpdateInput {
    /// Without it, the whole board is shown.
    task_id: Option<usize>,
    /// With `open`, the task is free to be claimed again.
    status: Option<Status>,
    /// What came of it.
    result: Option<String>,
}

impl Tool for TeamTaskUpdate {
    type Input = UpdateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Sets the status or the result of a task that you own or created. With no input, it shows \
            every task with its owner and its result.";
        ToolMetadata::new("team_task_update", description, Safety::Change)
    }

    fn intent(
        &self,
        UpdateInput {
            task_id,
            status,
            result,
        }: &UpdateInput,
        _: &Spec,
    ) -> Result<Intent> {
        if task_id.is_none() && (status.is_some() || result.is_some()) {
            return Err(Reason::InvalidInput
                .because("task_id is missing")
                .hint("give the task to change"));
        }
        Ok(Intent::bare(
            Effect::Read,
            task_id.map_or("list".into(), |id| id.to_string()),
        ))
    }

    async fn run(
        &self,
        permit: Permit<UpdateInput>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let UpdateInput {
            task_id,
            status,
            result,
        } = permit.into_plan();
        let result = result
            .filter(|text| !text.is_empty())
            .map(|text| fit("result", &text, context))
            .transpose()?;
        on_board(context, output, |board, agent| {
            let Some(task) = task_id.map(|id| task(board, id)).transpose()? else {
                return Ok(board.clone());
            };
            if (status.is_some() || result.is_some())
                && task.creator != agent
                && task.owner.as_ref() != Some(&agent)
            {
                return Err(Reason::PermissionDenied
                    .because(format!("that task is not yours: {}", task.line().trim()))
                    .hint("claim one first"));
            }
            if status == Some(Status::Claimed) && task.status != Status::Claimed {
                return Err(Reason::InvalidInput
                    .because("a task is not claimed this way")
                    .hint("use team_task_claim"));
            }
            (task.status, task.result) =
                (status.unwrap_or(task.status), result.or(task.result.take()));
            task.owner.take_if(|_| task.status == Status::Open);
            Ok(vec![task.clone()])
        })
    }
}
