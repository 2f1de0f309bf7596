//! A sandbox's egress, with real clients, against servers on the host's loopback.

mod clients;
mod forward;
mod proxy;
mod routes;

use sandboxd_tests::{Rig, Sandbox, Target};
use serde_json::Value;

/// The names that stand for the host's loopback.
const NAMES: &str =
    "hosts = { 'files.example.com' = '127.0.0.1', 'other.example.com' = '127.0.0.1' }";

fn sandbox(target: Target, rig: Rig, network: &str) -> Sandbox {
    rig.configure(&format!("[profile.default.network]\n{NAMES}\n{network}"));
    target.sandbox_in(rig, &["--mode", "allow_all"])
}

/// Returns a command that prints a page, or fails.
fn get(sandbox: &Sandbox, url: &str) -> String {
    format!(
        "{} {url}",
        if sandbox.target == Target::Busybox {
            "wget -q -O -"
        } else {
            "curl --silent --fail"
        }
    )
}

/// Returns the summary and status of each history entry for `tool`, oldest first.
fn recorded(sandbox: &Sandbox, tool: &str) -> Vec<String> {
    let log = sandbox.rig.run(&["log", "--json", &sandbox.id]).json();
    let words = |entry: &Value| {
        ["summary", "status"]
            .map(|field| entry[field].as_str().unwrap())
            .join(" ")
    };
    log.as_array()
        .unwrap()
        .iter()
        .filter(|entry| entry["tool"] == tool)
        .map(words)
        .collect()
}
