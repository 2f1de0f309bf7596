//! Runs commands.
//!
//! [`command`] turns a request into a launch. A [`supervisor`], a small process that was started ahead of time, carries
//! it out and adopts every orphan of it, so the command's whole [`tree`] can always be found. [`running`] follows one
//! command from start to end, and keeps in a [`spool`] the output that no caller is waiting for.
//!
//! Supervisors do all the waiting. The daemon waits for nothing, and has the kernel reap whatever falls to it.

mod command;
mod freeze;
mod long_lines;
mod own;
mod pool;
mod running;
mod service;
mod spool;
mod streams;
mod supervisor;
mod tree;
mod wire;

pub(crate) use freeze::{CLOCK, freeze, thaw, thaw_if_brief};
pub(crate) use own::{Events, spawn};
pub(crate) use pool::end_all;
pub(crate) use service::Processes;
pub(crate) use supervisor::{become_init, supervise};
