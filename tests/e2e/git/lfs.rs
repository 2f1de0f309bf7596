//! LFS downloads, against a mock of the batch API.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use sandboxd_tests::loopback::{self, Response};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Scene;

fn oid(content: &str) -> String {
    hex::encode(Sha256::digest(content))
}

/// Publishes `acme/app` with an LFS pointer `NAME.bin` for each name. Each object's content is its name.
fn publish_pointers(scene: &Scene, names: &[&str]) {
    let work = scene.publish("acme/app", 1);
    for name in names {
        let pointer = format!(
            "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n",
            oid(name),
            name.len()
        );
        fs::write(work.join(format!("{name}.bin")), pointer).unwrap();
    }
    scene.commit(&work, ".gitattributes", "*.bin filter=lfs\n");
    scene.git(&work, &["push", "origin", "trunk"]);
}

#[test]
fn lfs_files_that_are_wrong_missing_or_on_a_private_address_are_listed_as_not_fetched() {
    let scene = Scene::new();
    publish_pointers(&scene, &["good", "wrong", "gone", "private"]);
    let contacts = Arc::new(AtomicUsize::new(0));
    let counter = contacts.clone();
    let url = scene.url.clone();
    let private = loopback::http(move |_| {
        Response::new(200, "", counter.fetch_add(1, Ordering::SeqCst).to_string())
    });
    scene.intercept(move |request, git| {
        let at = |name: &str, href: String| json!({"oid": oid(name), "actions": {"download": {"href": href, "header": {"X-Signed": "yes", "Authorization": request.header("authorization")}}}});
        let gone = json!({"oid": oid("gone"), "error": {"code": 404, "message": "Object does not exist"}});
        match request.path.as_str() {
            "/acme/app.git/info/lfs/objects/batch" => {
                let objects = [at("good", format!("{url}/moved")), at("wrong", format!("{url}/storage")), gone, at("private", format!("http://localhost:{}/", private.port()))];
                Response::json(200, &json!({"objects": objects}))
            }
            "/moved" => Response { headers: "Location: /storage\r\n".into(), ..Response::new(302, "", "") },
            "/storage" if request.header("authorization").is_empty() && request.header("x-signed") == "yes" => Response::new(200, "", "good"),
            _ => git(),
        }
    });

    let text = scene.sandbox.text("git_clone", json!({"repo": "acme/app"}));

    for line in [
        "wrong.bin: the LFS object",
        "gone.bin: the forge says: Object does not exist",
        "private.bin: localhost is not a public address",
    ] {
        assert!(text.contains(line), "{text}");
    }
    assert_eq!(
        scene
            .sandbox
            .sh("cd app; touch *; git status --short; cat good.bin; head -c 7 gone.bin"),
        "goodversion"
    );
    assert_eq!(contacts.load(Ordering::SeqCst), 0);
}

#[test]
fn an_actions_authorization_header_replaces_the_token() {
    let scene = Scene::new();
    publish_pointers(&scene, &["good"]);
    let href = format!("{}/acme/app.git/info/lfs/objects/good", scene.url);
    let download = json!({"href": href, "header": {"Authorization": "Bearer for-one-object"}});
    let batch = json!({"objects": [{"oid": oid("good"), "actions": {"download": download}}]});
    scene.intercept(move |request, git| match request.path.as_str() {
        "/acme/app.git/info/lfs/objects/batch" => Response::json(200, &batch),
        "/acme/app.git/info/lfs/objects/good" => Response::new(200, "", "good"),
        _ => git(),
    });

    scene.sandbox.text("git_clone", json!({"repo": "acme/app"}));

    assert_eq!(scene.sandbox.sh("cat app/good.bin"), "good");
    let requests = scene.requests.lock().unwrap();
    let download = requests
        .iter()
        .find(|request| request.path.ends_with("/objects/good"))
        .unwrap();
    let headers = download.headers.to_lowercase();
    assert_eq!(headers.matches("authorization: ").count(), 1, "{headers}");
    assert_eq!(download.header("authorization"), "Bearer for-one-object");
}
