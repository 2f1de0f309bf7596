//! `git_fetch`.

use serde_json::json;

use super::{Scene, app};

#[test]
fn a_clone_never_overwrites_and_a_fetch_never_touches_the_work_tree() {
    let scene = Scene::new();
    let work = scene.publish("acme/app", 1);
    let sandbox = &scene.sandbox;
    scene.git(&work, &["push", "origin", "HEAD:refs/heads/doomed"]);
    sandbox.sh("mkdir full empty; echo mine >full/.hidden; touch plain");
    for path in ["full", "plain", "."] {
        sandbox.failure("git_clone", app(json!({"path": path})), "already_exists");
    }
    assert_eq!(scene.count_requests(""), 0);
    sandbox.text("git_clone", app(json!({"path": "empty"})));
    sandbox.sh("cd empty; echo edited >file; git tag v1");
    let new = scene.commit(&work, "file", "2\n");
    scene.git(
        &work,
        &[
            "push",
            "origin",
            "trunk",
            ":doomed",
            "HEAD:refs/tags/v1",
            "HEAD:refs/tags/v2",
        ],
    );

    let fetched = sandbox.text("git_fetch", app(json!({"path": "empty"})));

    assert!(
        fetched.contains(&format!(
            "origin/trunk is now at {}\norigin/doomed is gone",
            &new[..12]
        )) && fetched.contains("here: v1]"),
        "{fetched}"
    );
    let seen = sandbox.sh("cd empty; git fsck --no-dangling; git status -sb; cat file ../full/.hidden; git show v1:file v2:file; git branch -r | wc -l");
    assert_eq!(
        seen,
        "## trunk...origin/trunk [behind 1]\n M file\nedited\nmine\n1\n2\n2\n"
    );
    let again = sandbox.call("git_fetch", app(json!({"path": "empty"})));
    assert!(
        again["text"].as_str().unwrap().contains("nothing new") && again["data"]["bytes"] == 0,
        "{again}"
    );
    sandbox.failure("git_fetch", app(json!({"path": "full"})), "not_found");
}

#[test]
fn a_shallow_clone_fetches_pushes_and_deepens() {
    let scene = Scene::new();
    let work = scene.publish("acme/app", 5);
    let sandbox = &scene.sandbox;
    let commits = || {
        sandbox.sh("cd app; git fsck --no-dangling && git rev-list --count origin/trunk; git rev-parse --is-shallow-repository")
    };
    assert_eq!(
        sandbox.call("git_clone", app(json!({"depth": 1})))["data"]["shallow"],
        true
    );
    scene.commit(&work, "file", "6\n");
    scene.git(
        &work,
        &["tag", "--annotate", "--message=early", "v1", "HEAD~5"],
    );
    scene.git(
        &work,
        &["push", "origin", "trunk", "HEAD~4:refs/heads/old", "v1"],
    );
    sandbox.text("git_fetch", app(json!({})));
    assert_eq!(commits(), "2\ntrue\n");
    sandbox.sh("cd app; git switch -qc mine; echo x >new; git add .; git commit -qm mine");
    sandbox.text("git_push", app(json!({"branch": "mine"})));
    scene.empty("acme/other");
    let refused = sandbox.failure(
        "git_push",
        json!({"repo": "acme/other", "path": "app", "branch": "mine"}),
        "invalid_input",
    );
    assert!(
        refused.contains("shallow") && scene.refs("acme/other").is_empty(),
        "{refused}"
    );
    sandbox.text("git_fetch", app(json!({"depth": 4, "ref": "trunk"})));
    assert_eq!(commits(), "4\ntrue\n");
    assert_eq!(
        sandbox.call("git_fetch", app(json!({"depth": 100})))["data"]["shallow"],
        false
    );
    sandbox.text("git_fetch", app(json!({"depth": 1})));
    assert_eq!(commits() + &sandbox.sh("git -C app tag"), "6\nfalse\nv1\n");
}

#[test]
fn a_second_repository_is_fetched_as_a_remote_of_its_own() {
    let scene = Scene::new();
    scene.publish("acme/app", 1);
    let upstream = scene.publish("acme/upstream", 3);
    scene.git(&upstream, &["push", "origin", "HEAD~:refs/pull/1/head"]);
    scene.sandbox.text("git_clone", app(json!({})));
    scene
        .sandbox
        .text("git_fetch", json!({"repo": "acme/upstream", "path": "app"}));
    scene.sandbox.text(
        "git_fetch",
        json!({"repo": "acme/upstream", "path": "app", "ref": "refs/pull/1/head"}),
    );
    assert_eq!(
        scene
            .sandbox
            .sh("cd app; git show origin/trunk:file acme/trunk:file FETCH_HEAD:file"),
        "1\n3\n2\n"
    );
}
