//! `image build` on the local backend.

mod cache;
mod like_docker;
mod refusals;
mod sandboxing;
mod syntax;

use std::{
    collections::HashMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use sandboxd_tests::{Ran, Rig};
use serde_json::Value;

const FROM: &str = "FROM sandboxd-test/busybox:2\n";

/// A rig that has the image in [`FROM`].
fn with_busybox(rig: Rig) -> Rig {
    rig.import_image("busybox");
    rig
}

/// A context whose Dockerfile starts with [`FROM`].
fn context(rig: &Rig, instructions: &str) -> PathBuf {
    rig.directory(&[("Dockerfile", format!("{FROM}{instructions}"))])
}

/// Builds the image `built`.
fn build(rig: &Rig, context: &Path, options: &[&str]) -> Ran {
    let command = ["image", "build", "--backend", "local", "--tag", "built"];
    rig.run(&[&command, options, &[context.to_str().unwrap()]].concat())
}

/// Builds the image `built`, and returns the log.
#[track_caller]
fn build_log(rig: &Rig, context: &Path, options: &[&str]) -> String {
    let ran = build(rig, context, options);
    assert_eq!((ran.code, &*ran.stdout), (0, "built\n"), "{}", ran.stderr);
    ran.stderr
}

/// Runs a script as root in the image `built`.
#[track_caller]
fn sh(rig: &Rig, script: &str) -> String {
    let options = [
        "run",
        "--backend",
        "local",
        "--image",
        "built",
        "--user",
        "0",
    ];
    rig.run(&[&options[..], &["--", "/bin/sh", "-c", script]].concat())
        .ok()
}

/// The OCI configuration of the image `built`.
fn config(rig: &Rig) -> Value {
    let path = rig.directory::<&str>(&[]).join("image.tar");
    rig.run(&["image", "export", "built", path.to_str().unwrap()])
        .ok();
    let mut documents = HashMap::new();
    for entry in tar::Archive::new(fs::File::open(path).unwrap())
        .entries()
        .unwrap()
    {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        if let Ok(json) = serde_json::from_slice::<Value>(&content) {
            documents.insert(entry.path().unwrap().display().to_string(), json);
        }
    }
    let blob = |descriptor: &Value| {
        &documents[&format!(
            "blobs/{}",
            descriptor["digest"].as_str().unwrap().replace(':', "/")
        )]
    };
    blob(&blob(&documents["index.json"]["manifests"][0])["config"]).clone()
}

fn layer_count(rig: &Rig) -> usize {
    let entries = fs::read_dir(rig.home().join("state/layers")).unwrap();
    entries
        .flatten()
        .filter(|entry| entry.path().is_dir())
        .count()
}
