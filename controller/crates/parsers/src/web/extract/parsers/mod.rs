//! The code that runs in the worker process. Only this module and its children use the parser crates.

mod code;
mod duckduckgo;
mod feed;
mod html;
mod math;
mod pdf;
mod streaming;
mod table;
#[cfg(test)]
mod tests;

use encoding_rs::Encoding;
use sandboxctl_host::worker::{Worker, register_worker};
use sandboxctl_tools::web::charset;
use sandboxd_proto::Result;
use url::Url;

use super::{Extracted, Format, ParseError, ParseJob, ParserWorker};
use crate::web::html::declared_charset;

const MAX_TEXT_BYTES: usize = 20 << 20;
const MAX_ITEMS: usize = 100;
const MAX_FIELD_BYTES: usize = 8192;

static WORKER: ParserWorker = Worker {
    name: "page parser",
    cpu_seconds: 30,
    work: |job, body| parse(&job, body).map(apply_limits),
};
register_worker!(WORKER);

/// Returns the parser worker. This fails only in the version for builds without the feature `pages`.
pub(super) fn worker() -> Result<&'static ParserWorker> {
    Ok(&WORKER)
}

/// Takes only static text, so that an error cannot quote the untrusted document.
fn invalid(message: &'static str) -> ParseError {
    ParseError::Invalid(message.to_owned())
}

fn parse(job: &ParseJob, body: &[u8]) -> Result<Extracted, ParseError> {
    let url = Url::parse(&job.url).map_err(|_| invalid("the address is not valid"))?;
    let header_charset = job
        .charset
        .as_ref()
        .and_then(|name| Encoding::for_label(name.as_bytes()));
    // A byte-order mark overrides the header, which overrides the document's own declaration.
    let decode = || charset::decode(body, header_charset.or_else(|| declared_charset(body)));
    match job.format {
        Format::Html => {
            let page = decode();
            let mut extracted = html::to_markdown(&page.text, &url)?;
            extracted.malformed = page.is_malformed;
            Ok(extracted)
        }
        Format::DuckDuckGoResults => duckduckgo::parse(&decode().text, &url),
        Format::Feed => feed::parse(&decode().text, &url),
        Format::Pdf => pdf::parse(body),
    }
}

/// A small file can expand to a great deal of text, and the controller holds all of the result in memory.
fn apply_limits(mut extracted: Extracted) -> Extracted {
    extracted.partial |= extracted.text.len() > MAX_TEXT_BYTES;
    extracted.total = extracted.items.len();
    truncate(&mut extracted.text, MAX_TEXT_BYTES);
    truncate(&mut extracted.title, MAX_FIELD_BYTES);
    extracted.items.truncate(MAX_ITEMS);
    for item in &mut extracted.items {
        truncate(&mut item.title, MAX_FIELD_BYTES);
        truncate(&mut item.url, MAX_FIELD_BYTES);
        truncate(&mut item.summary, MAX_FIELD_BYTES);
    }
    extracted
}

fn truncate(text: &mut String, max_bytes: usize) {
    text.truncate(text.floor_char_boundary(max_bytes));
}
