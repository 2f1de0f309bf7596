//! The build cache, and whom it belongs to.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    time::SystemTime,
};

use sandboxd_tests::{Rig, eventually};

use super::{build_log, context, layer_count, sh, with_busybox};

fn hits(log: &str) -> usize {
    log.matches("Using the cache").count()
}

#[test]
#[ignore = "run by tests/run"]
fn docker_a_step_runs_again_only_when_its_input_has_changed() {
    let rig = with_busybox(Rig::default());
    let random = "cat /proc/sys/kernel/random/uuid";
    let context = context(
        &rig,
        &format!("RUN {random} >/first\nCOPY input /\nARG N=1\nRUN {random} >/last\n"),
    );
    let input = context.join("input");
    fs::write(&input, "one").unwrap();
    let rebuild = |options: &[&str]| hits(&build_log(&rig, &context, options));
    assert_eq!(rebuild(&[]), 0);
    let first = sh(&rig, "cat /first /last");

    File::open(&input)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH)
        .unwrap();
    fs::write(context.join("unrelated"), "").unwrap();
    rig.run(&["stop"]).ok();
    assert_eq!(rebuild(&[]), 3);
    assert_eq!(sh(&rig, "cat /first /last"), first);

    assert_eq!(rebuild(&["--build-arg", "N=2"]), 2);
    assert_eq!(rebuild(&["--allow-host", "example.com"]), 0);
    fs::write(&input, "two").unwrap();
    assert_eq!(rebuild(&[]), 1);
    assert_eq!(sh(&rig, "cat /input"), "two");
    fs::set_permissions(&input, Permissions::from_mode(0o755)).unwrap();
    assert_eq!(rebuild(&[]), 1);

    assert_eq!(rebuild(&["--no-cache"]), 0);
    let fresh = sh(&rig, "cat /first /last");
    assert!(fresh.lines().all(|line| !first.contains(line)));
    assert_eq!(rebuild(&[]), 3);
    assert_eq!(sh(&rig, "cat /first /last"), fresh);
}

#[test]
fn the_tag_and_the_cache_belong_to_the_team() {
    let rig = Rig::default();
    let context = rig.directory(&[("Dockerfile", "FROM scratch\nCOPY Dockerfile /\n")]);
    let build_as = |team| hits(&build_log(&rig, &context, &["--team", team]));
    assert_eq!([build_as("red"), build_as("red")], [0, 1]);
    let images = |team| {
        rig.run(&["image", "ls", "--json", "--team", team])
            .json()
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!([images("red"), images("blue")], [1, 0]);
    assert_eq!(build_as("blue"), 0);

    rig.run(&["image", "prune", "--all", "--team", "red"]).ok();
    assert_eq!(build_as("blue"), 1);
    rig.run(&["image", "prune", "--all", "--team", "blue"]).ok();
    eventually("only the base layer is left", || layer_count(&rig) == 1);
}
