//! Command output is cleaned, trimmed, stored and paged.

use std::io::Read;

use sandboxd_tests::{Target, eventually, host};
use serde_json::json;

with_a_shell!(
    bytes_cross_as_they_are_and_only_display_is_lossy,
    of_a_redrawn_line_the_last_frame_is_left,
    a_long_line_is_trimmed_on_characters_and_pages_back_whole,
    a_reader_that_stops_costs_no_memory,
);

fn bytes_cross_as_they_are_and_only_display_is_lossy(target: Target) {
    let sandbox = target.sandbox();
    let script = r"printf 'one\377\000\376two\n'";
    assert_eq!(
        sandbox.exec(&[], &["sh", "-c", script]).bytes,
        b"one\xff\0\xfetwo\n"
    );
    assert_eq!(sandbox.bash(script), "one\u{fffd}\0\u{fffd}two\n");
    assert_eq!(sandbox.bash("echo next"), "next\n");
}

fn of_a_redrawn_line_the_last_frame_is_left(target: Target) {
    let script = r"for n in $(seq 5000); do printf '\r\033[32mframe %s\033[0m' $n; done
                   printf '\033[3'; sleep 0.05; printf '1m!\n'; printf 'kept\r\n'";
    assert_eq!(target.sandbox().bash(script), "frame 5000!\nkept\n");
}

fn a_long_line_is_trimmed_on_characters_and_pages_back_whole(target: Target) {
    let sandbox = target.sandbox();
    let line = format!("{}\n", "€".repeat(70_000));
    sandbox.put(&[("line", &line)]);
    let result = sandbox.call("bash", json!({"command": "cat line"}));
    let text = result["text"].as_str().unwrap();
    assert!(result["truncated"] == true && text.len() <= 30_000 && !text.contains('\u{fffd}'));
    let [head, marker, tail, ..] = text.split('\n').collect::<Vec<_>>()[..] else {
        panic!("{text}")
    };
    assert!(head.len() > 10_000 && tail.len() > 10_000);
    assert!(
        marker.contains(&format!(
            r#"read_tool_result {{"call_id": {}, "offset": {}}}"#,
            result["call_id"],
            head.len()
        )),
        "{marker}"
    );
    assert!(sandbox.whole_output(&result) == line);
}

fn a_reader_that_stops_costs_no_memory(target: Target) {
    let sandbox = target.sandbox();
    let mut exec = sandbox
        .rig
        .command(&["exec", "--timeout", "4s", &sandbox.id, "--", "yes", "flood"])
        .spawn()
        .unwrap();
    let mut flood = exec.stdout.take().unwrap();
    flood.read_exact(&mut [0; 6]).unwrap();
    eventually("the timeout has ended it all the same", || {
        !sandbox.processes().contains("yes flood")
    });
    for process in [
        sandbox.rig.controller_pid(),
        host::daemon_pid(&sandbox),
        exec.id() as i32,
    ] {
        assert!(host::memory_kib(process, "RssAnon") < 32 * 1024);
    }
    std::io::copy(&mut flood, &mut std::io::sink()).unwrap();
    assert_eq!(exec.wait().unwrap().code(), Some(124));
}

mod two_gigabytes_keep_their_true_head_and_tail_in_flat_memory {
    use super::*;

    fn check(target: Target) {
        let sandbox = target.sandbox();
        let script = "echo first; yes 123456789012345678901234567890123456789 | head -c 2000000000; echo last";
        let result = sandbox.call("bash", json!({"command": script, "timeout_ms": 900_000}));
        let text = result["text"].as_str().unwrap();
        assert!(
            text.starts_with("first\n123")
                && text.contains("789\nlast\n")
                && text.contains("of 2000000011 bytes")
        );
        let dropped = result["data"]["dropped_bytes"].as_u64().unwrap();
        let stored = sandbox.call("read_tool_result", json!({"call_id": result["call_id"]}))["data"]["total_bytes"]
            .as_u64()
            .unwrap();
        let marker = format!("\n[{dropped} bytes were dropped here]\n").len() as u64;
        assert!(stored <= 1 << 30 && stored - marker + dropped == 2_000_000_011);
        let end = sandbox.call(
            "read_tool_result",
            json!({"call_id": result["call_id"], "offset": stored - 9}),
        );
        assert_eq!(end["data"]["content"], "789\nlast\n");
        for process in [sandbox.rig.controller_pid(), host::daemon_pid(&sandbox)] {
            assert!(host::peak_data_kib(process) < 48 * 1024);
        }
    }

    macro_rules! on {
        ($($name:ident = $target:ident),*) => {$(
            #[test]
            #[ignore = "run by tests/run"]
            fn $name() {
                check(Target::$target);
            }
        )*};
    }

    on!(
        local = Local,
        local_user_as_root = LocalAsUser,
        docker_debian = Debian,
        docker_busybox = Busybox,
        docker_read_only = ReadOnly,
        docker_relay = Relay,
        kubernetes = Kubernetes
    );
}
