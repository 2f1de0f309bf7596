//! Sends the results of numbered batches in their order, whichever thread finishes first, in bounded memory.

use std::{
    collections::BTreeMap,
    mem,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
};

use sandboxd_proto::{
    Result,
    daemon::{FileMatches, GrepResponse, Line},
    transport::CHUNK,
};

use crate::{blocking::Replies, lock};

/// How many finished batches may wait for an earlier one.
const MAX_WAITING_BATCHES: usize = 128;

/// Results that are not yet sent.
#[derive(Default)]
pub(super) struct Results {
    files: Vec<FileMatches>,
    bytes: usize,
}

impl Results {
    pub(super) fn add(&mut self, path: &str, line: Option<Line>) {
        if self.files.last().is_none_or(|last| last.path != path) {
            self.bytes += path.len() + 8;
            self.files.push(FileMatches {
                path: path.to_owned(),
                ..FileMatches::default()
            });
        }
        if let (Some(file), Some(line)) = (self.files.last_mut(), line) {
            self.bytes += line.text.len() + 16;
            file.lines.push(line);
        }
    }

    pub(super) fn add_count(&mut self, path: &str, count: u64) {
        self.bytes += path.len() + 16;
        self.files.push(FileMatches {
            path: path.to_owned(),
            lines: Vec::new(),
            count,
        });
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= CHUNK
    }
}

pub(super) struct OrderedOutput<'a> {
    replies: &'a Replies<GrepResponse>,
    state: Mutex<State>,
    advanced: Condvar,
}

#[derive(Default)]
struct State {
    /// The batch whose results are sent next.
    current_batch: usize,
    waiting: BTreeMap<usize, Results>,
    outgoing: Results,
}

impl<'a> OrderedOutput<'a> {
    pub(super) fn new(replies: &'a Replies<GrepResponse>) -> Self {
        Self {
            replies,
            state: Mutex::default(),
            advanced: Condvar::new(),
        }
    }

    /// Sends what an unfinished batch has so far, once it is that batch's turn.
    pub(super) fn send_partial(&self, batch: usize, results: &mut Results) -> Result<()> {
        self.send(
            &mut self.wait_until(|current_batch| current_batch == batch),
            mem::take(results),
        )
    }

    /// Every batch that was begun must be finished, or the later ones wait for ever.
    pub(super) fn finish(&self, batch: usize, results: Results) {
        let mut state =
            self.wait_until(|current_batch| batch - current_batch <= MAX_WAITING_BATCHES);
        state.waiting.insert(batch, results);
        loop {
            let current_batch = state.current_batch;
            let Some(results) = state.waiting.remove(&current_batch) else {
                break;
            };
            // If the caller has disconnected, the walk notices that and ends.
            let _ = self.send(&mut state, results);
            state.current_batch += 1;
        }
        self.advanced.notify_all();
    }

    /// Takes the results that belong in the last message.
    pub(super) fn take_remaining(&self) -> Vec<FileMatches> {
        mem::take(&mut lock(&self.state).outgoing).files
    }

    fn wait_until(&self, ready: impl Fn(usize) -> bool) -> MutexGuard<'_, State> {
        self.advanced
            .wait_while(lock(&self.state), |state| !ready(state.current_batch))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, state: &mut State, results: Results) -> Result<()> {
        state.outgoing.files.extend(results.files);
        state.outgoing.bytes += results.bytes;
        if !state.outgoing.is_full() {
            return Ok(());
        }
        self.replies.send(GrepResponse {
            files: mem::take(&mut state.outgoing).files,
            ..Default::default()
        })
    }
}
