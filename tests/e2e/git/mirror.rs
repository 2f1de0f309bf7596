//! The host's mirror of a repository: sharing it, and recovering from damage.

use std::{fs, thread};

use serde_json::json;

use super::{Scene, app};

#[test]
fn a_mirror_is_shared_safely_and_served_only_to_a_credential_that_the_forge_takes() {
    let scene = Scene::new();
    let work = scene.publish("acme/app", 3);
    let sandbox = &scene.sandbox;
    thread::scope(|scope| {
        for path in 0..6 {
            scope.spawn(move || sandbox.text("git_clone", app(json!({"path": path.to_string()}))));
        }
    });
    let packs_sent = || {
        scene
            .requests
            .lock()
            .unwrap()
            .iter()
            .filter(|request| {
                request
                    .body
                    .windows(13)
                    .any(|word| word == b"command=fetch")
            })
            .count()
    };
    assert_eq!(
        (
            packs_sent(),
            sandbox
                .sh("for n in 0 1 2 3 4 5; do git -C $n fsck --no-dangling && cat $n/file; done")
        ),
        (1, "3\n".repeat(6))
    );

    // History that the forge has dropped does not live on in new clones.
    let dropped = scene.git(&work, &["rev-parse", "HEAD"]);
    scene.git(&work, &["push", "--force", "origin", "HEAD~:trunk"]);
    sandbox.text("git_clone", app(json!({})));
    assert_ne!(
        sandbox
            .exec(&[], &["git", "-C", "app", "cat-file", "-e", dropped.trim()])
            .code,
        0
    );

    scene.git(&work, &["push", "origin", "HEAD:refs/heads/brief"]);
    sandbox.text("git_fetch", app(json!({"path": "0"})));
    scene.git(&work, &["push", "origin", ":brief"]);
    scene.git(&scene.served.join("acme/app.git"), &["gc", "--prune=now"]);
    for commit in [&dropped[..6], dropped.trim()] {
        sandbox.failure(
            "git_clone",
            app(json!({"path": "purged", "ref": commit})),
            "not_found",
        );
    }

    sandbox
        .rig
        .run_with_input(&["secret", "set", "TOKEN"], b"another-made-up-token")
        .ok();
    assert!(
        sandbox
            .failure("git_clone", app(json!({"path": "denied"})), "unauthorized")
            .contains("credential")
    );
    assert_ne!(sandbox.exec(&[], &["test", "-e", "denied"]).code, 0);
}

#[test]
fn a_truncated_or_corrupt_pack_changes_nothing_and_the_mirror_mends_itself() {
    let scene = Scene::new();
    let work = scene.publish("acme/app", 3);
    let sandbox = &scene.sandbox;
    sandbox.text("git_clone", app(json!({"path": "first"})));
    let damages: [fn(&mut Vec<u8>); 2] = [
        |pack| pack.truncate(pack.len() / 2),
        |pack| pack[40] ^= 0xff,
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        let find = sandbox
            .rig
            .program("find")
            .arg(sandbox.rig.home().join("state/git/mirrors"))
            .args(["-name", "*.pack"])
            .output()
            .unwrap();
        let path = String::from_utf8(find.stdout)
            .unwrap()
            .trim_end()
            .to_owned();
        let mut pack = fs::read(&path).unwrap();
        damage(&mut pack);
        fs::remove_file(&path)
            .and_then(|()| fs::write(&path, pack))
            .unwrap();
        let before = sandbox.sh("ls -A");
        let input = app(json!({"path": format!("new/{index}")}));
        assert_eq!(sandbox.call("git_clone", input.clone())["status"], "error");
        assert_eq!(
            sandbox.sh("ls -A; ls -A new 2>/dev/null | grep -v '^0$' || :"),
            before
        );
        sandbox.text("git_clone", input);
    }
    let truncate = "find . -name '*.pack' -exec chmod u+w {} + -exec truncate -s 99 {} +";
    assert!(
        sandbox
            .rig
            .program("sh")
            .current_dir(sandbox.rig.home().join("state/git"))
            .args(["-c", truncate])
            .status()
            .unwrap()
            .success()
    );
    scene.commit(&work, "other", "");
    scene.git(&work, &["push", "origin", "trunk"]);
    // This call finds the damage, in its fetch or in its transfer.
    sandbox.call("git_clone", app(json!({"path": "finder"})));
    sandbox.text("git_clone", app(json!({})));
}
