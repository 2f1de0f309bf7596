//! Reads directories on helper threads before the walk reaches them, in bounded memory.

use std::{
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
};

use super::dir_filter::{DirFilter, Directory, Item};
use crate::lock;

/// Helpers pause once this many items are buffered, and resume when the walk has taken half of them.
const MAX_BUFFERED: usize = 16_384;
/// A compiled ignore file counts as this many items.
const RULES_COST: usize = 256;

pub(super) type Listing = io::Result<Vec<Item<Arc<Slot>>>>;

/// A directory, and its listing once some thread has read it.
pub(super) struct Slot {
    pub directory: Directory,
    /// Held while the directory is read.
    state: Mutex<State>,
}

enum State {
    Unread,
    /// The listing, and how much it counts toward `MAX_BUFFERED`.
    Read(Listing, usize),
    Taken,
}

impl Slot {
    pub(super) fn new(directory: Directory) -> Arc<Self> {
        Arc::new(Self {
            directory,
            state: Mutex::new(State::Unread),
        })
    }
}

pub(super) struct Prefetcher {
    dir_filter: DirFilter,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// A stack, with the directory that the walk needs next on top.
    unread: Vec<Arc<Slot>>,
    buffered: usize,
    idle_helpers: usize,
    stopped: bool,
}

impl Queue {
    fn next(&mut self) -> Option<Arc<Slot>> {
        if self.buffered < MAX_BUFFERED {
            self.unread.pop()
        } else {
            None
        }
    }
}

impl Prefetcher {
    pub(super) fn new(dir_filter: DirFilter) -> Self {
        Self {
            dir_filter,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Returns a directory's listing, and reads it now if no helper has. The walk calls this once for each slot.
    pub(super) fn take(&self, slot: &Arc<Slot>) -> Listing {
        lock(&self.queue)
            .unread
            .pop_if(|next| Arc::ptr_eq(next, slot));
        // While a helper reads this directory, read others instead of waiting.
        while slot.state.try_lock().is_err() {
            let Some(other) = lock(&self.queue).next() else {
                break;
            };
            self.read(&other);
        }
        self.read(slot);
        let State::Read(listing, cost) = std::mem::replace(&mut *lock(&slot.state), State::Taken)
        else {
            return Ok(Vec::new());
        };
        self.update_queue(|queue| queue.buffered -= cost);
        listing
    }

    /// Reads queued directories until [`Self::stop`] is called.
    pub(super) fn run_helper(&self) {
        let mut queue = lock(&self.queue);
        while !queue.stopped {
            if let Some(slot) = queue.next() {
                drop(queue);
                self.read(&slot);
                queue = lock(&self.queue);
            } else {
                queue.idle_helpers += 1;
                queue = self
                    .changed
                    .wait(queue)
                    .unwrap_or_else(PoisonError::into_inner);
                queue.idle_helpers -= 1;
            }
        }
    }

    pub(super) fn stop(&self) {
        lock(&self.queue).stopped = true;
        self.changed.notify_all();
    }

    fn read(&self, slot: &Slot) {
        let mut state = lock(&slot.state);
        if !matches!(*state, State::Unread) {
            return;
        }
        let listing = self.dir_filter.read(&slot.directory, Slot::new);
        let items = listing.as_deref().unwrap_or_default();
        let subdirectories = items.iter().rev().filter_map(|item| match item {
            Item::Directory(slot) => Some(slot),
            _ => None,
        });
        let mut cost = 1 + items.len();
        // If this directory has ignore rules of its own, its subdirectories keep them in memory.
        if let Some(subdirectory) = subdirectories.clone().next()
            && !subdirectory.directory.rules.ptr_eq(&slot.directory.rules)
        {
            cost += RULES_COST;
        }
        self.update_queue(|queue| {
            queue.unread.extend(subdirectories.cloned());
            queue.buffered += cost;
        });
        *state = State::Read(listing, cost);
    }

    fn update_queue(&self, update: impl FnOnce(&mut Queue)) {
        let mut queue = lock(&self.queue);
        update(&mut queue);
        if queue.idle_helpers > 0 && queue.unread.len() > 1 && queue.buffered < MAX_BUFFERED / 2 {
            self.changed.notify_one();
        }
    }
}
