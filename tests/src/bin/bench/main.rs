//! Measures each figure beside its floor and its peers, in one run. They take turns, so that all meet the same noise.
//!
//! It needs a release build of `sandboxctl` beside it, and what docs/testing.md lists.
#![allow(
    clippy::unwrap_used,
    reason = "a benchmark that fails has no figure to give"
)]

mod checkpoints;
mod figures;
mod fleet;
mod git;
mod growth;
mod images;
mod kubernetes;
mod lsp;
mod mount;
mod network;
mod peers;
mod pull;
mod ranking;
mod search;
mod snapshots;
mod start;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use figures::{compare, direct, report_memory, timed};
use sandboxd_tests::Api;
use serde_json::json;

fn main() {
    // These two run in other network namespaces than the rest.
    match env::args().nth(1).as_deref() {
        Some("kubernetes") => return kubernetes::measure(),
        Some("pull") => return pull::measure(),
        _ => {}
    }
    let groups: [(&str, fn()); 13] = [
        ("peers", peers::measure),
        ("start", start::measure),
        ("images", images::measure),
        ("snapshots", snapshots::measure),
        ("checkpoints", checkpoints::measure),
        ("mount", mount::measure),
        ("search", search::measure),
        ("fleet", fleet::measure),
        ("git", git::measure),
        ("lsp", lsp::measure),
        ("network", network::measure),
        ("ranking", ranking::measure),
        ("growth", growth::measure),
    ];
    let wanted = Vec::from_iter(env::args().skip(1));
    assert!(
        wanted
            .iter()
            .all(|word| groups.iter().any(|(name, _)| name == word)),
        "the parts are {:?}",
        groups.map(|group| group.0)
    );
    groups
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
        .for_each(|(_, measure)| measure());
}

/// The sources that cargo downloaded.
fn sources() -> PathBuf {
    env::var_os("CARGO_HOME")
        .map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from)
        .join("registry/src")
}

fn succeed(api: &Api, sandbox: &str, command: &str) {
    let result = api.call(sandbox, "bash", &json!({"command": command}));
    assert!(
        result.data_json.contains(r#""exit_code":0"#),
        "{}",
        result.text
    );
}

fn size(path: &Path) -> u64 {
    let metadata = path.symlink_metadata().unwrap();
    if !metadata.is_dir() {
        return metadata.len();
    }
    let entries = fs::read_dir(path).unwrap();
    entries.map(|entry| size(&entry.unwrap().path())).sum()
}
