//! The whole path from a private repository on a real Gitea to an open pull request.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use sandboxd_tests::{Gitea, Rig, Target, loopback};
use serde_json::{Value, json};

use super::{holds, state_without_secrets};
use crate::copy::{git, repository};

fn reaches_a_pull_request_and_never_the_token(target: Target) {
    let gitea = Gitea::shared();
    let mut rig = target.rig();
    let sent = Arc::new(Mutex::new(Vec::new()));
    if target == Target::Relay {
        // The test taps every byte that goes to the sandbox: the request that creates it, and its whole connection.
        let sent = sent.clone();
        rig.env.push((
            "DOCKER_HOST",
            format!(
                "tcp://{}",
                loopback::tapped_engine_proxy(move |bytes| sent.lock().unwrap().extend(bytes))
            )
            .into(),
        ));
    }
    let (repo, address) = gitea.repository(&rig, "app");
    let work = repository(&rig, &[("README.md", "old\n")]);
    git(&rig, &work, &["push", &address, "main:trunk", "main:same"]);
    gitea.await_content(&repo);
    gitea.configure(&rig);
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);

    sandbox.text("git_clone", json!({"repo": repo, "path": "app"}));
    sandbox.text(
        "edit",
        json!({"path": "app/README.md", "old_string": "old", "new_string": "new"}),
    );
    sandbox.bash("cd app && git switch -qc agent/fix && git commit -qam 'Mend the README'");
    sandbox.text(
        "git_push",
        json!({"repo": repo, "path": "app", "branch": "agent/fix"}),
    );
    let proposal = json!({"repo": repo, "head": "agent/fix", "title": "Mend it", "body": "Because.", "draft": true});
    let [first, second] = [(); 2].map(|()| sandbox.call("open_pull_request", proposal.clone()));

    assert_eq!(
        first["data"],
        json!({"url": format!("{}/{repo}/pulls/1", gitea.url), "number": 1, "existing": false, "base": "trunk"}),
        "{first}"
    );
    assert_eq!(
        (&second["data"]["number"], &second["data"]["existing"]),
        (&json!(1), &json!(true)),
        "{second}"
    );
    let pull = gitea.api("GET", &format!("/repos/{repo}/pulls/1"), &Value::Null);
    assert_eq!(
        [&pull["title"], &pull["body"], &pull["head"]["sha"]],
        [
            "WIP: Mend it",
            "Because.",
            sandbox.sh("git -C app rev-parse HEAD").trim()
        ]
    );
    assert!(
        sandbox
            .failure(
                "open_pull_request",
                json!({"repo": repo, "head": "same", "title": "t"}),
                "rejected"
            )
            .contains("no commits between")
    );
    sandbox.failure(
        "open_pull_request",
        json!({"repo": repo, "head": "unpushed", "title": "t"}),
        "not_found",
    );

    let everything = "find / /dev/shm -path /dev -prune -o -path /proc -prune -o -path /sys -prune -o -path /usr -prune -o -name sandboxd -prune -o -type f -exec cat {} +
                      cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; env; git -C app cat-file --batch-all-objects --batch";
    let seen = sandbox.exec(&[], &["sh", "-c", everything]).bytes;
    let mut searched = vec![seen, state_without_secrets(&sandbox.rig)];
    searched.extend((target == Target::Relay).then(|| sent.lock().unwrap().clone()));
    for bytes in searched {
        assert!(holds(&bytes, &repo) && !holds(&bytes, &gitea.token));
    }
}

macro_rules! on {
    ($($name:ident = $target:ident),*) => {$(
        #[test]
        #[ignore = "run by tests/run"]
        fn $name() {
            reaches_a_pull_request_and_never_the_token(Target::$target);
        }
    )*};
}

on!(
    local = Local,
    local_user_as_root = LocalAsUser,
    docker_debian = Debian,
    docker_read_only = ReadOnly,
    docker_relay = Relay,
    kubernetes = Kubernetes
);

#[test]
#[ignore = "run by tests/run"]
fn lfs_files_cross_both_ways_and_the_real_client_agrees() {
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let (repo, address) = gitea.repository(&rig, "large");
    let work = repository(&rig, &[(".gitattributes", "*.bin filter=lfs -text\n")]);
    let commit = |name: &str, content: &[u8], branch: &str| {
        fs::write(work.join(name), content).unwrap();
        for command in [
            &["add", "."][..],
            &["commit", "--message=large"],
            &["push", "origin", &format!("HEAD:{branch}")],
        ] {
            git(&rig, &work, command);
        }
    };
    git(&rig, &work, &["lfs", "install"]);
    git(&rig, &work, &["remote", "add", "origin", &address]);
    let model = (0..=250).collect::<Vec<u8>>().repeat(20_000);
    commit("model é.bin", &model, "trunk");
    commit("side.bin", b"side", "side");
    gitea.configure(&rig);
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);

    assert_eq!(
        sandbox.call("git_clone", json!({"repo": repo, "path": "app"}))["data"]["complete"],
        true
    );
    assert!(sandbox.get("app/model é.bin") == model);
    assert_eq!(
        sandbox.sh("cd app; git status --short; touch *; git status --short")
            + &sandbox.rig.run(&["diff", &sandbox.id]).ok(),
        ""
    );
    assert!(
        sandbox.call(
            "git_fetch",
            json!({"repo": repo, "path": "app", "ref": "side"})
        )["data"]["bytes"]
            == 4
    );
    assert_eq!(sandbox.sh("cd app; git switch -q side; cat side.bin; seq 500000 >new.bin; git add .; git commit -qm new; git cat-file -s HEAD:new.bin"), "side132\n");
    sandbox.text(
        "git_push",
        json!({"repo": repo, "path": "app", "branch": "side"}),
    );

    git(&sandbox.rig, &work, &["pull", "origin", "side"]);
    assert!(fs::read(work.join("new.bin")).unwrap() == sandbox.get("app/new.bin"));
}

#[test]
#[ignore = "run by tests/run"]
fn an_empty_repository_and_a_private_submodule_work() {
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let (app, _) = gitea.repository(&rig, "app");
    let (library, address) = gitea.repository(&rig, "library");
    let work = repository(&rig, &[("lib", "library\n")]);
    git(&rig, &work, &["push", &address, "main:trunk"]);
    let commit = git(&rig, &work, &["rev-parse", "HEAD"]);
    gitea.configure(&rig);
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);

    sandbox.text("git_clone", json!({"repo": app, "path": "first"}));
    let module = format!(
        "printf '[submodule \"l\"]\\npath = l\\nurl = ../../{library}.git\\n' >.gitmodules; git add .; git update-index --add --cacheinfo 160000,{},l",
        commit.trim()
    );
    sandbox.sh(&format!("cd first; {module}; git commit -qm first"));
    sandbox.text(
        "git_push",
        json!({"repo": app, "path": "first", "branch": "trunk"}),
    );
    sandbox.text(
        "git_clone",
        json!({"repo": app, "path": "second", "depth": 1}),
    );

    assert_eq!(
        sandbox.sh("cd second; git status --short; cat l/lib"),
        "library\n"
    );
    sandbox.failure("git_clone", json!({"repo": "acme/absent"}), "not_found");
}
