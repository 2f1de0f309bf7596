//! The tools that come with the controller: one module for each profile option, and the two that are always there.

pub(crate) mod code;
pub(crate) mod git;
pub(crate) mod lsp;
pub(crate) mod results;
pub(crate) mod selection;
pub(crate) mod todos;
pub(crate) mod web;
pub(crate) mod workspace;
