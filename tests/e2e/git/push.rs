//! `git_push`.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering},
};

use sandboxd_tests::loopback::Response;
use serde_json::{Value, json};

use super::{Scene, TOKEN};

fn cloned(permissions: &str) -> (Scene, std::path::PathBuf) {
    let scene = Scene::with(
        "",
        &format!("{permissions}\nallow = ['git_clone', 'git_fetch', 'git_push(acme/*:agent/*)']"),
    );
    let work = scene.publish("acme/app", 2);
    scene.sandbox.text("git_clone", json!({"repo": "acme/app"}));
    (scene, work)
}

fn commit(scene: &Scene, branch: &str, script: &str, message: &str) {
    scene.sandbox.sh(&format!(
        "cd app; git checkout -qB {branch}; {script}; git add -A; git commit -qm '{message}'"
    ));
}

fn of(branch: &str) -> Value {
    json!({"repo": "acme/app", "branch": branch})
}

fn ask(scene: &Scene, branch: &str) -> String {
    scene.sandbox.ask("git_push", of(branch))
}

#[test]
fn a_push_is_pinned_and_shown_before_it_is_approved() {
    let (scene, _) = cloned("deny = ['git_push(*:release/*)']");
    let rig = &scene.sandbox.rig;
    commit(&scene, "trunk", "seq 3 >one", "add one");
    commit(&scene, "trunk", "echo 3 >file", "change \x1b[2Jfile");
    let id = ask(&scene, "refs/heads/trunk");
    let shown = rig.run(&["approvals", &id]).ok();
    for part in [
        "push 2 commits",
        "trunk, the default branch",
        "Agent: add one",
        "change \\u{1b}[2Jfile",
        " one  | 3 +++",
        "2 files changed, 4 insertions(+), 1 deletion(-)",
    ] {
        assert!(shown.contains(part), "{part}: {shown}");
    }
    commit(&scene, "trunk", "touch unseen", "slipped in");
    assert_eq!(
        (scene.refs("acme/app"), scene.count_requests("receive-pack")),
        ("trunk change file\n".into(), 0)
    );

    rig.run(&["approve", "--always", &id]).ok();

    assert!(
        rig.run(&["result", &id])
            .ok()
            .starts_with("Pushed 2 commits")
    );
    assert_eq!(scene.refs("acme/app"), "trunk change \x1b[2Jfile\n");
    assert_eq!(
        scene.sandbox.sh("git -C app status -sb"),
        "## trunk...origin/trunk [ahead 1]\n"
    );
    scene.sandbox.text("git_push", of("trunk"));
    scene
        .sandbox
        .sh("cd app; git branch release/1; git branch other; git branch agent/a/b");
    assert_eq!(
        scene.sandbox.call("git_push", of("release/1"))["status"],
        "denied"
    );
    ask(&scene, "other");
    // The first push creates a branch at a commit that the forge has. The second has nothing to do.
    assert_eq!(
        scene.sandbox.call("git_push", of("agent/a/b"))["data"]["commits"],
        0
    );
    assert!(
        scene
            .sandbox
            .text("git_push", of("agent/a/b"))
            .starts_with("Nothing to push")
    );
    assert_eq!(
        scene.refs("acme/app"),
        "agent/a/b slipped in\ntrunk slipped in\n"
    );
}

#[test]
fn commits_that_the_forge_has_on_another_branch_are_shown_all_the_same() {
    let (scene, _) = cloned("");
    commit(&scene, "agent/x", "touch a", "went up unasked");
    scene.sandbox.text("git_push", of("agent/x"));
    scene
        .sandbox
        .sh("cd app; git branch -f trunk; git branch release");
    for branch in ["trunk", "release"] {
        let shown = scene
            .sandbox
            .rig
            .run(&["approvals", &ask(&scene, branch)])
            .ok();
        assert!(
            ["push 1 commit", "went up unasked", " a | 0"]
                .iter()
                .all(|part| shown.contains(part)),
            "{shown}"
        );
    }
}

#[test]
fn a_push_never_forces_or_deletes_and_says_to_fetch_first() {
    let (scene, work) = cloned("");
    let sandbox = &scene.sandbox;
    let rig = &scene.sandbox.rig;
    commit(&scene, "trunk", "touch mine", "mine");
    // While the push waits for approval, someone else pushes. The second time, they rewind the branch.
    for refspec in ["trunk", "+HEAD~2:trunk"] {
        let id = ask(&scene, "trunk");
        if refspec == "trunk" {
            scene.commit(&work, "theirs", "");
        }
        scene.git(&work, &["push", "origin", refspec]);
        let before = scene.refs("acme/app");
        rig.run(&["approve", &id]).ok();
        rig.run(&["result", &id]).refused(1, &["fetch first"]);
        assert_eq!(scene.refs("acme/app"), before);
        if refspec == "trunk" {
            assert!(
                sandbox
                    .failure("git_push", of("trunk"), "rejected")
                    .contains("git_fetch")
            );
            sandbox.text("git_fetch", json!({"repo": "acme/app"}));
            sandbox.sh("cd app; git rebase -q");
        }
    }
    assert!(
        sandbox
            .failure("git_push", of("agent/absent"), "not_found")
            .contains("the branches are: trunk")
    );
    sandbox.failure("git_push", of(":trunk"), "invalid_input");
    sandbox.failure("git_push", of("refs/tags/v1"), "invalid_input");
}

#[test]
fn the_first_push_to_an_empty_repository_works() {
    let scene = Scene::new();
    scene.empty("acme/app");
    assert!(
        scene
            .sandbox
            .text("git_clone", json!({"repo": "acme/app"}))
            .contains("empty")
    );
    assert!(
        scene
            .sandbox
            .text("git_fetch", json!({"repo": "acme/app"}))
            .contains("nothing new")
    );
    scene
        .sandbox
        .sh("cd app; touch a; git add a; git commit -qm first; git tag stays-behind");
    scene.sandbox.text("git_push", of("trunk"));
    assert_eq!(
        (
            scene.refs("acme/app"),
            scene.sandbox.sh("git -C app status -sb")
        ),
        ("trunk first\n".into(), "## trunk...origin/trunk\n".into())
    );
}

#[test]
fn a_push_that_holds_a_secret_anywhere_in_its_history_is_refused() {
    let (scene, _) = cloned("");
    scene.sandbox.put(&[("token", TOKEN)]);
    let cases = [
        (
            "cp ../token key; git add key; git commit -qm oops; git rm -q key",
            "the file key",
        ),
        (
            "(seq 100000; cat ../token) | base64 >large",
            "the file large",
        ),
        (
            "git commit -q --allow-empty -F ../token; touch a",
            "the author of commit",
        ),
        (
            "touch \"$(od -An -tx1 ../token | tr -d ' \\n')\"",
            "the name of a file",
        ),
        (
            "echo '*.bin filter=lfs' >.gitattributes; cp ../token a.bin",
            "the LFS file a.bin",
        ),
    ];
    for (script, place) in cases {
        commit(&scene, "agent/leak origin/trunk", script, "change");
        let text = scene
            .sandbox
            .failure("git_push", of("agent/leak"), "secret_found");
        assert!(text.contains(place) && !text.contains(TOKEN), "{text}");
    }
    assert_eq!(
        scene.count_requests("receive-pack") + scene.count_requests("batch"),
        0
    );
}

#[test]
fn nothing_of_the_sandboxs_repository_runs_on_the_host_or_enters_a_mirror() {
    let (scene, _) = cloned("");
    let sandbox = &scene.sandbox;
    let marker = scene.sandbox.rig.root.join("marker");
    commit(
        &scene,
        "agent/x",
        "echo '* diff=odd filter=odd' >.gitattributes",
        "mine",
    );
    let keys = "credential.helper core.fsmonitor core.sshCommand core.pager uploadpack.packObjectsHook diff.odd.textconv filter.odd.clean";
    let touch = format!("touch {}", marker.display());
    sandbox.sh(&format!("cd app; for key in {keys}; do git config $key '!{touch}'; done; git config remote.origin.pushurl 'ext::{touch}'"));
    sandbox.sh("cd app; git branch unpushed");
    let id = ask(&scene, "unpushed");
    let mine = sandbox.sh("git -C app rev-parse HEAD");
    sandbox.rig.run(&["deny", &id]).ok();
    let mirror = sandbox
        .rig
        .home()
        .join("state/git/mirrors")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    assert!(
        !scene
            .git(
                &mirror,
                &["cat-file", "--batch-all-objects", "--batch-check"]
            )
            .contains(mine.trim())
    );
    sandbox.text("git_push", of("agent/x"));
    assert!(!marker.exists());
    assert_eq!(
        sandbox
            .rig
            .home()
            .join("state/git/scratch")
            .read_dir()
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn corrupt_history_or_a_pointer_without_its_file_is_not_pushed() {
    let (scene, _) = cloned("");
    let object = |name: &str| format!(".git/objects/$(git rev-parse HEAD:{name} | sed 's|..|&/|')");
    commit(&scene, "agent/swapped", "echo a >a; echo b >b", "two files");
    scene
        .sandbox
        .sh(&format!("cd app; cp -f {} {}", object("a"), object("b")));
    assert!(
        scene
            .sandbox
            .failure("git_push", of("agent/swapped"), "invalid_input")
            .contains("corrupt or incomplete history")
    );
    let pointer = format!(
        "printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:{}\\nsize 5\\n' >data.bin",
        "a".repeat(64)
    );
    commit(&scene, "agent/pointer origin/trunk", &pointer, "a pointer");
    assert!(
        scene
            .sandbox
            .failure("git_push", of("agent/pointer"), "not_found")
            .contains("data.bin is an LFS pointer")
    );
    assert_eq!(scene.count_requests("receive-pack"), 0);
}

#[test]
fn a_refusal_arrives_in_the_forges_words() {
    let (scene, _) = cloned("");
    let hook = scene.served.join("acme/app.git/hooks/pre-receive");
    fs::write(&hook, "#!/bin/sh\necho 'This branch is protected.'; exit 1").unwrap();
    fs::set_permissions(&hook, PermissionsExt::from_mode(0o755)).unwrap();
    commit(&scene, "agent/x", "touch a", "mine");
    assert!(
        scene
            .sandbox
            .failure("git_push", of("agent/x"), "rejected")
            .contains("This branch is protected.")
    );
    scene.intercept(|request, git| {
        if request.path.ends_with("receive-pack") {
            Response::new(403, "text/plain", "Write access not granted.")
        } else {
            git()
        }
    });
    assert!(
        scene
            .sandbox
            .failure("git_push", of("agent/x"), "unauthorized")
            .contains("Write access not granted.")
    );
}

#[test]
fn a_push_whose_answer_is_lost_is_settled_by_asking_and_never_repeated() {
    let (scene, _) = cloned("");
    let posts = || {
        scene
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| request.path.ends_with("/git-receive-pack"))
            .count()
    };
    for (index, (arrives, then_down, expected)) in [
        (true, false, None),
        (false, false, Some("unavailable")),
        (true, true, Some("outcome_unknown")),
    ]
    .into_iter()
    .enumerate()
    {
        let branch = format!("agent/{index}");
        let down = AtomicBool::new(false);
        commit(&scene, &branch, &format!("touch {index}"), "mine");
        scene.intercept(move |request, git| {
            if !request.path.ends_with("/git-receive-pack") {
                return if down.load(Ordering::SeqCst) {
                    Response::new(503, "", "")
                } else {
                    git()
                };
            }
            arrives.then(git);
            down.store(then_down, Ordering::SeqCst);
            Response::new(502, "", "")
        });
        let result = scene.sandbox.call("git_push", of(&branch));
        assert_eq!(
            (
                result["error"]["reason"].as_str(),
                posts(),
                scene.refs("acme/app").contains(&branch)
            ),
            (expected, index + 1, arrives),
            "{result}"
        );
    }
    scene.intercept(|_, git| git());
    assert!(
        scene
            .sandbox
            .text("git_push", of("agent/2"))
            .starts_with("Nothing to push")
            && posts() == 3
    );
}
