//! The daemon by itself, and `attach`.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use nix::sys::signal::Signal;
use sandboxd_proto::unauthenticated::MAX_UNAUTHENTICATED;
use sandboxd_tests::{Ran, Rig, Sandbox, Target, eventually, host, loopback};
use serde_json::json;

const TOKEN: &str = "made-up-token-of-a-daemon";

struct Standalone {
    process: Child,
    address: String,
}

/// Exports the daemon, and writes its token as an editor on Windows would. Returns a directory to work in.
fn prepare(rig: &Rig) -> PathBuf {
    rig.run(&["daemon", "export", "."]).ok();
    fs::write(rig.root.join("token"), format!("\u{feff}{TOKEN}\r\n")).unwrap();
    rig.directory(&[("file", "content\n")])
}

fn daemon(rig: &Rig, arguments: &[&str]) -> Ran {
    rig.program(rig.root.join("sandboxd"))
        .args(arguments)
        .output()
        .unwrap()
        .into()
}

impl Standalone {
    fn start(rig: &Rig, workspace: &Path, arguments: &[&str]) -> Self {
        let mut daemon = rig.program(rig.root.join("sandboxd"));
        let mut process = daemon
            .args(["--keep-home", "--workspace"])
            .arg(workspace)
            .args(arguments)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(process.stderr.as_mut().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        Self {
            address: line
                .strip_prefix("sandboxd is listening on ")
                .unwrap_or_else(|| panic!("{line}"))
                .into(),
            process,
        }
    }

    fn terminate(&mut self) -> Option<i32> {
        host::signal(self.process.id() as i32, Signal::SIGTERM);
        self.process.wait().unwrap().code()
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        if self.process.try_wait().unwrap().is_none() {
            self.terminate();
        }
    }
}

#[test]
fn it_serves_a_private_socket_and_ends_its_commands_when_it_is_told_to_end() {
    let rig = Rig::default();
    let workspace = prepare(&rig);
    daemon(&rig, &["health", "unix:socket"]).refused(1, &["cannot reach"]);
    let mut first = Standalone::start(&rig, &workspace, &["--listen", "unix:socket"]);
    assert_eq!(
        fs::metadata(rig.root.join("socket"))
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
    assert_eq!(daemon(&rig, &["health", "./socket"]).ok(), "serving\n");
    for taken in ["unix:socket", "unix:token"] {
        daemon(&rig, &["--listen", taken]).refused(1, &["in use"]);
    }

    let id = rig
        .run(&["attach", "unix:socket", "--mode", "allow_all"])
        .ok()
        .trim()
        .into();
    let sandbox = Sandbox {
        rig,
        id,
        target: Target::Local,
    };
    let marker = workspace.display().to_string();
    sandbox.bash(&format!("setsid sh -c 'trap \"\" TERM; while sleep 1; do :; done' {marker}/deaf & sh -c 'trap \"touch tidied; exit\" TERM; touch ready; sleep 600 & wait' {marker}/polite &"));
    eventually("both run", || {
        workspace.join("ready").exists()
            && !host::processes_with(&format!("{marker}/deaf")).is_empty()
    });
    assert_eq!(first.terminate(), Some(0));
    eventually("they are gone", || host::processes_with(&marker).is_empty());
    assert!(workspace.join("tidied").exists() && !sandbox.rig.root.join("socket").exists());
    assert_eq!(sandbox.facts()["state"], "stopped");
    sandbox.failure("read", json!({"path": "file"}), "unavailable");

    // A daemon that is killed leaves its socket behind.
    let second = Standalone::start(&sandbox.rig, &workspace, &["--listen", "unix:socket"]);
    host::kill(second.process.id() as i32);
    let _third = Standalone::start(&sandbox.rig, &workspace, &["--listen", "unix:socket"]);
    assert_eq!(sandbox.bash("cat file"), "content\n");
}

#[test]
fn over_tcp_it_is_attached_only_with_its_token_and_outlives_rm() {
    let rig = Rig::default();
    let workspace = prepare(&rig);
    fs::write(rig.root.join("short"), "word")
        .and_then(|()| fs::write(rig.root.join("wrong"), TOKEN.repeat(2)))
        .unwrap();
    daemon(&rig, &["--listen", "127.0.0.1:0"]).refused(1, &["TCP needs a token"]);
    daemon(&rig, &["--listen", "127.0.0.1:0", "--token-file", "token"])
        .refused(1, &["lies in the workspace"]);
    daemon(
        &rig,
        &[
            "--listen",
            "127.0.0.1:0",
            "--token-file",
            "short",
            "--workspace",
            workspace.to_str().unwrap(),
        ],
    )
    .refused(1, &["16 ASCII characters"]);
    let standalone = Standalone::start(
        &rig,
        &workspace,
        &["--listen", "127.0.0.1:0", "--token-file", "token"],
    );
    let attach = |options: &[&str]| rig.run(&[&["attach", &standalone.address], options].concat());
    attach(&[]).refused(2, &["token is missing or wrong", "--token-file"]);
    attach(&["--token-file", "wrong"]).refused(2, &["token is missing or wrong"]);
    let port =
        loopback::http(|_| loopback::Response::new(200, "text/plain", "through the tunnel")).port();
    rig.configure(&format!(
        "profile.small.sandbox.memory = '1GiB'\n\
         profile.default.network = {{ hosts = {{ 'files.example.com' = '127.0.0.1' }}, allow_private = ['files.example.com:{port}'] }}"
    ));
    attach(&["--token-file", "token", "--profile", "small"])
        .refused(2, &["`memory` cannot be enforced", "config.toml:1"]);

    let id = attach(&[
        "--token-file",
        "token",
        "--mode",
        "accept_edits",
        "--name",
        "theirs",
    ])
    .ok()
    .trim()
    .into();
    let sandbox = Sandbox {
        rig,
        id,
        target: Target::Local,
    };
    sandbox.rig.run(&["stop"]).ok();
    sandbox.text(
        "edit",
        json!({"path": "file", "old_string": "content", "new_string": "changed"}),
    );
    assert_eq!(
        sandbox.sh(&format!("curl -s http://files.example.com:{port}/")),
        "through the tunnel"
    );
    sandbox.sh("head -c 3000000 /dev/urandom >large; ln large linked");
    let facts = sandbox.inspect();
    let disk_used = facts["disk_used_bytes"].as_u64().unwrap();
    assert!((3_000_000..4_000_000).contains(&disk_used), "{facts}");
    assert!(facts["cpu_time_ms"].is_u64(), "{facts}");
    assert_eq!(
        [&facts["backend"], &facts["state"], &facts["workspace"]],
        ["attached", "running", workspace.to_str().unwrap()]
    );
    assert!(
        !(facts.to_string() + &sandbox.rig.run(&["log", "--json"]).ok() + &sandbox.sh("env"))
            .contains(TOKEN)
    );
    sandbox
        .rig
        .run(&["update", "theirs", "--mode", "allow_all"])
        .ok();
    assert_eq!(sandbox.bash(&format!("echo {TOKEN}")), "[redacted]\n");

    // Too many unauthenticated connections evict the oldest of them, and not the controller.
    let crowd = Vec::from_iter(
        (0..=MAX_UNAUTHENTICATED).map(|_| TcpStream::connect(&standalone.address).unwrap()),
    );
    let _ = (&crowd[0]).read_to_end(&mut Vec::new());
    crowd[MAX_UNAUTHENTICATED].set_nonblocking(true).unwrap();
    assert!(
        (&crowd[MAX_UNAUTHENTICATED])
            .read_to_end(&mut Vec::new())
            .is_err()
    );
    assert_eq!(sandbox.bash("cat file"), "changed\n");
    sandbox.rig.run(&["rm", "theirs"]).ok();
    assert_eq!(
        fs::read_to_string(workspace.join("file")).unwrap(),
        "changed\n"
    );
    daemon(&sandbox.rig, &["health", &standalone.address]).ok();
}

#[test]
#[ignore = "run by tests/run"]
fn grpcurl_runs_a_command_with_the_token_and_is_refused_without() {
    let rig = Rig::default();
    let standalone = Standalone::start(
        &rig,
        &prepare(&rig),
        &["--listen", "127.0.0.1:0", "--token-file", "token"],
    );
    let grpcurl = |options: &[&str], method: &str| {
        Ran::from(
            rig.program("grpcurl")
                .arg("-plaintext")
                .args(options)
                .args([&standalone.address, method])
                .output()
                .unwrap(),
        )
    };
    let header = format!("authorization: Bearer {TOKEN}");
    let start = "sandboxd.v1.ProcessService/Start";
    assert!(
        grpcurl(&["-H", &header, "-d", r#"{"script": "cat file"}"#], start)
            .ok()
            .contains("Y29udGVudAo=")
    );
    let services = grpcurl(&["-H", &header], "list").ok();
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/sandboxd/v1")).unwrap();
    let defined = files
        .filter(|file| {
            fs::read_to_string(file.as_ref().unwrap().path())
                .unwrap()
                .contains("\nservice ")
        })
        .count();
    // Only the daemon of a mounted directory has a guard.
    assert_eq!(
        services.matches("sandboxd.v1.").count(),
        defined - 1,
        "{services}"
    );
    assert!(
        !services.contains("sandboxctl") && !services.contains("GuardService"),
        "{services}"
    );
    grpcurl(&[], "list").refused(1, &["Unauthenticated"]);
    grpcurl(
        &[
            "-reflect-header",
            &header,
            "-d",
            r#"{"script": "touch ran"}"#,
        ],
        start,
    )
    .refused(80, &["Unauthenticated"]);
    assert!(
        grpcurl(&["-reflect-header", &header], "grpc.health.v1.Health/Check")
            .ok()
            .contains("SERVING")
    );
}
