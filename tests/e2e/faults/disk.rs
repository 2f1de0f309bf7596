//! Disks that fill.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
};
use sandboxd_tests::{Rig, Sandbox, Target, eventually};
use serde_json::json;

use crate::image_store::{
    assert_store_empties,
    fixtures::{Tar, TestImage},
    import,
};

/// A small disk that is visible only to this thread and its child processes.
struct Disk(PathBuf);

impl Disk {
    fn at(directory: &Path, options: &str) -> Self {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )
        .unwrap();
        mount(
            Some("tmpfs"),
            directory,
            Some("tmpfs"),
            MsFlags::empty(),
            Some(options),
        )
        .unwrap();
        Self(directory.into())
    }

    fn fill(&self) -> PathBuf {
        let filler = self.0.join("filler");
        let full = io::copy(&mut io::repeat(1), &mut File::create(&filler).unwrap()).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        filler
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
        // The rig could not remove these two directories while the disk was mounted.
        for directory in self.0.ancestors().take(2) {
            let _ = fs::remove_dir(directory);
        }
    }
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_full_workspace_is_named_and_leaves_each_file_whole() {
    let rig = Rig::default();
    let directory = rig.directory::<&str>(&[]);
    let _disk = Disk::at(&directory, "size=1m,mode=755,uid=61234,gid=61234");
    let sandbox = Target::Local.sandbox_in(
        rig,
        &[
            "--mode",
            "allow_all",
            "--mount",
            directory.to_str().unwrap(),
        ],
    );
    assert!(
        sandbox
            .bash("echo old >kept; cat /dev/zero >filler")
            .contains("No space left")
    );
    for (tool, input) in [
        ("write", json!({"path": "kept", "content": "new"})),
        ("write", json!({"path": "other", "content": "new"})),
        (
            "edit",
            json!({"path": "kept", "old_string": "old", "new_string": "new"}),
        ),
    ] {
        let result = sandbox.call(tool, input);
        assert!(
            result["status"] == "error"
                && result["text"]
                    .as_str()
                    .unwrap()
                    .to_lowercase()
                    .contains("no space left"),
            "{result}"
        );
    }
    assert_eq!(
        sandbox
            .rig
            .run(&["run", "--", "sh", "-c", "echo served >file; cat file"])
            .ok(),
        "served\n"
    );
    assert_eq!(sandbox.bash("rm filler; ls -A; cat kept"), "kept\nold\n");
    sandbox.text("write", json!({"path": "kept", "content": "new"}));
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_with_the_state_on_a_full_disk_calls_fail_clearly_and_the_store_opens_afterwards() {
    let rig = Rig::default();
    let disk = Disk::at(&rig.home(), "size=96m,mode=700");
    let sandbox: Sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let spare = sandbox.rig.run(&["create"]).ok();
    sandbox
        .rig
        .run(&[
            "exec",
            spare.trim(),
            "--",
            "sh",
            "-c",
            "head -c 8000000 /dev/zero >large",
        ])
        .ok();
    let mut answered =
        vec![sandbox.call("bash", json!({"command": "echo before >kept"}))["call_id"].clone()];
    let filler = disk.fill();

    let names_the_disk = |said: String| {
        assert!(
            ["disk is full", "disk is not full", "no space left"]
                .iter()
                .any(|words| said.to_lowercase().contains(words)),
            "{said}"
        )
    };
    let refusal = (0..10_000).find_map(|_| {
        let ran = sandbox
            .rig
            .run(&["call", "--json", &sandbox.id, "bash", "command=true"]);
        let is_recorded = ran.code == 0 && !ran.stdout.contains("The history lacks");
        answered.extend(is_recorded.then(|| ran.json()["call_id"].clone()));
        (!is_recorded).then(|| ran.stdout + &ran.stderr)
    });
    names_the_disk(refusal.unwrap());
    names_the_disk(sandbox.rig.run(&["create"]).stderr);
    sandbox.rig.run(&["ls"]).ok();
    // The command is too long to fit in any free space inside the store's files.
    let unrecorded = sandbox.exec(&[], &["true", &"x".repeat(100_000)]);
    unrecorded.refused(0, &["the history cannot be written", "disk is full"]);
    sandbox.rig.run(&["rm", spare.trim()]).ok();
    assert_eq!(sandbox.bash("cat kept"), "before\n");

    fs::remove_file(filler).unwrap();
    disk.fill();
    sandboxd_tests::host::kill(sandbox.rig.controller_pid());
    let restarted = sandbox
        .rig
        .run(&["call", &sandbox.id, "bash", "command=true"]);
    if restarted.code != 0 {
        names_the_disk(restarted.stdout + &restarted.stderr);
    }
    fs::remove_file(disk.0.join("filler")).unwrap();
    assert_eq!(sandbox.bash("cat kept"), "before\n");
    let log = sandbox.rig.run(&["log", "--json", &sandbox.id]).json();
    for id in &answered {
        assert!(
            log.as_array()
                .unwrap()
                .iter()
                .any(|entry| entry["call_id"] == *id && entry["status"] == "ok"),
            "{id}"
        );
    }
    assert_eq!(
        sandbox
            .rig
            .run(&["ls", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_output_that_would_fill_the_state_disk_leaves_room_for_the_neighbours() {
    let rig = Rig::default();
    let _disk = Disk::at(&rig.home(), "size=128m,mode=700");
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    for size in [150_000_000].into_iter().chain([400_000, 40_000].repeat(4)) {
        let text = sandbox.bash(&format!("head -c {size} /dev/zero | tr '\\0' x; echo end"));
        assert!(text.ends_with("xend\n"), "{}", &text[text.len() - 200..]);
    }
    assert_eq!(
        sandbox
            .rig
            .run(&["run", "--", "sh", "-c", "seq 100000 >file; tail -n 1 file"])
            .ok(),
        "100000\n"
    );
}

const FILLING: &str = "it was filling the host's disk";

/// Has a sandbox fill the state's disk with `script`, twice, next to one that makes small writes.
fn assert_only_the_filler_is_stopped(rig: Rig, options: &[&str], script: &str) {
    let neighbour = rig.run(&["create"]).ok();
    let on_neighbour = |rig: &Rig, script: &str| {
        rig.run(&["exec", neighbour.trim(), "--", "sh", "-c", script])
            .ok()
    };
    on_neighbour(
        &rig,
        "head -c 20000000 /dev/zero >large; while sleep 0.02; do date >small; done >/dev/null 2>&1 &",
    );
    let sandbox = Target::Local.sandbox_in(rig, &[&["--mode", "allow_all"], options].concat());
    let rig = &sandbox.rig;
    let neighbours_daemon =
        || rig.run(&["inspect", "--json", neighbour.trim()]).json()["daemon_pid"].clone();
    let daemon = neighbours_daemon();
    for _ in 0..2 {
        let command = format!("mkdir junk; cd junk; {script}; sleep 60");
        let result = sandbox.call("bash", json!({"command": command}));
        let text = result["text"].as_str().unwrap();
        assert!(
            text.contains(FILLING) && !text.contains("history lacks"),
            "{result}"
        );
        assert_eq!(on_neighbour(rig, "echo served >file; cat file"), "served\n");
        let next = sandbox.bash("rm -r junk; ls");
        assert!(
            next.contains("[Before this call") && next.contains(FILLING),
            "{next}"
        );
        eventually("the reserve is whole again", || {
            fs::read_dir(rig.home().join("state/reserve"))
                .unwrap()
                .count()
                == 64
        });
    }
    assert_eq!(neighbours_daemon(), daemon);
    let log = sandbox.log();
    let stops = log.iter().filter(|entry| entry["tool"] == "stop");
    assert_eq!(
        stops
            .filter(|stop| stop.to_string().contains(FILLING))
            .count(),
        2
    );
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_the_sandbox_that_fills_the_state_disk_is_stopped_and_the_others_go_on() {
    for script in [
        "cat /dev/zero >file",
        // The free space can shrink between the two commands.
        "until fallocate -l $(($(stat -f -c '%a * %S' .))) file; do :; done",
        "exec 3>gone; rm gone; cat /dev/zero >&3",
        "seq 3000 | xargs touch 2>/dev/null",
    ] {
        let rig = Rig::default();
        let _disk = Disk::at(&rig.home(), "size=128m,nr_inodes=3000,mode=700");
        assert_only_the_filler_is_stopped(rig, &[], script);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_filling_the_state_disk_through_a_mounted_directory_stops_the_sandbox() {
    let rig = Rig::default();
    let disk = Disk::at(&rig.home(), "size=128m,mode=700");
    // No sandbox may mount a part of the controller's home, so the directory gets a path outside it.
    let on_disk = disk.0.join("project");
    fs::create_dir(&on_disk).unwrap();
    std::os::unix::fs::chown(&on_disk, Some(61234), Some(61234)).unwrap();
    let project = rig.directory::<&str>(&[]);
    mount(
        Some(&on_disk),
        &project,
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap();
    let _project = Disk(project.clone());
    let options = ["--mount", project.to_str().unwrap()];
    assert_only_the_filler_is_stopped(rig, &options, "cat /dev/zero >file");
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_a_disk_that_is_low_for_another_reason_stops_no_sandbox() {
    let rig = Rig::default();
    let disk = Disk::at(&rig.home(), "size=128m,mode=700");
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    sandbox.sh("head -c 10000000 /dev/zero >large; while sleep 0.02; do date >>large; done >/dev/null 2>&1 &");
    let daemon = sandbox.facts()["daemon_pid"].clone();
    // Below half of the reserve's size, each call waits for the watchdog's verdict.
    let filler = File::options().write(true).open(disk.fill()).unwrap();
    filler
        .set_len(filler.metadata().unwrap().len() - (2 << 20))
        .unwrap();
    for _ in 0..3 {
        assert_eq!(
            sandbox.bash("head -c 100000 /dev/zero >>small; echo done"),
            "done\n"
        );
    }
    assert_eq!(sandbox.facts()["daemon_pid"], daemon);
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_an_image_that_does_not_fit_is_refused_and_its_room_comes_back() {
    let rig = Rig::default();
    let _disk = Disk::at(&rig.home(), "size=96m,nr_inodes=500,mode=700");
    let zeros = |mebibytes: usize| {
        TestImage::new([Tar::new().file("zeros", vec![0; mebibytes << 20]).finish()])
    };
    import(&rig, &zeros(100), "large:1").refused(1, &["is full", "image prune"]);
    assert_store_empties(&rig);
    let mut many = Tar::new();
    for index in 0..1000 {
        many = many.file(&index.to_string(), "");
    }
    import(&rig, &TestImage::new([many.finish()]), "many:1").refused(1, &["is full"]);
    assert_store_empties(&rig);
    import(&rig, &zeros(16), "small:1").ok();
    drop(rig);
}
