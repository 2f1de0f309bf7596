//! Mixed calls over many sandboxes, while the controller and the daemons are killed at random.
//!
//! So that a leak can show, the controller is spared in the second half, and every fourth daemon throughout.
//! The seed fixes each sandbox's calls and what is killed after how many. It cannot fix where in a call a kill lands.

mod worker;

use std::{
    collections::BTreeMap,
    fs,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use futures_util::future::join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use sandboxd_fuzz::Random;
use sandboxd_proto::controller::{LogRequest, history_service_client::HistoryServiceClient};

use self::worker::Worker;
use crate::{Api, Rig, eventually, host};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Victims {
    None,
    Daemons,
    All,
}

/// The stages of a run. Each stage lasts until this percentage of the calls has been made.
const STAGES: [(u64, Victims); 5] = [
    (5, Victims::None),
    (50, Victims::All),
    (60, Victims::Daemons),
    (80, Victims::Daemons),
    (100, Victims::Daemons),
];
const SPARED: usize = 4;
/// The label of every fork and snapshot.
const BRANCH_LABEL: &str = "branch";

pub struct Plan {
    pub seed: u64,
    pub calls: u64,
    pub sandboxes: u64,
    /// The average number of calls between kills.
    pub calls_per_kill: u64,
}

#[derive(Debug)]
pub struct Report {
    pub calls: u64,
    pub controllers_killed: u64,
    pub daemons_killed: u64,
    /// The number of calls that a kill interrupted.
    pub cut_off: u64,
    pub approved: usize,
    pub forks: u64,
    pub rollbacks: u64,
    /// The resource usage after each of the `STAGES`.
    pub usage: [Usage; 5],
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub controller_kib: u64,
    /// The memory of the daemons that are never killed.
    pub daemons_kib: u64,
    pub descriptors: usize,
}

/// Runs the plan, and panics as soon as a guarantee is broken.
pub fn run(plan: &Plan) -> Report {
    let rig = Rig::default();
    let calls = AtomicU64::new(0);
    let mut random = Random(plan.seed);
    rig.configure("[profile.default.permissions]\nmode = \"allow_all\"\nask = [\"bash(tee *)\"]\n");
    let ids =
        Vec::from_iter((0..plan.sandboxes).map(|_| rig.run(&["create"]).ok().trim().to_owned()));
    let mut workers = Vec::from_iter(
        ids.iter()
            .map(|id| Worker::new(&rig, id, Random(random.below(u64::MAX)), &calls)),
    );
    for (index, worker) in workers.iter_mut().enumerate() {
        worker.may_branch = index % SPARED != 0;
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let mut work = |until, is_stormy| {
        drop(
            runtime.block_on(join_all(
                workers
                    .iter_mut()
                    .map(|worker| worker.work(until, is_stormy)),
            )),
        )
    };

    let mut controllers_killed = 0;
    let mut daemons_killed = 0;
    let usage = STAGES.map(|(share, victims)| {
        let until = plan.calls * share / 100;
        let (controllers, daemons) = thread::scope(|scope| {
            let killer = scope
                .spawn(|| kill_at_random(&rig, &ids, (plan, until, victims), &mut random, &calls));
            // A worker that panics must not leave the killer waiting.
            let storm = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                work(until, victims != Victims::None)
            }));
            if let Err(panic) = storm {
                calls.store(u64::MAX, Ordering::Relaxed);
                std::panic::resume_unwind(panic);
            }
            killer.join().unwrap()
        });
        controllers_killed += controllers;
        daemons_killed += daemons;
        for id in &ids {
            eventually("it runs again", || rig.run(&["exec", id, "true"]).code == 0);
        }
        measure(&rig, &ids)
    });
    let [warm, halfway, last_controller, _, end] = usage;
    let is_flat = |earlier: u64, later: u64| later < earlier + earlier / 5 + 4096;
    assert!(
        is_flat(last_controller.controller_kib, end.controller_kib)
            && is_flat(halfway.daemons_kib, end.daemons_kib),
        "{usage:?}"
    );
    // A daemon keeps one or two supervisors.
    assert!(
        end.descriptors <= warm.descriptors + 8 + 2 * ids.len(),
        "{usage:?}"
    );

    let history = runtime.block_on(history(&rig));
    assert_eq!(
        history
            .iter()
            .find(|(_, status)| ["running", "pending"].contains(&status.as_str())),
        None
    );
    for worker in &workers {
        worker.audit(&history);
    }
    let daemons = Vec::from_iter(ids.iter().filter_map(|id| daemon(&rig, id)));
    assert!(rig.command(&["rm"]).args(&ids).status().unwrap().success());
    rig.run(&["rm", "--label", BRANCH_LABEL]).ok();
    rig.run(&["snapshot", "rm", "--label", BRANCH_LABEL]).ok();
    eventually("no layer is left", || {
        fs::read_dir(rig.home().join("state/layers"))
            .unwrap()
            .count()
            == 0
    });
    eventually("no daemon is left", || {
        !daemons.iter().copied().any(host::is_alive)
    });
    assert_eq!(
        fs::read_dir(rig.home().join("state/sandboxes"))
            .unwrap()
            .count(),
        0
    );
    Report {
        calls: calls.load(Ordering::Relaxed),
        controllers_killed,
        daemons_killed,
        cut_off: workers.iter().map(|worker| worker.cut_off).sum(),
        approved: workers.iter().map(|worker| worker.approved.len()).sum(),
        forks: workers.iter().map(|worker| worker.forks).sum(),
        rollbacks: workers.iter().map(|worker| worker.rollbacks).sum(),
        usage,
    }
}

/// Returns how many controllers and daemons it killed.
fn kill_at_random(
    rig: &Rig,
    ids: &[String],
    (plan, until, victims): (&Plan, u64, Victims),
    random: &mut Random,
    calls: &AtomicU64,
) -> (u64, u64) {
    let mut due = calls.load(Ordering::Relaxed);
    let mut controllers = 0;
    let mut daemons = 0;
    let exposed = Vec::from_iter(
        ids.iter()
            .enumerate()
            .filter(|(index, _)| index % SPARED != 0)
            .map(|(_, id)| id),
    );
    loop {
        due += 1 + random.below(2 * plan.calls_per_kill);
        let mut victim = exposed.get(random.below(exposed.len().max(1) as u64) as usize);
        if victim.is_some() && random.below(3) == 0 && victims != Victims::Daemons {
            victim = None;
        }
        while calls.load(Ordering::Relaxed) < due.min(until) {
            thread::sleep(Duration::from_millis(1));
        }
        if calls.load(Ordering::Relaxed) >= until || victims == Victims::None {
            return (controllers, daemons);
        }
        match victim.map(|id| daemon(rig, id)) {
            None => {
                host::kill(rig.controller_pid());
                rig.run(&["ls"]).ok();
                controllers += 1;
            }
            Some(Some(pid)) => {
                daemons += u64::from(kill(Pid::from_raw(pid), Signal::SIGKILL).is_ok())
            }
            Some(None) => {}
        }
    }
}

fn daemon(rig: &Rig, id: &str) -> Option<i32> {
    rig.run(&["inspect", "--json", id]).json()["daemon_pid"]
        .as_i64()
        .map(|pid| pid as i32)
}

fn measure(rig: &Rig, ids: &[String]) -> Usage {
    let controller = rig.controller_pid();
    let daemons = Vec::from_iter(ids.iter().map(|id| daemon(rig, id).unwrap()));
    Usage {
        controller_kib: host::memory_kib(controller, "RssAnon"),
        daemons_kib: daemons
            .iter()
            .step_by(SPARED)
            .map(|pid| host::memory_kib(*pid, "RssAnon"))
            .sum(),
        descriptors: daemons
            .iter()
            .chain([&controller])
            .map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count))
            .sum(),
    }
}

/// Returns the status of each call, by its ID.
async fn history(rig: &Rig) -> BTreeMap<String, String> {
    let mut log = HistoryServiceClient::new(Api::channel(rig).await)
        .log(LogRequest::default())
        .await
        .unwrap()
        .into_inner();
    let mut statuses = BTreeMap::new();
    while let Some(entry) = log
        .message()
        .await
        .unwrap()
        .and_then(|message| message.entry)
    {
        statuses.insert(entry.call_id, entry.status);
    }
    statuses
}
