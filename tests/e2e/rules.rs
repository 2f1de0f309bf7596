//! Rules, through the real binary. The `policy` crate tests what each rule matches.

use sandboxd_tests::{Rig, Sandbox, Target, Terminal};
use serde_json::{Value, json};

const PROFILE: &str = r#"
[profile.default.git]
repos = ["acme/*"]
[profile.default.permissions]
allow = ["bash(echo *)", "edit(src/**)", "git_push(acme/*:agent/*)"]
ask = ["read(notes)"]
deny = ["bash(rm *)", "read(**/.env)", "git_clone(acme/closed)"]
"#;

fn sandbox() -> Sandbox {
    let rig = Rig::default();
    rig.configure(PROFILE);
    Target::Local.sandbox_in(rig, &[])
}

fn call(sandbox: &Sandbox, tool: &str, input: Value) -> Value {
    sandbox.call_without_waiting(tool, input).json()
}

#[test]
fn policy_check_explains_and_runs_nothing() {
    let rig = Rig::default();
    rig.configure(PROFILE);
    for (arguments, decision, why) in [
        (
            &["bash", "command=echo a && echo b"][..],
            "allow",
            "allowed by bash(echo *)",
        ),
        (
            &["bash", "command=echo a; touch b"],
            "ask",
            "no allow rule matches `touch b`, and commands need approval in mode default",
        ),
        (
            &["bash", "command=echo a >b"],
            "ask",
            "a redirection to or from a file",
        ),
        (
            &["--mode", "allow_all", "bash", "command=A=1 rm b"],
            "deny",
            "the deny rule bash(rm *)",
        ),
        (
            &["--mode", "read_only", "write", "path=a", "content="],
            "deny",
            "mode read_only",
        ),
        (
            &["read", r#"{"path": "a/../.env"}"#],
            "deny",
            "read(**/.env)",
        ),
        (
            &["git_push", "repo=ACME/app.git", "branch=agent/a/b"],
            "allow",
            "git_push(acme/*:agent/*)",
        ),
        (
            &["git_push", "repo=acme/app", "branch=main"],
            "ask",
            "no allow rule matches",
        ),
        (
            &["git_fetch", "repo=Acme/Closed"],
            "deny",
            "git_clone(acme/closed)",
        ),
        (
            &["git_clone", "repo=other/app"],
            "deny",
            "not among the profile's repos",
        ),
    ] {
        let answer = rig
            .run(&[&["policy", "check", "--json"], arguments].concat())
            .json();
        assert!(
            answer["decision"] == decision && answer["reason"].as_str().unwrap().contains(why),
            "{arguments:?}: {answer}"
        );
    }
    assert_eq!(
        rig.run(&["policy", "check", "ls"]).ok(),
        "allow: mode default allows read-only calls\n"
    );
    assert_eq!(rig.run(&["log", "--json"]).json(), json!([]));
}

#[test]
fn a_rule_that_is_malformed_or_names_no_tool_is_a_setup_error() {
    let rig = Rig::default();
    for (rule, problem) in [
        ("Bash(ls)", "write `bash`"),
        ("bash(ls", "does not end in `)`"),
        ("bash(a && b)", "a rule for each command"),
        ("git_push(main)", "OWNER/NAME"),
    ] {
        rig.configure(&format!(
            "[profile.default.permissions]\ndeny = [\n  'ls',\n  '{rule}',\n]"
        ));
        for command in [&["create"][..], &["tools"], &["policy", "check", "ls"]] {
            rig.run(command)
                .refused(2, &[rule, problem, "config.toml:4\n"]);
        }
    }
}

#[test]
fn a_file_that_may_not_be_read_cannot_be_reached_by_a_link_a_search_or_an_edit() {
    let sandbox = sandbox();
    sandbox.sh("mkdir -p src notes; echo word >src/.env; echo word >notes/a; echo word >open; ln -s src/.env alias; ln -s notes shortcut; ln -s /tmp/out src/out");
    for (tool, input, status) in [
        ("read", json!({"path": "alias"}), "denied"),
        (
            "grep",
            json!({"pattern": "word", "path": "src/.env"}),
            "denied",
        ),
        (
            "edit",
            json!({"path": "src/.env", "old_string": "word", "new_string": "x"}),
            "denied",
        ),
        ("read", json!({"path": "shortcut/a"}), "pending"),
        (
            "write",
            json!({"path": "src/out", "content": ""}),
            "pending",
        ),
        ("write", json!({"path": "src/new", "content": ""}), "ok"),
    ] {
        assert_eq!(
            call(&sandbox, tool, input.clone())["status"],
            status,
            "{tool} {input}"
        );
    }
    let found = sandbox.text("grep", json!({"pattern": "word"}));
    assert!(
        found.starts_with("open:1:word\n[Not searched: 2 withheld by a rule"),
        "{found}"
    );
    assert!(
        !sandbox
            .text("grep", json!({"pattern": "word", "glob": "shortcut/*"}))
            .contains(":word")
    );
    let id = call(
        &sandbox,
        "grep",
        json!({"pattern": "word", "path": "notes"}),
    )["call_id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        sandbox
            .rig
            .run(&["approve", "--always", &id])
            .stderr
            .contains("No rule was added: it matches the ask rule read(notes)")
    );
    assert_eq!(sandbox.rig.run(&["result", &id]).ok(), "notes/a:1:word\n");
}

#[test]
fn always_adds_the_narrowest_rule_to_one_sandbox_and_the_history_says_who_decided() {
    let sandbox = sandbox();
    let rig = &sandbox.rig;
    let status =
        |command: &str| call(&sandbox, "bash", json!({"command": command}))["status"].clone();
    let mut terminal = Terminal::run(
        rig,
        &["call", &sandbox.id, "bash", "command=echo a; touch 'b c'"],
    );
    assert!(
        terminal
            .expect("Allow?")
            .contains("from now on: bash(touch 'b c')")
    );
    terminal.send("a\r");
    assert_eq!(terminal.exit_code(), 0);
    rig.run(&["stop"]).ok();

    assert_eq!(
        ["touch \"b c\"", "touch b c", "rm b"].map(status),
        ["ok", "pending", "denied"]
    );
    let other = rig.run(&["create"]).ok();
    assert!(
        rig.run(&[
            "policy",
            "check",
            "--sandbox",
            other.trim(),
            "bash",
            "command=touch 'b c'"
        ])
        .ok()
        .starts_with("ask")
    );

    rig.run(&["update", &sandbox.id, "--mode", "read_only"])
        .ok();
    assert_eq!(
        (status("touch d"), &sandbox.facts()["mode"]),
        (json!("denied"), &json!("read_only"))
    );
    let log = rig.run(&["log", "--json", &sandbox.id]).json();
    let line = |entry: &Value| {
        ["tool", "decision", "decided_by", "rule"]
            .map(|key| entry[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    let expected = [
        "create allow operator -",
        "bash ask operator mode default",
        "update allow operator -",
        "bash allow policy bash(touch 'b c')",
        "bash ask - mode default",
        "bash deny policy bash(rm *)",
        "update allow operator -",
        "bash deny policy mode read_only",
    ];
    assert_eq!(
        log.as_array().unwrap().iter().map(line).collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn ls_needs_no_rule_unless_it_reaches_a_restricted_path() {
    let sandbox = sandbox();
    sandbox.sh("mkdir -p src notes; touch notes/plan; ln -s notes shortcut");
    let status =
        |command: &str| call(&sandbox, "bash", json!({"command": command}))["status"].clone();
    assert_eq!(
        ["ls", "cd src && ls -la | head; pwd"].map(status),
        ["ok"; 2]
    );
    assert_eq!(
        ["ls notes", "ls shortcut", "cd shortcut; ls", "ls -R"].map(status),
        ["pending"; 4]
    );
    let elsewhere = json!({"command": "ls", "cwd": "shortcut"});
    assert_eq!(call(&sandbox, "bash", elsewhere)["status"], "pending");
}

#[test]
fn an_operator_adds_and_removes_rules() {
    let sandbox = sandbox();
    let update = |options: &[&str]| {
        sandbox
            .rig
            .run(&[&["update", &sandbox.id], options].concat())
    };
    let statuses = || {
        ["date", "id", "echo a"]
            .map(|command| call(&sandbox, "bash", json!({"command": command}))["status"].clone())
    };
    update(&[
        "--allow",
        "bash(date)",
        "--deny",
        "bash(id *)",
        "--ask",
        "bash(echo a)",
    ])
    .ok();
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(statuses(), ["ok", "denied", "pending"]);

    update(&["--allow", "bash(id)", "--deny", "Bash"]).refused(2, &["write `bash`"]);
    update(&["--remove-rule", "bash(rm *)"]).refused(1, &["edit the profile"]);
    update(&[
        "--remove-rule",
        "bash(id *)",
        "--remove-rule",
        "bash(echo a)",
    ])
    .ok();
    assert_eq!(statuses(), ["ok", "pending", "ok"]);

    update(&["--deny", "bash(rm *)"]).ok();
    update(&["--remove-rule", "bash(rm *)"]).ok();
    assert_eq!(
        call(&sandbox, "bash", json!({"command": "rm a"}))["status"],
        "denied"
    );
}

#[test]
fn a_program_that_the_workspace_could_replace_needs_a_rule() {
    for path in [
        "PATH=/workspace/.venv/bin:$PATH",
        "PATH=node_modules/.bin:$PATH",
    ] {
        let sandbox = Target::Local.sandbox_in(Rig::default(), &["--env", path]);
        let status =
            |command: &str| call(&sandbox, "bash", json!({"command": command}))["status"].clone();
        assert_eq!(
            ["pwd", "ls", "echo a | wc"].map(status),
            ["ok", "pending", "pending"]
        );
    }
}

#[test]
fn the_log_has_filters_and_a_tail() {
    let sandbox = sandbox();
    for command in ["echo 1", "rm 2", "echo 3", "rm 4"] {
        call(&sandbox, "bash", json!({"command": command}));
    }
    sandbox.text("ls", json!({}));
    let summaries = |options: &str| {
        let arguments = Vec::from_iter(["log", "--json"].into_iter().chain(options.split(' ')));
        let log = sandbox.rig.run(&arguments).json();
        let entries = log.as_array().unwrap().iter();
        Vec::from_iter(entries.map(|entry| entry["summary"].as_str().unwrap().to_owned()))
    };
    assert_eq!(summaries("--status denied --since 1h"), ["rm 2", "rm 4"]);
    assert_eq!(
        summaries("--tool bash,edit -n 3"),
        ["rm 2", "echo 3", "rm 4"]
    );
    assert_eq!(summaries("--tool bash --status ok --tail 1"), ["echo 3"]);
    std::thread::sleep(std::time::Duration::from_millis(1100));
    assert_eq!(summaries("--since 1s"), [""; 0]);
}
