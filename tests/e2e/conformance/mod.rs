//! One suite for every backend.

mod exec;
mod files;
mod isolation;
mod lifecycle;
mod limits;
mod output;
mod search;
mod shell;
