//! Tells a git command why it cannot write to the repository of a mounted directory.

use std::{cell::Cell, fs::File, io::Read, path::Path};

use crate::intercept::caller::Caller;

const NOTE: &str = "The repository of a mounted directory is read-only, because the host's git runs its hooks and \
    configuration. Leave the changes for the user to commit on the host, or use a sandbox that was created with --copy.";

/// These try to lock the index only to refresh it, and go on quietly without the lock.
const REFRESHING_COMMANDS: [&str; 3] = ["describe", "diff", "status"];
/// The options before a subcommand whose value can be the next argument.
const OPTIONS_WITH_VALUE: [&str; 7] = [
    "-C",
    "-c",
    "--attr-source",
    "--config-env",
    "--git-dir",
    "--namespace",
    "--work-tree",
];
const MAX_COMMAND_LINE_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub(super) struct GitNote {
    /// The thread that was told last, since one command may try several files.
    last_told: Cell<u32>,
}

impl GitNote {
    /// Call this when `caller` has been refused a change to `path`, which is in a git directory.
    pub(super) fn explain(&self, caller: Caller, path: &Path) {
        if self.last_told.get() == caller.thread_id {
            return;
        }
        let command_line = command_line(caller);
        let Some(subcommand) = git_subcommand(&command_line) else {
            return;
        };
        if path.ends_with("index.lock") && REFRESHING_COMMANDS.contains(&subcommand) {
            return;
        }
        self.last_told.set(caller.thread_id);
        caller.write_to_stderr(NOTE);
    }
}

/// The caller's arguments, each followed by NUL. Empty if the caller has gone.
fn command_line(caller: Caller) -> String {
    let mut bytes = Vec::new();
    if let Ok(file) = File::open(format!("/proc/{}/cmdline", caller.thread_id)) {
        let _ = file.take(MAX_COMMAND_LINE_BYTES).read_to_end(&mut bytes);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// `None` if the program is not git.
fn git_subcommand(command_line: &str) -> Option<&str> {
    let mut arguments = command_line.split_terminator('\0');
    if !Path::new(arguments.next()?).ends_with("git") {
        return None;
    }
    loop {
        let argument = arguments.next()?;
        if OPTIONS_WITH_VALUE.contains(&argument) {
            arguments.next();
        } else if !argument.starts_with('-') {
            return Some(argument);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_subcommand_is_found_after_gits_own_options() {
        for (line, expected) in [
            ("git commit -m status", Some("commit")),
            ("/usr/bin/git -C status --no-pager add .", Some("add")),
            ("git -c a=b --git-dir=x status", Some("status")),
            ("git --version", None),
            ("legit commit", None),
            ("", None),
        ] {
            assert_eq!(git_subcommand(&line.replace(' ', "\0")), expected, "{line}");
        }
    }
}
