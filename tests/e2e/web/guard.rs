//! The limits on the web tools' destinations: addresses, rules, certificates and a corporate proxy.

use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Authority, Rig, Target,
    loopback::{self, Response, Untouched},
};
use serde_json::json;

use super::{NAMES, Site, agent, html, redirect, unwrapped};

#[test]
fn a_private_address_is_reached_by_no_name_and_no_redirect() {
    let blocked = Untouched::default();
    let port = blocked.port();
    let site = Site::new(move |_| redirect(302, &format!("http://127.0.0.1:{port}/")));
    for tool in ["web_fetch", "rss_feed_reader"] {
        for host in [
            "127.0.0.1",
            "localhost",
            "other.example.com",
            "docs.example.com",
            "OTHER.example.com.",
        ] {
            let result = site
                .agent
                .call(tool, json!({"url": format!("http://{host}:{port}/")}));
            let error = &result["error"];
            let fix = format!("{}:{port}\"]", host.to_lowercase().trim_end_matches('.'));
            assert!(
                error["reason"] == "blocked_address"
                    && error["hint"].as_str().unwrap().contains(&fix),
                "{result}"
            );
        }
        site.agent
            .failure(tool, json!({"url": site.url}), "blocked_address");
    }
    blocked.check();
}

#[test]
fn the_tools_ask_and_rules_name_hosts() {
    let rig = Rig::default();
    let port = loopback::http(|_| html("page")).port();
    rig.configure(&format!(
        "[profile.default]\nweb = {{ fetch = true, feeds = true, search = true, allow_private = ['127.0.0.1:{port}'] }}\nnetwork = {{ {NAMES} }}\n\
         permissions = {{ mode = 'accept_edits', allow = ['web_fetch(*.example.org)'], deny = ['web_fetch(bad.example.org)'] }}"
    ));
    for (tool, url, decision) in [
        ("web_fetch", "https://a.example.org/", "allow"),
        ("web_fetch", "https://example.org/", "ask"),
        (
            "web_fetch",
            "https://a.example.org.example.com/a.example.org",
            "ask",
        ),
        ("web_fetch", "https://BAD.example.org.:8443/", "deny"),
        ("rss_feed_reader", "https://bad.example.org/", "deny"),
        ("rss_feed_reader", "https://a.example.org/", "ask"),
        ("web_fetch", "http://localhost/", "deny"),
    ] {
        let checked = rig
            .run(&[
                "policy",
                "check",
                "--json",
                tool,
                &json!({"url": url}).to_string(),
            ])
            .json();
        assert_eq!(checked["decision"], decision, "{tool} {url}");
    }
    assert_eq!(
        rig.run(&["policy", "check", "--json", "web_search", "query=a"])
            .json()["decision"],
        "ask"
    );

    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let call = |host| {
        sandbox
            .rig
            .run(&[
                "call",
                "--json",
                "--no-wait",
                &sandbox.id,
                "web_fetch",
                &format!("url=http://{host}.example.com:{port}/a"),
            ])
            .json()
    };
    let id = call("docs")["call_id"].as_str().unwrap().to_owned();
    assert_eq!(
        sandbox.rig.run(&["approvals", "--json"]).json()[0]["summary"],
        format!("http://docs.example.com:{port}/a")
    );
    sandbox.rig.run(&["approve", "--always", &id]).ok();
    assert!(sandbox.rig.run(&["result", &id]).ok().contains("page"));
    assert_eq!(
        [&call("docs")["status"], &call("other")["status"]],
        ["ok", "pending"]
    );
}

#[test]
fn https_is_verified_and_a_companys_authority_can_vouch() {
    let authority = Authority::default();
    let port = authority
        .https(|request| {
            if request.path == "/" {
                html("over TLS")
            } else {
                redirect(302, "http://docs.example.com/")
            }
        })
        .port();
    let web = format!("fetch = true, allow_private = ['127.0.0.1:{port}']");
    let url = format!("https://docs.example.com:{port}");
    let text =
        agent(Rig::default(), &web, NAMES).failure("web_fetch", json!({"url": url}), "rejected");
    assert!(text.contains("network.ca_file"), "{text}");
    let rig = Rig::default();
    let network = format!("{NAMES}, ca_file = '{}'", authority.file(&rig).display());
    let agent = agent(rig, &web, &network);
    assert!(unwrapped(&agent.text("web_fetch", json!({"url": url}))).ends_with("over TLS"));
    assert_eq!(
        agent.call("web_fetch", json!({"url": format!("{url}/down")}))["data"]["redirect"],
        "http://docs.example.com/"
    );
}

#[test]
fn behind_a_proxy_names_are_its_to_resolve_and_addresses_are_still_judged() {
    let rig = Rig::default();
    let authority = Authority::default();
    let seen = Arc::<Mutex<Vec<String>>>::default();
    let plain = loopback::http(|request| html(format!("plain {}", request.headers)));
    let secure = authority.https(|_| html("secure"));
    let noted = seen.clone();
    let proxy = loopback::proxy(move |request| {
        noted
            .lock()
            .unwrap()
            .push(format!("{} {}", request.method, request.path));
        let known = request.header("proxy-authorization")
            == format!("Basic {}", BASE64_STANDARD.encode("me:made-up/p@ss:%41"));
        (!known).then(|| Response::new(407, "text/plain", ""))
    });
    rig.run_with_input(&["secret", "set", "PROXY"], b"me:made-up/p@ss:%41")
        .ok();
    let plain = plain.port();
    let secure = secure.port();
    let network = format!(
        "upstream_proxy = 'http://{proxy}', upstream_proxy_auth = {{ secret = 'PROXY' }}, ca_file = '{}', no_proxy = ['.example.org', 'near.example.com'], \
         hosts = {{ 'near.example.com' = '127.0.0.1' }}",
        authority.file(&rig).display()
    );
    let agent = agent(
        rig,
        &format!("fetch = true, allow_private = ['near.example.com:{plain}']"),
        &network,
    );
    let fetch = |url: String| agent.text("web_fetch", json!({"url": url}));
    assert!(fetch(format!("http://far.example.com:{plain}/")).contains("plain"));
    assert!(fetch(format!("https://far.example.com:{secure}/")).contains("secure"));
    assert!(
        !fetch(format!("http://near.example.com:{plain}/"))
            .to_lowercase()
            .contains("proxy-")
    );
    for host in ["127.0.0.1", "localhost"] {
        agent.failure(
            "web_fetch",
            json!({"url": format!("http://{host}:{plain}/")}),
            "blocked_address",
        );
    }
    assert_eq!(
        *seen.lock().unwrap(),
        [
            format!("GET http://far.example.com:{plain}/"),
            format!("CONNECT far.example.com:{secure}")
        ]
    );
}

#[test]
fn a_setup_error_in_web_or_network_names_the_line_and_the_fix() {
    let rig = Rig::default();
    let not_pem = rig.directory(&[("ca.der", [48, 130, 1])]).join("ca.der");
    for (line, problem, fix) in [
        ("web = {}", "turns on no tool", "set fetch"),
        ("web.search.backend = 'exa'", "exa needs a key", "add exa"),
        (
            "web.search.exa.key.secret = 'ABSENT'",
            "ABSENT is not set",
            "secret set",
        ),
        (
            "web = { fetch = true, allow_private = ['*'] }",
            "single addresses",
            "name each",
        ),
        (
            "network.allow = ['https://example.com']",
            "no scheme",
            "example.com",
        ),
        ("network.alow = []", "unknown key `alow`", "write `allow`"),
        (
            "network.upstream_proxy = 'http://me:word@example.com'",
            "user",
            "secret",
        ),
        (
            &format!("network.ca_file = '{}'", not_pem.display()),
            "no certificate in PEM",
            "openssl",
        ),
        (
            "network.routes.a = { url = 'https://example.com', headers.K.secret = 'ABSENT' }",
            "ABSENT is not set",
            "secret set",
        ),
        (
            "network.routes.a = { url = 'https://example.com', env = 'A B' }",
            "not valid",
            "use letters",
        ),
        (
            "network.routes.a = { url = 'https://example.com', env = 'http_proxy' }",
            "shares its variable",
            "use letters",
        ),
        (
            "permissions.allow = ['web_fetch(https://example.com/)']",
            "no scheme",
            "example.com",
        ),
    ] {
        rig.configure(&format!("# A comment\n[profile.default]\n{line}\n"));
        rig.run(&["create"])
            .refused(2, &[problem, "config.toml:3", fix]);
    }
}
