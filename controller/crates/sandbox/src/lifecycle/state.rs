//! The state machine of a sandbox.
//!
//! ```text
//! Building ──Built──▶ Provisional ──Committed──▶ Committed       (Building can also be committed directly)
//!     └───────────────────┴──────RemovalStarted──────┴──▶ Removing ──Removed──▶ Removed
//!                                                          │    ▲
//!                                              RemovalFailed    RemovalStarted
//!                                                          ▼    │
//!                                                        RemovalFailed
//! ```
//!
//! Nothing leads back from `Removing`: a create that finishes during a removal does not revive the sandbox.

use crate::Sandbox;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The sandbox holds its name and a slot under `max_sandboxes`, and nobody can see it.
    #[default]
    Building,
    /// The sandbox works, but is removed if its creator or the controller goes away.
    Provisional,
    /// The sandbox stays until it is removed or expires.
    Committed,
    /// Calls are refused. The rollback of a failed create is not `listed`.
    Removing {
        listed: bool,
    },
    /// The sandbox is listed, so that someone can remove it again.
    RemovalFailed,
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Built,
    Committed,
    LeaseEnded,
    LeaseRenewed,
    RemovalForced,
    RemovalStarted,
    RemovalFailed,
    Removed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    pub phase: Phase,
    /// The sandbox has been stopped for its lease, which has not been renewed since.
    pub suspended: bool,
    /// A removal forgets the sandbox even if its backend fails.
    pub force_removal: bool,
}

impl State {
    /// Whether `ls` shows the sandbox, and a lookup finds it.
    pub(crate) fn is_listed(self) -> bool {
        match self.phase {
            Phase::Building | Phase::Removed => false,
            Phase::Provisional | Phase::Committed | Phase::RemovalFailed => true,
            Phase::Removing { listed } => listed,
        }
    }

    /// The state after `event`. An event that has lost a race changes nothing.
    pub(super) fn after(mut self, event: Event) -> Self {
        match (self.phase, event) {
            (Phase::Removed, _) => {}
            (_, Event::LeaseEnded) => self.suspended = true,
            (_, Event::LeaseRenewed) => self.suspended = false,
            (_, Event::RemovalForced) => self.force_removal = true,
            (_, Event::RemovalStarted) => {
                self.phase = Phase::Removing {
                    listed: self.is_listed(),
                }
            }
            (Phase::Building, Event::Built) => self.phase = Phase::Provisional,
            (Phase::Building | Phase::Provisional, Event::Committed) => {
                self.phase = Phase::Committed
            }
            (Phase::Removing { .. }, Event::Built) => self.phase = Phase::Removing { listed: true },
            (Phase::Removing { .. }, Event::RemovalFailed) => self.phase = Phase::RemovalFailed,
            (Phase::Removing { .. }, Event::Removed) => self.phase = Phase::Removed,
            (_, Event::Built | Event::Committed | Event::RemovalFailed | Event::Removed) => {}
        }
        self
    }
}

impl Sandbox {
    pub(crate) fn state(&self) -> State {
        *self.state.borrow()
    }

    /// Applies `event`, and fires the token that other tasks wait on for it.
    pub(crate) fn transition(&self, event: Event) {
        self.state.send_if_modified(|state| {
            let before = *state;
            *state = before.after(event);
            *state != before
        });
        match event {
            Event::Committed => self.committed.cancel(),
            Event::RemovalStarted => self.removed.cancel(),
            _ => {}
        }
    }

    /// Whether the sandbox was ever committed. This stays true during its removal.
    pub fn is_committed(&self) -> bool {
        self.committed.is_cancelled()
    }

    /// Whether a removal has started. This stays true if the removal fails.
    pub fn is_being_removed(&self) -> bool {
        self.removed.is_cancelled()
    }
}
