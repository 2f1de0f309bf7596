//! The image store of the `local` backend: `image pull`, `import`, `export`, `ls`, `rm` and `prune`.

mod archives;
pub(crate) mod fixtures;
mod hostile;
mod keeping;
mod pulls;
mod registry;
mod trees;

use std::{fs, path::PathBuf, process::Command};

use sandboxd_tests::{Ran, Rig, eventually};

use self::fixtures::TestImage;

pub(crate) fn import(rig: &Rig, image: &TestImage, name: &str) -> Ran {
    rig.run_with_input(&["image", "import", "-"], &image.archive(name))
}

/// The name in each row of `image ls`, or `<none>`.
pub(crate) fn names(rig: &Rig) -> Vec<String> {
    let listed = rig.run(&["image", "ls", "--json"]).json();
    let rows = listed.as_array().unwrap().iter();
    rows.map(|row| row["name"].as_str().unwrap_or("<none>").into())
        .collect()
}

/// The directory with the files of each stored layer.
fn layers(rig: &Rig) -> Vec<PathBuf> {
    let mut layers = Vec::new();
    for entry in fs::read_dir(rig.home().join("state/layers"))
        .unwrap()
        .flatten()
    {
        if entry.path().is_dir() && entry.file_name() != "base" {
            layers.push(entry.path().join("diff"));
        }
    }
    layers
}

/// The path of a file that exactly one layer has.
#[track_caller]
fn stored(rig: &Rig, path: &str) -> PathBuf {
    let mut found: Vec<_> = layers(rig).iter().map(|layer| layer.join(path)).collect();
    found.retain(|path| path.symlink_metadata().is_ok());
    assert_eq!(found.len(), 1, "{path}: {found:?}");
    found.remove(0)
}

#[track_caller]
pub(crate) fn assert_store_empties(rig: &Rig) {
    assert_eq!(names(rig), [""; 0]);
    eventually("no layer is left", || layers(rig).is_empty());
}

/// Runs a program of the host in the rig's directory, and returns its output.
#[track_caller]
fn tool(rig: &Rig, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program)
        .args(arguments)
        .current_dir(&rig.root)
        .output();
    Ran::from(output.unwrap()).ok()
}

/// Runs a script in a new `local` sandbox of an image.
fn run_in(rig: &Rig, image: &str, script: &str) -> Ran {
    rig.run(&[
        "run",
        "--backend",
        "local",
        "--image",
        image,
        "--",
        "sh",
        "-c",
        script,
    ])
}
