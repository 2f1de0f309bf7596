//! Each kind of credential, against a server that repeats all that it is sent.

use std::{collections::HashMap, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Rig, Service, Target,
    loopback::{Request, Response},
};
use serde_json::json;

use super::{config, sandbox_with, tool};

const KEY: &str = "made-up/key+1";

#[test]
fn each_kind_arrives_and_is_never_shown_or_stored() {
    let echo = Service::echo();
    let rig = Rig::default();
    let basic = BASE64_STANDARD.encode(format!("zoë:{KEY}"));
    rig.set_secret("KEY", KEY);
    let kinds = [
        ("none", "authorization", String::new()),
        ("api_key', key.secret = 'KEY", "x-api-key", KEY.into()),
        (
            "api_key', key.secret = 'KEY', header = 'Api-Token",
            "api-token",
            KEY.into(),
        ),
        (
            "bearer', token.secret = 'KEY",
            "authorization",
            format!("Bearer {KEY}"),
        ),
        (
            "basic', username = 'zoë', password.secret = 'KEY",
            "authorization",
            format!("Basic {basic}"),
        ),
        (
            "header', name = 'X-Auth', value.secret = 'KEY', prefix = 'Token ",
            "x-auth",
            format!("Token {KEY}"),
        ),
        (
            "connection', name = 'shop",
            "authorization",
            format!("Bearer {KEY}"),
        ),
        (
            "api_key', key.secret = 'KEY', query = 'key",
            "authorization",
            String::new(),
        ),
    ];
    let tools = kinds.iter().enumerate().map(|(number, (auth, ..))| {
        tool(
            &format!("t{number}"),
            "http",
            &format!("url = '{}'\nauth = {{ type = '{auth}' }}", echo.url),
        )
    });
    let sandbox = sandbox_with(
        rig,
        "",
        &(tools.collect::<String>() + "[connection.shop]\ntype = 'bearer'\ntoken.secret = 'KEY'"),
    );

    for (number, (auth, header, value)) in kinds.iter().enumerate() {
        let result = sandbox.call(&format!("t{number}"), json!({})).to_string();
        assert_eq!(echo.last().header(header), value, "{auth}");
        assert!(
            result.contains("[redacted]") == (number > 0)
                && !result.contains("made-up")
                && !result.contains(&basic),
            "{result}"
        );
    }
    assert_eq!(echo.last().path, "/?key=made-up%2Fkey%2B1");
    assert!(!sandbox.rig.has_stored("made-up"));
}

fn form(request: &Request) -> HashMap<String, String> {
    reqwest::Url::parse(&format!("x:?{}", String::from_utf8_lossy(&request.body)))
        .unwrap()
        .query_pairs()
        .into_owned()
        .collect()
}

#[test]
fn oauth_refreshes_once_for_all_and_keeps_the_new_refresh_token() {
    let issuer = Service::new(|request, number| match form(request).get("refresh_token") {
        Some(token) if *token != format!("refresh-{number}") => {
            Response::json(400, &json!({"error": "invalid_grant"}))
        }
        _ => Response::json(
            200,
            &json!({"access_token": format!("access-{number}"), "refresh_token": format!("refresh-{}", number + 1), "expires_in": 3600}),
        ),
    });
    let api = Service::new(|request, _| {
        let is_revoked =
            request.path.contains("revoke") && request.header("authorization") == "Bearer access-0";
        Response::json(
            if is_revoked { 401 } else { 200 },
            &json!(request.header("authorization")),
        )
    });
    let rig = Rig::default();
    rig.set_secret("REFRESH", "refresh-0");
    rig.set_secret("CLIENT", "client secret");
    let auth = format!(
        "type = 'oauth2', token_url = '{}', client_id = 'me', client_secret.secret = 'CLIENT'",
        issuer.url
    );
    let with = |name, more| {
        tool(
            name,
            "http",
            &format!("url = '{}'\nauth = {{ {auth}, {more} }}", api.url),
        )
    };
    let tools = with("user", "refresh_token.secret = 'REFRESH'")
        + &with("machine", "scopes = ['a', 'b'], basic = true");
    let sandbox = sandbox_with(rig, "", &tools);
    let call = |id| sandbox.data("user", json!({"id": id}))["result"].clone();

    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(call("a"), "Bearer [redacted]"));
        }
    });
    assert_eq!(
        (issuer.seen().len(), &*form(&issuer.last())["client_secret"]),
        (1, "client secret")
    );
    call("revoke");
    assert_eq!(api.last().header("authorization"), "Bearer access-1");
    sandbox.rig.run(&["stop"]).ok();
    call("a");
    assert_eq!(api.last().header("authorization"), "Bearer access-2");

    sandbox.data("machine", json!({}));
    let asked = issuer.last();
    assert_eq!(
        (&*form(&asked)["grant_type"], &*form(&asked)["scope"]),
        ("client_credentials", "a b")
    );
    assert_eq!(
        asked.header("authorization"),
        format!("Basic {}", BASE64_STANDARD.encode("me:client+secret"))
    );
    sandbox.rig.set_secret("REFRESH", "refresh-old");
    assert!(
        sandbox
            .failure("user", json!({}), "unauthorized")
            .contains("invalid_grant")
    );
    assert!(!sandbox.rig.has_stored("access-1"));
}

#[test]
fn an_end_users_token_goes_only_to_its_tool_even_from_a_cell() {
    let echo = Service::echo();
    let tools = tool(
        "mine",
        "http",
        &format!("url = '{}'\nauth.type = 'user_token'", echo.url),
    ) + &tool("plain", "http", &format!("url = '{}'", echo.url));
    let sandbox = sandbox_with(Rig::default(), "code_mode = true", &tools);
    let file = sandbox
        .rig
        .directory(&[("token", "made-up.user.token\r\n")])
        .join("token");
    let call = |words: &[&str]| {
        sandbox.rig.run(
            &[
                &[
                    "call",
                    "--user-token-file",
                    file.to_str().unwrap(),
                    &sandbox.id,
                ],
                words,
            ]
            .concat(),
        )
    };

    for words in [
        &["mine"][..],
        &[
            "run_code",
            "code=console.log([...(await tools.mine()).headers].join(''))",
        ],
    ] {
        let text = call(words).ok();
        assert!(
            text.contains("Bearer [redacted]") && !text.contains("made-up"),
            "{text}"
        );
        assert_eq!(
            echo.last().header("authorization"),
            "Bearer made-up.user.token"
        );
    }
    call(&["plain"]).ok();
    assert_eq!(echo.last().header("authorization"), "");
    call(&["plain", "id=made-up.user.token"]).refused(2, &["only as user_token"]);
    sandbox.failure("mine", json!({}), "unauthorized");
    assert!(echo.seen().len() == 3 && !sandbox.rig.has_stored("made-up"));
}

#[test]
fn a_shared_tool_uses_its_owners_secret_and_no_other_team_has_it() {
    let echo = Service::echo();
    let mut rig = Rig::default();
    let keys = format!(
        "url = '{}'\nauth = {{ type = 'bearer', token.secret = 'KEY' }}\nteam = 'shop'",
        echo.url
    );
    rig.configure(&config(
        "",
        &tool("t", "http", &format!("{keys}\nshared_with = ['help']")),
    ));
    rig.run_with_input(&["--team", "shop", "secret", "set", "KEY"], KEY.as_bytes())
        .ok();
    assert!(
        !rig.run(&["--team", "other", "tools"])
            .ok()
            .contains("Does t")
    );
    rig.configure(
        &config(
            "",
            &tool("t", "http", &format!("{keys}\nshared_with = ['help']")),
        )
        .replace("'*'", "'t'"),
    );
    rig.run(&["--team", "other", "create"])
        .refused(1, &["not shared with the team other"]);
    rig.env.push(("SANDBOXCTL_TEAM", "help".into()));
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);

    assert!(sandbox.text("t", json!({})).contains("Bearer [redacted]"));
    assert_eq!(echo.last().header("authorization"), format!("Bearer {KEY}"));
    assert!(!sandbox.rig.has_stored(KEY));
    sandbox
        .rig
        .configure(&config("", &tool("t", "http", &keys)));
    sandbox.failure("t", json!({}), "permission_denied");
}
