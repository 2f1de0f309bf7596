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
const MAX_NAMED: usize = 5;
const AT_ONCE: usize = 16;
/// For what it prints, for one of its lines, and for the text of one result.
const MAX_TEXT: usize = 16 << 20;
/// For all its calls' inputs and results together.
const MAX_TRAFFIC: usize = 256 << 20;
/// How long after its time the engine has to say that it is over.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Line {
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
    time: Duration,
    memory: u64,
    pub printed: String,
    pub calls: usize,
    /// The IDs of the first few that did.
    pub succeeded: Vec<String>,
    /// So what it prints may be outside text.
    pub has_read_outside: bool,
}

impl<'a> Cell<'a> {
    pub(super) fn new(context: &'a Context, time: Duration, memory: u64) -> Self {
        Self {
            context,
            time,
            memory,
            printed: String::new(),
            calls: 0,
            succeeded: Vec::new(),
            has_read_outside: false,
        }
    }

    /// The calls that are still open at its end are cancelled.
    pub(super) async fn run(
        &mut self,
        CellProcess {
            mut input,
            output,
            guard: _guard,
        }: CellProcess,
        first: &Value,
    ) -> Result<()> {
        let (answers, mut unsent) = mpsc::unbounded_channel::<String>();
        let _ = answers.send(first.to_string());
        let mut feed = std::pin::pin!(async {
            while let Some(line) = unsent.recv().await {
                let _ = input
                    .write_all((line + "\n").as_bytes())
                    .await
                    .and(input.flush().await);
            }
        });
        let (mut lines, turns) = (
            FramedRead::new(output, LinesCodec::new_with_max_length(MAX_TEXT)),
            Semaphore::new(AT_ONCE),
        );
        let (mut open, mut left, mut traffic) = (FuturesUnordered::new(), self.time + GRACE, 0);
        let clock = &self.context.sandbox.clock;
        while traffic <= MAX_TRAFFIC {
            let since = clock.now();
            let is_alone = open.is_empty();
            let line = tokio::select! {
                () = &mut feed => None,
                () = clock.sleep_until(since + left), if is_alone => return Err(self.late()),
                Some(answered) = open.next() => {
                    let (line, result): (String, ToolResult) = answered?;
                    if result.error.is_none() && self.succeeded.len() < MAX_NAMED {
                        self.succeeded.push(result.call_id);
                    }
                    (traffic, self.has_read_outside) = (traffic + line.len(), self.has_read_outside || is_wrapped(&result.text));
                    let _ = answers.send(line);
                    continue;
                }
                line = lines.next() => line,
            };
            left = left.saturating_sub(if is_alone {
                clock.now().saturating_sub(since)
            } else {
                Duration::ZERO
            });
            let line = line.ok_or_else(|| self.stopped())?.map_err(|_| {
                too_much(&format!(
                    "gave one call more than {}",
                    mebibytes(MAX_TEXT as u64)
                ))
            })?;
            let Line {
                print,
                call,
                tool,
                input,
                end,
                error,
            } = serde_json::from_str(&line).map_err(|_| self.stopped())?;
            self.printed += print.as_deref().unwrap_or_default();
            match (end.as_deref(), call) {
                _ if left.is_zero() => return Err(self.late()),
                _ if self.printed.len() > MAX_TEXT => {
                    return Err(too_much(&format!(
                        "printed more than {}",
                        mebibytes(MAX_TEXT as u64)
                    )));
                }
                (Some("done"), _) => return Ok(()),
                (Some("timed_out"), _) => return Err(self.late()),
                (Some("out_of_memory"), _) => {
                    return Err(too_much(&format!(
                        "needed more than {} of memory",
                        mebibytes(self.memory)
                    )));
                }
                (Some(_), _) => {
                    self.printed += &format!("Uncaught {error:.8000}\n");
                    let hint = match error.split(':').next() {
                        Some("ToolError") => {
                            "follow the hint of the call that failed, or catch its error"
                        }
                        Some("SyntaxError" | "Error") => {
                            "correct the code, which is JavaScript with no types and no imports"
                        }
                        _ => "correct the code",
                    };
                    return Err(Reason::ToolFailed.because("the cell threw").hint(hint));
                }
                (None, Some(_)) if self.calls == MAX_CALLS => {
                    return Err(too_much("made more than 1,000 calls"));
                }
                (None, Some(id)) => {
                    (self.calls, traffic) = (self.calls + 1, traffic + line.len());
                    open.push(answer(
                        self.context,
                        &turns,
                        id,
                        (
                            tool,
                            input.map(|input| input.get().into()).unwrap_or_default(),
                        ),
                    ));
                }
                (None, None) => {}
            }
        }
        Err(too_much(&format!(
            "moved more than {} to and from tools",
            mebibytes(MAX_TRAFFIC as u64)
        )))
    }

    fn late(&self) -> Failure {
        Reason::LimitExceeded
            .because(format!(
                "the cell ran for more than {} ms",
                self.time.as_millis()
            ))
            .hint("look for a loop with no end, or raise timeout_ms")
    }

    fn stopped(&self) -> Failure {
        Reason::Unavailable
            .because("the cell's engine stopped before the cell's end")
            .hint("it may have been killed for its memory; try again with less data")
    }
}

fn too_much(what: &str) -> Failure {
    Reason::LimitExceeded
        .because(format!("the cell {what}"))
        .hint("do the work in smaller parts")
}

/// What the engine is told of a call.
async fn answer(
    context: &Context,
    turns: &Semaphore,
    id: u64,
    (tool, input): (String, String),
) -> Result<(String, ToolResult)> {
    let _turn = turns.acquire().await;
    let result = context.toolbox.call(tool, input).await?;
    let mut data = serde_json::from_str::<Value>(&result.data_json).unwrap_or_default();
    let line = match &result.error {
        Some(error) => {
            let (message, (body, ..)) = (
                format!("{}: {}", result.tool, error.message),
                output(context, &result).await,
            );
            json!({"id": id, "error": {"message": message, "reason": error.reason, "hint": error.hint, "body": body}})
        }
        None if is_built_in(&result.tool) => {
            let (text, notes, is_cut) = output(context, &result).await;
            let is_cut = is_cut || data["next_offset"].is_number() || data["complete"] == false;
            (
                data["text"],
                data["notes"],
                data["truncated"],
                data["call_id"],
            ) = (
                text.into(),
                notes.into(),
                is_cut.into(),
                result.call_id.as_str().into(),
            );
            json!({"id": id, "value": data})
        }
        None => json!({"id": id, "value": exact(data["result"].take())}),
    };
    Ok((line.to_string(), result))
}

/// A call's own output, which for a cell may be far more than a model is shown; its notes; and whether it was cut.
async fn output(context: &Context, result: &ToolResult) -> (String, String, bool) {
    match context.store.body(result) {
        Ok(Body::Text(text)) => (
            unwrapped(&text).into(),
            result.text[text.len()..].trim().into(),
            result.truncated,
        ),
        Ok(Body::File(path))
            if path
                .metadata()
                .is_ok_and(|facts| facts.len() <= MAX_TEXT as u64)
                && let Ok(text) = tokio::fs::read_to_string(&path).await =>
        {
            (unwrapped(&text).into(), String::new(), false)
        }
        _ => (result.text.clone(), String::new(), result.truncated),
    }
}

/// JavaScript would round a large whole number, and so make one ID of another. It gets those as strings.
fn exact(value: Value) -> Value {
    match value {
        Value::Number(number) if number.as_i128().is_some_and(|whole| whole.abs() >= 1 << 53) => {
            number.to_string().into()
        }
        Value::Array(items) => items.into_iter().map(exact).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(name, field)| (name, exact(field)))
            .collect(),
        other => other,
    }
}
