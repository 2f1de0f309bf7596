//! Rollbacks, the labels and lifetimes of snapshots, and long chains. `conformance/snapshots.rs` has what a snapshot holds.

mod chains;
mod checkpoints;
mod housekeeping;
mod property;
mod rollback;

use sandboxd_tests::{Rig, Sandbox, eventually};

/// Takes a snapshot, and returns its ID.
#[track_caller]
fn snapshot(sandbox: &Sandbox, options: &[&str]) -> String {
    let arguments = [&["snapshot", "create", &sandbox.id], options].concat();
    sandbox.rig.run(&arguments).ok().trim().to_owned()
}

/// Replaces the sandbox with a fork of it.
#[track_caller]
fn move_to_fork(sandbox: &mut Sandbox) {
    let fork = sandbox.rig.run(&["fork", &sandbox.id]).ok();
    sandbox.rig.run(&["rm", &sandbox.id]).ok();
    sandbox.id = fork.trim().to_owned();
}

fn count_entries(rig: &Rig, directory: &str) -> usize {
    let path = rig.home().join("state").join(directory);
    path.read_dir().unwrap().count()
}

fn wait_until_no_layer_is_left(rig: &Rig) {
    eventually("no layer is left", || rig.layers().is_empty());
}
