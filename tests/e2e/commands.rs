//! The command line's own behaviour: names, arguments, listings and errors.

use std::io::{BufRead, BufReader};

use sandboxd_tests::{Rig, Target};
use serde_json::json;

#[test]
fn a_sandbox_goes_by_its_id_its_name_or_a_unique_prefix() {
    let rig = Rig::default();
    let id = rig.run(&["create", "--name", "web-one"]).ok();
    rig.run(&["create", "--name", "web-two"]).ok();
    for name in [id.trim(), &id[..8], "web-one"] {
        assert_eq!(
            rig.run(&["inspect", "--json", name]).json()["id"],
            id.trim()
        );
    }
    rig.run(&["rm", "web-o"]).refused(1, &["no sandbox"]);
    rig.run(&["create", "--team", "other", "--name", &id[..7]])
        .ok();
    for short in ["", &id[..1], &id[..5], &id[..7]] {
        rig.run(&["rm", short]).refused(1, &["no sandbox"]);
    }
    rig.run(&["rm", "--team", "other", &id[..7]]).ok();
    rig.run(&["create", "--name", "web-one"])
        .refused(1, &["already a sandbox named web-one"]);
    rig.run(&["create", "--name", "../up"])
        .refused(2, &["cannot be the name"]);
    let listed = rig.run(&["ls", "--json"]).json();
    assert_eq!(
        [
            &listed[0]["name"],
            &listed[0]["backend"],
            &listed[0]["state"],
            &listed[1]["name"]
        ],
        ["web-one", "local", "running", "web-two"]
    );
    assert!(
        rig.run(&["ls"])
            .ok()
            .starts_with("ID            NAME     BACKEND  STATE    MODE")
    );
    rig.run(&["rm", "web-one", "missing", "web-two"])
        .refused(1, &["missing"]);
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
    assert!(rig.run(&["log", "web-one"]).ok().contains("removed"));
}

#[test]
fn values_are_typed_by_the_schema_and_wrong_input_is_explained() {
    let sandbox = Target::Local.sandbox();
    let call = |rest: &[&str]| sandbox.rig.run(&[&["call", &sandbox.id], rest].concat());
    call(&["write", "path=5", "content=true\n5\na=b\n"]).ok();
    assert_eq!(
        call(&["grep", "pattern=5", "path=5", "context=1", "literal=true"]).ok(),
        "5-1-true\n5:2:5\n5-3-a=b\n"
    );
    assert_eq!(
        call(&["read", r#"{"path": "5", "offset": 3, "limit": null}"#]).ok(),
        "     3\ta=b\n"
    );
    let marked = sandbox.rig.run_with_input(
        &["call", &sandbox.id, "ls", "-"],
        "\u{feff}{}\r\n".as_bytes(),
    );
    assert_eq!(marked.ok(), "5  (11 bytes)\n");
    call(&["read", "paht=5"]).refused(
        1,
        &[
            "unknown field `paht`",
            "did you mean `path`?",
            "path, offset?, limit?",
        ],
    );
    call(&["read"]).refused(1, &["missing field `path`"]);
    call(&["read", "path=5", "limit=many"]).refused(1, &["`limit`", "whole number"]);
    call(&["read", "{oops"]).refused(1, &["not JSON"]);
    call(&["raed", "path=5"]).refused(1, &["no tool \"raed\"", "the tools are: bash"]);
    call(&["bash", "command=ls", "-l"]).refused(2, &["-l"]);
    call(&["bash", "command=echo", "word"]).refused(2, &["NAME=VALUE"]);
    assert_eq!(call(&["bash", "command=exit 3"]).ok(), "[exit code 3]\n");
    sandbox.failure(
        "write",
        json!({"path": "large", "content": "x".repeat(17 << 20)}),
        "limit_exceeded",
    );
}

#[test]
fn a_file_too_large_to_edit_is_refused_and_can_still_be_read() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh("seq 100000 >large; truncate -s 100G large");
    sandbox.failure(
        "edit",
        json!({"path": "large", "old_string": "a", "new_string": "b"}),
        "limit_exceeded",
    );
    assert_eq!(
        sandbox.text("read", json!({"path": "large", "limit": 1})),
        "     1\t1\n[Lines 1 to 1. Read on with offset 2]"
    );
    let target = sandbox.rig.root.join("copy");
    sandbox
        .rig
        .run(&[
            "cp",
            &format!("{}:large", sandbox.id),
            target.to_str().unwrap(),
        ])
        .refused(1, &["larger than"]);
    assert!(!sandbox.rig.root.read_dir().unwrap().any(|entry| {
        ["copy", ".sandboxd"].iter().any(|name| {
            entry
                .as_ref()
                .unwrap()
                .file_name()
                .to_string_lossy()
                .starts_with(name)
        })
    }));
}

#[test]
fn tools_are_listed_in_each_format() {
    let rig = Rig::default();
    let mcp = rig.run(&["tools", "--format", "mcp"]).json();
    let names: Vec<_> = mcp
        .as_array()
        .unwrap()
        .iter()
        .map(|tool| tool["name"].as_str().unwrap())
        .collect();
    assert_eq!(
        names,
        [
            "bash",
            "process",
            "read",
            "write",
            "edit",
            "ls",
            "glob",
            "grep",
            "notebook_edit",
            "read_tool_result",
            "todo_write"
        ]
    );
    let schema = &mcp[0]["inputSchema"];
    assert_eq!(
        (
            &schema["required"],
            &schema["properties"]["timeout_ms"]["default"]
        ),
        (&json!(["command"]), &json!(120_000))
    );
    assert_eq!(
        &rig.run(&["tools", "--format", "openai"]).json()[0]["function"]["parameters"],
        schema
    );
    assert_eq!(
        &rig.run(&["tools", "--format", "anthropic"]).json()[0]["input_schema"],
        schema
    );
    let table = rig.run(&["tools", "--tool", "process"]).ok();
    let action = table
        .lines()
        .find(|line| line.starts_with("action"))
        .unwrap();
    assert!(action.split_whitespace().collect::<Vec<_>>().starts_with(&[
        "action", "string", "yes", "list,", "read,", "write,", "kill"
    ]));
    rig.run(&["tools", "--tool", "missing"])
        .refused(1, &["the tools are"]);
}

#[test]
fn the_history_can_be_followed_and_the_task_list_read() {
    let sandbox = Target::Local.sandbox();
    let mut follow = sandbox
        .rig
        .command(&["log", "--follow", &sandbox.id])
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follow.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.nth(1).unwrap().contains("create"));
    let todos = json!([{"content": "plan\x1b[2J", "status": "completed"}, {"content": "do", "status": "in_progress"}]);
    sandbox.text("todo_write", json!({"todos": todos}));
    assert!(lines.any(|line| line.ends_with("1 of 2 completed -> stored [mode allow_all]")));
    follow.kill().and_then(|()| follow.wait()).unwrap();
    sandbox.failure(
        "todo_write",
        json!({"todos": [{"content": "do", "status": "soon"}]}),
        "invalid_input",
    );
    sandbox
        .exec(&["--env", "KEY=made-up-value"], &["true"])
        .ok();
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(
        sandbox.rig.run(&["todos", "--json", &sandbox.id]).json(),
        todos
    );
    assert_eq!(
        sandbox.rig.run(&["todos", &sandbox.id]).ok(),
        "STATUS       TASK\ncompleted    plan\\u{1b}[2J\nin_progress  do\n"
    );
    let log = sandbox.rig.run(&["log", "--json"]).json();
    assert_eq!(
        (
            &log[1]["arguments"]["todos"],
            &log[2]["status"],
            &log[3]["arguments"]["env"]
        ),
        (&todos, &json!("error"), &json!(["KEY"]))
    );
}

#[test]
fn doctor_says_what_works_and_how_to_mend_the_rest() {
    let mut rig = Rig::default();
    rig.env.push((
        "DOCKER_HOST",
        format!("unix://{}/absent.sock", rig.root.display()).into(),
    ));
    let ran = rig.run(&["doctor", "--json"]);
    let finding = |check: &str| {
        ran.json()
            .as_array()
            .unwrap()
            .iter()
            .find(|finding| finding["check"] == check)
            .unwrap()
            .clone()
    };
    assert_eq!(
        (ran.code, &finding("local")["ok"], &finding("docker")["ok"]),
        (0, &json!(true), &json!(false))
    );
    assert!(
        finding("docker")["fix"]
            .as_str()
            .unwrap()
            .contains("DOCKER_HOST")
    );
    rig.run(&["create", "--image", "any"])
        .refused(1, &["cannot reach the container engine", "absent.sock"]);
    rig.configure("[profile.default]\nsandbox = 3");
    rig.run(&["doctor"])
        .refused(1, &["no    configuration", "config.toml:2"]);
}

#[test]
fn the_completion_script_completes() {
    let rig = Rig::default();
    let script = rig.run(&["completions", "bash"]).ok()
        + "\nCOMP_WORDS=(sandboxctl appr); COMP_CWORD=1; _sandboxctl sandboxctl appr sandboxctl; echo ${COMPREPLY[@]}";
    let script = rig.directory(&[("script", &script)]).join("script");
    assert_eq!(
        rig.program("bash").arg(script).output().unwrap().stdout,
        b"approvals approve\n"
    );
}
