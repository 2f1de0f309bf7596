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

/// Asks every descendant to end.
pub(super) fn terminate(root: Pid) {
    for process in descendants(root, &BTreeSet::new()) {
        let _ = signal::kill(process, Signal::SIGTERM);
        let _ = signal::kill(process, Signal::SIGCONT);
    }
}

/// Kills every descendant, but for the `spared` and theirs. They are all stopped first, so that none forks meanwhile.
pub(super) fn kill(root: Pid, spared: &BTreeSet<Pid>) {
    let mut stopped = BTreeSet::new();
    for _ in 0..20 {
        let before = stopped.len();
        for process in descendants(root, spared) {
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

/// Parents come before their children.
pub(super) fn descendants(root: Pid, spared: &BTreeSet<Pid>) -> Vec<Pid> {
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
            .and_then(|stat| parent(&stat))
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
        found.extend(
            children
                .remove(parent)
                .into_iter()
                .flatten()
                .filter(|child| !spared.contains(child)),
        );
        next += 1;
    }
    found.split_off(1)
}

/// The processes and threads of the sandbox. 0 where the daemon is not its first, and so shares the machine's.
pub(super) fn count_tasks() -> u32 {
    let all = Some("/proc")
        .filter(|_| std::process::id() == 1)
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let processes = all.filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit());
    // Like any folder, it has two links and one for each folder in it.
    processes
        .filter_map(|entry| fs::metadata(entry.path().join("task")).ok())
        .map(|threads| threads.nlink().saturating_sub(2) as u32)
        .sum()
}

/// Whether any of its threads is neither stopped nor dead.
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

/// The process chooses its own name, which stands in brackets before the state and the parent.
fn parent(stat: &[u8]) -> Option<Pid> {
    let rest = str::from_utf8(&stat[memchr::memrchr(b')', stat)? + 1..]).ok()?;
    rest.split_ascii_whitespace()
        .nth(1)?
        .parse()
        .ok()
        .map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_the_parent() {
        assert_eq!(
            parent(b"42 (\xff) S 1 (x) S 7 42 42 0"),
            Some(Pid::from_raw(7))
        );
    }
}
