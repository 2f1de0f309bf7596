//! The bash and process tools.

use std::thread;

use sandboxd_tests::{Api, Sandbox, Target, eventually};
use serde_json::{Value, json};

with_a_shell!(
    a_background_child_does_not_hold_up_the_call,
    no_tail_and_no_status_is_lost_under_load,
    a_timeout_kills_the_whole_tree_and_no_other,
    each_call_is_a_fresh_shell_that_gets_its_script_whole,
    nothing_waits_for_a_person,
    orphans_are_reaped,
    a_background_process_takes_input_and_replays_output,
    a_terminal_keeps_its_state,
    a_command_cannot_take_the_daemon_with_it,
    a_cancelled_call_kills_its_tree,
);

fn process(sandbox: &Sandbox, id: &Value, mut input: Value) -> Value {
    input["process_id"] = id.clone();
    sandbox.call("process", input)
}

/// Reads a process's output until it contains `text`.
fn read_until(sandbox: &Sandbox, id: &Value, text: &str) {
    eventually(text, || {
        process(
            sandbox,
            id,
            json!({"action": "read", "cursor": 0, "wait_ms": 500}),
        )["text"]
            .as_str()
            .unwrap()
            .contains(text)
    });
}

fn a_background_child_does_not_hold_up_the_call(target: Target) {
    let sandbox = target.sandbox();
    for child in ["sleep 300", "yes"] {
        let result = sandbox.call(
            "bash",
            json!({"command": format!("{child} & echo word"), "timeout_ms": 60_000}),
        );
        assert_eq!(
            (&result["data"]["exit_code"], &result["data"]["timed_out"]),
            (&json!(0), &json!(false)),
            "{result}"
        );
        assert!(sandbox.whole_output(&result).contains("word"));
        let id = &result["data"]["process_id"];
        if child == "yes" {
            eventually("the spool overflows", || {
                process(&sandbox, id, json!({"action": "read", "cursor": 0}))["data"]["dropped_bytes"]
                    != 0
            });
        }
        assert_eq!(
            process(&sandbox, id, json!({"action": "kill"}))["data"]["running"],
            false
        );
    }
    if target != Target::Busybox {
        let result = sandbox.call("bash", json!({"command": "exec > >(tee log); echo hi"}));
        // Under load the `tee` may outlast the moment that it is given. Its output is then kept.
        if result["text"] != "hi\n" && !sandbox.whole_output(&result).contains("hi") {
            read_until(&sandbox, &result["data"]["process_id"], "hi\n");
        }
    }
    let result = sandbox.call(
        "bash",
        json!({"command": "(n=0; while :; do n=$((n+1)); echo tick $n; sleep 0.1; done) &"}),
    );
    read_until(&sandbox, &result["data"]["process_id"], "tick 9\n");
    assert_eq!(
        process(
            &sandbox,
            &result["data"]["process_id"],
            json!({"action": "read"})
        )["data"]["running"],
        true
    );
}

fn no_tail_and_no_status_is_lost_under_load(target: Target) {
    let sandbox = target.sandbox();
    sandbox.call(
        "bash",
        json!({"command": "while :; do (true &); sleep 0.01; done", "background": true}),
    );
    let quarter = || {
        let api = Api::connect(&sandbox.rig);
        for _ in 0..250 {
            let result = api.call(
                &sandbox.id,
                "bash",
                &json!({"command": "printf abc; exit 9"}),
            );
            assert!(
                result.text.starts_with("abc\n[exit code 9]"),
                "{}",
                result.text
            );
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(quarter);
        }
    });
    assert_eq!(sandbox.exec(&[], &["printf", "abc"]).ok(), "abc");
}

fn a_timeout_kills_the_whole_tree_and_no_other(target: Target) {
    let sandbox = target.sandbox();
    sandbox.bash("sleep 4321 &");
    let script =
        "echo partial; sh -c 'while :; do :; done' doomed & sh -c 'trap \"\" TERM; while :; do :; done' doomed &
                  (setsid sh -c 'while :; do sleep 1; done' doomed &); wait";
    let result = sandbox.call("bash", json!({"command": script, "timeout_ms": 3000}));
    assert_eq!(
        (
            &result["status"],
            &result["data"]["timed_out"],
            &result["data"]["exit_code"]
        ),
        (&json!("ok"), &json!(true), &json!(null))
    );
    let text = result["text"].as_str().unwrap();
    assert!(
        text.starts_with("partial\n") && text.contains("timed out"),
        "{text}"
    );
    let job = sandbox.call(
        "bash",
        json!({"command": "sleep 300 & echo hi", "background": true, "timeout_ms": 3000}),
    );
    read_until(
        &sandbox,
        &job["data"]["process_id"],
        "hi\n[ended: timed out]",
    );
    let left = sandbox.processes();
    assert!(
        left.contains("sleep 4321") && !left.contains("doomed"),
        "{left}"
    );
}

fn each_call_is_a_fresh_shell_that_gets_its_script_whole(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(
        sandbox.call(
            "bash",
            json!({"command": "set -e; cd /; X=1; false; echo no"})
        )["data"]["exit_code"],
        1
    );
    assert_eq!(
        sandbox.call("bash", json!({"command": "exit 7"}))["data"]["exit_code"],
        7
    );
    assert_eq!(
        sandbox.bash("echo $PWD$X"),
        format!(
            "{}\n",
            sandbox.facts()["working_directory"].as_str().unwrap()
        )
    );
    let body = "it's \"quoted\" \\n \\\\ $HOME `id` !! é\n";
    assert_eq!(sandbox.bash(&format!("cat <<'END'\n{body}END")), body);
    assert_eq!(
        sandbox.bash("echo a; echo b >&2; echo c >/dev/stdout"),
        "a\nb\nc\n"
    );
    let long = "x".repeat(300 * 1024);
    assert_eq!(
        sandbox.bash(&format!("text={long}; echo ${{#text}}")),
        "307200\n"
    );
    assert!(
        sandbox
            .failure("bash", json!({"command": "echo a\0b"}), "invalid_input")
            .contains("NUL")
    );
    assert!(
        sandbox
            .failure(
                "bash",
                json!({"command": "true", "cwd": "missing"}),
                "not_found"
            )
            .contains("/missing")
    );
    assert_eq!(
        sandbox.text("bash", json!({"command": "pwd", "cwd": "/tmp"})),
        "/tmp\n"
    );
    assert!(sandbox.bash("-x; echo went on").contains("went on"));
}

fn nothing_waits_for_a_person(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(
        sandbox.bash("cat; read line || echo end; [ -t 1 ] || echo no terminal"),
        "end\nno terminal\n"
    );
    if target != Target::Busybox {
        let history = "git init -q . 2>/dev/null; git config user.name Test; git config user.email test@example.com
                       for n in $(seq 60); do git commit -q --allow-empty -m change; done; git -p log | wc -l; git log >/dev/null";
        assert_eq!(sandbox.bash(history), "359\n");
        assert!(
            sandbox
                .bash("git commit --allow-empty")
                .contains("empty commit message")
        );
    }
}

fn orphans_are_reaped(target: Target) {
    let sandbox = target.sandbox();
    sandbox.bash("for n in $(seq 500); do (true &); done");
    eventually("no zombie is left", || {
        sandbox.sh("cat /proc/[0-9]*/stat 2>/dev/null | grep -c ') Z ' || :") == "0\n"
    });
}

fn a_background_process_takes_input_and_replays_output(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(
        sandbox.text("process", json!({"action": "list"})),
        "No background processes."
    );
    let started = sandbox.call(
        "bash",
        json!({"command": "while read line; do echo got $line; done; exit 4", "background": true}),
    );
    let id = &started["data"]["process_id"];
    let first = process(
        &sandbox,
        id,
        json!({"action": "write", "input": "one\n", "wait_ms": 60_000}),
    );
    assert_eq!(first["text"], "got one\n[running]");
    assert!(
        sandbox
            .text("process", json!({"action": "list"}))
            .contains("running  while read")
    );
    assert!(
        process(
            &sandbox,
            id,
            json!({"action": "write", "input": "two\n", "close_input": true, "wait_ms": 60_000})
        )["text"]
            .as_str()
            .unwrap()
            .starts_with("got two\n")
    );
    read_until(&sandbox, id, "got one\ngot two\n[ended: exit code 4]");
    assert_eq!(
        process(&sandbox, id, json!({"action": "read"}))["text"],
        "[no new output; ended: exit code 4]"
    );
    assert_eq!(
        process(&sandbox, id, json!({"action": "write", "input": "late"}))["error"]["reason"],
        "invalid_input"
    );
    sandbox.failure(
        "process",
        json!({"action": "read", "process_id": "p0"}),
        "not_found",
    );
}

fn a_terminal_keeps_its_state(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(
        sandbox.text(
            "bash",
            json!({"command": "[ -t 0 ] && cat && stty size </dev/tty", "tty": true})
        ),
        "50 200\n"
    );
    let id = &sandbox.call(
        "bash",
        json!({"command": "sh -i", "tty": true, "background": true}),
    )["data"]["process_id"];
    let send = |keys: &str| {
        process(
            &sandbox,
            id,
            json!({"action": "write", "input": keys, "wait_ms": 0}),
        )
    };
    send("kept=41; sleep 4321\n");
    eventually("the sleep runs", || {
        sandbox.processes().contains("sleep 4321")
    });
    send("\u{3}");
    eventually("Ctrl-C has ended it", || {
        !sandbox.processes().contains("sleep 4321")
    });
    send("echo is $((kept + 1))\n");
    read_until(&sandbox, id, "is 42\n");
}

fn a_command_cannot_take_the_daemon_with_it(target: Target) {
    let sandbox = target.sandbox();
    let daemon = sandboxd_tests::host::daemon_pid(&sandbox);
    let result = sandbox.call(
        "bash",
        json!({"command": "kill -9 1; kill -STOP 1; kill -STOP $PPID; echo went on"}),
    );
    assert!(
        result["text"].as_str().unwrap().contains("went on"),
        "{result}"
    );
    let result = sandbox.call(
        "bash",
        json!({"command": "sleep 4321 & kill -9 $PPID; wait", "timeout_ms": 2000}),
    );
    assert_ne!(result["data"]["exit_code"], 0, "{result}");
    eventually("the orphan is gone", || {
        !sandbox.processes().contains("sleep 4321")
    });
    assert_eq!(sandbox.bash("echo next"), "next\n");
    assert_eq!(sandboxd_tests::host::daemon_pid(&sandbox), daemon);
}

fn a_cancelled_call_kills_its_tree(target: Target) {
    let sandbox = target.sandbox();
    let mut call = sandbox
        .rig
        .command(&[
            "call",
            &sandbox.id,
            "bash",
            "command=setsid sleep $((4320 + 1)) & wait",
        ])
        .spawn()
        .unwrap();
    eventually("the command runs", || {
        sandbox.processes().contains("sleep 4321")
    });
    call.kill().and_then(|()| call.wait()).unwrap();
    eventually("it is gone", || !sandbox.processes().contains("sleep 4321"));
    assert!(
        sandbox
            .rig
            .run(&["log", &sandbox.id])
            .ok()
            .contains("the caller cancelled this call")
    );
}
