//! `rename` as an edit: its approval, the policy on each file, and all or nothing.

use sandboxd_tests::{Sandbox, Target};
use serde_json::{Value, json};

use super::mock::rig_with_server;

const FILES: [(&str, &str); 2] = [("one.txt", "def old\n"), ("two.txt", "use old\n")];

fn start(mode: &str, more: &str) -> Sandbox {
    let sandbox = Target::Local.sandbox_in(
        rig_with_server("typescript outline", more),
        &["--mode", mode],
    );
    sandbox.put(&FILES);
    sandbox
}

fn input() -> Value {
    json!({"operation": "rename", "query": "old", "new_name": "fresh"})
}

/// Makes the call without waiting for an approval.
fn rename(sandbox: &Sandbox) -> Value {
    let arguments = ["call", "--json", "--no-wait", &sandbox.id, "lsp", "-"];
    sandbox
        .rig
        .run_with_input(&arguments, input().to_string().as_bytes())
        .json()
}

/// Approves the call that waits, and returns its result.
fn approve(sandbox: &Sandbox, options: &[&str]) -> Value {
    let approval = sandbox.rig.next_approval();
    let id = approval["call_id"].as_str().unwrap();
    sandbox.rig.run(&[&["approve", id], options].concat()).ok();
    sandbox.rig.run(&["result", "--json", id]).json()
}

fn contents(sandbox: &Sandbox) -> String {
    sandbox.sh("cat one.txt two.txt")
}

#[test]
fn a_rename_asks_with_its_diff_and_is_pinned_to_what_was_shown() {
    const DIFF: &str = "--- /workspace/one.txt\n+++ /workspace/one.txt\n@@ -1,1 +1,1 @@\n-def old\n+def fresh\n\
        --- /workspace/two.txt\n+++ /workspace/two.txt\n@@ -1,1 +1,1 @@\n-use old\n+use fresh\n";
    let sandbox = start("default", "");
    rename(&sandbox);
    let approval = sandbox.rig.next_approval();
    let id = approval["call_id"].as_str().unwrap();
    let approval = sandbox.rig.run(&["approvals", "--json", id]).json();
    assert_eq!(approval["detail"], DIFF, "{approval}");
    sandbox.sh("echo more >>two.txt");
    assert_eq!(approve(&sandbox, &[])["error"]["reason"], "stale_file");
    assert_eq!(contents(&sandbox), "def old\nuse old\nmore\n");

    sandbox.put(&FILES);
    rename(&sandbox);
    assert_eq!(
        approve(&sandbox, &["--always"])["text"],
        format!("{DIFF}[Made 2 replacements in 2 files]")
    );
    assert_eq!(contents(&sandbox), "def fresh\nuse fresh\n");
    sandbox.put(&FILES);
    assert_eq!(rename(&sandbox)["status"], "ok");
}

#[test]
fn each_file_must_pass_the_policy_as_an_edit() {
    for (mode, permissions, status) in [
        ("read_only", "", "denied"),
        ("read_only", "allow = ['lsp', 'read(/**)']", "denied"),
        ("default", "allow = ['lsp', 'read(/**)']", "pending"),
        ("default", "allow = ['lsp', 'edit(one.txt)']", "pending"),
        ("default", "allow = ['lsp', 'edit(*.txt)']", "ok"),
        ("accept_edits", "", "ok"),
        ("allow_all", "ask = ['write(two.txt)']", "pending"),
        ("allow_all", "deny = ['edit(two.txt)']", "denied"),
        ("allow_all", "deny = ['lsp(two.txt)']", "denied"),
        ("allow_all", "deny = ['read(two.txt)']", "denied"),
    ] {
        let sandbox = start(mode, &format!("permissions = {{ {permissions} }}"));
        let result = rename(&sandbox);
        assert_eq!(result["status"], status, "{mode}, {permissions}: {result}");
        let expected = if status == "ok" {
            "def fresh\nuse fresh\n"
        } else {
            "def old\nuse old\n"
        };
        assert_eq!(contents(&sandbox), expected);
    }
}

#[test]
fn a_file_outside_the_workspace_asks_and_a_settings_file_of_a_mount_is_refused() {
    let sandbox = start("accept_edits", "");
    sandbox.sh("mv two.txt /tmp; ln -s /tmp/two.txt .");
    rename(&sandbox);
    let reason = sandbox.rig.next_approval()["reason"].to_string();
    assert!(
        reason.contains("/tmp/two.txt") && reason.contains("outside the workspace"),
        "{reason}"
    );

    let rig = rig_with_server("typescript outline", "");
    let project = rig.directory(&[FILES[0], FILES[1], (".vscode/task.txt", "use old\n")]);
    let sandbox = Target::Local.sandbox_in(
        rig,
        &["--mode", "allow_all", "--mount", project.to_str().unwrap()],
    );
    let result = rename(&sandbox);
    assert!(
        result["status"] == "denied" && result["text"].to_string().contains("settings file"),
        "{result}"
    );
    assert_eq!(contents(&sandbox), "def old\nuse old\n");
}

#[test]
fn a_file_that_cannot_be_written_undoes_the_others() {
    let rig = rig_with_server("typescript outline", "");
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    sandbox.put(&FILES);
    sandbox.sh("chmod a-w two.txt");
    let result = sandbox.call("lsp", input());
    assert!(
        result["text"].to_string().contains("nothing was renamed"),
        "{result}"
    );
    assert_eq!(contents(&sandbox), "def old\nuse old\n");
}

#[test]
fn files_keep_their_encoding_mark_and_line_endings() {
    let encoded = |name: &str| {
        let text = format!("é {name}\r\n{name}\n");
        let marked = format!("\u{feff}{text}");
        [
            ("marked.txt", marked.clone().into_bytes()),
            (
                "wide.txt",
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            ),
            (
                "latin.txt",
                encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
            ),
        ]
    };
    let sandbox = start("allow_all", "");
    sandbox.put(&encoded("old"));
    // With a position, no file but the one that is named has been opened.
    let input = json!({"operation": "rename", "path": "one.txt", "line": 1, "query": "old", "new_name": "fresh"});
    assert_eq!(sandbox.data("lsp", input)["replacements"], 8);
    for (path, content) in encoded("fresh") {
        assert_eq!(sandbox.get(path), content, "{path}");
    }
}

#[test]
fn a_server_that_is_still_indexing_renames_nothing() {
    let rig = rig_with_server("busy outline", "lsp.timeout_ms = 5000");
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    sandbox.put(&FILES);
    let mut at_line = input();
    at_line["path"] = "one.txt".into();
    at_line["line"] = 1.into();
    for input in [input(), at_line] {
        assert!(
            sandbox
                .failure("lsp", input, "unavailable")
                .contains("still indexing")
        );
    }
    assert_eq!(contents(&sandbox), "def old\nuse old\n");
}

#[test]
fn a_failed_rename_does_not_quote_a_restricted_file() {
    let sandbox = start("allow_all", "permissions.ask = ['read(two.txt)']");
    sandbox.sh("ln -s two.txt link.txt");
    for path in ["two.txt", "link.txt"] {
        let input = json!({"operation": "rename", "path": path, "line": 1, "query": "absent", "new_name": "fresh"});
        let result = sandbox.call_without_waiting("lsp", input).json();
        assert_eq!(result["error"]["reason"], "permission_denied", "{result}");
        assert!(!result.to_string().contains("use old"), "{result}");
    }
}

#[test]
fn a_rename_can_be_undone_and_checkpoints_keep_the_server_warm() {
    let sandbox = start("allow_sandbox", "sandbox.checkpoints = 5");
    let result = rename(&sandbox);
    let server = || {
        sandbox.sh("for p in /proc/[0-9]*; do if grep -qs 'server[.]py' $p/cmdline; then cut -d' ' -f1,22 $p/stat; fi; done")
    };
    let before = server();
    sandbox.bash("touch other");
    assert!(!before.is_empty() && server() == before, "{before}");

    let call = result["call_id"].as_str().unwrap();
    sandbox
        .rig
        .run(&["rollback", &sandbox.id, "--before", call])
        .ok();
    assert_eq!(contents(&sandbox), "def old\nuse old\n");
}
