//! The Rust library, in this process. Its page's examples are run as doc tests.

use std::{
    error::Error,
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use sandboxctl::{
    CallOptions, CommandHost, DeclaredTools, DynamicToolProvider, FunctionTool, Mode, Reason,
    ToolExposure, Tools, ToolsBuildError, ToolsBuilder, WebSearch, WorkspaceTools, tool,
};
use sandboxd_tests::{Rig, Service, loopback::Response};
use serde_json::{Value, json};

/// Divides.
#[tool(safety = "read")]
fn divide(
    /// What is divided.
    a: i64,
    by: Option<i64>,
) -> Result<i64, String> {
    assert!(by != Some(13), "unlucky");
    a.checked_div(by.unwrap_or(1))
        .ok_or("cannot divide by 0".into())
}

fn named(name: &str) -> FunctionTool {
    FunctionTool::with_schema(name, "Echoes.", json!({"type": "object"}), |input| async {
        Ok::<Value, String>(input)
    })
}

async fn names(tools: &Tools) -> Vec<String> {
    let all = tools
        .definitions()
        .await
        .unwrap()
        .into_iter()
        .map(|tool| tool.name);
    all.filter(|name| !["read_tool_result", "todo_write"].contains(&&**name))
        .collect()
}

async fn reason(tools: &Tools, tool: &str, input: Value) -> Option<Reason> {
    tools
        .call(tool, input)
        .await
        .unwrap()
        .error
        .map(|error| error.reason)
}

fn direct() -> ToolsBuilder {
    Tools::builder()
        .without_defaults()
        .exposure(ToolExposure::DirectOnly)
}

#[test]
fn each_mistake_has_its_error() {
    use ToolsBuildError::*;
    let builder = Tools::builder;
    let declared = || {
        DeclaredTools::parse("[tool.a]\ntype = 'function'\ndescription = 'A.'\ncommand = 'cat'")
            .unwrap()
    };
    for (wrong, expected) in [
        (
            builder().tool(named("a")).add(named("a")),
            DuplicateName("a".into()),
        ),
        (
            builder().tool(named("a")).add(declared()),
            DuplicateName("a".into()),
        ),
        (builder().tool(named("bash")), BuiltInName("bash".into())),
        (
            builder().tool(named("run_code")),
            ReservedName("run_code".into()),
        ),
        (builder().tool(named("")), EmptyName),
        (builder().tool(named("a b")), InvalidName("a b".into())),
        (
            builder()
                .add(WorkspaceTools::new("a"))
                .add(WorkspaceTools::new("b")),
            DuplicateSource("workspace".into()),
        ),
        (builder().add(WorkspaceTools::new("")), EmptyDirectory),
        (builder().working_directory(""), EmptyDirectory),
        (builder().default_shell(" "), EmptyShell),
    ] {
        assert_eq!(wrong.build().unwrap_err(), expected);
    }
    assert!(
        builder()
            .tool(divide())
            .deny("divde")
            .build()
            .unwrap_err()
            .to_string()
            .contains("names no tool")
    );
}

#[tokio::test]
async fn by_default_a_model_gets_run_code_and_what_would_ask_is_denied() {
    let tools = Tools::builder()
        .tool(divide())
        .tool_with_exposure(named("own"), ToolExposure::Hidden)
        .allow("own")
        .build()
        .unwrap();
    let definitions = tools.definitions().await.unwrap();
    let signatures = &definitions.last().unwrap().description;

    assert_eq!(names(&tools).await, ["run_code"]);
    assert!(
        signatures.contains(
            "divide(input: { /** What is divided. */ a: number; by?: number }): Promise<number>;"
        ),
        "{signatures}"
    );
    assert!(
        signatures.contains("\nbash(")
            && signatures.contains("\nweb_search(")
            && !signatures.contains("\nown(")
    );
    let code = "console.log(await tools.divide({a: 6, by: 3}), await tools.bash({command: 'date'}).catch(error => error.reason))";
    assert_eq!(
        tools
            .call("run_code", json!({"code": code}))
            .await
            .unwrap()
            .text,
        "2 denied\n"
    );
    assert_eq!(
        reason(&tools, "own", json!({})).await,
        Some(Reason::NotFound)
    );
    let as_host = CallOptions {
        as_host: true,
        ..Default::default()
    };
    assert_eq!(
        tools
            .call_with("own", json!(r#"{"a": 1}"#), as_host)
            .await
            .unwrap()
            .data["result"],
        json!({"a": 1})
    );

    let tools = tools
        .into_builder()
        .without_defaults()
        .exposure(ToolExposure::DirectOnly)
        .build()
        .unwrap();
    assert_eq!(names(&tools).await, ["divide"]);
    for (input, expected) in [
        (json!({"a": 1, "by": 0}), Reason::ToolFailed),
        (json!({"a": 1, "by": 13}), Reason::ToolFailed),
        (json!({"a": "one"}), Reason::InvalidInput),
    ] {
        assert_eq!(reason(&tools, "divide", input).await, Some(expected));
    }
}

#[tokio::test]
async fn a_directory_is_mounted_and_the_callback_decides() {
    let rig = Rig::default();
    let directory = rig.directory(&[("sub/a.txt", "made-up-key")]);
    let state = rig.root.join("state");
    let tools = direct()
        .add(WorkspaceTools::new(&directory))
        .working_directory("sub")
        .default_shell("sh")
        .process_environment([("WHO", "Zoë")])
        .secret("KEY", "made-up-key")
        .state_directory(&state)
        .on_approval(|approval| async move { !approval.detail.contains("rm ") })
        .build()
        .unwrap();

    let output = tools
        .call(
            "bash",
            json!({"command": "echo $WHO $PWD ${0##*/} $CARGO >b.txt; cat a.txt"}),
        )
        .await
        .unwrap();

    assert_eq!(
        (
            &*output.text,
            &*fs::read_to_string(directory.join("sub/b.txt")).unwrap()
        ),
        (
            "[redacted]",
            &*format!("Zoë {}/sub sh\n", directory.display())
        )
    );
    assert_eq!(
        reason(&tools, "bash", json!({"command": "rm a.txt"})).await,
        Some(Reason::Denied)
    );
    tools.close().await.unwrap();
    assert!(
        directory.join("sub/a.txt").exists()
            && !state.join("secrets").exists()
            && fs::read_dir(state.join("sandboxes")).unwrap().count() == 0
    );
}

#[derive(Default)]
struct Growing {
    count: AtomicU64,
    asked: AtomicU64,
}

#[sandboxctl::async_trait]
impl DynamicToolProvider for Growing {
    async fn tools(&self) -> Result<Vec<FunctionTool>, Box<dyn Error + Send + Sync>> {
        self.asked.fetch_add(1, Ordering::SeqCst);
        Ok((0..self.count.load(Ordering::SeqCst))
            .map(|number| named(&format!("t{number}")))
            .chain([named("bash")])
            .collect())
    }

    fn revision(&self) -> Option<u64> {
        Some(self.count.load(Ordering::SeqCst))
    }
}

#[tokio::test]
async fn a_provider_is_followed_and_cannot_take_a_name() {
    let provider = Arc::new(Growing::default());
    let tools = direct()
        .shared_provider(provider.clone())
        .mode(Mode::AllowAll)
        .deny("t1")
        .build()
        .unwrap();
    assert!(names(&tools).await.is_empty());
    provider.count.store(2, Ordering::SeqCst);
    assert_eq!(names(&tools).await, ["t0", "t1"]);
    assert_eq!(
        [
            reason(&tools, "t0", json!({})).await,
            reason(&tools, "t1", json!({})).await
        ],
        [None, Some(Reason::Denied)]
    );
    assert_eq!(provider.asked.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn services_go_through_the_given_client_and_cells_to_the_given_host() {
    let page = r#"<div id="links"><div class="web-result"><h2><a class="result__a" href="https://example.com/a">Found</a></h2></div></div>"#;
    let service = Service::new(move |_, _| Response::new(200, "text/html", page));
    let rig = Rig::default();
    let engine = rig.root.join("sandboxd");
    let mark = rig.root.join("ran");
    rig.run(&["daemon", "export", engine.to_str().unwrap()])
        .ok();
    #[allow(deprecated, reason = "there is only one provider")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let tools = Tools::builder()
        .workspace(false)
        .web_search(WebSearch::from(true).base_url(&service.url))
        .add(
            DeclaredTools::parse(&format!(
                "[tool.get]\ntype = 'http'\ndescription = 'Gets.'\nurl = '{}'",
                service.url
            ))
            .unwrap(),
        )
        .remote_http_client(
            reqwest::Client::builder()
                .no_proxy()
                .user_agent("mine")
                .build()
                .unwrap(),
        )
        .code_mode_host(CommandHost::new([
            "sh",
            "-c",
            r#"touch "$1"; exec "$0" cell"#,
            engine.to_str().unwrap(),
            mark.to_str().unwrap(),
        ]))
        .mode(Mode::AllowAll)
        .build()
        .unwrap();

    let code =
        "await tools.get(); console.log((await tools.web_search({query: 'a'})).results[0].title)";
    let text = tools
        .call("run_code", json!({"code": code}))
        .await
        .unwrap()
        .text;

    assert!(text.contains("\nFound\n") && mark.exists(), "{text}");
    assert_eq!(service.seen()[0].header("user-agent"), "mine");
}

#[tokio::test]
async fn a_profile_gives_the_same_tools_as_in_the_controller() {
    let rig = Rig::default();
    rig.configure("[profile.a]\ntools = ['t']\nweb.fetch = true\ncode_mode = true\n[tool.t]\ntype = 'file'\ndescription = 'T.'\npath = 'a'");
    let tools = ToolsBuilder::from_profile(rig.home().join("config.toml"), "a")
        .unwrap()
        .build()
        .unwrap();
    let own = Value::from_iter(
        tools
            .definitions()
            .await
            .unwrap()
            .iter()
            .map(|tool| tool.to_openai()),
    );
    assert_eq!(
        own,
        rig.run(&["tools", "--profile", "a", "--format", "openai"])
            .json()
    );
}
