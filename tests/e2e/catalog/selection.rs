//! Selection, `search_tools` and `tool_history`.

use sandboxd_tests::{Rig, Service, loopback::Response};
use serde_json::json;

use super::{config, sandbox_with, tool};

const ALWAYS: [&str; 4] = [
    "read_tool_result",
    "todo_write",
    "search_tools",
    "tool_history",
];

fn library() -> String {
    ["refund_order", "find_order", "book_flight", "send_invoice"]
        .map(|name| tool(name, "function", "command = ['cat']"))
        .concat()
}

#[test]
fn a_message_or_a_search_binds_tools_and_an_unbound_one_says_how() {
    let sandbox = sandbox_with(
        Rig::default(),
        "selection = { max = 1, pinned = ['read', 'send_*'] }",
        &library(),
    );
    let given = |options: &[&str]| {
        Vec::from_iter(
            sandbox
                .tools(options)
                .into_iter()
                .filter(|name| !ALWAYS.contains(&&**name)),
        )
    };
    assert_eq!(given(&[]), ["read", "send_invoice"]);
    assert!(
        sandbox
            .failure("refund_order", json!({}), "not_bound")
            .contains(r#"search_tools {"names":["refund_order"]}"#)
    );

    assert_eq!(
        given(&["--message", "I want my orders REFUNDED"]),
        ["read", "send_invoice", "refund_order"]
    );
    assert_eq!(given(&["--message", "zebra"]), ["read", "send_invoice"]);
    sandbox.data("refund_order", json!({}));

    let listed = sandbox.data("search_tools", json!({}));
    let flight = listed["tools"]
        .as_array()
        .unwrap()
        .iter()
        .find(|tool| tool["name"] == "book_flight")
        .unwrap();
    assert_eq!(flight["state"], "unbound");
    sandbox.failure("call_tool", json!({"name": "book_flight"}), "not_bound");
    let bound = sandbox.data(
        flight["bind"]["tool"].as_str().unwrap(),
        flight["bind"]["input"].clone(),
    );
    assert_eq!(
        bound["tools"][0]["input_schema"]["properties"],
        json!({"id": {"type": "string"}})
    );
    assert_eq!(
        sandbox.data(
            "search_tools",
            json!({"query": "run a shell script", "limit": 1})
        )["tools"][0]["name"],
        "bash"
    );
    assert!(
        sandbox
            .failure("search_tools", json!({"names": ["find_ordr"]}), "not_found")
            .contains("did you mean find_order")
    );

    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(given(&[]), ["read", "send_invoice", "book_flight", "bash"]);
    let result = sandbox.call(
        "call_tool",
        json!({"name": "book_flight", "arguments": {"id": "7"}}),
    );
    assert_eq!(
        (&result["tool"], &result["data"]["result"]),
        (&json!("book_flight"), &json!({"id": "7"}))
    );
    sandbox.failure(
        "call_tool",
        json!({"name": "call_tool", "arguments": {"name": "bash"}}),
        "invalid_input",
    );
    sandbox.failure("find_order", json!({}), "not_bound");
}

#[test]
fn embeddings_are_asked_for_once_and_hybrid_says_when_it_lacks_them() {
    let api = Service::embeddings(&["flight plane", "refund money", "invoice bill"]);
    let rig = Rig::default();
    rig.set_secret("KEY", "made-up-key");
    let profile = |mode, url: &str| {
        format!(
            "sandbox = {{}}\nselection = {{ mode = '{mode}', max = 1 }}\nembeddings = {{ base_url = '{url}/v1', name = 'small', key.secret = 'KEY' }}"
        )
    };
    let sandbox = sandbox_with(rig, &profile("vector", &api.url), &library());
    let pick = |message| sandbox.tools(&["--message", message]).pop().unwrap();

    assert_eq!(pick("get me on a plane, made-up-key"), "book_flight");
    let asked = api.last();
    assert_eq!(
        (&*asked.path, asked.header("authorization")),
        ("/v1/embeddings", "Bearer made-up-key")
    );
    assert_eq!(
        (&asked.json()["model"], &asked.json()["input"]),
        (&json!("small"), &json!(["get me on a plane, [redacted]"]))
    );
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(
        (pick("I want my money back").as_str(), api.seen().len()),
        ("refund_order", 3)
    );

    let down =
        Service::new(|_, _| Response::new(500, "", "out of cheese").with("retry-after-ms", "1"));
    sandbox
        .rig
        .configure(&config(&profile("hybrid", &down.url), &library()));
    let ran = sandbox.rig.run(&["tools", "--message", "book a flight"]);
    assert!(
        ran.stdout.contains("book_flight")
            && ran.stderr.contains("only keywords")
            && ran.stderr.contains("out of cheese")
    );
    assert_eq!(down.seen().len(), 3);
    sandbox
        .rig
        .configure(&config(&profile("vector", &down.url), &library()));
    sandbox
        .rig
        .run(&["tools", "--message", "book a flight"])
        .refused(1, &["out of cheese"]);
    sandbox
        .rig
        .configure(&config("selection.mode = 'hybrid'", &library()));
    sandbox
        .rig
        .run(&["create"])
        .refused(2, &["needs embeddings", "config.toml:3"]);
}

#[test]
fn the_history_lists_calls_and_reads_any_result_by_characters() {
    let sandbox = sandbox_with(Rig::default(), "selection = true", &library());
    let short = sandbox.call("bash", json!({"command": "printf 'aé😀b'; exit 3"}));
    let long = sandbox.call(
        "bash",
        json!({"command": "yes é | head -n 300000; printf end"}),
    );
    sandbox.data("ls", json!({}));

    let page = sandbox.data("tool_history", json!({"tool": "bash", "length": 1}));
    assert_eq!(
        (&page["calls"][0]["call_id"], &page["next_offset"]),
        (&long["call_id"], &json!(1))
    );
    let read = |call: &serde_json::Value, offset| {
        sandbox.data(
            "tool_history",
            json!({"call_id": call["call_id"], "offset": offset, "length": 3}),
        )
    };
    assert_eq!(read(&short, 1)["content"], "é😀b");
    assert_eq!(
        read(&long, 599_998),
        json!({"content": "é\ne", "next_offset": 600_001, "total_characters": 600_003, "status": "ok"})
    );
    let other = sandbox.rig.run(&["create"]).ok();
    sandbox
        .rig
        .run(&[
            "call",
            other.trim(),
            "tool_history",
            &json!({"call_id": short["call_id"]}).to_string(),
        ])
        .refused(1, &["there is no call"]);
}
