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
const MAX_TEXT_BYTES: usize = 4000;

/// A task on the board. Tasks are stored as JSON, so changing a field changes the stored format.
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
    fn render(&self) -> String {
        let mut status = json!(self.status).as_str().unwrap_or_default().to_owned();
        if let Some(owner) = &self.owner {
            status += &format!(" by {owner}");
        }
        let mut text = format!("{}. [{status}] {}\n", self.id, self.description);
        if let Some(result) = &self.result {
            text += &format!("   Result: {result}\n");
        }
        text
    }

    fn is_finished(&self) -> bool {
        matches!(self.status, Status::Done | Status::Failed)
    }

    fn is_owned_by(&self, agent: &str) -> bool {
        self.owner.as_deref() == Some(agent)
    }
}

/// Loads the board, applies `change` and stores the result, all under one lock.
///
/// `change` receives the tasks and the calling agent's name, and returns the tasks to show.
fn update_board(
    context: &Context,
    output: &mut Output,
    change: impl FnOnce(&mut Vec<Task>, String) -> Result<Vec<Task>>,
) -> Result<ToolOutcome> {
    static BOARD_LOCK: Mutex<()> = Mutex::new(());
    let (sandbox, agent) = context.toolbox.membership();
    let _guard = lock(&BOARD_LOCK);
    let stored = context.store.notes(&sandbox, Notes::Board)?;
    let before: Vec<Task> = serde_json::from_str(&stored).map_err(|error| {
        Reason::Internal.because(format!("the stored tasks are damaged: {error}"))
    })?;
    let mut board = before.clone();
    let shown = change(&mut board, agent)?;
    if board != before {
        context
            .store
            .set_notes(&sandbox, Notes::Board, &json!(board).to_string())?;
    }
    for task in &shown {
        output.push(&task.render());
    }
    let count = |status| board.iter().filter(|task| task.status == status).count();
    let counts = format!(
        "{} open, {} claimed, {} done, {} failed",
        count(Status::Open),
        count(Status::Claimed),
        count(Status::Done),
        count(Status::Failed)
    );
    output.note(format!("[{counts}]"));
    Ok(ToolOutcome::new(counts, json!({"tasks": shown})))
}

fn find_task(board: &mut [Task], id: usize) -> Result<&mut Task> {
    board.iter_mut().find(|task| task.id == id).ok_or_else(|| {
        Reason::NotFound
            .because(format!("there is no task {id}"))
            .hint("team_task_update with no input lists them")
    })
}

fn first_open_id(board: &[Task]) -> Result<usize> {
    match board.iter().find(|task| task.status == Status::Open) {
        Some(task) => Ok(task.id),
        None => Err(Reason::NotFound
            .because("no task is open")
            .hint("there is nothing more to take")),
    }
}

/// Makes room on a full board.
fn evict_oldest_finished(board: &mut Vec<Task>) -> Result<()> {
    let Some(index) = board.iter().position(Task::is_finished) else {
        return Err(Reason::LimitExceeded
            .because(format!("the board has {MAX_TASKS} unfinished tasks"))
            .hint("finish some first"));
    };
    board.remove(index);
    Ok(())
}

/// Checks the length of a text field, and returns it trimmed and with secrets redacted.
fn sanitize_text(field: &str, text: &str, context: &Context) -> Result<String> {
    if text.trim().is_empty() || text.len() > MAX_TEXT_BYTES {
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
    /// A self-contained description of the task.
    description: String,
}

impl Tool for TeamTaskCreate {
    type Input = CreateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Adds a task to your team's board for one agent to claim. Use it to divide work among \
            parallel agents. Returns the task's ID.";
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
        let description = sanitize_text("description", &permit.plan().description, context)?;
        update_board(context, output, |board, creator| {
            let id = board.last().map_or(1, |last| last.id + 1);
            if board.len() == MAX_TASKS {
                evict_oldest_finished(board)?;
            }
            let task = Task {
                id,
                description,
                creator,
                owner: None,
                status: Status::Open,
                result: None,
            };
            board.push(task.clone());
            Ok(vec![task])
        })
    }
}

pub(crate) struct TeamTaskClaim;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ClaimInput {
    /// Defaults to the first open task.
    task_id: Option<usize>,
}

impl Tool for TeamTaskClaim {
    type Input = ClaimInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Claims an open task and returns it. Only one agent can claim a task, so claim it before \
            you start. When you finish, mark it with team_task_update.";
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
        update_board(context, output, |board, agent| {
            let id = match permit.plan().task_id {
                Some(id) => id,
                None => first_open_id(board)?,
            };
            let task = find_task(board, id)?;
            let is_own_claim = task.status == Status::Claimed && task.is_owned_by(&agent);
            if task.status != Status::Open && !is_own_claim {
                return Err(Reason::AlreadyExists
                    .because(format!("that task is taken: {}", task.render().trim()))
                    .hint("leave task_id out to get one that is open"));
            }
            task.status = Status::Claimed;
            task.owner = Some(agent);
            Ok(vec![task.clone()])
        })
    }
}

pub(crate) struct TeamTaskUpdate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UpdateInput {
    /// Omit it to list all tasks.
    task_id: Option<usize>,
    /// `open` lets the task be claimed again.
    status: Option<Status>,
    /// The task's outcome.
    result: Option<String>,
}

impl Tool for TeamTaskUpdate {
    type Input = UpdateInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Sets the status or result of a task that you own or created. With no input, lists every \
            task with its owner and result.";
        ToolMetadata::new("team_task_update", description, Safety::Change)
    }

    fn intent(&self, input: &UpdateInput, _: &Spec) -> Result<Intent> {
        let UpdateInput {
            task_id,
            status,
            result,
        } = input;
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
        let result = match result {
            Some(text) if !text.is_empty() => Some(sanitize_text("result", &text, context)?),
            _ => None,
        };
        update_board(context, output, |board, agent| {
            let Some(id) = task_id else {
                return Ok(board.clone());
            };
            let task = find_task(board, id)?;
            let is_change = status.is_some() || result.is_some();
            let may_change = task.creator == agent || task.is_owned_by(&agent);
            if is_change && !may_change {
                return Err(Reason::PermissionDenied
                    .because(format!("that task is not yours: {}", task.render().trim()))
                    .hint("claim one first"));
            }
            if status == Some(Status::Claimed) && task.status != Status::Claimed {
                return Err(Reason::InvalidInput
                    .because("team_task_update cannot claim a task")
                    .hint("use team_task_claim"));
            }
            if let Some(status) = status {
                task.status = status;
            }
            if result.is_some() {
                task.result = result;
            }
            if task.status == Status::Open {
                task.owner = None;
            }
            Ok(vec![task.clone()])
        })
    }
}
