//! The modes, and the operator's answers.

use std::io::{BufRead, BufReader};

use sandboxd_tests::{Ran, Rig, Sandbox, Target, Terminal, eventually, host};
use serde_json::{Value, json};

on_local_and_docker!(a_change_of_format_shows_in_the_approval_and_in_the_result);

fn sandbox(mode: &str) -> Sandbox {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--mode", mode]);
    sandbox
        .sh("echo old >file; echo old >/tmp/outside; ln -s /tmp/outside link; ln -s /tmp folder");
    sandbox
}

#[test]
fn each_mode_runs_asks_or_denies() {
    let write = |path: &str| ("write", json!({"path": path, "content": "new"}));
    let calls = [
        (
            ("read", json!({"path": "/etc/passwd"})),
            ["ok", "ok", "ok", "ok", "ok"],
        ),
        (
            ("todo_write", json!({"todos": []})),
            ["ok", "ok", "ok", "ok", "ok"],
        ),
        (
            ("process", json!({"action": "list"})),
            ["ok", "ok", "ok", "ok", "ok"],
        ),
        (
            (
                "edit",
                json!({"path": "file", "old_string": "old", "new_string": "new"}),
            ),
            ["pending", "ok", "denied", "ok", "ok"],
        ),
        (write("new/file"), ["pending", "ok", "denied", "ok", "ok"]),
        (
            write("../tmp/outside"),
            ["pending", "pending", "denied", "ok", "ok"],
        ),
        (
            ("bash", json!({"command": "pwd"})),
            ["ok", "ok", "denied", "ok", "ok"],
        ),
        (write("link"), ["pending", "pending", "denied", "ok", "ok"]),
        (
            write("folder/new"),
            ["pending", "pending", "denied", "ok", "ok"],
        ),
        (
            ("bash", json!({"command": "date"})),
            ["pending", "pending", "denied", "ok", "ok"],
        ),
    ];
    for (column, mode) in [
        "default",
        "accept_edits",
        "read_only",
        "allow_sandbox",
        "allow_all",
    ]
    .into_iter()
    .enumerate()
    {
        let sandbox = sandbox(mode);
        for ((tool, input), statuses) in &calls {
            let ran = sandbox.call_without_waiting(tool, input.clone());
            let code = [("ok", 0), ("denied", 1), ("pending", 3)]
                .into_iter()
                .find(|(status, _)| *status == statuses[column])
                .unwrap()
                .1;
            assert_eq!(
                (&ran.json()["status"], ran.code),
                (&json!(statuses[column]), code),
                "{mode}: {tool} {input}"
            );
        }
        assert_eq!(
            sandbox.sh("cat /tmp/outside") == "new",
            mode.starts_with("allow")
        );
    }
}

#[test]
fn a_call_is_answered_from_another_terminal() {
    let sandbox = sandbox("default");
    let rig = &sandbox.rig;
    let mut watch = rig
        .command(&["approvals", "--watch", "--json"])
        .spawn()
        .unwrap();
    let call = rig
        .command(&["call", &sandbox.id, "bash", "command=echo ran\ntouch ran"])
        .spawn()
        .unwrap();
    let seen: Value = serde_json::from_str(
        &BufReader::new(watch.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap(),
    )
    .unwrap();
    watch.kill().and_then(|()| watch.wait()).unwrap();
    let id = seen["call_id"].as_str().unwrap();
    assert_eq!(rig.run(&["approvals", "--json"]).json(), json!([seen]));
    assert_eq!(
        (&seen["sandbox"], &seen["tool"], &seen["summary"]),
        (
            &json!(sandbox.id),
            &json!("bash"),
            &json!("echo ran … [10 more characters]")
        )
    );
    assert!(
        rig.run(&["approvals", id])
            .ok()
            .contains("  | echo ran\n  | touch ran")
    );
    assert_eq!(sandbox.sh("ls"), "file\nfolder\nlink\n");

    rig.run(&["approve", &id[..6]]).ok();

    let ran = Ran::from(call.wait_with_output().unwrap());
    assert!(ran.stderr.contains(&format!("sandboxctl approve {id}")));
    assert_eq!(
        (ran.ok(), rig.run(&["result", id]).ok()),
        ("ran\n".into(), "ran\n".into())
    );
    rig.run(&["approve", id])
        .refused(1, &["is waiting for approval"]);
    let log = rig.run(&["log", "--json"]).json();
    let entry = log
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["call_id"] == id)
        .unwrap();
    assert_eq!(
        [&entry["decision"], &entry["decided_by"], &entry["status"]],
        ["ask", "operator", "ok"]
    );
}

#[test]
fn a_denied_call_does_not_run_and_the_model_learns_why() {
    let sandbox = sandbox("default");
    let id = sandbox.ask("bash", json!({"command": "rm file"}));
    let waiting = sandbox
        .rig
        .command(&["result", "--json", &id])
        .spawn()
        .unwrap();
    sandbox.rig.run(&["deny", &id, "--reason", "keep it"]).ok();
    let ran = Ran::from(waiting.wait_with_output().unwrap());
    assert_eq!((ran.code, &ran.json()["status"]), (1, &json!("denied")));
    assert!(ran.json()["text"].as_str().unwrap().contains("keep it"));
    assert_eq!(sandbox.get("file"), b"old\n");
}

#[test]
fn on_a_terminal_the_question_comes_in_place_with_its_diff() {
    let sandbox = sandbox("default");
    for (answer, code, content) in [("\r", 1, "old\n"), ("y\r", 0, "new\x1b[2J\n")] {
        let mut terminal = Terminal::run(
            &sandbox.rig,
            &[
                "call",
                &sandbox.id,
                "edit",
                "path=file",
                "old_string=old",
                "new_string=new\x1b[2J",
            ],
        );
        let question = terminal.expect("Allow? [y/a/N/?] ");
        let diff = "  | \x1b[31m-old\x1b[0m\r\n  | \x1b[32m+new\\u{1b}[2J\x1b[0m\r\n";
        assert!(
            question.starts_with("  | ")
                && question.contains(diff)
                && !question.contains("\x1b[2J"),
            "{question:?}"
        );
        terminal.send(answer);
        assert_eq!(
            (terminal.exit_code(), sandbox.get("file")),
            (code, content.into())
        );
    }
}

#[test]
fn the_prompt_explains_its_choices_and_can_allow_a_prefix() {
    let sandbox = sandbox("default");
    let mut terminal = Terminal::run(
        &sandbox.rig,
        &["call", &sandbox.id, "bash", "command=date -u | head -1"],
    );
    let question = terminal.expect("Allow? [y/a/p/N/?] ");
    assert!(
        question.starts_with("  | date -u | head -1\r\n"),
        "{question:?}"
    );
    terminal.send("?\r");
    let help = terminal.expect("Allow? [y/a/p/N/?] ");
    for part in [
        "Type one of",
        "a  also allow from now on: bash(date -u)",
        "p  also allow from now on: bash(date *)",
    ] {
        assert!(help.contains(part), "{help}");
    }
    terminal.send("p\r");
    assert_eq!(terminal.exit_code(), 0);
    assert_eq!(
        sandbox
            .call_without_waiting("bash", json!({"command": "date -R"}))
            .code,
        0
    );
}

#[test]
fn what_was_approved_is_what_runs() {
    let sandbox = sandbox("default");
    let cases = [
        (
            "write",
            json!({"path": "file", "content": "new"}),
            "echo changed >file",
        ),
        (
            "write",
            json!({"path": "fresh", "content": "new"}),
            "echo old >fresh",
        ),
        (
            "edit",
            json!({"path": "fresh", "old_string": "old", "new_string": "new", "replace_all": true}),
            "echo old >>fresh",
        ),
        (
            "edit",
            json!({"path": "file", "old_string": "changed", "new_string": "new"}),
            "sed -i '1i [other section]' file",
        ),
        (
            "edit",
            json!({"path": "/tmp/outside", "old_string": "old", "new_string": "new"}),
            "echo old >other; ln -sf $PWD/other /tmp/outside",
        ),
    ];
    for (tool, input, meanwhile) in cases {
        let id = sandbox.ask(tool, input);
        sandbox.sh(meanwhile);
        sandbox.rig.run(&["approve", &id]).ok();
        assert_eq!(
            sandbox.rig.run(&["result", "--json", &id]).json()["error"]["reason"],
            "stale_file",
            "{meanwhile}"
        );
    }
    assert_eq!(
        sandbox.sh("cat file fresh other"),
        "[other section]\nchanged\nold\nold\nold\n"
    );
}

#[test]
fn an_edit_that_cannot_be_made_asks_nobody() {
    let sandbox = sandbox("default");
    sandbox.failure(
        "edit",
        json!({"path": "file", "old_string": "absent", "new_string": "new"}),
        "not_found",
    );
    sandbox.put(&[("latin", b"caf\xe9\n")]);
    sandbox.failure(
        "write",
        json!({"path": "latin", "content": "caf\u{fffd}\n"}),
        "invalid_input",
    );
}

fn a_change_of_format_shows_in_the_approval_and_in_the_result(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--mode", "default"]);
    let write = |content: &str| ("write", json!({"path": "file", "content": content}));
    let edit = |old: &str, new: &str| {
        (
            "edit",
            json!({"path": "file", "old_string": old, "new_string": new}),
        )
    };
    let cases: [(&[u8], _, &[&str]); 7] = [
        (
            b"a\r\nb\r\n",
            write("a\nc\n"),
            &["changes the line endings from CRLF to LF"],
        ),
        (
            b"a\r\nb\r\n",
            edit("a\r\nb\r\n", "a\nb\n"),
            &["changes the line endings from CRLF to LF"],
        ),
        (
            b"\xef\xbb\xbfa\n",
            write("a\n"),
            &["removes the byte-order mark"],
        ),
        (
            b"\xff\xfea\0",
            write("a"),
            &[
                "changes the encoding from UTF-16LE to UTF-8",
                "removes the byte-order mark",
            ],
        ),
        (
            b"caf\xe9\n",
            write("café\n"),
            &["changes the encoding from another one, such as Latin-1, to UTF-8"],
        ),
        (b"\xef\xbb\xbfa\r\n", write("\u{feff}b\r\n"), &[]),
        (b"\xef\xbb\xbfa\r\n", edit("a\n", "a\nb\n"), &[]),
    ];
    for (old, (tool, input), changes) in cases {
        sandbox.put(&[("file", old)]);
        let id = sandbox.ask(tool, input);
        let approval = sandbox.rig.run(&["approvals", &id]).ok();
        sandbox.rig.run(&["approve", &id]).ok();
        let result = sandbox.rig.run(&["result", "--json", &id]).json();

        assert_eq!(
            approval.matches("| # ").count(),
            changes.len(),
            "{approval}"
        );
        assert_eq!(
            result["data"]["format_changes"],
            if changes.is_empty() {
                Value::Null
            } else {
                json!(changes)
            }
        );
        for change in changes {
            assert!(
                approval.contains(change) && result["text"].as_str().unwrap().contains(change),
                "{approval}"
            );
        }
    }
}

#[test]
fn a_question_ends_with_its_caller_or_its_sandbox_but_not_with_its_controller() {
    let sandbox = sandbox("default");
    let rig = &sandbox.rig;
    let waiting = || {
        rig.run(&["approvals", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len()
    };
    let mut call = rig
        .command(&["call", &sandbox.id, "bash", "command=date"])
        .spawn()
        .unwrap();
    eventually("it asks", || waiting() == 1);
    call.kill().and_then(|()| call.wait()).unwrap();
    eventually("it no longer asks", || waiting() == 0);

    let id = sandbox.ask("bash", json!({"command": "date"}));
    host::kill(rig.controller_pid());
    eventually("the next controller asks again", || waiting() == 1);
    rig.run(&["cancel", &id]).ok();
    rig.run(&["result", &id]).refused(1, &["cancelled"]);

    let id = sandbox.ask("bash", json!({"command": "date"}));
    rig.run(&["rm", &sandbox.id]).ok();
    rig.run(&["result", &id]).refused(1, &["was removed"]);
    assert_eq!(waiting(), 0);
}
