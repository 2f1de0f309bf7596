//! A state directory that a released build wrote opens whole. `write_state.py` made each archive.

use std::{fs, path::Path};

use sandboxd_tests::Rig;
use serde_json::Value;

/// These fields describe a sandbox's process, which the archive does not hold.
const VOLATILE_FIELDS: [&str; 3] = ["daemon_pid", "state", "transport"];

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_state_directory_of_format_2_opens_whole() {
    let rig = Rig::default();
    let archive = Path::new(env!("CARGO_MANIFEST_DIR")).join("e2e/released/format-2.tar.gz");
    let mut tar = rig.program("tar");
    tar.args(["--extract", "--numeric-owner", "--file"])
        .arg(archive)
        .arg("--directory")
        .arg(rig.home());
    assert!(tar.status().unwrap().success());
    let expected: Value =
        serde_json::from_slice(&fs::read(rig.home().join("expected.json")).unwrap()).unwrap();

    // The second controller reads whatever the first one wrote back.
    for _ in 0..2 {
        for (listing, printed) in expected.as_object().unwrap() {
            let mut arguments: Vec<&str> = listing.split(' ').collect();
            arguments.push("--json");
            assert_includes(&rig.run(&arguments).json(), printed, listing);
        }
        rig.run(&["stop", "--now"]).ok();
    }

    let bash = |sandbox: &str, script: &str| {
        rig.run(&["call", sandbox, "bash", &format!("command={script}")])
    };
    assert_eq!(
        bash("box", "cat file ~/note; echo $GREETING").ok(),
        "café\nlater\ncafé\nhéllo\n"
    );
    assert_eq!(
        bash("box", "echo made-up-token-0123456789").ok(),
        "[redacted]\n"
    );
    assert!(bash("box", "rm file").stdout.contains("bash(rm *)"));
    assert!(
        rig.run(&["call", "box", "search_memory", "query=build"])
            .ok()
            .contains("the build needs make")
    );
    assert!(
        rig.run(&["call", "notes", "calculate", "expression=6*7"])
            .ok()
            .contains("42")
    );

    let first_command = expected["log box"][1]["call_id"].as_str().unwrap();
    assert_eq!(rig.run(&["result", first_command]).ok(), "café\n");
    let artifact = expected["artifacts ls"][0]["id"].as_str().unwrap();
    let saved_artifact = rig.root.join("artifact");
    rig.run(&[
        "artifacts",
        "get",
        artifact,
        saved_artifact.to_str().unwrap(),
    ])
    .ok();
    assert_eq!(fs::read_to_string(saved_artifact).unwrap(), "café\n");

    rig.run(&["create", "--name", "restored", "--from", "saved"])
        .ok();
    assert_eq!(bash("restored", "cat file ~/note").ok(), "café\ncafé\n");

    // The old sandbox's files are now in a layer, which a fork shares.
    rig.run(&["fork", "box", "--name", "forked"]).ok();
    rig.run(&["rm", "box"]).ok();
    assert_eq!(
        bash("forked", "echo new >>file; cat file ~/note").ok(),
        "café\nlater\nnew\ncafé\n"
    );
    rig.run(&["rollback", "forked", "saved"]).ok();
    assert_eq!(rig.run(&["exec", "forked", "cat", "file"]).ok(), "café\n");
}

/// A later build may print more fields than the release did, but no fewer and no other values.
#[track_caller]
fn assert_includes(actual: &Value, expected: &Value, place: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, value) in fields {
                if !VOLATILE_FIELDS.contains(&name.as_str()) {
                    assert_includes(&actual[name], value, &format!("{place}.{name}"));
                }
            }
        }
        (Value::Array(actual_items), Value::Array(items)) => {
            assert_eq!(actual_items.len(), items.len(), "{place}");
            for (index, item) in items.iter().enumerate() {
                assert_includes(&actual_items[index], item, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{place}"),
    }
}
