//! A sandbox from its creation to its removal.
//!
//! Three values describe a sandbox at any moment:
//!
//! - Its [`State`], which only an [`Event`] changes. [`state`] has the diagram.
//! - Its [`Life`]: the deadlines and the pause, which are stored and so survive the controller.
//! - Its [`Connection`] to the daemon, which comes and goes. A stopped sandbox starts again on its next use.
//!
//! The operations that wait for a backend or a daemon exclude each other with [`Locks`].

mod connect;
mod create;
mod fork;
mod lease;
mod lifetimes;
mod pause;
mod remove;
mod repositories;
mod rollback;
mod share;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    connect::{Connection, Origin},
    create::Identity,
    lifetimes::{Life, RECHECK_INTERVAL, Usage, time_until},
    pause::Activity,
    repositories::ImageMarks,
    state::{Event, State},
};
pub use self::{
    create::{CreateOptions, CreateOutcome},
    lifetimes::InUse,
};

/// The locks of one sandbox. An operation that needs several takes them in the order of these fields.
#[derive(Default)]
pub(crate) struct Locks {
    /// Shared by each change that the daemon itself makes to files, which freezing does not stop. Exclusive for a snapshot.
    pub writes: tokio::sync::RwLock<()>,
    /// Exclusive while the sandbox is paused, resumed, copied, rolled back or stopped for its lease. Each call briefly shares it.
    pub pause: tokio::sync::RwLock<()>,
    /// Held by a removal, and by a snapshot or a rollback to keep one out.
    pub removal: tokio::sync::Mutex<()>,
    /// Held while the daemon is started or stopped.
    pub daemon: tokio::sync::Mutex<()>,
    /// Held while the spec or the [`Life`] is changed, so that memory and the store agree.
    pub update: std::sync::Mutex<()>,
}
