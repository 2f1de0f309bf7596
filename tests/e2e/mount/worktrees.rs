//! Git under `--mount`: the note for a command that writes, and the repository of a linked worktree.

use sandboxd_tests::Target;

use super::{
    Project,
    git_objects::{SEARCH, TRACKED, WAYS_TO_STORE},
};

with_a_mount!(
    a_git_command_that_writes_is_told_why_it_cannot,
    git_and_diff_work_in_a_linked_worktree_without_its_credentials,
);

/// A project whose directory is the linked worktree `side`. The main worktree is `../main`.
fn linked(target: Target) -> Project {
    let mut project = Project::new(target, &TRACKED);
    project.on_host(
        "mkdir main; mv .git .gitignore .env.example file main; git -C main worktree add -q ../side",
    );
    project.directory.push("side");
    project
}

fn a_git_command_that_writes_is_told_why_it_cannot(target: Target) {
    for project in [Project::new(target, &TRACKED), linked(target)] {
        let mounted = project.mount(&[]);
        mounted.sandbox.sh("echo new >file; touch .gitignore");
        for command in [
            "commit -am status",
            "-C . add file",
            "stash",
            "branch other",
            "config a.b c",
        ] {
            let error = mounted.refuses(&format!(
                "git -c user.name=a -c user.email=a@example.com {command}"
            ));
            assert_eq!(
                error.matches("created with --copy").count(),
                1,
                "{command}: {error}"
            );
        }
        let reads = "git status; git diff; git -c alias.st=status st; git describe --always --dirty; git log";
        let ran = mounted.sandbox.exec(&[], &["sh", "-ec", reads]);
        assert_eq!((ran.code, ran.stderr.as_str()), (0, ""));
    }
}

fn git_and_diff_work_in_a_linked_worktree_without_its_credentials(target: Target) {
    let project = linked(target);
    project.on_host(
        "git remote add origin https://user:made-up-token@git.example.com/a.git
         git worktree add -q ../main/.git/inner; git worktree add -q ../other
         for tree in main main/.git/inner main/.git/worktrees/other other; do echo made-up-token >../$tree/notes; done
         git commit -q --allow-empty -m second",
    );
    let mounted = project.mount(&[]);
    let sandbox = &mounted.sandbox;
    let search_files = "grep -rl made-up-token \"$(pwd -P)/..\" || true";

    assert!(
        mounted.notes.contains("main/.git/config"),
        "{}",
        mounted.notes
    );
    assert_eq!(
        sandbox.sh("echo new >file; git log --format=%s; git status --short --branch; git remote get-url origin"),
        "second\nfirst\n## side\n M file\nhttps://git.example.com/a.git\n"
    );
    let patch = sandbox.rig.run(&["diff", &sandbox.id]).ok();
    assert!(patch.contains("-old\n+new\n"), "{patch}");
    assert_eq!(sandbox.sh(search_files), "");
    mounted.refuses("echo '[core]' >>$(git rev-parse --git-dir)/config.worktree");
    mounted.refuses("rm $(git rev-parse --git-dir)/HEAD");
    mounted.refuses("cd -P ..; mv main moved");

    mounted.on_host(
        "git commit -qam third; git config http.extraheader made-up-token
         echo made-up-token >.env; git stash -qa",
    );
    assert_eq!(
        sandbox.sh("git log -1 --format=%s; git status --short"),
        "third\n"
    );
    assert_eq!(sandbox.sh(search_files), "");
    assert_eq!(mounted.on_host(SEARCH), "1\n");
    assert_eq!(sandbox.sh(SEARCH), "0\n");
}

#[test]
fn a_credential_that_any_worktree_has_stored_is_withheld() {
    for way in WAYS_TO_STORE {
        for tree in [".", "../main"] {
            let script = format!("cd {tree}; {way}");
            let before = linked(Target::Local);
            before.on_host(&script);
            let before = before.mount(&[]);
            let after = linked(Target::Local).mount(&[]);
            after.on_host(&script);
            for mounted in [before, after] {
                assert_eq!(mounted.on_host(SEARCH), "1\n", "{script}");
                assert_eq!(mounted.sandbox.sh(SEARCH), "0\n", "{script}");
                assert_eq!(mounted.sandbox.sh("git show HEAD:file"), "old\n");
            }
        }
    }
}

#[test]
fn a_submodule_of_a_linked_worktree_works_without_its_credentials() {
    let project = linked(Target::Local);
    project.on_host(
        "git -c protocol.file.allow=always submodule -q add \"$PWD/../main\" sub; git commit -qm sub
         cd sub; git config http.extraheader made-up-token; echo made-up-token >.env; git stash -qa",
    );
    let sandbox = project.mount(&[]).sandbox;

    assert_eq!(
        sandbox.sh("git status --short; git -C sub log --format=%s"),
        "first\n"
    );
    assert_eq!(
        sandbox.sh(&format!(
            "cd sub; git config http.extraheader || true; {SEARCH}"
        )),
        "0\n"
    );
}

#[test]
fn a_repository_that_does_not_point_back_is_not_shown() {
    for plant in [
        "cp ../side/.git .git",
        "echo gitdir: ../main/.git >.git",
        "mkdir -p ../fake/worktrees/a; echo $PWD/.git >../fake/worktrees/a/gitdir
         echo $PWD/../main/.git >../fake/worktrees/a/commondir; echo gitdir: ../fake/worktrees/a >.git",
    ] {
        let mut project = linked(Target::Local);
        project.on_host(&format!("mkdir ../planted; cd ../planted; {plant}"));
        project.directory.set_file_name("planted");
        let sandbox = project.mount(&[]).sandbox;

        assert_eq!(sandbox.sh("cd -P ..; ls"), "planted\n", "{plant}");
    }
}

#[test]
fn a_worktree_whose_repository_has_moved_is_refused_until_it_is_back() {
    let mounted = linked(Target::Local).mount(&[]);
    mounted.on_host("mv ../main ../moved");
    let ran = mounted.sandbox.exec(&[], &["true"]);
    assert!(
        ran.stderr.contains("no longer a worktree of"),
        "{}",
        ran.stderr
    );

    mounted.on_host("mv ../moved ../main");
    assert_eq!(mounted.sandbox.sh("git log --format=%s"), "first\n");
}

#[test]
fn another_worktrees_credential_stays_hidden_with_share_and_with_a_separate_git_dir() {
    let project = linked(Target::Local);
    project.on_host("echo development >.env; cd ../main; echo made-up-token >.env; git stash -qa");
    assert_eq!(
        project.mount(&["--share", ".env"]).sandbox.sh(SEARCH),
        "0\n"
    );

    let project = linked(Target::Local);
    project.on_host(
        "cd ../main; git init -q --separate-git-dir ../store; git worktree repair ../side
         echo made-up-token >.env; git add -f .env; git reset -q",
    );
    let mounted = project.mount(&[]);
    assert_eq!(mounted.on_host(SEARCH), "1\n");
    assert_eq!(mounted.sandbox.sh(SEARCH), "0\n");
}
