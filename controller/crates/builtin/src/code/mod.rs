//! The `run_code` tool: runs a cell of JavaScript that can call other tools.
//!
//! The engine is as untrusted as the sandbox around it, so each of its calls goes through the whole call path.

mod cell;

use std::time::Duration;

use sandboxctl_policy::{Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::{Clock, Spec, helper_program, with_timeout};
use sandboxctl_tools::tool::{
    CellProcess, Context, DEFAULT_STEP_TIMEOUT, Output, Safety, Tool, ToolMetadata, ToolOutcome,
    count, names, plan_is_input, untrusted,
};
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use self::cell::Cell;

const MAX_TIMEOUT_MS: u64 = 600_000;
const MAX_MEMORY: u64 = 256 << 20;

pub(crate) struct RunCode;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// JavaScript, without types. Top-level await is allowed.
    code: String,
    /// The code's time limit. Time spent waiting for tools does not count.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 1, max = 600_000))]
    timeout_ms: u64,
}

fn default_timeout() -> u64 {
    30_000
}

impl Tool for RunCode {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Runs a JavaScript cell that calls tools, as in `const x = await tools.NAME({...})`. Use \
            it to chain calls, run many in parallel with Promise.all, or reduce large results. Returns only \
            console.log output. A failed call throws a ToolError with `reason`, `hint` and `body`. Cells share no \
            state. Only plain ECMAScript is available: no imports, fetch, timers, URL, Intl or locale formats.";
        ToolMetadata::new(names::RUN_CODE, description, Safety::Execute)
    }

    /// A cell by itself can only compute, so it counts as a read. The policy checks each of its calls separately.
    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_TIMEOUT_MS).contains(&input.timeout_ms) {
            return Err(Reason::InvalidInput
                .because(format!("timeout_ms must be from 1 to {MAX_TIMEOUT_MS}"))
                .hint("leave it out"));
        }
        Ok(Intent {
            effect: Effect::Read,
            subject: Subject::None,
            summary: input.code.clone(),
        })
    }

    async fn preview(&self, plan: &mut Input, _: &Context) -> Result<String> {
        Ok(plan.code.clone())
    }

    fn run_timeout(&self, _: &Input) -> Duration {
        Duration::from_secs(24 * 3600)
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Input { code, timeout_ms } = permit.into_plan();
        let (visible_tools, _) = context.visible_tools().await;
        let mut tools = Vec::new();
        for tool in &visible_tools {
            if tool.is_bound && tool.exposure.is_in_code() {
                tools.push(&tool.declaration.name);
            }
        }
        let memory = match context.sandbox.spec.machine.memory {
            Some(limit) => MAX_MEMORY.min(limit / 2),
            None => MAX_MEMORY,
        };
        let start_message = json!({
            "code": strip_code_fence(&code).unwrap_or(&code),
            "tools": tools,
            "timeout_ms": timeout_ms,
            "memory_bytes": memory,
        });

        let mut cell = Cell::new(context, Duration::from_millis(timeout_ms), memory);
        let engine = start_engine(context).await?;
        let result = cell.run(engine, &start_message).await;
        let printed = std::mem::take(&mut cell.printed);
        if cell.has_read_untrusted && !printed.is_empty() {
            output.push(&untrusted(&printed)?);
        } else {
            output.push(&printed);
        }

        let calls = count(cell.calls as u64, "tool call", "tool calls");
        let stored_results = if cell.succeeded.is_empty() {
            String::new()
        } else {
            format!(
                ". read_tool_result has what these gave: {}",
                cell.succeeded.join(", ")
            )
        };
        if let Err(failure) = result {
            if cell.calls == 0 {
                return Err(failure);
            }
            output.note(format!(
                "[The cell had made {calls}, and none is undone{stored_results}]"
            ));
            // A retry would repeat the calls that the cell has already made.
            let reason = if failure.reason.retryable() {
                Reason::OutcomeUnknown
            } else {
                failure.reason
            };
            return Err(Failure { reason, ..failure });
        }
        if output.is_empty() {
            output.note(format!(
                "[The cell printed nothing, and made {calls}{stored_results}. A value is \
                 shown only by console.log, and not by return]"
            ));
        }
        Ok(ToolOutcome::new(calls, json!({"calls": cell.calls})))
    }
}

/// Returns the code inside a Markdown code fence, or `None` if there is no fence.
fn strip_code_fence(code: &str) -> Option<&str> {
    let fenced = code.trim().strip_prefix("```")?.strip_suffix("```")?;
    let (_language, code) = fenced.split_once('\n')?;
    Some(code)
}

async fn start_engine(context: &Context) -> Result<CellProcess> {
    if let Some(host) = context.toolbox.cell_host() {
        return host
            .start()
            .await
            .map_err(|error| Failure::io("start the host of cells", error));
    }
    let start = async { context.daemon().await?.start(helper_program("cell")).await };
    let timed_out = || Reason::TimedOut.because("the sandbox did not start the cell");
    let (stream, running) =
        with_timeout(Clock::Real, DEFAULT_STEP_TIMEOUT, start, timed_out).await?;
    let (output, input) = tokio::io::split(stream);
    Ok(CellProcess::new(input, output, running))
}
