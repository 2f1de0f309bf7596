//! What an earlier build stored.

use std::{fs, process::Command};

use sandboxd_tests::Rig;
use serde_json::{Value, json};

#[test]
fn a_store_of_format_1_opens_with_everything_in_it() {
    let rig = Rig::default();
    rig.configure(
        "profile.notes = { sandbox = false, web.fetch = true }\nprofile.new = { sandbox = false, memory = true }",
    );
    fs::create_dir_all(rig.home().join("state")).unwrap();
    let script = concat!(include_str!("../../controller/src/store/format-1.sql"), include_str!("format-1.sql"));
    // A call waits only for an hour.
    let script = format!("{script}UPDATE calls SET started_ms = strftime('%s') * 1000 WHERE status = 'pending';");
    let mut load = Command::new("python3");
    load.args(["-c", "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"]);
    assert!(load.arg(rig.home().join("state/state.db")).arg(script).status().unwrap().success());

    for _ in 0..2 {
        let column = |arguments: &[&str], field: &str| {
            let rows = rig.run(&[arguments, &["--json"]].concat()).json();
            Value::from_iter(rows.as_array().unwrap().iter().map(|row| row[field].clone()))
        };
        assert_eq!(column(&["ls"], "name"), json!(["box", "notes"]));
        assert_eq!(rig.run(&["inspect", "--json", "box"]).json()["labels"], json!({"task": "é"}));
        assert_eq!(column(&["log", "notes"], "status"), json!(["ok", "ok", "pending"]));
        assert_eq!(column(&["approvals"], "call_id"), json!(["76384e114c9caf51"]));
        assert_eq!(
            [column(&["snapshot", "ls"], "name"), column(&["token", "ls"], "name")],
            [json!(["saved"]), json!(["ci"])]
        );
        assert_eq!(rig.run(&["result", "50fffbeb8e7c6b68"]).ok(), "café\n");
        assert!(rig.run(&["todos", "notes"]).ok().contains("stay"));
        assert!(
            rig.run(&["policy", "check", "--sandbox", "box", "bash", "command=rm x"]).stdout.contains("bash(rm *)")
        );
        rig.run(&["stop", "--now"]).ok();
    }
    let id = rig.run(&["create", "--profile", "new", "--mode", "allow_all"]).ok();
    rig.run(&["call", id.trim(), "save_memory", "content=new"]).ok();
}
