//! The web, for the host's tools: [`fetch`] gets bytes, [`search`] asks an engine, and [`extract`] turns what they got
//! into text, in a process of its own.

pub(crate) mod charset;
pub(crate) mod extract;
mod feed;
pub(crate) mod fetch;
pub(crate) mod html;
mod pdf;
pub(crate) mod search;
mod table;
