//! A large download through each way out of a sandbox, and calls beside it.

use std::io::Write;

use sandboxd_tests::{Api, Rig, Target, host, loopback};
use serde_json::json;

use crate::{compare, direct, figures::Times, report_memory, succeed, timed};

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
