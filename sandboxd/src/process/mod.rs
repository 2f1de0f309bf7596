//! Runs commands.
//!
//! [`command`] turns a request into a launch. A [`supervisor`], a small process that was started ahead of time, spawns
//! the command and adopts its orphans, so the command's whole process [`tree`] can always be found. [`running`] drives
//! one command from start to exit, and keeps the output that no caller is waiting for in a [`spool`].
//!
//! Only supervisors call `wait`. The daemon ignores SIGCHLD, so the kernel reaps any child that it inherits.

mod command;
mod freeze;
mod internal;
mod long_lines;
mod pool;
mod protocol;
mod running;
mod service;
mod spool;
mod streams;
mod supervisor;
mod tree;
mod usage;
mod user_path;

pub(crate) use freeze::{CLOCK, freeze, thaw, thaw_if_brief};
pub(crate) use internal::{Events, spawn};
pub(crate) use pool::{GRACE_PERIOD, terminate_all};
pub(crate) use service::{Processes, is_idle};
pub(crate) use supervisor::{become_init, supervise};
pub(crate) use usage::total_usage;
