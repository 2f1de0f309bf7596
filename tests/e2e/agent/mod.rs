//! `sandboxctl agent`, against a scripted chat server.

mod example;
mod handoffs;
mod order;
mod replies;
mod single;
mod teams;

use sandboxd_tests::{Rig, Service};
use serde_json::Value;

/// Returns a rig whose default profile uses `model`, followed by the keys in `more`.
fn rig(model: &Service, more: &str) -> Rig {
    let rig = Rig::default();
    rig.configure(&format!("[profile.default]\n{}\n{more}", model.as_model()));
    rig
}

/// Runs a task in a new sandbox named `box`, and returns its outcome.
#[track_caller]
fn run(rig: &Rig, options: &[&str], task: &str) -> Value {
    let ran = rig.run(&[&["agent", "--json", "--name", "box"], options, &[task]].concat());
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.json()
}

fn log(rig: &Rig, tool: &str) -> Vec<Value> {
    rig.run(&["log", "--json"])
        .json()
        .as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["tool"] == tool)
        .cloned()
        .collect()
}
