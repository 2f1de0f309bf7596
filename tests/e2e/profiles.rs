//! Profiles and their setup errors.

use sandboxd_tests::{Rig, Target};
use serde_json::json;

with_a_shell!(a_profile_shapes_every_command_and_options_override_it);

fn a_profile_shapes_every_command_and_options_override_it(target: Target) {
    let rig = target.rig();
    rig.configure(
        r#"[profile.coder]
           sandbox = { working_directory = "sub", shell = "sh", env = { A = "profile", B = "profile" }, init = "cd .; export C=$A-init; [ $PWD != /tmp ] || { cd /; false; }" }
           permissions = { mode = "allow_all" }"#,
    );
    let sandbox = target.sandbox_in(rig, &["--profile", "coder", "--env", "B=option"]);
    let workspace = sandbox.facts()["workspace"].as_str().unwrap().to_owned();
    let result = sandbox.call("bash", json!({"command": "echo $A $B $C $PWD ${0##*/}"}));
    assert_eq!(
        result["text"],
        format!("profile option profile-init {workspace}/sub sh\n")
    );
    assert_eq!(
        sandbox.call("bash", json!({"command": "pwd", "cwd": "/tmp"}))["text"],
        "[The profile's init ended with status 1]\n/tmp\n"
    );
    let init_status = "echo ${SANDBOXD_INIT_STATUS-unset}";
    assert_eq!(
        sandbox.call("bash", json!({"command": init_status}))["text"],
        "unset\n"
    );
    assert_eq!(
        sandbox.call("bash", json!({"command": init_status, "cwd": "/tmp"}))["text"],
        "[The profile's init ended with status 1]\n1\n"
    );
    assert_eq!(
        sandbox
            .exec(&[], &["sh", "-c", "echo \"$C $1\"", "-", "a $b"])
            .ok(),
        "profile-init a $b\n"
    );
    assert_eq!(
        target
            .run(
                &sandbox.rig,
                "run",
                &["--workdir", "/srv/my app", "--", "sh", "-c", "touch a; pwd"]
            )
            .ok(),
        "/srv/my app\n"
    );
}

#[test]
fn a_setup_error_names_the_file_the_line_and_the_fix() {
    let rig = Rig::default();
    for (line, problem, fix) in [
        ("memry = '1GiB'", "unknown key `memry`", "write `memory`"),
        (
            "memory = '1KiB'",
            "memory limit is out of range",
            "at least 16MiB",
        ),
        (
            "runtime = 'runsc'",
            "only with the docker backend",
            "remove it",
        ),
        ("backend = 'docker'", "needs an image", "--image"),
        ("user = 'root'", "only the user sandbox", "--image"),
        (
            "shell = 'no-such-shell'",
            "no shell \"no-such-shell\"",
            "remove `shell`",
        ),
        (
            "working_directory = '/usr/absent'",
            "cannot work in /usr/absent",
            "--workdir",
        ),
        (
            "host_paths = ['/absent']",
            "cannot share /absent",
            "check the path",
        ),
        (
            "host_paths = ['~']",
            "your home directory",
            "share a directory",
        ),
        (
            "host_paths = ['/dev']",
            "sockets, devices",
            "share a directory",
        ),
    ] {
        rig.configure(&format!("# A comment\n[profile.coder.sandbox]\n{line}\n"));
        rig.run(&["create", "--profile", "coder"])
            .refused(2, &[problem, "config.toml:3\nhint: ", fix]);
    }
    rig.run(&["create", "--profile", "other"])
        .refused(2, &["no profile \"other\"", "coder, default"]);
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
}

#[test]
fn a_profile_never_comes_from_the_working_directory() {
    let rig = Rig::default();
    std::fs::write(
        rig.root.join("config.toml"),
        "profile.default.permissions.mode = 'allow_all'",
    )
    .unwrap();
    assert_eq!(
        Target::Local.sandbox_in(rig, &[]).facts()["mode"],
        "default"
    );
}

#[test]
fn a_profile_without_a_sandbox_offers_only_the_hosts_tools() {
    let rig = Rig::default();
    rig.configure("[profile.notes]\nsandbox = false");
    rig.run(&["create", "--profile", "notes", "--image", "any"])
        .refused(2, &["config.toml:2", "remove `sandbox = false`"]);
    let sandbox = Target::Local.sandbox_in(rig, &["--profile", "notes"]);
    assert_eq!(
        sandbox
            .rig
            .run(&["tools", "--json", &sandbox.id])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
    sandbox.text("todo_write", json!({"todos": []}));
    sandbox.failure("bash", json!({"command": "true"}), "not_found");
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["has no sandbox"]);
}
