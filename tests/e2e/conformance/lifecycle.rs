//! Work is never lost by default, and `rm` leaves nothing.

use sandboxd_tests::{Target, eventually, host};
use serde_json::json;

everywhere!(a_sandbox_whose_daemon_died_starts_again_with_its_files);
with_a_shell!(
    a_killed_controller_costs_only_its_throwaway_sandboxes,
    rm_leaves_nothing,
    a_sandbox_that_wrecked_its_setup_still_gives_up_its_files
);

fn a_sandbox_whose_daemon_died_starts_again_with_its_files(target: Target) {
    let sandbox = target.sandbox();
    for path in ["work", "~/notes"] {
        sandbox.text("write", json!({"path": path, "content": "kept"}));
    }
    for waits_until_it_shows in [true, false] {
        host::kill_daemon(&sandbox);
        // On Kubernetes, the node restarts the daemon by itself.
        if waits_until_it_shows && target != Target::Kubernetes {
            eventually("it is listed as stopped", || {
                sandbox.facts()["state"] == "stopped"
            });
        }
        for path in ["work", "~/notes"] {
            let text = sandbox.text("read", json!({"path": path}));
            assert_eq!(
                text.split("[Before this call, the daemon in the pod")
                    .next(),
                Some("     1\tkept\n")
            );
        }
        assert_eq!(sandbox.facts()["state"], "running");
    }
}

fn a_killed_controller_costs_only_its_throwaway_sandboxes(target: Target) {
    let sandbox = target.sandbox();
    let other = target.sandbox();
    let rig = &sandbox.rig;
    let daemons = [&sandbox, &other].map(host::daemon_pid);
    let job = sandbox.call(
        "bash",
        json!({"command": "echo kept >file; echo before; cat", "background": true}),
    );
    let throwaway = format!("throwaway-{}", sandbox.id);
    let mut run = rig
        .command(&["run"])
        .args(target.options())
        .args(["--", "sh", "-c", "sleep 300; : ", &throwaway])
        .spawn()
        .unwrap();
    let mut call = rig
        .command(&["call", &sandbox.id, "bash", "command=sleep $((4320 + 1))"])
        .spawn()
        .unwrap();
    eventually("both commands run", || {
        host::processes_with(&throwaway).len() >= 2 && sandbox.processes().contains("sleep 4321")
    });

    host::kill(rig.controller_pid());

    assert_eq!(
        (run.wait().unwrap().code(), call.wait().unwrap().code()),
        (Some(125), Some(1))
    );
    eventually("the throwaway sandbox ends by itself", || {
        host::processes_with(&throwaway).is_empty()
    });
    let input = json!({"action": "write", "process_id": job["data"]["process_id"], "input": "after\n", "wait_ms": 0});
    sandbox.text("process", input);
    let replay = json!({"action": "read", "process_id": job["data"]["process_id"], "cursor": 0});
    eventually("the job has gone on", || {
        sandbox.text("process", replay.clone()) == "before\nafter\n[running]"
    });
    assert_eq!(sandbox.get("file"), b"kept\n");
    assert_eq!(other.bash("echo untouched"), "untouched\n");
    assert_eq!([&sandbox, &other].map(host::daemon_pid), daemons);
    assert!(
        rig.run(&["log", &sandbox.id])
            .ok()
            .contains("sleep $((4320 + 1)) -> outcome_unknown")
    );
    eventually("only the kept sandbox has a directory", || {
        rig.home()
            .join("state/sandboxes")
            .read_dir()
            .unwrap()
            .count()
            == 1
    });
}

fn rm_leaves_nothing(target: Target) {
    let sandbox = target.sandbox();
    let marker = format!("lingering-{}", sandbox.id);
    let facts = sandbox.facts();
    let daemon = host::daemon_pid(&sandbox);
    sandbox.bash(&format!(
        "mkdir -p a/b; touch a/b/c; chmod 0 a/b a; setsid sh -c 'trap \"\" TERM; sleep 300; :' {marker} &"
    ));
    assert!(!host::processes_with(&marker).is_empty());
    let volumes = facts["container"].as_str().map(|container| {
        host::docker(&[
            "inspect",
            "--format",
            "{{range .Mounts}}{{.Name}} {{end}}",
            container,
        ])
        .ok()
    });
    let mut call = sandbox
        .rig
        .command(&["call", &sandbox.id, "bash", "command=sleep $((4320 + 1))"])
        .spawn()
        .unwrap();
    eventually("a call runs", || sandbox.processes().contains("sleep 4321"));

    sandbox.rig.run(&["rm", &sandbox.id]).ok();

    assert_eq!(call.wait().unwrap().code(), Some(1));
    assert!(host::processes_with(&marker).is_empty() && !host::is_alive(daemon));
    assert!(
        !sandbox
            .rig
            .home()
            .join("state/sandboxes")
            .join(&sandbox.id)
            .exists()
    );
    for name in volumes.iter().flat_map(|names| names.split_whitespace()) {
        host::docker(&["volume", "inspect", name]).refused(1, &["o such"]);
    }
    if let Some(name) = facts["container"].as_str() {
        host::docker(&["container", "inspect", name]).refused(1, &["o such"]);
    }
    sandbox
        .rig
        .run(&["call", &sandbox.id, "ls"])
        .refused(2, &["there is no sandbox"]);
    assert!(
        sandbox
            .rig
            .run(&["log", &sandbox.id])
            .ok()
            .contains("was removed")
    );
}

fn a_sandbox_that_wrecked_its_setup_still_gives_up_its_files(target: Target) {
    let sandbox = target.sandbox_in(target.rig(), &["--workdir", "sub"]);
    sandbox.sh(
        "cd ..; echo kept >work; rmdir sub; touch sub; rm -f /.sandboxd/sandboxd 2>/dev/null || :",
    );
    host::kill_daemon(&sandbox);
    assert_eq!(
        sandbox.get(&format!(
            "{}/work",
            sandbox.facts()["workspace"].as_str().unwrap()
        )),
        b"kept\n"
    );
    sandbox
        .exec(&[], &["true"])
        .refused(125, &["cannot work in"]);
}
