//! JSON-RPC with one server process. Answers the server's own requests, and records its notifications.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::{Buf, BytesMut};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Exit, StartRequest, start_response::Event},
};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{dialect, text};
use crate::{
    lock,
    process::{self, Events},
    setup::DaemonContext,
};

const MAX_MESSAGE: usize = 128 << 20;
const MAX_STDERR: usize = 1200;
const METHOD_NOT_FOUND: i64 = -32601;
/// `ContentModified` and `ServerCancelled`: the request should be sent again.
const RETRYABLE_ERRORS: [i64; 2] = [-32801, -32802];

/// What the server has reported through notifications and its own requests.
#[derive(Default)]
pub(super) struct ServerState {
    /// Why the server exited, once it has.
    pub exit_reason: Option<String>,
    /// The progress tokens of the server's unfinished work.
    pub busy: BTreeSet<String>,
    /// Dynamically registered capabilities, by ID.
    pub registrations: BTreeMap<String, Value>,
    /// The latest `publishDiagnostics` parameters for each file.
    pub published: HashMap<PathBuf, Value>,
    /// Whether the server says which version of a file its diagnostics are for.
    pub has_versions: bool,
    pub hints: dialect::ServerHints,
}

struct Shared {
    name: String,
    settings: Value,
    directory: Value,
    outgoing: mpsc::UnboundedSender<Value>,
    pending_requests: Mutex<HashMap<u64, oneshot::Sender<Value>>>,
    server_state: watch::Sender<ServerState>,
}

/// A connection to a server. Dropping it kills the server and all of its descendants.
pub(super) struct Connection {
    shared: Arc<Shared>,
    last_id: AtomicU64,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl Connection {
    pub(super) async fn open(
        name: &str,
        start: &StartRequest,
        settings: Value,
        directory: Value,
        context: &DaemonContext,
    ) -> Result<Self> {
        let (process, events) = process::spawn(start, context).await?;
        let (outgoing, mut queue) = mpsc::unbounded_channel::<Value>();
        let shared = Arc::new(Shared {
            name: name.into(),
            settings,
            directory,
            outgoing,
            pending_requests: Mutex::default(),
            server_state: watch::Sender::default(),
        });
        let write = async move {
            while let Some(mut message) = queue.recv().await {
                message["jsonrpc"] = "2.0".into();
                let body = message.to_string();
                let frame = format!("Content-Length: {}\r\n\r\n{body}", body.len());
                // If the write fails, the server has exited or the request will time out.
                let _ = process.write(frame.as_bytes(), false).await;
            }
        };
        let tasks = [
            tokio::spawn(write),
            tokio::spawn(shared.clone().read_loop(events)),
        ]
        .map(AbortOnDropHandle::new);
        Ok(Self {
            shared,
            last_id: AtomicU64::new(0),
            _tasks: tasks,
        })
    }

    pub(super) fn notify(&self, method: &str, params: Value) {
        self.shared
            .send(json!({"method": method, "params": params}));
    }

    /// Sends a request and returns its result, with no timeout. Dropping the future cancels the request.
    pub(super) async fn request(&self, method: &str, params: Value) -> Result<Value> {
        loop {
            let mut reply = self.exchange(method, &params).await?;
            let Some(error) = reply.get("error").filter(|error| !error.is_null()) else {
                return Ok(reply["result"].take());
            };
            match error["code"].as_i64().unwrap_or_default() {
                code if RETRYABLE_ERRORS.contains(&code) => {
                    tokio::time::sleep(std::time::Duration::from_millis(20)).await
                }
                METHOD_NOT_FOUND => return Err(self.unsupported(method)),
                _ => {
                    let message = error["message"].as_str().unwrap_or_default();
                    return Err(Reason::Unavailable.because(format!(
                        "the {} server failed: {message:.500}",
                        self.shared.name
                    )));
                }
            }
        }
    }

    /// Sends a request once, and returns the whole reply, whether it holds a result or an error.
    pub(super) async fn exchange(&self, method: &str, params: &Value) -> Result<Value> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let (sender, reply) = oneshot::channel();
        lock(&self.shared.pending_requests).insert(id, sender);
        let _cancel = CancelOnDrop {
            connection: self,
            id,
        };
        self.shared
            .send(json!({"id": id, "method": method, "params": params}));
        tokio::select! {
            biased;
            Ok(reply) = reply => Ok(reply),
            Err(exited) = self.wait_until(|_| false) => Err(exited),
        }
    }

    pub(super) fn server_state(&self) -> watch::Ref<'_, ServerState> {
        self.shared.server_state.borrow()
    }

    pub(super) fn update_state(&self, change: impl FnOnce(&mut ServerState)) {
        self.shared.server_state.send_modify(change);
    }

    /// Waits until `condition` is true. Fails as soon as the server exits.
    pub(super) async fn wait_until(&self, condition: impl Fn(&ServerState) -> bool) -> Result<()> {
        let mut server_state = self.shared.server_state.subscribe();
        let exit_reason = server_state
            .wait_for(|server_state| server_state.exit_reason.is_some() || condition(server_state))
            .await
            .ok()
            .and_then(|server_state| server_state.exit_reason.clone());
        match exit_reason {
            None => Ok(()),
            Some(reason) => Err(Reason::Unavailable
                .because(format!("the {} server {reason}", self.shared.name))
                .hint("the next call starts it again")),
        }
    }

    pub(super) fn unsupported(&self, method: &str) -> Failure {
        Reason::InvalidInput
            .because(format!(
                "the {} server does not offer {method}",
                self.shared.name
            ))
            .hint("try references, or grep")
    }
}

/// Cancels a request that has no reply yet.
struct CancelOnDrop<'a> {
    connection: &'a Connection,
    id: u64,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if lock(&self.connection.shared.pending_requests)
            .remove(&self.id)
            .is_some()
        {
            self.connection
                .notify("$/cancelRequest", json!({"id": self.id}));
        }
    }
}

impl Shared {
    fn send(&self, message: Value) {
        let _ = self.outgoing.send(message);
    }

    async fn read_loop(self: Arc<Self>, mut events: Events) {
        let mut input = BytesMut::new();
        let mut stderr = Vec::new();
        let ending = loop {
            match events.next().await {
                Some(Event::Stdout(data)) => input.extend_from_slice(&data),
                Some(Event::Stderr(data)) => {
                    stderr.extend_from_slice(&data);
                    stderr.drain(..stderr.len().saturating_sub(MAX_STDERR));
                }
                Some(Event::Exit(Exit {
                    oom_killed: true, ..
                })) => break "ran out of memory".to_owned(),
                Some(Event::Exit(Exit {
                    code: Some(code), ..
                })) => break format!("exited with code {code}"),
                _ => break "was killed".to_owned(),
            }
            while let Some(body) = next_body(&mut input) {
                if let Ok(message) = serde_json::from_slice::<Value>(&body)
                    && message.is_object()
                {
                    self.handle_message(message);
                }
            }
            if input.len() > MAX_MESSAGE {
                break "sent more than 128 MiB at once".to_owned();
            }
        };
        let stderr = String::from_utf8_lossy(&stderr);
        let reason = match stderr.trim() {
            "" => ending,
            stderr => format!("{ending}: {stderr}"),
        };
        self.server_state
            .send_modify(|server_state| server_state.exit_reason = Some(reason));
    }

    fn handle_message(&self, mut message: Value) {
        let Some(method) = message["method"].as_str().map(str::to_owned) else {
            self.deliver_reply(message);
            return;
        };
        let id = message["id"].take();
        let params = message["params"].take();
        if !id.is_null() {
            let reply = match self.answer_request(&method, &params) {
                Some(result) => json!({"id": id, "result": result}),
                None => {
                    json!({"id": id, "error": {"code": METHOD_NOT_FOUND, "message": "the client does not offer this"}})
                }
            };
            self.send(reply);
        }
        self.server_state
            .send_modify(|server_state| server_state.note(&method, params));
    }

    fn deliver_reply(&self, reply: Value) {
        let Some(id) = reply["id"].as_u64() else {
            return;
        };
        let sender = lock(&self.pending_requests).remove(&id);
        if let Some(sender) = sender {
            let _ = sender.send(reply);
        }
    }

    /// Returns the result for a request from the server, or `None` if the method is not supported.
    fn answer_request(&self, method: &str, params: &Value) -> Option<Value> {
        match method {
            "workspace/configuration" => Some(
                list(&params["items"])
                    .map(|item| self.settings_section(&item["section"]))
                    .collect(),
            ),
            "workspace/workspaceFolders" => Some(json!([self.directory])),
            "workspace/applyEdit" => Some(json!({"applied": false})),
            "client/registerCapability"
            | "client/unregisterCapability"
            | "window/workDoneProgress/create"
            | "window/showMessageRequest" => Some(Value::Null),
            _ if method.ends_with("/refresh") => Some(Value::Null),
            _ => None,
        }
    }

    /// Looks up a dotted path, such as `python.analysis`, in the settings.
    fn settings_section(&self, name: &Value) -> Value {
        let mut section = &self.settings;
        for key in name.as_str().unwrap_or_default().split('.') {
            if !key.is_empty() {
                section = &section[key];
            }
        }
        section.clone()
    }
}

impl ServerState {
    fn note(&mut self, method: &str, params: Value) {
        self.hints.note(method, &params);
        match method {
            "$/progress" if params["value"]["kind"] == "begin" => {
                self.busy.insert(params["token"].to_string());
            }
            "$/progress" if params["value"]["kind"] == "end" => {
                self.busy.remove(&params["token"].to_string());
            }
            "client/registerCapability" => {
                for registration in list(&params["registrations"]) {
                    self.registrations
                        .insert(registration["id"].to_string(), registration.clone());
                }
            }
            "client/unregisterCapability" => {
                // The misspelling is the protocol's.
                for registration in list(&params["unregisterations"]) {
                    self.registrations.remove(&registration["id"].to_string());
                }
            }
            "textDocument/publishDiagnostics" => {
                self.has_versions |= params["version"].is_number();
                let Some(path) = text::path_of(&params["uri"]) else {
                    return;
                };
                // A server that checks in parallel may finish with older content last.
                let known = self
                    .published
                    .get(&path)
                    .and_then(|publication| publication["version"].as_i64());
                if let Some(known) = known
                    && let Some(version) = params["version"].as_i64()
                    && version < known
                {
                    return;
                }
                self.published.insert(path, params);
            }
            _ => {}
        }
    }

    /// The options of each registration for `method`.
    pub(super) fn registered<'a>(&'a self, method: &'a str) -> impl Iterator<Item = &'a Value> {
        self.registrations
            .values()
            .filter(move |registration| registration["method"] == method)
            .map(|registration| &registration["registerOptions"])
    }
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Takes the next complete message from `input`. Skips other output, such as the banner of a wrapper script.
fn next_body(input: &mut BytesMut) -> Option<BytesMut> {
    loop {
        let start = memchr::memmem::find(input, b"\r\n\r\n")? + 4;
        let head = String::from_utf8_lossy(&input[..start]).to_ascii_lowercase();
        let length = head
            .rsplit_once("content-length:")
            .and_then(|(_, rest)| rest.lines().next()?.trim().parse::<usize>().ok());
        if length.is_some_and(|length| input.len() - start < length) {
            return None;
        }
        input.advance(start);
        if let Some(length) = length {
            return Some(input.split_to(length));
        }
    }
}
