//! Reads a range of lines. A file is UTF-8 unless a byte-order mark says otherwise.

use std::{
    fs::File,
    io::{self, Read, Seek},
    path::Path,
};

use encoding_rs::{Decoder, Encoding, UTF_8};
use sandboxd_proto::{
    Result,
    daemon::{ReadTextRequest, ReadTextResponse, TextSummary, read_text_response::Event},
    transport::CHUNK,
};
use sha2::{Digest, Sha256};

use super::{MAX_EDIT_BYTES, io_failure, open};
use crate::blocking::Replies;

pub(super) fn read(
    path: &Path,
    request: &ReadTextRequest,
    replies: &Replies<ReadTextResponse>,
) -> Result<()> {
    let mut file = open(path)?;
    let size = file.metadata().map_err(io_failure("read", path))?.len();
    let mut chunk = next_chunk(&mut file).map_err(io_failure("read", path))?;
    let utf32 = utf32_name(&chunk);
    let encoding = Encoding::for_bom(&chunk).map_or(UTF_8, |(encoding, _)| encoding);
    let image_type = image_type(&chunk);
    let binary =
        image_type.is_some() || utf32.is_some() || (encoding == UTF_8 && chunk.contains(&0));
    let converted_cr = request.convert_cr
        && !binary
        && size <= MAX_EDIT_BYTES
        && file_has_cr_endings(&chunk, &mut file).map_err(io_failure("read", path))?;
    let mut summary = TextSummary {
        encoding: utf32.unwrap_or(encoding.name()).into(),
        image_type: image_type.unwrap_or_default().into(),
        byte_order_mark: Encoding::for_bom(&chunk).is_some() || utf32.is_some(),
        converted_cr,
        binary,
        size,
        ..TextSummary::default()
    };
    let mut hash = Sha256::new();
    let mut decoder = UTF_8.new_decoder();
    let mut selection = Selection::new(request);
    let mut bytes_read = 0;
    loop {
        replies.check_cancelled()?;
        hash.update(&chunk);
        bytes_read += chunk.len() as u64;
        if !binary {
            let mut text = decode(&mut decoder, &chunk, &mut summary.malformed);
            if converted_cr {
                text = text.replace('\r', "\n");
            }
            let selected = selection.take(&text);
            if !selected.is_empty() {
                replies.send(ReadTextResponse {
                    event: Some(Event::Text(selected.to_owned())),
                })?;
            }
        }
        if chunk.is_empty() {
            summary.sha256 = hex::encode(hash.finalize());
            summary.total_lines = Some(selection.lines + u64::from(selection.inside_line));
            break;
        }
        if size.max(bytes_read) > MAX_EDIT_BYTES && (binary || selection.complete) {
            break;
        }
        chunk = next_chunk(&mut file).map_err(io_failure("read", path))?;
    }
    replies.send(ReadTextResponse {
        event: Some(Event::Summary(summary)),
    })
}

/// Names the encoding if `start` has a byte-order mark of UTF-32. The little-endian one starts as that of UTF-16 does.
pub(crate) fn utf32_name(start: &[u8]) -> Option<&'static str> {
    match start {
        [0xff, 0xfe, 0, 0, ..] => Some("UTF-32LE"),
        [0, 0, 0xfe, 0xff, ..] => Some("UTF-32BE"),
        _ => None,
    }
}

/// Whether the lines of a text end in CR. Where there is any LF, a CR is more likely to redraw a line than to end it.
pub(crate) fn has_cr_endings(text: &[u8]) -> bool {
    memchr::memchr(b'\n', text).is_none() && memchr::memchr(b'\r', text).is_some()
}

/// Like [`has_cr_endings`], for a file whose first chunk has been read. Leaves the file's position as it was.
fn file_has_cr_endings(first_chunk: &[u8], file: &mut File) -> io::Result<bool> {
    let mut decoder = UTF_8.new_decoder();
    let first_text = decode(&mut decoder, first_chunk, &mut false);
    if !has_cr_endings(first_text.as_bytes()) {
        return Ok(false);
    }
    let position = file.stream_position()?;
    let mut rest = Read::by_ref(file).take(MAX_EDIT_BYTES);
    let has_lf = loop {
        let chunk = next_chunk(&mut rest)?;
        if chunk.is_empty() {
            break false;
        }
        if decode(&mut decoder, &chunk, &mut false).contains('\n') {
            break true;
        }
    };
    file.seek(io::SeekFrom::Start(position))?;
    Ok(!has_lf)
}

/// Whether a file holds bytes that are not valid in its encoding.
pub(crate) fn is_malformed(path: &Path) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let mut decoder = UTF_8.new_decoder();
    let mut malformed = false;
    loop {
        let chunk = next_chunk(&mut file)?;
        decode(&mut decoder, &chunk, &mut malformed);
        if malformed || chunk.is_empty() {
            return Ok(malformed);
        }
    }
}

pub(super) fn next_chunk(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut chunk = Vec::with_capacity(CHUNK);
    file.take(CHUNK as u64).read_to_end(&mut chunk)?;
    Ok(chunk)
}

/// Decodes the next chunk, and sets `malformed` if it is invalid. An empty chunk marks the end of the text.
fn decode(decoder: &mut Decoder, chunk: &[u8], malformed: &mut bool) -> String {
    let mut text = String::with_capacity(
        decoder
            .max_utf8_buffer_length(chunk.len())
            .unwrap_or_default(),
    );
    let (_, _, had_errors) = decoder.decode_to_string(chunk, &mut text, chunk.is_empty());
    *malformed |= had_errors;
    text
}

/// Returns the MIME type if `start` begins an image in a format that models accept.
fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', rest @ ..] if rest.contains(&0) => {
            Some("image/gif")
        }
        _ if start.starts_with(b"RIFF") && start.get(8..12) == Some(b"WEBP") => Some("image/webp"),
        _ => None,
    }
}

/// Selects the requested lines from text that arrives in chunks, and counts all lines.
struct Selection<'a> {
    request: &'a ReadTextRequest,
    /// How many line ends have passed.
    lines: u64,
    inside_line: bool,
    sent: u64,
    complete: bool,
}

impl<'a> Selection<'a> {
    fn new(request: &'a ReadTextRequest) -> Self {
        Self {
            request,
            lines: 0,
            inside_line: false,
            sent: 0,
            complete: request.max_lines == 0,
        }
    }

    fn take<'t>(&mut self, text: &'t str) -> &'t str {
        let ReadTextRequest {
            skip_lines,
            max_lines,
            max_bytes,
            ..
        } = *self.request;
        let mut start = (self.lines >= skip_lines && !self.complete).then_some(0);
        let mut end = text.len();
        for after in memchr::memchr_iter(b'\n', text.as_bytes()).map(|index| index + 1) {
            self.lines += 1;
            match start {
                _ if self.complete => {}
                None => start = (self.lines == skip_lines).then_some(after),
                Some(start) => {
                    self.complete = self.lines - skip_lines >= max_lines
                        || self.sent + (after - start) as u64 >= max_bytes;
                    if self.complete {
                        end = after;
                    }
                }
            }
        }
        if !text.is_empty() {
            self.inside_line = !text.ends_with('\n');
        }
        let selected = start.map_or("", |start| &text[start..end]);
        self.sent += selected.len() as u64;
        selected
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_lines_picked_do_not_depend_on_where_pieces_end(
            pieces in prop::collection::vec("[aé\n]{0,6}", 0..6), skip_lines in 0..5_u64, max_lines in 0..5_u64,
        ) {
            let request = ReadTextRequest { skip_lines, max_lines, max_bytes: u64::MAX, ..Default::default() };
            let mut selection = Selection::new(&request);
            let picked: String = pieces.iter().map(|piece| selection.take(piece)).collect();
            let whole = pieces.concat();
            let lines = whole.split_inclusive('\n');
            prop_assert_eq!(selection.lines + u64::from(selection.inside_line), lines.clone().count() as u64);
            prop_assert_eq!(picked, lines.skip(skip_lines as usize).take(max_lines as usize).collect::<String>());
        }
    }
}
