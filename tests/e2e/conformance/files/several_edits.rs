//! The `edit` tool with a list of changes.

use sandboxd_tests::{Rig, Target};
use serde_json::{Value, json};

everywhere!(several_changes_are_made_together_or_not_at_all);

fn change(old: &str, new: &str) -> Value {
    json!({"old_string": old, "new_string": new})
}

#[test]
fn crlf_is_kept_even_if_an_earlier_change_removes_every_line_ending() {
    let sandbox = Target::Local.sandbox();
    sandbox.put(&[("file", "one\r\ntwo\r\n")]);
    let edits = [change("one\ntwo\n", "z"), change("z", "p\nq\n")];
    sandbox.text("edit", json!({"path": "file", "edits": edits}));
    assert_eq!(sandbox.get("file"), b"p\r\nq\r\n");
}

fn several_changes_are_made_together_or_not_at_all(target: Target) {
    let sandbox = target.sandbox();
    let content = "one\r\ntwo\r\nx\r\nx\r\n";
    sandbox.put(&[("file", content)]);
    for (second, reason, cause) in [
        (change("one", "1"), "not_found", "old_string is not in"),
        (change("x", "y"), "ambiguous_match", "old_string is in"),
        (change("", "y"), "invalid_input", "old_string is empty"),
    ] {
        let input = json!({"path": "file", "edits": [change("one", "1"), second]});
        let text = sandbox.failure("edit", input, reason);
        assert!(text.contains(&format!("change 2 of 2: {cause}")), "{text}");
    }
    for input in [
        json!({"path": "file", "edits": [change("one", "1")], "old_string": "two", "new_string": "2"}),
        json!({"path": "file", "edits": []}),
        json!({"path": "file", "old_string": "one"}),
    ] {
        sandbox.failure("edit", input, "invalid_input");
    }
    assert_eq!(sandbox.get("file"), content.as_bytes());

    let every_x = json!({"old_string": "x", "new_string": "y", "replace_all": true});
    let edits = [
        every_x,
        change("one", "first\nhalf"),
        change("half\ntwo\n", ""),
    ];
    let text = sandbox.text("edit", json!({"path": "file", "edits": edits}));
    assert!(
        text.contains("@@ -1,4 +1,3 @@\n-one\n-two\n-x\n-x\n+first\n+y\n+y\n[Made 4 replacements"),
        "{text}"
    );
    assert_eq!(sandbox.get("file"), b"first\r\ny\r\ny\r\n");
    super::edit(&sandbox, "file", "first\n", "");
    assert_eq!(sandbox.get("file"), b"y\r\ny\r\n");
}

#[test]
fn one_approval_shows_every_change_and_holds_only_for_what_it_showed() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--mode", "default"]);
    let content = |last: &str| format!("one\n{}two\n{last}\n", "-\n".repeat(20));
    let input = json!({"path": "file", "edits": [change("one", "1"), change("two", "2")]});
    for (meanwhile, status) in [("changed", "error"), ("end", "ok")] {
        sandbox.put(&[("file", content("end"))]);
        let arguments = [
            "call",
            "--json",
            "--no-wait",
            &sandbox.id,
            "edit",
            &input.to_string(),
        ];
        let pending = sandbox.rig.run(&arguments).json();
        let id = pending["call_id"].as_str().unwrap();
        let approval = sandbox.rig.run(&["approvals", id]).ok();
        assert!(
            approval.contains("+1\n") && approval.contains("+2\n"),
            "{approval}"
        );
        sandbox.put(&[("file", content(meanwhile))]);
        sandbox.rig.run(&["approve", id]).ok();
        assert_eq!(
            sandbox.rig.run(&["result", "--json", id]).json()["status"],
            status
        );
        assert_eq!(sandbox.get("file").starts_with(b"1\n"), status == "ok");
    }
}
