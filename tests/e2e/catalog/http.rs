//! The types `http` and `webhook`.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sandboxd_tests::{
    Rig, Service,
    loopback::{Response, Untouched},
};
use serde_json::json;

use super::{config, sandbox_with, tool};

#[test]
fn the_example_in_the_docs_works_however_the_file_was_saved() {
    let shop = Service::new(|request, _| {
        Response::json(200, &json!({"path": request.path, "state": "expédié"}))
    });
    let page = include_str!("../../../docs/guides/declared.md");
    let example = page
        .split("```toml\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap()
        .replace("https://shop.example.com", &shop.url);
    let saved = format!("\u{feff}{}", example.replace('\n', "\r\n"));
    for content in [
        example.into_bytes(),
        saved.clone().into_bytes(),
        saved.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        let rig = Rig::default();
        std::fs::write(rig.home().join("config.toml"), content).unwrap();
        assert!(
            rig.run(&["tools", "-p", "support"])
                .ok()
                .contains("configuration needed: the secret SHOP_TOKEN")
        );
        rig.run(&["create", "-p", "support"])
            .refused(2, &["SHOP_TOKEN", "config.toml:"]);
        rig.set_secret("SHOP_TOKEN", "made-up-token");
        let id = rig.run(&["create", "-p", "support"]).ok();

        let result = rig
            .run(&["call", "--json", id.trim(), "find_order", "id=a/é?x#y"])
            .json();

        assert_eq!(
            result["data"],
            json!({"result": {"path": "/orders/a%2F%C3%A9%3Fx%23y", "state": "expédié"}, "status": 200})
        );
        assert!(result["text"].as_str().unwrap().contains("untrusted"));
        assert_eq!(shop.last().header("authorization"), "Bearer made-up-token");
    }
}

#[test]
fn bad_input_is_named_and_nothing_is_sent() {
    let echo = Service::echo();
    let rig = Rig::default();
    rig.set_secret("OTHER", "made-up-token");
    let keys = format!(
        "url = '{}/a/{{{{id}}}}'\nheaders.X-Note = '{{{{note}}}}'\ninput.properties.note.type = 'string'\ninput.required = ['id']",
        echo.url
    );
    let sandbox = sandbox_with(rig, "", &tool("get", "http", &keys));
    for (input, words) in [
        (json!({}), r#""id" is a required"#),
        (json!({"id": 1}), "`id`: the value is not of type"),
        (json!({"id": "a", "notes": "b"}), "did you mean `note`"),
        (json!({"id": ".."}), "part of a path"),
        (json!({"id": ""}), "part of a path"),
        (json!({"id": "a", "note": "b\r\nX-Admin: 1"}), "line break"),
    ] {
        let text = sandbox.failure("get", input, "invalid_input");
        assert!(text.contains(words), "{text}");
    }
    sandbox.failure("get", json!({"id": "made-up-token"}), "secret_found");
    assert!(echo.seen().is_empty());
}

#[test]
fn a_mistake_in_a_declaration_names_its_line() {
    let rig = Rig::default();
    for (kind, keys, words) in [
        (
            "http",
            "url = 'https://{{id}}.example.com/'",
            "placeholder in its host",
        ),
        (
            "http",
            "url = 'https://example.com{{id}}'",
            "placeholder in its host",
        ),
        (
            "http",
            "url = 'https://example.com/{{idd}}'",
            "uses {{idd}}",
        ),
        (
            "http",
            "url = 'https://example.com/?{{id}}=1'",
            "placeholder in a name",
        ),
        (
            "http",
            "headers.Host = '{{id}}'\nurl = 'https://example.com'",
            "cannot set the header",
        ),
        (
            "http",
            "allowed_domains = ['example.org']\nurl = 'https://example.com'",
            "allowed_domains lack",
        ),
        (
            "http",
            "auth = { type = 'bearer', token = 'made-up-token' }",
            "a secret is not written",
        ),
        (
            "http",
            "auth = { type = 'connection', name = 'x' }\nurl = 'https://example.com'",
            "[connection.x]",
        ),
        (
            "http",
            "safety = 'read'\nmethod = 'DELETE'\nurl = 'https://example.com'",
            "only to read",
        ),
        ("http", "read_only = true\nsafety = 'write'", "disagree"),
        (
            "http",
            "output.type = 'thing'\nurl = 'https://example.com'",
            "no JSON Schema",
        ),
        (
            "http",
            "url = 'https://example.com/{id}'",
            "starts no placeholder",
        ),
        (
            "http",
            "headers.Authorization = 'Bearer ${KEY}'\nurl = 'https://example.com'",
            "a secret goes in",
        ),
        ("http", "body.a = 1\nurl = 'https://example.com'", "nowhere"),
        ("http", "rate_limit = 'often'", "10/min"),
        ("http", "retyr = 2", "write `retry`"),
        (
            "function",
            "url = 'https://example.com'",
            "not for its type",
        ),
        ("function", "command = 'echo {{id}}'", "standard input"),
    ] {
        rig.configure(&config("", &tool("t", kind, keys)));
        let ran = rig.run(&["create"]);
        assert!(!ran.stderr.contains("made-up-token"));
        ran.refused(2, &[words, "config.toml:8"]);
    }
    for (text, words) in [
        (
            "[profile.default]\ntools = ['nothing']".into(),
            "no tool \"nothing\" is declared",
        ),
        (
            "[profile.default]\n[tool.bash]\nenabled = false".into(),
            "bash is built in",
        ),
        (
            config("sandbox = false", &tool("t", "function", "command = 'cat'")),
            "needs a sandbox",
        ),
        (
            config(
                "permissions.deny = ['tt']",
                &tool("t", "function", "command = 'cat'"),
            ),
            "names no tool",
        ),
        (
            config("", &tool("t", "webhook", "url = 'https://example.com'")),
            "no `signing_key`",
        ),
        (
            config(
                "",
                &tool("'a b'", "function", "command = 'cat'").replace("Does 'a b'", ""),
            ),
            "has a name",
        ),
    ] {
        rig.configure(&text);
        rig.run(&["create"]).refused(2, &[words, "config.toml:"]);
    }
}

#[test]
fn an_answer_is_decoded_checked_paged_and_bounded() {
    let service = Service::new(|request, _| match request.path.as_str() {
        "/latin" => Response::new(200, "text/plain; charset=ISO-8859-1", *b"caf\xe9"),
        "/undeclared" => Response::new(200, "text/plain", *b"caf\xe9 cr\xe8me"),
        "/bom" => Response::new(200, "application/json", "\u{feff}{\"n\": 1}"),
        "/wrong" => Response::json(200, &json!({"n": "one"})),
        "/long" => Response::new(200, "text/plain", "x".repeat(100_000) + "end"),
        "/huge" => Response::new(200, "text/plain", "x".repeat(9 << 20)),
        _ => Response::json(404, &json!({"why": "no such order"})),
    });
    let url = format!("url = '{}/{{{{id}}}}'\nread_only = true", service.url);
    let tools = tool("any", "http", &url)
        + &tool(
            "typed",
            "http",
            &format!("{url}\noutput.properties.n.type = 'integer'"),
        );
    let sandbox = sandbox_with(Rig::default(), "", &tools);

    assert_eq!(
        sandbox.data("any", json!({"id": "latin"}))["result"],
        "café"
    );
    assert_eq!(
        sandbox.data("any", json!({"id": "undeclared"}))["result"],
        "café crème"
    );
    assert_eq!(
        sandbox.data("typed", json!({"id": "bom"}))["result"],
        json!({"n": 1})
    );
    assert!(
        sandbox
            .failure("typed", json!({"id": "wrong"}), "invalid_output")
            .contains("`n`")
    );
    assert!(
        sandbox
            .failure("any", json!({"id": "absent"}), "not_found")
            .contains("no such order")
    );
    sandbox.failure("any", json!({"id": "huge"}), "limit_exceeded");
    let long = sandbox.call("any", json!({"id": "long"}));
    assert!(
        long["truncated"] == true
            && sandbox
                .whole_output(&long)
                .contains(&("x".repeat(100_000) + "end"))
    );
    let page = sandbox.text(
        "read_tool_result",
        json!({"call_id": long["call_id"], "offset": 5000, "length": 10}),
    );
    assert!(page.contains("<untrusted-"));
}

#[test]
fn a_redirect_leaves_only_for_an_allowed_host_and_takes_no_credential() {
    let other = Service::echo();
    let untouched = Untouched::default();
    let rig = Rig::default();
    let elsewhere = other.url.replace("127.0.0.1", "cdn.example.com");
    let closed = untouched.port();
    let cdn = elsewhere.trim_start_matches("http://").to_owned();
    let service = Service::new(move |request, _| match request.path.as_str() {
        "/here" => Response::json(200, &json!(!request.header("x-api-key").is_empty())),
        "/same" => Response::new(302, "", "").with("Location", "here"),
        "/allowed" => Response::new(302, "", "").with("Location", &elsewhere),
        "/private" => {
            Response::new(302, "", "").with("Location", &format!("http://127.0.0.1:{closed}/"))
        }
        "/loop" => Response::new(307, "", "").with("Location", "loop"),
        _ => Response::new(302, "", "")
            .with("Location", &format!("http://other.example.com:{closed}/")),
    });
    rig.set_secret("KEY", "made-up-key");
    let keys = format!(
        "url = '{}/{{{{id}}}}'\nauth = {{ type = 'api_key', key.secret = 'KEY' }}\nallowed_domains = ['127.0.0.1', '127.0.0.1:{closed}', '{cdn}']",
        service.url
    );
    let network = format!(
        "network = {{ allow_private = ['{cdn}'], hosts = {{ 'cdn.example.com' = '127.0.0.1', 'other.example.com' = '127.0.0.1' }} }}"
    );
    let sandbox = sandbox_with(rig, &network, &tool("get", "http", &keys));

    assert_eq!(sandbox.data("get", json!({"id": "same"}))["result"], true);
    sandbox.data("get", json!({"id": "allowed"}));
    assert_eq!(other.last().header("x-api-key"), "");
    sandbox.failure("get", json!({"id": "private"}), "blocked_address");
    assert!(
        sandbox
            .failure("get", json!({"id": "unlisted"}), "rejected")
            .contains("other.example.com")
    );
    sandbox.failure("get", json!({"id": "loop"}), "rejected");
    untouched.check();
}

#[test]
fn a_change_sends_what_its_schema_allows_and_is_never_said_to_have_failed_after_a_redirect() {
    let service = Service::new(|request, _| match &*request.path {
        "/moved" => Response::new(303, "", "").with("Location", "/gone"),
        "/gone" => Response::new(404, "", ""),
        _ => Response::new(204, "", ""),
    });
    let keys = "method = 'PATCH'\ninput.properties.due.type = ['string', 'null']\ninput.anyOf = [{ required = ['id'] }, { required = ['due'] }]";
    let tools = ["stays", "moved"].map(|name| {
        tool(
            name,
            "http",
            &format!("url = '{}/{name}'\n{keys}", service.url),
        )
    });
    let sandbox = sandbox_with(Rig::default(), "", &tools.concat());

    sandbox.data("stays", json!({"id": null, "due": null}));
    assert_eq!(service.last().json(), json!({"due": null}));
    sandbox.failure(
        "stays",
        json!({"id": "a", "is_admin": true}),
        "invalid_input",
    );
    sandbox.failure("moved", json!({"id": "a"}), "outcome_unknown");
}

#[test]
fn a_key_in_the_query_does_not_follow_a_redirect() {
    let other = Service::echo();
    let rig = Rig::default();
    let elsewhere = other.url.clone();
    let host = other.url.trim_start_matches("http://");
    let service = Service::new(move |request, _| {
        Response::new(301, "", "").with("Location", &format!("{elsewhere}{}", request.path))
    });
    rig.set_secret("KEY", "made-up-key");
    let keys = format!(
        "url = '{}'\nauth = {{ type = 'api_key', key.secret = 'KEY', query = 'key' }}\nallowed_domains = ['127.0.0.1', '{host}']",
        service.url
    );
    sandbox_with(
        rig,
        &format!("network.allow_private = ['{host}']"),
        &tool("get", "http", &keys),
    )
    .data("get", json!({"id": "a"}));
    assert_eq!(other.last().path, "/?id=a");
}

#[test]
fn a_webhook_is_signed() {
    let receiver = Service::echo();
    let rig = Rig::default();
    rig.set_secret(
        "KEY",
        &format!("whsec_{}", BASE64_STANDARD.encode("made-up signing key")),
    );
    let sandbox = sandbox_with(
        rig,
        "",
        &tool(
            "notify",
            "webhook",
            &format!("url = '{}/hook'\nsigning_key.secret = 'KEY'", receiver.url),
        ),
    );

    let result = sandbox.call("notify", json!({"id": "é\"}"}));

    let request = receiver.last();
    assert_eq!(
        (
            &*request.method,
            request.json(),
            request.header("webhook-id")
        ),
        (
            "POST",
            json!({"id": "é\"}"}),
            result["call_id"].as_str().unwrap()
        )
    );
    let mut mac = Hmac::<sha2::Sha256>::new_from_slice(b"made-up signing key").unwrap();
    mac.update(
        &[
            format!(
                "{}.{}.",
                request.header("webhook-id"),
                request.header("webhook-timestamp")
            )
            .as_bytes(),
            &request.body,
        ]
        .concat(),
    );
    assert_eq!(
        request.header("webhook-signature"),
        format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()))
    );
}

#[test]
fn a_string_is_converted_where_the_schema_allows_none() {
    let echo = Service::echo();
    let keys = format!(
        "url = '{}/a'\nbody = {{ id = '{{{{id}}}}', sizes = '{{{{sizes}}}}', limit = '{{{{limit}}}}' }}
        input.properties.sizes = {{ type = 'array', items.type = 'integer' }}
        input.properties.limit = {{ type = 'integer', default = 5, maximum = 9 }}",
        echo.url
    );
    let sandbox = sandbox_with(Rig::default(), "", &tool("post", "http", &keys));
    sandbox.data(
        "post",
        json!({"id": "7", "sizes": r#"[1, "2"]"#, "limit": ""}),
    );
    assert_eq!(
        echo.last().json(),
        json!({"id": "7", "sizes": [1, 2], "limit": 5})
    );
    let too_large = json!({"id": "7", "sizes": [], "limit": "10"});
    let text = sandbox.failure("post", too_large, "invalid_input");
    assert!(text.contains("maximum"), "{text}");
}

#[test]
fn an_image_that_models_refuse_is_left_out_with_a_note() {
    let address = sandboxd_tests::loopback::http(|request| {
        let png = crate::builtin::images::blank_png(1, request.path[1..].parse().unwrap());
        sandboxd_tests::loopback::Response::new(200, "image/jpeg", png)
    });
    let keys = format!("url = 'http://{address}/{{{{id}}}}'");
    let sandbox = sandbox_with(Rig::default(), "", &tool("get", "http", &keys));
    let fitting = sandbox.call("get", json!({"id": "8000"}));
    assert_eq!(fitting["images"][0]["media_type"], "image/png", "{fitting}");
    let tall = sandbox.call("get", json!({"id": "8001"}));
    assert!(tall["images"][0].is_null());
    let text = tall["text"].as_str().unwrap();
    assert!(
        text.contains("An image is left out: it is 1 by 8001 pixels"),
        "{text}"
    );
}
