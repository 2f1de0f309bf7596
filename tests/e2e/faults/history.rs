//! A history that cannot be written.

use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually};

on_local_and_docker!(
    each_command_that_runs_unrecorded_says_so_and_is_recorded_later,
    a_command_during_which_the_history_fails_says_so
);

const WARNING: &str = "warning: the history cannot be written";

/// Makes the store refuse, or take again, every write of a call. Unlike a full disk, this needs no root.
fn set_history_writable(rig: &Rig, is_writable: bool) {
    let statement = if is_writable {
        "DROP TRIGGER refuse"
    } else {
        "CREATE TRIGGER refuse BEFORE INSERT ON calls BEGIN SELECT RAISE(FAIL, 'made-up fault'); END"
    };
    let script =
        "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=60).execute(sys.argv[2])";
    let store = rig.home().join("state/state.db");
    Ran::from(
        rig.program("python3")
            .args(["-c", script])
            .arg(store)
            .arg(statement)
            .output()
            .unwrap(),
    )
    .ok();
}

fn recorded(sandbox: &Sandbox) -> Vec<String> {
    let describe = |entry: &serde_json::Value| {
        format!("{} {}", entry["tool"], entry["status"]).replace('"', "")
    };
    sandbox.log().iter().map(describe).collect()
}

fn each_command_that_runs_unrecorded_says_so_and_is_recorded_later(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let id = sandbox.id.as_str();
    sandbox.sh("git init -q; echo work >file");
    let source = format!("{id}:file");
    let mut expected = recorded(&sandbox);

    for (arguments, entry) in [
        (&["exec", id, "true"][..], "exec ok"),
        (&["shell", id], "exec ok"),
        (&["cp", &source, "saved"], "cp ok"),
        (&["diff", id], "diff ok"),
        (&["update", id, "--ttl", "1h"], "update ok"),
        (&["pause", id], "pause ok"),
        (&["resume", id], "resume ok"),
        (&["rm", id], "rm ok"),
    ] {
        set_history_writable(rig, false);
        let ran = rig.run(arguments);
        assert_eq!(
            (ran.code, ran.stderr.matches(WARNING).count()),
            (0, 1),
            "{arguments:?}: {ran:?}"
        );
        assert!(ran.stderr.contains("made-up fault") && rig.run(&["log"]).stderr.contains(WARNING));

        set_history_writable(rig, true);
        assert_eq!(rig.run(&["ls"]).stderr, "");
        expected.push(entry.to_owned());
        assert_eq!(recorded(&sandbox), expected);
    }
}

fn a_command_during_which_the_history_fails_says_so(target: Target) {
    let sandbox = target.sandbox();
    let mut exec = sandbox.rig.command(&["exec", "-i", &sandbox.id, "cat"]);
    let exec = exec.stdin(std::process::Stdio::piped()).spawn().unwrap();
    eventually("its start is on record", || {
        recorded(&sandbox).contains(&"exec running".to_owned())
    });

    set_history_writable(&sandbox.rig, false);
    Ran::from(exec.wait_with_output().unwrap()).refused(0, &[WARNING]);

    set_history_writable(&sandbox.rig, true);
    eventually("its end is on record", || {
        recorded(&sandbox).contains(&"exec ok".to_owned())
    });
}
