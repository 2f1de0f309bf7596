//! Extracts the text of a PDF.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pdf_extract::{Document, PlainTextOutput, output_doc_page};

use super::invalid;
use crate::web::extract::{Extracted, ParseError};

/// A page that the library cannot read is marked, and the others are kept.
pub(super) fn parse(file: &[u8]) -> Result<Extracted, ParseError> {
    const UNREADABLE: &str = "the PDF is damaged, or needs a password";
    let mut document = Document::load_mem(file).map_err(|_| invalid(UNREADABLE))?;
    if document.is_encrypted() {
        document.decrypt("").map_err(|_| invalid(UNREADABLE))?;
    }
    let mut extracted = Extracted::default();
    for number in document.get_pages().into_keys() {
        let mut text = String::new();
        // The library panics at fonts and colours that it does not know.
        let extract_page = AssertUnwindSafe(|| {
            output_doc_page(&document, &mut PlainTextOutput::new(&mut text), number)
        });
        if !matches!(catch_unwind(extract_page), Ok(Ok(()))) {
            text += "\n(The rest of this page could not be read.)";
            extracted.partial = true;
        }
        if !text.trim().is_empty() {
            extracted.text += &format!("## Page {number}\n\n{}\n\n", text.trim());
        }
    }
    Ok(extracted)
}
