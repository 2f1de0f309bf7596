//! TCP, TLS, tokens and the stream of events.

use std::fs;

use nix::sys::signal::Signal;
use sandboxd_proto::Reason;
use sandboxd_tests::{Authority, Ran, Rig, Served, eventually};
use serde_json::{Value, json};

#[test]
fn off_loopback_it_takes_tls_and_a_client_checks_the_certificate() {
    let rig = Rig::default();
    let authority = Authority::default();
    rig.run(&["serve", "--listen", "0.0.0.0:0"])
        .refused(2, &["not on loopback", "--tls-cert"]);
    let [own, other] = [0; 2].map(|_| authority.issue(&rig).display().to_string());
    let ca = authority.file(&rig);
    let chain = format!("{own}/chain.pem");
    let key = format!("{own}/key.pem");
    let serve = |chain: &str, key: &str| {
        rig.run(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--tls-cert",
            chain,
            "--tls-key",
            key,
        ])
    };
    serve(&key, &key).refused(2, &["key.pem holds no certificate"]);
    serve(&chain, &format!("{other}/key.pem")).refused(2, &["belong together"]);

    let mut served = Served::start(rig, &["--tls-cert", &chain, "--tls-key", &key]);
    let token = served.token(&[]);
    let project = served.rig.directory(&[("file", "from afar\n")]);
    let run = [
        "--ca-file",
        ca.to_str().unwrap(),
        "run",
        "--copy",
        project.to_str().unwrap(),
        "cat",
        "file",
    ];
    assert_eq!(served.run_as(&token, &run).ok(), "from afar\n");
    served
        .run_as(&token, &["run", "true"])
        .refused(125, &["the TLS handshake", "--ca-file"]);
    served
        .run_as(&token, &["--ca-file", run[1], "create", "--mount", "."])
        .refused(2, &["use --copy"]);
    served.url = served.url.replace("https", "http");
    served
        .run_as(&token, &["ls"])
        .refused(1, &["http or https"]);
    served
        .rig
        .run(&["--token-file", "token", "ls"])
        .refused(2, &["add --url"]);
}

#[test]
fn a_token_is_stored_hashed_and_ends_with_its_streams_and_its_offspring() {
    let mut served = Served::start(Rig::default(), &[]);
    let token = served.token(&["--name", "harness"]);
    let brief = served.token(&["--ttl", "1s"]);
    served.run_as(&token, &["create", "--name", "box"]).ok();
    let caller = served
        .run_as(
            &token,
            &["token", "create", "--role", "caller", "--sandbox", "box"],
        )
        .ok();
    served.restart(Signal::SIGKILL);
    served.run_as(&caller, &["call", "box", "ls"]).ok();
    let stored = served
        .rig
        .program("sh")
        .arg("-c")
        .arg("cat state/state.db*")
        .current_dir(served.rig.home())
        .output()
        .unwrap();
    let kept = Ran::from(stored).ok() + &served.log() + &served.rig.run(&["token", "ls"]).ok();
    assert!(
        kept.contains("harness")
            && !kept.contains(&token[5..])
            && !kept.contains(caller[5..].trim())
    );
    let actors = served.rig.run(&["log", "--json", "box"]).json();
    assert!(
        actors[0]["actor"]
            .as_str()
            .unwrap()
            .starts_with("orchestrator ")
            && actors[1]["actor"].as_str().unwrap().starts_with("caller ")
    );

    let rpc = served.rpc(&token);
    let mut events = rpc.open("Watch", json!({})).unwrap();
    events.next().unwrap().unwrap();
    let id = served.rig.run(&["token", "ls", "--json"]).json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    served
        .run_as(
            &token,
            &[
                "token",
                "create",
                "--role",
                "caller",
                "--sandbox",
                "box",
                "--name",
                &id,
            ],
        )
        .ok();
    served.rig.run(&["token", "revoke", &id]).ok();
    let stranger = served.rpc("wrong");
    let refusals =
        Vec::from_iter((0..40).map(|_| stranger.open("Status", json!({})).err().unwrap().reason));
    assert_eq!(
        [refusals[31], refusals[39]],
        [Reason::Unauthorized, Reason::Unavailable]
    );
    assert_eq!(
        events.next().unwrap().unwrap_err().reason,
        Reason::Unavailable
    );
    eventually("the brief one has expired", || {
        served.run_as(&brief, &["status"]).code != 0
    });
    served.restart(Signal::SIGKILL);
    for secret in [&token, &caller, &brief] {
        served
            .run_as(secret, &["status"])
            .refused(1, &["expired or revoked"]);
    }
    assert_eq!(served.rig.run(&["token", "ls", "--json"]).json(), json!([]));
}

#[test]
fn the_stream_of_events_goes_on_from_its_cursor_with_the_next_controller() {
    let mut served = Served::start(Rig::default(), &[]);
    let token = served.token(&[]);
    served.run_as(&token, &["create", "--name", "before"]).ok();
    let cursor = served
        .rpc(&token)
        .open("Watch", json!({}))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()["cursor"]
        .take();
    served.run_as(&token, &["create", "--name", "unseen"]).ok();
    served.rig.run(&["create", "--team", "other"]).ok();
    served.restart(Signal::SIGKILL);
    let rpc = served.rpc(&token);
    let events = rpc.open("Watch", json!({"after": cursor})).unwrap();
    served.run_as(&token, &["rm", "before"]).ok();
    let words = |event: Value| {
        format!("{} {}", event["entry"]["tool"], event["entry"]["summary"]).replace('"', "")
    };
    assert_eq!(
        Vec::from_iter(events.skip(1).take(2).flatten().map(words)),
        ["create unseen (local)", "rm before"]
    );
}

#[test]
fn metrics_need_a_token_and_show_only_its_team() {
    let served = Served::start(Rig::default(), &["--log-format", "json"]);
    for team in ["red", "blue"] {
        served
            .rig
            .run(&["create", "--name", "box", "--team", team])
            .ok();
    }
    served
        .rig
        .run(&[
            "call",
            "--team",
            "red",
            "box",
            "grep",
            "pattern=private words",
        ])
        .ok();
    served
        .rig
        .run(&["call", "--team", "red", "box", "made\"up"])
        .refused(1, &["no tool"]);
    let scrape = |token: &str| {
        let mut curl = served.rig.program("curl");
        curl.args([
            "-s",
            "-w",
            "%{http_code}",
            "-H",
            &format!("authorization: Bearer {token}"),
            &format!("{}/metrics", served.url),
        ]);
        Ran::from(curl.output().unwrap()).ok()
    };
    assert!(scrape("wrong").ends_with("401"));
    let metrics = scrape(&served.token(&["--team", "red"]));
    for line in [
        "sandboxctl_sandboxes 1",
        r#"sandboxctl_calls_total{team="red",tool="grep",status="ok"} 1"#,
        r#"sandboxctl_calls_total{team="red",tool="unknown",status="error"} 1"#,
    ] {
        assert!(
            metrics.lines().any(|own| own == line) && !metrics.contains("blue"),
            "{metrics}"
        );
    }
    let log = Vec::from_iter(
        served
            .log()
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert!(
        log.iter()
            .any(|line| line["tool"] == "grep" && line["team"] == "red" && line["status"] == "ok")
    );
    assert!(
        !fs::read_to_string(served.rig.root.join("serve.log"))
            .unwrap()
            .contains("private words")
    );
}
