//! Installing the product as a new user would.

use std::{path::Path, process::Command};

use sandboxd_tests::{Ran, Rig};

use crate::copy::git;

#[test]
#[ignore = "run by tests/run full"]
fn slow_installed_from_git_outside_the_checkout_it_runs_the_first_example() {
    let builder = Rig::default();
    let mut rig = Rig::ordinary();
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    git(
        &builder,
        &builder.root,
        &["clone", "--quiet", checkout.to_str().unwrap(), "clone"],
    );
    let mut install = Command::new(env!("CARGO"));
    install.args([
        "install",
        "--locked",
        "--git",
        &format!("file://{}/clone", builder.root.display()),
        "sandboxctl",
        "--root",
    ]);
    // Cargo needs its own settings, and fetches only from the clone and the registry that it is set to use.
    Ran::from(
        install
            .arg(rig.root.join("installed"))
            .current_dir(&builder.root)
            .env_remove("CARGO_TARGET_DIR")
            .output()
            .unwrap(),
    )
    .ok();
    drop(builder);

    rig.binary = rig.root.join("installed/bin/sandboxctl");
    let said = rig
        .run(&["run", "--", "sh", "-c", "echo hello from $(hostname)"])
        .ok();

    assert!(
        rig.run(&["log", said.strip_prefix("hello from ").unwrap().trim()])
            .ok()
            .contains("exit code 0")
    );
}
