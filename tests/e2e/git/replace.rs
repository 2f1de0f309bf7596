//! `git_push` with `replace`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Scene, app};

/// The sandbox has pushed the commit "draft" to the branch `fix`, and has then amended it.
fn amended() -> (Scene, PathBuf) {
    let scene = Scene::with("", "mode = 'allow_all'\nallow = ['git_push']");
    let work = scene.publish("acme/app", 2);
    scene.sandbox.text("git_clone", app(json!({})));
    scene
        .sandbox
        .sh("cd app; git switch -qc fix; echo draft >file; git commit -qam draft");
    scene
        .sandbox
        .text("git_push", app(json!({"branch": "fix"})));
    scene
        .sandbox
        .sh("cd app; echo final >file; git commit -qa --amend -m final");
    (scene, work)
}

fn replacing(branch: &str) -> Value {
    app(json!({"branch": branch, "replace": true}))
}

fn approve(scene: &Scene, id: &str) -> Value {
    scene.sandbox.rig.run(&["approve", "--always", id]).ok();
    scene.sandbox.rig.run(&["result", "--json", id]).json()
}

fn push_as_colleague(scene: &Scene, work: &Path) {
    scene.git(work, &["fetch", "origin"]);
    scene.git(work, &["switch", "fix"]);
    scene.commit(work, "theirs", "theirs\n");
    scene.git(work, &["push", "origin", "fix"]);
}

#[test]
fn replacing_is_explicit_always_asks_and_shows_what_is_dropped() {
    let (scene, _) = amended();
    let sandbox = &scene.sandbox;
    let refusal = sandbox.failure("git_push", app(json!({"branch": "fix"})), "rejected");
    assert!(refusal.contains("replace set to true"), "{refusal}");

    let id = sandbox.ask("git_push", replacing("fix"));
    let shown = sandbox.rig.run(&["approvals", &id]).ok();
    let (dropped, added) = shown.split_once("added:").unwrap();
    assert!(
        dropped.contains("DROP 1 commit") && dropped.contains("draft") && added.contains("final"),
        "{shown}"
    );
    assert!(
        sandbox
            .rig
            .run(&["approvals", &id, "--patch"])
            .ok()
            .contains("-2\n+final\n")
    );
    assert_eq!(approve(&scene, &id)["data"]["dropped"], 1);
    assert_eq!(scene.refs("acme/app"), "fix final\ntrunk change file\n");

    sandbox.sh("cd app; git commit -q --amend -m again");
    let id = sandbox.ask("git_push", replacing("fix"));
    assert_eq!(approve(&scene, &id)["status"], "ok");
}

#[test]
fn nobody_elses_commit_is_dropped_even_if_the_sandbox_has_fetched_it() {
    let (scene, work) = amended();
    let sandbox = &scene.sandbox;
    push_as_colleague(&scene, &work);
    let before = scene.refs("acme/app");
    sandbox.failure("git_push", replacing("fix"), "rejected");
    sandbox.text("git_fetch", app(json!({})));
    sandbox.failure("git_push", replacing("fix"), "rejected");
    assert_eq!(scene.refs("acme/app"), before);

    // Pushing on top of their commit does not make it the sandbox's.
    sandbox.sh("cd app; git reset -q --hard origin/fix; git commit -q --allow-empty -m more");
    sandbox.text("git_push", app(json!({"branch": "fix"})));
    sandbox.sh("cd app; git reset -q --hard HEAD~2");
    let refusal = sandbox.failure("git_push", replacing("fix"), "rejected");
    assert!(
        refusal.contains("which this sandbox did not push"),
        "{refusal}"
    );

    sandbox.sh("cd app; git switch -q trunk; git reset -q --hard HEAD~");
    sandbox.failure("git_push", replacing("trunk"), "rejected");
}

#[test]
fn a_commit_that_arrives_while_the_call_waits_is_kept() {
    let (scene, work) = amended();
    let id = scene.sandbox.ask("git_push", replacing("fix"));
    push_as_colleague(&scene, &work);

    assert_eq!(approve(&scene, &id)["error"]["reason"], "rejected");

    assert_eq!(
        scene.refs("acme/app"),
        "fix change theirs\ntrunk change file\n"
    );
}

#[test]
fn a_push_with_nothing_new_asks_nobody() {
    let scene = Scene::with("", "mode = 'allow_sandbox'\nallow = ['git_clone']");
    scene.publish("acme/app", 1);
    scene.sandbox.text("git_clone", app(json!({})));
    let result = scene
        .sandbox
        .call_without_waiting("git_push", app(json!({"branch": "trunk"})));
    assert_eq!(result.json()["status"], "ok");
    assert_eq!(scene.count_requests("/git-receive-pack"), 0);
}
