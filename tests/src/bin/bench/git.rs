//! Clones, a fetch and a push, against a real Gitea.

use std::{fs, io::Read, path::Path, process::Command};

use sandboxd_tests::{Gitea, Ran, Rig, Target, host};
use serde_json::json;

use crate::{compare, direct, report_memory, size, sources};

pub(crate) fn measure() {
    crate::figures::heading("Git");
    let gitea = Gitea::shared();
    let rig = Rig::default();
    let ((repo, address), work) = (gitea.repository(&rig, "large"), rig.root.join("work"));
    build(&rig, &work);
    git(&rig, &work, &["push", &address, "trunk"]);
    let megabytes = size(&work.join(".git/objects")) / 1_000_000;
    assert!(megabytes >= 200, "the repository has only {megabytes} MB");
    gitea.configure(&rig);
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let rig = &sandbox.rig;
    let input = json!({"repo": repo, "path": "app"});
    // Each side starts with nothing waiting to be written, and deletes its clone afterwards.
    let settled = |command: &mut Command| (nix::unistd::sync(), direct(command)).1;
    let plain = || {
        let took = settled(
            rig.program("git")
                .args(["clone", "--quiet", &address, "plain"]),
        );
        fs::remove_dir_all(rig.root.join("plain"))
            .map(|()| took)
            .unwrap()
    };
    let ours = |first: bool| {
        let mirrors = rig.home().join("state/git/mirrors");
        mirrors
            .read_dir()
            .unwrap()
            .filter(|_| first)
            .for_each(|mirror| fs::remove_dir_all(mirror.unwrap().path()).unwrap());
        let id = rig.run(&["create", "--mode", "allow_all"]).ok();
        let took = settled(&mut rig.command(&["call", id.trim(), "git_clone", &input.to_string()]));
        rig.run(&["rm", id.trim()]).ok();
        took
    };
    let files = git(rig, &work, &["ls-files"]).lines().count();
    compare(
        &format!("First `git_clone` of {megabytes} MB and {files} files; `git clone`"),
        Some(1.5),
        5,
        || ours(true),
        plain,
    );
    compare(
        "A second sandbox's `git_clone`; `git clone`",
        Some(1.0),
        5,
        || ours(false),
        plain,
    );

    sandbox.text("git_clone", input.clone());
    fs::write(work.join("theirs"), "one line\n").unwrap();
    for command in [
        &["add", "theirs"][..],
        &["commit", "--message=theirs"],
        &["push", &address, "trunk"],
    ] {
        git(rig, &work, command);
    }
    let fetched = sandbox.call("git_fetch", input);
    sandbox.sh(
        "cd app; git merge -q; echo '// one line' >>$(git ls-files '*/src/lib.rs' | head -n 1); git commit -qam ours",
    );
    let pushed = sandbox.call(
        "git_push",
        json!({"repo": repo, "path": "app", "branch": "trunk"}),
    );
    for (what, result) in [("fetch", fetched), ("push", pushed)] {
        let bytes = result["data"]["bytes"]
            .as_u64()
            .unwrap_or_else(|| panic!("{result}"));
        println!(
            "| Pack of a one-commit {what} | {:.1} KB | | | 100 KB | {} |",
            bytes as f64 / 1000.0,
            if bytes < 100_000 { "yes" } else { "no" }
        );
    }
    report_memory(
        "Peak of the daemon, after a clone, a fetch and a push",
        host::memory_kib(host::daemon_pid(&sandbox), "VmHWM"),
        128,
    );
    report_memory(
        "Peak of the controller, after all of those",
        host::memory_kib(rig.controller_pid(), "VmHWM"),
        128,
    );
}

fn git(rig: &Rig, directory: &Path, arguments: &[&str]) -> String {
    let settings = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "gc.auto=0",
        "-c",
        "maintenance.auto=false",
    ];
    Ran::from(
        rig.program("git")
            .current_dir(directory)
            .args(settings)
            .args(arguments)
            .output()
            .unwrap(),
    )
    .ok()
}

/// Real source, with a commit for each crate, and 170 MB of assets that do not compress.
fn build(rig: &Rig, work: &Path) {
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(
                sources()
                    .read_dir()
                    .unwrap()
                    .next()
                    .unwrap()
                    .unwrap()
                    .path()
            )
            .arg(work)
            .status()
            .unwrap()
            .success()
    );
    fs::create_dir(work.join("assets")).unwrap();
    for number in 0..340 {
        let mut noise = fs::File::open("/dev/urandom").unwrap().take(500_000);
        std::io::copy(
            &mut noise,
            &mut fs::File::create(work.join(format!("assets/{number}"))).unwrap(),
        )
        .unwrap();
    }
    let parts: Vec<_> = work
        .read_dir()
        .unwrap()
        .map(|part| part.unwrap().file_name().into_string().unwrap())
        .collect();
    git(rig, work, &["init", "--initial-branch=trunk"]);
    for part in parts {
        git(rig, work, &["add", "--force", &part]);
        git(rig, work, &["commit", "--quiet", "--message", &part]);
    }
    git(rig, work, &["repack", "-a", "-d", "-q"]);
}
