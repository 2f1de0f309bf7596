//! The `artifact` tool and the `artifacts` command. The API tests cover access to artifacts.

use std::fs;

use sandboxd_tests::Rig;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::sandbox_with;

#[test]
fn files_are_kept_whole_past_the_sandbox_and_replace_nothing_when_got() {
    let sandbox = sandbox_with(
        Rig::default(),
        "artifacts = true\npermissions.deny = ['read(private)']",
    );
    sandbox.sh("head -c 3000000 /dev/urandom >'résumé.bin'; : >empty; echo x >.profile; echo x >private; ln -s private link; mkfifo pipe");
    let bytes = sandbox.get("résumé.bin");
    for (paths, reason) in [
        (json!(["empty", "absent"]), "not_found"),
        (json!([]), "invalid_input"),
        (json!("link"), "permission_denied"),
    ] {
        sandbox.failure("artifact", json!({"paths": paths}), reason);
    }
    for path in [".", "pipe"] {
        assert_eq!(
            sandbox.call("artifact", json!({"paths": path}))["status"],
            "error"
        );
    }
    let kept = sandbox.data(
        "artifact",
        json!({"paths": ["résumé.bin", "empty", ".profile"]}),
    )["artifacts"]
        .take();
    assert_eq!(kept[0]["sha256"], hex::encode(Sha256::digest(&bytes)));
    let rig = &sandbox.rig;
    rig.run(&["rm", &sandbox.id]).ok();
    rig.run(&["stop"]).ok();

    let listed = |options: &[&str]| {
        rig.run(&[&["artifacts", "ls", "--json"], options].concat())
            .json()
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(
        [
            listed(&[]),
            listed(&[&sandbox.id]),
            listed(&["--team", "red"])
        ],
        [3, 3, 0]
    );
    let directory = rig.directory(&[("empty", "mine")]);
    let get = |artifact: &str, path: &str| {
        rig.run(&[
            "artifacts",
            "get",
            artifact,
            directory.join(path).to_str().unwrap(),
        ])
    };
    get(kept[0]["id"].as_str().unwrap(), "").ok();
    assert_eq!(fs::read(directory.join("résumé.bin")).unwrap(), bytes);
    get("empty", "").refused(1, &["choose another path"]);
    get(".profile", "").refused(2, &["specify the path of the output file"]);
    assert_eq!(
        (
            fs::read_dir(&directory).unwrap().count(),
            fs::read(directory.join("empty")).unwrap()
        ),
        (2, b"mine".into())
    );
    assert_eq!(rig.run(&["artifacts", "get", ".profile", "-"]).ok(), "x\n");

    nix::unistd::mkfifo(&directory.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| get(".profile", "pipe").ok());
        assert_eq!(fs::read(directory.join("pipe")).unwrap(), b"x\n");
    });

    rig.run(&["artifacts", "rm", "empty", "résumé.bin"]).ok();
    get("empty", "other").refused(1, &["no artifact"]);
    assert_eq!(
        (
            listed(&[]),
            fs::read_dir(rig.home().join("state/artifacts"))
                .unwrap()
                .count()
        ),
        (1, 1)
    );
}
