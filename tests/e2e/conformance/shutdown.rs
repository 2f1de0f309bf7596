//! A SIGTERM ends a sandbox if it comes from outside, and only then.

use std::process::Command;

use nix::{libc, sys::signal::Signal};
use sandboxd_tests::{Ran, Sandbox, Target, eventually, host};
use serde_json::json;

with_a_shell!(a_sigterm_from_outside_ends_the_commands_and_then_the_daemon);

/// Starts one command that cleans up on SIGTERM, and one that ignores it and has stopped its supervisor.
fn start_commands(sandbox: &Sandbox) {
    for command in [
        "trap 'echo cleaned up >farewell; exit' TERM; touch polite; sleep 4321 & wait",
        "trap '' TERM; kill -STOP $PPID; touch stubborn; sleep 4321",
    ] {
        sandbox.text("bash", json!({"command": command, "background": true}));
    }
    eventually("both have set their traps", || {
        sandbox.exec(&[], &["ls", "polite", "stubborn"]).code == 0
    });
}

fn a_sigterm_from_outside_ends_the_commands_and_then_the_daemon(target: Target) {
    let sandbox = target.sandbox();
    let daemon = host::daemon_pid(&sandbox);
    start_commands(&sandbox);
    sandbox.rig.run(&["pause", &sandbox.id]).ok();

    host::signal(daemon, Signal::SIGTERM);

    eventually("the daemon has ended", || !host::is_alive(daemon));
    eventually("the sandbox resumes", || {
        sandbox.rig.run(&["resume", &sandbox.id]).code == 0
    });
    eventually("it starts again with what the command wrote", || {
        sandbox.exec(&[], &["cat", "farewell"]).stdout == "cleaned up\n"
    });
}

#[test]
fn a_call_that_a_shutdown_cuts_off_is_not_reported_as_the_commands_own_end() {
    let sandbox = Target::Local.sandbox();
    let daemon = host::daemon_pid(&sandbox);
    let command = json!({"command": "touch started; sleep 4321"});
    std::thread::scope(|scope| {
        scope.spawn(|| sandbox.failure("bash", command, "outcome_unknown"));
        scope.spawn(|| {
            let ran = sandbox.exec(&["--json"], &["sh", "-c", "touch executed; sleep 4321"]);
            let printed = ran.stdout + &ran.stderr;
            assert!(printed.contains("outcome_unknown"), "{printed}");
        });
        eventually("both commands run", || {
            sandbox.exec(&[], &["ls", "started", "executed"]).code == 0
        });
        host::signal(daemon, Signal::SIGTERM);
    });
}

#[test]
fn a_sigterm_ends_a_daemon_that_has_no_controller() {
    let sandbox = Target::Local.sandbox();
    let daemon = host::daemon_pid(&sandbox);
    start_commands(&sandbox);
    sandbox.rig.run(&["stop"]).ok();

    host::signal(daemon, Signal::SIGTERM);

    eventually("the daemon has ended", || !host::is_alive(daemon));
    assert_eq!(sandbox.get("farewell"), b"cleaned up\n");
}

#[test]
#[ignore = "run by tests/run"]
fn docker_stop_lets_commands_clean_up() {
    let sandbox = Target::Debian.sandbox();
    start_commands(&sandbox);
    let facts = sandbox.facts();

    host::docker(&["stop", "-t", "600", facts["container"].as_str().unwrap()]).ok();

    assert_eq!(sandbox.get("farewell"), b"cleaned up\n");
}

mod no_sigterm_from_inside_ends_the_daemon {
    #[test]
    fn local() {
        super::no_sigterm_from_inside_ends_the_daemon(sandboxd_tests::Target::Local);
    }
    on_targets!(@ no_sigterm_from_inside_ends_the_daemon, docker_as_root = Debian);
    in_each_user_mode!(@ no_sigterm_from_inside_ends_the_daemon, docker_saved_as_root_reserved = Reserved);
}

/// Each way to send SIGTERM to PID 1, in Perl. `$info` names no sender.
fn ways_to_send_sigterm() -> Vec<String> {
    use libc::{
        F_SETOWN, O_ASYNC, PIDFD_SIGNAL_THREAD, PIDFD_THREAD, SYS_pidfd_open,
        SYS_pidfd_send_signal, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_tgkill, SYS_tkill,
    };
    const F_SETSIG: i32 = 10;
    let pidfd = |flags: u32| format!("syscall({SYS_pidfd_open}, 1, {flags})");
    let process = pidfd(0);
    let thread = pidfd(PIDFD_THREAD);
    vec![
        "kill 15, 1".to_owned(),
        format!("syscall {SYS_tkill}, $_, 15 for @threads"),
        format!("syscall {SYS_tgkill}, 1, $_, 15 for @threads"),
        format!("syscall {SYS_rt_sigqueueinfo}, $_, 15, $info for @threads"),
        format!("syscall {SYS_rt_tgsigqueueinfo}, 1, $_, 15, $info for @threads"),
        format!("syscall {SYS_pidfd_send_signal}, {process}, 15, 0, 0"),
        format!("syscall {SYS_pidfd_send_signal}, {process}, 15, $info, 0"),
        format!("syscall {SYS_pidfd_send_signal}, {process}, 15, 0, {PIDFD_SIGNAL_THREAD}"),
        format!("syscall {SYS_pidfd_send_signal}, {thread}, 15, 0, 0"),
        format!(
            "pipe R, W; fcntl R, {F_SETOWN}, 1; fcntl R, {F_SETSIG}, 15; fcntl R, {}, {O_ASYNC}; syswrite W, 'x'",
            libc::F_SETFL
        ),
    ]
}

fn no_sigterm_from_inside_ends_the_daemon(target: Target) {
    let sandbox = target.sandbox();
    let daemon = host::daemon_pid(&sandbox);
    sandbox.bash("sleep 4321 >/dev/null 2>&1 &");
    // This has the effect of a full queue of signals, which the kernel counts for all processes of a user.
    let mut prlimit = Command::new("prlimit");
    prlimit.args(["--sigpending=0", "--pid", &daemon.to_string()]);
    Ran::from(prlimit.output().unwrap()).ok();

    let prelude = format!(
        "$info = pack 'i3 x116', 15, 0, {}; @threads = map {{ /(\\d+)$/; $1 + 0 }} glob '/proc/1/task/*'",
        libc::SI_QUEUE
    );
    for way in ways_to_send_sigterm() {
        let script = format!("{prelude}; {way}");
        sandbox.exec(&[], &["perl", "-e", &script]).ok();
        assert!(sandbox.processes().contains("sleep 4321"), "{way}");
    }
    assert_eq!(host::daemon_pid(&sandbox), daemon);

    // A program can still raise the signal in itself.
    let raise = format!("syscall {}, $$ + 0, $$ + 0, 15; sleep 5", libc::SYS_tgkill);
    assert_eq!(sandbox.exec(&[], &["perl", "-e", &raise]).code, 128 + 15);
    host::signal(daemon, Signal::SIGTERM);
    eventually("the daemon has ended", || !host::is_alive(daemon));
}
