//! `run_code`. The engine is as hostile as the sandbox around it, so each of its calls takes the whole call path.

mod cell;

use std::time::Duration;

use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use self::cell::Cell;
use crate::{
    policy::{Effect, Intent, Permit, Subject},
    sandbox::Spec,
    tool::{CellProcess, Context, Declaration, Done, Output, Safety, Tool, count, signature, untrusted},
};

const MAX_TIMEOUT_MS: u64 = 600_000;
const MEMORY: u64 = 256 << 20;

pub(crate) struct RunCode;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// JavaScript, without types. It may use await at its top level.
    code: String,
    /// How long the code itself may run. Waiting for tools does not count.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 1, max = 600_000))]
    timeout_ms: u64,
}

fn default_timeout() -> u64 {
    30_000
}

impl RunCode {
    /// What follows its description.
    pub(crate) fn signatures<'a>(tools: impl Iterator<Item = &'a Declaration>) -> String {
        let members = Vec::from_iter(tools.map(signature)).join("\n");
        format!(
            "\n\n```ts\ntype Result = {{ text: string; [fact: string]: any }};\ndeclare const tools: {{\n{members}\n}};\n```"
        )
    }
}

impl Tool for RunCode {
    const NAME: &str = "run_code";
    const DESCRIPTION: &str = "Runs a cell of JavaScript that calls tools, as in `const x = await tools.NAME({...})`. Use it \
        to chain calls, to make many at once with Promise.all, or to cut large results down. Returns only what it prints \
        with console.log. A call that fails throws an Error with `reason` and `hint`. Each cell starts afresh, and has no \
        imports, files, network or timers of its own.";
    const SAFETY: Safety = Safety::Execute;

    type Input = Input;
    type Plan = Input;

    /// By itself a cell can only compute. What it calls is judged call by call.
    fn intent(input: &Input, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_TIMEOUT_MS).contains(&input.timeout_ms) {
            return Err(Reason::InvalidInput
                .because(format!("timeout_ms must be from 1 to {MAX_TIMEOUT_MS}"))
                .hint("leave it out"));
        }
        Ok(Intent { effect: Effect::Read, subject: Subject::None, summary: input.code.clone() })
    }

    async fn prepare(&self, input: Input, _: &mut Intent, _: &Context) -> Result<Input> {
        Ok(input)
    }

    async fn preview(&self, plan: &mut Input, _: &Context) -> Result<String> {
        Ok(plan.code.clone())
    }

    fn deadline(_: &Input) -> Duration {
        Duration::from_secs(24 * 3600)
    }

    async fn run(&self, permit: Permit<Input>, context: &Context, output: &mut Output) -> Result<Done> {
        let (Input { code, timeout_ms }, (offers, _)) =
            (permit.into_plan(), context.toolbox.offers(&context.means()?).await);
        let callable = offers.iter().filter(|offer| offer.is_bound && offer.exposure.is_in_code());
        let tools = Vec::from_iter(callable.map(|offer| &offer.declaration.name));
        let memory = context.sandbox.spec.memory.map_or(MEMORY, |limit| MEMORY.min(limit / 2));
        let first = json!({"code": code, "tools": tools, "timeout_ms": timeout_ms, "memory_bytes": memory});
        let mut cell = Cell::new(context, Duration::from_millis(timeout_ms), memory);
        let ended = cell.run(start(context).await?, &first).await;
        let is_outside = cell.has_read_outside && !cell.printed.is_empty();
        output.push(&if is_outside { untrusted(&cell.printed)? } else { std::mem::take(&mut cell.printed) });
        let calls = count(cell.calls as u64, "tool call", "tool calls");
        if let Err(failure) = ended {
            if cell.calls == 0 {
                return Err(failure);
            }
            output.note(format!("[The cell had made {calls}. What those did is not undone]"));
            let reason = if failure.reason.retryable() { Reason::OutcomeUnknown } else { failure.reason };
            return Err(Failure { reason, ..failure });
        }
        if output.is_empty() {
            output.note(format!("[The cell printed nothing, and made {calls}. Use console.log to see a value]"));
        }
        Ok(Done::new(calls, json!({"calls": cell.calls})))
    }
}

async fn start(context: &Context) -> Result<CellProcess> {
    if let Some(host) = context.toolbox.cell_host() {
        return host.start().await.map_err(|error| Failure::io("start the host of cells", error));
    }
    let request =
        StartRequest { argv: vec!["/proc/self/exe".into(), "cell".into()], cwd: "/".into(), ..Default::default() };
    let start = async { context.daemon().await?.start(request).await };
    let silent = |_| Reason::TimedOut.because("the sandbox did not start the cell");
    let (stream, running) = tokio::time::timeout(crate::tool::DEADLINE, start).await.map_err(silent)??;
    let (output, input) = tokio::io::split(stream);
    Ok(CellProcess::new(input, output, running))
}
