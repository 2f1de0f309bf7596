//! Reads a background process's output, once or until the process exits or prints a pattern.
//!
//! The pattern is matched here and not in the daemon, so that it sees what the model sees: text without terminal escapes.

use std::{
    mem,
    time::{Duration, Instant},
};

use regex::{Regex, RegexBuilder};
use sandboxctl_sandbox::Daemon;
use sandboxctl_tools::tool::{Output, TerminalText};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Process, ReadOutputRequest, ReadOutputResponse},
};

/// The daemon answers only once a process goes idle. One that never does is checked for the pattern this often.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How much output is kept from one read to the next, for a match that spans both.
const MAX_OVERLAP: usize = 64 * 1024;
/// How much of an unfinished line that an earlier call returned can be the start of a match.
const MAX_LOOKBACK: usize = 4096;
const MAX_PATTERN_BYTES: usize = 1000;
const MAX_COMPILED_BYTES: usize = 2 << 20;

pub(super) enum Condition {
    Exit,
    Pattern(Regex),
}

impl Condition {
    pub(super) fn pattern(pattern: &str) -> Result<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(Reason::InvalidInput
                .because(format!(
                    "wait_for_pattern is longer than {MAX_PATTERN_BYTES} bytes"
                ))
                .hint("wait for a short part of the text"));
        }
        let built = RegexBuilder::new(pattern)
            .multi_line(true)
            .size_limit(MAX_COMPILED_BYTES)
            .build();
        built.map(Self::Pattern).map_err(|error| {
            Reason::InvalidInput
                .because(format!(
                    "wait_for_pattern is not a valid regular expression: {error}"
                ))
                .hint("put a backslash before special characters")
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum WaitResult {
    Matched,
    Exited,
    ExitedWithoutMatch,
    TimedOut,
}

impl WaitResult {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Matched => "matched",
            Self::Exited | Self::ExitedWithoutMatch => "exited",
            Self::TimedOut => "timed_out",
        }
    }
}

/// The totals of one call's reads, and the state after the last.
#[derive(Default)]
pub(super) struct OutputRead {
    pub process: Process,
    pub next_cursor: u64,
    pub dropped: u64,
    pub has_output: bool,
    /// `None` if the call had no condition.
    pub wait_result: Option<WaitResult>,
}

/// Writes the process's output to `output`. With a condition, it goes on until that holds or `request.wait_ms` has passed.
pub(super) async fn read(
    daemon: &Daemon,
    mut request: ReadOutputRequest,
    condition: Option<Condition>,
    output: &mut Output,
) -> Result<OutputRead> {
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms);
    let mut watcher = None;
    if let Some(Condition::Pattern(regex)) = &condition {
        let earlier = unfinished_line(daemon, &mut request).await?;
        watcher = Some(PatternWatcher::new(regex.clone(), earlier));
    }
    let mut terminal = TerminalText::default();
    let mut read = OutputRead::default();
    loop {
        if condition.is_some() {
            let mut wait = deadline.saturating_duration_since(Instant::now());
            if watcher.is_some() {
                wait = wait.min(POLL_INTERVAL);
            }
            request.wait_ms = wait.as_micros().div_ceil(1000) as u64;
        }
        let mut response = read_once(daemon, request.clone()).await?;
        show(&response, &mut terminal, output);
        request.cursor = Some(response.next_cursor);
        read.process = response.process.take().unwrap_or_default();
        read.next_cursor = response.next_cursor;
        read.dropped = read.dropped.saturating_add(response.dropped);
        read.has_output |= !response.tail.is_empty();

        if let Some(watcher) = &mut watcher
            && watcher.scan(response).await?
        {
            read.wait_result = Some(WaitResult::Matched);
        } else if !read.process.running && watcher.is_some() {
            read.wait_result = Some(WaitResult::ExitedWithoutMatch);
        } else if condition.is_none() {
            break;
        } else if !read.process.running {
            read.wait_result = Some(WaitResult::Exited);
        } else if Instant::now() >= deadline {
            read.wait_result = Some(WaitResult::TimedOut);
        }
        if read.wait_result.is_some() {
            break;
        }
    }
    terminal.finish(&mut |text| output.push(text));
    Ok(read)
}

async fn read_once(daemon: &Daemon, request: ReadOutputRequest) -> Result<ReadOutputResponse> {
    Ok(daemon.processes().read_output(request).await?.into_inner())
}

fn show(response: &ReadOutputResponse, terminal: &mut TerminalText, output: &mut Output) {
    terminal.push(&response.head, &mut |text| output.push(text));
    if response.dropped > 0 {
        mem::take(terminal).finish(&mut |text| output.push(text));
        output.push(&format!(
            "\n[{} bytes were dropped here]\n",
            response.dropped
        ));
    }
    terminal.push(&response.tail, &mut |text| output.push(text));
}

/// Returns the unfinished line that ends where `request` starts. Looking for it moves the daemon's cursor, so this also
/// makes the request's cursor explicit.
async fn unfinished_line(daemon: &Daemon, request: &mut ReadOutputRequest) -> Result<String> {
    let mut probe = ReadOutputRequest {
        wait_ms: 0,
        ..request.clone()
    };
    let unread = read_once(daemon, probe.clone()).await?;
    let start = unread
        .next_cursor
        .saturating_sub(unread.dropped)
        .saturating_sub((unread.head.len() + unread.tail.len()) as u64);
    request.cursor = Some(start);
    let length = start.min(MAX_LOOKBACK as u64);
    if length == 0 {
        return Ok(String::new());
    }
    probe.cursor = Some(start - length);
    let earlier = read_once(daemon, probe).await?;
    let bytes = if earlier.dropped > 0 {
        earlier.head
    } else {
        earlier.tail
    };
    let text = plain_text(bytes.get(..length as usize).unwrap_or_default());
    Ok(text.rsplit('\n').next().unwrap_or_default().to_owned())
}

fn plain_text(bytes: &[u8]) -> String {
    let mut plain = String::new();
    let mut terminal = TerminalText::default();
    terminal.push(bytes, &mut |text| plain.push_str(text));
    terminal.finish(&mut |text| plain.push_str(text));
    plain
}

/// Looks for a pattern in output that arrives in pieces.
#[derive(Clone)]
struct PatternWatcher {
    regex: Regex,
    /// Text right before `recent` that an earlier call returned. A match may start in it, but not end in it.
    earlier: String,
    recent: Vec<u8>,
}

impl PatternWatcher {
    fn new(regex: Regex, earlier: String) -> Self {
        Self {
            regex,
            earlier,
            recent: Vec::new(),
        }
    }

    /// Returns whether the pattern has matched. A slow pattern must not hold up other calls, so it gets a thread.
    async fn scan(&mut self, response: ReadOutputResponse) -> Result<bool> {
        if response.head.is_empty() && response.tail.is_empty() {
            return Ok(false);
        }
        let mut watcher = self.clone();
        let scanned = tokio::task::spawn_blocking(move || {
            let mut matched = watcher.push(&response.head);
            if response.dropped > 0 {
                watcher.earlier.clear();
                watcher.recent.clear();
            }
            matched |= watcher.push(&response.tail);
            (watcher, matched)
        });
        let (watcher, matched) = scanned
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        *self = watcher;
        Ok(matched)
    }

    fn push(&mut self, bytes: &[u8]) -> bool {
        if bytes.is_empty() {
            return false;
        }
        self.recent.extend_from_slice(bytes);
        let text = plain_text(&self.recent);
        let matched = self.regex.is_match(&text) || self.matches_across_calls(&text);
        if let Some(excess) = self.recent.len().checked_sub(MAX_OVERLAP) {
            // Keeping whole lines keeps the meaning of `^`.
            let partial_line =
                memchr::memchr(b'\n', &self.recent[excess..]).map_or(0, |end| end + 1);
            self.recent.drain(..excess + partial_line);
            self.earlier.clear();
        }
        matched
    }

    fn matches_across_calls(&self, text: &str) -> bool {
        let boundary = self.earlier.len();
        let joined = self.earlier.clone() + &text[..text.floor_char_boundary(MAX_LOOKBACK)];
        self.regex
            .find_iter(&joined)
            .take_while(|found| found.start() < boundary)
            .any(|found| found.end() > boundary)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn watcher(pattern: &str, earlier: &str) -> PatternWatcher {
        let Ok(Condition::Pattern(regex)) = Condition::pattern(pattern) else {
            panic!("{pattern} is not valid");
        };
        PatternWatcher::new(regex, earlier.to_owned())
    }

    #[test]
    fn a_prompt_that_was_already_returned_does_not_match_again() {
        let mut prompt = watcher(">>> ", ">>> ");
        assert!(!prompt.push(b"2\n"));
        assert!(prompt.push(b">>> "));
        assert!(watcher("^Listening", "List").push(b"ening"));
    }

    #[test]
    fn a_match_survives_the_trimming_of_old_output() {
        let mut watcher = watcher("^ready", "");
        assert!(!watcher.push(("already\n".repeat(20_000) + "rea").as_bytes()));
        assert!(watcher.recent.len() <= MAX_OVERLAP);
        assert!(watcher.push(b"dy"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_match_does_not_depend_on_where_reads_end(size in 1..30_usize) {
            let mut watcher = watcher("^prêt on 80\nok", "");
            let printed = "start\r\n\x1b[32mprêt\x1b[0m on 80\r\nok".as_bytes();
            let matches: Vec<bool> = printed.chunks(size).map(|piece| watcher.push(piece)).collect();
            prop_assert_eq!(matches.iter().position(|matched| *matched), Some(matches.len() - 1));
        }
    }
}
