//! `image check` and `image add`. `tests/images` has run `image build`.

use sandboxd_tests::{Rig, Sandbox, Target, eventually, host::docker, image};
use serde_json::{Value, json};

/// Runs `image check`. Returns the exit code, and the name, result and fix of each row that is not ok.
fn check(rig: &Rig, name: &str) -> (i32, Vec<String>, Value) {
    let ran = rig.run(&["image", "check", "--json", &image(name)]);
    let rows = ran.json()["checks"].take();
    let others = rows
        .as_array()
        .unwrap_or_else(|| panic!("{ran:?}"))
        .iter()
        .filter(|row| row["result"] != "ok");
    assert!(
        others
            .clone()
            .all(|row| row["fix"].is_string() == (row["result"] == "failed")),
        "{rows}"
    );
    (
        ran.code,
        others
            .map(|row| {
                format!(
                    "{} {}",
                    row["check"].as_str().unwrap(),
                    row["result"].as_str().unwrap()
                )
            })
            .collect(),
        rows,
    )
}

#[test]
#[ignore = "run by tests/run"]
fn docker_each_built_image_passes_with_every_tool_and_a_real_diagnostic() {
    let rig = Rig::default();
    let tools = rig
        .run(&["tools", "--json"])
        .json()
        .as_array()
        .unwrap()
        .len();
    for (name, words) in [
        ("base", ""),
        ("python", "is not assignable"),
        ("go", "cannot use"),
        ("rust", "mismatched types"),
    ] {
        let (code, others, rows) = check(&rig, name);
        assert!(
            code == 0 && others.is_empty() && rows.to_string().contains(words),
            "{rows}"
        );
        assert_eq!(
            rows.as_array().unwrap().len(),
            tools + usize::from(name != "base")
        );
        assert_eq!(
            rig.run(&["run", "--image", &image(name), "--", "id", "-un"])
                .ok(),
            "sandbox\n"
        );
    }
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_check_fails_with_a_fix_for_each_thing_that_the_image_lacks() {
    let rig = Rig::default();
    let (code, others, _) = check(&rig, "no-shell");
    assert_eq!(
        (code, others),
        (1, vec!["bash failed".into(), "process failed".into()])
    );
    rig.configure(
        "[profile.default]\nweb.fetch = true\npermissions = { mode = 'read_only', deny = ['bash'] }\n\
         lsp = { languages = ['go'], timeout_ms = 2000, servers.mute = { command = ['sleep', '600'], extensions = ['a'] } }",
    );
    let (code, others, rows) = check(&rig, "base");
    assert!(
        code == 1
            && others == ["lsp mute failed", "lsp go failed", "web_fetch skipped"]
            && rows.to_string().contains("there is no gopls"),
        "{rows}"
    );
    rig.run(&["image", "check", &image("base")])
        .refused(1, &["CHECK", "fix: install it in the sandbox's image"]);
    rig.run(&["image", "check", &image("base"), "--profile", "absent"])
        .refused(2, &["no profile"]);
    rig.run(&["image", "check", "not an image"])
        .refused(2, &["not the name of an image"]);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_the_daemon_is_added_as_one_layer_and_serves_as_a_containers_first_process() {
    let rig = Rig::default();
    let tag = rig
        .run(&["image", "add", &image("debian")])
        .ok()
        .trim()
        .to_owned();
    assert_eq!(tag, image("debian") + "-sandboxd");
    let [old, new] = [image("debian"), tag.clone()]
        .map(|name| docker(&["image", "inspect", &name]).json()[0].take());
    assert_eq!(
        new["RootFS"]["Layers"].as_array().unwrap().len(),
        old["RootFS"]["Layers"].as_array().unwrap().len() + 1
    );
    for key in ["Cmd", "Entrypoint", "Env", "User", "WorkingDir"] {
        assert_eq!(new["Config"][key], old["Config"][key]);
    }

    let shared = format!("{}:/shared", rig.root.display());
    let start = [
        "run",
        "--detach",
        "--network=none",
        "--volume",
        &shared,
        "--entrypoint=/usr/local/bin/sandboxd",
        &tag,
    ];
    let container =
        docker(&[&start[..], &["--listen", "/shared/socket", "--user", "app"]].concat())
            .ok()
            .trim()
            .to_owned();
    eventually("it is healthy", || {
        docker(&[
            "exec",
            &container,
            "/usr/local/bin/sandboxd",
            "health",
            "/shared/socket",
        ])
        .code
            == 0
    });
    // The socket belongs to root.
    if nix::unistd::geteuid().is_root() {
        let id = rig
            .run(&["attach", "./socket", "--mode", "allow_all"])
            .ok()
            .trim()
            .into();
        let sandbox = Sandbox {
            rig,
            id,
            target: Target::Debian,
        };
        assert!(
            sandbox
                .bash("/usr/local/bin/sandboxd health /shared/socket")
                .contains("Permission denied")
        );
        assert_eq!(sandbox.bash("id -un; pwd"), "app\n/app\n");
    }
    docker(&["stop", "--time=600", &container]).ok();
    assert_eq!(
        docker(&["inspect", "--format={{.State.ExitCode}}", &container]).ok(),
        "0\n"
    );
    docker(&["rm", "--volumes", &container]).ok();
    docker(&["rmi", &tag]).ok();
}
