//! The tools that come with the controller: one module for each profile option, and the two that are always there.

pub mod agents;
pub mod artifacts;
pub mod code;
pub mod computer;
pub mod documents;
pub mod git;
pub mod knowledge;
pub mod lsp;
pub mod media;
pub mod memory;
pub mod questions;
pub mod results;
pub mod selection;
pub mod skills;
pub mod todos;
pub mod utilities;
pub mod web;
pub mod workspace;
