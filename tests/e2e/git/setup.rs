//! The profile's settings for git, proxies and certificates.

use sandboxd_tests::{Sandbox, Target, loopback::Response};
use serde_json::json;

use super::{Scene, app};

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
