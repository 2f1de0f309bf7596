//! The cgroups of `local` sandboxes. The suite in `tests/vm` covers those that systemd delegates.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sandboxd_tests::{Ran, Rig, Sandbox, Target, host};
use serde_json::json;

const HOG: &str = "head -c 600000000 /dev/zero | tail";

fn cgroups_of(sandbox: &Sandbox) -> Vec<PathBuf> {
    let state = sandbox.rig.home().join("state/sandboxes");
    let list = fs::read_to_string(state.join(&sandbox.id).join("cgroups")).unwrap();
    list.lines().map(PathBuf::from).collect()
}

/// A child of the test's own memory cgroup of v1.
struct MemoryCgroup(PathBuf);

impl MemoryCgroup {
    fn new(rig: &Rig, limit: &str) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = memberships
            .lines()
            .find_map(|line| line.split_once(":memory:/"));
        let directory = Path::new("/sys/fs/cgroup/memory")
            .join(own.unwrap().1)
            .join(rig.root.file_name().unwrap());
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("memory.limit_in_bytes"), limit).unwrap();
        Self(directory)
    }

    fn start_controller(&self, rig: &Rig) {
        let mut shell = rig.program("sh");
        shell
            .args(["-c", "echo $$ >\"$1/cgroup.procs\" && exec \"$0\" ls"])
            .args([&rig.binary, &self.0]);
        Ran::from(shell.output().unwrap()).ok();
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn as_root_an_ordinary_user_without_a_cgroup_is_refused_a_limit() {
    for limit in [["--memory", "1GiB"], ["--cpus", "1"]] {
        Target::LocalAsUser
            .run(&Rig::ordinary(), "create", &limit)
            .refused(2, &["needs a cgroup", "hint:"]);
    }
}

#[test]
#[ignore = "run by tests/run"]
fn a_cgroup_holds_the_limits() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--memory", "64MiB", "--cpus", "0.5"]);
    let limits = sandbox.sh("cd /sys/fs/cgroup; cat memory.max cpu.max 2>/dev/null || cat memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us");
    assert!(limits.starts_with("67108864\n50000"), "{limits}");
    let cgroups = cgroups_of(&sandbox);
    assert!(!cgroups.is_empty());
    let daemon = host::daemon_pid(&sandbox).to_string();
    for cgroup in &cgroups {
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
        assert!(members.lines().any(|pid| pid == daemon), "{cgroup:?}");
    }
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    assert!(!cgroups.iter().any(|cgroup| cgroup.exists()));
}

#[test]
#[ignore = "run by tests/run"]
fn with_cgroup_v1_a_sandbox_without_limits_cannot_take_the_memory_of_the_rest() {
    let rig = Rig::default();
    let machine = MemoryCgroup::new(&rig, "512M");
    machine.start_controller(&rig);
    let controller = rig.controller_pid();
    let sandbox = Target::Local.sandbox_in(rig, &["--mode", "allow_all"]);
    let rig = &sandbox.rig;
    let neighbour = rig.run(&["create", "--mode", "allow_all"]).ok();
    let neighbour = neighbour.trim();
    let job = r#"{"command": "exec sleep 600", "background": true}"#;
    rig.run(&["call", neighbour, "bash", job]).ok();

    let result = sandbox.call("bash", json!({"command": HOG}));
    assert_eq!(result["data"]["oom_killed"], true, "{result}");
    // The sandboxes ran out at their own total, so the cgroup that stands for the machine never did.
    let failures = fs::read_to_string(machine.0.join("memory.failcnt")).unwrap();
    assert_eq!(failures.trim(), "0");
    let names = rig.run(&["exec", neighbour, "--", "sh", "-c", "cat /proc/*/comm"]);
    assert!(names.ok().lines().any(|name| name == "sleep"));
    assert_eq!(rig.controller_pid(), controller);

    rig.run(&["rm", &sandbox.id, neighbour]).ok();
    rig.run(&["stop"]).ok();
    assert!(!machine.0.join("sandboxctl").exists());
    sandboxd_tests::eventually("the controller has left", || {
        fs::remove_dir(&machine.0).is_ok()
    });
}

#[test]
#[ignore = "run by tests/run"]
fn with_cgroup_v1_a_sandbox_that_lost_its_limit_restarts_within_it() {
    let options = ["--mode", "allow_all", "--memory", "64MiB"];
    let sandbox = Target::Local.sandbox_in(Rig::default(), &options);
    sandbox.sh("echo kept >file");
    let daemon = host::daemon_pid(&sandbox);
    sandbox.rig.run(&["stop"]).ok();
    sandbox.sh("true");
    assert_eq!(host::daemon_pid(&sandbox), daemon);

    sandbox.rig.run(&["stop"]).ok();
    let outside = cgroups_of(&sandbox)[0].join("../../cgroup.procs");
    fs::write(outside, daemon.to_string()).unwrap();
    let result = sandbox.call("bash", json!({"command": format!("cat file; {HOG}")}));
    assert_eq!(result["data"]["oom_killed"], true, "{result}");
    let text = result["text"].as_str().unwrap();
    assert!(text.contains("kept\n"), "{text}");
    assert!(text.contains("removed the sandbox's memory"), "{text}");

    for file in ["memory.memsw.limit_in_bytes", "memory.limit_in_bytes"] {
        // Not every kernel has the first.
        let _ = fs::write(cgroups_of(&sandbox)[0].join(file), "-1");
    }
    assert_eq!(sandbox.facts()["state"], "stopped");
    let limit = sandbox.sh("cat /sys/fs/cgroup/memory/memory.limit_in_bytes");
    assert_eq!(limit, "67108864\n");
}

#[test]
#[ignore = "run by tests/run"]
fn a_cgroup_holds_no_daemon_that_the_controller_has_lost_track_of() {
    let sandbox = Target::Local.sandbox_in(Rig::default(), &["--mode", "allow_all"]);
    let lost = host::daemon_pid(&sandbox);
    sandbox.rig.run(&["stop"]).ok();
    let state = sandbox.rig.home().join("state/sandboxes");
    fs::remove_file(state.join(&sandbox.id).join("process")).unwrap();
    assert_eq!(sandbox.sh("echo started"), "started\n");
    assert!(!host::is_alive(lost));
}

#[test]
#[ignore = "run by tests/run"]
fn the_usage_that_a_cgroup_holds_outlasts_a_reboot() {
    let sandbox = Target::Local.sandbox();
    sandbox.sh("head -c 100000000 /dev/zero | sha256sum");
    let cpu_time = || sandbox.inspect()["cpu_time_ms"].as_u64().unwrap();
    let before = cpu_time();
    let daemon = host::daemon_pid(&sandbox);

    sandbox.rig.run(&["stop"]).ok();
    host::kill(daemon);
    for cgroup in cgroups_of(&sandbox) {
        sandboxd_tests::eventually("the cgroup is gone", || {
            fs::remove_dir(&cgroup).is_ok() || !cgroup.exists()
        });
    }

    assert!(cpu_time() >= before);
    sandbox.sh("head -c 10000000 /dev/zero | sha256sum");
    assert!(cpu_time() > before);
}
