//! `update --reload`: a sandbox follows its profile as it is now.

use std::{
    io::{Read, Write},
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering},
    },
};

use sandboxd_proto::Reason;
use sandboxd_tests::{Ran, Rig, Sandbox, Served, Service, Target, eventually, loopback};
use serde_json::json;

with_a_shell!(rights_and_tools_follow_the_profile_and_files_and_processes_stay);

/// Replaces the profile, reloads the sandbox, and returns the command's output.
#[track_caller]
fn reload(sandbox: &Sandbox, profile: &str) -> String {
    sandbox
        .rig
        .configure(&format!("[profile.default]\n{profile}"));
    let ran = sandbox.rig.run(&["update", &sandbox.id, "--reload"]);
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.stderr
}

fn rights_and_tools_follow_the_profile_and_files_and_processes_stay(target: Target) {
    let rig = target.rig();
    rig.configure(
        "[profile.default]\npermissions.mode = 'allow_all'\nweb.fetch = true\ngit.repos = ['acme/*']
         network = { allow = ['example.com'], routes.api.url = 'https://api.example.com' }",
    );
    let sandbox = target.sandbox_in(rig, &[]);
    let variables = "echo ${http_proxy:+proxy} ${SANDBOX_ROUTE_API:+api} ${SANDBOX_ROUTE_NEW:+new}";
    assert_eq!(
        sandbox
            .bash(&format!("echo work >file; sleep 4321 & {variables}"))
            .lines()
            .next(),
        Some("proxy api")
    );

    let said = reload(
        &sandbox,
        "permissions = { mode = 'accept_edits', deny = ['bash(rm *)'] }\nutilities = true",
    );

    let changed =
        "git, network.allow, network.routes, permissions.deny, permissions.mode, utilities, web";
    assert_eq!(said, format!("Reloaded the profile. Changed: {changed}.\n"));
    for _ in 0..2 {
        let tools = sandbox.tools(&[]);
        let offered = ["calculate", "web_fetch", "git_push"]
            .map(|name| tools.iter().any(|tool| tool == name));
        assert_eq!(offered, [true, false, false]);
        assert_eq!(
            sandbox.call("bash", json!({"command": "rm file"}))["status"],
            "denied"
        );
        assert_eq!(sandbox.facts()["mode"], "accept_edits");
        assert_eq!(sandbox.sh(&format!("cat file; {variables}")), "work\n\n");
        assert!(sandbox.processes().contains("sleep 4321"));
        sandbox.rig.run(&["stop"]).ok();
    }
    reload(
        &sandbox,
        "network = { allow = ['example.org'], routes.new.url = 'https://api.example.com' }",
    );
    assert_eq!(sandbox.sh(variables), "proxy new\n");
    assert_eq!(
        sandbox
            .log()
            .iter()
            .filter(|entry| entry["tool"] == "update")
            .count(),
        2
    );
}

#[test]
fn options_updates_and_approvals_still_override_the_profile() {
    let rig = Rig::default();
    rig.configure("[profile.default]\nnetwork.allow = ['both.example.com', 'old.example.com']");
    let sandbox = Target::Local.sandbox_in(
        rig,
        &["--mode", "default", "--allow-host", "both.example.com"],
    );
    let rig = &sandbox.rig;
    let mut call = rig
        .command(&["call", &sandbox.id, "bash", "command=touch a"])
        .spawn()
        .unwrap();
    rig.run(&[
        "approve",
        "--always",
        rig.next_approval()["call_id"].as_str().unwrap(),
    ])
    .ok();
    assert!(call.wait().unwrap().success());
    let approved = sandbox.facts()["allow"].clone();
    rig.run(&["update", &sandbox.id, "--allow-host", "later.example.com"])
        .ok();

    let said = reload(&sandbox, "permissions.mode = 'allow_all'");

    assert!(
        said.contains(
            "mode default, host both.example.com, host later.example.com, allow rule bash("
        ),
        "{said}"
    );
    let facts = sandbox.facts();
    assert_eq!(
        facts["allow_hosts"],
        json!(["both.example.com", "later.example.com"])
    );
    assert_eq!(facts["allow"], approved);
    assert_eq!(facts["mode"], "default");

    // A reload does not lift a restriction set by `update`, in the sandbox or in its forks.
    rig.run(&["update", &sandbox.id, "--mode", "read_only"])
        .ok();
    rig.run(&["fork", &sandbox.id, "--name", "fork"]).ok();
    for name in [sandbox.id.as_str(), "fork"] {
        rig.run(&["update", name, "--reload"]).ok();
        assert_eq!(
            rig.run(&["inspect", "--json", name]).json()["mode"],
            "read_only"
        );
    }
}

#[test]
fn settings_that_need_a_new_sandbox_are_named_until_they_are_changed_back() {
    let rig = Rig::default();
    let shared = rig.directory(&[("file", "")]).display().to_string();
    let original = format!(
        "sandbox = {{ host_paths = ['{shared}'], env = {{ A = '1', B = '1' }}, pids = 100 }}"
    );
    rig.configure(&format!("[profile.default]\n{original}"));
    let sandbox = Target::Local.sandbox_in(rig, &["--env", "B=option", "--pids", "200"]);
    let changed = "sandbox = { env = { A = '2', B = '2' }, pids = 300, init = 'true', ttl = '1h', disk = '1GiB' }
                   computer = true\npermissions.deny = ['write']";

    for _ in 0..2 {
        let said = reload(&sandbox, changed);
        let named =
            "sandbox.disk, sandbox.env.A, sandbox.host_paths, sandbox.init, sandbox.ttl, computer";
        assert!(
            said.contains(&format!("need a new sandbox: {named}.")),
            "{said}"
        );
        assert_eq!(sandbox.facts()["deny"], json!(["write"]));
    }
    assert!(!reload(&sandbox, &original).contains("new sandbox"));
    assert!(
        reload(&sandbox, "sandbox.image = 'other'")
            .contains("sandbox.env.A, sandbox.host_paths, sandbox.image")
    );
    assert!(
        reload(&sandbox, &format!("{original}\ndocuments = true")).contains("has no markitdown")
    );
}

#[test]
fn an_orchestrator_that_reuses_a_sandbox_gets_the_profile_and_no_more() {
    let rig = Rig::default();
    rig.run(&["create", "--name", "old"]).ok();
    crate::upgrade::store_as_first_release(&rig);
    rig.configure("profile.default.permissions.deny = ['write']");
    let served = Served::start(rig, &[]);
    let orchestrator = served.rpc(&served.token(&["--role", "orchestrator"]));

    let widening = json!({"name": "old", "ifAbsent": true, "reload": true, "mode": "allow_all"});
    let refusal = orchestrator
        .open("Create", widening)
        .unwrap()
        .next()
        .unwrap()
        .unwrap_err();
    assert_eq!(refusal.reason, Reason::PermissionDenied);

    let reused = orchestrator.last(
        "Create",
        json!({"name": "old", "ifAbsent": true, "reload": true}),
    );
    assert_eq!(reused["reloaded"]["changed"], json!(["permissions.deny"]));
    assert_eq!(reused["ready"]["mode"], "default");
}

#[test]
fn a_profile_that_cannot_be_applied_changes_nothing() {
    let rig = Rig::default();
    rig.configure("profile.coder.permissions.deny = ['write']");
    let sandbox = Target::Local.sandbox_in(rig, &["--profile", "coder"]);
    let before = sandbox.facts();
    for (configuration, cause) in [
        ("profile.other = {}", "no profile \"coder\""),
        ("profile.coder.permisions = {}", "write `permissions`"),
        (
            "profile.coder.permissions.deny = ['bash(']",
            "config.toml:1",
        ),
        (
            "profile.coder.git = { repos = ['a/*'], credential.secret = 'ABSENT' }",
            "ABSENT",
        ),
        ("profile.coder.sandbox = false", "`sandbox` has changed"),
    ] {
        sandbox.rig.configure(configuration);
        sandbox
            .rig
            .run(&["update", &sandbox.id, "--reload"])
            .refused(2, &[cause]);
        assert_eq!(sandbox.facts(), before);
    }
}

#[test]
fn a_call_that_waits_for_approval_does_not_run_under_the_old_rules() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &[]);
    let call = sandbox
        .rig
        .command(&["call", &sandbox.id, "bash", "command=touch a"])
        .spawn()
        .unwrap();
    let waiting = sandbox.rig.next_approval();

    assert!(reload(&sandbox, "").contains("Changed: nothing"));
    assert_eq!(sandbox.rig.next_approval(), waiting);
    reload(&sandbox, "permissions.deny = ['bash(touch *)']");

    let ran = Ran::from(call.wait_with_output().unwrap());
    assert!(
        ran.code != 0 && ran.stdout.contains("the profile was reloaded"),
        "{ran:?}"
    );
    assert_eq!(sandbox.sh("ls"), "");
}

#[test]
fn a_running_task_cannot_use_a_tool_that_a_reload_has_taken_away() {
    let turn = Arc::new(Barrier::new(2));
    let model_turn = turn.clone();
    let model = Service::chat(move |chat| {
        if chat.round() > 0 {
            return json!("done");
        }
        // The reload happens between these two waits.
        model_turn.wait();
        model_turn.wait();
        json!([["calculate", {"expression": "6 * 7"}]])
    });
    let rig = Rig::default();
    rig.configure(&format!(
        "[profile.default]\n{}\nutilities = true",
        model.as_model()
    ));
    let sandbox = Target::Local.sandbox_in(rig, &[]);
    let task = sandbox
        .rig
        .command(&["agent", &sandbox.id, "multiply"])
        .spawn()
        .unwrap();

    turn.wait();
    reload(&sandbox, &model.as_model());
    turn.wait();

    let ran = Ran::from(task.wait_with_output().unwrap());
    assert!(model.chats()[0].tools().contains(&"calculate"), "{ran:?}");
    assert!(
        sandbox
            .log()
            .iter()
            .all(|entry| entry["tool"] != "calculate"),
        "{ran:?}"
    );
}

/// A server whose answers never end. Returns its port and how many connections it has.
fn endless_server() -> (u16, Arc<AtomicUsize>) {
    let open = Arc::new(AtomicUsize::new(0));
    let counter = open.clone();
    let address = loopback::listen(move |mut stream| {
        loopback::read_request(&mut stream).unwrap();
        stream
            .write_all(b"HTTP/1.1 200 -\r\nContent-Length: 1000\r\n\r\nstart")
            .unwrap();
        counter.fetch_add(1, Ordering::SeqCst);
        let _ = stream.read_to_end(&mut Vec::new());
        counter.fetch_sub(1, Ordering::SeqCst);
    });
    (address.port(), open)
}

#[test]
fn connections_end_when_their_host_or_route_is_taken_away() {
    closes_only_revoked_connections(Target::Local);
}

#[test]
#[ignore = "run by tests/run"]
fn docker_connections_end_when_their_host_or_route_is_taken_away() {
    closes_only_revoked_connections(Target::Debian);
}

fn closes_only_revoked_connections(target: Target) {
    let (kept_port, kept) = endless_server();
    let (revoked_port, revoked) = endless_server();
    let profile = |ports: &[u16]| {
        let hosts = Vec::from_iter(ports.iter().map(|port| format!("files.example.com:{port}")));
        let routes = String::from_iter(
            ports
                .iter()
                .map(|port| format!("routes.p{port}.url = 'http://127.0.0.1:{port}'\n")),
        );
        format!(
            "[profile.default.network]\nhosts.'files.example.com' = '127.0.0.1'\nallow_private = {hosts:?}\n{routes}"
        )
    };
    let rig = target.rig();
    rig.configure(&format!(
        "[profile.default]\n{}",
        profile(&[kept_port, revoked_port])
    ));
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);
    for port in [kept_port, revoked_port] {
        let url = format!("http://files.example.com:{port}/");
        for arguments in [
            url.clone(),
            format!("--proxytunnel {url}"),
            format!("$SANDBOX_ROUTE_P{port}/"),
        ] {
            sandbox.bash(&format!(
                "(curl --silent {arguments}; echo >>ended-{port}) >/dev/null 2>&1 &"
            ));
        }
    }
    eventually("all are connected", || {
        kept.load(Ordering::SeqCst) + revoked.load(Ordering::SeqCst) == 6
    });

    reload(&sandbox, &profile(&[kept_port]));

    eventually("the server has lost them", || {
        revoked.load(Ordering::SeqCst) == 0
    });
    eventually("the clients have ended", || {
        sandbox.sh("cat ended-* | wc -l") == "3\n"
    });
    let refused = sandbox.bash(&format!(
        "curl --silent http://files.example.com:{revoked_port}/"
    ));
    assert!(refused.contains("is not an allowed host"), "{refused}");
    assert_eq!(kept.load(Ordering::SeqCst), 3);
    assert_eq!(sandbox.sh("ls"), format!("ended-{revoked_port}\n"));
}
