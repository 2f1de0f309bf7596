//! Images on `local`, beside a sandbox without one and beside the engines.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use sandboxd_tests::{Api, Rig, UserMode, host, image};

use crate::{
    compare, direct,
    figures::heading,
    fleet::{kernel_kib, processes_kib},
    report_memory, succeed, timed,
};

const MANY: usize = 1000;
/// The engine's rate is taken from fewer containers.
const MANY_CONTAINERS: usize = 128;
const AT_ONCE: usize = 64;
/// The kernel takes namespaces down in its own time, and would do so during the next turn.
pub(crate) const SETTLE: Duration = Duration::from_millis(30);

pub(crate) fn measure() {
    heading("Images on `local`");
    for mode in [UserMode::Subuid, UserMode::Emulated] {
        let rig = rig_with_image(mode);
        beside_no_image(&Api::connect(&rig), mode);
    }
    let rig = rig_with_image(UserMode::Reserved);
    let api = Api::connect(&rig);
    beside_no_image(&api, UserMode::Reserved);
    compare(
        "The same; `docker run --rm --network none true`",
        Some(1.0 / 15.0),
        40,
        || first_result(&api, "image"),
        docker_run,
    );
    with_a_repository(&rig, &api);
    beside_podman();
    many(&rig);
}

/// Has the profiles `default`, without an image, `image`, and `task`, whose image is yet to be built.
pub(crate) fn rig_with_image(mode: UserMode) -> Rig {
    let rig = mode.rig();
    let name = image("debian");
    rig.configure(&format!(
        "max_sandboxes = 2000\nprofile.image.sandbox = {{ backend = 'local', image = '{name}' }}\n\
         profile.task.sandbox = {{ backend = 'local', image = 'task' }}"
    ));
    rig.run_with_input(
        &["image", "import", "-"],
        &host::docker(&["save", &name]).bytes,
    )
    .ok();
    rig
}

pub(crate) fn first_result(api: &Api, profile: &str) -> Duration {
    let mut id = String::new();
    let took = timed(|| {
        id = api.create_from(profile);
        succeed(api, &id, "true");
    });
    api.remove(id);
    thread::sleep(SETTLE);
    took
}

fn beside_no_image(api: &Api, mode: UserMode) {
    compare(
        &format!("Image sandbox to first result, user mode {mode:?}; no image"),
        Some(1.3),
        200,
        || first_result(api, "image"),
        || first_result(api, "default"),
    );
}

/// The images of evaluation tasks have a repository in their working directory.
fn with_a_repository(rig: &Rig, api: &Api) {
    let dockerfile = format!(
        "FROM {}\nRUN cp -r /usr/share /usr/lib . && git init -q && git add . \
         && git -c gc.auto=0 -c user.name=t -c user.email=t@example.com commit -qm first && git gc -q",
        image("debian")
    );
    let context = rig.directory(&[("Dockerfile", dockerfile)]);
    rig.run(&["image", "build", "--tag", "task", context.to_str().unwrap()])
        .ok();
    compare(
        "The same with a repository in the image's WORKDIR; no image",
        Some(1.3),
        200,
        || first_result(api, "task"),
        || first_result(api, "default"),
    );
}

fn docker_run() -> Duration {
    let arguments = [
        "run",
        "--rm",
        "--network=none",
        "--entrypoint=true",
        &image("debian"),
    ];
    direct(Command::new("docker").args(arguments))
}

/// Compares whole commands, both run by an ordinary user with subordinate IDs.
fn beside_podman() {
    let rig = rig_with_image(UserMode::Subuid);
    let name = image("debian");
    let archive = rig.root.join("image.tar");
    fs::write(&archive, host::docker(&["save", &name]).bytes).unwrap();
    let podman = |arguments: &[&str]| {
        let mut command = rig.program("podman");
        command
            .env("XDG_RUNTIME_DIR", rig.root.join("user"))
            // Some versions default to a driver that copies the image for each container.
            .arg("--storage-driver=overlay")
            .args(arguments);
        command
    };
    let run = ["run", "--rm", "--network=none", "--entrypoint=true", &name];
    let works = |arguments: &[&str]| {
        podman(arguments)
            .output()
            .is_ok_and(|output| output.status.success())
    };
    if works(&["load", "--input", archive.to_str().unwrap()]) && works(&run) {
        compare(
            "`sandboxctl run`, whole process; rootless `podman run --rm --network none`",
            None,
            20,
            || direct(&mut rig.command(&["run", "--profile", "image", "true"])),
            || direct(&mut podman(&run)),
        );
    } else {
        println!("| Rootless Podman does not run here | | | | | |");
    }
    // This ends the process with which Podman holds its user namespace.
    works(&["system", "migrate"]);
}

fn many(rig: &Rig) {
    let kernel_before = kernel_kib();
    let ours = rate(MANY, || {
        let api = Api::connect(rig);
        succeed(&api, &api.create_from("image"), "true");
    });
    thread::sleep(Duration::from_secs(3));
    let own = processes_kib(rig, MANY);
    let with_kernel = own + kernel_kib().saturating_sub(kernel_before);
    let engines = rate(MANY_CONTAINERS, || {
        docker_run();
    });
    let ratio = ours / engines;
    println!(
        "| Image sandboxes a second, of {MANY}, {AT_ONCE} at a time; `docker run` | {ours:.1} | {engines:.1} | {ratio:.1}× | {} |",
        crate::figures::verdict("20×", ratio >= 20.0)
    );
    report_memory(
        "Each of those, with its share of the controller",
        own / MANY as u64,
        2,
    );
    report_memory(
        "The same with the kernel's memory",
        with_kernel / MANY as u64,
        2,
    );
}

/// How many times a second `work` gets done.
fn rate(count: usize, work: impl Fn() + Sync) -> f64 {
    let started = AtomicUsize::new(0);
    let took = timed(|| {
        thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    while started.fetch_add(1, Ordering::Relaxed) < count {
                        work();
                    }
                });
            }
        })
    });
    count as f64 / took.as_secs_f64()
}
