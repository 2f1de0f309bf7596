//! The public API: who may do what, and what survives retries and restarts.

mod access;
mod audit;
mod logging;
mod narrowing;
mod once;
mod reload;
mod remote;
mod stopping;
