//! One agent.

use std::process::Stdio;

use nix::sys::signal::Signal;
use sandboxd_tests::{Chat, Rig, Service, Terminal, eventually, host, loopback::Response};
use serde_json::json;

use super::{log, rig, run};

#[test]
fn mistakes_go_back_and_only_the_answer_is_on_standard_output() {
    let model = Service::chat(|chat| match chat.round() {
        0 => json!([
            ["bash", {"command": "echo first"}],
            ["bash", {"command": "echo made-up-key"}],
            ["read", "{\"path\": "], ["no such\u{1b}[2J tool", {}], ["ls", ""],
        ]),
        _ => json!("Déjà fait"),
    });
    let rig = Rig::default();
    rig.set_secret("KEY", "made-up-key");
    let keys = model
        .as_model()
        .replace(" }", ", key.secret = 'KEY', parameters.temperature = 0 }");
    rig.configure(&format!(
        "[profile.default]\n{keys}\ninstructions = 'Be brief.'\npermissions.mode = 'allow_all'"
    ));
    let ran = rig.run_with_input(&["agent", "-"], "\u{feff}Go, made-up-key".as_bytes());

    assert_eq!(
        (ran.code, &*ran.stdout),
        (0, "Déjà fait\n"),
        "{}",
        ran.stderr
    );
    for words in [
        "> bash echo first",
        "! read: ",
        "Answered after 2 iterations; 20 tokens in, 6 out",
        "is kept",
    ] {
        assert!(
            ran.stderr.contains(words) && !ran.stderr.contains('\u{1b}'),
            "{}",
            ran.stderr
        );
    }
    let chat = model.chats().remove(1);
    let request = model.last();
    let [first, second, malformed, unknown, listed] = chat.results()[..] else {
        panic!("{}", chat.0)
    };
    assert_eq!(
        [first, second, chat.task()],
        ["first\n", "[redacted]\n", "Go, [redacted]"]
    );
    assert!(
        malformed.contains("JSON")
            && unknown.contains("there is no tool")
            && !listed.starts_with("error"),
        "{}",
        chat.0
    );
    assert!(chat.system().starts_with("Be brief.") && chat.tools().contains(&"grep"));
    assert_eq!(
        (request.header("authorization"), &chat.0["temperature"]),
        ("Bearer made-up-key", &json!(0))
    );
    assert!(!chat.0.to_string().contains("made-up-key"));
    assert_eq!(
        (&log(&rig, "agent")[0]["outcome"], log(&rig, "bash").len()),
        (&json!("answer"), 2)
    );
}

#[test]
fn it_stops_at_max_iterations_and_says_so() {
    let model = Service::chat(|_| json!([["ls", {}]]));
    let rig = rig(&model, "max_iterations = 3");
    rig.run(&["agent", "--name", "box", "Go"]).refused(
        3,
        &["Stopped at max_iterations after 3 iterations; 30 tokens in, 9 out"],
    );
    let ran = rig.run(&["agent", "--json", "box", "--max-iterations", "1", "Go on"]);
    assert_eq!(
        (ran.code, &ran.json()["reason"], model.seen().len()),
        (3, &json!("max_iterations"), 4)
    );
}

#[test]
fn a_later_task_sees_earlier_answers_and_the_latest_calls_as_compact_pairs() {
    let model = Service::chat(|chat| match (chat.task(), chat.round()) {
        ("talk", _) | (_, 1) => json!(format!("did {}", chat.task())),
        (task, _) => json!([["bash", {"command": format!("echo {task}; seq 2000")}]]),
    });
    let rig = rig(&model, "permissions.mode = 'allow_all'");
    run(&rig, &[], "one");
    assert!(model.chats()[1].results()[0].ends_with("2000\n"));
    rig.run(&["agent", "box", "two"]).ok();
    rig.run(&["stop"]).ok();
    for _ in 0..2 {
        rig.run(&["agent", "box", "talk"]).ok();
    }

    let chat = model.chats().pop().unwrap();
    assert_eq!(
        [chat.texts("user"), chat.texts("assistant")],
        [
            vec!["one", "two", "talk", "talk"],
            vec!["did one", "did two", "did talk"]
        ]
    );
    let [pair] = chat.texts("tool")[..] else {
        panic!("{}", chat.0)
    };
    assert!(pair.starts_with("two\n1\n") && pair.len() < 600, "{pair}");
    let call_id = pair.trim_end_matches(']').rsplit(' ').next().unwrap();
    assert!(
        rig.run(&[
            "call",
            "box",
            "read_tool_result",
            &json!({"call_id": call_id}).to_string()
        ])
        .ok()
        .contains("2000")
    );

    rig.run(&["agent", "--fresh", "box", "talk"]).ok();
    assert_eq!(model.chats().pop().unwrap().messages().len(), 2);
}

#[test]
fn selection_is_applied_to_each_message_and_a_search_adds_to_it() {
    let model = Service::chat(|chat| match (chat.task(), chat.round()) {
        ("book a flight", 0) => json!([["search_tools", {"names": ["send_invoice"]}]]),
        _ => json!("done"),
    });
    let tools = ["refund_order", "book_flight", "send_invoice"].map(|name| {
        format!("[tool.{name}]\ntype = 'function'\ndescription = 'Does it.'\ncommand = ['cat']\n")
    });
    let rig = rig(
        &model,
        &format!(
            "tools = ['*']\nselection = {{ max = 1, pinned = [] }}\n{}",
            tools.concat()
        ),
    );
    run(&rig, &[], "refund this");
    rig.run(&["agent", "box", "book a flight"]).ok();
    let declared = |chat: &Chat| chat.tools()[4..].join(" ");
    assert_eq!(
        Vec::from_iter(model.chats().iter().map(declared)),
        ["refund_order", "book_flight", "book_flight send_invoice"]
    );
}

#[test]
fn a_model_that_fails_is_asked_again_only_where_that_can_help() {
    let error = |status, code: &str| {
        Response::json(status, &json!({"error": {"message": code, "code": code}}))
            .with("retry-after-ms", "1")
    };
    let model = Service::new(
        move |request, before| match (Chat(request.json()), before) {
            (_, 0) => error(429, "slow_down"),
            (_, 1) => error(503, "busy"),
            (_, 2) => {
                let mut half = Chat::stream(&json!([["write", {"path": "half", "content": ""}]]));
                half.body.truncate(
                    half.body
                        .windows(12)
                        .rposition(|bytes| bytes == b"\"delta\":{},\"")
                        .unwrap(),
                );
                half
            }
            (chat, _) => match (chat.task(), chat.round()) {
                ("poor", _) => error(429, "insufficient_quota"),
                ("whole", _) => Response::json(
                    200,
                    &json!({"choices": [{"message": {"content": "at once"}, "finish_reason": "length"}]}),
                ),
                ("cut", 0) => Response::json(
                    200,
                    &json!({"choices": [{"message": {"tool_calls": [{"function": {"name": "ls"}}]}, "finish_reason": "length"}]}),
                ),
                ("cut", _) => Chat::stream(&json!(chat.results()[0])),
                ("long", _) => Response::new(
                    200,
                    "text/event-stream",
                    "data: {\"error\": {\"code\": 400, \"message\": \"too long\"}}\n\n",
                ),
                ("page", _) => Response::new(200, "text/html", "<html>"),
                (_, 0 | 1) => Chat::stream(&json!([["bash", {"command": "seq 5000"}]])),
                _ if chat.texts("tool").concat().len() > 30_000 => {
                    error(400, "context_length_exceeded")
                }
                _ => Chat::stream(&json!("fits")),
            },
        },
    );
    let rig = rig(&model, "permissions.mode = 'allow_all'");
    assert_eq!(run(&rig, &[], "go")["answer"], "fits");
    assert!(
        log(&rig, "write").is_empty()
            && model.chats().pop().unwrap().results()[0].ends_with("5000\n")
    );

    let before = model.seen().len();
    rig.run(&["agent", "box", "poor"])
        .refused(1, &["insufficient_quota", "add credit"]);
    assert_eq!(model.seen().len(), before + 1);
    let cut = rig.run(&["agent", "box", "whole"]);
    assert_eq!(cut.stdout, "at once\n");
    cut.refused(3, &["cut the answer short (length)", "tokens not reported"]);
    assert!(
        rig.run(&["agent", "box", "cut"])
            .ok()
            .starts_with("error: the input of ls is wrong")
    );
    rig.run(&["agent", "--fresh", "box", "long"])
        .refused(1, &["refused: too long"]);
    rig.run(&["agent", "--fresh", "box", "page"])
        .refused(1, &["check its base_url"]);
}

#[test]
fn an_image_is_shown_to_the_model_and_left_out_for_one_that_refuses_it() {
    let model = Service::new(|request, _| match Chat(request.json()) {
        chat if chat.round() == 0 => Chat::stream(&json!([["read", {"path": "dot.png"}]])),
        chat if chat.0.to_string().contains("data:image/png;base64,iVBOR") => {
            Response::json(400, &json!({"error": "no images"}))
        }
        chat => Chat::stream(&json!(chat.results()[0])),
    });
    let rig = rig(&model, "");
    let directory = rig.directory(&[("dot.png", crate::builtin::images::blank_png(1, 1))]);
    let answer = run(&rig, &["--copy", directory.to_str().unwrap()], "look")["answer"].take();
    assert!(
        answer
            .as_str()
            .unwrap()
            .ends_with("the model did not take it]")
            && model.seen().len() == 3,
        "{answer}"
    );
}

#[test]
fn approvals_come_in_place_one_after_another_and_may_be_given_elsewhere() {
    let model = Service::chat(|chat| match chat.round() {
        0 => json!([["bash", {"command": "printf one"}]]),
        1 => json!([["bash", {"command": "printf two"}], ["bash", {"command": "printf two"}]]),
        _ => json!(format!(
            "{} denied",
            chat.results()
                .iter()
                .filter(|text| text.contains("not now"))
                .count()
        )),
    });
    let rig = rig(&model, "");
    let mut terminal = Terminal::run(&rig, &["agent", "Go"]);
    assert!(terminal.expect("Allow? [").contains("printf one"));
    rig.run(&["approve", rig.next_approval()["call_id"].as_str().unwrap()])
        .ok();
    for keys in ["y\n", "not now\n"] {
        assert!(terminal.expect("Allow? [").contains("printf two"));
        terminal.send(keys);
    }
    terminal.expect("1 denied");
    assert_eq!(terminal.exit_code(), 0);
}

#[test]
fn an_interrupt_cancels_running_and_waiting_calls_and_keeps_the_sandbox() {
    let model = Service::chat(
        |chat| match (chat.task(), chat.system().contains("sub-agent")) {
            ("again", _) => json!("here"),
            ("write", _) => json!([["write", {"path": "a", "content": ""}]]),
            (_, true) => json!([["bash", {"command": "sleep 4321"}]]),
            _ => {
                json!([["spawn_agent", {"task": "sleep"}], ["spawn_agent", {"task": "write"}], ["ls", {}]])
            }
        },
    );
    let rig = rig(
        &model,
        "permissions.allow = ['bash']\nsubagents = ['default']",
    );
    let agent = rig
        .command(&["agent", "--name", "box", "Go"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    rig.next_approval();
    let is_asleep = || {
        rig.run(&["exec", "box", "sh", "-c", "cat /proc/[0-9]*/cmdline; :"])
            .ok()
            .contains("4321")
    };
    eventually("the command runs", is_asleep);
    rig.run(&["agent", "box", "again"])
        .refused(1, &["an agent is at work"]);

    host::signal(agent.id() as i32, Signal::SIGINT);
    sandboxd_tests::Ran::from(agent.wait_with_output().unwrap())
        .refused(130, &["Cancelled", "is kept"]);
    eventually("all is cancelled", || {
        !is_asleep()
            && ["agent", "spawn_agent", "bash", "write"]
                .iter()
                .all(|tool| log(&rig, tool)[0]["status"] == "error")
    });
    assert_eq!(
        (
            rig.run(&["approvals", "--json"]).json(),
            rig.run(&["agent", "box", "again"]).ok()
        ),
        (json!([]), "here\n".into())
    );
    assert_eq!(model.chats().pop().unwrap().texts("user"), ["Go", "again"]);
    assert!(log(&rig, "ls").is_empty());
}

#[test]
fn what_cannot_work_is_a_setup_error_and_leaves_no_sandbox() {
    let rig = Rig::default();
    let model = "model = { base_url = 'http://127.0.0.1:1', name = 'a' }";
    for (keys, words) in [
        ("", "no model"),
        ("subagents = ['default']", "subagents needs a model"),
        ("handoffs = ['default']", "handoffs needs a model"),
        (
            &format!("{model}\nsubagents = ['absent']"),
            "there is no profile \"absent\"",
        ),
        (
            &format!("{model}\nmax_iterations = 0"),
            "max_iterations is 0",
        ),
        (
            &model.replace(" }", ", key.secret = 'NONE' }"),
            "NONE is not set",
        ),
        (
            &format!(
                "{model}\nsandbox = false\nhandoffs = ['coder']\n[profile.coder]\nsandbox = {{}}"
            ),
            "coder needs a sandbox",
        ),
        (
            &format!(
                "{model}\nsubagents = ['bad']\n[profile.bad]\npermissions.allow = ['nonsense']"
            ),
            "nonsense",
        ),
        (
            "tools = ['ask']\n[tool.ask]\ntype = 'agent'\ndescription = 'Asks.'\nprofile = 'default'",
            "has a model",
        ),
    ] {
        rig.configure(&format!("[profile.default]\n{keys}"));
        rig.run(&["agent", "Go"]).refused(2, &[words]);
    }
    rig.configure(&format!("[profile.default]\n{model}"));
    rig.run(&["agent", "mend", "the", "test"])
        .refused(2, &["put it in quotes"]);
    rig.run(&["agent", " "]).refused(2, &["the task is empty"]);
    rig.run(&["agent", "--image", "a", "box", "Go"])
        .refused(2, &["options for a new sandbox"]);
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
}
