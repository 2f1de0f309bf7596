//! Sandboxes on the cluster that `tests/cluster` runs.

use std::{fs, process::Command, thread};

use sandboxd_tests::{Api, Rig, host, image};

use crate::{compare, direct, figures::heading, succeed, timed};

const AT_ONCE: usize = 30;

pub(crate) fn measure() {
    heading("Kubernetes");
    let rig = Rig::default();
    let image = image("debian");
    rig.configure(&format!(
        "profile.default = {{ network = 'cluster', sandbox = {{ backend = 'kubernetes', image = '{image}' }} }}"
    ));
    rig.run(&["ls"]).ok();
    let api = Api::connect(&rig);
    let first_result = |api: &Api| {
        let id = api.create();
        succeed(api, &id, "true");
        id
    };
    let report = |what: &str, figure: String| println!("| {what} | {figure} | | | | |");
    let seconds = |work: &mut dyn FnMut()| format!("{:.1} s", timed(work).as_secs_f64());
    let mut id = String::new();
    report(
        "The first pod of an image, to its first result",
        seconds(&mut || id = first_result(&api)),
    );
    report("The next", seconds(&mut || id = first_result(&api)));

    let kubectl = |argv: &[&str]| {
        direct(
            Command::new("kubectl")
                .args(["exec", &format!("sandboxctl-{id}"), "--"])
                .args(argv),
        )
    };
    let call = || timed(|| succeed(&api, &id, "true"));
    compare(
        "A `bash` call of `true`; `kubectl exec`",
        Some(0.05),
        100,
        call,
        || kubectl(&["bash", "-c", "true"]),
    );
    let flood = ["head", "-c", "100000000", "/dev/zero"];
    compare(
        "100 MB of output; `kubectl exec`",
        None,
        5,
        || direct(rig.command(&["exec", &id, "--"]).args(flood)),
        || kubectl(&flood),
    );
    let file = rig
        .directory(&[("large", vec![1; 100_000_000])])
        .join("large");
    let copy_in = || {
        direct(
            rig.command(&["cp"])
                .arg(&file)
                .arg(format!("{id}:/tmp/large")),
        )
    };
    let kubectl_cp = || {
        direct(
            Command::new("kubectl")
                .arg("cp")
                .arg(&file)
                .arg(format!("sandboxctl-{id}:/tmp/large")),
        )
    };
    compare(
        "A 100 MB file in; `kubectl cp`",
        None,
        5,
        copy_in,
        kubectl_cp,
    );

    // A new controller, whose memory those transfers have not grown.
    drop(api);
    rig.run(&["stop"]).ok();
    rig.run(&["run", "true"]).ok();
    let controller = rig.controller_pid();
    let usage = || {
        [
            host::memory_kib(controller, "RssAnon"),
            fs::read_dir(format!("/proc/{controller}/fd"))
                .unwrap()
                .count() as u64,
        ]
    };
    let before = usage();
    let mut ids = Vec::new();
    let mut start_all = || {
        ids = thread::scope(|scope| {
            let all = Vec::from_iter(
                (0..AT_ONCE).map(|_| scope.spawn(|| first_result(&Api::connect(&rig)))),
            );
            all.into_iter().map(|one| one.join().unwrap()).collect()
        })
    };
    report(
        &format!("{AT_ONCE} pods at once, to their first results"),
        seconds(&mut start_all),
    );
    let [memory, descriptors] =
        [0, 1].map(|index| usage()[index].saturating_sub(before[index]) as f64 / AT_ONCE as f64);
    report(
        "The controller's memory for each",
        format!("{memory:.0} KiB"),
    );
    report("Its descriptors for each", format!("{descriptors:.1}"));
    let api = Api::connect(&rig);
    let busy = || host::processor_time(controller);
    let before = busy();
    (0..100)
        .flat_map(|_| &ids)
        .for_each(|id| succeed(&api, id, "true"));
    report(
        "Its processor time for a call",
        format!(
            "{:.2} ms",
            (busy() - before).as_secs_f64() * 10.0 / AT_ONCE as f64
        ),
    );
}
