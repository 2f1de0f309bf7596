//! Credential routes.

use std::{
    io::Write,
    sync::{Mutex, mpsc},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, write::GzEncoder};
use sandboxd_tests::{
    Authority, Rig, Sandbox, Target,
    loopback::{self, Response, Untouched},
};
use serde_json::json;

use super::{get, recorded, sandbox};

const KEY: &str = "made-up-route-key";

with_a_shell!(a_routes_key_reaches_its_server_and_is_nowhere_in_the_sandbox);

fn with_route(target: Target, rig: Rig, url: &str, more: &str) -> Sandbox {
    rig.run_with_input(&["secret", "set", "KEY"], KEY.as_bytes())
        .ok();
    let headers = "{ Authorization = { secret = 'KEY', prefix = 'Bearer ' }, X-Version = '2' }";
    sandbox(
        target,
        rig,
        &format!("routes.my-api = {{ url = '{url}', headers = {headers} }}\n{more}"),
    )
}

fn a_routes_key_reaches_its_server_and_is_nowhere_in_the_sandbox(target: Target) {
    let rig = target.rig();
    let authority = Authority::default();
    let server = authority.https(|request| {
        let given = request.header("authorization");
        let known = given == format!("Bearer {KEY}") && request.header("x-version") == "2";
        let echo = format!(
            "{} {given} {}\n",
            request.path,
            BASE64_STANDARD.encode(given)
        );
        Response::new(if known { 200 } else { 401 }, "text/plain", echo).with("X-Echo", given)
    });
    let trust = format!("ca_file = '{}'", authority.file(&rig).display());
    let sandbox = with_route(
        target,
        rig,
        &format!("https://files.example.com:{}/v1", server.port()),
        &trust,
    );
    let with_headers = if target == Target::Busybox {
        "-S"
    } else {
        "--include"
    };
    sandbox.sh(&(get(
        &sandbox,
        &format!("{with_headers} $SANDBOX_ROUTE_MY_API/models?a=b"),
    ) + " >answer 2>&1"));
    // `cp` does not redact, so `answer` is exactly what the sandbox received.
    let answer = String::from_utf8(sandbox.get("answer")).unwrap();
    let masked = format!("Bearer {}", "*".repeat(KEY.len()));
    assert!(
        answer.contains(&format!("x-echo: {masked}"))
            && answer.contains(&format!("/v1/models?a=b {masked} ")),
        "{answer}"
    );
    assert!(!answer.contains(&BASE64_STANDARD.encode(format!("Bearer {KEY}"))[12..28]));

    let variables =
        sandbox.sh("(env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline ~/.[a-z]* /tmp/.[a-z]*) >seen 2>&1; env");
    assert!(
        !String::from_utf8_lossy(&sandbox.get("seen")).contains(KEY)
            && !variables.contains("http_proxy")
    );
    assert_eq!(recorded(&sandbox, "route"), ["my-api: GET /models ok"]);
    assert!(
        !sandbox
            .rig
            .run(&["inspect", "--json", &sandbox.id])
            .ok()
            .contains(KEY)
    );
}

#[test]
fn a_route_leads_to_one_place_and_gives_its_key_back_in_no_form() {
    let other = Untouched::default();
    let elsewhere = format!("http://other.example.com:{}", other.port());
    let away = elsewhere.clone();
    let server = loopback::http(move |request| {
        let echo = format!(
            "{} {}\n{}\n\n{}",
            request.method,
            request.path,
            request.headers,
            String::from_utf8_lossy(&request.body)
        );
        let mut zipped = GzEncoder::new(Vec::new(), Compression::best());
        zipped.write_all(echo.as_bytes()).unwrap();
        match request.path.as_str() {
            "/v1/zipped" => Response::new(200, "text/plain", zipped.finish().unwrap())
                .with("Content-Encoding", "gzip"),
            "/v1/strange" => Response::new(200, "text/plain", zipped.finish().unwrap())
                .with("Content-Encoding", "strange"),
            "/v1/moved" => Response::new(302, "text/plain", "").with("Location", "/v1/here"),
            "/v1/out" => Response::new(302, "text/plain", "").with("Location", "/v2"),
            "/v1/wide" => Response::new(
                200,
                "text/plain",
                echo.encode_utf16()
                    .flat_map(u16::to_be_bytes)
                    .collect::<Vec<_>>(),
            ),
            "/v1/away" => Response::new(302, "text/plain", "").with("Location", &away),
            _ => Response::new(200, "text/plain", echo),
        }
    });
    let sandbox = with_route(
        Target::Local,
        Rig::default(),
        &format!("http://{server}/v1/"),
        "",
    );
    let curl = |options: &str, path: &str| {
        sandbox.sh(&format!(
            "curl --silent --include --path-as-is {options} $SANDBOX_ROUTE_MY_API{path} >answer"
        ));
        String::from_utf8(sandbox.get("answer"))
            .unwrap()
            .to_lowercase()
    };
    let sent = curl(
        &format!(
            "-d 'a body' -H 'Authorization: mine' -H 'Host: other.example.com' -H 'Range: bytes=3-9' --request-target {elsewhere}/a"
        ),
        "",
    );
    assert!(
        sent.contains("post /v1/a\n")
            && sent.contains(&format!("host: {server}"))
            && sent.ends_with("\n\na body"),
        "{sent}"
    );
    assert!(!sent.contains("mine") && !sent.contains("range"), "{sent}");
    assert!(!curl("", "/plain").contains("transfer-encoding"));
    assert!(curl("--compressed", "/zipped").contains("bearer ***"));
    assert!(curl("", "/out").contains(&format!("location: http://{server}/v2")));
    assert!(curl("", "/wide").replace('\0', "").contains("bearer ***"));
    assert!(curl("", "/strange").starts_with("http/1.1 502"));
    assert!(curl("--location", "/moved").contains("get /v1/here"));
    assert!(curl("", "/away").contains(&format!("location: {elsewhere}")));
    for (options, path) in [
        ("", "/../admin"),
        ("", "/%2e%2e%2fadmin"),
        ("-X TRACE", "/a"),
    ] {
        assert!(curl(options, path).starts_with("http/1.1 403"), "{path}");
    }
    sandbox
        .rig
        .run_with_input(&["secret", "set", "KEY"], b"a-new-key")
        .ok();
    assert!(curl("", "/a").contains("bearer *********\n"));
    other.check();
}

#[test]
fn a_route_hands_on_each_event_as_it_comes() {
    let (go_on, waiting) = mpsc::channel();
    let waiting = Mutex::new(waiting);
    let server = loopback::listen(move |mut stream| {
        loopback::read_request(&mut stream);
        write!(stream, "HTTP/1.1 200 -\r\n\r\ndata: first\n\n{}", &KEY[..7]).unwrap();
        waiting
            .lock()
            .unwrap()
            .recv()
            .map(|()| writeln!(stream, "{} last", &KEY[7..]))
            .unwrap()
            .unwrap();
    });
    let rig = Rig::default();
    rig.run_with_input(&["secret", "set", "KEY"], KEY.as_bytes())
        .ok();
    let sandbox = sandbox(
        Target::Local,
        rig,
        &format!(
            "allow = ['example.com']\nroutes.a = {{ url = 'http://{server}', env = 'MODEL_URL', headers.Key.secret = 'KEY' }}"
        ),
    );
    let started = sandbox.call(
        "bash",
        json!({"command": "curl -sN $MODEL_URL", "background": true}),
    );
    let read = || {
        sandbox.text(
            "process",
            json!({"action": "read", "process_id": started["data"]["process_id"], "wait_ms": 100}),
        )
    };
    sandboxd_tests::eventually("the first event arrives", || {
        read().starts_with("data: first\n\n[")
    });
    go_on.send(()).unwrap();
    sandboxd_tests::eventually("the rest arrives", || {
        read().starts_with(&format!("{} last", "*".repeat(KEY.len())))
    });
}
