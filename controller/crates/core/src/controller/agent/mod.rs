//! The agent loop: ask the model, make its calls, and repeat until it answers.
//!
//! An agent's calls take the same path as every other call.
//!
//! - [`task`] starts a task and records it, and [`turn`] is the loop itself.
//! - [`state`] is one agent, with its rules and its token usage. [`profiles`] derives the agent of a handoff or a sub-agent.
//! - [`team`] holds a sandbox's sub-agents and their messages, and [`coordinator`] is how tools reach them.
//! - [`schedule`] says which calls may overlap, and [`conversation`] is what a model is shown.

mod conversation;
mod coordinator;
mod profiles;
mod schedule;
mod state;
mod task;
mod team;
mod turn;

pub(super) use self::{state::Agent, team::Teams};
