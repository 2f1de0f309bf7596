//! Directories can be renamed after a snapshot has put them in a lower layer.

use sandboxd_tests::{Ran, Rig, Sandbox, Target, UserMode, image};

on_local_layers!(
    a_directory_is_renamed_with_all_that_is_in_it,
    a_rename_fails_as_it_would_on_a_plain_directory,
    git_mv_works_and_times_stay_after_a_fork,
    hard_links_stay_joined_in_a_renamed_directory,
);

fn snapshot(sandbox: &Sandbox) {
    sandbox.rig.run(&["snapshot", "create", &sandbox.id]).ok();
}

#[track_caller]
fn python(sandbox: &Sandbox, script: &str) -> String {
    sandbox.exec(&[], &["python3", "-c", script]).ok()
}

fn a_directory_is_renamed_with_all_that_is_in_it(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("mkdir -p old/sub/empty old/locked other; echo one >old/sub/file; echo gone >old/gone; ln -s sub old/link
        mkfifo old/pipe; echo hid >old/locked/file; touch other/theirs; chmod 0 old/locked; chmod 2555 old/sub
        touch -d 2001-02-03 old/sub old/sub/file");
    snapshot(&sandbox);
    sandbox.sh("rm old/gone; echo >old/added");
    let describe = |name: &str| {
        sandbox.sh(&format!(
            "cd {name}; stat -c '%n %a %F %Y' * sub/*; cat link/file"
        ))
    };
    let before = describe("old");

    let script = "import os
log = open('old/log', 'w', buffering=1)
os.rename('old', 'new/')
log.write('still open')
log.close()
print(open('new/log').read(), sorted(os.listdir()))
os.remove('new/log')";
    assert_eq!(python(&sandbox, script), "still open ['new', 'other']\n");

    assert_eq!(describe("new"), before);
    snapshot(&sandbox);
    let exchange =
        "import ctypes; assert ctypes.CDLL(None).renameat2(-100, b'new', -100, b'other', 2) == 0";
    python(&sandbox, exchange);
    assert_eq!(describe("other"), before);
    assert_eq!(
        sandbox.sh("ls -A . new; chmod 700 other/locked; cat other/locked/file"),
        ".:\nnew\nother\n\nnew:\ntheirs\nhid\n"
    );
}

fn a_rename_fails_as_it_would_on_a_plain_directory(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("mkdir -p dir/sub full/sub empty; touch file dir/kept");
    snapshot(&sandbox);
    let script = "import errno, os
for new in ['full', 'file', 'dir/sub/inner', 'missing/new', '/dev/shm/new', 'empty']:
    try:
        os.rename('dir', new)
        print('done')
    except OSError as error:
        print(errno.errorcode[error.errno])
print(sorted(os.listdir()), sorted(os.listdir('empty')))";
    assert_eq!(
        python(&sandbox, script),
        "ENOTEMPTY\nENOTDIR\nEINVAL\nENOENT\nEXDEV\ndone\n['empty', 'file', 'full'] ['kept', 'sub']\n"
    );
}

fn git_mv_works_and_times_stay_after_a_fork(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh("mkdir src; echo code >src/main; git init -q; git add .; git -c user.name=t -c user.email=t@example.com commit -qm first");
    // This is the comparison that make and cargo rely on.
    let times = "stat -c '%n %y' src src/main .git/index";
    let before = sandbox.sh(times);

    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();

    for id in [&sandbox.id, fork.trim()] {
        let sh = |script: &str| sandbox.rig.run(&["exec", id, "sh", "-c", script]).ok();
        assert_eq!(sh(times), before);
        assert_eq!(
            sh("git mv src lib; git status --short"),
            "R  src/main -> lib/main\n"
        );
    }
}

#[test]
#[ignore = "run by tests/run"]
fn docker_saved_as_root_a_user_renames_only_the_directories_that_it_may() {
    let sandbox = Target::LocalImage(UserMode::Reserved).sandbox();
    sandbox.sh("mkdir -m 700 /home/app/roots /tmp/sticky; echo private >/home/app/roots/file");
    snapshot(&sandbox);
    let rename = |from: &str, to: &str| {
        let script = format!("import os; os.rename('{from}', '{to}')");
        sandbox.exec(&["--user", "app"], &["python3", "-c", &script])
    };
    rename("/opt/tools", "/opt/mine").refused(1, &["Permission denied"]);
    rename("/tmp/sticky", "/tmp/mine").refused(1, &["Operation not permitted"]);
    rename("/home/app/roots", "/home/app/renamed").ok();
    assert_eq!(
        sandbox.sh("stat -c '%U %a' /home/app/renamed; cat /home/app/renamed/file"),
        "root 700\nprivate\n"
    );
}

fn hard_links_stay_joined_in_a_renamed_directory(target: Target) {
    let sandbox = target.sandbox();
    sandbox.sh(
        "mkdir -p old/sub; echo one >old/a; ln old/a old/sub/b; ln -s a old/c; ln -P old/c old/d",
    );
    snapshot(&sandbox);
    python(&sandbox, "import os; os.rename('old', 'new')");
    assert_eq!(
        sandbox.sh("echo two >>new/a; cat new/sub/b; stat -c '%h %F' new/a new/d; ls -A"),
        "one\ntwo\n2 regular file\n2 symbolic link\nnew\n"
    );
}

#[test]
#[ignore = "run by tests/run"]
fn rustup_make_and_cargo_have_nothing_to_redo_after_a_fork() {
    let rig = Rig::with_rustup();
    rig.configure("profile.default.sandbox.toolchains = ['rust']");
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    sandbox.sh("cargo init -q --name app; cargo build -q; printf 'copy: src/main.rs\\n\\tcp $< $@' >Makefile; make");

    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();

    for id in [&sandbox.id, fork.trim()] {
        let script = "make --question && cargo build --verbose 2>&1";
        let printed = sandbox.rig.run(&["exec", id, "sh", "-c", script]).ok();
        assert!(printed.trim_start().starts_with("Fresh app"), "{printed}");
    }
}

/// Starts the controller below a process that already receives seccomp notifications, as some container runtimes do.
#[test]
#[ignore = "run by tests/run"]
fn docker_saved_as_root_sandboxes_work_and_stay_safe_where_renames_cannot_be_intercepted() {
    let with_listener = "import ctypes, platform, struct, subprocess, sys
allow = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
program = struct.pack('HP', 1, ctypes.addressof(allow))
assert ctypes.CDLL(None).syscall({'x86_64': 317, 'aarch64': 277}[platform.machine()], 1, 8, program) >= 0
sys.exit(subprocess.call(sys.argv[1:]))";
    let script = r#"plain=$("$0" create)
        "$0" exec $plain mkdir old
        "$0" snapshot create $plain >/dev/null
        "$0" exec $plain python3 -c 'import os; os.rename("old", "new"); print("renamed")'
        "$0" run --backend local --image "$1" -- sh -c 'prlimit --pid 1 --cpu=0:0 || echo refused'"#;
    let rig = Target::LocalImage(UserMode::Reserved).rig();
    let mut command = rig.program("python3");
    command
        .args(["-c", with_listener, "sh", "-ec", script])
        .arg(&rig.binary)
        .arg(image("debian"));
    assert_eq!(
        Ran::from(command.output().unwrap()).ok(),
        "renamed\nrefused\n"
    );
}
