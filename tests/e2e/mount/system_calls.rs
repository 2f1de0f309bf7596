//! The daemon makes every call that writes or names a file. Programs must get the same results as from the kernel.

use sandboxd_tests::Target;
use serde_json::json;

use super::Project;

with_a_mount!(
    file_calls_give_the_same_results_as_without_a_mount,
    the_guard_gives_no_way_around_itself
);

fn file_calls_give_the_same_results_as_without_a_mount(target: Target) {
    let script = include_str!("system_calls.py");
    let run =
        |sandbox: &sandboxd_tests::Sandbox| sandbox.exec(&[], &["python3", "-c", script]).ok();
    let mounted = Project::new(target, &[("tracked", "")]).mount(&["--mode", "allow_all"]);
    let expected = run(&target.sandbox());
    assert!(
        expected.lines().count() > 60 && expected.contains("ELOOP"),
        "{expected}"
    );
    for (actual, expected) in run(&mounted.sandbox).split('\n').zip(expected.split('\n')) {
        assert_eq!(actual, expected);
    }
    let streams = mounted
        .sandbox
        .bash("echo out >/dev/stdout; echo piped > >(cat); wait $!; echo end | tee /dev/fd/1");
    assert_eq!(streams, "out\npiped\nend\nend\n");
    let on_terminal = mounted.sandbox.text(
        "bash",
        json!({"command": "echo typed >/dev/tty", "tty": true}),
    );
    assert!(
        on_terminal.contains("typed") && !on_terminal.contains("No such"),
        "{on_terminal}"
    );
}

fn the_guard_gives_no_way_around_itself(target: Target) {
    let mounted = Project::new(target, &[("file", "")]).mount(&[]);
    for script in [
        "echo x >/proc/self/cwd/.envrc",
        "exec 3<.; echo x >/dev/fd/3/.envrc",
        "echo x >/proc/self/root$PWD/sub/../.envrc",
        "exec 3<.git/config; echo x >>/proc/self/fd/3",
        "exec 3<>/proc/1/mem",
        "cd /proc/1/task/1; exec 3<>mem",
        "echo x >/proc/1/fd/1",
        "echo x >.ENVRC",
        "mkfifo .envrc",
    ] {
        mounted.refuses(&format!("mkdir -p sub; {script}"));
    }
    // One thread keeps changing the path while another opens it, and a third swaps a link.
    let race = "
import ctypes, os, threading
libc, path, done = ctypes.CDLL(None), ctypes.create_string_buffer(16), False
def flip():
    while not done:
        for name in (b'.envrc', b'normal', b'link'): ctypes.memmove(path, name + bytes(1), len(name) + 1)
def swap():
    while not done:
        for name in ('.envrc', 'normal'): os.symlink(name, 'next'); os.rename('next', 'link')
for work in (flip, swap): threading.Thread(target=work).start()
os.close(2)
for _ in range(300): libc.close(libc.open(path, os.O_WRONLY | os.O_CREAT, 0o644))
done = True";
    mounted.sandbox.exec(&[], &["python3", "-c", race]).ok();
    assert!(!mounted.directory.join(".envrc").exists());
}
