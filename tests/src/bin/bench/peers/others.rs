//! No runtime at all, and the peers. Each peer is spoken to on one open connection, in its own protocol.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    net::TcpListener,
    process::Stdio,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::future::join_all;
use sandboxd_tests::Rig;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdout, Command},
};

use super::{Place, Runner};

pub(super) struct Direct(pub Place);

impl Direct {
    fn spawn(&self, script: &str) -> std::process::Child {
        let mut bash = std::process::Command::new("/bin/bash");
        bash.args(["-c", script])
            .env_clear()
            .envs(self.0.env.clone());
        bash.stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }
}

fn count_bytes(mut source: impl Read) -> usize {
    let mut piece = [0; 1 << 16];
    std::iter::from_fn(|| Some(source.read(&mut piece).unwrap()).filter(|length| *length > 0)).sum()
}

#[tonic::async_trait(?Send)]
impl Runner for Direct {
    async fn run_true(&mut self, count: usize) {
        let children = Vec::from_iter((0..count).map(|_| self.spawn("true")));
        assert!(
            children
                .into_iter()
                .all(|child| child.wait_with_output().unwrap().status.success())
        );
    }

    async fn output(&mut self, script: &str) -> usize {
        let mut child = self.spawn(script);
        let bytes = count_bytes(child.stdout.take().unwrap());
        assert!(child.wait().unwrap().success());
        bytes
    }

    async fn read(&mut self, name: &str) -> usize {
        count_bytes(fs::File::open(self.0.directory.join(name)).unwrap())
    }

    async fn write(&mut self, name: &str, content: Bytes) {
        fs::write(self.0.directory.join(name), content).unwrap();
    }
}

pub(super) struct SweRex {
    place: Place,
    client: reqwest::Client,
    url: String,
    _process: Child,
}

impl SweRex {
    pub(super) async fn start(rig: &Rig, place: Place) -> Self {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port()
            .to_string();
        let mut command = Command::from(rig.program("swerex-remote"));
        command.args([
            "--host",
            "127.0.0.1",
            "--port",
            &port,
            "--auth-token",
            "made-up",
        ]);
        let process = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let url = format!("http://127.0.0.1:{port}");
        while client.get(&url).send().await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Self {
            place,
            client,
            url,
            _process: process,
        }
    }

    async fn post(&self, path: &str, kind: &str, body: Vec<u8>) -> Value {
        let request = self
            .client
            .post(format!("{}/{path}", self.url))
            .header("x-api-key", "made-up")
            .header("content-type", kind);
        serde_json::from_slice(
            &request
                .body(body)
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap()
                .bytes()
                .await
                .unwrap(),
        )
        .unwrap()
    }

    async fn execute(&self, script: &str) -> usize {
        let request = json!({"command": ["/bin/bash", "-c", script], "env": BTreeMap::from_iter(self.place.env.clone())});
        let reply = self
            .post("execute", "application/json", request.to_string().into())
            .await;
        assert_eq!(reply["exit_code"], 0);
        reply["stdout"].as_str().unwrap().len()
    }
}

#[tonic::async_trait(?Send)]
impl Runner for SweRex {
    async fn run_true(&mut self, count: usize) {
        join_all((0..count).map(|_| self.execute("true"))).await;
    }

    async fn output(&mut self, script: &str) -> usize {
        self.execute(script).await
    }

    async fn read(&mut self, name: &str) -> usize {
        let request = json!({"path": self.place.directory.join(name)}).to_string();
        self.post("read_file", "application/json", request.into())
            .await["content"]
            .as_str()
            .unwrap()
            .len()
    }

    async fn write(&mut self, name: &str, content: Bytes) {
        let field = "--EDGE\r\ncontent-disposition: form-data; name=";
        let head = format!(
            "{field}target_path\r\n\r\n{}\r\n{field}file; filename=f\r\n\r\n",
            self.place.directory.join(name).display()
        );
        self.post(
            "upload",
            "multipart/form-data; boundary=EDGE",
            [head.as_bytes(), &content, b"\r\n--EDGE--\r\n"].concat(),
        )
        .await;
    }
}

pub(super) struct Codex {
    place: Place,
    process: Child,
    replies: BufReader<ChildStdout>,
    last_id: u64,
    /// How many files each was written as.
    parts: BTreeMap<String, usize>,
}

/// It ends on a message that holds 100 MB, so a large file goes as several.
const MAX_PART: usize = 25_000_000;

impl Codex {
    pub(super) async fn start(rig: &Rig, place: Place) -> Self {
        let mut command = Command::from(rig.program("codex"));
        command
            .args([
                "exec-server",
                "--listen",
                "stdio",
                "-c",
                "analytics.enabled=false",
            ])
            .stdin(Stdio::piped());
        let mut process = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let replies = BufReader::with_capacity(1 << 16, process.stdout.take().unwrap());
        let mut codex = Self {
            place,
            process,
            replies,
            last_id: 0,
            parts: BTreeMap::new(),
        };
        codex
            .send("initialize", json!({"clientName": "benchmark"}))
            .await;
        codex.receive().await;
        codex
            .tell(json!({"method": "initialized", "params": {}}))
            .await
            .unwrap();
        codex
    }

    async fn tell(&mut self, message: Value) -> io::Result<()> {
        self.process
            .stdin
            .as_mut()
            .unwrap()
            .write_all((serde_json::to_string(&message)? + "\n").as_bytes())
            .await
    }

    async fn send(&mut self, method: &str, params: Value) {
        self.last_id += 1;
        let mut message = json!({"id": self.last_id, "method": method});
        message["params"] = params;
        self.tell(message).await.unwrap();
    }

    async fn receive(&mut self) -> Value {
        let mut line = Vec::new();
        self.replies.read_until(b'\n', &mut line).await.unwrap();
        Some(serde_json::from_slice::<Value>(&line).unwrap())
            .filter(|reply| reply["error"].is_null())
            .unwrap()
    }

    async fn execute(&mut self, script: &str, mut count: usize) -> usize {
        for _ in 0..count {
            let cwd = self.url("");
            let env = BTreeMap::from_iter(self.place.env.clone());
            let id = self.last_id.to_string();
            self.send(
                "process/start",
                json!({"processId": id, "argv": ["/bin/bash", "-c", script], "cwd": cwd, "env": env, "tty": false}),
            )
            .await;
        }
        let mut bytes = 0;
        while count > 0 {
            let news = self.receive().await;
            match news["method"].as_str() {
                Some("process/output") => bytes += decoded_length(&news["params"]["chunk"]),
                Some("process/exited") => assert_eq!(news["params"]["exitCode"], 0),
                Some("process/closed") => count -= 1,
                _ => {}
            }
        }
        bytes
    }

    fn url(&self, name: &str) -> String {
        format!("file://{}/{name}", self.place.directory.display())
    }
}

fn decoded_length(text: &Value) -> usize {
    BASE64_STANDARD
        .decode(text.as_str().unwrap())
        .unwrap()
        .len()
}

#[tonic::async_trait(?Send)]
impl Runner for Codex {
    async fn run_true(&mut self, count: usize) {
        self.execute("true", count).await;
    }

    async fn output(&mut self, script: &str) -> usize {
        self.execute(script, 1).await
    }

    async fn read(&mut self, name: &str) -> usize {
        let mut bytes = 0;
        for part in 0..self.parts[name] {
            self.send(
                "fs/readFile",
                json!({"path": self.url(&format!("{name}{part}"))}),
            )
            .await;
            bytes += decoded_length(&self.receive().await["result"]["dataBase64"]);
        }
        bytes
    }

    async fn write(&mut self, name: &str, content: Bytes) {
        for (part, content) in content.chunks(MAX_PART).enumerate() {
            let mut params = json!({"path": self.url(&format!("{name}{part}"))});
            params["dataBase64"] = BASE64_STANDARD.encode(content).into();
            self.send("fs/writeFile", params).await;
            self.receive().await;
            self.parts.insert(name.into(), part + 1);
        }
    }
}
