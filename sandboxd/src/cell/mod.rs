//! `sandboxd cell`: runs one cell of JavaScript, which can reach nothing but its own standard streams.
//!
//! Each line on those is a JSON object. The first that comes in is the [`Cell`], and each later one answers a call.

use std::{
    io::{self, Write},
    time::Duration,
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use rquickjs::{
    CatchResultExt, Context, Ctx, Function, Object, Runtime, Value, context::EvalOptions,
};
use sandboxd_proto::{Failure, Reason, Result};
use serde::Deserialize;
use serde_json::json;

/// Wraps the cell's code. It has no line break, so that line numbers in errors match the code.
const CODE_PREFIX: &str = "(async () => {";

#[derive(Deserialize)]
struct Cell {
    code: String,
    /// The tools that the cell may call.
    tools: Vec<String>,
    /// Processor time, so neither waiting for a call nor being frozen counts.
    timeout_ms: u64,
    memory_bytes: usize,
}

pub(crate) fn run() -> Result<()> {
    let cell: Cell = serde_json::from_str(&read_line().unwrap_or_default())
        .map_err(|error| Reason::InvalidInput.because(format!("invalid cell: {error}")))?;
    let engine_error =
        |error| Reason::Internal.because(format!("cannot start the engine: {error}"));
    let runtime = Runtime::new().map_err(engine_error)?;
    let context = Context::full(&runtime).map_err(engine_error)?;
    let deadline = cpu_time() + Duration::from_millis(cell.timeout_ms.min(1 << 32));
    runtime.set_memory_limit(cell.memory_bytes);
    runtime.set_interrupt_handler(Some(Box::new(move || cpu_time() >= deadline)));
    runtime.set_host_promise_rejection_tracker(Some(Box::new(
        |engine, promise, reason, is_handled| {
            let track = engine.globals().get::<_, Function>("__rejected");
            let _ = track
                .and_then(|track| track.call::<_, ()>((promise, reason, is_handled)))
                .catch(&engine);
        },
    )));
    let error = context.with(|engine| {
        drive(&engine, &cell, deadline)
            .catch(&engine)
            .unwrap_or_else(|error| Some(error.to_string()))
    });
    let end = match error {
        _ if cpu_time() >= deadline => json!({"end": "timed_out"}),
        Some(error) if is_out_of_memory(&error) => {
            json!({"end": "out_of_memory"})
        }
        Some(error) => json!({"end": "threw", "error": correct_columns(&error)}),
        None => json!({"end": "done"}),
    };
    writeln!(io::stdout(), "{end}").map_err(|error| Failure::io("end the cell", error))?;
    // Exit without dropping the engine, which would only take time.
    std::process::exit(0)
}

/// Whether `error` is how QuickJS reports running out of memory. With no memory left for an error, it throws null.
fn is_out_of_memory(error: &str) -> bool {
    let first_line = error.lines().next().unwrap_or_default();
    error == "null"
        || matches!(
            first_line,
            "InternalError: out of memory" | "Error: out of memory"
        )
}

/// Runs the cell to its end. Returns what it threw, if anything.
fn drive<'js>(
    engine: &Ctx<'js>,
    cell: &Cell,
    deadline: Duration,
) -> rquickjs::Result<Option<String>> {
    let send = Function::new(engine.clone(), |line: String| {
        writeln!(io::stdout(), "{line}").is_ok()
    })?;
    let prelude: Object = engine
        .eval::<Function, _>(include_str!("prelude.js"))?
        .call((send, cell.tools.clone()))?;
    let hook = |name: &str| prelude.get::<_, Function>(name);
    let mut options = EvalOptions::default();
    options.filename = Some("cell".into());
    options.strict = false;
    let source = format!("{CODE_PREFIX}{}\n}})", cell.code.replace('\0', "\\0"));
    hook("start")?.call::<_, ()>((engine.eval_with_options::<Value, _>(source, options)?,))?;
    loop {
        if let Err(error) = engine.drain_jobs() {
            return Ok(Some(error.to_string()));
        }
        let is_waiting: bool = hook("isWaiting")?.call(())?;
        let error = hook("error")?.call(())?;
        if !is_waiting || cpu_time() >= deadline {
            return Ok(error);
        }
        let Some(answer) = read_line() else {
            return Ok(Some("the controller has gone".into()));
        };
        hook("answer")?.call::<_, ()>((answer,))?;
    }
}

/// The CPU time that this process has used. If that is unknown, the controller's own deadline still ends the cell.
fn cpu_time() -> Duration {
    let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) else {
        return Duration::ZERO;
    };
    Duration::from_micros(
        (usage.user_time() + usage.system_time())
            .num_microseconds()
            .unsigned_abs(),
    )
}

/// Subtracts the length of [`CODE_PREFIX`] from each column that `error` gives for the cell's first line.
fn correct_columns(error: &str) -> String {
    const FIRST_LINE: &str = "cell:1:";
    let mut parts = error.split(FIRST_LINE);
    let mut corrected = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        corrected.push_str(FIRST_LINE);
        let rest = part.trim_start_matches(|next: char| next.is_ascii_digit());
        let digits = &part[..part.len() - rest.len()];
        match digits.parse::<usize>() {
            Ok(column) => {
                let column = column.saturating_sub(CODE_PREFIX.len()).max(1);
                corrected.push_str(&format!("{column}{rest}"));
            }
            Err(_) => corrected.push_str(part),
        }
    }
    corrected
}

fn read_line() -> Option<String> {
    io::stdin().lines().next()?.ok()
}
