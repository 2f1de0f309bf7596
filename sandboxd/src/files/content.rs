//! Loads a whole file for a change, and converts between its bytes and its text.

use std::{borrow::Cow, io::Read, path::Path};

use encoding_rs::{Encoding, UTF_8, UTF_16LE};
use sandboxd_proto::{Failure, Reason, Result};

use super::{MAX_EDIT_BYTES, has_cr_endings, io_failure, open, utf32_name};
use crate::memory;

/// An edit's peak memory use as a multiple of the file's size, with a margin.
const MEMORY_FACTOR: u64 = 8;

/// Reads a whole file for editing, within the size and memory limits.
pub(crate) fn load(path: &Path) -> Result<Vec<u8>> {
    let file = open(path)?;
    let size = file.metadata().map_err(io_failure("read", path))?.len();
    if size > MAX_EDIT_BYTES {
        return Err(too_large(path));
    }
    if size > memory::limit() / MEMORY_FACTOR {
        return Err(Reason::LimitExceeded
            .because(format!(
                "{} is too large to edit within the sandbox's memory limit",
                path.display()
            ))
            .hint("change it with a command that streams, such as sed"));
    }
    let mut raw = Vec::with_capacity(size as usize + 1);
    file.take(MAX_EDIT_BYTES + 1)
        .read_to_end(&mut raw)
        .map_err(io_failure("read", path))?;
    // The file may have grown since its size was read.
    if raw.len() as u64 > MAX_EDIT_BYTES {
        return Err(too_large(path));
    }
    Ok(raw)
}

fn too_large(path: &Path) -> Failure {
    Reason::LimitExceeded
        .because(format!(
            "{} is larger than the {} MiB that an edit takes",
            path.display(),
            MAX_EDIT_BYTES >> 20
        ))
        .hint("change it with a command that streams, such as sed")
}

/// A file's content without its byte-order mark. UTF-16 is turned into UTF-8, and any other bytes stay as they are.
pub(crate) struct Text<'a> {
    bom: &'a [u8],
    encoding: &'static Encoding,
    pub content: Cow<'a, [u8]>,
    pub(super) malformed: bool,
    /// Whether each LF in `content` is a CR in the file.
    converted_cr: bool,
}

impl<'a> Text<'a> {
    pub(crate) fn decode(raw: &'a [u8], path: &Path) -> Result<Self> {
        if let Some(encoding) = utf32_name(raw) {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{} is in {encoding}, and only UTF-8 and UTF-16 are supported",
                    path.display()
                ))
                .hint("convert it first, as with `iconv -f utf-32 -t utf-8`"));
        }
        let (encoding, length) = Encoding::for_bom(raw).unwrap_or((UTF_8, 0));
        let (bom, body) = raw.split_at(length);
        if encoding == UTF_8 {
            return Ok(Self {
                bom,
                encoding,
                content: body.into(),
                malformed: str::from_utf8(body).is_err(),
                converted_cr: false,
            });
        }
        let text = encoding
            .decode_without_bom_handling_and_without_replacement(body)
            .ok_or_else(|| {
                Reason::InvalidInput
                    .because(format!(
                        "{} starts as {} but is not valid in it",
                        path.display(),
                        encoding.name()
                    ))
                    .hint("convert it first, as with iconv")
            })?;
        Ok(Self {
            bom,
            encoding,
            content: text.into_owned().into_bytes().into(),
            malformed: false,
            converted_cr: false,
        })
    }

    /// If the lines end in CR, makes them end in LF until the text is encoded again.
    pub(super) fn convert_cr_endings(&mut self) {
        self.converted_cr = has_cr_endings(&self.content);
        if self.converted_cr {
            replace_byte(self.content.to_mut(), b'\r', b'\n');
        }
    }

    pub(crate) fn encode(&self, mut content: Vec<u8>) -> Vec<u8> {
        if self.converted_cr {
            replace_byte(&mut content, b'\n', b'\r');
        }
        if self.encoding != UTF_8 {
            let to_bytes = if self.encoding == UTF_16LE {
                u16::to_le_bytes
            } else {
                u16::to_be_bytes
            };
            content = String::from_utf8_lossy(&content)
                .encode_utf16()
                .flat_map(to_bytes)
                .collect();
        }
        content.splice(..0, self.bom.iter().copied());
        content
    }
}

fn replace_byte(text: &mut [u8], old: u8, new: u8) {
    for byte in text {
        if *byte == old {
            *byte = new;
        }
    }
}
