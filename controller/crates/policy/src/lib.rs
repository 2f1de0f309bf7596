//! Decides whether a tool call may run. This crate does no I/O.
//!
//! 1. A tool describes its call as an [`Intent`].
//! 2. A [`Policy`] judges the intent and returns a [`Ruling`]. Deny rules are tried first, then ask rules, then allow
//!    rules, and then the mode.
//! 3. [`Ruling::prepare`] prepares the call's plan and returns a [`Verdict`]: a [`Permit`], a [`PendingPlan`] plan that becomes a
//!    permit if an operator approves it, or a denial.
//!
//! A tool runs only with a permit, which owns the plan and which only a ruling can create. So code that skips the policy
//! does not compile, and the plan that was approved is the plan that runs.

mod commands;
mod harmless;
mod intent;
mod mounted;
mod paths;
mod permit;
mod policy;
mod prefix;
mod rule;
mod ruling;
mod shell;
#[cfg(test)]
mod tests;
mod words;

pub use self::{
    intent::{Effect, Intent, Subject},
    paths::SandboxPaths,
    permit::{Answer, Denial, PendingPlan, Permit, Verdict},
    policy::Policy,
    rule::{TOOLS, is_built_in, repository_matches},
    ruling::{Decision, Ruling},
};
