//! Secrets, and their redaction.

use std::{fs, os::unix::fs::PermissionsExt};

use sandboxd_tests::{Rig, Target, Terminal, eventually};
use serde_json::json;

const SECRET: &str = "made-up/secret+value";

with_a_shell!(a_secret_is_redacted_before_it_is_stored_or_trimmed);

fn a_secret_is_redacted_before_it_is_stored_or_trimmed(target: Target) {
    let sandbox = target.sandbox();
    sandbox
        .rig
        .run_with_input(&["secret", "set", "KEY"], SECRET.as_bytes())
        .ok();
    sandbox.put(&[("key", SECRET)]);
    assert_eq!(
        sandbox.bash(r"printf made-up/se; sleep 0.1; printf 'cret\033[0m+value\n'; echo made-up%2Fsecret%2Bvalue"),
        "[redacted]\n".repeat(2)
    );
    assert!(
        !sandbox
            .bash("echo user:$(cat key) | base64")
            .contains("1hZGUtdXAvc2VjcmV0K3Zh")
    );
    assert_eq!(
        sandbox.text("read", json!({"path": "key"})),
        "     1\t[redacted]\n"
    );
    // The copies of the secret are adjacent, so one of them spans each chunk boundary and each trim point.
    let result = sandbox.call(
        "bash",
        json!({"command": "yes $(cat key) | head -n 20000 | tr -d '\\n'"}),
    );
    assert!(
        result["truncated"] == true
            && !["made", "value"]
                .iter()
                .any(|part| result["text"].as_str().unwrap().contains(part))
    );
    assert!(sandbox.whole_output(&result) == "[redacted]".repeat(20_000));
}

#[test]
fn a_secret_is_the_owners_alone_and_is_never_printed() {
    let rig = Rig::default();
    let stored = rig.home().join("state/secrets/default/KEY");
    let marked = format!("\u{feff}{SECRET}\r\n");
    for input in [
        format!("{SECRET}\n").into_bytes(),
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert_eq!(
            rig.run_with_input(&["secret", "set", "KEY"], &input).ok(),
            ""
        );
        assert_eq!(
            (
                fs::read_to_string(&stored).unwrap(),
                fs::metadata(&stored).unwrap().permissions().mode() & 0o777
            ),
            (SECRET.into(), 0o600)
        );
    }
    let mut terminal = Terminal::run(&rig, &["secret", "set", "TYPED"]);
    terminal.expect("(not shown): ");
    terminal.send("typed-value\r");
    assert_eq!(
        (terminal.expect("\n").trim(), terminal.exit_code()),
        ("", 0)
    );
    for arguments in [
        &["secret", "set", "KEY", SECRET][..],
        &["secret", "set", &format!("KEY={SECRET}")],
        &["secret", "set", "EMPTY"],
        &["secret", "rm", "../state.db"],
    ] {
        let ran = rig.run(arguments);
        assert!(ran.code == 2 && !ran.stderr.contains(SECRET), "{ran:?}");
    }
    let listed = rig.run(&["secret", "ls", "--json"]);
    assert!(
        !listed.stdout.contains("value")
            && [&listed.json()[0]["name"], &listed.json()[1]["name"]] == ["KEY", "TYPED"]
    );
    rig.run(&["secret", "rm", "KEY"]).ok();
    rig.run(&["secret", "rm", "KEY"])
        .refused(1, &["no secret KEY"]);
    assert!(!stored.exists());
}

#[test]
fn a_secret_in_a_calls_input_reaches_no_approval_and_no_record() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &[]);
    let rig = &sandbox.rig;
    rig.run_with_input(&["secret", "set", "KEY"], SECRET.as_bytes())
        .ok();
    rig.run(&["stop"]).ok();
    let command = format!("command=env echo {} {SECRET}", "x".repeat(181));
    let id = rig
        .run(&["call", "--json", "--no-wait", &sandbox.id, "bash", &command])
        .json()["call_id"]
        .as_str()
        .unwrap()
        .to_owned();
    let mut said = rig.run(&["approvals", "--json", &id]).ok()
        + &rig.run(&["approve", "--always", &id]).stderr
        + &rig.run(&["result", "--json", &id]).ok();
    said += &sandbox.call("read", json!({"path": SECRET})).to_string();
    said += &sandbox
        .call(
            "todo_write",
            json!({"todos": [{"content": SECRET, "status": "pending"}]}),
        )
        .to_string();
    sandbox.exec(&[], &["echo", SECRET]).ok();
    said += &(rig.run(&["log", "--json"]).ok() + &rig.run(&["todos", &sandbox.id]).ok());
    assert!(
        said.contains("[redacted]") && !said.contains("made-up"),
        "{said}"
    );
    assert_eq!(
        rig.program("grep")
            .args(["-r", "-l", "--exclude-dir=secrets", "made-up/"])
            .arg(rig.home())
            .output()
            .unwrap()
            .stdout,
        b""
    );
}

#[test]
fn only_an_explicit_serve_takes_a_secret_from_its_environment() {
    let mut rig = Rig::default();
    rig.env.push(("FORGE_TOKEN", SECRET.into()));
    rig.configure(
        "profile.default.git = { repos = ['a/b'], credential = { secret = 'FORGE_TOKEN' } }",
    );
    rig.run(&["create"]).refused(2, &["FORGE_TOKEN is not set"]);
    rig.run(&["stop"]).ok();
    let mut serve = rig.command(&["serve"]).spawn().unwrap();
    eventually("it serves", || rig.run(&["status"]).code == 0);
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    assert_eq!(
        sandbox.bash(&format!("echo {SECRET} $FORGE_TOKEN")),
        "[redacted]\n"
    );
    drop(sandbox);
    assert!(serve.wait().unwrap().success());
}
