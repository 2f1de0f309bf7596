//! The `image check` command: calls each tool in a throwaway sandbox, and checks its result.

mod languages;
mod report;

use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, INIT_STATUS_VARIABLE, Reason, Result,
    controller::{
        CallRequest, CreateRequest, ListToolsRequest, ToolResult, View, call_response::Event,
    },
};
use serde_json::{Value, json};

use self::{
    languages::languages_of,
    report::{Row, print_json, print_table},
};
use crate::{args::Check, sandboxes};

/// The checks' files go in this directory of the workspace, so that a workspace that cannot be written fails.
const DIRECTORY: &str = "sandboxctl-check";
const NOTEBOOK: &str = r#"{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}"#;
/// The tools whose checks need a file that `write` has created.
const FILE_TOOLS: [&str; 8] = [
    "edit",
    "read",
    "read_tool_result",
    "ls",
    "glob",
    "grep",
    "notebook_edit",
    "markitdown",
];
const UNWRITABLE: &str = "its check needs a workspace that can be written";
const RUN_TIMEOUT_MS: u64 = 600_000;
/// How many of the last lines of a failed command's output are shown.
const RUN_OUTPUT_LINES: usize = 5;
const USER_FIX: &str = "give the image's USER a WORKDIR that it can write to";

/// Runs the checks in one sandbox, and collects a row for each.
struct Checker<'a> {
    client: &'a Client,
    sandbox: String,
    rows: Vec<Row>,
}

/// Exits with 0 if every check passed, and 1 if not. An error means that nothing could be checked.
pub(super) async fn check(client: &Client, backends: &Backends, args: Check) -> Result<u8> {
    let Check {
        image,
        backend,
        profile,
        run,
        listing,
    } = args;
    let languages = languages_of(
        client,
        backends,
        &image,
        backend.as_deref(),
        profile.as_deref(),
    )
    .await?;
    let request = CreateRequest {
        backend,
        profile,
        image: Some(image.clone()),
        languages,
        trial: true,
        ephemeral: true,
        host_env: backends.host_env(),
        ..Default::default()
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, _) =
        sandboxes::wait_until_ready(&mut stream, &super::bar::Bar::reporter()).await?;
    let tools = client
        .tools()
        .list_tools(ListToolsRequest {
            sandbox: Some(sandbox.id.clone()),
            view: View::All.into(),
            ..Default::default()
        })
        .await?
        .into_inner()
        .tools;
    let mut checker = Checker {
        client,
        sandbox: sandbox.id.clone(),
        rows: Vec::new(),
    };
    let is_writable = checker.check_write().await;
    if is_writable {
        checker.check_file_tools().await;
    }
    checker.check_command_tools().await;
    for server in &sandbox.language_servers {
        if is_writable {
            checker
                .check_language(&server.name, &server.extensions)
                .await;
        } else {
            checker
                .rows
                .push(Row::skipped(format!("lsp {}", server.name), UNWRITABLE));
        }
    }
    let tool_names: Vec<String> = tools.into_iter().map(|tool| tool.name).collect();
    checker.check_optional_tools(&tool_names, is_writable).await;
    checker.skip_unchecked(tool_names);
    for command in &run {
        checker.check_command(command).await;
    }
    sandboxes::remove(client, sandbox.id).await?;
    let passed = !checker.rows.iter().any(Row::has_failed);
    if listing.json {
        print_json(&image, passed, &checker.rows);
    } else {
        print_table(&checker.rows);
    }
    Ok(u8::from(!passed))
}

impl Checker<'_> {
    /// Returns whether the workspace can be written.
    async fn check_write(&mut self) -> bool {
        let input = json!({"path": format!("{DIRECTORY}/file.txt"), "content": "first é\n"});
        self.expect("write", input, "Created", USER_FIX).await;
        !self.rows.iter().any(Row::has_failed)
    }

    async fn check_file_tools(&mut self) {
        let file = format!("{DIRECTORY}/file.txt");
        let notebook = format!("{DIRECTORY}/book.ipynb");
        self.expect(
            "edit",
            json!({"path": file, "old_string": "first", "new_string": "second"}),
            "+second é",
            USER_FIX,
        )
        .await;
        let read = self
            .expect("read", json!({"path": file}), "second é", USER_FIX)
            .await;
        self.expect(
            "read_tool_result",
            json!({"call_id": read.call_id}),
            "second é",
            USER_FIX,
        )
        .await;
        self.expect("ls", json!({"path": DIRECTORY}), "file.txt", USER_FIX)
            .await;
        self.expect(
            "glob",
            json!({"pattern": "*.txt", "path": DIRECTORY}),
            "file.txt",
            USER_FIX,
        )
        .await;
        self.expect(
            "grep",
            json!({"pattern": "second", "path": DIRECTORY}),
            ":1:second é",
            USER_FIX,
        )
        .await;
        let _ = self
            .call("write", &json!({"path": notebook, "content": NOTEBOOK}))
            .await;
        self.expect(
            "notebook_edit",
            json!({"path": notebook, "mode": "insert", "new_source": "1"}),
            "Inserted cell 0",
            USER_FIX,
        )
        .await;
    }

    async fn check_command_tools(&mut self) {
        const SHELL_FIX: &str = "install bash, or at least sh, and check the profile's init";
        let script = r#"for place in "$HOME" /tmp; do : >"$place/.sandboxctl-check" || exit; done; echo $((6 * 7))"#;
        let result = self
            .expect(
                "bash",
                json!({"command": script}),
                "42\n",
                "install bash, or at least sh, and let the image's USER write to its HOME and /tmp",
            )
            .await;
        if let Some(note) = self.missing_bash_note().await
            && let Some(row) = self.rows.last_mut()
        {
            row.detail = note;
        }
        if self.init_fails().await
            && let Some(row) = self.rows.last_mut()
        {
            row.outcome = Some(Err(Reason::Setup
                .because(result.text.trim())
                .hint("fix the profile's init, or add what it needs to the image")));
        }
        let started = self
            .call(
                "bash",
                &json!({"command": "read line; echo got $line", "background": true, "tty": true}),
            )
            .await;
        match started {
            Ok(started) => {
                let input = json!({"action": "write", "process_id": data(&started)["process_id"], "input": "it\n", "wait_ms": 20_000});
                self.expect("process", input, "got it", SHELL_FIX).await;
            }
            Err(failure) => self
                .rows
                .push(Row::failed("process".into(), failure.hint(SHELL_FIX))),
        }
        self.expect(
            "todo_write",
            json!({"todos": [{"content": "check", "status": "completed"}]}),
            "",
            "run `sandboxctl doctor`",
        )
        .await;
    }

    /// Says so if the `bash` tool runs another shell because the image has no bash.
    async fn missing_bash_note(&self) -> Option<String> {
        let input = json!({"command": r#"test -n "${BASH_VERSION-}" || command -v bash"#});
        let result = self.call("bash", &input).await.ok()?;
        if data(&result)["exit_code"] == 0 {
            return None;
        }
        Some("the image has no bash, so commands run in another shell, where bash's own syntax may fail".into())
    }

    /// Runs a command of `--run` as an agent would.
    async fn check_command(&mut self, command: &str) {
        let check = format!("run {command}");
        let input = json!({"command": command, "timeout_ms": RUN_TIMEOUT_MS});
        let row = match self.call("bash", &input).await {
            Ok(result) if data(&result)["exit_code"] == 0 => Row::passed(check, String::new()),
            Ok(result) => {
                let lines: Vec<_> = result.text.lines().collect();
                let last_lines = &lines[lines.len().saturating_sub(RUN_OUTPUT_LINES)..];
                let failure = Reason::ToolFailed
                    .because(last_lines.join("\n"))
                    .hint("to see all of its output, run it with `sandboxctl run --image`");
                Row::failed(check, failure)
            }
            Err(failure) => Row::failed(check, failure),
        };
        self.rows.push(row);
    }

    /// Whether the profile's `init` fails. Commands run even then, so their own exit codes do not tell.
    async fn init_fails(&self) -> bool {
        let command = format!(r#"test -z "${{{INIT_STATUS_VARIABLE}-}}""#);
        match self.call("bash", &json!({"command": command})).await {
            Ok(result) => data(&result)["exit_code"] == 1,
            Err(_) => false,
        }
    }

    /// Checks the tools that a profile may turn on, and that need something from the image.
    async fn check_optional_tools(&mut self, tool_names: &[String], is_writable: bool) {
        let has_tool = |tool: &str| tool_names.iter().any(|name| name == tool);
        if has_tool("run_code") {
            let input = json!({"code": "console.log(6 * 7)"});
            self.expect("run_code", input, "42", "run `sandboxctl doctor`")
                .await;
        }
        if has_tool("markitdown") && is_writable {
            let input = json!({"files_url": [format!("{DIRECTORY}/file.txt")]});
            self.expect("markitdown", input, "second é", "install markitdown")
                .await;
        }
        if has_tool("computer") {
            let input = json!({"action": "move", "x": 1, "y": 1});
            self.expect("computer", input, "Done", "install Xvfb").await;
        }
        if has_tool("computer_screenshot") {
            self.expect("computer_screenshot", json!({}), "pixels", "install Xvfb")
                .await;
        }
    }

    /// Adds a "skipped" row for each tool that has no row yet. `lsp` has a row for each language instead.
    fn skip_unchecked(&mut self, tool_names: Vec<String>) {
        for name in tool_names {
            if name == "lsp" || self.rows.iter().any(|row| row.check == name) {
                continue;
            }
            let cause = if FILE_TOOLS.contains(&name.as_str()) {
                UNWRITABLE
            } else {
                "it needs an outside service, or nothing of the image"
            };
            self.rows.push(Row::skipped(name, cause));
        }
    }

    /// Calls a tool, and adds a row that passes if the result contains `expected`.
    async fn expect(&mut self, tool: &str, input: Value, expected: &str, fix: &str) -> ToolResult {
        let result = self.call(tool, &input).await;
        let outcome = match &result {
            Ok(result) if result.text.contains(expected) => Ok(()),
            Ok(result) => Err(Reason::Setup
                .because(format!("it gave: {}", result.text.trim()))
                .hint(fix)),
            Err(failure) => Err(failure.clone().hint(fix)),
        };
        self.rows.push(Row {
            check: tool.into(),
            outcome: Some(outcome),
            detail: String::new(),
        });
        result.unwrap_or_default()
    }

    async fn call(&self, tool: &str, input: &Value) -> Result<ToolResult> {
        let request = CallRequest {
            as_host: true,
            sandbox: self.sandbox.clone(),
            tool: tool.into(),
            arguments_json: input.to_string(),
            ..Default::default()
        };
        let mut events = self.client.tools().call(request).await?.into_inner();
        while let Some(message) = events.message().await? {
            if let Some(Event::Result(mut result)) = message.event {
                return match result.error.take() {
                    Some(error) => Err(Failure::from(error)),
                    None => Ok(result),
                };
            }
        }
        Err(Reason::Unavailable.because("the controller stopped"))
    }
}

fn data(result: &ToolResult) -> Value {
    serde_json::from_str(&result.data_json).unwrap_or_default()
}
