//! The controller's side of one cell: it takes what the engine prints, and answers its calls.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use sandboxctl_host::store::Body;
use sandboxctl_policy::is_built_in;
use sandboxctl_tools::tool::{CellProcess, Context, is_wrapped, mebibytes, unwrapped};
use sandboxd_proto::{Failure, Reason, Result, controller::ToolResult};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tokio::{
    io::AsyncWriteExt,
    sync::{Semaphore, mpsc},
};
use tokio_util::codec::{FramedRead, LinesCodec};

const MAX_CALLS: usize = 1000;
/// How many successful calls the result names.
const MAX_NAMED: usize = 5;
const MAX_CONCURRENT_CALLS: usize = 16;
/// The limit for a cell's printed output, for one message from the engine, and for the text of one result.
const MAX_TEXT: usize = 16 << 20;
/// The limit for the inputs and results of all of a cell's calls together.
const MAX_TRAFFIC: usize = 256 << 20;
/// How long after the cell's timeout the engine may take to report the end.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// One line of JSON from the engine: printed text, a tool call, or the end of the cell.
#[derive(Deserialize)]
struct EngineMessage {
    print: Option<String>,
    call: Option<u64>,
    #[serde(default)]
    tool: String,
    input: Option<Box<RawValue>>,
    end: Option<String>,
    #[serde(default)]
    error: String,
}

pub(super) struct Cell<'a> {
    context: &'a Context,
    timeout: Duration,
    memory: u64,
    pub printed: String,
    pub calls: usize,
    /// The IDs of the first few calls that succeeded.
    pub succeeded: Vec<String>,
    /// Whether a call returned untrusted text, which the cell may then have printed.
    pub has_read_untrusted: bool,
}

impl<'a> Cell<'a> {
    pub(super) fn new(context: &'a Context, timeout: Duration, memory: u64) -> Self {
        Self {
            context,
            timeout,
            memory,
            printed: String::new(),
            calls: 0,
            succeeded: Vec::new(),
            has_read_untrusted: false,
        }
    }

    /// Runs the cell to its end, and cancels the calls that are still pending then.
    pub(super) async fn run(&mut self, engine: CellProcess, start_message: &Value) -> Result<()> {
        let CellProcess {
            mut input,
            output,
            guard: _guard,
        } = engine;
        let (to_engine, mut unsent) = mpsc::unbounded_channel::<String>();
        let _ = to_engine.send(start_message.to_string());
        let mut writer = std::pin::pin!(async {
            while let Some(line) = unsent.recv().await {
                // If the engine has stopped, the loop below sees its output end.
                let _ = input.write_all((line + "\n").as_bytes()).await;
                let _ = input.flush().await;
            }
        });
        let mut lines = FramedRead::new(output, LinesCodec::new_with_max_length(MAX_TEXT));
        let call_slots = Semaphore::new(MAX_CONCURRENT_CALLS);
        let mut pending_calls = FuturesUnordered::new();
        let mut time_left = self.timeout + GRACE_PERIOD;
        let mut traffic = 0;
        let clock = &self.context.sandbox.clock;

        while traffic <= MAX_TRAFFIC {
            let wait_start = clock.now();
            // Time spent waiting for a tool does not count against the timeout.
            let is_computing = pending_calls.is_empty();
            let line = tokio::select! {
                () = &mut writer => None,
                () = clock.sleep_until(wait_start + time_left), if is_computing => {
                    return Err(self.timed_out());
                }
                Some(finished) = pending_calls.next() => {
                    let (reply, result): (String, ToolResult) = finished?;
                    self.record_result(result);
                    traffic += reply.len();
                    let _ = to_engine.send(reply);
                    continue;
                }
                line = lines.next() => line,
            };
            if is_computing {
                let elapsed = clock.now().saturating_sub(wait_start);
                time_left = time_left.saturating_sub(elapsed);
            }

            let Some(line) = line else {
                return Err(engine_stopped());
            };
            let Ok(line) = line else {
                return Err(limit_exceeded(&format!(
                    "gave one call more than {}",
                    mebibytes(MAX_TEXT as u64)
                )));
            };
            let message: EngineMessage =
                serde_json::from_str(&line).map_err(|_| engine_stopped())?;
            if let Some(text) = &message.print {
                self.printed += text;
            }
            if time_left.is_zero() {
                return Err(self.timed_out());
            }
            if self.printed.len() > MAX_TEXT {
                return Err(limit_exceeded(&format!(
                    "printed more than {}",
                    mebibytes(MAX_TEXT as u64)
                )));
            }
            if let Some(end) = &message.end {
                return self.finish(end, &message.error);
            }
            if let Some(id) = message.call {
                if self.calls == MAX_CALLS {
                    return Err(limit_exceeded("made more than 1,000 calls"));
                }
                self.calls += 1;
                traffic += line.len();
                let arguments = match message.input {
                    Some(json) => json.get().to_owned(),
                    None => String::new(),
                };
                pending_calls.push(call_tool(
                    self.context,
                    &call_slots,
                    id,
                    message.tool,
                    arguments,
                ));
            }
        }
        Err(limit_exceeded(&format!(
            "moved more than {} to and from tools",
            mebibytes(MAX_TRAFFIC as u64)
        )))
    }

    fn record_result(&mut self, result: ToolResult) {
        self.has_read_untrusted = self.has_read_untrusted || is_wrapped(&result.text);
        if result.error.is_none() && self.succeeded.len() < MAX_NAMED {
            self.succeeded.push(result.call_id);
        }
    }

    /// Converts the engine's last message to the cell's result. `error` is the uncaught JavaScript exception, if any.
    fn finish(&mut self, end: &str, error: &str) -> Result<()> {
        match end {
            "done" => Ok(()),
            "timed_out" => Err(self.timed_out()),
            "out_of_memory" => Err(limit_exceeded(&format!(
                "needed more than {} of memory",
                mebibytes(self.memory)
            ))),
            _ => {
                self.printed += &format!("Uncaught {error:.8000}\n");
                let exception_type = error.split(':').next();
                let hint = match exception_type {
                    Some("ToolError") => {
                        "follow the hint of the call that failed, or catch its error"
                    }
                    Some("SyntaxError" | "Error") => {
                        "correct the code, which is JavaScript with no types and no imports"
                    }
                    _ => "correct the code",
                };
                Err(Reason::ToolFailed.because("the cell threw").hint(hint))
            }
        }
    }

    fn timed_out(&self) -> Failure {
        Reason::LimitExceeded
            .because(format!(
                "the cell ran for more than {} ms",
                self.timeout.as_millis()
            ))
            .hint("look for a loop with no end, or raise timeout_ms")
    }
}

fn engine_stopped() -> Failure {
    Reason::Unavailable
        .because("the cell's engine stopped before the cell's end")
        .hint("it may have been killed for its memory; try again with less data")
}

fn limit_exceeded(what: &str) -> Failure {
    Reason::LimitExceeded
        .because(format!("the cell {what}"))
        .hint("do the work in smaller parts")
}

/// Makes one tool call for the cell. Returns the reply to send to the engine, and the call's result.
async fn call_tool(
    context: &Context,
    call_slots: &Semaphore,
    id: u64,
    tool: String,
    input: String,
) -> Result<(String, ToolResult)> {
    let _slot = call_slots.acquire().await;
    let result = context.toolbox.call(tool, input).await?;
    let mut data = serde_json::from_str::<Value>(&result.data_json).unwrap_or_default();
    let reply = match &result.error {
        Some(error) => {
            let body = load_output(context, &result).await.text;
            let error = json!({
                "message": format!("{}: {}", result.tool, error.message),
                "reason": error.reason,
                "hint": error.hint,
                "body": body,
            });
            json!({"id": id, "error": error})
        }
        None if is_built_in(&result.tool) => {
            let output = load_output(context, &result).await;
            let truncated =
                output.truncated || data["next_offset"].is_number() || data["complete"] == false;
            data["text"] = output.text.into();
            data["notes"] = output.notes.into();
            data["truncated"] = truncated.into();
            data["call_id"] = result.call_id.as_str().into();
            json!({"id": id, "value": data})
        }
        None => json!({"id": id, "value": stringify_large_integers(data["result"].take())}),
    };
    Ok((reply.to_string(), result))
}

/// A call's output as a cell gets it, which may be far more than a model is shown.
struct CallOutput {
    text: String,
    notes: String,
    truncated: bool,
}

async fn load_output(context: &Context, result: &ToolResult) -> CallOutput {
    match context.store.body(result) {
        Ok(Body::Text(text)) => {
            return CallOutput {
                text: unwrapped(&text).into(),
                notes: result.text[text.len()..].trim().into(),
                truncated: result.truncated,
            };
        }
        Ok(Body::File(path)) => {
            let fits = path
                .metadata()
                .is_ok_and(|metadata| metadata.len() <= MAX_TEXT as u64);
            if fits && let Ok(text) = tokio::fs::read_to_string(&path).await {
                return CallOutput {
                    text: unwrapped(&text).into(),
                    notes: String::new(),
                    truncated: false,
                };
            }
        }
        _ => {}
    }
    // The full output is too large or unavailable, so the cell gets what a model would.
    CallOutput {
        text: result.text.clone(),
        notes: String::new(),
        truncated: result.truncated,
    }
}

/// Converts integers of 2^53 and above to strings. JavaScript would round them, and so turn one ID into another.
fn stringify_large_integers(value: Value) -> Value {
    match value {
        Value::Number(number) if number.as_i128().is_some_and(|whole| whole.abs() >= 1 << 53) => {
            number.to_string().into()
        }
        Value::Array(items) => items.into_iter().map(stringify_large_integers).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(name, field)| (name, stringify_large_integers(field)))
            .collect(),
        other => other,
    }
}
