//! `ask_user`. Elicitation is tested in `tests/python`.

use std::thread;

use sandboxd_tests::{Rig, Terminal};
use serde_json::{Value, json};

use super::sandbox_with;

fn form() -> Value {
    json!({"questions": [
        {"question": "Which colour?\u{1b}[2J", "choices": ["red", "dark, green"]},
        {"question": "Which days?", "choices": ["Mon", "Tue", "Wed"], "multiple": true},
        {"question": "Anything else?"},
    ]})
}

fn answers(result: &Value) -> Value {
    result["data"]["answers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| one["answer"].clone())
        .collect()
}

#[test]
fn a_form_waits_in_any_mode_until_it_is_answered_in_full() {
    let sandbox = sandbox_with(Rig::default(), "sandbox = false\nask_user = true");
    let rig = &sandbox.rig;
    thread::scope(|scope| {
        let call = scope.spawn(|| sandbox.call("ask_user", form()));
        let waiting = rig.next_approval();
        let id = waiting["call_id"].as_str().unwrap();
        assert_eq!(
            waiting["questions"][1]["choices"],
            json!(["Mon", "Tue", "Wed"])
        );
        rig.run(&["approve", id]).refused(2, &["sandboxctl answer"]);
        rig.run(&["answer", id, "blue", "1", "x"])
            .refused(2, &["answer 1 is none of"]);
        rig.run(&["answer", id, "red"]).refused(2, &["it has 3"]);
        rig.run(&["answer", id, "Dark, Green", "3,mon", "-1"]).ok();
        assert_eq!(
            answers(&call.join().unwrap()),
            json!(["dark, green", ["Wed", "Mon"], "-1"])
        );

        let call = scope.spawn(|| {
            sandbox.call(
                "ask_user",
                json!({"questions": [{"question": "?", "choices": ["2", "4"]}]}),
            )
        });
        let id = rig.next_approval()["call_id"].as_str().unwrap().to_owned();
        assert!(rig.run(&["approvals", &id]).ok().contains("- 4"));
        rig.run(&["answer", &id, "1"]).refused(2, &["is none of"]);
        rig.run(&[
            "deny",
            rig.next_approval()["call_id"].as_str().unwrap(),
            "--reason",
            "you decide",
        ])
        .ok();
        let result = call.join().unwrap();
        assert!(
            result["status"] == "denied" && result["text"].as_str().unwrap().contains("you decide"),
            "{result}"
        );
    });
    for questions in [
        json!([]),
        json!([{"question": " "}]),
        json!([{"question": "?", "choices": ["a", "a"]}]),
        json!(["?"]),
    ] {
        sandbox.failure("ask_user", json!({"questions": questions}), "invalid_input");
    }
}

#[test]
fn a_terminal_shows_the_form_in_place() {
    let sandbox = sandbox_with(Rig::default(), "sandbox = false\nask_user = true");
    let questions = format!("questions={}", form()["questions"]);
    let mut terminal = Terminal::run(&sandbox.rig, &["call", &sandbox.id, "ask_user", &questions]);
    assert!(!terminal.expect("Number: ").contains("\u{1b}[2J"));
    for (keys, next) in [
        ("7\n", "is none of"),
        ("2\n", "by commas: "),
        ("\n", "Answer: "),
        ("ça va\n", r#"answered: "ça va""#),
    ] {
        terminal.send(keys);
        terminal.expect(next);
    }
    assert_eq!(terminal.exit_code(), 0);
}
