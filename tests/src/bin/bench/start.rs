//! New sandboxes, the command line, and a daemon at rest.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use sandboxd_tests::{Api, Rig, Sandbox, Target, host, image};

use crate::{
    compare, direct,
    figures::{heading, verdict},
    report_memory, succeed, timed,
};

const BWRAP: &str = "--unshare-all --die-with-parent --new-session --ro-bind /usr /usr --symlink usr/bin /bin \
    --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp true";
const REST: Duration = Duration::from_secs(20);

pub(crate) fn measure() {
    heading("Starting, and at rest");
    let sandbox = Target::Local.sandbox();
    let rig = &sandbox.rig;
    let api = Api::connect(rig);
    let first_result = || {
        let mut id = String::new();
        let took = timed(|| {
            id = api.create();
            succeed(&api, &id, "true");
        });
        api.remove(id);
        // The kernel takes namespaces down in its own time, and would do so during the next turn.
        thread::sleep(Duration::from_millis(30));
        took
    };
    let bwrap = || {
        let took = direct(
            Command::new("bwrap")
                .args(BWRAP.split(' '))
                .env_clear()
                .env("PATH", "/usr/bin"),
        );
        thread::sleep(Duration::from_millis(30));
        took
    };
    compare(
        "`local` sandbox to first result; `bwrap true`",
        Some(1.5),
        300,
        first_result,
        bwrap,
    );
    ahead_of_time();

    let image = image("debian");
    rig.configure(&format!("profile.default.sandbox.image = '{image}'"));
    let run = || direct(Command::new("docker").args(["run", "--rm", "--entrypoint=true", &image]));
    compare(
        "Docker, cold, to first result; `docker run --rm true`",
        Some(0.5),
        40,
        first_result,
        run,
    );
    let with_removal = || {
        timed(|| {
            let id = api.create();
            succeed(&api, &id, "true");
            api.remove(id);
        })
    };
    let offline = || {
        direct(Command::new("docker").args([
            "run",
            "--rm",
            "--network=none",
            "--entrypoint=true",
            &image,
        ]))
    };
    compare(
        "The same with its removal; the same with `--network none`",
        None,
        20,
        with_removal,
        offline,
    );
    cli(rig, &api.create());
    at_rest(&sandbox, &api);
}

/// What the daemon could gain with a shell that waits for its script.
fn ahead_of_time() {
    let bash = |script: &str| {
        let mut bash = Command::new("/bin/bash");
        bash.args(["-c", script])
            .env_clear()
            .env("LANG", "C.UTF-8")
            .stdout(Stdio::piped());
        bash
    };
    let waiting = || {
        let mut shell = bash(r#"read -rd '' script; eval "$script""#)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        thread::sleep(Duration::from_millis(10));
        timed(|| {
            shell.stdin.take().unwrap().write_all(b"true").unwrap();
            assert!(shell.wait_with_output().unwrap().status.success());
        })
    };
    let fresh = || {
        thread::sleep(Duration::from_millis(10));
        direct(&mut bash("true"))
    };
    compare(
        "With no sandbox, a bash that waits for its script; `bash -c true`",
        None,
        300,
        waiting,
        fresh,
    );
}

fn cli(rig: &Rig, id: &str) {
    let docker =
        || direct(Command::new("docker").args(["exec", &format!("sandboxctl-{id}"), "true"]));
    compare(
        "`sandboxctl exec true`, whole process; `docker exec`",
        Some(0.1),
        100,
        || direct(&mut rig.command(&["exec", id, "true"])),
        docker,
    );
}

fn at_rest(sandbox: &Sandbox, api: &Api) {
    succeed(api, &sandbox.id, "true");
    let daemon = host::daemon_pid(sandbox);
    thread::sleep(Duration::from_secs(3));
    let children = fs::read_to_string(format!("/proc/{daemon}/task/{daemon}/children")).unwrap();
    let helpers = Vec::from_iter(
        children
            .split_whitespace()
            .map(|pid| pid.parse::<i32>().unwrap()),
    );
    // The helpers run the daemon's own file, so only their private pages are more.
    let more: u64 = helpers
        .iter()
        .map(|pid| host::memory_kib(*pid, "RssAnon"))
        .sum();
    report_memory(
        "Idle daemon with its helpers, resident",
        host::memory_kib(daemon, "VmRSS") + more,
        5,
    );
    let switches = || {
        helpers
            .iter()
            .chain([&daemon])
            .map(|pid| host::switches(*pid))
            .sum::<u64>()
    };
    let before = switches();
    thread::sleep(REST);
    let wakes = switches() - before;
    println!(
        "| Their wake-ups in {} s | {wakes} | | | {} |",
        REST.as_secs(),
        verdict(0, wakes == 0)
    );
}
