//! Inspects HTML without a parser, so that it is safe to do in the controller's own process.

use encoding_rs::Encoding;
use regex::bytes::Regex;

/// How far into a document its charset is looked for.
const MAX_PRESCAN_BYTES: usize = 8192;

/// Returns the charset that a `meta` tag or an XML declaration near the start of `body` declares.
pub fn declared_charset(body: &[u8]) -> Option<&'static Encoding> {
    let declaration =
        Regex::new(r#"(?i-u)<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\s*["']?\s*([\w-]+)"#)
            .ok()?;
    let start = &body[..body.len().min(MAX_PRESCAN_BYTES)];
    let captures = declaration.captures(start)?;
    // A page that could be read as ASCII this far is not UTF-16, whatever it says.
    Encoding::for_label(&captures[1]).map(Encoding::output_encoding)
}
