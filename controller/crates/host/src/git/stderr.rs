//! Reads git's standard error, and separates progress reports from error messages.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use tokio::{io::AsyncReadExt, process::ChildStderr};

use crate::progress::ProgressReporter;

/// How much of the end of the error messages is kept.
const MAX_MESSAGE_BYTES: usize = 4000;
/// A longer line is split, so that a forge cannot make the buffer grow without end.
const MAX_LINE_BYTES: usize = 16 * MAX_MESSAGE_BYTES;

/// The starts of lines that are neither progress nor errors.
const IGNORED_PREFIXES: [&str; 5] = [
    "Cloning into",
    "Enumerating objects",
    "Total ",
    "Delta compression",
    "hint: ",
];

/// Matches a line such as `Receiving objects:  45% (9/20)`. Captures the phase, the count and the total.
static PROGRESS_LINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:remote: )?([A-Za-z ]+): +\d+% \((\d+)/(\d+)\)").expect("the pattern is fixed")
});

/// Where git's progress goes, and the label that it gets.
pub(super) struct ProgressTarget {
    pub reporter: ProgressReporter,
    pub action: String,
}

impl ProgressTarget {
    fn report(&self, line: &Captures<'_>) {
        let action = format!("{}: {}", self.action, line[1].to_lowercase());
        let done = line[2].parse().unwrap_or(0);
        let total = line[3].parse().unwrap_or(0);
        self.reporter.items(&action, done, total);
    }
}

/// Reads `stderr` to its end, forwards the progress, and returns the last error messages.
pub(super) async fn collect(mut stderr: ChildStderr, progress: Option<ProgressTarget>) -> String {
    let mut messages = String::new();
    let mut buffer = Vec::new();
    loop {
        buffer.reserve(4096);
        let has_ended = !matches!(stderr.read_buf(&mut buffer).await, Ok(1..));
        let ready = if has_ended {
            buffer.len()
        } else {
            complete_lines_len(&buffer)
        };
        for line in String::from_utf8_lossy(&buffer[..ready]).split(['\r', '\n']) {
            handle_line(line.trim(), progress.as_ref(), &mut messages);
        }
        buffer.drain(..ready);
        if has_ended {
            return messages.trim_end().to_owned();
        }
    }
}

/// How many bytes at the start of `buffer` are complete lines. A progress line ends in a carriage return.
fn complete_lines_len(buffer: &[u8]) -> usize {
    match buffer.iter().rposition(|byte| b"\r\n".contains(byte)) {
        Some(last_break) => last_break + 1,
        None if buffer.len() > MAX_LINE_BYTES => buffer.len(),
        None => 0,
    }
}

fn handle_line(line: &str, progress: Option<&ProgressTarget>, messages: &mut String) {
    if let Some(captures) = PROGRESS_LINE.captures(line) {
        if let Some(progress) = progress {
            progress.report(&captures);
        }
        return;
    }
    let text = line.trim_start_matches("remote:").trim();
    if text.is_empty() || IGNORED_PREFIXES.iter().any(|start| text.starts_with(start)) {
        return;
    }
    messages.push_str(line.trim_start_matches("fatal: "));
    messages.push('\n');
    // Only whole lines are dropped, so that no secret is cut in two before it is redacted.
    while messages.len() > MAX_MESSAGE_BYTES
        && let Some(first_break) = messages.trim_end().find('\n')
    {
        messages.drain(..=first_break);
    }
}
