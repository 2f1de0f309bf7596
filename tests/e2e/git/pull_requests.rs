//! `open_pull_request`, against stand-ins for GitHub and GitLab.

use std::sync::atomic::{AtomicUsize, Ordering};

use sandboxd_tests::loopback::{Request, Response};
use serde_json::{Value, json};

use super::{Scene, TOKEN};

fn reply(status: u16, body: Value) -> Response {
    Response::new(status, "application/json", body.to_string())
}

fn proposal(repo: &str) -> Value {
    json!({"repo": repo, "head": "agent/a&b#c", "title": "Mend \"it\"", "body": "Two\nlines", "draft": true})
}

fn posted(scene: &Scene) -> Request {
    scene
        .requests
        .lock()
        .unwrap()
        .iter()
        .find(|request| request.method == "POST")
        .unwrap()
        .clone()
}

#[test]
fn github_opens_one_and_then_returns_it() {
    let scene = Scene::new();
    let opened = AtomicUsize::new(0);
    scene.intercept(move |request, _| {
        let pull = json!({"number": 7, "html_url": "https://git.example.com/acme/app/pull/7", "unknown": null});
        let exists = json!({"resource": "PullRequest", "code": "custom", "message": "A pull request already exists for acme:agent/a&b#c."});
        match (request.method.as_str(), request.path.strip_prefix("/api/v3/repos/acme/app").unwrap()) {
            _ if request.header("authorization") != format!("Bearer {TOKEN}") || request.header("user-agent").is_empty() => reply(401, json!({})),
            ("GET", "") => reply(200, json!({"default_branch": "trunk"})),
            ("POST", "/pulls") if opened.fetch_add(1, Ordering::SeqCst) == 0 => reply(201, pull),
            ("POST", "/pulls") => reply(422, json!({"message": "Validation Failed", "errors": [exists]})),
            ("GET", _) if opened.load(Ordering::SeqCst) == 0 => reply(200, json!([])),
            ("GET", "/pulls?state=open&head=acme%3Aagent%2Fa%26b%23c&base=trunk") => reply(200, json!([pull])),
            _ => reply(404, json!({"message": "Not Found"})),
        }
    });
    for existing in [false, true] {
        let data = &scene
            .sandbox
            .call("open_pull_request", proposal("acme/app"))["data"];
        assert_eq!(
            data,
            &json!({"url": "https://git.example.com/acme/app/pull/7", "number": 7, "existing": existing, "base": "trunk"})
        );
    }
    let fields = json!({"head": "agent/a&b#c", "base": "trunk", "title": "Mend \"it\"", "body": "Two\nlines", "draft": true});
    assert_eq!(
        serde_json::from_slice::<Value>(&posted(&scene).body).unwrap(),
        fields
    );
    assert_eq!(posted(&scene).header("x-github-api-version"), "2022-11-28");
}

#[test]
fn github_opens_one_from_a_fork() {
    let scene = Scene::new();
    scene.intercept(|request, _| match request.method.as_str() {
        "POST" => reply(
            201,
            json!({"number": 7, "html_url": "https://git.example.com/7"}),
        ),
        _ => reply(200, json!([])),
    });
    scene.sandbox.text(
        "open_pull_request",
        json!({"repo": "acme/app", "head": "fork:fix", "base": "trunk", "title": "t"}),
    );
    let fields: Value = serde_json::from_slice(&posted(&scene).body).unwrap();
    assert_eq!(fields["maintainer_can_modify"], false);
}

#[test]
fn gitlab_opens_one_in_a_subgroup_and_then_returns_it() {
    let scene = Scene::with("forge = 'gitlab'", "mode = 'allow_all'");
    scene.publish("acme/group/app", 1);
    let opened = AtomicUsize::new(0);
    scene.intercept(move |request, git| {
        let merge = |iid: u32, from: u32| json!({"iid": iid, "id": 900, "web_url": format!("https://git.example.com/{iid}"), "source_project_id": from, "target_project_id": 1});
        let Some(path) = request.path.strip_prefix("/api/v4/projects/acme%2Fgroup%2Fapp") else { return git() };
        match (request.method.as_str(), path) {
            _ if request.header("private-token") != TOKEN => reply(401, json!({"message": "401 Unauthorized"})),
            ("GET", "") => reply(200, json!({"default_branch": "trunk"})),
            ("POST", "/merge_requests") if opened.fetch_add(1, Ordering::SeqCst) == 0 => reply(201, merge(3, 1)),
            ("POST", _) => reply(409, json!({"message": ["Another open merge request already exists for this source branch: !3"]})),
            ("GET", _) if opened.load(Ordering::SeqCst) == 0 => reply(200, json!([])),
            ("GET", "/merge_requests?state=opened&source_branch=agent%2Fa%26b%23c&target_branch=trunk") => reply(200, json!([merge(9, 2), merge(3, 1)])),
            _ => reply(404, json!({})),
        }
    });
    for existing in [false, true] {
        let data = &scene
            .sandbox
            .call("open_pull_request", proposal("acme/group/app"))["data"];
        assert_eq!(
            (&data["number"], &data["existing"]),
            (&json!(3), &json!(existing))
        );
    }
    let fields = json!({"source_branch": "agent/a&b#c", "target_branch": "trunk", "title": "Draft: Mend \"it\"", "description": "Two\nlines"});
    assert_eq!(
        serde_json::from_slice::<Value>(&posted(&scene).body).unwrap(),
        fields
    );
    let action =
        json!({"repo": "acme/group/app", "head": "x", "title": "t", "body": "Fine.\n/\rmerge"});
    assert!(
        scene
            .sandbox
            .failure("open_pull_request", action, "invalid_input")
            .contains("quick action")
    );
    scene
        .sandbox
        .text("git_clone", json!({"repo": "acme/group/app"}));
    assert!(
        scene
            .requests
            .lock()
            .unwrap()
            .last()
            .unwrap()
            .header("authorization")
            .starts_with("Basic b2F1dGgyO")
    );
}

#[test]
fn errors_and_rate_limits_arrive_in_the_forges_words() {
    let scene = Scene::new();
    let no_commits = json!({"message": "Validation Failed", "errors": [{"code": "custom", "message": "No commits between trunk and x"}]}).to_string();
    let cases = [
        (
            422,
            "",
            no_commits,
            "rejected",
            "Validation Failed; No commits between trunk and x",
        ),
        (
            401,
            "",
            json!({"message": format!("Bad credentials {TOKEN}")}).to_string(),
            "unauthorized",
            "Bad credentials [redacted]",
        ),
        (
            403,
            "",
            json!({"message": "Resource not accessible"}).to_string(),
            "unauthorized",
            "Resource not accessible",
        ),
        (
            403,
            "x-ratelimit-remaining: 0\r\nx-ratelimit-reset: 1\r\n",
            json!({"message": "API limit"}).to_string(),
            "rate_limited",
            "API limit\nhint: try again in 1 s",
        ),
        (
            403,
            "",
            json!({"message": "You hit a secondary rate limit"}).to_string(),
            "rate_limited",
            "in 60 seconds",
        ),
        (
            429,
            "retry-after: 17\r\n",
            "Retry later".into(),
            "rate_limited",
            "Retry later\nhint: try again in 17 seconds",
        ),
        (
            400,
            "",
            json!({"message": {"title": ["is too long"]}}).to_string(),
            "rejected",
            "is too long",
        ),
        (
            502,
            "",
            "<html>Bad gateway</html>".into(),
            "unavailable",
            "502 Bad Gateway\n",
        ),
        (
            307,
            "Location: /elsewhere\r\n",
            String::new(),
            "not_found",
            "never followed",
        ),
    ];
    for (status, headers, body, reason, words) in cases {
        scene.intercept(move |request, _| match request.method.as_str() {
            "POST" => Response {
                status,
                headers: headers.into(),
                body: body.clone().into(),
            },
            _ => reply(200, json!([])),
        });
        let input = json!({"repo": "acme/app", "head": "x", "base": "trunk", "title": "t"});
        let text = scene.sandbox.failure("open_pull_request", input, reason);
        assert!(text.contains(words), "{text}");
    }
    assert_eq!(
        (
            scene.count_requests("/pulls"),
            scene.count_requests("/elsewhere")
        ),
        (9, 0)
    );
    scene.sandbox.failure(
        "open_pull_request",
        json!({"repo": "acme/app", "head": "x", "base": "trunk", "title": "t", "body": TOKEN}),
        "secret_found",
    );
    assert_eq!(scene.count_requests("/pulls"), 9);
}
