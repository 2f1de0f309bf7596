//! Which directories can be mounted, who owns what is written there, and what happens when one is replaced.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::{Path, PathBuf},
};

use sandboxd_tests::{Rig, Sandbox, Target, host};
use serde_json::json;

use super::Project;
use crate::copy::repository;

fn is_shared_safely(target: Target, owner: Option<&str>) {
    let rig = target.rig();
    let directory = repository(&rig, &[("file", "old")]);
    if let Some(owner) = owner {
        assert!(
            rig.program("chown")
                .args(["-R", owner])
                .arg(&directory)
                .status()
                .unwrap()
                .success()
        );
    }
    let owner = fs::metadata(&directory).unwrap().uid();
    let config = fs::read(directory.join(".git/config")).unwrap();
    let sandbox = target.sandbox_in(
        rig,
        &[
            "--mode",
            "allow_all",
            "--mount",
            directory.to_str().unwrap(),
        ],
    );

    sandbox.text(
        "edit",
        json!({"path": "file", "old_string": "old", "new_string": "new"}),
    );
    assert_eq!(
        sandbox.sh("cp /bin/true program; git log --format=%s; touch ~/writable"),
        "first\n"
    );
    assert_eq!(fs::read(directory.join("file")).unwrap(), b"new");
    assert_eq!(
        ["file", "program"].map(|name| fs::metadata(directory.join(name)).unwrap().uid()),
        [owner; 2]
    );
    let status =
        fs::read_to_string(format!("/proc/{}/status", host::daemon_pid(&sandbox))).unwrap();
    assert!(
        !status.contains("Uid:\t0\t") && !status.contains("Gid:\t0\t"),
        "{status}"
    );
    let create_setuid = "perl -e 'sysopen F, q(made), 65, 04755 or die'";
    for attempt in [
        "echo x >>.git/config",
        "touch .git/hooks/new",
        "mv .git aside",
        "chmod u+s program",
        "chmod g+s program",
        create_setuid,
    ] {
        assert!(
            ![0, 127].contains(&sandbox.exec(&[], &["sh", "-c", attempt]).code),
            "{attempt}"
        );
    }
    assert_eq!(
        sandbox.call("write", json!({"path": ".git/config", "content": ""}))["status"],
        "denied"
    );
    sandbox
        .exec(&["--user", "0"], &["true"])
        .refused(125, &["only the user"]);

    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    assert_eq!(fs::read(directory.join(".git/config")).unwrap(), config);
    assert_eq!(
        fs::metadata(directory.join("program")).unwrap().mode() & 0o6000,
        0
    );
}

#[test]
fn an_ordinary_users_directory_is_shared_safely() {
    is_shared_safely(Target::LocalAsUser, None);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_any_users_directory_is_shared_safely() {
    is_shared_safely(Target::Local, Some("4321:4321"));
    is_shared_safely(Target::Local, Some("0:0"));
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_docker_container_runs_as_the_owner_and_never_as_root() {
    is_shared_safely(Target::Debian, Some("4321:0"));
    for (target, cause) in [
        (Target::Debian, "belongs to root"),
        (Target::Relay, "another machine"),
    ] {
        let rig = target.rig();
        target
            .run(
                &rig,
                "create",
                &["--mount", rig.directory(&[("a", "")]).to_str().unwrap()],
            )
            .refused(2, &[cause, "--copy"]);
    }
}

#[test]
fn a_directory_that_would_give_the_host_away_is_refused() {
    let rig = Rig::ordinary();
    let linked = rig.directory(&[("real/HEAD", "")]);
    symlink("real", linked.join(".git")).unwrap();
    symlink(rig.home(), rig.root.join("alias")).unwrap();
    let cases = [
        (Path::new("user"), "your home directory"),
        (Path::new("alias"), "the controller's state"),
        (&rig.home().join("state/output"), "the controller's state"),
        (Path::new("/proc/self"), "sockets, devices"),
        (Path::new("/usr/share"), "another user"),
        (&linked, ".git is a link"),
        (
            &rig.directory(&[(".git", "gitdir: ./.bare"), (".bare/HEAD", "")]),
            "a directory inside it",
        ),
    ];
    for (directory, cause) in cases {
        rig.run(&["create", "--mount", directory.to_str().unwrap()])
            .refused(2, &[cause]);
    }
}

#[test]
fn a_directory_that_was_swapped_for_a_link_is_not_mounted_again() {
    let rig = Rig::ordinary();
    let directory = rig.directory(&[("a", "")]);
    let sandbox = Target::LocalAsUser.sandbox_in(rig, &["--mount", directory.to_str().unwrap()]);
    host::kill(host::daemon_pid(&sandbox));
    fs::rename(&directory, sandbox.rig.root.join("aside"))
        .and_then(|()| symlink("user", &directory))
        .unwrap();
    sandbox
        .exec(&[], &["ls"])
        .refused(125, &["moved or deleted"]);
}

fn follows_a_directory_that_is_replaced(target: Target, owner: Option<&str>) -> (Sandbox, PathBuf) {
    let rig = target.rig();
    let directory = rig.directory(&[("old", "")]);
    let fresh = rig.directory(&[("new", "")]);
    let aside = rig.root.join("aside");
    if let Some(owner) = owner {
        assert!(
            rig.program("chown")
                .args(["-R", owner])
                .args([&directory, &fresh])
                .status()
                .unwrap()
                .success()
        );
    }
    let sandbox = target.sandbox_in(
        rig,
        &["--lease", "1h", "--mount", directory.to_str().unwrap()],
    );
    let first = host::daemon_pid(&sandbox);
    fs::rename(&directory, &aside).unwrap();
    sandbox
        .exec(&[], &["touch", "lost"])
        .refused(125, &["moved or deleted"]);
    sandbox.rig.run(&["pause", &sandbox.id]).ok();
    fs::rename(&fresh, &directory).unwrap();
    for command in ["renew", "resume"] {
        sandbox.rig.run(&[command, &sandbox.id]).ok();
    }
    assert_eq!(host::daemon_pid(&sandbox), first);

    assert_eq!(sandbox.sh("touch made; ls"), "made\nnew\n");
    let second = host::daemon_pid(&sandbox);
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(
        (sandbox.sh("ls"), host::daemon_pid(&sandbox)),
        ("made\nnew\n".into(), second)
    );
    assert!(directory.join("made").exists() && fs::read_dir(aside).unwrap().count() == 1);
    assert!(
        sandbox
            .rig
            .run(&["log"])
            .ok()
            .contains("directory was replaced")
    );
    (sandbox, directory)
}

#[test]
fn a_directory_that_is_replaced_is_mounted_anew() {
    follows_a_directory_that_is_replaced(Target::LocalAsUser, None);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_docker_container_follows_its_directory_but_not_to_another_owner() {
    let (sandbox, directory) =
        follows_a_directory_that_is_replaced(Target::Debian, Some("4321:4321"));
    fs::rename(&directory, sandbox.rig.root.join("second"))
        .and_then(|()| fs::create_dir_all(directory.join(".git")))
        .unwrap();
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["another owner"]);
    chown(&directory, Some(4321), None).unwrap();
    sandbox.exec(&[], &["rmdir", ".git"]).refused(1, &["busy"]);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_docker_image_that_covers_the_daemon_gets_no_mount() {
    let project = Project::new(Target::Debian, &[("file", "")]);
    let rig = &project.rig;
    let files = rig.directory(&[
        (".sandboxd/sandboxd", "another program"),
        ("deep/er/file", ""),
    ]);
    symlink("/.sandboxd", files.join("deep/er/volume")).unwrap();
    let archive = rig.root.join("image.tar");
    assert!(
        rig.program("tar")
            .arg("-C")
            .arg(&files)
            .arg("-cf")
            .arg(&archive)
            .arg(".")
            .status()
            .unwrap()
            .success()
    );
    let image = host::docker(&[
        "import",
        "--change",
        "VOLUME /deep/er/volume",
        archive.to_str().unwrap(),
    ])
    .ok();

    let created = rig.run(&[
        "create",
        "--image",
        image.trim(),
        "--mount",
        project.directory.to_str().unwrap(),
    ]);
    host::docker(&["rmi", image.trim()]).ok();
    created.refused(2, &["a volume of the image covers /.sandboxd"]);
}
