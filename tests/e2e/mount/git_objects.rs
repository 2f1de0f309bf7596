//! A credential file that git has stashed or staged stays out of a sandbox, like the file itself.

use sandboxd_tests::{Sandbox, Target};
use serde_json::json;

use super::{Mounted, Project};

with_a_mount!(
    a_stashed_credential_is_withheld_from_a_mount,
    a_credential_that_is_stashed_or_packed_later_is_withheld_until_git_tracks_it,
    a_copy_has_the_history_and_no_stashed_credential,
    an_earlier_version_of_a_credential_is_withheld,
);

/// Reads every object that can be read, and counts the lines with the token.
pub(super) const SEARCH: &str = "git cat-file --batch-all-objects --batch-check='%(objectname)' 2>/dev/null |
    while read -r name; do git cat-file -p $name 2>/dev/null; done | grep -ac made-up-token || true";

pub(super) const TRACKED: [(&str, &str); 3] = [
    (".gitignore", ".env\n"),
    (".env.example", "KEY=\n"),
    ("file", "old\n"),
];

/// Each leaves a blob with the token in the object store.
pub(super) const WAYS_TO_STORE: [&str; 4] = [
    "echo made-up-token >.env; git stash -qa; echo new >file; git stash -q",
    "mkdir api; echo made-up-token >api/id_rsa; git stash -qu; git stash pop -q",
    "echo made-up-token >.npmrc; git add .npmrc; git stash -q",
    r"git config core.autocrlf input; printf 'made-up-token\r\n' >.env; git add -f .env; git reset -q",
];

fn a_stashed_credential_is_withheld_from_a_mount(target: Target) {
    let ways = if target == Target::Local {
        &WAYS_TO_STORE[..]
    } else {
        &WAYS_TO_STORE[..1]
    };
    for way in ways {
        let project = Project::new(target, &TRACKED);
        // The same content as a tracked file must stay readable.
        project.on_host(&format!("{way}; cp .env.example .env.local"));
        assert_eq!(project.on_host(SEARCH), "1\n", "{way}");
        let Mounted {
            mut sandbox, notes, ..
        } = project.mount(&[]);

        assert!(notes.contains(".git/objects/"), "{way}: {notes}");
        assert_eq!(sandbox.sh(SEARCH), "0\n", "{way}");
        assert_eq!(
            sandbox.sh("git show HEAD:.env.example HEAD:file"),
            "KEY=\nold\n",
            "{way}"
        );
        sandbox.id = sandbox
            .rig
            .run(&["fork", &sandbox.id])
            .ok()
            .trim()
            .to_owned();
        assert_eq!(sandbox.sh(SEARCH), "0\n", "{way}");
    }
}

fn a_credential_that_is_stashed_or_packed_later_is_withheld_until_git_tracks_it(target: Target) {
    let project = Project::new(target, &TRACKED);
    project.on_host("echo made-up-token >.env");
    let mounted = project.mount(&[]);
    let sandbox = &mounted.sandbox;

    for step in [
        "git stash -qa",
        "git repack -qad",
        "git stash pop -q; echo other >>.env",
    ] {
        mounted.on_host(step);
        assert_eq!(mounted.on_host(SEARCH), "1\n", "{step}");
        assert_eq!(sandbox.sh(SEARCH), "0\n", "{step}");
    }
    mounted.on_host("echo made-up-token >public; git add public; git commit -qm public");
    assert_eq!(
        sandbox.sh("git show HEAD:public HEAD:file"),
        "made-up-token\nold\n"
    );
}

fn a_copy_has_the_history_and_no_stashed_credential(target: Target) {
    let ways = if target == Target::Local {
        &WAYS_TO_STORE[..]
    } else {
        &WAYS_TO_STORE[..1]
    };
    for way in ways {
        for packing in ["true", "git gc -q"] {
            let project = Project::new(target, &TRACKED);
            project.on_host(&format!(
                "git tag -am one one; {way}; {packing}; echo staged >file; git add file"
            ));
            let sandbox = copy(project, &[]);
            assert_eq!(sandbox.sh(SEARCH), "0\n", "{way}; {packing}");
            let script = "git fsck --no-progress >/dev/null; git gc -q; git show one:file :file";
            assert_eq!(sandbox.sh(script), "old\nstaged\n", "{way}; {packing}");
        }
    }
}

/// Each leaves the token in a blob that no stash, and no current file, leads to.
const WAYS_TO_OUTDATE: [&str; 6] = [
    "echo made-up-token >.env; git stash -qa; git stash pop -q; echo rotated >.env",
    "echo made-up-token >.env; git stash -qa; git gc -q; git stash pop -q; rm .env",
    "echo made-up-token >.env; git stash -qa; git stash pop -q; git gc -q --cruft; rm .env",
    "echo made-up-token >.env; git add -f .env; git reset -q; echo ANOTHER_KEY=1 >>.env",
    "echo made-up-token >.env; git add -f .env; git reset -q; git gc -q --cruft; echo A=1 >>.env",
    "echo made-up-token >.env; git add -f .env; git commit -qm oops; git gc -q
     git reset -q HEAD~; echo rotated >.env",
];

fn an_earlier_version_of_a_credential_is_withheld(target: Target) {
    let ways = if target == Target::Local {
        &WAYS_TO_OUTDATE[..]
    } else {
        &WAYS_TO_OUTDATE[..1]
    };
    for way in ways {
        let project = Project::new(target, &TRACKED);
        project.on_host(way);
        assert_eq!(project.on_host(SEARCH), "1\n", "{way}");
        let directory = project.directory.to_str().unwrap();
        let copied = target.sandbox_in(target.rig(), &["--copy", directory]);
        assert_eq!(copied.sh(SEARCH), "0\n", "{way}");
        assert_eq!(copied.sh("git show HEAD:file"), "old\n", "{way}");
        assert_eq!(project.mount(&[]).sandbox.sh(SEARCH), "0\n", "{way}");
    }
}

#[test]
fn a_deleted_branch_and_an_interrupted_fetch_withhold_nothing() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        r"echo made-up-token >.env; git checkout -qb other; echo fixture >test.key; git add test.key
          git commit -qm fixture; git checkout -q --detach HEAD~; git merge -q --no-ff -m 'Merged PR 12' other
          git checkout -q main; git branch -qD other; git gc -q
          printf 'tree %040d\nauthor A <a@example.com> 1 +0000\ncommitter A <a@example.com> 1 +0000\n\nlost\n' 1 |
            git hash-object -w -t commit --stdin",
    );
    let mounted = project.mount(&[]);
    assert!(!mounted.notes.contains("objects"), "{}", mounted.notes);
    assert_eq!(mounted.sandbox.sh("git show HEAD:file"), "old\n");
}

#[test]
fn a_partial_clone_without_its_stash_is_still_a_partial_clone() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        "echo new >file; git commit -qam new; git config uploadpack.allowFilter true
         git clone -q --filter=blob:none file://$PWD partial; cd partial
         echo made-up-token >.env; git stash -qa",
    );
    let partial = project.directory.join("partial");
    let sandbox = Target::Local.sandbox_in(project.rig, &["--copy", partial.to_str().unwrap()]);
    assert_eq!(sandbox.sh(SEARCH), "0\n");
    assert_eq!(
        sandbox.sh("git fsck --no-progress; git gc -q; git show HEAD:file"),
        "new\n"
    );
}

#[test]
fn a_copy_of_a_reftable_with_a_stashed_credential_is_refused_until_the_stash_is_gone() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        "git clone -q --ref-format=reftable . table; cd table; echo made-up-token >.env; git stash -qa",
    );
    let table = project.directory.join("table");
    let options = ["--copy", table.to_str().unwrap()];
    let refused = Target::Local.run(&project.rig, "create", &options);
    let advice = "git reflog expire --expire-unreachable=now --all && git gc --prune=now";
    assert!(
        refused.code != 0 && refused.stderr.contains(advice),
        "{}",
        refused.stderr
    );

    project.on_host(&format!("cd table; git stash pop -q; {advice}"));
    let sandbox = Target::Local.sandbox_in(project.rig, &options);
    assert_eq!(sandbox.sh(SEARCH), "0\n");
    assert_eq!(sandbox.sh("git show HEAD:file"), "old\n");
}

#[test]
fn a_copy_keeps_a_stash_with_no_credential_or_with_a_shared_one() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host("echo made-up-token >.env; echo note >draft; git stash -qa; git stash apply -q; touch .npmrc");
    let sandbox = copy(project, &["--share", ".env"]);
    assert_eq!(
        sandbox.sh("git show stash^3:draft stash^3:.env"),
        "note\nmade-up-token\n"
    );
}

#[test]
fn a_shared_credential_does_not_reach_a_second_sandbox_in_the_record_of_its_arrival() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host("echo made-up-token >.npmrc");
    let first = copy(project, &["--share", ".npmrc"]);
    assert_eq!(first.sh(SEARCH), "1\n");

    let copied_out = first.fetch(".");
    let second = Target::Local.sandbox_in(
        Target::Local.rig(),
        &["--copy", copied_out.to_str().unwrap()],
    );
    assert_eq!(second.sh(SEARCH), "0\n");
}

#[test]
fn a_copy_leaves_out_the_stash_that_a_bare_repository_holds_for_its_worktree() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        "git clone -q --bare . .bare; rm -rf .git .gitignore; git -C .bare worktree add -q ../main
         cd main; echo made-up-token >.env; git stash -qa",
    );
    let search =
        format!("export GIT_DIR=.bare; git rev-parse -q --verify main >/dev/null; {SEARCH}");
    assert_eq!(project.on_host(&search), "1\n");
    assert_eq!(copy(project, &[]).sh(&search), "0\n");
}

#[test]
fn a_mount_withholds_the_stash_of_a_bare_repository_whose_worktree_is_gone() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        "git clone -q --bare . store; git -C store worktree add -q ../tree
         (cd tree; echo made-up-token >.env; git stash -qa); rm -r tree",
    );
    let search =
        format!("export GIT_DIR=store; git rev-parse -q --verify main >/dev/null; {SEARCH}");
    assert_eq!(project.on_host(&search), "1\n");
    assert_eq!(project.mount(&[]).sandbox.sh(&search), "0\n");
}

#[test]
fn an_empty_credential_file_and_a_partial_clone_keep_their_history() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host(
        "echo MORE= >>.env.example; git commit -qam more; git config uploadpack.allowFilter true
         git clone -q --filter=blob:none file://$PWD partial; echo KEY= >partial/.env
         touch .npmrc draft; git stash -qu; git gc -q",
    );
    let mounted = project.mount(&[]);
    assert!(!mounted.notes.contains("objects"), "{}", mounted.notes);
    assert_eq!(
        mounted
            .sandbox
            .sh("git show HEAD:file; git -C partial show HEAD:file"),
        "old\nold\n"
    );
}

#[test]
fn a_withheld_pack_is_explained() {
    let project = Project::new(Target::Local, &TRACKED);
    project.on_host("echo made-up-token >.env; git stash -qa; git gc -q");
    let mounted = project.mount(&[]);
    assert!(
        mounted.notes.contains("git gc --prune=now"),
        "{}",
        mounted.notes
    );
    assert_eq!(mounted.sandbox.sh(SEARCH), "0\n");

    mounted.on_host("git stash pop -q; git gc -q --prune=now");
    assert_eq!(mounted.sandbox.sh("git show HEAD:file"), "old\n");
    assert_eq!(mounted.sandbox.facts()["withheld"], json!([".env"]));
}

fn copy(project: Project, options: &[&str]) -> Sandbox {
    project.target.sandbox_in(
        project.rig,
        &[&["--copy", project.directory.to_str().unwrap()], options].concat(),
    )
}
