//! Reads folders on other threads before a walk gets to them, in bounded memory.

use std::{
    io,
    sync::{Arc, Condvar, Mutex, PoisonError},
};

use super::sieve::{Folder, Item, Sieve};
use crate::lock;

/// Helpers rest once this many items wait for the walk, until half of them have gone.
const MAX_WAITING: usize = 16_384;
/// What a compiled ignore file counts for.
const SIZE_OF_RULES: usize = 256;

pub(super) type Listing = io::Result<Vec<Item<Arc<Slot>>>>;

pub(super) struct Slot {
    pub folder: Folder,
    /// Held while the folder is read.
    state: Mutex<State>,
}

enum State {
    Unread,
    /// With what it counts for.
    Read(Listing, usize),
    Taken,
}

impl Slot {
    pub(super) fn new(folder: Folder) -> Arc<Self> {
        Arc::new(Self {
            folder,
            state: Mutex::new(State::Unread),
        })
    }
}

pub(super) struct Ahead {
    sieve: Sieve,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// What the walk needs soonest comes last.
    unread: Vec<Arc<Slot>>,
    waiting: usize,
    resting: usize,
    is_over: bool,
}

impl Queue {
    fn next(&mut self) -> Option<Arc<Slot>> {
        if self.waiting < MAX_WAITING {
            self.unread.pop()
        } else {
            None
        }
    }
}

impl Ahead {
    pub(super) fn new(sieve: Sieve) -> Self {
        Self {
            sieve,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// For the walk, once for each slot. It needs no helper.
    pub(super) fn take(&self, slot: &Arc<Slot>) -> Listing {
        lock(&self.queue)
            .unread
            .pop_if(|next| Arc::ptr_eq(next, slot));
        while slot.state.try_lock().is_err() {
            let Some(other) = lock(&self.queue).next() else {
                break;
            };
            self.read(&other);
        }
        self.read(slot);
        let State::Read(listing, size) = std::mem::replace(&mut *lock(&slot.state), State::Taken)
        else {
            return Ok(Vec::new());
        };
        self.change(|queue| queue.waiting -= size);
        listing
    }

    /// Returns after [`Self::end`].
    pub(super) fn help(&self) {
        let mut queue = lock(&self.queue);
        while !queue.is_over {
            if let Some(slot) = queue.next() {
                drop(queue);
                self.read(&slot);
                queue = lock(&self.queue);
            } else {
                queue.resting += 1;
                queue = self
                    .changed
                    .wait(queue)
                    .unwrap_or_else(PoisonError::into_inner);
                queue.resting -= 1;
            }
        }
    }

    pub(super) fn end(&self) {
        lock(&self.queue).is_over = true;
        self.changed.notify_all();
    }

    fn read(&self, slot: &Slot) {
        let mut state = lock(&slot.state);
        if matches!(*state, State::Unread) {
            let listing = self.sieve.read(&slot.folder, Slot::new);
            let inner = listing.iter().flatten().rev();
            let inner = inner.filter_map(|item| {
                if let Item::Folder(slot) = item {
                    Some(slot.clone())
                } else {
                    None
                }
            });
            let keeps_rules = inner
                .clone()
                .next()
                .is_some_and(|first| !first.folder.rules.is(&slot.folder.rules));
            let size = 1
                + listing.as_ref().map_or(0, Vec::len)
                + if keeps_rules { SIZE_OF_RULES } else { 0 };
            self.change(|queue| {
                queue.unread.extend(inner);
                queue.waiting += size;
            });
            *state = State::Read(listing, size);
        }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = lock(&self.queue);
        change(&mut queue);
        if queue.resting > 0 && queue.unread.len() > 1 && queue.waiting < MAX_WAITING / 2 {
            self.changed.notify_one();
        }
    }
}
