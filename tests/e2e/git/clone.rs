//! `git_clone`.

use std::{fs, sync::Arc};

use sandboxd_tests::loopback::{self, Response};
use serde_json::json;

use super::{Scene, TOKEN, app, holds, state_without_secrets};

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
fn the_token_goes_only_to_its_forge_and_shows_in_no_argument_error_or_record() {
    let scene = Scene::new();
    scene.publish("acme/app", 1);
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
