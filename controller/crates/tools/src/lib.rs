//! What a tool is, and the host's services that tools use.
//!
//! Every tool implements [`tool::Tool`], and gets a [`tool::Context`] for each call. The product's own tools are in the
//! crate `sandboxctl-builtin`. [`declared`] builds the tools that `config.toml` declares. The core holds both kinds as
//! [`tool::AnyTool`], and takes each call through the same checks.
//!
//! The other modules reach forges ([`git`]), the web ([`web`]) and model APIs ([`model`]), and search the operator's
//! files ([`corpus`]).

pub mod corpus;
pub mod declared;
pub mod git;
pub mod instructions;
pub mod model;
pub mod settings;
pub mod tool;
pub mod web;
