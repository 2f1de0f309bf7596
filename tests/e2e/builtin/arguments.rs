//! Arguments as models and their clients write them: values as strings, and optional fields left empty.

use sandboxd_tests::Rig;
use serde_json::json;

use super::sandbox_with;

#[test]
fn a_string_is_accepted_where_the_schema_leaves_one_reading() {
    let sandbox = sandbox_with(Rig::default(), "artifacts = true");
    sandbox.text(
        "write",
        json!({"path": "7", "content": "one\nTwo\nthree\n"}),
    );
    let page = sandbox.text("read", json!({"path": "7", "offset": "2", "limit": "1"}));
    assert!(
        page.contains("2\tTwo\n") && !page.contains("three"),
        "{page}"
    );
    let found = sandbox.text("grep", json!({"pattern": "two", "ignore_case": "true"}));
    assert!(found.contains("Two"), "{found}");
    let saved = sandbox.data("artifact", json!({"paths": r#"["7"]"#}));
    assert_eq!(saved["artifacts"][0]["name"], "7");

    let todos = json!([{"content": "Test it", "status": "pending"}]);
    assert_eq!(
        sandbox.text("todo_write", json!({"todos": todos.to_string()})),
        sandbox.text("todo_write", json!({"todos": todos}))
    );
    for offset in ["two", "2.5", "-1"] {
        let text = sandbox.failure(
            "read",
            json!({"path": "7", "offset": offset}),
            "invalid_input",
        );
        assert!(text.contains("`offset`"), "{text}");
    }
}

#[test]
fn an_empty_optional_field_is_absent() {
    let sandbox = sandbox_with(Rig::default(), "utilities = true");
    sandbox.text("write", json!({"path": "a", "content": "one\n"}));
    for (tool, plain, empty) in [
        ("ls", json!({}), &["path"][..]),
        (
            "glob",
            json!({"pattern": "*"}),
            &["path", "include_ignored"],
        ),
        (
            "grep",
            json!({"pattern": "one"}),
            &["path", "glob", "context"],
        ),
        ("read", json!({"path": "a"}), &["offset", "limit"]),
        ("bash", json!({"command": "pwd"}), &["cwd", "timeout_ms"]),
        (
            "process",
            json!({"action": "list"}),
            &["input", "process_id"],
        ),
        (
            "format_datetime",
            json!({"timestamp": 0}),
            &["format_string", "timezone_name"],
        ),
    ] {
        let mut filled = plain.clone();
        for name in empty {
            filled[name] = "".into();
        }
        assert_eq!(
            sandbox.text(tool, filled),
            sandbox.text(tool, plain),
            "{tool}"
        );
    }
    let text = sandbox.failure("read", json!({"path": ""}), "invalid_input");
    assert!(text.contains("the path is empty"), "{text}");
    let text = sandbox.failure("ls", json!({"paht": ""}), "invalid_input");
    assert!(text.contains("unknown field"), "{text}");
}

#[test]
fn an_empty_value_that_has_a_meaning_keeps_it() {
    let sandbox = sandbox_with(Rig::default(), "");
    let create = json!({"path": "a", "content": "one two", "expected_sha256": ""});
    sandbox.text("write", create.clone());
    assert_eq!(sandbox.call("write", create)["status"], "error");

    let delete =
        json!({"path": "a", "old_string": " two", "new_string": "", "expected_sha256": ""});
    sandbox.text("edit", delete);
    assert_eq!(sandbox.get("a"), b"one");

    let started = sandbox.data("bash", json!({"command": "cat", "background": true}));
    let poll =
        json!({"action": "write", "process_id": started["process_id"], "input": "", "wait_ms": 0});
    assert_eq!(sandbox.call("process", poll)["status"], "ok");
}
