//! The tools of the `subagents` and `handoffs` options.

mod delegate;
mod tasks;

pub(crate) use self::{
    delegate::{Handoff, SendMessage, SpawnAgent},
    tasks::{TeamTaskClaim, TeamTaskCreate, TeamTaskUpdate},
};
