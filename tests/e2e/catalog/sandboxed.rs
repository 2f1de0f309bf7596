//! The types `function` and `file`.

use sandboxd_tests::{Rig, Target, eventually};
use serde_json::json;

use super::{config, sandbox_with, tool};

with_a_shell!(a_function_takes_and_gives_json);

fn a_function_takes_and_gives_json(target: Target) {
    let rig = target.rig();
    let tools = [
        tool(
            "same",
            "function",
            "command = ['cat']\ninput.properties.n = { type = 'integer', default = 3 }",
        ),
        tool(
            "fails",
            "function",
            "command = 'echo \"no $WHAT\" >&2; exit 4'\nenv.WHAT = 'luck'",
        ),
        tool("chatty", "function", "command = 'echo hello; echo {}'"),
        tool("endless", "function", "command = 'yes'\nread_only = true"),
        tool(
            "hangs",
            "function",
            "command = 'sleep 4321'\ntimeout = '1s'\nread_only = true",
        ),
    ];
    rig.configure(&config("", &tools.concat()));
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);
    let awkward = "'$(id)' é\n".repeat(50_000);

    assert!(
        sandbox.data("same", json!({"id": awkward}))["result"] == json!({"id": awkward, "n": 3})
    );
    let text = sandbox.failure("fails", json!({"id": awkward}), "tool_failed");
    assert!(
        text.contains("no luck") && text.contains("exit code 4"),
        "{text}"
    );
    sandbox.failure("chatty", json!({}), "invalid_output");
    sandbox.failure("endless", json!({}), "limit_exceeded");
    sandbox.failure("hangs", json!({}), "timed_out");
    eventually("they are killed", || {
        !["4321", "yes"]
            .iter()
            .any(|word| sandbox.processes().contains(word))
    });
}

#[test]
fn a_file_tool_stays_in_its_directory_and_under_the_rules_for_paths() {
    let path = "path = 'notes/{{id}}'";
    let tools = tool("load", "file", path)
        + &tool(
            "save",
            "file",
            &format!("{path}\ncontent = '{{{{text}}}}'\ninput.properties.text.type = 'string'"),
        );
    let sandbox = sandbox_with(
        Rig::default(),
        "permissions.deny = ['read(**/.env)', 'edit(**/*.lock)']",
        &tools,
    );

    sandbox.data(
        "save",
        json!({"id": "é.json", "text": "\u{feff}{\"a\": 1}\r\n"}),
    );
    assert_eq!(
        sandbox.data("load", json!({"id": "é.json"}))["result"],
        json!({"a": 1})
    );
    sandbox.sh(r"echo key >.env; ln -s ../.env notes/link; printf 'caf\351' >notes/latin");
    for (id, reason) in [
        ("../.env", "invalid_input"),
        ("..", "invalid_input"),
        ("link", "permission_denied"),
        ("latin", "invalid_output"),
        ("absent", "not_found"),
    ] {
        sandbox.failure("load", json!({"id": id}), reason);
    }
    sandbox.failure(
        "save",
        json!({"id": "a.lock", "text": ""}),
        "permission_denied",
    );
}
