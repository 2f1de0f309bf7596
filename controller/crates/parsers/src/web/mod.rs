//! Pages, PDFs and feeds. [`extract`] converts them to text in a worker process.

pub mod extract;
pub mod html;

/// Trims `text`, and replaces each run of whitespace with one space.
pub fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
