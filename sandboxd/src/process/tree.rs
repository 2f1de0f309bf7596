//! Finds and signals the descendants of a process. It needs no thread and no child, so it works at the process limit.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    os::unix::fs::MetadataExt,
};

use nix::{
    sys::signal::{self, Signal},
    unistd::Pid,
};

/// Sends SIGTERM to every descendant, and SIGCONT so that stopped ones receive it.
pub(super) fn terminate(root: Pid) {
    for process in descendants(root, &BTreeSet::new()) {
        let _ = signal::kill(process, Signal::SIGTERM);
        let _ = signal::kill(process, Signal::SIGCONT);
    }
}

/// Kills every descendant outside the `excluded` subtrees. All are stopped first, so that none can fork meanwhile.
pub(super) fn kill(root: Pid, excluded: &BTreeSet<Pid>) {
    let mut stopped = BTreeSet::new();
    for _ in 0..20 {
        let before = stopped.len();
        for process in descendants(root, excluded) {
            if stopped.insert(process) {
                let _ = signal::kill(process, Signal::SIGSTOP);
            }
        }
        if stopped.len() == before {
            break;
        }
    }
    for process in stopped {
        let _ = signal::kill(process, Signal::SIGKILL);
    }
}

/// Lists the descendants of `root` outside the `excluded` subtrees, parents before their children.
pub(super) fn descendants(root: Pid, excluded: &BTreeSet<Pid>) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(process) = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
        else {
            continue;
        };
        if let Some(parent) = fs::read(entry.path().join("stat"))
            .ok()
            .and_then(|stat| parent_pid(&stat))
        {
            children
                .entry(parent)
                .or_default()
                .push(Pid::from_raw(process));
        }
    }
    let mut found = vec![root];
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        for child in children.remove(parent).unwrap_or_default() {
            if !excluded.contains(&child) {
                found.push(child);
            }
        }
        next += 1;
    }
    found.split_off(1)
}

/// Counts the sandbox's processes and threads. Returns 0 unless the daemon is PID 1, as `/proc` then shows the host's.
pub(super) fn count_tasks() -> u32 {
    if std::process::id() != 1 {
        return 0;
    }
    let Ok(entries) = fs::read_dir("/proc") else {
        return 0;
    };
    let mut tasks = 0;
    for entry in entries.flatten() {
        let is_process = entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
        if is_process && let Ok(threads) = fs::metadata(entry.path().join("task")) {
            // A directory has two links, plus one for each subdirectory.
            tasks += threads.nlink().saturating_sub(2) as u32;
        }
    }
    tasks
}

/// Whether any thread of `process` is neither stopped nor dead.
pub(super) fn is_running(process: Pid) -> bool {
    let state = |stat: Vec<u8>| stat.get(memchr::memrchr(b')', &stat)? + 2).copied();
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten()
        .flatten();
    threads
        .filter_map(|thread| state(fs::read(thread.path().join("stat")).ok()?))
        .any(|state| !b"TtZX".contains(&state))
}

/// Splits `/proc/PID/stat` from the state on. A process chooses the name in brackets, so parsing starts after the last
/// `)`.
pub(super) fn stat_fields(stat: &[u8]) -> Option<impl Iterator<Item = &str>> {
    let rest = str::from_utf8(&stat[memchr::memrchr(b')', stat)? + 1..]).ok()?;
    Some(rest.split_ascii_whitespace())
}

pub(super) fn parent_pid(stat: &[u8]) -> Option<Pid> {
    stat_fields(stat)?.nth(1)?.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_parent() {
        assert_eq!(
            parent_pid(b"42 (\xff) S 1 (x) S 7 42 42 0"),
            Some(Pid::from_raw(7))
        );
    }
}
