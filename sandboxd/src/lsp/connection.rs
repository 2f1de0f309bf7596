//! JSON-RPC with one server's process. It answers the server's own requests, and keeps what the server has announced.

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
const KEPT_STDERR: usize = 1200;
const NO_SUCH_METHOD: i64 = -32601;
/// The files changed under a request, or the server dropped it. It is to be made again.
const TRY_AGAIN: [i64; 2] = [-32801, -32802];

/// What the server has said unasked.
#[derive(Default)]
pub(super) struct Heard {
    /// Why it is gone.
    pub ended: Option<String>,
    /// The tokens of the work that it is at.
    pub busy: BTreeSet<String>,
    /// By their IDs.
    pub registrations: BTreeMap<String, Value>,
    pub published: HashMap<PathBuf, Value>,
    /// It says which version of a file its diagnostics are for.
    pub has_versions: bool,
    pub signs: dialect::Signs,
}

struct Shared {
    name: String,
    settings: Value,
    folder: Value,
    outgoing: mpsc::UnboundedSender<Value>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Value>>>,
    heard: watch::Sender<Heard>,
}

/// Dropping it ends the server, with all of its descendants.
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
        folder: Value,
        context: &DaemonContext,
    ) -> Result<Self> {
        let (process, events) = process::spawn(start, context).await?;
        let (outgoing, mut queue) = mpsc::unbounded_channel::<Value>();
        let (waiting, heard) = Default::default();
        let shared = Arc::new(Shared {
            name: name.into(),
            settings,
            folder,
            outgoing,
            waiting,
            heard,
        });
        let write = async move {
            while let Some(mut message) = queue.recv().await {
                message["jsonrpc"] = "2.0".into();
                let body = message.to_string();
                // A server that takes no input has ended, or will be found too slow.
                let _ = process
                    .write(
                        format!("Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
                        false,
                    )
                    .await;
            }
        };
        let tasks = [
            tokio::spawn(write),
            tokio::spawn(shared.clone().listen(events)),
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

    /// It has no deadline of its own. Dropping it cancels the request.
    pub(super) async fn request(&self, method: &str, params: Value) -> Result<Value> {
        loop {
            let mut reply = self.exchange(method, &params).await?;
            let Some(error) = reply.get("error").filter(|error| !error.is_null()) else {
                return Ok(reply["result"].take());
            };
            match error["code"].as_i64().unwrap_or_default() {
                code if TRY_AGAIN.contains(&code) => {
                    tokio::time::sleep(std::time::Duration::from_millis(20)).await
                }
                NO_SUCH_METHOD => return Err(self.unsupported(method)),
                _ => {
                    let words = error["message"].as_str().unwrap_or_default();
                    return Err(Reason::Unavailable.because(format!(
                        "the {} server failed: {words:.500}",
                        self.shared.name
                    )));
                }
            }
        }
    }

    /// The whole reply, whether it is a result or an error.
    pub(super) async fn exchange(&self, method: &str, params: &Value) -> Result<Value> {
        struct Cancel<'a>(&'a Connection, u64);
        impl Drop for Cancel<'_> {
            fn drop(&mut self) {
                if lock(&self.0.shared.waiting).remove(&self.1).is_some() {
                    self.0.notify("$/cancelRequest", json!({"id": self.1}));
                }
            }
        }
        let (id, (sender, reply)) = (
            self.last_id.fetch_add(1, Ordering::Relaxed) + 1,
            oneshot::channel(),
        );
        lock(&self.shared.waiting).insert(id, sender);
        let _cancel = Cancel(self, id);
        self.shared
            .send(json!({"id": id, "method": method, "params": params}));
        tokio::select! { biased; Ok(reply) = reply => Ok(reply), Err(gone) = self.until(|_| false) => Err(gone) }
    }

    pub(super) fn heard(&self) -> watch::Ref<'_, Heard> {
        self.shared.heard.borrow()
    }

    pub(super) fn amend(&self, change: impl FnOnce(&mut Heard)) {
        self.shared.heard.send_modify(change);
    }

    /// Fails at once if the server ends.
    pub(super) async fn until(&self, holds: impl Fn(&Heard) -> bool) -> Result<()> {
        let mut heard = self.shared.heard.subscribe();
        let ended = heard
            .wait_for(|heard| heard.ended.is_some() || holds(heard))
            .await
            .ok()
            .and_then(|heard| heard.ended.clone());
        ended.map_or(Ok(()), |words| {
            Err(Reason::Unavailable
                .because(format!("the {} server {words}", self.shared.name))
                .hint("the next call starts it again"))
        })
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

impl Shared {
    fn send(&self, message: Value) {
        let _ = self.outgoing.send(message);
    }

    async fn listen(self: Arc<Self>, mut events: Events) {
        let (mut input, mut stderr) = (BytesMut::new(), Vec::new());
        let ending = loop {
            match events.next().await {
                Some(Event::Stdout(data)) => input.extend_from_slice(&data),
                Some(Event::Stderr(data)) => {
                    stderr.extend_from_slice(&data);
                    stderr.drain(..stderr.len().saturating_sub(KEPT_STDERR));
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
                serde_json::from_slice(&body)
                    .into_iter()
                    .filter(Value::is_object)
                    .for_each(|message| self.take(message));
            }
            if input.len() > MAX_MESSAGE {
                break "sent more than 128 MiB at once".to_owned();
            }
        };
        let said = String::from_utf8_lossy(&stderr);
        let words = if said.trim().is_empty() {
            ending
        } else {
            format!("{ending}: {}", said.trim())
        };
        self.heard.send_modify(|heard| heard.ended = Some(words));
    }

    fn take(&self, mut message: Value) {
        let Some(method) = message["method"].as_str().map(str::to_owned) else {
            let waiting = message["id"]
                .as_u64()
                .and_then(|id| lock(&self.waiting).remove(&id));
            return drop(waiting.map(|waiting| waiting.send(message)));
        };
        let (id, params) = (message["id"].take(), message["params"].take());
        let result = match method.as_str() {
            "workspace/configuration" => Some(
                list(&params["items"])
                    .map(|item| self.section(&item["section"]))
                    .collect(),
            ),
            "workspace/workspaceFolders" => Some(json!([self.folder])),
            "workspace/applyEdit" => Some(json!({"applied": false})),
            "client/registerCapability"
            | "client/unregisterCapability"
            | "window/workDoneProgress/create" => Some(Value::Null),
            other => (other == "window/showMessageRequest" || other.ends_with("/refresh"))
                .then_some(Value::Null),
        };
        match result {
            _ if id.is_null() => {}
            Some(result) => self.send(json!({"id": id, "result": result})),
            None => self.send(
                json!({"id": id, "error": {"code": NO_SUCH_METHOD, "message": "the client does not offer this"}}),
            ),
        }
        self.heard.send_modify(|heard| heard.note(&method, params));
    }

    fn section(&self, name: &Value) -> Value {
        let parts = name
            .as_str()
            .unwrap_or_default()
            .split('.')
            .filter(|part| !part.is_empty());
        parts
            .fold(&self.settings, |settings, part| &settings[part])
            .clone()
    }
}

impl Heard {
    fn note(&mut self, method: &str, params: Value) {
        self.signs.note(method, &params);
        match method {
            "$/progress" if params["value"]["kind"] == "begin" => {
                self.busy.insert(params["token"].to_string());
            }
            "$/progress" if params["value"]["kind"] == "end" => {
                self.busy.remove(&params["token"].to_string());
            }
            "client/registerCapability" => {
                self.registrations.extend(
                    list(&params["registrations"]).map(|one| (one["id"].to_string(), one.clone())),
                );
            }
            // The protocol spells it so.
            "client/unregisterCapability" => list(&params["unregisterations"])
                .for_each(|one| drop(self.registrations.remove(&one["id"].to_string()))),
            "textDocument/publishDiagnostics" => {
                self.has_versions |= params["version"].is_number();
                let Some(path) = text::path_of(&params["uri"]) else {
                    return;
                };
                // A server that checks in parallel may finish with older content last.
                let known = self
                    .published
                    .get(&path)
                    .and_then(|news| news["version"].as_i64());
                if known
                    .zip(params["version"].as_i64())
                    .is_none_or(|(known, version)| known <= version)
                {
                    self.published.insert(path, params);
                }
            }
            _ => {}
        }
    }

    /// The options of each registration for `method`.
    pub(super) fn registered<'a>(&'a self, method: &'a str) -> impl Iterator<Item = &'a Value> {
        self.registrations
            .values()
            .filter(move |one| one["method"] == method)
            .map(|one| &one["registerOptions"])
    }
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Passes over whatever else is printed between messages, such as the banner of a wrapper script.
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
