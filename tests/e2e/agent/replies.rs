//! Replies that come in unusual shapes, are empty, or fail.

use std::thread;

use sandboxd_tests::{Chat, Service, loopback::Response};
use serde_json::{Value, json};

use super::{log, rig, run};

/// Streams one chunk for each of `choices`. It costs 10 tokens in and 3 out.
fn stream(choices: &Value) -> Response {
    let mut events = String::new();
    for choice in choices.as_array().unwrap() {
        events += &format!("data: {}\n\n", json!({"choices": [choice]}));
    }
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}});
    Response::new(
        200,
        "text/event-stream",
        format!("{events}data: {usage}\n\ndata: [DONE]\n\n"),
    )
}

/// A model whose reply is the list of choices that the task spells out.
fn echoing_model() -> Service {
    Service::new(|request, _| {
        stream(&serde_json::from_str(Chat(request.json()).texts("user")[0]).unwrap())
    })
}

#[test]
fn content_in_parts_and_in_strings_is_one_answer_without_the_thinking() {
    let thinking = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hmm. "}]});
    let model = Service::new(move |_, before| match before {
        0 => stream(&json!([
            {"delta": {"content": [thinking, {"type": "text", "text": "Do "}, "not "]}},
            {"delta": {"content": "deploy"}},
            {"delta": {"content": {"type": "output_text", "text": " today"}}, "finish_reason": "end_turn"},
        ])),
        _ => {
            let message =
                json!({"content": [thinking, {"type": "text", "text": "Not "}, {"text": "yet"}]});
            Response::json(
                200,
                &json!({"choices": [{"delta": null, "message": message}]}),
            )
        }
    });
    let rig = rig(&model, "sandbox = false");
    assert_eq!(run(&rig, &[], "Deploy?")["answer"], "Do not deploy today");
    assert_eq!(rig.run(&["agent", "box", "Now?"]).ok(), "Not yet\n");
}

#[test]
fn a_reply_that_is_empty_or_fails_is_tried_three_times_and_is_then_an_error() {
    let call = json!({"index": 0, "id": "a", "function": {"name": "calculate", "arguments": r#"{"expression": "1"}"#}});
    let half = json!({"content": "All is"});
    let cases = [
        (json!([]), "an empty reply"),
        (
            json!([{"delta": {"content": " \n"}, "finish_reason": "stop"}]),
            "an empty reply",
        ),
        (
            json!([{"delta": {"reasoning_content": "Hmm"}, "finish_reason": "stop"}]),
            "an empty reply",
        ),
        (
            json!([{"delta": half, "finish_reason": "error"}, {"delta": {}, "finish_reason": "stop"}]),
            "with error",
        ),
        (
            json!([{"delta": {"tool_calls": [call]}, "finish_reason": "error"}]),
            "with error",
        ),
        (
            json!([{"delta": {}, "finish_reason": "MALFORMED_FUNCTION_CALL"}]),
            "with MALFORMED_FUNCTION_CALL",
        ),
        (
            json!([{"delta": half, "finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}]),
            "MALFORMED",
        ),
        (
            json!([{"delta": half, "finish_reason": "stop", "native_finish_reason": "UNEXPECTED_TOOL_CALL"}]),
            "UNEXP",
        ),
        (
            json!([{"delta": half, "finish_reason": "abort"}]),
            "with abort",
        ),
        (
            json!([{"delta": half, "error": {"message": "the provider went away"}}]),
            "the provider went away",
        ),
        (
            json!([{"delta": half, "finish_reason": "tool_calls"}]),
            "sent none",
        ),
    ];
    let model = echoing_model();
    let rig = rig(&model, "sandbox = false\nutilities = true");
    thread::scope(|scope| {
        for (choices, words) in &cases {
            scope.spawn(|| {
                let ran = rig.run(&["agent", &choices.to_string()]);
                assert_eq!(ran.stdout, "");
                ran.refused(1, &[words]);
            });
        }
    });
    assert_eq!(model.seen().len(), 3 * cases.len());
    assert!(log(&rig, "calculate").is_empty());
}

#[test]
fn a_good_reply_after_failed_ones_is_the_answer_and_all_their_tokens_count() {
    let model = Service::new(|_, before| match before {
        0 => stream(&json!([{"delta": {"content": "Half"}, "finish_reason": "error"}])),
        1 => Chat::stream(&json!("")),
        _ => Chat::stream(&json!("Whole")),
    });
    let end = run(&rig(&model, "sandbox = false"), &[], "Go");
    assert_eq!(
        [&end["answer"], &end["iterations"], &end["input_tokens"]],
        [&json!("Whole"), &json!(1), &json!(30)]
    );
}

#[test]
fn a_limit_a_filter_or_a_refusal_is_unfinished_by_any_name_and_is_not_tried_again() {
    let model = echoing_model();
    let rig = rig(&model, "sandbox = false");
    let cases = [
        (json!([{"delta": {}, "finish_reason": "length"}]), "length"),
        (
            json!([{"delta": {"content": "All is"}, "finish_reason": "MAX_TOKENS"}]),
            "length",
        ),
        (
            json!([{"delta": {"content": "All is"}, "finish_reason": "SAFETY"}]),
            "content_filter",
        ),
        (
            json!([{"delta": {"refusal": "I cannot"}}, {"delta": {}, "finish_reason": "stop"}]),
            "content_filter",
        ),
    ];
    for (choices, reason) in &cases {
        let ran = rig.run(&["agent", "--json", &choices.to_string()]);
        assert_eq!(
            (ran.code, &ran.json()["reason"]),
            (3, &json!(reason)),
            "{choices}"
        );
    }
    assert_eq!(model.seen().len(), cases.len());
}

#[test]
fn a_sub_agent_whose_replies_stay_empty_is_a_failed_call() {
    let model = echoing_model();
    let rig = rig(
        &model,
        "sandbox = false\nsubagents = ['default']\ntools = ['helper']\npermissions.mode = 'allow_all'\n\
         [tool.helper]\ntype = 'agent'\ndescription = 'Helps.'\nprofile = 'default'",
    );
    rig.run(&["create", "--name", "box"]).ok();
    for (tool, finish_reason, words) in [
        ("spawn_agent", "stop", "sent an empty reply"),
        ("helper", "stop", "sent an empty reply"),
        ("spawn_agent", "length", "before any text (length)"),
    ] {
        let task = json!([{"delta": {}, "finish_reason": finish_reason}]).to_string();
        let ran = rig.run(&[
            "call",
            "--json",
            "box",
            tool,
            &json!({"task": task}).to_string(),
        ]);
        let result = ran.json();
        assert_eq!(
            (ran.code, &result["status"]),
            (1, &json!("error")),
            "{result}"
        );
        assert!(result["text"].as_str().unwrap().contains(words), "{result}");
    }
}
