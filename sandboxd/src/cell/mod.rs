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

/// It shares the code's first line, so that line numbers stay true.
const OPENING: &str = "(async () => {";

#[derive(Deserialize)]
struct Cell {
    code: String,
    /// The names that it may call.
    tools: Vec<String>,
    /// Processor time, so neither waiting for a call nor being frozen counts.
    timeout_ms: u64,
    memory_bytes: usize,
}

pub(crate) fn run() -> Result<()> {
    let unreadable = |error: &dyn std::fmt::Display| {
        Reason::InvalidInput.because(format!("that is no cell: {error}"))
    };
    let cell: Cell =
        serde_json::from_str(&receive().unwrap_or_default()).map_err(|error| unreadable(&error))?;
    let broken = |error| Reason::Internal.because(format!("cannot start the engine: {error}"));
    let runtime = Runtime::new().map_err(broken)?;
    let context = Context::full(&runtime).map_err(broken)?;
    let deadline = processor_time() + Duration::from_millis(cell.timeout_ms.min(1 << 32));
    runtime.set_memory_limit(cell.memory_bytes);
    runtime.set_interrupt_handler(Some(Box::new(move || processor_time() >= deadline)));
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
        _ if processor_time() >= deadline => json!({"end": "timed_out"}),
        // With no room for an error, the engine throws null.
        Some(error)
            if error.lines().next().is_some_and(|first| {
                ["InternalError: out of memory", "Error: out of memory"].contains(&first)
            }) || error == "null" =>
        {
            json!({"end": "out_of_memory"})
        }
        Some(error) => json!({"end": "threw", "error": with_true_columns(&error)}),
        None => json!({"end": "done"}),
    };
    writeln!(io::stdout(), "{end}").map_err(|error| Failure::io("end the cell", error))?;
    // To take the engine apart would only take time.
    std::process::exit(0)
}

/// Returns what the cell threw.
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
    let step = |name: &str| prelude.get::<_, Function>(name);
    let mut options = EvalOptions::default();
    (options.filename, options.strict) = (Some("cell".into()), false);
    let source = format!("{OPENING}{}\n}})", cell.code.replace('\0', "\\0"));
    step("start")?.call::<_, ()>((engine.eval_with_options::<Value, _>(source, options)?,))?;
    loop {
        if let Err(error) = engine.drain_jobs() {
            return Ok(Some(error.to_string()));
        }
        let (is_waiting, error) = (
            step("isWaiting")?.call::<_, bool>(())?,
            step("error")?.call(())?,
        );
        if !is_waiting || processor_time() >= deadline {
            return Ok(error);
        }
        let Some(answer) = receive() else {
            return Ok(Some("the controller has gone".into()));
        };
        step("answer")?.call::<_, ()>((answer,))?;
    }
}

/// How long this process has run for. If that is unknown, the controller's own deadline still ends the cell.
fn processor_time() -> Duration {
    let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) else {
        return Duration::ZERO;
    };
    Duration::from_micros(
        (usage.user_time() + usage.system_time())
            .num_microseconds()
            .unsigned_abs(),
    )
}

fn with_true_columns(error: &str) -> String {
    let mend = |(place, part): (usize, &str)| {
        let (digits, rest) = part.split_at(
            part.find(|next: char| !next.is_ascii_digit())
                .unwrap_or(part.len()),
        );
        let column = digits.parse::<usize>().ok().filter(|_| place > 0);
        column.map_or(part.into(), |column| {
            format!("{}{rest}", column.saturating_sub(OPENING.len()).max(1))
        })
    };
    Vec::from_iter(error.split("cell:1:").enumerate().map(mend)).join("cell:1:")
}

fn receive() -> Option<String> {
    io::stdin().lines().next()?.ok()
}
