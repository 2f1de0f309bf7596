//! Pulls an image of real files from a registry on loopback, which the engine must be able to reach.

use std::process::Command;

use sandboxd_tests::{Ran, Registry, Rig, host};

use crate::{compare, direct, figures::heading, size, sources};

pub(crate) fn measure() {
    heading("Pulling an image");
    let rig = Rig::default();
    let registry = Registry::start(&rig, &[]);
    let name = format!("{}/large:1", registry.address);
    let run = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(program);
        Ran::from(
            command
                .args(arguments)
                .current_dir(&rig.root)
                .output()
                .unwrap(),
        )
        .ok()
    };

    let sources = sources();
    let layers = ["/usr/include", "/usr/bin", sources.to_str().unwrap()];
    run("umoci", &["init", "--layout", "layout"]);
    run("umoci", &["new", "--image", "layout:it"]);
    for directory in layers {
        run(
            "umoci",
            &["insert", "--image", "layout:it", directory, directory],
        );
    }
    run(
        "skopeo",
        &[
            "copy",
            "--dest-tls-verify=false",
            "oci:layout:it",
            &format!("docker://{name}"),
        ],
    );
    let megabytes = layers.map(|layer| size(layer.as_ref())).iter().sum::<u64>() / 1_000_000;

    // Neither side's turn pays for what the other has left to write.
    let ours = || {
        run("sync", &[]);
        let took = direct(&mut rig.command(&["image", "pull", &name]));
        rig.run(&["image", "rm", &name]).ok();
        took
    };
    let engines = || {
        run("sync", &[]);
        let took = direct(Command::new("docker").args(["pull", &name]));
        host::docker(&["rmi", &name]).ok();
        took
    };
    let what = format!(
        "Pull and unpack {megabytes} MB in {} layers; `docker pull`",
        layers.len()
    );
    compare(&what, Some(0.5), 3, ours, engines);
}
