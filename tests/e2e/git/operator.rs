//! `create --repo`, `diff` and `pull`.

use std::{fs, path::Path};

use sandboxd_tests::{Ran, Rig, Sandbox, Target, Terminal};
use serde_json::json;

use super::Scene;
use crate::copy::{git, repository};

everywhere!(a_repository_arrives_and_its_changes_leave_with_no_git_in_the_image);

fn pull(sandbox: &Sandbox, into: &Path) -> Ran {
    sandbox
        .rig
        .command(&["pull", &sandbox.id])
        .current_dir(into)
        .output()
        .unwrap()
        .into()
}

fn apply(sandbox: &Sandbox, to: &Path) {
    let patch = sandbox.rig.run(&["diff", &sandbox.id]);
    assert_eq!(patch.code, 0, "{}", patch.stderr);
    fs::write(sandbox.rig.root.join("patch"), patch.bytes).unwrap();
    git(
        &sandbox.rig,
        to,
        &["apply", sandbox.rig.root.join("patch").to_str().unwrap()],
    );
}

fn a_repository_arrives_and_its_changes_leave_with_no_git_in_the_image(target: Target) {
    let rig = target.rig();
    let project = repository(&rig, &[("file", "old\n")]);
    fs::write(project.join("uncommitted"), "").unwrap();
    let sandbox = target.sandbox_in(
        rig,
        &[
            "--repo",
            project.to_str().unwrap(),
            "--mode",
            "accept_edits",
            "--name",
            "box",
        ],
    );
    assert_eq!(
        (
            sandbox.text("ls", json!({})),
            sandbox.rig.run(&["diff", "box"]).ok()
        ),
        (".git/\nfile  (4 bytes)\n".into(), String::new())
    );
    sandbox.text(
        "edit",
        json!({"path": "file", "old_string": "old", "new_string": "new"}),
    );
    apply(&sandbox, &project);
    assert_eq!(fs::read(project.join("file")).unwrap(), b"new\n");
    assert!(
        pull(&sandbox, &project)
            .ok()
            .ends_with("  sandbox/box/main\n")
    );
}

#[test]
fn a_patch_holds_all_that_changed_since_arrival_and_only_that() {
    for option in ["--repo", "--copy"] {
        let rig = Rig::default();
        let project = repository(
            &rig,
            &[
                (".gitignore", "*.log\n"),
                ("kept", "1\n"),
                ("gone", "g\n"),
                ("crlf", "a\r\nb\r\n"),
                ("moved", "m\n"),
                ("tool", ""),
                ("turned", "t\n"),
            ],
        );
        if option == "--copy" {
            fs::write(project.join("kept"), "already changed\n")
                .and_then(|()| fs::write(project.join("already new"), "n\n"))
                .unwrap();
        }
        let sandbox = Target::Local.sandbox_in(rig, &[option, project.to_str().unwrap()]);
        let script = r"echo committed >>kept; git -c user.name=a -c user.email=a@example.com commit -qam one; git switch -qc other; rm gone; git mv moved here
                       printf 'c\r\n' >>crlf; printf '\0\1\377' >binary; printf 'caf\351' >'new é'; touch empty a.log; chmod +x tool; ln -s kept link; ln -sf kept turned";
        sandbox.sh(script);
        let status = sandbox.sh("git status --short; find .git -type f | sort");

        apply(&sandbox, &project);

        assert_eq!(
            sandbox.sh("git status --short; find .git -type f | sort"),
            status
        );
        let compare = sandbox
            .rig
            .program("diff")
            .args(["-r", "--no-dereference", "--exclude=.git"])
            .arg(&project)
            .arg(sandbox.fetch("."))
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&compare.stdout)
                .trim_end()
                .ends_with("copy: a.log")
                && compare.stdout.starts_with(b"Only in"),
            "{compare:?}"
        );
        assert!(git(&sandbox.rig, &project, &["diff", "--summary"]).contains("100755 tool"));
    }
}

#[test]
fn a_patch_deletes_nothing_for_a_sparse_checkout_and_says_what_it_holds_only_pointers_for() {
    let rig = Rig::default();
    let project = repository(
        &rig,
        &[
            ("here/a", ""),
            ("away/b", ""),
            (".gitattributes", "*.bin filter=lfs\n"),
        ],
    );
    let sandbox = Target::Local.sandbox_in(rig, &["--repo", project.to_str().unwrap()]);
    sandbox.sh("git sparse-checkout set here; test ! -e away; echo data >here/c.bin");
    let ran = sandbox.rig.run(&["diff", &sandbox.id]);
    assert!(
        ran.stderr.contains("such as here/c.bin")
            && ran.stdout.contains("+size 5")
            && !ran.stdout.contains("deleted"),
        "{ran:?}"
    );
}

#[test]
fn a_mounted_repository_is_compared_with_its_head_and_an_unclear_one_is_asked_for() {
    let rig = Rig::ordinary();
    let project = repository(&rig, &[("file", "old\n")]);
    let mounted = Target::LocalAsUser.sandbox_in(rig, &["--mount", project.to_str().unwrap()]);
    mounted.sh("echo new >file");
    assert!(
        mounted
            .rig
            .run(&["diff", &mounted.id])
            .ok()
            .ends_with("@@ -1 +1 @@\n-old\n+new\n")
    );

    let sandbox = Target::Local.sandbox();
    sandbox
        .rig
        .run(&["diff", &sandbox.id])
        .refused(1, &["no git repository"]);
    sandbox
        .sh("git init -q a; git init -q b; git init -q a/inner; touch a/inner/x; echo 1 >a/file");
    sandbox
        .rig
        .run(&["diff", &sandbox.id])
        .refused(1, &["a, b", "--path"]);
    let ran = sandbox.rig.run(&["diff", &sandbox.id, "--path", "a"]);
    assert!(ran.stderr.contains("inner is a nested repository") && ran.ok().ends_with("+1\n"));
}

#[test]
fn pull_brings_branches_and_lfs_files_and_nothing_else() {
    let rig = Rig::default();
    let project = repository(&rig, &[("file", "1\n")]);
    git(
        &rig,
        &project,
        &[
            "remote",
            "add",
            "origin",
            "https://u:made-up-token@git.example.com/a.git",
        ],
    );
    let sandbox =
        Target::Local.sandbox_in(rig, &["--repo", project.to_str().unwrap(), "--name", "box"]);
    assert_eq!(
        sandbox.sh("git remote get-url origin"),
        "https://git.example.com/a.git\n"
    );
    sandbox.sh("git switch -qc fix/one; echo '*.bin filter=lfs' >.gitattributes; seq 9 >a.bin; git add .; git commit -qm mine; git tag -am t v9; git notes add -m n");
    let refs = || {
        git(
            &sandbox.rig,
            &project,
            &["for-each-ref", "--format=%(refname) %(subject)"],
        )
    };

    pull(&sandbox, &project).ok();

    let expected = "refs/heads/main first\nrefs/remotes/sandbox/box/fix/one mine\nrefs/remotes/sandbox/box/main first\n";
    assert_eq!(
        (refs(), git(&sandbox.rig, &project, &["fsck", "--strict"])),
        (expected.into(), String::new())
    );
    let stored = sandbox
        .rig
        .program("sh")
        .current_dir(&project)
        .args(["-c", "cat .git/lfs/objects/*/*/*; ls -d .git/quarantine*"])
        .output()
        .unwrap();
    assert_eq!(stored.stdout, b"1\n2\n3\n4\n5\n6\n7\n8\n9\n");

    sandbox.sh(
        "git branch -m fix/one fix; git switch -q --detach; git commit -q --allow-empty -m loose",
    );
    assert!(
        pull(&sandbox, &project)
            .stderr
            .contains("Left out fix, because it conflicts")
    );
    let expected = expected.replace(
        "refs/remotes/sandbox/box/fix",
        "refs/remotes/sandbox/box/detached-head loose\nrefs/remotes/sandbox/box/fix",
    );
    assert_eq!(refs(), expected);

    // This tree would write into .git on checkout.
    sandbox.sh("git branch odd $(git commit-tree -m odd $(printf '100644 blob %s\\t.git' $(git rev-parse HEAD:file) | git mktree))");
    pull(&sandbox, &project).refused(2, &["corrupt or incomplete history"]);
    assert_eq!(refs(), expected);
    pull(&sandbox, &sandbox.rig.root).refused(2, &["not in a git repository"]);
}

#[test]
fn a_repository_of_the_forge_becomes_the_workspace_with_a_progress_bar() {
    let mut scene = Scene::new();
    scene.publish("acme/app", 2);
    let rig = &scene.sandbox.rig;
    scene.intercept(|_, git| {
        // The delay is needed because an instant transfer shows no progress bar.
        std::thread::sleep(std::time::Duration::from_millis(150));
        git()
    });
    let mut terminal = Terminal::run(
        rig,
        &[
            "create",
            "--name",
            "box",
            "--repo",
            &format!("{}/acme/app", scene.url),
        ],
    );
    terminal.expect("Fetching http://");
    assert_eq!(terminal.exit_code(), 0);
    scene.intercept(|_, git| git());
    assert_eq!(
        rig.run(&["run", "--repo", "acme/app", "cat", "file"]).ok(),
        "2\n"
    );
    rig.run(&["create", "--repo", "acme/absent"])
        .refused(1, &["not found"]);
    rig.run(&[
        "create",
        "--repo",
        &scene.url.replace("//", "//u:made-up-token@"),
    ])
    .refused(2, &["holds a credential"]);
    rig.run(&["create", "--repo", &format!("{}/other/app", scene.url)])
        .refused(1, &["needs `credential`"]);
    rig.run(&["create", "--repo", "user"])
        .refused(2, &["not the top directory of a git repository"]);
    assert_eq!(
        rig.run(&["ls", "--json"]).json().as_array().unwrap().len(),
        2
    );

    scene.sandbox.id = "box".into();
    scene.sandbox.sh("git commit -q --allow-empty -m mine");
    scene
        .sandbox
        .text("git_push", json!({"repo": "acme/app", "branch": "trunk"}));
    assert_eq!(scene.refs("acme/app"), "trunk mine\n");
}

#[test]
fn on_a_terminal_rm_asks_before_it_deletes_the_only_copy_of_a_commit() {
    let rig = Rig::default();
    let project = repository(&rig, &[("file", "old\n")]);
    let sandbox = Target::Local.sandbox_in(rig, &["--copy", project.to_str().unwrap()]);
    let rig = &sandbox.rig;
    let fork = || rig.run(&["fork", &sandbox.id]).ok().trim().to_owned();
    let exists = |id: &str| rig.run(&["inspect", id]).code == 0;
    assert_eq!(Terminal::run(rig, &["rm", &fork()]).exit_code(), 0);

    sandbox.sh("git switch -qc fix; git commit -q --allow-empty -m work");
    let id = fork();
    for (answer, code) in [("\r", 1), ("y\r", 0)] {
        let mut terminal = Terminal::run(rig, &["rm", &id]);
        let question = terminal.expect("Remove it anyway? [y/N] ");
        assert!(question.contains("on fix in /workspace"), "{question}");
        terminal.send(answer);
        assert_eq!((terminal.exit_code(), exists(&id)), (code, code == 1));
    }
    assert_eq!(rig.run(&["rm", &fork()]).ok(), "");
    assert_eq!(Terminal::run(rig, &["rm", "--yes", &fork()]).exit_code(), 0);

    pull(&sandbox, &project).ok();
    assert_eq!(Terminal::run(rig, &["rm", &sandbox.id]).exit_code(), 0);
}
