//! Servers that are slow, silent, demanding or broken.

use std::process::Command;

use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually};
use serde_json::json;

use super::{diagnostics, places};

/// Creates a sandbox with the mock server, and with the keys in `more` in its profile.
pub(super) fn with_server(oddities: &str, more: &str) -> Sandbox {
    let sandbox =
        Target::Local.sandbox_in(rig_with_server(oddities, more), &["--mode", "allow_all"]);
    sandbox.put(&[("a.txt", "fine\nBAD\n"), ("target.txt", "the target\n")]);
    sandbox
}

pub(super) fn rig_with_server(oddities: &str, more: &str) -> Rig {
    let rig = Rig::default();
    let directory = rig.directory(&[("server.py", include_str!("server.py"))]);
    rig.configure(&format!(
        "[profile.default]\nsandbox.host_paths = ['{0}']\n{more}\n\
         lsp.servers.mock = {{ command = 'python3 {0}/server.py {oddities}', extensions = ['.txt'], settings.own.level = 3, root_markers = ['project'] }}",
        directory.display()
    ));
    rig
}

fn starts(sandbox: &Sandbox) -> usize {
    sandbox
        .sh("cat /tmp/starts 2>/dev/null || :")
        .lines()
        .count()
}

#[test]
fn only_results_for_the_content_on_the_disk_count_however_a_server_gives_them() {
    for oddities in ["", "versions", "pull", "typescript", "demanding"] {
        let sandbox = with_server(oddities, "");
        // Diagnostics without a version may be for older content.
        let is_unversioned = ["", "demanding"].contains(&oddities);
        let none = if is_unversioned {
            "[Nothing was found, but"
        } else {
            "[Clean"
        };
        for (content, expected) in [
            ("fine\\nBAD", "a.txt:2:1: error"),
            ("fine", none),
            ("good", none),
            ("BAD", "a.txt:1:1: error"),
        ] {
            sandbox.bash(&format!("printf '{content}' >a.txt"));
            let result = diagnostics(&sandbox, "a.txt");
            assert!(
                result["text"].as_str().unwrap().starts_with(expected),
                "{oddities}: {result}"
            );
            assert_eq!(
                result["data"]["complete"], !is_unversioned,
                "{oddities}: {result}"
            );
        }
        assert_eq!(starts(&sandbox), 1);
    }
}

#[test]
fn timed_out_unavailable_and_indexing_are_each_not_clean() {
    let ask = |oddities, input| with_server(oddities, "lsp.timeout_ms = 8000").call("lsp", input);
    let whole_file = || json!({"operation": "diagnostics", "path": "target.txt"});
    assert_eq!(ask("silent", whole_file())["error"]["reason"], "timed_out");
    assert_eq!(
        ask(
            "",
            json!({"operation": "hover", "path": "a.txt", "line": 1, "character": 1})
        )["error"]["reason"],
        "timed_out"
    );
    let failed = ask("failing", whole_file());
    assert!(
        failed["error"]["reason"] == "unavailable"
            && failed["text"].as_str().unwrap().contains("no idea"),
        "{failed}"
    );
    let busy = ask("busy", whole_file());
    assert!(
        busy["data"]["state"] == "indexing"
            && busy["text"].as_str().unwrap().contains("still indexing"),
        "{busy}"
    );
}

#[test]
fn an_answer_is_whole_only_after_the_servers_own_signal() {
    assert_eq!(
        places(
            &with_server("typescript", ""),
            "definition",
            ("a.txt", 1, "fine")
        ),
        ["target.txt:1"]
    );
    let result = with_server("", "").call(
        "lsp",
        json!({"operation": "definition", "path": "a.txt", "line": 1, "character": 1}),
    );
    assert!(
        result["data"]["complete"] == false
            && result["text"]
                .as_str()
                .unwrap()
                .starts_with("target.txt:1:1: the target\n[This server never says")
    );
}

#[test]
fn a_crash_fails_at_once_with_its_words_and_restarts_are_bounded() {
    // A call that waited for its deadline would hang the test.
    let sandbox = with_server("pull", "lsp.timeout_ms = 3000000");
    sandbox.put(&[("crash.txt", "CRASH")]);
    let crash = || {
        sandbox.failure(
            "lsp",
            json!({"operation": "diagnostics", "path": "crash.txt"}),
            "unavailable",
        )
    };
    assert!(crash().contains("exited with code 1: out of cheese"));
    assert_eq!(diagnostics(&sandbox, "a.txt")["data"]["state"], "problems");
    let last = Vec::from_iter((0..5).map(|_| crash())).pop().unwrap();
    assert!(
        last.contains("is not started again")
            && last.contains("out of cheese")
            && starts(&sandbox) == 4,
        "{last}"
    );
}

#[test]
fn a_server_that_stops_answering_is_started_again() {
    let sandbox = with_server("pull", "lsp.timeout_ms = 8000");
    for _ in 0..2 {
        sandbox.failure(
            "lsp",
            json!({"operation": "hover", "path": "a.txt", "line": 1, "character": 1}),
            "timed_out",
        );
    }
    assert!(diagnostics(&sandbox, "a.txt")["data"]["state"] == "problems" && starts(&sandbox) == 2);
}

#[test]
fn one_server_runs_for_each_root_from_its_first_use_and_edits_never_start_one() {
    let sandbox = with_server("pull", "");
    sandbox.put(&[
        ("one/project", ""),
        ("one/deep/a.txt", ""),
        ("one/b.txt", ""),
    ]);
    let write = |path: &str, content: &str| {
        sandbox.text("write", json!({"path": path, "content": content}))
    };
    assert!(!write("one/b.txt", "BAD").contains("error") && starts(&sandbox) == 0);
    std::thread::scope(|scope| {
        for path in ["one/deep/a.txt", "one/b.txt", "a.txt"].repeat(3) {
            let sandbox = &sandbox;
            scope.spawn(move || assert_eq!(diagnostics(sandbox, path)["status"], "ok"));
        }
    });
    assert_eq!(
        sandbox.sh("sort /tmp/starts"),
        "[\"/workspace\", {}]\n[\"/workspace/one\", {}]\n"
    );
    assert!(
        write("one/b.txt", "BAD again\nBAD")
            .ends_with("1 error to the file:]\none/b.txt:1:1: error: bad\n    | BAD again")
    );
    assert!(write("one/new.txt", "BAD").contains("1 error"));
    assert_eq!(
        sandbox
            .text("process", json!({"action": "list"}))
            .matches("server.py")
            .count(),
        0
    );

    sandbox.bash("echo changed >one/project");
    diagnostics(&sandbox, "one/b.txt");
    eventually("the old server is gone", || {
        sandbox.processes().matches("server.py").count() == 2
    });
    assert_eq!(starts(&sandbox), 3);
}

#[test]
fn a_rule_that_withholds_a_file_withholds_its_lines() {
    let sandbox = with_server("typescript", "permissions.deny = ['read(target.txt)']");
    assert_eq!(diagnostics(&sandbox, "target.txt")["status"], "denied");
    let result = sandbox
        .call(
            "lsp",
            json!({"operation": "definition", "path": "a.txt", "line": 1, "character": 1}),
        )
        .to_string();
    assert!(
        result.contains("1 more are withheld") && !result.contains("the target"),
        "{result}"
    );

    let sandbox = with_server("typescript", "permissions.deny = ['read(hidden)']");
    sandbox.sh("mv target.txt hidden; ln -s hidden target.txt");
    let result = sandbox.call(
        "lsp",
        json!({"operation": "definition", "path": "a.txt", "line": 1, "character": 1}),
    );
    assert!(!result.to_string().contains("the target"), "{result}");
}

#[test]
fn a_wrong_question_names_what_is_wrong() {
    let sandbox = with_server("pull", "");
    for (input, reason, words) in [
        (
            json!({"operation": "hover", "path": "a.txt"}),
            "invalid_input",
            "needs line",
        ),
        (
            json!({"operation": "hover", "path": "a.txt", "line": 9, "character": 1}),
            "invalid_input",
            "the file has 2",
        ),
        (
            json!({"operation": "hover", "path": "a.txt", "line": 1, "character": 9}),
            "invalid_input",
            "it reads: fine",
        ),
        (
            json!({"operation": "symbols", "path": "a.txt"}),
            "invalid_input",
            "does not offer",
        ),
        (
            json!({"operation": "symbols", "path": "a.c"}),
            "invalid_input",
            "ends in .txt",
        ),
        (
            json!({"operation": "symbols", "path": "absent.txt"}),
            "not_found",
            "absent.txt",
        ),
    ] {
        let text = sandbox.failure("lsp", input, reason);
        assert!(text.contains(words), "{text}");
    }
}

/// Creates a sandbox in which the mock acts as rust-analyzer, with the real cargo that builds these tests.
pub(super) fn with_rust_analyzer(mode: &str) -> Sandbox {
    let rig = Rig::default();
    let directory = rig.directory(&[("server.py", include_str!("server.py"))]);
    let sysroot = Ran::from(
        Command::new("rustc")
            .args(["--print", "sysroot"])
            .output()
            .unwrap(),
    )
    .ok();
    rig.configure(&format!(
        "[profile.default]\nsandbox = {{ host_paths = ['{0}', '{1}'], env.PATH = '{1}/bin:/usr/bin:/bin' }}\n\
         lsp.servers.rust.command = 'python3 {0}/server.py rust pull'",
        directory.display(),
        sysroot.trim(),
    ));
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", mode]);
    sandbox.put(&[(
        "Cargo.toml",
        "[package]\nname = 'app'\nversion = '0.1.0'\nedition = '2021'\n",
    )]);
    sandbox
}

#[test]
fn rust_diagnostics_are_for_the_files_as_they_are_whatever_the_server_publishes() {
    let sandbox = with_rust_analyzer("allow_all");
    sandbox.sh(
        "mkdir src; echo 'pub const A: u8 = \"\";' >/tmp/bad.rs; cp -r src /tmp/src; cp /tmp/bad.rs /tmp/src/lib.rs
                touch -d 2001-01-01 /tmp/bad.rs /tmp/src/lib.rs; cp -a /tmp/src older",
    );
    let mend = "echo 'pub const A: u8 = 1;' >src/lib.rs";
    for (change, state) in [
        ("cp /tmp/bad.rs src/lib.rs", "problems"),
        (mend, "clean"),
        // Cargo would not notice these two changes, because the file is older than its last check.
        ("cp -p /tmp/bad.rs src/lib.rs", "problems"),
        (mend, "clean"),
        ("rm -r src; mv older src", "problems"),
    ] {
        sandbox.sh(change);
        let result = diagnostics(&sandbox, "src/lib.rs");
        assert!(
            result["data"]["state"] == state && result["data"]["complete"] == true,
            "{change}: {result}"
        );
        let codes = Vec::from_iter(
            result["data"]["results"]
                .as_array()
                .unwrap()
                .iter()
                .map(|found| &found["code"]),
        );
        assert_eq!(
            codes,
            if state == "clean" {
                vec![]
            } else {
                vec!["E0308"]
            }
        );
    }
}

#[test]
fn the_compilers_errors_are_placed_in_workspace_members_and_at_macro_calls() {
    let sandbox = with_rust_analyzer("allow_all");
    sandbox.put(&[
        (
            "Cargo.toml",
            "[workspace]\nmembers = ['member']\nresolver = '2'\n",
        ),
        (
            "member/Cargo.toml",
            "[package]\nname = 'member'\nversion = '0.1.0'\nedition = '2021'\n",
        ),
        (
            "member/src/lib.rs",
            "macro_rules! wrong { () => { 1_u8 + \"\" } }\npub mod user;\n",
        ),
        (
            "member/src/user.rs",
            "\u{feff}// A user\r\npub fn call() { let _ = (\"😀\", wrong!()); }\r\n",
        ),
    ]);
    let text = diagnostics(&sandbox, "member/src/user.rs")["text"].to_string();
    assert!(
        text.starts_with("\"member/src/user.rs:2:31: error [E0277]"),
        "{text}"
    );
}

#[test]
fn an_answer_that_rust_analyzer_gives_while_it_reloads_is_not_taken() {
    let sandbox = with_rust_analyzer("default");
    sandbox.put(&[("src/lib.rs", "BAD")]);
    assert_eq!(
        diagnostics(&sandbox, "src/lib.rs")["data"]["state"],
        "problems"
    );
}
