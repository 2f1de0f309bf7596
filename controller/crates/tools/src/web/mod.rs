//! Web access from the host. [`fetch`] downloads a URL, [`search`] queries a search engine, and [`extract`] converts
//! a downloaded page, PDF or feed to text in a worker process.

pub mod charset;
pub mod extract;
pub mod fetch;
pub mod html;
pub mod search;

/// Trims `text`, and replaces each run of whitespace with one space.
fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
