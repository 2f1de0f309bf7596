//! The settings of every declared tool: safety, approval, limits, exposure and activity.

use std::{io::Read, net::TcpListener};

use sandboxd_tests::{
    Rig, Served, Service, Target,
    loopback::{self, Response},
};
use serde_json::{Value, json};

use super::{config, sandbox_with, tool};

#[test]
fn safety_and_rules_decide_and_requires_approval_always_asks() {
    let rig = Rig::default();
    let url = "url = 'https://example.com'";
    let tools = [
        ("look", "safety = 'read'"),
        ("change", ""),
        ("wipe", "safety = 'destructive'"),
        ("watched", "read_only = true\nrequires_approval = true"),
        ("shop_a", ""),
        ("shop_b", "read_only = true"),
    ];
    let tools = tools
        .map(|(name, keys)| tool(name, "http", &format!("{url}\n{keys}")))
        .concat();
    rig.configure(&config(
        "permissions = { allow = ['watched', 'shop_*'], deny = ['shop_b'] }",
        &tools,
    ));
    for (mode, expected) in [
        ("default", "allow ask ask ask allow deny"),
        ("accept_edits", "allow ask ask ask allow deny"),
        ("read_only", "allow deny deny ask allow deny"),
        ("allow_all", "allow allow allow ask allow deny"),
    ] {
        let decide = |name| {
            rig.run(&["policy", "check", "--mode", mode, name])
                .ok()
                .split(':')
                .next()
                .unwrap()
                .to_owned()
        };
        assert_eq!(
            ["look", "change", "wipe", "watched", "shop_a", "shop_b"]
                .map(decide)
                .join(" "),
            expected,
            "{mode}"
        );
    }
}

#[test]
fn a_star_denies_built_in_tools_too_and_allows_none_of_them() {
    let rig = Rig::default();
    for (rules, expected) in [
        ("allow = ['*']", "ask"),
        ("deny = ['*']", "deny"),
        ("deny = ['ba*']", "deny"),
    ] {
        rig.configure(&config(
            &format!("permissions.{rules}"),
            &tool("t", "function", "command = 'cat'"),
        ));
        assert!(
            rig.run(&["policy", "check", "bash", "command=date"])
                .ok()
                .starts_with(expected),
            "{rules}"
        );
    }
}

#[test]
fn an_approval_shows_the_request_and_outlasts_the_controller() {
    let echo = Service::echo();
    let rig = Rig::default();
    let keys = format!("url = '{}/a'\nbody.order = '{{{{id}}}}'", echo.url);
    rig.configure(&config(
        "",
        &(tool("change", "http", &keys)
            + &tool("wipe", "http", &format!("{keys}\nsafety = 'destructive'"))),
    ));
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    for (name, said) in [
        ("change", "now allows change"),
        ("wipe", "No rule was added"),
    ] {
        let pending = sandbox
            .rig
            .run(&["call", "--json", "--no-wait", &sandbox.id, name, "id=7"])
            .json();
        let id = pending["call_id"].as_str().unwrap();
        sandbox.rig.run(&["stop"]).ok();
        let detail = sandbox.rig.run(&["approvals", "--json", id]).json()["detail"].clone();
        assert_eq!(
            detail,
            format!(
                "POST {}/a\ncontent-type: application/json\n\n{{\"order\":\"7\"}}",
                echo.url
            )
        );
        assert!(
            sandbox
                .rig
                .run(&["approve", "--always", id])
                .stderr
                .contains(said)
        );
        sandbox.rig.run(&["result", id]).ok();
    }
    assert_eq!(echo.seen().len(), 2);
}

#[test]
fn only_what_is_safe_to_repeat_is_retried() {
    let flaky = Service::new(|_, number| {
        if number % 3 == 2 {
            Response::json(200, &json!(number))
        } else {
            Response::new(503, "", "").with("Retry-After", "0")
        }
    });
    let silent = loopback::listen(|mut stream| drop(stream.read_to_end(&mut Vec::new())));
    let closed = TcpListener::bind("127.0.0.2:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let tools = [
        tool(
            "look",
            "http",
            &format!("url = '{}'\nretry = 2\nread_only = true", flaky.url),
        ),
        tool(
            "change",
            "http",
            &format!("url = '{}'\nretry = 2\nmethod = 'POST'", flaky.url),
        ),
        tool(
            "slow_look",
            "http",
            &format!("url = 'http://{silent}'\ntimeout = '200ms'\nread_only = true"),
        ),
        tool(
            "slow_change",
            "http",
            &format!("url = 'http://{silent}'\ntimeout = 0.2"),
        ),
        tool(
            "unsent",
            "http",
            &format!("url = 'http://{closed}'\nretry = 1"),
        ),
    ];
    let sandbox = sandbox_with(Rig::default(), "", &tools.concat());

    assert_eq!(sandbox.data("look", json!({}))["result"], 2);
    sandbox.failure("change", json!({}), "outcome_unknown");
    assert_eq!(flaky.seen().len(), 4);
    sandbox.failure("slow_look", json!({}), "timed_out");
    sandbox.failure("slow_change", json!({}), "outcome_unknown");
    sandbox.failure("unsent", json!({}), "unavailable");
}

#[test]
fn a_rate_limit_counts_all_sandboxes_and_disabling_acts_at_once() {
    let echo = Service::echo();
    let limited = tool(
        "t",
        "http",
        &format!("url = '{}'\nrate_limit = '2/day'", echo.url),
    );
    let sandbox = sandbox_with(Rig::default(), "", &limited);
    let other = sandbox.rig.run(&["create", "--mode", "allow_all"]).ok();

    sandbox.data("t", json!({}));
    sandbox.rig.run(&["call", other.trim(), "t"]).ok();
    sandbox
        .rig
        .configure(&config("# An edit elsewhere", &limited));
    assert!(
        sandbox
            .failure("t", json!({}), "rate_limited")
            .contains("try again in")
    );

    sandbox
        .rig
        .configure(&config("", &format!("{limited}enabled = false")));
    assert!(
        sandbox
            .failure("t", json!({}), "not_found")
            .contains("disabled")
    );
    assert!(!sandbox.tools(&["--all"]).contains(&"t".into()));
    sandbox.rig.configure("not TOML");
    sandbox.failure("t", json!({}), "setup");
    assert_eq!(
        (sandbox.bash("echo built in"), echo.seen().len()),
        ("built in\n".into(), 2)
    );
}

#[test]
fn a_hidden_tool_is_the_hosts_alone_and_activity_decides_what_end_users_see() {
    let echo = Service::echo();
    let served = Served::start(Rig::default(), &[]);
    let tools = [
        ("secret_one", "exposure = 'hidden'\nactivity = 'hidden'"),
        ("quiet", "activity = 'hidden'"),
        ("usual", ""),
        ("open", "activity = 'full'"),
    ];
    let tools = tools.map(|(name, keys)| {
        tool(
            name,
            "http",
            &format!("url = '{}'\nread_only = true\n{keys}", echo.url),
        )
    });
    served
        .rig
        .configure(&config("selection.mode = 'all'", &tools.concat()));
    served.rig.run(&["create", "--name", "box"]).ok();
    let token = served.token(&["--role", "caller", "--sandbox", "box"]);
    let as_model = |words: &[&str]| served.run_as(&token, words);

    let by_host = served
        .rig
        .run(&["call", "--json", "--as-host", "box", "secret_one"])
        .json();
    assert_eq!(by_host["status"], "ok");
    as_model(&["call", "--as-host", "box", "secret_one"]).refused(2, &["cannot call as the host"]);
    as_model(&["result", by_host["call_id"].as_str().unwrap()]).refused(2, &["there is no call"]);
    as_model(&[
        "call",
        "box",
        "read_tool_result",
        &json!({"call_id": by_host["call_id"]}).to_string(),
    ])
    .refused(1, &["there is no call"]);
    for words in [
        &["tools", "--json", "--all", "box"][..],
        &["call", "box", "search_tools"],
        &["call", "box", "tool_history"],
        &["call", "box", "secret_on"],
    ] {
        let text = as_model(words).stdout;
        assert!(
            text.contains("search_tools") && !text.contains("secret_one"),
            "{text}"
        );
    }
    served
        .rig
        .run(&["call", "box", "secret_one"])
        .refused(1, &["there is no tool"]);

    let rpc = served.rpc(&token);
    let mut events = rpc
        .open("Watch", json!({}))
        .unwrap()
        .map(|event| event.unwrap()["entry"].take());
    assert_eq!(events.next(), Some(Value::Null));
    served.rig.run(&["exec", "box", "true"]).ok();
    for name in ["quiet", "usual", "open"] {
        as_model(&["call", "box", name, "id=private"]).ok();
    }
    let seen = Vec::from_iter(events.filter(|entry| entry["status"] != "running").take(2));
    assert!(
        seen[0]["tool"] == "usual" && !seen[0].to_string().contains("private"),
        "{seen:?}"
    );
    assert!(
        seen[1]["tool"] == "open" && seen[1]["argumentsJson"] == r#"{"id":"private"}"#,
        "{seen:?}"
    );
    assert!(
        !served
            .rig
            .run(&["log", "--end-user"])
            .ok()
            .contains("quiet")
            && served.rig.run(&["log"]).ok().contains("quiet")
    );
}
