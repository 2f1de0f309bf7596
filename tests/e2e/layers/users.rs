//! Root and the other users of an image.

use std::fs;

use sandboxd_tests::{Sandbox, Target, UserMode, eventually, host};
use serde_json::json;

in_each_user_mode!(
    inspect_and_doctor_name_the_user_mode,
    root_is_never_the_hosts_root,
    root_can_neither_kill_nor_replace_the_daemon,
    users_are_real_or_emulated,
    root_adds_host_names_that_outlast_a_snapshot,
    switching_users_does_not_escape_the_process_limit,
);

fn inspect_and_doctor_name_the_user_mode(target: Target) {
    let expected = match target {
        Target::LocalImage(UserMode::Reserved) => "reserved",
        Target::LocalImage(UserMode::Subuid) => "subuid",
        _ => "emulated",
    };
    let sandbox = target.sandbox();
    assert_eq!(sandbox.facts()["user_mode"], expected);
    let report = sandbox.rig.run(&["doctor"]).ok();
    assert!(
        report.contains(&format!("(user mode: {expected})")),
        "{report}"
    );
}

fn root_is_never_the_hosts_root(target: Target) {
    let sandbox = target.sandbox();
    assert_eq!(sandbox.sh("id -u"), "0\n");
    for map in ["uid_map", "gid_map"] {
        // Read from the host, a map shows the host's IDs.
        let map =
            fs::read_to_string(format!("/proc/{}/{map}", host::daemon_pid(&sandbox))).unwrap();
        let mut first_host_ids = map
            .lines()
            .map(|line| line.split_whitespace().nth(1).unwrap());
        assert!(
            !map.is_empty() && first_host_ids.all(|id| id != "0"),
            "{map}"
        );
    }
    for attempt in [
        "echo 1 >/proc/sys/kernel/sysrq",
        "echo x >/proc/sys/kernel/core_pattern",
        "chmod 600 /dev/null",
        "touch /sys/devices/system/cpu/online",
        "mknod /disk b 7 0; test -b /disk",
    ] {
        assert_ne!(
            sandbox.exec(&[], &["sh", "-c", attempt]).code,
            0,
            "{attempt}"
        );
    }
}

fn root_can_neither_kill_nor_replace_the_daemon(target: Target) {
    check_daemon_is_protected(&target.sandbox());
    let rig = target.rig();
    let directory = rig.directory::<&str>(&[]);
    let mount = ["--mount", directory.to_str().unwrap()];
    check_daemon_is_protected(&target.sandbox_in(rig, &mount));
}

fn check_daemon_is_protected(sandbox: &Sandbox) {
    let daemon = host::daemon_pid(sandbox);
    sandbox.sh("for signal in $(seq 64); do for thread in $(ls /proc/1/task); do kill -$signal $thread; done; done");
    for attempt in [
        "prlimit --pid 1 --cpu=0:0",
        "prlimit --pid $(ls /proc/1/task | tail -n 1) --nofile=0:0",
        "echo >>/.sandboxd/sandboxd",
        "mv /.sandboxd /elsewhere",
        "umount /.sandboxd",
        "head -c 1 /proc/1/mem",
        "ls /proc/1/fd/0/",
        "echo >>/proc/$PPID/exe",
    ] {
        assert_ne!(
            sandbox.exec(&[], &["sh", "-c", attempt]).code,
            0,
            "{attempt}"
        );
    }
    assert_eq!(
        sandbox.sh("prlimit --pid $$ --nofile=99:99; ulimit -n"),
        "99\n"
    );
    assert_eq!(host::daemon_pid(sandbox), daemon);
}

fn users_are_real_or_emulated(target: Target) {
    let sandbox = target.sandbox();
    let script = "useradd --uid 2000 new; touch /owned; chown new:100 /owned
        stat -c %u:%g /owned /home/app; su new -c 'id -u'";
    let is_emulated = target == Target::LocalImage(UserMode::Emulated);
    let expected = if is_emulated {
        "0:0\n0:0\n0\n"
    } else {
        "2000:100\n1234:1234\n2000\n"
    };
    assert_eq!(sandbox.sh(script), expected);
    if is_emulated {
        return;
    }
    let as_app = |script| sandbox.exec(&["--user", "app"], &["sh", "-c", script]);
    as_app("cat /etc/shadow").refused(1, &["Permission denied"]);
    as_app("mkdir -m 700 ~app/private; echo kept >~app/private/file").ok();

    // A fork keeps the owners, whether it shares the files or copies them, and its removal deletes them.
    for background in ["true", "sleep 600 >/dev/null 2>&1 &"] {
        sandbox.bash(&format!("touch /home/app/private/file; {background}"));
        let fork = sandbox
            .rig
            .run(&["fork", &sandbox.id, "--label", "fork=1"])
            .ok();
        let stat = [
            "exec",
            fork.trim(),
            "stat",
            "-c",
            "%U %a",
            "/home/app/private",
        ];
        assert_eq!(sandbox.rig.run(&stat).ok(), "app 700\n");
    }
    sandbox.rig.run(&["rm", "--label", "fork=1"]).ok();
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    eventually("the layers are deleted", || sandbox.rig.layers().is_empty());
}

fn switching_users_does_not_escape_the_process_limit(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--mode", "allow_all", "--pids", "40"]);
    let script = "import os, time
started = 0
for user in range(1000, 1100):
    try:
        if os.fork() == 0:
            os.close(1); os.close(2); os.setuid(user); time.sleep(600)
    except BlockingIOError:
        break
    started += 1
    time.sleep(0.005)
print(started)";
    sandbox.text("write", json!({"path": "spawn.py", "content": script}));
    let started: u32 = sandbox.sh("exec python3 spawn.py").trim().parse().unwrap();
    assert!((10..40).contains(&started), "{started}");
}

fn root_adds_host_names_that_outlast_a_snapshot(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("touch /changed; echo 127.0.0.7 db.example.com >>/etc/hosts");
    let snapshot = sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
    assert!(
        sandbox
            .sh("getent hosts db.example.com")
            .starts_with("127.0.0.7")
    );
    sandbox.sh("echo >/etc/hosts");
    sandbox
        .rig
        .run(&["rollback", &sandbox.id, snapshot.trim()])
        .ok();
    assert!(sandbox.sh("cat /etc/hosts").contains("localhost"));
}
