//! The tools that come with the controller: one module for each profile option, and the two that are always there.

pub(crate) mod agents;
pub(crate) mod artifacts;
pub(crate) mod code;
pub(crate) mod computer;
pub(crate) mod documents;
pub(crate) mod git;
pub(crate) mod knowledge;
pub(crate) mod lsp;
pub(crate) mod media;
pub(crate) mod memory;
pub(crate) mod questions;
pub(crate) mod results;
pub(crate) mod selection;
pub(crate) mod skills;
pub(crate) mod todos;
pub(crate) mod utilities;
pub(crate) mod web;
pub(crate) mod workspace;
