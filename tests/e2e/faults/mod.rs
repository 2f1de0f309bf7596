//! Guarantees that hold when processes are killed, disks fill or a daemon misbehaves.

mod disk;
mod fake;
mod history;
mod neighbours;

use sandboxd_tests::endurance::{self, Plan};

#[test]
fn nothing_is_lost_or_run_twice_while_the_controller_and_daemons_are_killed() {
    let report = endurance::run(&Plan {
        seed: 1,
        calls: 2000,
        sandboxes: 5,
        calls_per_kill: 40,
    });
    assert!(
        report.controllers_killed > 0
            && report.daemons_killed > 0
            && report.cut_off > 0
            && report.forks > 0
            && report.rollbacks > 0
            && report.approved > 0,
        "{report:?}"
    );
}
