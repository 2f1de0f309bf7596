//! The proxy: its allowlist, its address guard and its history entries.

use std::{
    io::{Read, Write},
    net::Shutdown,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_tests::{
    Authority, Rig, Target, eventually, host,
    loopback::{self, Response, Untouched},
};
use serde_json::json;

use super::{get, hello, recorded, sandbox};

with_a_shell!(
    only_listed_hosts_are_reached_through_the_proxy,
    the_way_out_comes_back_after_a_crash
);

fn only_listed_hosts_are_reached_through_the_proxy(target: Target) {
    let port = hello();
    let blocked = Untouched::default();
    let closed = blocked.port();
    let network =
        format!("allow = ['*.example.com:{closed}']\nallow_private = ['files.example.com:{port}']");
    let sandbox = sandbox(target, target.rig(), &network);
    let fetch = |host: &str, port| sandbox.bash(&get(&sandbox, &format!("http://{host}:{port}/")));
    assert_eq!(
        fetch("files.example.com", port),
        format!("hello files.example.com:{port}\n")
    );

    let text = fetch("other.example.com", port);
    let fix = format!(
        "`sandboxctl update {} --allow-host other.example.com:{port}`",
        sandbox.id
    );
    assert!(
        text.contains(&format!(
            "[Network: other.example.com:{port} is not an allowed host"
        )) && text.contains(&fix),
        "{text}"
    );
    assert!(
        fetch("files.example.com", closed).contains("files.example.com is not a public address")
    );
    assert_eq!(sandbox.bash("echo next"), "next\n");

    for port in [port, closed] {
        let direct = format!(
            "unset http_proxy HTTP_PROXY; {}",
            get(&sandbox, &format!("http://127.0.0.1:{port}/"))
        );
        assert_ne!(
            sandbox.call("bash", json!({"command": direct}))["data"]["exit_code"],
            0
        );
    }
    assert_eq!(
        sandbox.sh("tail -n +2 /proc/net/route").is_empty(),
        target != Target::Kubernetes
    );
    blocked.check();
    let expected = [
        ("files", port, "ok"),
        ("other", port, "denied"),
        ("files", closed, "denied"),
    ];
    assert_eq!(
        recorded(&sandbox, "connect"),
        expected.map(|(name, port, status)| format!("GET {name}.example.com:{port} {status}"))
    );
}

fn the_way_out_comes_back_after_a_crash(target: Target) {
    let port = hello();
    let sandbox = sandbox(
        target,
        target.rig(),
        &format!("allow_private = ['files.example.com:{port}']"),
    );
    let command = get(&sandbox, &format!("http://files.example.com:{port}/"));
    let proxy = sandbox.sh("echo $http_proxy");
    host::kill(sandbox.rig.controller_pid());
    assert!(sandbox.sh(&command).starts_with("hello"));
    assert_eq!(sandbox.sh("echo $http_proxy"), proxy);
    host::kill_daemon(&sandbox);
    eventually("it has stopped", || {
        target == Target::Kubernetes || sandbox.facts()["state"] == "stopped"
    });
    assert!(sandbox.sh(&command).starts_with("hello"));
}

#[test]
fn there_is_no_way_out_until_a_host_is_allowed_and_then_at_once() {
    // The upstream proxy stands for the public internet.
    let rig = Rig::default();
    let first = hello();
    let second = hello();
    let sandbox = sandbox(
        Target::Local,
        rig,
        &format!("upstream_proxy = 'http://{}'", loopback::proxy(|_| None)),
    );
    let allow = |host: &str| {
        sandbox
            .rig
            .run(&["update", &sandbox.id, "--allow-host", host])
    };
    let fetch = |port| get(&sandbox, &format!("http://far.example.com:{port}/"));
    assert!(!sandbox.sh("env").to_lowercase().contains("proxy"));
    allow(&format!("far.example.com:{first}")).ok();
    assert!(sandbox.bash(&fetch(first)).starts_with("hello"));

    let waiting = sandbox
        .call("bash", json!({"command": format!("until {}; do sleep 0.05; done", fetch(second)), "background": true}));
    eventually("it is refused", || {
        recorded(&sandbox, "connect")
            .last()
            .unwrap()
            .ends_with("denied")
    });
    allow(&format!("*.example.com:{second}")).ok();
    let read =
        json!({"action": "read", "process_id": waiting["data"]["process_id"], "wait_ms": 60_000});
    assert!(sandbox.text("process", read).starts_with("hello"));

    allow("https://example.com/").refused(2, &["no scheme"]);
    sandbox.rig.run(&["stop"]).ok();
    assert_eq!(
        sandbox.facts()["allow_hosts"],
        json!([
            format!("far.example.com:{first}"),
            format!("*.example.com:{second}")
        ])
    );
    let ran = sandbox.rig.run(&[
        "run",
        "--allow-host",
        &format!("far.example.com:{first}"),
        "--",
        "sh",
        "-c",
        &fetch(first),
    ]);
    assert!(ran.ok().starts_with("hello"));
}

#[test]
fn a_client_that_ignores_no_proxy_reaches_its_own_localhost_and_not_the_hosts() {
    let hosts_own = Untouched::default();
    let port = hosts_own.port();
    let sandbox = sandbox(Target::Local, Rig::default(), "allow = ['*']");
    let fetch = |host: &str| sandbox.bash(&format!("busybox wget -qO- http://{host}:{port}/page"));
    assert!(fetch("localhost").contains(&format!("nothing listens on port {port}")));
    sandbox.bash(&format!(
        "echo mine >page; busybox httpd -p 127.0.0.1:{port}"
    ));
    for host in ["localhost", "127.0.0.1"] {
        assert!(fetch(host).starts_with("mine\n"), "{host}");
    }
    hosts_own.check();
}

#[test]
fn a_listed_host_has_ports_80_and_443_and_never_opens_the_hosts_loopback() {
    let blocked = Untouched::default();
    let port = blocked.port();
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow = ['files.example.com', 'localhost:{port}', '127.0.0.1:{port}']"),
    );
    for tunnel in ["", "--proxytunnel"] {
        let fetch = |host: &str| {
            sandbox.bash(&format!(
                "curl --silent --fail --noproxy '' {tunnel} http://{host}:{port}/"
            ))
        };
        assert!(
            fetch("files.example.com").contains(&format!("--allow-host files.example.com:{port}`"))
        );
        for host in ["localhost", "127.0.0.1"] {
            assert!(fetch(host).contains("is not a public address"), "{host}");
        }
    }
    sandbox
        .exec(&[], &["curl", "-s", "https://other.example.com/"])
        .refused(56, &["note: other.example.com is not an allowed host"]);
    blocked.check();
}

#[test]
fn a_tunnel_carries_every_byte_both_ways_and_each_end_of_file() {
    let port = loopback::listen(|mut stream| {
        let mut all = Vec::new();
        stream
            .read_to_end(&mut all)
            .and_then(|_| stream.write_all(&all))
            .and_then(|()| stream.shutdown(Shutdown::Write))
            .unwrap();
    })
    .port();
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow_private = ['files.example.com:{port}']"),
    );
    let script = format!(
        r#"
import concurrent.futures, os, random, socket
def echoes(size):
    data = random.Random(size).randbytes(size)
    with socket.create_connection(("127.0.0.1", int(os.environ["https_proxy"].rsplit(":", 1)[1]))) as stream:
        stream.sendall(b"CONNECT files.example.com:{port} HTTP/1.1\r\n\r\n")
        answer = stream.makefile("rb")
        while answer.readline().strip():
            pass
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        return answer.read() == data
print(sum(concurrent.futures.ThreadPoolExecutor(300).map(echoes, [30_000_000, *range(0, 299_000, 1000)])))"#
    );
    assert_eq!(sandbox.exec(&[], &["python3", "-c", &script]).ok(), "300\n");
    eventually("each is on record", || {
        recorded(&sandbox, "connect")
            .iter()
            .all(|entry| entry.ends_with(" ok"))
    });
    assert!(
        sandbox
            .rig
            .run(&["log", "--json"])
            .ok()
            .contains("30000000 bytes out, 30000000 in")
    );
}

#[test]
fn downloads_that_nobody_reads_cost_little_hold_up_no_call_and_end_with_the_sandbox() {
    let open = Arc::new(AtomicUsize::new(0));
    let counted = open.clone();
    let port = loopback::listen(move |mut stream| {
        loopback::read_request(&mut stream);
        counted.fetch_add(1, Ordering::SeqCst);
        stream.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
        while stream.write_all(&[b'a'; 65_536]).is_ok() {}
        counted.fetch_sub(1, Ordering::SeqCst);
    })
    .port();
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow_private = ['files.example.com:{port}']"),
    );
    sandbox.bash(&format!(
        "for way in -s -s -s -s -sp -sp -sp -sp; do curl $way http://files.example.com:{port} | sleep 600 & done"
    ));
    eventually("all have begun", || open.load(Ordering::SeqCst) == 8);
    assert_eq!(
        sandbox
            .exec(&[], &["head", "-c", "100000000", "/dev/zero"])
            .bytes
            .len(),
        100_000_000
    );
    assert!(host::memory_kib(host::daemon_pid(&sandbox), "VmHWM") < 48 * 1024);
    assert!(host::peak_data_kib(sandbox.rig.controller_pid()) < 64 * 1024);
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    eventually("all have ended", || open.load(Ordering::SeqCst) == 0);
}

#[test]
fn a_program_that_hangs_up_ends_its_download() {
    let (ended, ends) = std::sync::mpsc::channel();
    let port = loopback::listen(move |mut stream| {
        loopback::read_request(&mut stream);
        stream.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
        while stream.write_all(&[b'a'; 4096]).is_ok() {}
        ended.send(()).unwrap();
    })
    .port();
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow_private = ['files.example.com:{port}']"),
    );
    for way in ["-s", "-sp"] {
        assert_eq!(
            sandbox.sh(&format!(
                "curl {way} http://files.example.com:{port} | head -c 3"
            )),
            "aaa"
        );
        eventually("the server is let go", || ends.try_recv().is_ok());
    }
}

#[test]
fn a_download_that_breaks_is_not_taken_for_whole() {
    // Only the end of the connection tells where this body ends. A socket that is closed unread is reset.
    let port = loopback::listen(|mut stream| {
        stream
            .read_exact(&mut [0])
            .and_then(|()| stream.write_all(b"HTTP/1.0 200 -\r\n\r\nhalf"))
            .unwrap();
    })
    .port();
    let sandbox = sandbox(
        Target::Local,
        Rig::default(),
        &format!("allow_private = ['files.example.com:{port}']"),
    );
    for way in ["--http1.1", "--http1.0", "--proxytunnel"] {
        let ran = sandbox.exec(
            &[],
            &[
                "curl",
                "--fail",
                way,
                &format!("http://files.example.com:{port}/"),
            ],
        );
        assert_ne!(ran.code, 0, "{way}");
    }
}

#[test]
fn a_companys_proxy_carries_the_traffic_and_its_password_stays_on_the_host() {
    const CREDENTIAL: &str = "me:made-up-password";
    let rig = Rig::default();
    let authority = Authority::default();
    let plain = hello();
    let secure = authority
        .https(|_| Response::new(200, "text/plain", "secure\n"))
        .port();
    let proxy = loopback::proxy(|request| {
        let status = match request.header("proxy-authorization") {
            _ if request.path.contains("banned") => 403,
            _ if request.method == "trace" => 200,
            given if given == format!("Basic {}", BASE64_STANDARD.encode(CREDENTIAL)) => {
                return None;
            }
            _ => 407,
        };
        Some(Response::new(status, "text/plain", request.headers.clone()))
    });
    rig.run_with_input(&["secret", "set", "PROXY"], CREDENTIAL.as_bytes())
        .ok();
    let network = format!(
        "allow = ['*:{plain}', '*:{secure}']\nupstream_proxy = 'http://{proxy}'\nupstream_proxy_auth.secret = 'PROXY'\nca_file = '{}'",
        authority.file(&rig).display()
    );
    let sandbox = sandbox(Target::Local, rig, &network);
    assert!(
        sandbox
            .bash(&format!("curl -s http://far.example.com:{plain}"))
            .starts_with("hello")
    );
    assert_eq!(
        sandbox.bash(&format!("curl -s https://far.example.com:{secure}")),
        "secure\n"
    );
    assert!(
        sandbox
            .bash(&format!("curl -s https://banned.example.com:{secure}"))
            .contains(&format!(
                "banned.example.com:{secure}: the upstream proxy refused"
            ))
    );
    let script = format!(
        "curl -si http://banned.example.com:{plain}; curl -siX trace http://far.example.com:{plain}; env; cat $SSL_CERT_FILE"
    );
    sandbox.sh(&format!("({script}) >seen"));
    let seen = String::from_utf8(sandbox.get("seen")).unwrap();
    assert!(seen.contains("Basic ***") && seen.contains("BEGIN CERTIFICATE"));
    assert!(
        ![
            "made-up",
            &BASE64_STANDARD.encode(CREDENTIAL)[..20],
            "PRIVATE KEY"
        ]
        .iter()
        .any(|part| seen.contains(part))
    );
}
