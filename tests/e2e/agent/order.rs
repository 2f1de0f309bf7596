//! The order in which the calls of one reply run.

use std::sync::Barrier;

use sandboxd_tests::{Service, Target, loopback::Response};
use serde_json::{Value, json};

use super::{rig, run};

on_targets!(each_call_sees_what_the_calls_before_it_changed);

/// A model that makes `calls` in one reply, and then answers with their results.
fn model_that_calls(calls: Value) -> Service {
    Service::chat(move |chat| {
        if chat.round() == 0 {
            calls.clone()
        } else {
            json!(chat.results().join("|"))
        }
    })
}

fn each_call_sees_what_the_calls_before_it_changed(target: Target) {
    let mut calls = vec![json!(["write", {"path": "count", "content": "step 0;"}])];
    for step in 1..=10 {
        let old = format!("step {};", step - 1);
        calls.push(json!(["edit", {"path": "count", "old_string": old, "new_string": format!("half {step};")}]));
        calls.push(json!(["bash", {"command": "cat count; sed -i s/half/step/ count"}]));
        calls.push(json!(["read", {"path": "count"}]));
    }
    let model = model_that_calls(calls.into());
    let rig = target.rig();
    rig.configure(&format!("[profile.default]\n{}", model.as_model()));
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);
    sandbox.rig.run(&["agent", &sandbox.id, "Go"]).ok();

    let chat = model.chats().pop().unwrap();
    let results = chat.results();
    assert_eq!(results.len(), 31);
    for (step, round) in (1..).zip(results[1..].chunks(3)) {
        assert!(
            round[1].starts_with(&format!("half {step};")),
            "{results:?}"
        );
        assert!(round[2].contains(&format!("step {step};")), "{results:?}");
    }
}

#[test]
fn reads_overlap_and_a_later_change_waits_for_them() {
    // Neither read is answered unless the other has been sent.
    let both_sent = Barrier::new(2);
    let shop = Service::new(move |request, before| {
        if request.path.starts_with("/look") {
            both_sent.wait();
        }
        Response::json(200, &json!(format!("request {before}")))
    });
    let model = model_that_calls(json!([
        ["buy", {}],
        ["look", {}],
        ["look", {}],
        ["buy", {}]
    ]));
    let tool = |name: &str, safety: &str| {
        format!(
            "[tool.{name}]\ntype = 'http'\ndescription = 'Does it.'\nurl = '{}/{name}'\nsafety = '{safety}'\n",
            shop.url
        )
    };
    let keys = "sandbox = false\ntools = ['*']\npermissions.mode = 'allow_all'";
    let end = run(
        &rig(
            &model,
            &format!("{keys}\n{}{}", tool("look", "read"), tool("buy", "write")),
        ),
        &[],
        "Go",
    );

    assert_eq!(
        end["answer"].as_str().unwrap().matches("request ").count(),
        4,
        "{end}"
    );
    let paths = Vec::from_iter(shop.seen().into_iter().map(|request| request.path));
    assert_eq!(paths, ["/buy", "/look", "/look", "/buy"]);
}

#[test]
fn sub_agents_overlap_and_the_calls_around_them_do_not() {
    let both_started = Barrier::new(2);
    let model = Service::chat(move |chat| match (chat.task(), chat.round()) {
        ("Go", 0) => json!([
            ["write", {"path": "plan", "content": "planned\n"}],
            ["spawn_agent", {"task": "one"}],
            ["helper", {"task": "two"}],
            ["read", {"path": "two"}],
        ]),
        ("Go", _) => json!(chat.results()[3]),
        (task, 0) => {
            both_started.wait();
            json!([["bash", {"command": format!("cp plan {task}")}]])
        }
        _ => json!("copied"),
    });
    let rig = rig(
        &model,
        "subagents = ['default']\ntools = ['helper']\npermissions.mode = 'allow_all'\n\
         [tool.helper]\ntype = 'agent'\ndescription = 'Helps.'\nprofile = 'default'",
    );
    let end = run(&rig, &[], "Go");
    assert!(end["answer"].as_str().unwrap().contains("planned"), "{end}");
}
