//! Submodules in a clone.

use std::sync::Arc;

use sandboxd_tests::loopback::{self, Response};
use serde_json::json;

use super::{Scene, app};

#[test]
fn allowed_submodules_arrive_and_the_others_are_listed_and_never_contacted() {
    let scene = Scene::with("", "mode = 'allow_all'\ndeny = ['git_clone(acme/closed)']");
    let contacted = Arc::new(());
    let witness = Arc::downgrade(&contacted);
    let elsewhere = loopback::http(move |_| {
        std::mem::forget(witness.upgrade());
        Response::new(404, "", "")
    });
    let add = |work: &std::path::Path, modules: &[(&str, String, &std::path::Path)]| {
        for (path, url, source) in modules {
            let commit = scene.git(source, &["rev-parse", "HEAD"]);
            scene.git(
                work,
                &[
                    "update-index",
                    "--add",
                    "--cacheinfo",
                    &format!("160000,{},{path}", commit.trim()),
                ],
            );
            for (key, value) in [("path", *path), ("url", url)] {
                scene.git(
                    work,
                    &[
                        "config",
                        "--file",
                        ".gitmodules",
                        &format!("submodule.{path}.{key}"),
                        value,
                    ],
                );
            }
        }
        for command in [
            &["add", ".gitmodules"][..],
            &["commit", "--message=modules"],
            &["push", "origin", "trunk"],
        ] {
            scene.git(work, command);
        }
    };
    let [app_work, library, inner, closed, foreign] = [
        "acme/app",
        "acme/library",
        "acme/inner",
        "acme/closed",
        "other/foreign",
    ]
    .map(|name| scene.publish(name, 2));
    add(
        &library,
        &[("inner", format!("{}/acme/inner", scene.url), &inner)],
    );
    add(
        &app_work,
        &[
            ("vendor/library", "../library.git".into(), &library),
            ("closed", "../closed.git".into(), &closed),
            ("foreign", "../../other/foreign.git".into(), &foreign),
            (
                "far",
                format!("http://{elsewhere}/acme/library.git"),
                &library,
            ),
        ],
    );

    let result = scene.sandbox.call("git_clone", app(json!({})));

    assert_eq!(
        (&result["data"]["submodules"], &result["data"]["complete"]),
        (
            &json!(["vendor/library", "vendor/library/inner"]),
            &json!(false)
        ),
        "{result}"
    );
    for line in [
        "submodule closed: it matches the deny rule",
        "submodule foreign: other/foreign is not among",
        "submodule far: it is not on this forge",
    ] {
        assert!(result["text"].as_str().unwrap().contains(line), "{result}");
    }
    assert_eq!(
        scene
            .sandbox
            .sh("cd app; git status --short; cat vendor/library/inner/file; git submodule status vendor | cut -c1"),
        "2\n \n"
    );
    scene.sandbox.rig.configure(&format!(
        "[profile.default]\ngit = {{ forge_url = '{}', credential.secret = 'TOKEN', repos = ['acme/*'] }}\npermissions.allow = ['git_clone(acme/app)']",
        scene.url
    ));
    let narrow = scene.sandbox.rig.run(&["create"]).ok();
    assert!(
        scene
            .sandbox
            .rig
            .run(&["call", narrow.trim(), "git_clone", "repo=acme/app"])
            .ok()
            .contains("submodule vendor/library: no allow rule matches")
    );
    let asked_for = |name: &str| {
        scene
            .requests
            .lock()
            .unwrap()
            .iter()
            .any(|request| request.path.contains(name))
    };
    assert!(Arc::strong_count(&contacted) == 1 && !asked_for("closed") && !asked_for("foreign"));
}
