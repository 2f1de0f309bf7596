//! Idempotency: a repeated request takes effect once.

use std::{collections::BTreeSet, thread};

use sandboxd_tests::{Rig, Target, eventually, host};
use serde_json::json;

#[test]
fn if_absent_refuses_a_sandbox_that_lacks_what_its_options_ask_for() {
    let rig = Rig::default();
    let directory = rig.directory(&[("file", "")]).display().to_string();
    let create = |options: &[&str]| {
        rig.run(&[&["create", "--name", "one", "--if-absent"], options].concat())
    };
    let options = [
        "--mode",
        "allow_all",
        "--env",
        "A=1",
        "--workdir",
        "sub/",
        "--allow-host",
        "example.com",
    ];
    let id = create(&options).ok();

    assert_eq!(create(&options).ok(), id);
    assert_eq!(create(&[]).ok(), id);
    for other in [
        ["--mode", "read_only"],
        ["--toolchain", "go"],
        ["--mount", &directory],
        ["--env", "A=2"],
        ["--workdir", "other"],
        ["--pids", "100"],
        ["--disk", "1GiB"],
        ["--allow-host", "example.org"],
    ] {
        create(&other).refused(1, &[&format!("differs in {}", other[0])]);
    }
}

#[test]
fn creates_with_one_name_or_one_key_make_one_sandbox_even_at_once() {
    let rig = Rig::default();
    let project = rig.directory(&[("file", "first")]).display().to_string();
    for options in [
        &["--name", "one", "--if-absent"][..],
        &["--idempotency-key", "key"],
    ] {
        let create = || {
            let id = rig
                .run(&[&["create", "--copy", &project], options].concat())
                .ok();
            assert_eq!(rig.run(&["exec", id.trim(), "cat", "file"]).ok(), "first");
            id
        };
        let ids: BTreeSet<_> = thread::scope(|scope| {
            [0; 8]
                .map(|_| scope.spawn(create))
                .map(|thread| thread.join().unwrap())
        })
        .into();
        host::kill(rig.controller_pid());
        assert_eq!(ids, [create()].into());
    }
    rig.run(&["exec", "one", "rm", "file"]).ok();
    rig.run(&["create", "--copy", &project, "--name", "one", "--if-absent"])
        .ok();
    assert_eq!(rig.run(&["exec", "one", "ls"]).ok(), "");
    rig.configure("profile.other = {}");
    rig.run(&[
        "create",
        "--name",
        "one",
        "--if-absent",
        "--profile",
        "other",
    ])
    .refused(1, &["of another profile"]);
    rig.run(&["create", "--idempotency-key", "key"])
        .refused(2, &["used for another request"]);
    let all = rig.run(&["ls", "--json"]).json();
    assert_eq!(all.as_array().unwrap().len(), 2);
    rig.run(&["rm", all[1]["id"].as_str().unwrap()]).ok();
    rig.run(&["create", "--copy", &project, "--idempotency-key", "key"])
        .refused(1, &["since been removed"]);
}

#[test]
fn a_call_with_a_key_runs_once_whatever_becomes_of_its_caller_or_the_controller() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    let script = "command=echo >>runs; until [ -e go ]; do sleep 0.02; done; rm go; echo done";
    let call = |key| {
        [
            "call",
            "--json",
            "--idempotency-key",
            key,
            &sandbox.id,
            "bash",
            script,
        ]
    };
    let abandon = |key, runs: usize| {
        let mut first = rig.command(&call(key)).spawn().unwrap();
        eventually("it runs", || sandbox.sh("cat runs || :").len() == runs);
        first.kill().and_then(|()| first.wait()).unwrap();
    };
    abandon("a", 1);
    sandbox.sh("touch go");
    let result = rig.run(&call("a")).json();
    assert!(
        result["text"] == "done\n" && rig.run(&call("a")).json() == result,
        "{result}"
    );
    rig.run(&["call", "--idempotency-key", "a", &sandbox.id, "ls"])
        .refused(2, &["used for another request"]);

    abandon("b", 2);
    host::kill(rig.controller_pid());
    assert_eq!(
        rig.run(&call("b")).json()["error"]["reason"],
        "outcome_unknown"
    );

    abandon("c", 3);
    let log = rig.run(&["log", "--json"]).json();
    let running = log
        .as_array()
        .unwrap()
        .iter()
        .rfind(|entry| entry["tool"] == "bash")
        .unwrap();
    rig.run(&["cancel", running["call_id"].as_str().unwrap()])
        .ok();
    assert_eq!(rig.run(&call("c")).json()["error"]["reason"], "cancelled");
    assert_eq!(sandbox.sh("cat runs").len(), 3);
}

#[test]
fn a_call_that_waits_for_approval_outlasts_the_controller_unless_it_has_changed() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &[]);
    let rig = &sandbox.rig;
    rig.run_with_input(&["secret", "set", "KEY"], b"made-up-value")
        .ok();
    sandbox.put(&[("file", "old\n")]);
    let ask = |input: &[&str]| {
        let result = rig
            .run(&[&["call", "--json", "--no-wait", &sandbox.id], input].concat())
            .json();
        result["call_id"].as_str().unwrap().to_owned()
    };
    let same = ask(&["bash", "command=echo ran >>runs; exit 3"]);
    let changed = ask(&["write", "path=file", "content=new"]);
    let redacted = ask(&["bash", "command=echo made-up-value >>runs"]);
    let mut waiting = rig
        .command(&["call", &sandbox.id, "bash", "command=date"])
        .spawn()
        .unwrap();
    eventually("all wait", || {
        rig.run(&["approvals", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len()
            == 4
    });
    sandbox.put(&[("file", "other\n")]);
    rig.run(&["update", &sandbox.id, "--mode", "allow_all"])
        .ok();

    rig.run(&["stop"]).ok();
    waiting.wait().unwrap();
    assert_eq!(
        rig.run(&["approvals", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
    rig.run(&["pause", &sandbox.id]).ok();
    host::kill(rig.controller_pid());
    rig.run(&["resume", &sandbox.id]).ok();
    eventually("they ask again", || {
        rig.run(&["approvals", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len()
            == 2
    });
    host::kill(rig.controller_pid());
    rig.run(&["approve", &same]).ok();

    assert!(
        sandbox
            .text("read_tool_result", json!({"call_id": same}))
            .contains("exit code 3")
    );
    rig.run(&["result", &changed])
        .refused(1, &["has changed since"]);
    rig.run(&["result", &redacted]).refused(1, &["did not run"]);
    assert_eq!(sandbox.sh("cat runs file"), "ran\nother\n");
}

#[test]
fn only_so_many_calls_of_a_sandbox_wait_for_approval() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &[]);
    let ask = || {
        sandbox
            .rig
            .run(&["call", "--no-wait", &sandbox.id, "bash", "command=date"])
    };
    assert!((0..128).all(|_| ask().code == 3));
    ask().refused(1, &["already waits for approval"]);
}
