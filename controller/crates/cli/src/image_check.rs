//! `image check`. It makes real calls in a throwaway sandbox, and demands the right answer of each.

use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        CallRequest, CreateRequest, ListToolsRequest, RemoveRequest, ToolResult,
        call_response::Event,
    },
};
use serde_json::{Value, json};

use super::{args::OutputOptions, display, images, sandboxes};

/// The checks' files go in this directory of the workspace, so that a workspace that cannot be written fails.
const DIRECTORY: &str = "sandboxctl-check";
const NOTEBOOK: &str = r#"{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}"#;
/// What a shell prints, as part of a command's output, when the profile's `init` fails.
const INIT_FAILED: &str = "init ended with status";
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
    /// `None` if it was not tried.
    outcome: Option<Result<()>>,
    detail: String,
}

struct Checker<'a> {
    client: &'a Client,
    sandbox: String,
    rows: Vec<Row>,
}

/// Exits with 0 if all passed, and 1 if not. A failure means that nothing could be checked.
pub(super) async fn check(
    client: &Client,
    backends: &Backends,
    image: String,
    profile: Option<String>,
    listing: OutputOptions,
) -> Result<u8> {
    let languages = images::builder(backends).await?.languages(&image).await?;
    let request = CreateRequest {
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
            view: sandboxd_proto::controller::View::All.into(),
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
    checker.workspace().await;
    for server in &sandbox.language_servers {
        checker.language(&server.name, &server.extensions).await;
    }
    let text = format!("{DIRECTORY}/file.txt");
    for (tool, input, expected, fix) in [
        (
            "run_code",
            json!({"code": "console.log(6 * 7)"}),
            "42",
            "run `sandboxctl doctor`",
        ),
        (
            "markitdown",
            json!({"files_url": [text]}),
            "second é",
            "install markitdown",
        ),
        (
            "computer",
            json!({"action": "move", "x": 1, "y": 1}),
            "Done",
            "install Xvfb",
        ),
        ("computer_screenshot", json!({}), "pixels", "install Xvfb"),
    ] {
        if tools.iter().any(|own| own.name == tool) {
            checker.expect(tool, input, expected, fix).await;
        }
    }
    for tool in tools.into_iter().filter(|tool| tool.name != "lsp") {
        if checker.rows.iter().all(|row| row.check != tool.name) {
            checker.rows.push(Row {
                check: tool.name,
                outcome: None,
                detail: "it needs an outside service, or nothing of the image".into(),
            });
        }
    }
    client
        .sandboxes()
        .remove(RemoveRequest {
            sandbox: sandbox.id,
            force: false,
        })
        .await?;
    let passed = !checker
        .rows
        .iter()
        .any(|row| matches!(row.outcome, Some(Err(_))));
    print(&image, passed, checker.rows, listing);
    Ok(u8::from(!passed))
}

impl Checker<'_> {
    async fn workspace(&mut self) {
        const SHELL_FIX: &str = "install bash, or at least sh, and check the profile's init";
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
        let script = r#"for place in "$HOME" /tmp; do : >"$place/.sandboxctl-check" || exit; done; echo $((6 * 7))"#;
        let result = self
            .expect(
                "bash",
                json!({"command": script}),
                "42\n",
                "install bash, or at least sh, and let the image's USER write to its HOME and /tmp",
            )
            .await;
        if result.text.contains(INIT_FAILED)
            && let Some(row) = self.rows.last_mut()
        {
            row.outcome = Some(Err(Reason::Setup
                .because(result.text.trim())
                .hint("mend the profile's init, or add what it needs to the image")));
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
            Err(failure) => self.rows.push(Row {
                check: "process".into(),
                outcome: Some(Err(failure.hint(SHELL_FIX))),
                detail: String::new(),
            }),
        }
        self.expect(
            "todo_write",
            json!({"todos": [{"content": "check", "status": "completed"}]}),
            "",
            "run `sandboxctl doctor`",
        )
        .await;
    }

    async fn language(&mut self, name: &str, extensions: &[String]) {
        let extension =
            |files: &[(&str, &str)]| files.last()?.0.rsplit('.').next().map(str::to_owned);
        let known = PROJECTS.iter().find(|(_, files)| {
            extension(files).is_some_and(|extension| extensions.contains(&extension))
        });
        // Of another language, all that is known is that this is not valid in it.
        let nonsense = format!("main.{}", extensions.first().map_or("", String::as_str));
        let files = known.map_or(vec![(nonsense.as_str(), "\n}{ )( \"\n")], |(_, files)| {
            files.to_vec()
        });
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
            Ok(result) => first_error(&result, known.is_some()).ok_or_else(|| {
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
            Ok(detail) => Row {
                check,
                outcome: Some(Ok(())),
                detail,
            },
            Err(failure) => Row {
                check,
                outcome: Some(Err(failure)),
                detail: String::new(),
            },
        });
    }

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
                let failure = |error: sandboxd_proto::controller::ToolError| Failure {
                    reason: Reason::from_name(&error.reason).unwrap_or(Reason::Internal),
                    message: error.message,
                    hint: error.hint,
                };
                return result.error.take().map(failure).map_or(Ok(result), Err);
            }
        }
        Err(Reason::Unavailable.because("the controller stopped"))
    }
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

fn print(image: &str, passed: bool, rows: Vec<Row>, listing: OutputOptions) {
    let cells = |Row {
                     check,
                     outcome,
                     detail,
                 }: Row| match outcome {
        None => [check, "skipped".into(), detail, String::new()],
        Some(Ok(())) => [check, "ok".into(), detail, String::new()],
        Some(Err(failure)) => [
            check,
            "failed".into(),
            failure.message,
            failure.hint.unwrap_or_default(),
        ],
    };
    if listing.json {
        let object = |[check, result, detail, fix]: [String; 4]| json!({"check": check, "result": result, "detail": detail, "fix": Some(fix).filter(|fix| !fix.is_empty())});
        return display::json(
            &json!({"image": image, "ok": passed, "checks": Value::from_iter(rows.into_iter().map(cells).map(object))}),
        );
    }
    let lines = |[check, result, detail, fix]: [String; 4]| {
        let fix = (!fix.is_empty()).then(|| [String::new(), String::new(), format!("fix: {fix}")]);
        [[
            check,
            result,
            detail.split_whitespace().collect::<Vec<_>>().join(" "),
        ]]
        .into_iter()
        .chain(fix)
    };
    display::table(
        [["CHECK", "RESULT", "DETAIL"].map(str::to_owned)]
            .into_iter()
            .chain(rows.into_iter().map(cells).flat_map(lines)),
    );
}
