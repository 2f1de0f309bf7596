//! The calls of one sandbox, with a model of what its files may hold.

mod branches;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use sandboxd_fuzz::Random;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        CallRequest, DecideRequest, ReadFileRequest, ToolResult,
        approval_service_client::ApprovalServiceClient, call_response::Event,
        file_service_client::FileServiceClient, tool_service_client::ToolServiceClient,
    },
    transport::Channel,
};
use serde_json::{Value, json};

use crate::{Api, Rig};

/// The average number of steps between two forks or rollbacks.
const STEPS_PER_BRANCH: u64 = 20;

pub(super) struct Worker<'a> {
    rig: &'a Rig,
    id: &'a str,
    random: Random,
    calls: &'a AtomicU64,
    channel: Option<Channel>,
    is_stormy: bool,
    /// Whether the worker also takes snapshots, forks and rolls back, all of which restart the daemon.
    pub may_branch: bool,
    step: u64,
    /// The possible contents of `data`: the last acknowledged change, and each interrupted change since then.
    possible: Vec<String>,
    /// The ID and status of each result that the worker received.
    answered: Vec<(String, String)>,
    /// The steps that were approved, and whether each is known to have run.
    pub approved: Vec<(u64, bool)>,
    pub cut_off: u64,
    pub rollbacks: u64,
    pub forks: u64,
}

impl<'a> Worker<'a> {
    pub(super) fn new(rig: &'a Rig, id: &'a str, random: Random, calls: &'a AtomicU64) -> Self {
        let possible = vec!["mark 0.\n".to_owned()];
        rig.run(&["exec", id, "--", "sh", "-c", "echo mark 0. >data; : >ran"])
            .ok();
        Self {
            rig,
            id,
            random,
            calls,
            channel: None,
            is_stormy: true,
            may_branch: false,
            step: 0,
            possible,
            answered: Vec::new(),
            approved: Vec::new(),
            cut_off: 0,
            rollbacks: 0,
            forks: 0,
        }
    }

    pub(super) async fn work(&mut self, until: u64, is_stormy: bool) {
        self.is_stormy = is_stormy;
        while self.calls.load(Ordering::Relaxed) < until {
            self.step += 1;
            let mark = format!("mark {}.", self.step);
            if self.may_branch && self.random.below(STEPS_PER_BRANCH) == 0 {
                self.branch(&mark).await;
                continue;
            }
            let kind = self.random.below(10);
            let size = self.random.below(14);
            let content = self.possible[0].clone();
            let is_known = self.possible.len() == 1;
            let old_mark = content.lines().next().unwrap();
            match kind {
                0..2 if is_known => {
                    let input = json!({"path": "data", "old_string": old_mark, "new_string": mark});
                    self.change("edit", input, content.replace(old_mark, &mark))
                        .await;
                }
                2 if is_known => {
                    self.expect("read", json!({"path": "data", "limit": 1}), old_mark)
                        .await
                }
                3 if is_known => {
                    self.expect(
                        "grep",
                        json!({"pattern": "^mark", "path": "data"}),
                        old_mark,
                    )
                    .await
                }
                4 => {
                    self.expect("bash", json!({"command": format!("echo {mark}")}), &mark)
                        .await
                }
                5 => {
                    let done = self
                        .call(
                            "bash",
                            json!({"command": format!("echo {} | tee -a ran", self.step)}),
                        )
                        .await;
                    self.approved.push((self.step, done.is_some()));
                }
                6..8 => self.check_content(self.id).await,
                _ => {
                    let content = format!(
                        "{mark}\n{}",
                        format!("line of {}\n", self.step).repeat(1 << size)
                    );
                    self.change(
                        "write",
                        json!({"path": "data", "content": content}),
                        content,
                    )
                    .await;
                }
            }
        }
    }

    async fn expect(&mut self, tool: &str, input: Value, words: &str) {
        let text = self.call(tool, input).await;
        assert!(
            text.as_ref().is_none_or(|text| text.contains(words)),
            "{tool} gave {text:?}, and not {words:?}"
        );
    }

    async fn change(&mut self, tool: &str, input: Value, content: String) {
        if self.call(tool, input).await.is_some() {
            self.possible.clear();
        }
        self.possible.push(content);
    }

    async fn check_content(&mut self, sandbox: &str) {
        let request = ReadFileRequest {
            sandbox: sandbox.into(),
            path: "data".into(),
            ..Default::default()
        };
        let read = async |channel| {
            let mut pieces = FileServiceClient::new(channel)
                .read_file(request.clone())
                .await?
                .into_inner();
            let mut content = Vec::new();
            while let Some(piece) = pieces.message().await? {
                content.extend(piece.data);
            }
            Ok(content)
        };
        let content = self.until_answered(read).await;
        self.assert_possible(&content);
    }

    fn assert_possible(&self, content: &[u8]) {
        let start = String::from_utf8_lossy(&content[..content.len().min(40)]);
        assert!(
            self.possible.iter().any(|one| one.as_bytes() == content),
            "at step {}, data is {start:?}, of {} bytes",
            self.step,
            content.len()
        );
    }

    /// Makes a call. Returns its text, or `None` if a kill interrupted it.
    async fn call(&mut self, tool: &str, input: Value) -> Option<String> {
        let request = CallRequest {
            sandbox: self.id.into(),
            tool: tool.into(),
            arguments_json: input.to_string(),
            no_wait: false,
            idempotency_key: Some(self.step.to_string()),
            ..Default::default()
        };
        let must_ask = input["command"]
            .as_str()
            .is_some_and(|command| command.contains("tee"));
        let was_asked = std::cell::Cell::new(false);
        let attempt = async |channel: Channel| {
            let mut events = ToolServiceClient::new(channel.clone())
                .call(request.clone())
                .await?
                .into_inner();
            loop {
                match events.message().await?.and_then(|message| message.event) {
                    Some(Event::Result(result)) => return Ok(result),
                    Some(Event::Asking(approval)) => {
                        was_asked.set(true);
                        let decision = DecideRequest {
                            call_id: approval.call_id,
                            approve: true,
                            ..Default::default()
                        };
                        ApprovalServiceClient::new(channel.clone())
                            .decide(decision)
                            .await?;
                    }
                    Some(_) => {}
                    None => return Err(Reason::Unavailable.because("the stream ended early")),
                }
            }
        };
        let ToolResult {
            call_id,
            status,
            text,
            error,
            data_json,
            ..
        } = self.until_answered(attempt).await;
        self.answered.push((call_id, status));
        if error.is_none() && (tool != "bash" || data_json.contains(r#""exit_code":0"#)) {
            assert_eq!(was_asked.get(), must_ask, "{input}");
            return Some(text);
        }
        let is_a_kill = error.map_or(text.contains("killed"), |error| {
            ["outcome_unknown", "unavailable"].contains(&&*error.reason)
        });
        assert!(
            self.is_stormy && is_a_kill,
            "{tool} failed at step {}: {text}",
            self.step
        );
        self.cut_off += 1;
        None
    }

    async fn until_answered<T>(&mut self, attempt: impl AsyncFn(Channel) -> Result<T>) -> T {
        let give_up = Instant::now() + Duration::from_secs(120);
        loop {
            if self.channel.as_ref().is_none_or(Channel::is_closed) {
                self.channel = Api::try_channel(self.rig).await;
            }
            let lost = match self.channel.clone() {
                Some(channel) => {
                    match tokio::time::timeout_at(give_up.into(), attempt(channel))
                        .await
                        .expect("a call hangs")
                    {
                        Ok(answer) => {
                            self.calls.fetch_add(1, Ordering::Relaxed);
                            return answer;
                        }
                        Err(failure) => failure,
                    }
                }
                None => Reason::Unavailable.because("no controller runs"),
            };
            let Failure {
                reason, message, ..
            } = lost;
            assert!(
                reason == Reason::Unavailable && Instant::now() < give_up,
                "{reason:?}: {message}"
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Checks the history and the sandbox against every result that the worker received.
    pub(super) fn audit(&self, history: &BTreeMap<String, String>) {
        for (id, status) in &self.answered {
            assert_eq!(history.get(id), Some(status), "the row of {id}");
        }
        let run = |script: &str| {
            self.rig
                .run(&["exec", self.id, "--", "sh", "-c", script])
                .ok()
        };
        self.assert_possible(run("cat data").as_bytes());
        let mut runs = BTreeMap::<u64, u32>::new();
        for line in run("cat ran").lines() {
            *runs.entry(line.parse().unwrap()).or_default() += 1;
        }
        for (step, has_run) in &self.approved {
            let times = runs.remove(step).unwrap_or(0);
            assert!(
                times == 1 || times == 0 && !has_run,
                "step {step} ran {times} times"
            );
        }
        assert_eq!((runs, run("ls")), (BTreeMap::new(), "data\nran\n".into()));
        // A kill between linking a finished draft and renaming it leaves the draft behind. A draft is never partial.
        for draft in run("ls -A").lines().filter(|name| name.starts_with('.')) {
            let content = run(&format!("cat {draft}"));
            let (mark, lines) = content.split_once('\n').unwrap();
            assert!(
                mark.ends_with('.')
                    && (lines.is_empty()
                        || lines.ends_with('\n') && lines.lines().count().is_power_of_two()),
                "{draft}"
            );
        }
        assert_eq!(
            run("cat /proc/[0-9]*/comm | grep -cxE 'bash|tee' || :"),
            "0\n"
        );
    }
}
