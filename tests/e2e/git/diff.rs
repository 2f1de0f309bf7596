//! The baseline of `diff`, and the omissions that it reports.

use std::{fs, path::PathBuf};

use sandboxd_tests::{Ran, Rig, Sandbox, Target, host::BuiltImage, image};
use serde_json::json;

use crate::{
    copy::{git, repository},
    mount::{Mounted, Project},
};

everywhere!(an_uploaded_repository_shows_only_later_changes);
on_local_and_docker!(
    commits_restarts_and_forks_do_not_move_the_start,
    a_second_upload_keeps_the_changes_that_it_does_not_overwrite,
    work_stays_in_the_patch_when_it_is_copied_out_and_back,
    a_repository_with_no_record_starts_where_it_began_in_the_sandbox_or_is_refused,
    a_repository_that_was_made_anew_in_place_of_the_one_that_arrived_is_refused,
    git_settings_neither_hide_a_change_nor_delete_a_file_that_exists,
    a_submodule_is_named_only_once_it_has_changed
);
with_a_mount!(
    a_fork_of_a_mounted_directory_shows_the_work_that_was_done_before_it,
    a_mount_names_a_covered_file_and_is_never_marked
);

const COMMIT: &str = "git -c user.name=a -c user.email=a@example.com commit -q";

/// Creates a repository with an uncommitted change and an untracked file.
fn dirty_project(rig: &Rig) -> PathBuf {
    let project = repository(
        rig,
        &[
            ("file", "old\n"),
            ("dirty", "committed\n"),
            ("deep/kept", "kept\n"),
        ],
    );
    fs::write(project.join("dirty"), "arrived\n").unwrap();
    fs::write(project.join("untracked"), "untracked\n").unwrap();
    project
}

fn diff(sandbox: &Sandbox, options: &[&str]) -> Ran {
    sandbox.rig.run(&[&["diff", &sandbox.id], options].concat())
}

/// Returns the lines that a patch adds and removes.
#[track_caller]
fn changes(patch: Ran) -> Vec<String> {
    let is_change = |line: &&str| {
        line.starts_with(['+', '-']) && !line.starts_with("+++") && !line.starts_with("---")
    };
    patch
        .ok()
        .lines()
        .filter(is_change)
        .map(str::to_owned)
        .collect()
}

fn an_uploaded_repository_shows_only_later_changes(target: Target) {
    let sandbox = target.sandbox();
    let project = dirty_project(&sandbox.rig);
    sandbox
        .rig
        .run(&[
            "cp",
            project.to_str().unwrap(),
            &format!("{}:app", sandbox.id),
        ])
        .ok();
    assert_eq!(diff(&sandbox, &[]).ok(), "");

    sandbox.text(
        "edit",
        json!({"path": "app/file", "old_string": "old", "new_string": "new"}),
    );
    sandbox.put(&[("app/dirty", "uploaded later\n")]);

    assert_eq!(
        changes(diff(&sandbox, &[])),
        ["-arrived", "+uploaded later", "-old", "+new"]
    );
    assert_eq!(
        changes(diff(&sandbox, &["--base", "main"])),
        [
            "-committed",
            "+uploaded later",
            "-old",
            "+new",
            "+untracked"
        ]
    );
    diff(&sandbox, &["--base", "absent"])
        .refused(1, &["\"absent\" is not in the sandbox's repository"]);
}

fn commits_restarts_and_forks_do_not_move_the_start(target: Target) {
    let mut sandbox = target.sandbox();
    sandbox.put_dir(&dirty_project(&sandbox.rig));
    sandbox.sh(&format!(
        "echo new >file; git add .; {COMMIT} -m all; git gc -q --prune=now"
    ));
    assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
    sandboxd_tests::host::kill_daemon(&sandbox);
    assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
    assert_eq!(diff(&sandbox, &["--base", "HEAD"]).ok(), "");
    sandbox.id = sandbox
        .rig
        .run(&["fork", &sandbox.id])
        .ok()
        .trim()
        .to_owned();
    assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
}

fn a_second_upload_keeps_the_changes_that_it_does_not_overwrite(target: Target) {
    let sandbox = target.sandbox();
    let project = dirty_project(&sandbox.rig);
    sandbox.put_dir(&project);
    sandbox.sh("echo applied >file; echo mine >new");
    fs::write(project.join("file"), "applied\n").unwrap();
    fs::write(project.join("deep/kept"), "changed on the host\n").unwrap();
    sandbox.put_dir(&project);
    assert_eq!(changes(diff(&sandbox, &[])), ["+mine"]);
}

fn work_stays_in_the_patch_when_it_is_copied_out_and_back(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put_dir(&dirty_project(&sandbox.rig));
    sandbox.sh("echo new >file");
    sandbox.put_dir(&sandbox.fetch("."));
    assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
}

fn a_fork_of_a_mounted_directory_shows_the_work_that_was_done_before_it(target: Target) {
    let mut sandbox = Project::new(target, &[("file", "old\n")])
        .mount(&[])
        .sandbox;
    sandbox.sh("echo new >file");
    let snapshot = sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
    for command in [
        &["fork", &sandbox.id.clone()][..],
        &["create", "--from", snapshot.trim()],
    ] {
        sandbox.id = sandbox.rig.run(command).ok().trim().to_owned();
        assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
    }
}

#[test]
fn a_repository_from_another_sandbox_starts_afresh() {
    let first = Target::Local.sandbox();
    first.put_dir(&dirty_project(&first.rig));
    first.sh(&format!("echo new >file; git add .; {COMMIT} -m all"));
    let copied_out = first.fetch(".");

    let second = Target::Local.sandbox();
    second.put_dir(&copied_out);
    assert_eq!(diff(&second, &[]).ok(), "");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_repository_in_the_image_shows_only_later_changes() {
    // In the second image the user can change the files, but not `.git`.
    for owned in ["/app", "/app/file"] {
        let rig = Rig::default();
        let project = dirty_project(&rig);
        let recipe = format!(
            "FROM {}\nUSER 0\nCOPY . /app\nRUN chown -R sandbox {owned}\nUSER sandbox\nWORKDIR /app\n",
            image("base")
        );
        let built = BuiltImage::new(&project, &recipe);
        let sandbox = Target::Local.sandbox_in(rig, &["--image", &built.name]);

        assert_eq!(diff(&sandbox, &[]).ok(), "");
        sandbox.sh("echo new >file");
        if owned == "/app" {
            sandbox.sh(&format!("git add .; {COMMIT} -m all"));
        }
        assert_eq!(changes(diff(&sandbox, &[])), ["-old", "+new"]);
        sandbox.rig.run(&["rm", &sandbox.id]).ok();
    }
}

fn a_repository_with_no_record_starts_where_it_began_in_the_sandbox_or_is_refused(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh(&format!(
        "git init -q made; cd made; echo one >file; git add .; {COMMIT} -m one; cd ..
         git clone -q made cloned; cd cloned; echo two >>file; {COMMIT} -am two; cd ..
         git init -q older; cd older; echo one >file; git add .; GIT_COMMITTER_DATE='2001-01-01 00:00' {COMMIT} -m one
         echo two >>file; {COMMIT} -am two"
    ));
    assert_eq!(changes(diff(&sandbox, &["--path", "made"])), ["+one"]);
    assert_eq!(changes(diff(&sandbox, &["--path", "cloned"])), ["+two"]);

    let first = sandbox.sh("git -C older rev-parse --short=12 HEAD~");
    let refused = diff(&sandbox, &["--path", "older"]);
    assert_eq!(refused.stdout, "");
    refused.refused(2, &["no record", &format!("--base {}", first.trim())]);
    assert_eq!(
        changes(diff(&sandbox, &["--path", "older", "--base", first.trim()])),
        ["+two"]
    );
}

fn a_repository_that_was_made_anew_in_place_of_the_one_that_arrived_is_refused(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put_dir(&dirty_project(&sandbox.rig));
    for script in [
        "rm -rf .git; git init -q",
        &format!("git add .; {COMMIT} -m all"),
    ] {
        sandbox.sh(script);
        diff(&sandbox, &[]).refused(2, &["replaced by a new one", "--base HEAD"]);
    }
}

fn git_settings_neither_hide_a_change_nor_delete_a_file_that_exists(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put_dir(&dirty_project(&sandbox.rig));
    sandbox.sh("git config diff.noprefix true; git update-index --assume-unchanged file; git update-index --skip-worktree deep/kept
                echo new >file; echo edited >deep/kept; git rm -q --cached dirty; printf 'dirty\\nuntracked\\n' >.git/info/exclude");
    let patch = diff(&sandbox, &[]);
    assert!(
        patch.stdout.contains("--- a/file\n+++ b/file\n") && patch.stderr.is_empty(),
        "{patch:?}"
    );
    assert_eq!(changes(patch), ["-kept", "+edited", "-old", "+new"]);
}

/// The Docker image has a user other than root, who could read every file.
mod ignored_and_unreadable_files_are_named_and_never_deleted {
    #[test]
    fn local() {
        super::ignored_and_unreadable_files_are_named_and_never_deleted(super::Target::Local);
    }
    on_targets!(@ ignored_and_unreadable_files_are_named_and_never_deleted,
        local_user_as_root = LocalAsUser, docker_read_only = ReadOnly);
}

fn ignored_and_unreadable_files_are_named_and_never_deleted(target: Target) {
    let sandbox = target.sandbox();
    sandbox.put_dir(&dirty_project(&sandbox.rig));
    sandbox.sh("echo new >file; printf '*.log\\nbuild\\n' >.git/info/exclude; mkdir build; touch a.log build/out .env
                    mkfifo pipe; echo hidden >dirty; chmod 0 .env dirty");
    let patch = diff(&sandbox, &[]);
    assert_eq!(
        patch.stderr,
        "Left out, because they are withheld or unreadable in the sandbox: .env, dirty, pipe\n\
             Left out, because git ignores them: a.log, build/\n"
    );
    assert!(!patch.stdout.contains(".env"));
    assert_eq!(changes(patch), ["-old", "+new"]);

    let is_closed = sandbox
        .sh("chmod 0 deep; ls deep 2>/dev/null || :")
        .is_empty();
    let patch = diff(&sandbox, &[]);
    assert_eq!(
        patch.stderr.contains(".env, deep, dirty"),
        is_closed,
        "{patch:?}"
    );
    assert_eq!(changes(patch), ["-old", "+new"]);
}

fn a_mount_names_a_covered_file_and_is_never_marked(target: Target) {
    let project = Project::new(target, &[("file", "old\n")]);
    project.on_host(
        "git update-ref refs/sandboxd/arrived 4b825dc642cb6eb9a060e54bf8d69288fbee4904; git pack-refs --all
         echo KEY=made-up >.env",
    );
    let Mounted {
        sandbox, directory, ..
    } = project.mount(&[]);
    sandbox.sh("echo new >file");
    let patch = diff(&sandbox, &[]);
    assert!(
        patch.stderr.contains("unreadable in the sandbox: .env") && !patch.stdout.contains(".env"),
        "{patch:?}"
    );
    assert_eq!(changes(patch), ["-old", "+new"]);
    assert!(!directory.join(".git/refs/sandboxd/arrived").exists());
}

fn a_submodule_is_named_only_once_it_has_changed(target: Target) {
    let sandbox = target.sandbox();
    let library = repository(&sandbox.rig, &[("code", "one\n")]);
    let project = repository(&sandbox.rig, &[("file", "")]);
    git(
        &sandbox.rig,
        &project,
        &["submodule", "add", library.to_str().unwrap(), "library"],
    );
    fs::write(project.join("library/code"), "arrived\n").unwrap();
    sandbox.put_dir(&project);
    let patch = diff(&sandbox, &[]);
    assert_eq!((patch.stdout.as_str(), patch.stderr.as_str()), ("", ""));

    sandbox.sh("echo two >library/code");
    assert!(
        diff(&sandbox, &[])
            .stderr
            .contains("library is a nested repository")
    );
    assert_eq!(
        changes(diff(&sandbox, &["--path", "library"])),
        ["-arrived", "+two"]
    );
}

#[test]
fn a_repository_that_a_command_unpacks_from_another_sandbox_is_refused() {
    let first = Target::Local.sandbox();
    first.put_dir(&dirty_project(&first.rig));
    first.sh("echo new >file; git gc -q; mkdir /tmp/out; tar -cf /tmp/out/project.tar .");

    let mut second = Target::Local.sandbox();
    second.put_dir(&first.fetch("/tmp/out/."));
    second.sh("tar -xf project.tar; rm project.tar");
    diff(&second, &[]).refused(2, &["another sandbox", "--base HEAD"]);
    second.id = second.rig.run(&["fork", &second.id]).ok().trim().to_owned();
    diff(&second, &[]).refused(2, &["another sandbox"]);

    // A sandbox's own mark counts wherever the repository is moved, and in the forks of its forks.
    let mut descendant = first;
    descendant.sh("mkdir -p node_modules/app; tar -xf /tmp/out/project.tar -C node_modules/app");
    for _ in 0..2 {
        descendant.id = descendant
            .rig
            .run(&["fork", &descendant.id])
            .ok()
            .trim()
            .to_owned();
    }
    assert_eq!(
        changes(diff(&descendant, &["--path", "node_modules/app"])),
        ["-old", "+new"]
    );
}
