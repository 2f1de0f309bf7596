//! Behaviour that is specific to the `local` backend.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use sandboxd_tests::{Ran, Rig, Target, host};
use serde_json::json;

#[test]
fn a_host_path_is_read_only_and_a_link_left_in_its_way_leads_nowhere() {
    let rig = Rig::default();
    let directory = rig.directory(&[("shared/data", "data"), ("beside", "")]);
    fs::set_permissions(
        directory.join("shared/data"),
        PermissionsExt::from_mode(0o666),
    )
    .unwrap();
    rig.configure(&format!(
        "profile.default.sandbox.host_paths = ['{}/shared']",
        directory.display()
    ));
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    assert_eq!(
        sandbox.sh(&format!("cd {}; ls; cat shared/data", directory.display())),
        "shared\ndata"
    );
    sandbox.failure(
        "write",
        json!({"path": directory.join("shared/data"), "content": ""}),
        "permission_denied",
    );

    // Under /tmp the sandbox owns the directories above the share, and can put a link to the host's in their place.
    let victim = sandbox.rig.directory::<&str>(&[]);
    fs::set_permissions(&victim, PermissionsExt::from_mode(0o777)).unwrap();
    sandbox.exec(
        &[],
        &[
            "sh",
            "-c",
            &format!(
                "mv {0} {0}.aside; ln -s {1} {0}",
                directory.display(),
                victim.display()
            ),
        ],
    );
    host::kill(host::daemon_pid(&sandbox));
    sandbox.exec(&[], &["true"]);
    assert_eq!(victim.read_dir().unwrap().count(), 0);
}

#[test]
fn the_users_own_rust_builds_a_program() {
    let rig = Rig::with_rustup();
    rig.configure("profile.default.sandbox.toolchains = ['rust']");
    assert_eq!(
        rig.run(&[
            "run",
            "--",
            "sh",
            "-c",
            "cargo -q new --vcs none hello && cd hello && cargo -q install --debug --path . && hello"
        ])
        .ok(),
        "Hello, world!\n"
    );
}

#[test]
fn a_snapshot_brings_its_toolchains_whatever_the_path_of_the_shell() {
    let mut rig = Rig::default();
    let install = |program: &str, version: &str| {
        let prefix = rig.directory(&[(
            &format!("bin/{program}"),
            format!("#!/bin/sh\necho {version}"),
        )]);
        fs::set_permissions(
            prefix.join("bin").join(program),
            PermissionsExt::from_mode(0o755),
        )
        .unwrap();
        prefix.join("bin")
    };
    let first_node = install("node", "first");
    let second_node = install("node", "second");
    let python = install("python3", "python");
    let shared = rig.directory(&[("file", "")]).display().to_string();
    rig.configure(&format!(
        "profile.default.sandbox = {{ toolchains = ['node'], host_paths = ['{shared}'] }}"
    ));
    rig.env.push(("PATH", first_node.clone().into()));
    let original = rig.run(&["create"]).ok();
    rig.run(&["snapshot", "create", original.trim(), "--name", "ready"])
        .ok();
    rig.configure(
        "profile.default.sandbox.toolchains = ['node']\nprofile.plain = {}
         profile.more.sandbox.toolchains = ['node', 'python']",
    );
    let from_snapshot = |path: &[&std::path::Path], profile: &str, script: &str| {
        let mut run = rig.command(&[
            "run",
            "--from",
            "ready",
            "--profile",
            profile,
            "sh",
            "-c",
            script,
        ]);
        run.env("PATH", std::env::join_paths(path).unwrap());
        sandboxd_tests::Ran::from(run.output().unwrap()).ok()
    };
    // `host_paths` are rights, and follow the profile.
    let script = format!("node; test ! -e {shared}/file");

    assert_eq!(
        from_snapshot(&[&second_node], "default", &script),
        "first\n"
    );
    assert_eq!(from_snapshot(&[], "default", &script), "first\n");
    assert_eq!(from_snapshot(&[], "plain", &script), "first\n");
    assert_eq!(
        from_snapshot(&[&second_node, &python], "more", "node; python3"),
        "first\npython\n"
    );

    crate::upgrade::store_as_first_release(&rig);
    assert_eq!(
        from_snapshot(&[&second_node], "default", &script),
        "first\n"
    );
    fs::remove_dir_all(first_node).unwrap();
    assert_eq!(
        from_snapshot(&[&second_node], "default", &script),
        "second\n"
    );
}

#[test]
fn a_toolchain_comes_through_its_links_and_shims_without_its_credentials() {
    let mut rig = Rig::default();
    let script = "#!/bin/sh\necho $(cat ${0%/*}/../lib/version)";
    let home = rig.directory(&[
        ("node/bin/node", script),
        ("node/lib/version", "node 1"),
        ("node/etc/npmrc", "made-up-token"),
        ("shims/node", ""),
    ]);
    let python = rig.directory(&[
        ("real/bin/python3", "#!/bin/sh\necho python 3"),
        ("venv/bin/pip", ""),
        ("venv/pip.conf", "made-up-token"),
    ]);
    symlink(
        python.join("real/bin/python3"),
        python.join("venv/bin/python3"),
    )
    .unwrap();
    fs::write(
        home.join("shims/node"),
        format!("#!/bin/sh\necho {}/node/bin/node", home.display()),
    )
    .unwrap();
    for program in [
        home.join("node/bin/node"),
        home.join("shims/node"),
        python.join("real/bin/python3"),
    ] {
        fs::set_permissions(program, PermissionsExt::from_mode(0o755)).unwrap();
    }
    for directory in ["user/bin", "user/lib"] {
        fs::create_dir(rig.root.join(directory)).unwrap();
    }
    fs::write(rig.root.join("user/lib/key"), "made-up-token").unwrap();
    symlink(
        python.join("venv/bin/python3"),
        rig.root.join("user/bin/python3"),
    )
    .unwrap();
    rig.env.push((
        "PATH",
        format!("{}/shims:{}/user/bin", home.display(), rig.root.display()).into(),
    ));
    rig.configure(
        "profile.default.sandbox.toolchains = ['node', 'python']\nprofile.rust.sandbox.toolchains = ['rust']",
    );
    let script = format!(
        "node; python3; ! grep -r made-up-token {} && ! touch $(command -v node) 2>/dev/null",
        rig.root.display()
    );
    assert_eq!(
        rig.run(&["run", "--", "sh", "-c", &script]).ok(),
        "node 1\npython 3\n"
    );
    rig.run(&["create", "--profile", "rust"])
        .refused(2, &["rustc is not on your PATH", "config.toml:2"]);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_each_sandbox_is_an_unprivileged_user_of_its_own() {
    let users = [Target::Local.sandbox(), Target::Local.sandbox()].map(|sandbox| {
        assert_eq!(sandbox.sh("id -G"), "1000\n");
        let status =
            fs::read_to_string(format!("/proc/{}/status", host::daemon_pid(&sandbox))).unwrap();
        status
            .lines()
            .find(|line| line.starts_with("Uid:"))
            .unwrap()
            .to_owned()
    });
    assert!(
        users[0] != users[1] && !users.iter().any(|user| user.contains("\t0")),
        "{users:?}"
    );
}

#[test]
fn without_user_namespaces_nothing_runs_and_doctor_has_the_fix() {
    let rig = Rig::ordinary();
    // The limit is set in the test's own user namespace, so it affects nothing else.
    let script = "echo 0 >/proc/sys/user/max_user_namespaces; \"$0\" run touch ran; echo exit $?; \"$0\" doctor; \"$0\" stop";
    let mut unshare = rig.program("unshare");
    let ran = Ran::from(
        unshare
            .args(["--map-current-user", "--keep-caps", "sh", "-c", script])
            .arg(&rig.binary)
            .output()
            .unwrap(),
    );
    assert!(
        ran.stderr.contains("cannot start a local sandbox")
            && ran.stderr.contains("sandboxctl doctor"),
        "{ran:?}"
    );
    assert!(
        ran.stdout.starts_with("exit 125")
            && ran.stdout.contains("sysctl user.max_user_namespaces"),
        "{ran:?}"
    );
}
