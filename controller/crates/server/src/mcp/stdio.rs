//! One message a line. Unlike the library's own transport, it answers a line that it cannot read, so no client hangs.

use std::{
    io::{self, BufRead, Read, Write},
    thread,
};

use rmcp::{
    RoleServer,
    service::{RxJsonRpcMessage, TxJsonRpcMessage},
    transport::Transport,
};
use sandboxd_proto::transport::MAX_REQUEST;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

/// More than a request may have, so that the ID of one that is too long is still found.
const MAX_LINE: u64 = 4 * MAX_REQUEST as u64;
const PARSE_ERROR: i32 = -32700;

type Outgoing = (Value, oneshot::Sender<io::Result<()>>);

pub struct Stdio {
    incoming: mpsc::Receiver<RxJsonRpcMessage<RoleServer>>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
}

impl Stdio {
    /// It cancels `ended` at the end of the input.
    pub fn new(
        input: impl Read + Send + 'static,
        mut output: impl Write + Send + 'static,
        ended: CancellationToken,
    ) -> Self {
        let ((messages, incoming), (outgoing, mut replies)) =
            (mpsc::channel(1), mpsc::unbounded_channel::<Outgoing>());
        thread::spawn(move || {
            while let Some((reply, written)) = replies.blocking_recv() {
                let _ = written.send(output.write_all(format!("{reply}\n").as_bytes()));
            }
        });
        let refusals = outgoing.clone();
        thread::spawn(move || {
            let (mut input, _ended) = (io::BufReader::new(input), ended.drop_guard());
            while let Ok(Some(line)) = next_line(&mut input) {
                match parse(&line) {
                    Ok(message) => drop(messages.blocking_send(message)),
                    Err(Some(refusal)) => {
                        let (written, done) = oneshot::channel();
                        let _ = (refusals.send((refusal, written)), done.blocking_recv());
                    }
                    Err(None) => {}
                }
            }
        });
        Self { incoming, outgoing }
    }
}

fn next_line(input: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    input.take(MAX_LINE).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    Ok(Some(line).filter(|line| !line.is_empty()))
}

/// The error is what to answer. Blank lines, notifications and responses get none.
fn parse(line: &[u8]) -> Result<RxJsonRpcMessage<RoleServer>, Option<Value>> {
    #[derive(Deserialize)]
    struct Envelope {
        id: Option<Value>,
        method: Option<IgnoredAny>,
    }
    let line = line
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii();
    let message = match line.len() {
        0 => return Err(None),
        1..=MAX_REQUEST => match serde_json::from_slice(line) {
            Ok(message) => return Ok(message),
            Err(error) => {
                format!(
                    "the message cannot be read ({error}); send JSON-RPC in UTF-8, with whole characters"
                )
            }
        },
        _ => format!(
            "the message is longer than {} MiB; send less at a time",
            MAX_REQUEST >> 20
        ),
    };
    let id = match serde_json::from_slice(line) {
        Ok(Envelope {
            id: Some(id),
            method: Some(_),
        }) => id,
        Ok(_) => return Err(None),
        Err(_) => Value::Null,
    };
    Err(Some(
        json!({"jsonrpc": "2.0", "id": id, "error": {"code": PARSE_ERROR, "message": message}}),
    ))
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleServer>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let (written, done) = oneshot::channel();
        let _ = self.outgoing.send((json!(message), written));
        async { done.await.map_err(io::Error::other)? }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleServer>> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
