//! Snapshots, forks and rollbacks on `local`.

use std::{fs, path::PathBuf, process::Command, thread, time::Duration};

use sandboxd_tests::{Api, Ran, Rig};
use serde_json::json;

use crate::{
    compare, direct,
    figures::heading,
    images::{SETTLE, first_result},
    report_memory, succeed, timed,
};

const FORKS: u64 = 100;

pub(crate) fn measure() {
    heading("Snapshots on `local`");
    let rig = Rig::with_rustup();
    rig.configure("profile.rust.sandbox.toolchains = ['rust']");
    rig.run(&["ls"]).ok();
    let api = Api::connect(&rig);
    for files in [1_000, 200_000] {
        while_idle(&api, files);
    }
    beside_a_server(&rig, &api);
    disk_of_forks(&rig, &api);
    build_on_an_overlay(&rig, &api);
}

/// A sandbox with 100 small files in each directory.
fn sandbox_with(api: &Api, files: usize) -> String {
    let id = api.create();
    let directories = files / 100;
    succeed(
        api,
        &id,
        &format!(
            "for n in $(seq {directories}); do mkdir $n; seq 3000 | (cd $n; split -l 30); done; sync"
        ),
    );
    id
}

fn while_idle(api: &Api, files: usize) {
    let id = sandbox_with(api, files);
    let start = api.snapshot(&id);
    // Each operation follows a change, so that there is something to save or to undo.
    let row = |operation: &str, work: &dyn Fn() -> Duration| {
        let after_a_change = || {
            succeed(api, &id, "echo >>1/xaa");
            let took = work();
            thread::sleep(SETTLE);
            took
        };
        let what = format!("{operation} to first result, {files} files; an empty sandbox");
        compare(&what, Some(3.0), 60, after_a_change, || {
            first_result(api, "default")
        });
    };
    row("Snapshot", &|| {
        timed(|| {
            api.snapshot(&id);
            succeed(api, &id, "true");
        })
    });
    row("Fork", &|| {
        let mut fork = String::new();
        let took = timed(|| {
            fork = api.fork(&id);
            succeed(api, &fork, "true");
        });
        api.remove(fork);
        took
    });
    row("Rollback", &|| {
        timed(|| {
            api.roll_back(&id, &start);
            succeed(api, &id, "true");
        })
    });
}

fn beside_a_server(rig: &Rig, api: &Api) {
    let earlier_layers = rig.layers();
    let id = sandbox_with(api, 50_000);
    let mut layers = rig.layers();
    layers.retain(|layer| !earlier_layers.contains(layer));
    let workspace = rig
        .home()
        .join(format!("state/layers/{}/diff/workspace", layers[0]));
    api.call(
        &id,
        "bash",
        &json!({"command": "sleep 3600", "background": true}),
    );
    api.snapshot(&id);
    let snapshot = || {
        succeed(api, &id, "echo >>1/xaa");
        timed(|| drop(api.snapshot(&id)))
    };
    let copy = || {
        let target = rig.directory::<&str>(&[]);
        let took = direct(Command::new("cp").arg("-a").arg(&workspace).arg(target));
        // Otherwise the next snapshot would wait for the copy to reach the disk.
        direct(&mut Command::new("sync"));
        took
    };
    compare(
        "Second snapshot beside a process, 1 of 50,000 files changed; `cp -a`",
        Some(0.1),
        5,
        snapshot,
        copy,
    );
    api.remove(id);
}

fn disk_of_forks(rig: &Rig, api: &Api) {
    let used_kib = || -> u64 {
        let output = Command::new("du")
            .arg("-sk")
            .arg(rig.home())
            .output()
            .unwrap();
        Ran::from(output)
            .stdout
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    let id = api.create();
    succeed(
        api,
        &id,
        "for n in $(seq 100); do head -c 10M /dev/urandom >$n; done",
    );
    let before = used_kib();
    let forks = rig.run(&["fork", &id, "--count", &FORKS.to_string()]).ok();
    report_memory(
        "Disk for each of 100 forks of a 1 GB workspace",
        used_kib().saturating_sub(before) / FORKS,
        1,
    );
    for sandbox in forks.lines().chain([id.as_str()]) {
        api.remove(sandbox.into());
    }
}

/// Builds and tests one of cargo's downloaded crates, in a sandbox that has been snapshotted and in one that has not.
fn build_on_an_overlay(rig: &Rig, api: &Api) {
    let crate_sources = downloaded_crate("memchr");
    let [layered, plain] = [(); 2].map(|()| {
        let options = ["create", "--profile", "rust", "--mode", "allow_all"];
        let id = rig.run(&options).ok().trim().to_owned();
        rig.run(&["cp", &format!("{}/src", crate_sources.display()), &format!("{id}:src")]).ok();
        let manifest = "[package]\nname = 'memchr'\nedition = '2021'\n[features]\ndefault = ['std', 'alloc']\nstd = []\nalloc = []\n";
        api.call(&id, "write", &json!({"path": "Cargo.toml", "content": manifest}));
        id
    });
    api.snapshot(&layered);
    let build = |id: &str| {
        timed(|| {
            succeed(
                api,
                id,
                "rm -rf target; cargo build -q && cargo test -q --doc memmem::find",
            )
        })
    };
    compare(
        "`cargo build` and `cargo test` on an overlay; on a plain directory",
        Some(1.05),
        10,
        || build(&layered),
        || build(&plain),
    );
}

fn downloaded_crate(name: &str) -> PathBuf {
    let registries = fs::read_dir(crate::sources()).unwrap().flatten();
    let mut crates =
        registries.flat_map(|registry| fs::read_dir(registry.path()).unwrap().flatten());
    let is_wanted = |entry: &fs::DirEntry| {
        entry
            .file_name()
            .to_string_lossy()
            .starts_with(&format!("{name}-"))
    };
    crates.find(is_wanted).unwrap().path()
}
