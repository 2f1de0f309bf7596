//! Decompresses a stream by its first bytes, because media types are often wrong and archives have none.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use zlib_rs::{Inflate, InflateFlush, Status};

pub(crate) const BUFFER_BYTES: usize = 256 << 10;
/// The largest window, plus the 16 that selects the gzip format.
const GZIP_WINDOW_BITS: u8 = 15 + 16;

/// Reads gzip, zstd, or anything else as it is.
pub(crate) fn decompress(mut input: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(magic.clone()).chain(input));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(Gzip {
            input: whole,
            member: None,
        }),
        // The second form is a frame of metadata.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => Box::new(whole),
    })
}

/// Reads a series of gzip members.
struct Gzip<R> {
    input: R,
    /// `None` between members.
    member: Option<Inflate>,
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        loop {
            let input = self.input.fill_buf()?;
            let is_at_end = input.is_empty();
            if output.is_empty() || (is_at_end && self.member.is_none()) {
                return Ok(0);
            }
            let member = self
                .member
                .get_or_insert_with(|| Inflate::new(true, GZIP_WINDOW_BITS));
            let read_before = member.total_in();
            let written_before = member.total_out();
            let status = member
                .decompress(input, output, InflateFlush::NoFlush)
                .map_err(|error| io::Error::other(format!("gzip: {}", error.as_str())))?;
            let written = (member.total_out() - written_before) as usize;
            self.input
                .consume((member.total_in() - read_before) as usize);
            if status == Status::StreamEnd {
                self.member = None;
            } else if is_at_end && written == 0 {
                return Err(io::Error::other("gzip: the data is cut short"));
            }
            if written > 0 {
                return Ok(written);
            }
        }
    }
}
