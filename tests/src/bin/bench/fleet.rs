//! Sandboxes from a pool, and many at once.

use std::{fs, process::Command, thread, time::Duration};

use sandboxd_tests::{Api, Rig, eventually, host, image};

use crate::{compare, direct, report_memory, succeed, timed};

const MANY: usize = 500;
const AT_ONCE: usize = 50;

pub(crate) fn measure() {
    crate::figures::heading("Pools, and many sandboxes");
    pool();
    many();
}

fn pool() {
    let rig = Rig::default();
    let image = image("debian");
    rig.configure(&format!(
        "profile.default.sandbox = {{ image = '{image}', pool = 2 }}"
    ));
    rig.run(&["run", "true"]).ok();
    let api = Api::connect(&rig);
    // Neither side is timed while the pool refills.
    let full = || {
        eventually("the pool is full", || {
            rig.run(&["status", "--json"]).json()["warm"] == 2
        })
    };
    let first_result = || {
        full();
        let mut id = String::new();
        let took = timed(|| {
            id = api.create();
            succeed(&api, &id, "true");
        });
        api.remove(id);
        full();
        took
    };
    let name = format!("floor-{}", std::process::id());
    let docker = || {
        let took = direct(Command::new("docker").args([
            "run",
            "--name",
            &name,
            "--entrypoint=true",
            &image,
        ]));
        host::docker(&["rm", &name]).ok();
        took
    };
    compare(
        "Docker sandbox from a pool to first result; `docker run true`",
        Some(0.05),
        40,
        first_result,
        docker,
    );
}

fn many() {
    let rig = Rig::default();
    let before = kernel_kib();
    rig.run(&["ls"]).ok();
    let took = timed(|| {
        thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    let api = Api::connect(&rig);
                    (0..MANY / AT_ONCE).for_each(|_| succeed(&api, &api.create(), "true"));
                });
            }
        })
    });
    thread::sleep(Duration::from_secs(3));
    let own = processes_kib(&rig, MANY);
    println!(
        "| {MANY} `local` sandboxes to their first results, {AT_ONCE} at a time | {:.1} s | | | | |",
        took.as_secs_f64()
    );
    report_memory(
        "Each of those, with its share of the controller",
        own / MANY as u64,
        8,
    );
    report_memory(
        "The same with the kernel's memory",
        (own + kernel_kib().saturating_sub(before)) / MANY as u64,
        8,
    );
}

/// The kernel's own memory, for the whole machine.
pub(crate) fn kernel_kib() -> u64 {
    let fields = ["Slab", "KernelStack", "PageTables", "Percpu"];
    fields.iter().map(|field| kib("/proc/meminfo", field)).sum()
}

/// The proportional memory of the controller, and of the daemons and supervisors of its `count` sandboxes.
pub(crate) fn processes_kib(rig: &Rig, count: usize) -> u64 {
    let all = rig.run(&["ls", "--json"]).json();
    let daemons = Vec::from_iter(
        all.as_array()
            .unwrap()
            .iter()
            .map(|sandbox| sandbox["daemon_pid"].as_i64().unwrap()),
    );
    assert_eq!(daemons.len(), count);
    let with_helpers = |daemon: &i64| {
        format!(
            "{daemon} {}",
            fs::read_to_string(format!("/proc/{daemon}/task/{daemon}/children")).unwrap()
        )
    };
    let processes = Vec::from_iter(
        daemons
            .iter()
            .map(with_helpers)
            .chain([rig.controller_pid().to_string()]),
    )
    .join(" ");
    processes
        .split_whitespace()
        .map(|pid| kib(&format!("/proc/{pid}/smaps_rollup"), "Pss:"))
        .sum()
}

fn kib(file: &str, field: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap();
    text.lines()
        .find(|line| line.starts_with(field))
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}
