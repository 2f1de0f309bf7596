//! The operator's own commands.

use std::io::{BufRead, BufReader};

use nix::sys::signal::Signal;
use sandboxd_tests::{Ran, Target, Terminal, UserMode, cluster, host};
use serde_json::json;

with_a_shell!(
    run_streams_both_ways_and_leaves_nothing,
    exit_codes_tell_the_endings_apart,
    signals_reach_the_command,
    a_terminal_follows_the_users_own,
    a_long_line_reaches_a_terminal_whole,
    another_user_is_given_or_refused,
    scratch_space_home_and_workspace_are_writable,
);

fn run_streams_both_ways_and_leaves_nothing(target: Target) {
    let rig = target.rig();
    let options = target.options();
    let arguments: Vec<_> = ["run"]
        .into_iter()
        .chain(options.iter().map(String::as_str))
        .chain(["--", "sh", "-c", "cat; hostname >&2; exit 5"])
        .collect();
    let input = (0..=250).collect::<Vec<u8>>().repeat(20_000);
    let ran = rig.run_with_input(&arguments, &input);
    assert!(ran.code == 5 && ran.bytes == input, "{}", ran.stderr);
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
    let id = ran.stderr.lines().last().unwrap();
    assert!(rig.run(&["log", id]).ok().contains("exit code 5"));
    assert_eq!(
        rig.home()
            .join("state/sandboxes")
            .read_dir()
            .unwrap()
            .count(),
        0
    );
    if target == Target::Kubernetes {
        cluster::kubectl(&["get", &format!("pod/sandboxctl-{id}")]).refused(1, &["not found"]);
    } else if !target.is_local() {
        assert_ne!(
            host::docker(&["inspect", &format!("sandboxctl-{id}")]).code,
            0
        );
    }
}

fn exit_codes_tell_the_endings_apart(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("echo true >plain; printf '#!/bin/sh\\r\\n' >crlf; chmod +x crlf");
    let cases = [
        (
            &[][..],
            &["sh", "-c", "exit 127"][..],
            127,
            "/exit_code",
            json!(127),
        ),
        (
            &[],
            &["sh", "-c", "kill -TERM $$"],
            143,
            "/signal",
            json!(15),
        ),
        (
            &["--timeout", "200ms"],
            &["sleep", "300"],
            124,
            "/timed_out",
            json!(true),
        ),
        (
            &["--cwd", "/missing"],
            &["true"],
            125,
            "/error/reason",
            json!("not_found"),
        ),
        (
            &[],
            &["./plain"],
            126,
            "/error/reason",
            json!("not_executable"),
        ),
        (
            &[],
            &["./crlf"],
            126,
            "/error/reason",
            json!("not_executable"),
        ),
        (
            &[],
            &["missing"],
            127,
            "/error/reason",
            json!("command_not_found"),
        ),
    ];
    for (options, argv, code, field, value) in cases {
        assert_eq!(sandbox.exec(options, argv).code, code, "{argv:?}");
        let ran = sandbox.exec(&[options, &["--json"]].concat(), argv);
        assert_eq!(
            (ran.code, ran.json().pointer(field)),
            (code, Some(&value)),
            "{argv:?}"
        );
    }
    let both = sandbox
        .exec(
            &["--json", "--env", "A=b c", "--cwd", "/tmp"],
            &["sh", "-c", "echo $A; pwd >&2"],
        )
        .json();
    assert_eq!(
        (&both["stdout"], &both["stderr"]),
        (&json!("b c\n"), &json!("/tmp\n"))
    );
}

fn signals_reach_the_command(target: Target) {
    let sandbox = target.sandbox();
    let script = "trap 'echo caught; exit 6' INT; echo ready; while :; do sleep 0.05; done";
    let mut exec = sandbox
        .rig
        .command(&["exec", &sandbox.id, "--", "sh", "-c", script])
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(exec.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    host::signal(exec.id() as i32, Signal::SIGINT);
    assert_eq!(lines.next().unwrap().unwrap(), "caught");
    assert_eq!(Ran::from(exec.wait_with_output().unwrap()).code, 6);
    assert_eq!(
        sandbox.sh("yes | head -n 1; grep -E '^Sig(Blk|Ign)' /proc/self/status | tr -d 0"),
        "y\nSigBlk:\t\nSigIgn:\t\n"
    );
}

fn a_terminal_follows_the_users_own(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(
        sandbox
            .rig
            .run_with_input(&["exec", "-it", &sandbox.id, "cat"], b"hi")
            .ok(),
        "hihi"
    );
    let mut terminal = Terminal::run(&sandbox.rig, &["shell", &sandbox.id]);
    terminal.send("echo size $(stty size)\r");
    terminal.expect("size 24 80");
    terminal.resize(31, 99);
    terminal.send(
        "until [ \"$(stty size)\" = '31 99' ]; do sleep 0.05; done; echo now $((1 + 1)); exit 8\r",
    );
    terminal.expect("now 2");
    assert_eq!(terminal.exit_code(), 8);
}

fn a_long_line_reaches_a_terminal_whole(target: Target) {
    let sandbox = target.sandbox();
    let input = [
        "é".repeat(10_000),
        "x".repeat(4000),
        String::new(),
        "y".repeat(8000),
    ]
    .join("\n");
    sandbox
        .rig
        .run_with_input(
            &["exec", "-it", &sandbox.id, "sh", "-c", "cat >typed"],
            input.as_bytes(),
        )
        .ok();
    assert!(sandbox.get("typed") == input.as_bytes());
}

fn another_user_is_given_or_refused(target: Target) {
    let sandbox = target.sandbox();
    let ran = sandbox.exec(
        &["--user", "77:88"],
        &["sh", "-c", "echo $(id -u) $(id -G) >/dev/stdout"],
    );
    if target == Target::LocalImage(UserMode::Emulated) {
        ran.refused(125, &["only the user root"]);
        return target
            .run(&sandbox.rig, "create", &["--user", "app"])
            .refused(2, &["emulated root", "doctor"]);
    }
    if !target.has_image() {
        ran.refused(125, &["only the user sandbox"]);
        return target
            .run(&sandbox.rig, "create", &["--user", "root"])
            .refused(2, &["only the user sandbox"]);
    }
    if target == Target::Kubernetes {
        ran.refused(125, &["only the user 1000"]);
        return target
            .run(&sandbox.rig, "create", &["--user", "root"])
            .refused(2, &["allow_root"]);
    }
    assert_eq!(ran.ok(), "77 88\n");
    sandbox
        .exec(&["--user", "missing"], &["true"])
        .refused(125, &["no user \"missing\""]);
    target
        .run(&sandbox.rig, "create", &["--user", "missing"])
        .refused(2, &["no user \"missing\""]);
    assert_eq!(
        sandbox
            .rig
            .run(&["ls", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

fn scratch_space_home_and_workspace_are_writable(target: Target) {
    let sandbox = target.sandbox();
    sandbox.text("write", json!({"path": "by-tool", "content": ""}));
    let owners =
        sandbox.sh("touch by-shell ~/a /tmp/b; stat -c %u by-tool by-shell ~/a /tmp/b | uniq");
    let expected = match target {
        Target::Local | Target::LocalAsUser | Target::Kubernetes => "1000\n",
        Target::ReadOnly => "4242\n",
        _ => "0\n",
    };
    assert_eq!(owners, expected);
    assert_eq!(
        sandbox.exec(&[], &["touch", "/bin/new"]).code == 0,
        expected == "0\n"
    );
    assert!(sandbox.sh("cat /etc/hosts").contains("localhost"));
}
