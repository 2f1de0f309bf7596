//! The web, for the host's tools: [`fetch`] gets bytes, [`search`] asks an engine, and [`extract`] turns what they got
//! into text, in a process of its own.

pub mod charset;
pub mod extract;
mod feed;
pub mod fetch;
pub mod html;
mod pdf;
pub mod search;
mod table;
