//! `git_clone` and `git_fetch`.

use std::{fs, sync::Arc, thread};

use sandboxd_tests::{
    Sandbox, Target,
    loopback::{self, Response},
};
use serde_json::{Value, json};

use super::{Scene, TOKEN, holds, state_without_secrets};

fn app(mut input: Value) -> Value {
    input["repo"] = "acme/app".into();
    input
}

#[test]
fn a_clone_is_an_ordinary_repository() {
    let scene = Scene::with(
        "author = 'Zoë Agent <zoe@example.com>'",
        "mode = 'allow_all'",
    );
    let work = scene.publish("acme/app", 2);
    let sandbox = &scene.sandbox;
    std::os::unix::fs::symlink("file", work.join("link")).unwrap();
    fs::write(work.join(".gitattributes"), "*.bat eol=crlf\n").unwrap();
    scene.commit(&work, "run é.bat", "a\nb\n");
    scene.git(
        &work,
        &["tag", "--annotate", "--message=one", "v1", "HEAD~"],
    );
    scene.git(
        &work,
        &[
            "push",
            "origin",
            "trunk",
            "HEAD~2:refs/heads/side/old",
            "v1",
        ],
    );

    assert!(
        sandbox
            .text("git_clone", app(json!({})))
            .starts_with("Cloned acme/app into /workspace/app, on branch trunk, at ")
    );

    let seen = sandbox.sh("cd app; git fsck --strict --no-dangling; git status -sb; git remote get-url origin; git branch -r; git describe --abbrev=0; cat link *.bat");
    let branches = "  origin/HEAD -> origin/trunk\n  origin/side/old\n  origin/trunk";
    assert_eq!(
        seen,
        format!(
            "## trunk...origin/trunk\n{}/acme/app.git\n{branches}\nv1\n2\na\r\nb\r\n",
            scene.url
        )
    );
    assert_eq!(
        sandbox.sh("cd app; git commit -q --allow-empty -m x; git log -1 --format='%an <%ae>'"),
        "Zoë Agent <zoe@example.com>\n"
    );
}

#[test]
fn a_branch_a_tag_a_commit_or_another_ref_can_be_cloned_at_any_depth() {
    let scene = Scene::new();
    let work = scene.publish("acme/app", 5);
    let sandbox = &scene.sandbox;
    let third = scene.git(&work, &["rev-parse", "HEAD~2"]);
    scene.git(
        &work,
        &["tag", "--annotate", "--message=two", "v2", "HEAD~3"],
    );
    let proposed = scene.commit(&work, "file", "6\n");
    scene.git(
        &work,
        &[
            "push",
            "origin",
            "HEAD~2:refs/heads/side",
            "v2",
            "HEAD:refs/pull/7/head",
        ],
    );
    let cases = [
        ("side", "side", 4),
        ("v2", "HEAD", 2),
        (third.trim(), "HEAD", 3),
        (&third[..8], "HEAD", 3),
        ("refs/pull/7/head", "HEAD", 6),
        (&proposed, "HEAD", 6),
    ];
    for (index, (reference, branch, commits)) in cases.into_iter().enumerate() {
        for depth in [None, Some(1), Some(2)] {
            let path = format!("{index}/{}", depth.unwrap_or(0));
            sandbox.text(
                "git_clone",
                app(json!({"ref": reference, "depth": depth, "path": path})),
            );
            let seen = sandbox.sh(&format!("cd {path}; git fsck --no-dangling && git rev-parse --abbrev-ref HEAD; cat file; git rev-list --count HEAD"));
            assert_eq!(
                seen,
                format!("{branch}\n{commits}\n{}\n", depth.unwrap_or(commits)),
                "{reference} {depth:?}"
            );
        }
    }
    assert!(
        sandbox
            .failure("git_clone", app(json!({"ref": "absent"})), "not_found")
            .contains("side, trunk")
    );
    sandbox.failure(
        "git_clone",
        app(json!({"ref": "f".repeat(40)})),
        "not_found",
    );
    sandbox.text("git_clone", app(json!({})));
    assert_ne!(
        sandbox
            .exec(&[], &["git", "-C", "app", "cat-file", "-e", &proposed])
            .code,
        0
    );
}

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
fn leave_to_clone_is_not_leave_to_write_anywhere() {
    let scene = Scene::with("", "allow = ['git_clone']\nask = ['edit(.github/**)']");
    scene.publish("acme/app", 1);
    for path in ["/tmp/app", "x/.github", ".github/workflows"] {
        scene
            .sandbox
            .failure("git_clone", app(json!({"path": path})), "permission_denied");
    }
    scene.sandbox.text("git_clone", app(json!({})));
}

#[test]
fn a_second_repository_is_fetched_as_a_remote_of_its_own() {
    let scene = Scene::new();
    let _ = scene.publish("acme/app", 1);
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

#[test]
fn the_token_goes_only_to_its_forge_and_shows_in_no_argument_error_or_record() {
    let scene = Scene::new();
    let _ = scene.publish("acme/app", 1);
    let sandbox = &scene.sandbox;
    assert_eq!(
        sandbox.call("git_clone", json!({"repo": "other/app"}))["status"],
        "denied"
    );
    for repo in [
        "acme/../other/app",
        "acme/app/contents/x",
        "http://example.com/acme/app",
        "--upload-pack=x/y",
    ] {
        sandbox.failure("git_clone", json!({"repo": repo}), "invalid_input");
    }
    for (tool, field) in [
        ("git_clone", "ref"),
        ("git_fetch", "ref"),
        ("git_push", "branch"),
        ("open_pull_request", "head"),
    ] {
        for name in ["--upload-pack=touch", "+trunk", "a..b", "a b:c", "trunk^"] {
            let title = (tool == "open_pull_request").then_some("title");
            sandbox.failure(
                tool,
                app(json!({field: name, "title": title})),
                "invalid_input",
            );
        }
    }
    assert_eq!(scene.count_requests(""), 0);

    let leaked = Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = leaked.clone();
    let arguments = leaked.clone();
    let elsewhere = loopback::http(move |request| {
        seen.lock().unwrap().push(request.headers.clone());
        Response::new(404, "", "")
    });
    scene.intercept(move |request, _| Response {
        headers: format!("Location: http://{elsewhere}{}\r\n", request.path),
        ..Response::new(302, "", "")
    });
    assert!(
        sandbox
            .failure("git_clone", app(json!({})), "not_found")
            .contains("never followed")
    );
    let url = scene.url.clone();
    scene.intercept(move |request, _| {
        // Git is waiting for this answer, so its command line can be read.
        let lines: Vec<_> = sandboxd_tests::host::processes_with(&url)
            .iter()
            .flat_map(|pid| fs::read(format!("/proc/{pid}/cmdline")))
            .collect();
        arguments.lock().unwrap().extend(
            (lines.is_empty() || holds(&lines.concat(), TOKEN)).then(|| format!("{lines:?}")),
        );
        Response::new(
            500,
            "text/plain",
            format!("no good: {} {TOKEN}", request.header("authorization")),
        )
    });
    let result = sandbox.call("git_clone", app(json!({})));
    assert!(
        result["text"].as_str().unwrap().contains("no good")
            && !holds(result.to_string().as_bytes(), TOKEN),
        "{result}"
    );
    assert_eq!(*leaked.lock().unwrap(), [""; 0]);
    assert!(!holds(&state_without_secrets(&sandbox.rig), TOKEN));
}

#[test]
fn git_is_set_up_by_the_profile_or_refused_with_the_line() {
    let rig = Target::Local.rig();
    for (text, problem, line) in [
        (
            "sandbox = false\n[profile.default.git]\nrepos = ['a/b']",
            "turns on git, which needs a sandbox",
            3,
        ),
        ("git = {}", "needs `repos`", 2),
        ("git.repos = ['acme']", "OWNER/NAME", 2),
        (
            "git = { repos = ['a/b'], forge = 'gitea' }",
            "needs `forge_url`",
            2,
        ),
        (
            "git = { repos = ['a/b'], forge_url = 'https://u:made-up-token@example.com' }",
            "no user, password or query",
            2,
        ),
        (
            "git = { repos = ['a/b'], credential = 'made-up-token' }",
            "not written in the configuration",
            2,
        ),
        (
            "git = { repos = ['a/b'], author = 'nobody' }",
            "Name <address>",
            2,
        ),
        (
            "git.repos = ['a/b']\ngit.credential = { secret = 'ABSENT' }",
            "sandboxctl secret set ABSENT",
            3,
        ),
    ] {
        rig.configure(&format!("[profile.default]\n{text}"));
        let ran = rig.run(&["create"]);
        assert!(!ran.stderr.contains("made-up-token"));
        ran.refused(2, &[problem, &format!("config.toml:{line}\n")]);
    }
    assert!(
        rig.run(&["tools"])
            .ok()
            .contains("configuration needed: the secret ABSENT is not set")
    );
    rig.configure("");
    let plain: Sandbox = Target::Local.sandbox_in(rig, &[]);
    plain.failure("git_clone", app(json!({})), "not_found");
}

#[test]
fn the_hosts_git_goes_through_a_companys_proxy_and_trusts_its_authority() {
    let scene = Scene::new();
    let authority = sandboxd_tests::Authority::default();
    let rig = &scene.sandbox.rig;
    let served = scene.served.clone();
    scene.publish("acme/app", 1);
    let forge = authority.https(move |request| super::serve_git(&served, request));
    // Only the proxy can find the forge by its name. The password is `made-up`.
    let proxy = sandboxd_tests::loopback::proxy(|request| {
        (request.header("proxy-authorization") != "Basic bWU6bWFkZS11cA==")
            .then(|| Response::new(407, "text/plain", ""))
    });
    rig.run_with_input(&["secret", "set", "PROXY"], b"me:made-up")
        .ok();
    let clone = |trust: &str| {
        rig.configure(&format!(
            "[profile.default]\ngit = {{ forge_url = 'https://forge.example.com:{}', credential.secret = 'TOKEN', repos = ['acme/*'] }}\n\
             network = {{ upstream_proxy = 'http://{proxy}', upstream_proxy_auth.secret = 'PROXY'{trust} }}",
            forge.port()
        ));
        rig.run(&[
            "call",
            rig.run(&["create", "--mode", "allow_all"]).ok().trim(),
            "git_clone",
            "repo=acme/app",
        ])
    };
    clone("").refused(1, &["certificate"]);
    clone(&format!(", ca_file = '{}'", authority.file(rig).display())).ok();
}
