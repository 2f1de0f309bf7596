//! The daemon survives a command that exhausts memory or processes.

use sandboxd_tests::{Sandbox, Target, eventually, host};
use serde_json::json;

with_a_shell!(memory_is_limited_and_named_as_the_cause_or_the_limit_is_refused);
on_targets!(at_the_process_limit_the_daemon_still_answers_and_kills);

fn has_engine_without_cgroups(target: Target) -> bool {
    !target.is_local() && target != Target::Kubernetes && !host::engine_has_cgroups()
}

fn memory_is_limited_and_named_as_the_cause_or_the_limit_is_refused(target: Target) {
    let rig = target.rig();
    let created = target.run(
        &rig,
        "create",
        &["--mode", "allow_all", "--memory", "64MiB", "--cpus", "0.9"],
    );
    if created.code != 0 && target.is_local() {
        // `cgroups::a_cgroup_holds_the_limits` covers users who can create cgroups.
        return created.refused(2, &["limit needs a cgroup", "hint:"]);
    }
    if has_engine_without_cgroups(target) {
        return created.refused(2, &["cannot enforce `memory`", "hint:"]);
    }
    let sandbox = Sandbox {
        id: created.ok().trim().into(),
        rig,
        target,
    };
    let daemon = host::daemon_pid(&sandbox);
    // Each worker is smaller than the daemon, which would be the kernel's choice if scores were equal.
    let workers = "for n in $(seq 80); do sh -c 'held=$(head -c 1000000 /dev/zero | tr \"\\0\" x); sleep 3; echo ${#held}' & done; wait";
    let neighbour = target.run(&sandbox.rig, "create", &[]).ok();
    let result = std::thread::scope(|scope| {
        let hog = scope.spawn(|| sandbox.call("bash", json!({"command": workers})));
        eventually("the hog has ended", || {
            sandbox.rig.run(&["exec", neighbour.trim(), "echo"]).ok() == "\n" && hog.is_finished()
        });
        hog.join().unwrap()
    });
    assert_eq!(result["data"]["oom_killed"], true, "{result}");
    assert!(result["text"].as_str().unwrap().contains("out of memory"));
    if let Some(workers) = result["data"]["process_id"].as_str() {
        sandbox.text("process", json!({"action": "kill", "process_id": workers}));
    }
    assert_eq!(
        sandbox.call("bash", json!({"command": "true"}))["data"]["oom_killed"],
        false
    );
    sandbox.sh("! head -c 200000000 /dev/zero >/dev/shm/full");
    sandbox.sh("rm /dev/shm/full; yes | head -c 40000000 >large");
    sandbox.failure(
        "edit",
        json!({"path": "large", "old_string": "y", "new_string": "n"}),
        "limit_exceeded",
    );
    assert!(
        sandbox
            .text("grep", json!({"pattern": "n", "multiline": true}))
            .contains("too large")
    );
    assert_eq!(host::daemon_pid(&sandbox), daemon);
}

fn at_the_process_limit_the_daemon_still_answers_and_kills(target: Target) {
    if has_engine_without_cgroups(target) {
        let created = target.run(&target.rig(), "create", &["--pids", "32"]);
        return created.refused(2, &["cannot enforce `pids`", "hint:"]);
    }
    let sandbox = target.sandbox_in(target.rig(), &["--mode", "allow_all", "--pids", "32"]);
    sandbox.put(&[("file", "word\n")]);
    let fill = "exec 2>/dev/null; for n in $(seq 100); do sleep 300 & done; wait";
    let job = sandbox.call("bash", json!({"command": fill, "background": true}));
    let mut jobs = vec![job];
    eventually("nothing more can start", || {
        jobs.push(sandbox.call(
            "bash",
            json!({"command": "exec sleep 300", "background": true}),
        ));
        jobs.last().unwrap()["error"]["reason"] == "limit_exceeded"
    });
    assert_eq!(
        sandbox.text("grep", json!({"pattern": "word"})),
        "file:1:word\n"
    );
    for id in jobs
        .iter()
        .filter_map(|job| job["data"]["process_id"].as_str())
    {
        assert_eq!(
            sandbox.call("process", json!({"action": "kill", "process_id": id}))["data"]["running"],
            false
        );
    }
    assert!(!sandbox.processes().contains("sleep 300"));
}
