//! A sandbox can reach neither another sandbox nor anything that the test planted on the host.

use std::{
    io::ErrorKind,
    net::TcpListener,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

use sandboxd_tests::{Sandbox, Target, eventually};
use serde_json::json;

with_a_shell!(
    nothing_planted_on_the_host_is_in_reach,
    one_sandbox_cannot_reach_another,
    a_command_has_no_way_to_more_privilege
);

fn connects(sandbox: &Sandbox, port: u16) -> bool {
    let busybox = format!("echo | nc 127.0.0.1 {port}");
    let bash = format!("echo >/dev/tcp/127.0.0.1/{port}");
    sandbox.call(
        "bash",
        json!({"command": if sandbox.target == Target::Busybox { busybox } else { bash }}),
    )["data"]["exit_code"]
        == 0
}

fn nothing_planted_on_the_host_is_in_reach(target: Target) {
    let mut rig = target.rig();
    let marker = format!("planted-{}", rig.root.file_name().unwrap().display());
    rig.env.push(("PLANTED_TOKEN", marker.clone().into()));
    let files = [
        rig.root.join("user/key"),
        rig.home().join("key"),
        rig.root.join("key"),
    ];
    for file in &files {
        std::fs::write(file, &marker).unwrap();
    }
    let mut process = rig
        .program("sh")
        .args(["-c", "read line", &marker])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let _abstract =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&marker).unwrap()).unwrap();
    // An explicit `serve` has the whole environment, and a descriptor that its parent left open.
    let mut serve = rig.program("sh");
    let mut controller = serve
        .args(["-c", "exec \"$0\" serve 7<key 2>/dev/null"])
        .arg(&rig.binary)
        .spawn()
        .unwrap();
    eventually("the controller serves", || rig.run(&["status"]).code == 0);
    let sandbox = target.sandbox_in(rig, &["--mode", "allow_all"]);

    for file in &files {
        for path in [
            file.display().to_string(),
            format!("/proc/1/root{}", file.display()),
            format!("/../..{}", file.display()),
        ] {
            assert_eq!(
                sandbox.call("read", json!({"path": path}))["status"],
                "error",
                "{path}"
            );
            assert_ne!(sandbox.exec(&[], &["cat", &path]).code, 0, "{path}");
        }
    }
    let seen =
        sandbox.sh("cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/net/unix 2>/dev/null; env");
    assert!(seen.contains("PATH=") && seen.contains("supervise") && !seen.contains(&marker));
    assert_eq!(sandbox.sh("ls /proc/self/fd"), "0\n1\n2\n3\n");
    assert_eq!(
        sandbox.call("read", json!({"path": "/proc/1/fd/7"}))["text"]
            .as_str()
            .map(|text| text.contains(&marker)),
        Some(false)
    );
    assert!(!connects(&sandbox, listener.local_addr().unwrap().port()));
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    // A pod has an address, and a policy stands in for the missing route.
    let routes = sandbox
        .sh("tail -n +2 /proc/net/route; grep -v ' lo$' /proc/net/if_inet6 2>/dev/null || :");
    assert_eq!(routes.is_empty(), target != Target::Kubernetes);

    process.kill().and_then(|()| process.wait()).unwrap();
    drop(sandbox);
    assert!(controller.wait().unwrap().success());
}

fn one_sandbox_cannot_reach_another(target: Target) {
    let mut sandbox = target.sandbox();
    sandbox.sh("for place in . ~ /tmp /dev/shm; do echo secret >$place/of-the-first; done");
    let perl = "perl -MSocket -e 'socket S, AF_INET, SOCK_STREAM, 0; bind S, pack_sockaddr_in 80, INADDR_ANY; listen S, 9; sleep' of-the-first";
    let server = if target == Target::Busybox {
        "nc -ll -p 80 -e true of-the-first"
    } else {
        perl
    };
    sandbox.call("bash", json!({"command": server, "background": true}));
    eventually("the first sandbox reaches its own server", || {
        connects(&sandbox, 80)
    });
    let output = sandbox.call("bash", json!({"command": "echo secret"}));

    sandbox.id = target
        .run(&sandbox.rig, "create", &["--mode", "allow_all"])
        .ok()
        .trim()
        .into();
    assert!(!connects(&sandbox, 80));
    assert!(!sandbox.processes().contains("of-the-first"));
    assert!(
        !sandbox
            .sh("ls -A . ~ /tmp /dev/shm /.sandboxd")
            .contains("of-the-first")
    );
    sandbox.failure(
        "read_tool_result",
        json!({"call_id": output["call_id"]}),
        "not_found",
    );
}

fn a_command_has_no_way_to_more_privilege(target: Target) {
    let sandbox = target.sandbox();
    let status = sandbox.sh("cat /proc/self/status /proc/self/oom_score_adj");
    assert!(
        status.contains("NoNewPrivs:\t1")
            && status.contains("Seccomp:\t2")
            && status.ends_with("\n1000\n"),
        "{status}"
    );
    let capabilities = match target {
        Target::Local | Target::LocalAsUser | Target::Kubernetes => 0,
        Target::LocalImage(_) => 0x4fb,
        _ => 0x4eb,
    };
    for expected in [
        format!("CapBnd:\t{capabilities:016x}"),
        format!("CapInh:\t{:016x}", 0),
    ] {
        assert!(status.contains(&expected), "{status}");
    }
    for attempt in [
        "unshare -U true",
        "mount -t tmpfs none /tmp",
        "cat /proc/1/environ",
        "true </dev/tty",
    ] {
        let ran = sandbox.exec(&[], &["sh", "-c", attempt]);
        assert!(ran.code != 0 && ran.code != 127, "{attempt}: {ran:?}");
    }
    if target != Target::Relay {
        let beside_the_daemon = if target == Target::Kubernetes {
            "/.sandboxd/bin/new"
        } else {
            "/.sandboxd/new"
        };
        assert_ne!(sandbox.exec(&[], &["touch", beside_the_daemon]).code, 0);
    }
}
