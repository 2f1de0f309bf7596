//! The tools that a model can call, and the services behind them.
//!
//! [`tool`] defines what a tool is. [`builtin`] holds the product's own tools, and [`declared`] builds those that a
//! profile declares. The other modules reach forges, the web and model APIs for them.

pub mod builtin;
pub mod corpus;
pub mod declared;
pub mod git;
pub mod model;
pub mod rank;
pub mod tool;
pub mod web;
