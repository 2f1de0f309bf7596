//! A large download through each way out of a sandbox, calls beside it, and small round trips.

use std::{io::Write, process::Command, time::Duration};

use sandboxd_tests::{Api, Ran, Rig, Target, host, loopback};
use serde_json::json;

use crate::{
    compare, direct,
    figures::{Times, turns, verdict},
    report_memory, succeed, timed,
};

const BYTES: usize = 1_000_000_000;

pub(crate) fn measure() {
    crate::figures::heading("Network");
    let server = loopback::listen(|mut stream| {
        loopback::read_request(&mut stream);
        let piece = "0123456789 a line of a large download..\n".repeat(6250);
        write!(
            stream,
            "HTTP/1.1 200 -\r\nContent-Length: {BYTES}\r\nConnection: close\r\n\r\n"
        )
        .unwrap();
        let _ = (0..BYTES / piece.len()).try_for_each(|_| stream.write_all(piece.as_bytes()));
    });
    let rig = Rig::default();
    let url = format!("http://files.example.com:{}", server.port());
    rig.run_with_input(
        &["secret", "set", "KEY"],
        b"made-up-key-of-a-usual-length-0123",
    )
    .ok();
    rig.configure(&format!(
        "[profile.default.network]\nhosts = {{ 'files.example.com' = '127.0.0.1' }}\nallow_private = ['{}']\n\
         routes.files = {{ url = '{url}', headers.Authorization.secret = 'KEY' }}",
        url.trim_start_matches("http://")
    ));
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let rig = &sandbox.rig;
    let api = Api::connect(rig);
    let download = |target: &str| {
        format!("[ $(curl -sf -o /dev/null -w '%{{size_download}}' {target}) = {BYTES} ]")
    };
    let plain = download(&format!("http://{server}"));
    for (way, target) in [
        ("plain TCP", format!("--noproxy '*' {url}")),
        ("a CONNECT tunnel", format!("-p {url}")),
        ("the HTTP proxy", url.clone()),
        ("a route", "$SANDBOX_ROUTE_FILES".into()),
    ] {
        let mut times = Vec::new();
        let ours = || {
            times.push(timed(|| succeed(&api, &sandbox.id, &download(&target))));
            times[times.len() - 1]
        };
        compare(
            &format!("1 GB through {way}; curl on the host"),
            None,
            7,
            ours,
            || direct(rig.program("sh").args(["-c", &plain])),
        );
        times.sort();
        let rate = BYTES as f64 / 1e6 / times[times.len() / 2].as_secs_f64();
        println!(
            "| The same, as a rate | {rate:.0} MB/s | | | 300 MB/s | {} |",
            if rate >= 300.0 { "yes" } else { "no" }
        );
    }

    compare(
        "1 GB as plain TCP; through a CONNECT tunnel",
        Some(1.25),
        7,
        || {
            timed(|| {
                succeed(
                    &api,
                    &sandbox.id,
                    &download(&format!("--noproxy '*' {url}")),
                )
            })
        },
        || timed(|| succeed(&api, &sandbox.id, &download(&format!("-p {url}")))),
    );
    measure_round_trips();

    let calls = || {
        Times::of(
            (0..1000)
                .map(|_| timed(|| succeed(&api, &sandbox.id, "true")))
                .collect(),
        )
    };
    let quiet = calls();
    let forever = json!({"command": format!("while {}; do :; done", download(&format!("-p {url}"))), "background": true});
    let id = sandbox.call("bash", forever)["data"]["process_id"].clone();
    let busy = calls();
    assert_eq!(
        sandbox.call("process", json!({"action": "read", "process_id": id}))["data"]["running"],
        true
    );
    println!(
        "| A `bash` call during a download; with none | {busy} | {quiet} | {:.2}× | | |",
        busy.p50 / quiet.p50
    );
    report_memory(
        "Peak of the daemon, after the downloads",
        host::memory_kib(host::daemon_pid(&sandbox), "VmHWM"),
        32,
    );
    report_memory(
        "Peak of the controller, after the downloads",
        host::memory_kib(rig.controller_pid(), "VmHWM"),
        64,
    );
}

/// Sends back what it gets, on the port that it prints.
const ECHO_SERVER: &str = "
import socket
server = socket.create_server(('', 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as client:
        while data := client.recv(100):
            client.sendall(data)";

/// Prints the median seconds of 2,000 exchanges of 100 bytes on one connection, as a database client makes them.
const ECHO_CLIENT: &str = "
import socket, statistics, sys, time
server = socket.create_connection(sys.argv[1:])
def exchange():
    start = time.perf_counter()
    server.sendall(bytes(100))
    server.recv(100)
    return time.perf_counter() - start
print(statistics.median(exchange() for _ in range(2000)))";

fn measure_round_trips() {
    let on_host = loopback::listen(|mut stream| {
        let _ = std::io::copy(&mut stream.try_clone().unwrap(), &mut stream);
    });
    let host_port = on_host.port().to_string();
    let allowed = format!("host.sandbox.internal:{host_port}");
    let app = Target::Local.sandbox_in(
        Rig::default(),
        &["--group", "pair", "--allow-private", &allowed],
    );
    let rig = &app.rig;
    rig.run(&["create", "--group", "pair", "--name", "db"]).ok();
    let serve = r#"python3 -c "$0" >port & until [ -s port ]; do sleep 0.01; done; cat port"#;
    let peer_port = rig
        .run(&["exec", "db", "--", "sh", "-c", serve, ECHO_SERVER])
        .ok();

    let clients = [
        ["127.0.0.1", &host_port],
        ["host.sandbox.internal", &host_port],
        ["db", peer_port.trim()],
    ];
    let times = turns(clients.len(), 7, |index| {
        let argv = [&["python3", "-c", ECHO_CLIENT][..], &clients[index]].concat();
        let ran = match index {
            0 => Ran::from(Command::new(argv[0]).args(&argv[1..]).output().unwrap()),
            _ => app.exec(&[], &argv),
        };
        Duration::from_secs_f64(ran.ok().trim().parse().unwrap())
    });
    let floor = times[0].p50;
    for (server, time) in ["an allowed host", "a sandbox of the group"]
        .iter()
        .zip(&times[1..])
    {
        let added = time.p50 - floor;
        println!(
            "| A round trip to {server}; on the host's loopback | {:.3} ms | {floor:.3} ms | +{added:.3} ms | {} |",
            time.p50,
            verdict("+0.3 ms", added < 0.3)
        );
    }
}
