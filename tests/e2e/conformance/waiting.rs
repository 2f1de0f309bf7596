//! `process` waits for an exit or for a pattern.

use sandboxd_tests::{Sandbox, Target};
use serde_json::{Value, json};

with_a_shell!(
    a_wait_ends_with_the_pattern_the_exit_or_the_timeout,
    a_pattern_is_found_in_output_that_never_pauses,
);

/// Starts a command, and returns a function that calls `process` on it.
fn start(sandbox: &Sandbox, command: &str) -> impl Fn(Value) -> Value {
    let started = sandbox.data("bash", json!({"command": command, "background": true}));
    move |mut input| {
        input["process_id"] = started["process_id"].clone();
        sandbox.call("process", input)
    }
}

fn a_wait_ends_with_the_pattern_the_exit_or_the_timeout(target: Target) {
    let sandbox = target.sandbox();
    let process = start(
        &sandbox,
        r"printf '\033[1mListen'; read a; printf 'ing\033[0m on 80\n'; read b; echo bye; exit 3",
    );
    for (input, text, wait_result) in [
        (
            json!({"action": "read", "wait_for_pattern": "^Listen"}),
            "Listen\n[the pattern matched; running]",
            "matched",
        ),
        (
            json!({"action": "read", "wait_for_pattern": "Listen", "wait_ms": 50}),
            "[no new output; the wait timed out after 50 ms; running]",
            "timed_out",
        ),
        (
            json!({"action": "write", "input": "\n", "wait_for_pattern": r"Listening on \d+\n"}),
            "ing on 80\n[the pattern matched; running]",
            "matched",
        ),
        (
            json!({"action": "read", "wait_for_exit": true, "cursor": 0, "wait_ms": 600}),
            "Listening on 80\n[the wait timed out after 600 ms; running]",
            "timed_out",
        ),
        (
            json!({"action": "write", "input": "\n", "wait_for_exit": true}),
            "bye\n[ended: exit code 3]",
            "exited",
        ),
        (
            json!({"action": "read", "wait_for_pattern": "never"}),
            "[no new output; the pattern did not match; ended: exit code 3]",
            "exited",
        ),
    ] {
        let result = process(input);
        assert_eq!(result["text"], text);
        assert_eq!(result["data"]["wait_result"], wait_result);
    }
    let invalid = process(json!({"action": "read", "wait_for_pattern": "("}));
    assert_eq!(invalid["error"]["reason"], "invalid_input");
}

fn a_pattern_is_found_in_output_that_never_pauses(target: Target) {
    let sandbox = target.sandbox();
    let process = start(&sandbox, "echo ready; exec yes");
    let result =
        process(json!({"action": "read", "wait_for_pattern": "^ready$", "wait_ms": 600_000}));
    assert_eq!(result["data"]["wait_result"], "matched");
    assert_eq!(process(json!({"action": "kill"}))["data"]["running"], false);
}
