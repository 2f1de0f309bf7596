//! `cp` onto existing files.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use sandboxd_tests::Target;

everywhere!(
    cp_refuses_a_read_only_file_and_copies_nothing,
    cp_keeps_the_mode_of_a_file_that_it_replaces
);

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

fn cp_refuses_a_read_only_file_and_copies_nothing(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    let old = rig.directory(&[("a", "old"), ("sub/locked", "old")]);
    let new = rig.directory(&[("a", "new"), ("sub/locked", "new"), ("z", "new")]);
    set_mode(&old.join("sub/locked"), 0o444);
    let inside = |path: &str| format!("{}:{path}", sandbox.id);
    let contents = |directory: &Path| format!("{}/.", directory.display());
    // The second copy meets a read-only file that already has the content.
    for (directory, name) in [(&old, "old/"), (&old, "old/"), (&new, "new/")] {
        rig.run(&["cp", &contents(directory), &inside(name)]).ok();
    }

    rig.run(&["cp", &contents(&new), &inside("old")])
        .refused(1, &["sub/locked", "read-only"]);
    rig.run(&["cp", &inside("new/."), &contents(&old)])
        .refused(1, &["sub/locked", "read-only"]);
    rig.run(&[
        "cp",
        &inside("new/a"),
        old.join("sub/locked").to_str().unwrap(),
    ])
    .refused(1, &["read-only"]);

    for directory in [sandbox.fetch("old"), old] {
        assert_eq!(directory.read_dir().unwrap().count(), 2);
        assert_eq!(
            ["a", "sub/locked"].map(|name| fs::read_to_string(directory.join(name)).unwrap()),
            ["old", "old"]
        );
        assert_eq!(mode(&directory.join("sub/locked")), 0o444);
    }
}

fn cp_keeps_the_mode_of_a_file_that_it_replaces(target: Target) {
    let sandbox = target.sandbox();
    let rig = &sandbox.rig;
    for (old_mode, new_mode, result) in [
        (0o664, 0o600, 0o664),
        (0o755, 0o444, 0o755),
        (0o640, 0o777, 0o750),
    ] {
        let directory = rig.directory(&[("old", "old"), ("new", "new")]);
        set_mode(&directory.join("old"), old_mode);
        set_mode(&directory.join("new"), new_mode);
        let inside = format!("{}:{old_mode}", sandbox.id);
        rig.run(&["cp", directory.to_str().unwrap(), &inside]).ok();

        rig.run(&[
            "cp",
            directory.join("new").to_str().unwrap(),
            &format!("{inside}/old"),
        ])
        .ok();
        rig.run(&[
            "cp",
            &format!("{inside}/new"),
            directory.join("old").to_str().unwrap(),
        ])
        .ok();

        for file in [
            sandbox.fetch(&format!("{old_mode}/old")),
            directory.join("old"),
        ] {
            assert_eq!(
                (fs::read_to_string(&file).unwrap().as_str(), mode(&file)),
                ("new", result)
            );
        }
    }
}
