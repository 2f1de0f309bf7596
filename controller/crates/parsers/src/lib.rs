//! Parsers that turn files from outside into text: [`web`] for pages, PDFs and feeds, and [`spreadsheet`].
//! [`mod@image`] fits an image to what model APIs accept.
//!
//! Their input is hostile, so each runs in a worker process. Only the built-in tools depend on this crate. The core and
//! the front ends are therefore built without these large dependencies, and an edit to a tool does not rebuild them.

pub mod image;
pub mod spreadsheet;
pub mod web;
