//! Code Mode.

use std::sync::Barrier;

use sandboxd_tests::{Rig, Sandbox, Service, Target, eventually, loopback::Response};
use serde_json::{Value, json};

use super::{config, sandbox_with, tool};

everywhere!(a_cell_calls_tools_and_returns_what_it_prints);

fn a_cell_calls_tools_and_returns_what_it_prints(target: Target) {
    let rig = target.rig();
    rig.configure("[profile.default]\ncode_mode = true");
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);
    let code = r#"await Promise.all(["a", "b"].map(name => tools.write({path: `${name}.txt`, content: "é"})));
        const {text} = await tools.glob({pattern: "*.txt"});
        console.log(text.trim().split("\n").sort(), new Map([[1, 2n]]), typeof fetch, typeof require); return "unseen""#;

    let result = sandbox.call("run_code", json!({"code": code}));

    assert_eq!(
        result["text"], "[\"a.txt\",\"b.txt\"] {\"1\":\"2\"} undefined undefined\n",
        "{result}"
    );
    let inner = sandbox
        .log()
        .into_iter()
        .filter(|entry| entry["parent_call_id"] == result["call_id"]);
    assert_eq!(
        Value::from_iter(inner.map(|entry| entry["tool"].clone())),
        json!(["write", "write", "glob"])
    );
}

fn cells(more: &str) -> Sandbox {
    sandbox_with(
        Rig::default(),
        &format!("code_mode = true\n{more}"),
        &(tool("same", "function", "command = ['cat']")
            + &tool("large", "function", "command = 'echo [9007199254740993,1]'")),
    )
}

#[test]
fn calls_run_side_by_side_even_with_no_workspace() {
    let all_there = Barrier::new(4);
    let service = Service::new(move |request, _| {
        (
            all_there.wait(),
            Response::json(200, &json!({"path": request.path})),
        )
            .1
    });
    let keys = format!(
        "url = '{}/{{{{id}}}}'\nread_only = true\noutput.properties.path.type = 'string'",
        service.url
    );
    let rig = Rig::default();
    rig.configure(&config(
        "sandbox = false\nexposure = 'code_mode_only'",
        &tool("get-it", "http", &keys),
    ));
    let sandbox = Target::Local.sandbox_in(rig, &[]);

    assert_eq!(
        sandbox.tools(&[]),
        ["read_tool_result", "todo_write", "run_code"]
    );
    assert!(
        sandbox
            .rig
            .run(&["tools", "--tool", "run_code"])
            .ok()
            .contains(r#""get-it"(input?: { id?: string }): Promise<{ path?: string }>;"#)
    );
    assert!(
        sandbox
            .failure("get-it", json!({}), "invalid_input")
            .contains("only from a cell")
    );
    let code = "const all = await Promise.all([...'abcd'].map(id => tools['get-it']({id}))); console.log(all.map(one => one.path).join(''))";
    let text = sandbox.text("run_code", json!({"code": code}));
    assert!(
        text.contains("\n/a/b/c/d\n") && text.contains("<untrusted-"),
        "{text}"
    );
}

#[test]
fn each_inner_call_is_judged_redacted_and_whole() {
    let rig = Rig::default();
    rig.set_secret("KEY", "made-up-key");
    let tools = tool(
        "direct",
        "function",
        "command = 'cat'\nexposure = 'direct_only'",
    ) + &tool("hidden", "function", "command = 'cat'\nexposure = 'hidden'");
    let sandbox = sandbox_with(
        rig,
        "code_mode = true\npermissions.deny = ['bash(rm *)']",
        &tools,
    );
    sandbox.put(&[("key", "made-up-key")]);
    let code = r#"for (const [name, input] of [["bash", {command: "rm key"}], ["direct"], ["hidden"], ["run_code", {code: ""}], ["read", {pth: 1}]])
            await tools[name](input).catch(error => console.log(error.reason));
        console.log([...(await tools.bash({command: "cat key"})).text].join(" "));
        const {text, exit_code} = await tools.bash({command: "seq 200000"}); console.log(text.trim().split("\n").length, exit_code)"#;
    assert_eq!(
        sandbox.text("run_code", json!({"code": code})),
        "denied\ninvalid_input\nnot_found\ninvalid_input\ninvalid_input\n[ r e d a c t e d ]\n200000 0\n"
    );
}

#[test]
fn an_inner_call_asks_by_itself_and_waiting_costs_the_cell_no_time() {
    let rig = Rig::default();
    rig.configure("[profile.default]\ncode_mode = true");
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let code = "code=console.log((await tools.bash({command: 'sleep 3; echo yes'})).text); await tools.bash({command: 'touch no'})";
    let pending = sandbox
        .rig
        .run(&[
            "call",
            "--json",
            "--no-wait",
            &sandbox.id,
            "run_code",
            code,
            "timeout_ms=2500",
        ])
        .json();

    let first = sandbox.rig.next_approval()["call_id"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        pending["text"]
            .as_str()
            .unwrap()
            .contains(&format!("approve {first}"))
    );
    sandbox.rig.run(&["approve", &first]).ok();
    sandbox
        .rig
        .run(&[
            "deny",
            sandbox.rig.next_approval()["call_id"].as_str().unwrap(),
            "--reason",
            "not that",
        ])
        .ok();

    sandbox
        .rig
        .run(&["result", pending["call_id"].as_str().unwrap()])
        .refused(
            1,
            &[
                "yes\n",
                "ToolError: bash",
                "not that",
                "cell:1",
                "made 2 tool calls",
            ],
        );
}

#[test]
fn a_cell_that_goes_wrong_says_how_and_keeps_what_it_printed() {
    let sandbox = cells("");
    for (code, timeout_ms, reason, words) in [
        (
            "console.log('before');\nnull.x",
            60_000,
            "tool_failed",
            "before\nUncaught TypeError",
        ),
        ("let x: number = 1", 60_000, "tool_failed", "cell:1"),
        (
            "(async () => { throw new Error('lost') })()",
            60_000,
            "tool_failed",
            "lost",
        ),
        (
            "await new Promise(() => {})",
            60_000,
            "tool_failed",
            "nothing will settle",
        ),
        (
            "throw new Error('the service is out of memory')",
            60_000,
            "tool_failed",
            "cell:1:11",
        ),
        (
            "await tools.same({idd: 1})",
            60_000,
            "tool_failed",
            "did you mean `id`",
        ),
        ("await import('std')", 60_000, "tool_failed", "std"),
        ("const f = () => f(); f()", 60_000, "tool_failed", "stack"),
        (
            "for (;;) try { for (;;); } catch {}",
            200,
            "limit_exceeded",
            "more than 200 ms",
        ),
        (
            "for (;;) await null",
            200,
            "limit_exceeded",
            "more than 200 ms",
        ),
        (
            "const all = []; for (;;) all.push(new ArrayBuffer(1 << 24))",
            60_000,
            "limit_exceeded",
            "256 MiB of memory",
        ),
        (
            "for (;;) console.log('x'.repeat(1e5))",
            60_000,
            "limit_exceeded",
            "printed more",
        ),
        (
            "for (;;) tools.ls()",
            60_000,
            "limit_exceeded",
            "1,000 calls",
        ),
    ] {
        let text = sandbox.failure(
            "run_code",
            json!({"code": code, "timeout_ms": timeout_ms}),
            reason,
        );
        assert!(text.contains(words), "{code}: {text:.500}");
    }
    let code = "```js\nawait tools.bash({command: 'seq 9000 >n; echo {} >j'});\nconst [n, j] = await Promise.all([...'nj'].map(path => tools.read({path})));\n\
        const none = await tools.grep({pattern: 'zebra'}), error = await tools.same({idd: 1}).catch(error => error);\n\
        console.log(n.text.trim().split('\\n').length, n.truncated, JSON.parse(j.text), [none.text, none.notes], error instanceof ToolError, await tools.large())\n```";
    assert_eq!(
        sandbox.text("run_code", json!({"code": code})),
        "9000 false {} [\"\",\"No matches.\"] true [\"9007199254740993\",1]\n"
    );
    assert!(
        sandbox
            .text("run_code", json!({"code": "1 + 1 // two"}))
            .contains("printed nothing")
    );
    assert_eq!(
        sandbox.text(
            "run_code",
            json!({"code": r"console.log('\ud800', (await tools.same({id: 'é'})).id)"})
        ),
        "\u{fffd} é\n"
    );
}

#[test]
fn the_end_of_a_cell_cancels_its_open_calls() {
    let sandbox = cells("");
    let mut call = sandbox
        .rig
        .command(&[
            "call",
            &sandbox.id,
            "run_code",
            "code=await tools.bash({command: 'sleep 4321'})",
        ])
        .spawn()
        .unwrap();
    eventually("it runs", || sandbox.processes().contains("4321"));
    call.kill().and(call.wait()).unwrap();
    eventually("all is over", || {
        !["4321", "exe cell"]
            .iter()
            .any(|word| sandbox.processes().contains(word))
    });
    eventually("both are on record", || {
        sandbox
            .log()
            .iter()
            .filter(|entry| entry["status"] == "error")
            .count()
            == 2
    });
}
