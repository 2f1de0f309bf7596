//! The stdio transport, with one message per line. Unlike rmcp's own, this transport responds to a line that it cannot
//! parse, so that no client hangs.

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

/// Larger than the limit of a request, so that the ID of an oversized request can still be read.
const MAX_LINE: u64 = 4 * MAX_REQUEST as u64;
/// The JSON-RPC error code.
const PARSE_ERROR: i32 = -32700;

type Incoming = RxJsonRpcMessage<RoleServer>;

struct Outgoing {
    message: Value,
    written: oneshot::Sender<io::Result<()>>,
}

pub struct StdioTransport {
    incoming: mpsc::Receiver<Incoming>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
}

impl StdioTransport {
    /// Starts a thread for each stream. Cancels `input_closed` at the end of the input.
    pub fn new(
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
        input_closed: CancellationToken,
    ) -> Self {
        let (incoming_sender, incoming) = mpsc::channel(1);
        let (outgoing, outgoing_receiver) = mpsc::unbounded_channel();
        thread::spawn(move || write_messages(output, outgoing_receiver));
        let error_sender = outgoing.clone();
        thread::spawn(move || {
            let _cancel_on_exit = input_closed.drop_guard();
            read_messages(input, &incoming_sender, &error_sender);
        });
        Self { incoming, outgoing }
    }
}

/// Queues a message, and returns a receiver for the result of writing it.
fn enqueue(
    outgoing: &mpsc::UnboundedSender<Outgoing>,
    message: Value,
) -> oneshot::Receiver<io::Result<()>> {
    let (written, result) = oneshot::channel();
    let _ = outgoing.send(Outgoing { message, written });
    result
}

fn write_messages(mut output: impl Write, mut queue: mpsc::UnboundedReceiver<Outgoing>) {
    while let Some(Outgoing { message, written }) = queue.blocking_recv() {
        let result = output.write_all(format!("{message}\n").as_bytes());
        let _ = written.send(result);
    }
}

fn read_messages(
    input: impl Read,
    incoming: &mpsc::Sender<Incoming>,
    outgoing: &mpsc::UnboundedSender<Outgoing>,
) {
    let mut input = io::BufReader::new(input);
    while let Ok(Some(line)) = read_line(&mut input) {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let line = line.trim_ascii();
        if line.is_empty() {
            continue;
        }
        match parse(line) {
            Ok(message) => {
                let _ = incoming.blocking_send(message);
            }
            Err(problem) => {
                if let Some(response) = error_response(line, &problem) {
                    // Wait for the write, so that a flood of bad lines cannot grow the queue.
                    let _ = enqueue(outgoing, response).blocking_recv();
                }
            }
        }
    }
}

/// Reads a line, and discards what exceeds [`MAX_LINE`]. Returns `None` at the end of the input.
fn read_line(input: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    input.take(MAX_LINE).read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
    }
    if line.is_empty() {
        return Ok(None);
    }
    Ok(Some(line))
}

fn parse(line: &[u8]) -> Result<Incoming, String> {
    if line.len() > MAX_REQUEST {
        return Err(format!(
            "the message is longer than {} MiB; send less data per request",
            MAX_REQUEST >> 20
        ));
    }
    serde_json::from_slice(line).map_err(|error| {
        format!("the message cannot be parsed ({error}); send JSON-RPC in valid UTF-8, with no partial characters")
    })
}

/// Builds the response to a line that could not be parsed. A notification or a response gets none.
fn error_response(line: &[u8], problem: &str) -> Option<Value> {
    #[derive(Deserialize)]
    struct Envelope {
        id: Option<Value>,
        method: Option<IgnoredAny>,
    }
    let id = match serde_json::from_slice::<Envelope>(line) {
        Ok(envelope) if envelope.method.is_some() => envelope.id?,
        Ok(_) => return None,
        Err(_) => Value::Null,
    };
    Some(json!({"jsonrpc": "2.0", "id": id, "error": {"code": PARSE_ERROR, "message": problem}}))
}

impl Transport<RoleServer> for StdioTransport {
    type Error = io::Error;

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleServer>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let written = enqueue(&self.outgoing, json!(message));
        async { written.await.map_err(io::Error::other)? }
    }

    async fn receive(&mut self) -> Option<Incoming> {
        self.incoming.recv().await
    }

    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
