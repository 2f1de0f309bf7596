//! The `image check` command: calls each tool in a throwaway sandbox, and checks its result.

use sandboxctl_config::BackendName;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, INIT_STATUS_VARIABLE, Reason, Result,
    controller::{
        CallRequest, CreateRequest, ListToolsRequest, ToolResult, View, call_response::Event,
    },
};
use serde_json::{Value, json};

use super::{args::OutputOptions, display, image_store, images, sandboxes};

/// The checks' files go in this directory of the workspace, so that a workspace that cannot be written fails.
const DIRECTORY: &str = "sandboxctl-check";
/// The label in which an image lists the languages that it has servers for.
const LANGUAGES_LABEL: &str = "sandboxd.languages";
const NOTEBOOK: &str = r#"{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}"#;
const USER_FIX: &str = "give the image's USER a WORKDIR that it can write to";

/// For each language, a project whose last file has a type error on its second line.
const PROJECTS: [(&str, &[(&str, &str)]); 4] = [
    (
        "typescript",
        &[
            ("tsconfig.json", "{}"),
            ("main.ts", "export {};\nconst count: number = 'text';\n"),
        ],
    ),
    (
        "python",
        &[
            ("pyproject.toml", ""),
            ("main.py", "import os\ncount: int = os.getcwd()\n"),
        ],
    ),
    (
        "go",
        &[
            ("go.mod", "module check\n"),
            (
                "main.go",
                "package check; import \"os\"\nvar Count int = os.TempDir()\n",
            ),
        ],
    ),
    (
        "rust",
        &[
            (
                "Cargo.toml",
                "[package]\nname = 'check'\nversion = '0.1.0'\nedition = '2021'\n[workspace]\n",
            ),
            (
                "src/lib.rs",
                "pub fn count() -> u32 {\n    String::new()\n}\n",
            ),
        ],
    ),
];

struct Row {
    check: String,
    /// `None` if the check was skipped.
    outcome: Option<Result<()>>,
    detail: String,
}

impl Row {
    fn passed(check: String, detail: String) -> Self {
        Self {
            check,
            outcome: Some(Ok(())),
            detail,
        }
    }

    fn failed(check: String, failure: Failure) -> Self {
        Self {
            check,
            outcome: Some(Err(failure)),
            detail: String::new(),
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.outcome, Some(Err(_)))
    }

    fn result(&self) -> &'static str {
        match self.outcome {
            None => "skipped",
            Some(Ok(())) => "ok",
            Some(Err(_)) => "failed",
        }
    }

    fn message(&self) -> &str {
        match &self.outcome {
            Some(Err(failure)) => &failure.message,
            _ => &self.detail,
        }
    }

    fn fix(&self) -> Option<&str> {
        match &self.outcome {
            Some(Err(failure)) => failure.hint.as_deref().filter(|hint| !hint.is_empty()),
            _ => None,
        }
    }
}

/// Runs the checks in one sandbox, and collects a row for each.
struct Checker<'a> {
    client: &'a Client,
    sandbox: String,
    rows: Vec<Row>,
}

/// Exits with 0 if every check passed, and 1 if not. An error means that nothing could be checked.
pub(super) async fn check(
    client: &Client,
    backends: &Backends,
    image: String,
    backend: Option<String>,
    profile: Option<String>,
    output: OutputOptions,
) -> Result<u8> {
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
    checker.check_file_tools().await;
    checker.check_command_tools().await;
    for server in &sandbox.language_servers {
        checker
            .check_language(&server.name, &server.extensions)
            .await;
    }
    let tool_names: Vec<String> = tools.into_iter().map(|tool| tool.name).collect();
    checker.check_optional_tools(&tool_names).await;
    checker.skip_unchecked(tool_names);
    sandboxes::remove(client, sandbox.id).await?;
    let passed = !checker.rows.iter().any(Row::has_failed);
    if output.json {
        print_json(&image, passed, &checker.rows);
    } else {
        print_table(&checker.rows);
    }
    Ok(u8::from(!passed))
}

/// The languages whose servers the image's label names. The image is looked for where the sandbox will look for it.
async fn languages_of(
    client: &Client,
    backends: &Backends,
    image: &str,
    backend: Option<&str>,
    profile: Option<&str>,
) -> Result<Vec<String>> {
    let profile = sandboxctl_config::load(&Home::from_env()?.config, profile.unwrap_or("default"))?;
    let mut settings = profile.sandbox.unwrap_or_default();
    settings.lacks_engine = !backends.has_engine(&backends.host_env());
    let backend = backend.unwrap_or(settings.backend_for_images().as_str());
    let mut labels = if backend == BackendName::DEFAULT.as_str() {
        image_store::pull(client, backends, image.into(), true)
            .await?
            .labels
    } else {
        images::builder(backends).await?.labels(image).await?
    };
    let languages = labels.remove(LANGUAGES_LABEL).unwrap_or_default();
    let names = languages.split([',', ' ']).filter(|name| !name.is_empty());
    Ok(names.map(str::to_owned).collect())
}

impl Checker<'_> {
    async fn check_file_tools(&mut self) {
        let file = format!("{DIRECTORY}/file.txt");
        let notebook = format!("{DIRECTORY}/book.ipynb");
        self.expect(
            "write",
            json!({"path": file, "content": "first é\n"}),
            "Created",
            USER_FIX,
        )
        .await;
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

    /// Whether the profile's `init` fails. Commands run even then, so their own exit codes do not tell.
    async fn init_fails(&self) -> bool {
        let command = format!(r#"test -z "${{{INIT_STATUS_VARIABLE}-}}""#);
        match self.call("bash", &json!({"command": command})).await {
            Ok(result) => data(&result)["exit_code"] == 1,
            Err(_) => false,
        }
    }

    /// Checks the tools that a profile may turn on, and that need something from the image.
    async fn check_optional_tools(&mut self, tool_names: &[String]) {
        let has_tool = |tool: &str| tool_names.iter().any(|name| name == tool);
        if has_tool("run_code") {
            let input = json!({"code": "console.log(6 * 7)"});
            self.expect("run_code", input, "42", "run `sandboxctl doctor`")
                .await;
        }
        if has_tool("markitdown") {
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
            self.rows.push(Row {
                check: name,
                outcome: None,
                detail: "it needs an outside service, or nothing of the image".into(),
            });
        }
    }

    /// Checks that a language server reports the error in a faulty file.
    async fn check_language(&mut self, name: &str, extensions: &[String]) {
        let project = project_for(extensions);
        // A language without a project gets a file that is invalid in any language.
        let invalid_file = format!("main.{}", extensions.first().map_or("", String::as_str));
        let fallback = [(invalid_file.as_str(), "\n}{ )( \"\n")];
        let files = project.unwrap_or(&fallback);
        let mut path = String::new();
        for (file, content) in files {
            path = format!("{DIRECTORY}/{name}/{file}");
            let _ = self
                .call("write", &json!({"path": path, "content": content}))
                .await;
        }
        let fix =
            "run the server in `sandboxctl shell`, as the image's USER, and see what it lacks";
        let diagnostics = self
            .call("lsp", &json!({"operation": "diagnostics", "path": path}))
            .await;
        let found = match diagnostics {
            Err(failure) if failure.reason == Reason::Setup => Err(failure),
            Err(failure) => Err(failure.hint(fix)),
            Ok(result) => first_error(&result, project.is_some()).ok_or_else(|| {
                Reason::Setup
                    .because(format!(
                        "for a file with an error, it said: {}",
                        result.text.trim()
                    ))
                    .hint(fix)
            }),
        };
        let check = format!("lsp {name}");
        self.rows.push(match found {
            Ok(detail) => Row::passed(check, detail),
            Err(failure) => Row::failed(check, failure),
        });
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

/// The files of the first of the [`PROJECTS`] whose faulty file has one of these extensions.
fn project_for(extensions: &[String]) -> Option<&'static [(&'static str, &'static str)]> {
    for (_, files) in PROJECTS {
        if let Some((faulty_file, _)) = files.last()
            && let Some((_, extension)) = faulty_file.rsplit_once('.')
            && extensions.iter().any(|known| known == extension)
        {
            return Some(files);
        }
    }
    None
}

/// The first line of the first error in complete diagnostics. In one of the `PROJECTS`, the error must be on line 2.
fn first_error(result: &ToolResult, is_known_project: bool) -> Option<String> {
    let data = data(result);
    if data["complete"] != true {
        return None;
    }
    for finding in data["results"].as_array()? {
        if finding["kind"] == "error" && (!is_known_project || finding["line"] == 2) {
            let text = finding["text"].as_str().unwrap_or_default();
            return Some(text.lines().next().unwrap_or_default().to_owned());
        }
    }
    None
}

fn data(result: &ToolResult) -> Value {
    serde_json::from_str(&result.data_json).unwrap_or_default()
}

fn print_json(image: &str, passed: bool, rows: &[Row]) {
    let mut checks = Vec::new();
    for row in rows {
        checks.push(json!({
            "check": row.check,
            "result": row.result(),
            "detail": row.message(),
            "fix": row.fix(),
        }));
    }
    display::json(&json!({"image": image, "ok": passed, "checks": checks}));
}

fn print_table(rows: &[Row]) {
    let mut lines = vec![["CHECK", "RESULT", "DETAIL"].map(str::to_owned)];
    for row in rows {
        let words: Vec<_> = row.message().split_whitespace().collect();
        lines.push([row.check.clone(), row.result().to_owned(), words.join(" ")]);
        if let Some(fix) = row.fix() {
            lines.push([String::new(), String::new(), format!("fix: {fix}")]);
        }
    }
    display::table(lines);
}
