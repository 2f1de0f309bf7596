//! What a `local` sandbox takes from its host, and hosts that are laid out differently from the one that runs the tests.

mod installs;
mod layouts;

use sandboxd_tests::Target;

#[test]
fn probes_see_the_processors_and_no_other_hardware() {
    probes_see_the_processors(Target::Local);
}

in_each_user_mode!(probes_see_the_processors);

fn probes_see_the_processors(target: Target) {
    let probes =
        "lscpu --parse=CPU,CORE,SOCKET,NODE | grep -v '^#'; nproc --all; getconf _NPROCESSORS_ONLN";
    let sandbox = target.sandbox();
    let mut on_host = sandbox.rig.program("sh");
    let expected = sandboxd_tests::Ran::from(on_host.args(["-c", probes]).output().unwrap()).ok();

    assert_eq!(sandbox.sh(probes), expected);
    let listed =
        sandbox.sh("cd /sys; ls -d */*; ls -d devices/system/* kernel/*/* 2>/dev/null; true");
    let allowed = [
        "devices/system",
        "devices/system/cpu",
        "devices/system/node",
        "fs/cgroup",
        "kernel/mm",
        "kernel/mm/transparent_hugepage",
    ];
    assert!(
        listed.lines().all(|path| allowed.contains(&path)),
        "{listed}"
    );
    sandbox
        .exec(&[], &["mkdir", "/sys/class"])
        .refused(1, &["Read-only file system"]);
}
