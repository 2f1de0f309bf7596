//! Running an image with no engine.

use sandboxd_tests::{Ran, Rig, Target, UserMode, eventually, host, image};
use serde_json::json;

use crate::image_store::{fixtures::TestImage, import};

in_each_user_mode!(
    the_images_settings_hold_and_its_files_stay_as_they_are,
    a_read_only_root_leaves_three_directories_writable,
    a_pool_serves_an_image,
    every_sandbox_of_an_image_with_repositories_shows_only_its_own_changes,
    a_fork_has_a_copy_of_a_mounted_directory_without_its_credentials,
);

fn the_images_settings_hold_and_its_files_stay_as_they_are(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--env", "FROM_OPTION=yes"]);
    assert_eq!(
        sandbox.sh("pwd; echo $FROM_IMAGE $FROM_OPTION $HOME $PATH; tool-of-the-image -u"),
        "/app\nyes yes /root /opt/tools:/usr/sbin:/usr/bin\n0\n"
    );
    sandbox.sh("echo changed >/etc/debian_version; rm -r /opt/tools");

    let script = "grep -c changed /etc/debian_version; ls /opt/tools";
    assert_eq!(
        target.run(&sandbox.rig, "run", &["sh", "-c", script]).ok(),
        "0\ntool-of-the-image\n"
    );
    host::kill(host::daemon_pid(&sandbox));
    assert_eq!(sandbox.sh("cat /etc/debian_version; ls /opt"), "changed\n");
}

fn a_read_only_root_leaves_three_directories_writable(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--read-only-root"]);
    sandbox.sh("touch one ~/two /tmp/three");
    sandbox
        .exec(&[], &["touch", "/etc/new"])
        .refused(1, &["Read-only file system"]);
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    let script = "rm one ~/two /tmp/three && ! touch /etc/new";
    sandbox
        .rig
        .run(&["exec", fork.trim(), "sh", "-c", script])
        .ok();
}

fn a_pool_serves_an_image(target: Target) {
    let rig = target.rig();
    rig.configure(&format!(
        "profile.default.sandbox = {{ backend = 'local', image = '{}', pool = 1 }}",
        image("debian")
    ));
    rig.run(&["run", "true"]).ok();
    let warm = || rig.run(&["status", "--json"]).json()["warm"] == 1;
    eventually("the pool is full", warm);
    let layers = rig.layers();

    let id = rig.run(&["create"]).ok();

    rig.run(&["exec", id.trim(), "touch", "/marker"]).ok();
    let has_marker = |layer: &String| {
        rig.home()
            .join("state/layers")
            .join(layer)
            .join("diff/marker")
            .exists()
    };
    assert!(layers.iter().any(has_marker));
}

fn a_fork_has_a_copy_of_a_mounted_directory_without_its_credentials(target: Target) {
    let rig = target.rig();
    let directory = rig.directory(&[("file", "host\n"), (".env", "TOKEN=made-up")]);
    let sandbox = target.sandbox_in(rig, &["--mount", directory.to_str().unwrap()]);
    sandbox.sh("echo kept >/etc/note");
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    let script = "echo fork >>file; cat /app/file /etc/note; ls -A; stat -c %a /tmp";
    assert_eq!(
        sandbox
            .rig
            .run(&["exec", fork.trim(), "sh", "-c", script])
            .ok(),
        "host\nfork\nkept\nfile\n1777\n"
    );
    assert_eq!(
        std::fs::read_to_string(directory.join("file")).unwrap(),
        "host\n"
    );
}

/// Runs a command that finds neither the engine's socket nor its program.
fn without_an_engine(rig: &Rig, arguments: &[&str]) -> Ran {
    let hide = "mount -t tmpfs none /run && PATH=/nonexistent exec \"$@\"";
    let mut command = rig.program("unshare");
    command
        .env_remove("DOCKER_HOST")
        .args(["--mount", "sh", "-c", hide, "-"])
        .arg(&rig.binary)
        .args(arguments);
    command.output().unwrap().into()
}

#[test]
#[ignore = "run by tests/run"]
fn docker_saved_as_root_an_image_alone_selects_local_only_where_no_engine_is_installed() {
    let rig = Target::LocalImage(UserMode::Reserved).rig();
    rig.configure("profile.isolated.sandbox.runtime = 'runsc'");
    let debian = image("debian");

    let created = without_an_engine(&rig, &["create", "--image", &debian]);

    assert!(
        created.stderr.contains("runs on the local backend"),
        "{created:?}"
    );
    let id = created.ok();
    assert_eq!(
        rig.run(&["inspect", "--json", id.trim()]).json()["backend"],
        json!("local")
    );
    without_an_engine(
        &rig,
        &["create", "--profile", "isolated", "--image", &debian],
    )
    .refused(1, &["cannot reach the container engine"]);
    // The rig's own variables name an engine, which is down.
    rig.run(&["create", "--image", &debian])
        .refused(1, &["cannot reach the container engine"]);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_without_overlays_snapshots_are_copies_and_doctor_says_where_to_put_the_state() {
    let rig = Rig::default();
    // No overlay can have its upper layer on ramfs, which has no extended attributes.
    let script = r#"mount -t ramfs none "$SANDBOXCTL_HOME"
        trap '"$0" rm box copy; "$0" stop' EXIT
        "$0" doctor
        "$0" create --name box; "$0" exec box sh -c 'mkdir dir; echo first >dir/file'
        "$0" fork box --name copy; "$0" exec copy sh -c 'mv dir moved; echo second >>moved/file; cat moved/file'
        "$0" exec box cat dir/file
        ! "$0" create --backend local --image scratch"#;
    let mut shell = rig.program("unshare");
    shell
        .args(["--mount", "sh", "-ec", script])
        .arg(&rig.binary);

    let printed = Ran::from(shell.output().unwrap()).ok();

    for expected in [
        "no    local --image",
        "set SANDBOXCTL_HOME to",
        "first\nsecond\nfirst\n",
    ] {
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_as_root_a_snapshot_of_a_mounted_directory_stays_writable_whatever_the_images_user() {
    let rig = Rig::default();
    let mut with_user = TestImage::on_busybox([]);
    with_user.config["config"]["User"] = "1234".into();
    import(&rig, &with_user, "user:1").ok();
    let directory = rig.directory(&[("file", "")]);
    let options = [
        "--backend",
        "local",
        "--image",
        "user:1",
        "--mount",
        directory.to_str().unwrap(),
    ];
    let id = rig.run(&[&["create"], &options[..]].concat()).ok();
    rig.run(&["snapshot", "create", id.trim(), "--name", "saved"])
        .ok();
    rig.run(&["run", "--from", "saved", "rm", "file"]).ok();
}

/// The first sandbox of an image reads its repositories, and later ones take over what it found.
fn every_sandbox_of_an_image_with_repositories_shows_only_its_own_changes(target: Target) {
    let rig = target.rig();
    let commit = "echo old >file && git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm first";
    let dockerfile = format!(
        "FROM {}\nRUN mkdir clean dirty && cd clean && {commit} && cd ../dirty && {commit} && echo more >>file && echo >untracked",
        image("debian")
    );
    let context = rig.directory(&[("Dockerfile", dockerfile)]);
    rig.run(&["image", "build", "--tag", "task", context.to_str().unwrap()])
        .ok();
    for word in ["first", "second"] {
        let id = rig
            .run(&["create", "--backend", "local", "--image", "task"])
            .ok();
        let id = id.trim();
        let script = format!("echo {word} | tee -a clean/file >>dirty/file");
        rig.run(&["exec", id, "sh", "-c", &script]).ok();
        for repository in ["clean", "dirty"] {
            let patch = rig.run(&["diff", id, "--path", repository]).ok();
            let changes = patch.lines().filter(|line| line.starts_with(['+', '-']));
            let expected = ["--- a/file", "+++ b/file", &format!("+{word}")];
            assert_eq!(Vec::from_iter(changes), expected);
        }
    }
}
