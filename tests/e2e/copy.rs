//! `--copy` and `cp`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use sandboxd_tests::{Ran, Rig, Target};
use serde_json::json;

everywhere!(a_copy_is_the_project_less_what_git_ignores_and_its_credentials);
on_local_and_docker!(a_commit_in_a_copy_has_the_hosts_author_or_that_of_a_clone);

pub(crate) fn git(rig: &Rig, directory: &Path, arguments: &[&str]) -> String {
    let settings = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "protocol.file.allow=always",
        "-c",
        "safe.directory=*",
    ];
    Ran::from(
        rig.program("git")
            .current_dir(directory)
            .args(settings)
            .args(arguments)
            .output()
            .unwrap(),
    )
    .ok()
}

pub(crate) fn repository(rig: &Rig, files: &[(&str, &str)]) -> std::path::PathBuf {
    let directory = rig.directory(files);
    for command in [
        &["init", "--initial-branch=main"][..],
        &["add", "--force", "."],
        &["commit", "--message=first"],
    ] {
        git(rig, &directory, command);
    }
    directory
}

fn a_copy_is_the_project_less_what_git_ignores_and_its_credentials(target: Target) {
    let rig = target.rig();
    let project = repository(
        &rig,
        &[
            (".gitignore", "\u{feff}*.log\r\nbuild/\r\n"),
            ("src/main.rs", "fn main() {}\n"),
            ("build/tracked", ""),
        ],
    );
    git(
        &rig,
        &project,
        &[
            "remote",
            "add",
            "origin",
            "https://user:made-up-token@git.example.com/a.git",
        ],
    );
    git(
        &rig,
        &project,
        &["config", "http.extraheader", "Authorization: made-up-token"],
    );
    fs::write(rig.root.join("user/ignored"), ".env").unwrap();
    git(
        &rig,
        &project,
        &["config", "core.excludesFile", "~/ignored"],
    );
    git(
        &rig,
        &project,
        &["config", "--global", "user.name", "Zoë \"Z\""],
    );
    for name in [
        ".env",
        "debug.log",
        "build/out",
        ".git-credentials",
        ".git/FETCH_HEAD",
        ".git/hooks/pre-push",
    ] {
        fs::write(
            project.join(name),
            "https://made-up-token@git.example.com/a.git",
        )
        .unwrap();
    }
    fs::write(project.join("new"), "").unwrap();

    let sandbox = target.sandbox_in(
        rig,
        &[
            "--copy",
            project.to_str().unwrap(),
            "--mode",
            "accept_edits",
        ],
    );

    assert_eq!(
        sandbox.text(
            "grep",
            json!({"pattern": "fn main", "include_ignored": true})
        ),
        "src/main.rs:1:fn main() {}\n"
    );
    let copy = sandbox.fetch(".");
    assert_eq!(
        sandbox
            .rig
            .program("grep")
            .args(["-r", "made-up-token"])
            .arg(&copy)
            .output()
            .unwrap()
            .stdout,
        b""
    );
    assert_eq!(
        git(&sandbox.rig, &copy, &["status", "--short", "--ignored"]),
        "?? new\n"
    );
    assert_eq!(
        git(&sandbox.rig, &copy, &["remote", "get-url", "origin"]),
        "https://git.example.com/a.git\n"
    );
    assert_eq!(
        git(&sandbox.rig, &copy, &["config", "--local", "user.name"]),
        "Zoë \"Z\"\n"
    );
    sandbox.text(
        "edit",
        json!({"path": "src/main.rs", "old_string": "main", "new_string": "other"}),
    );
    assert_eq!(
        fs::read(project.join("src/main.rs")).unwrap(),
        b"fn main() {}\n"
    );
}

#[test]
fn a_linked_worktree_and_a_submodule_arrive_as_repositories() {
    let rig = Rig::default();
    let library = repository(&rig, &[("lib", "")]);
    let project = repository(&rig, &[("app", "")]);
    git(
        &rig,
        &project,
        &[
            "submodule",
            "add",
            library.to_str().unwrap(),
            "vendor/library",
        ],
    );
    git(&rig, &project, &["commit", "--message=second"]);
    git(
        &rig,
        &project.join("vendor/library"),
        &[
            "remote",
            "set-url",
            "origin",
            "https://made-up-token@git.example.com/l.git",
        ],
    );
    let worktree = rig.root.join("worktree");
    git(
        &rig,
        &project,
        &["worktree", "add", "-b", "side", worktree.to_str().unwrap()],
    );
    let inside = |directory: &Path, script: &str| {
        rig.run(&[
            "run",
            "--copy",
            directory.to_str().unwrap(),
            "--",
            "sh",
            "-c",
            script,
        ])
        .ok()
    };

    assert_eq!(
        inside(
            &worktree,
            "git status --short --branch; git log --format=%s"
        ),
        "## side\nsecond\nfirst\n"
    );
    assert_eq!(
        inside(
            &project,
            "git status --short; git -C vendor/library log --format=%s; ! grep -r made-up-token ."
        ),
        "first\n"
    );
}

#[test]
fn a_git_file_cannot_pull_in_another_repository() {
    let rig = Rig::default();
    let other = repository(&rig, &[("private", "")]);
    let pointer = rig.directory(&[(".git", format!("gitdir: {}/.git", other.display()))]);
    let ran = rig.run(&["run", "--copy", pointer.to_str().unwrap(), "--", "ls", "-A"]);
    assert!(ran.stderr.contains("Left out"));
    assert_eq!(ran.ok(), "");
}

#[test]
fn a_copy_leaves_out_the_controllers_files_and_refuses_a_home() {
    let mut rig = Rig::default();
    rig.run(&["create", "--copy", "user"])
        .refused(2, &["your home directory"]);
    rig.run(&["create", "--copy", "missing"])
        .refused(2, &["cannot copy missing"]);
    rig.run(&["stop"]).ok();
    let project = rig.directory(&[("file", ""), ("own/config.toml", "")]);
    rig.env
        .push(("SANDBOXCTL_HOME", project.join("own").into()));
    assert_eq!(
        rig.run(&[
            "run",
            "--copy",
            project.to_str().unwrap(),
            "--",
            "find",
            "-type",
            "f"
        ])
        .ok(),
        "./file\n"
    );
}

#[test]
fn a_copy_that_fails_leaves_no_sandbox() {
    let rig = Rig::ordinary();
    let project = rig.directory(&[("closed", "")]);
    fs::set_permissions(project.join("closed"), PermissionsExt::from_mode(0o0)).unwrap();
    rig.run(&["create", "--copy", project.to_str().unwrap()])
        .refused(1, &["closed", "Permission denied"]);
    assert_eq!(rig.run(&["ls", "--json"]).json(), json!([]));
}

#[test]
fn cp_names_its_item_as_cp_does_and_trusts_nothing_that_comes_out() {
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    let host = sandbox
        .rig
        .directory(&[("tree/a", "a"), ("outside/kept", "kept")]);
    let cp = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|path| {
            path.strip_prefix(':')
                .map_or(format!("{}/{path}", host.display()), |path| {
                    format!("{}:{path}", sandbox.id)
                })
        });
        rig.run(&["cp", &from, &to])
    };
    for (from, to) in [
        ("tree", ":"),
        ("tree", ":renamed"),
        ("tree/.", ":merged/"),
        ("tree/a", ":tree/b"),
        ("tree/a", ":new/folder/"),
    ] {
        cp(from, to).ok();
    }
    assert_eq!(
        sandbox.sh("find . -type f | sort"),
        "./merged/a\n./new/folder/a\n./renamed/a\n./tree/a\n./tree/b\n"
    );
    cp("missing", ":").refused(1, &["missing", "No such file"]);
    cp(":missing", "made/").refused(1, &["missing", "No such file"]);
    cp("tree", "other").refused(2, &["ID:PATH"]);
    assert!(!host.join("made").exists());

    sandbox.sh(&format!(
        "chmod 4755 tree/b; mkfifo tree/pipe; ln -s {}/outside tree/link",
        host.display()
    ));
    assert!(cp(":tree", ".").stderr.contains("Left out 1"));
    assert_eq!(
        fs::metadata(host.join("tree/b"))
            .unwrap()
            .permissions()
            .mode()
            & 0o7777,
        0o755
    );
    cp(":tree/a", "tree/link").ok();
    std::os::unix::fs::symlink("b", host.join("tree/to-file")).unwrap();
    cp(":tree/a", "tree/to-file").refused(2, &["a link, a pipe or a device is there"]);
    fs::set_permissions(host.join("tree/b"), PermissionsExt::from_mode(0o600)).unwrap();
    cp(":tree/b", "tree/b").ok();
    assert_eq!(
        fs::metadata(host.join("tree/b"))
            .unwrap()
            .permissions()
            .mode()
            & 0o7777,
        0o700
    );
    sandbox.sh("rm tree/link; mkdir tree/link; echo changed >tree/link/kept");
    cp(":tree", ".").refused(1, &["in the way"]);
    assert_eq!(fs::read(host.join("outside/kept")).unwrap(), b"kept");
}

#[test]
fn a_git_directory_of_any_name_loses_its_credentials_unless_it_is_a_tracked_fixture() {
    let rig = Rig::default();
    let project = repository(
        &rig,
        &[
            ("fixture/HEAD", ""),
            ("fixture/objects/a", ""),
            ("fixture/refs/a", ""),
            ("fixture/config", "[odd]"),
        ],
    );
    git(&rig, &project, &["clone", "--bare", ".", ".bare"]);
    git(
        &rig,
        &project.join(".bare"),
        &[
            "remote",
            "set-url",
            "origin",
            "https://u:made-up-token@git.example.com/a.git",
        ],
    );
    let inside = |directory: &Path, script: &str| {
        rig.run(&[
            "run",
            "--copy",
            directory.to_str().unwrap(),
            "--",
            "sh",
            "-c",
            &format!("{script}; ! grep -r made-up-token ."),
        ])
        .ok()
    };
    assert_eq!(
        inside(&project, "git status --short; git -C .bare log --format=%s"),
        "?? .bare/\nfirst\n"
    );
    assert_eq!(
        inside(&project.join(".bare"), "git log --format=%s"),
        "first\n"
    );
}

#[test]
fn copying_work_back_leaves_the_users_repository_alone() {
    let rig = Rig::default();
    let project = repository(&rig, &[("file", "old")]);
    git(&rig, &project, &["config", "credential.helper", "mine"]);
    let sandbox = Target::Local.sandbox_in(rig, &["--copy", project.to_str().unwrap()]);
    sandbox.sh("echo new >file; mkdir .git/hooks; touch .git/hooks/planted");
    assert!(
        sandbox
            .rig
            .run(&[
                "cp",
                &format!("{}:.", sandbox.id),
                project.to_str().unwrap()
            ])
            .stderr
            .contains("Not copied: .git")
    );
    assert_eq!(
        git(&sandbox.rig, &project, &["status", "--short"]),
        " M file\n"
    );
    assert_eq!(
        git(&sandbox.rig, &project, &["config", "credential.helper"]),
        "mine\n"
    );
    assert!(!project.join(".git/hooks/planted").exists());
}

#[test]
fn copying_work_back_changes_no_credential_and_no_file_that_the_host_runs() {
    let rig = Rig::default();
    let project = repository(
        &rig,
        &[
            ("file", "old"),
            (".vscode/tasks.json", "old"),
            (".vscode/same.json", "same"),
        ],
    );
    git(&rig, &project, &["config", "core.hooksPath", "tools/hooks"]);
    fs::write(project.join(".env"), "mine").unwrap();
    let sandbox = Target::Local.sandbox_in(rig, &["--copy", project.to_str().unwrap()]);
    sandbox.sh("mkdir -p other/hooks; ln -s other tools; git init --quiet nested");
    sandbox.sh("echo new | tee file .env .envrc .vscode/tasks.json other/hooks/pre-commit");
    let cp = |source: &str| {
        sandbox.rig.run(&[
            "cp",
            &format!("{}:{source}", sandbox.id),
            project.to_str().unwrap(),
        ])
    };

    let notes = cp(".").stderr;
    for path in [
        ".env",
        ".envrc",
        ".vscode/tasks.json",
        "tools",
        "nested/.git",
    ] {
        assert!(
            notes.contains(&format!("Not copied: {path}\n")),
            "{path}: {notes}"
        );
    }
    assert!(!notes.contains("same.json"), "{notes}");
    assert_eq!(
        git(&sandbox.rig, &project, &["status", "--short"]),
        " M file\n?? .env\n?? other/\n"
    );
    assert_eq!(fs::read(project.join(".env")).unwrap(), b"mine");
    // A new directory inside the repository may be a submodule's, whose configuration the host's git reads.
    fs::remove_dir(project.join("nested")).unwrap();
    assert!(
        cp("nested").stderr.contains("Not copied: .git") && !project.join("nested/.git").exists()
    );
    cp(".envrc").ok();
    assert_eq!(fs::read(project.join(".envrc")).unwrap(), b"new\n");

    sandbox
        .sh("mkdir -p app/.vscode; touch app/main.py app/.envrc app/.env app/.vscode/tasks.json");
    let notes = cp("app").stderr;
    assert_eq!(
        fs::read_dir(project.join("app")).unwrap().count(),
        1,
        "{notes}"
    );
    cp("app/.vscode").ok();
    assert!(project.join(".vscode/tasks.json").exists());
}

#[test]
fn copying_a_git_directory_back_keeps_the_hosts_objects_and_configuration() {
    let rig = Rig::default();
    let project = repository(&rig, &[("file", "old")]);
    let sandbox = Target::Local.sandbox_in(rig, &["--copy", project.to_str().unwrap()]);
    sandbox
        .sh("chmod -R u+w .git; truncate -s 1 .git/objects/??/*; echo elsewhere >.git/commondir");
    let copied = sandbox.rig.run(&[
        "cp",
        &format!("{}:.git", sandbox.id),
        project.to_str().unwrap(),
    ]);
    assert!(
        copied.stderr.contains("Not copied: commondir"),
        "{}",
        copied.stderr
    );
    assert_eq!(git(&sandbox.rig, &project, &["show", "HEAD:file"]), "old");
}

#[test]
fn a_copy_that_is_interrupted_leaves_no_sandbox() {
    let rig = Rig::default();
    let project = rig.directory(&[("endless", "")]);
    fs::File::create(project.join("endless"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    let mut create = rig
        .command(&["create", "--copy", project.to_str().unwrap()])
        .spawn()
        .unwrap();
    sandboxd_tests::eventually("the copy has begun", || {
        rig.run(&["log"]).ok().contains(" cp ")
    });
    create.kill().and_then(|()| create.wait()).unwrap();
    sandboxd_tests::eventually("it is gone", || {
        rig.run(&["ls", "--json"]).json() == json!([])
    });
}

fn a_commit_in_a_copy_has_the_hosts_author_or_that_of_a_clone(target: Target) {
    let rig = target.rig();
    let project = repository(&rig, &[("file", "")]);
    git(&rig, &project, &["clone", "--quiet", ".", "nested"]);
    let authors = || {
        let script = "for tree in . nested; do git -C $tree commit -q --allow-empty -m next; git -C $tree log -1 --format='%an %ae'; done";
        let arguments = [
            "--copy",
            project.to_str().unwrap(),
            "--",
            "sh",
            "-ec",
            script,
        ];
        target.run(&rig, "run", &arguments).ok()
    };

    assert_eq!(authors(), "Agent agent@sandbox.invalid\n".repeat(2));
    rig.configure("profile.default.git = { repos = ['acme/*'], author = 'Bot <bot@example.com>' }");
    assert_eq!(authors(), "Bot bot@example.com\n".repeat(2));
    git(&rig, &project, &["config", "user.name", "Own"]);
    assert_eq!(authors(), "Own bot@example.com\nBot bot@example.com\n");
    fs::write(
        rig.root.join("user/.gitconfig"),
        "[user]\nname = Host\nemail = host@example.com\n",
    )
    .unwrap();
    assert_eq!(authors(), "Own host@example.com\nHost host@example.com\n");
}
