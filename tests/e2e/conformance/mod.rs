//! One suite for every backend.

mod disk;
mod exec;
mod files;
mod isolation;
mod lifecycle;
mod lifetimes;
mod limits;
mod notebooks;
mod output;
mod search;
mod shell;
mod shutdown;
mod snapshots;
mod usage;
mod waiting;
