//! Watches the tar reader as it reads each entry's headers, to make up for three things that it lacks.
//!
//! It has no limit on headers, which it keeps in memory. It refuses an archive without padding after the last entry, which
//! some tools write. And it ends a PAX record at any line break, although a name or a binary attribute can contain one.

use std::{
    cell::RefCell,
    io::{self, Read},
};

use tar::Header;

use super::{BLOCK_BYTES, MAX_HEADER_BYTES, invalid};

/// The key and the value of a PAX record.
pub(super) type Record = (Vec<u8>, Vec<u8>);

pub(super) struct HeaderRecorder {
    /// What has been read since the last entry's padding. `None` while an entry's content is read.
    headers: RefCell<Option<Vec<u8>>>,
}

impl HeaderRecorder {
    pub(super) fn new() -> Self {
        Self {
            headers: RefCell::new(Some(Vec::new())),
        }
    }

    pub(super) fn watch<R: Read>(&self, input: R) -> impl Read {
        Watched {
            input,
            position: 0,
            recorder: self,
        }
    }

    /// Call this when the reader has returned an entry. Returns that entry's PAX records.
    pub(super) fn begin_content(&self) -> io::Result<Vec<Record>> {
        let headers = self.headers.take().unwrap_or_default();
        let mut rest = &headers[..];
        // The last header is the entry's own, and each one before it is followed by its data.
        while let Some((block, after)) = rest.split_at_checked(BLOCK_BYTES) {
            let header = Header::from_byte_slice(block);
            let kind = header.entry_type();
            let is_long_name = kind.is_gnu_longname() || kind.is_gnu_longlink();
            if !is_long_name && !kind.is_pax_local_extensions() {
                break;
            }
            let length = header.entry_size()? as usize;
            let data = after.get(..length).ok_or_else(damaged_header)?;
            if !is_long_name {
                return parse_records(data).ok_or_else(damaged_header);
            }
            rest = after
                .get(length.next_multiple_of(BLOCK_BYTES)..)
                .unwrap_or_default();
        }
        Ok(Vec::new())
    }

    /// Call this when all of an entry's content has been read.
    pub(super) fn end_content(&self) {
        self.headers.replace(Some(Vec::new()));
    }
}

struct Watched<'a, R> {
    input: R,
    position: usize,
    recorder: &'a HeaderRecorder,
}

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut length = self.input.read(buffer)?;
        if let Some(headers) = &mut *self.recorder.headers.borrow_mut() {
            let mut padding = 0;
            if headers.is_empty() {
                padding = self.position.next_multiple_of(BLOCK_BYTES) - self.position;
            }
            if length == 0 {
                length = padding.min(buffer.len());
                buffer[..length].fill(0);
            }
            headers.extend_from_slice(&buffer[padding.min(length)..length]);
            if headers.len() as u64 > MAX_HEADER_BYTES {
                return Err(invalid("an entry's headers are larger than 1 MiB"));
            }
        }
        self.position += length;
        Ok(length)
    }
}

/// Each record is `LENGTH KEY=VALUE` and a line break, where the length counts all of that.
fn parse_records(mut data: &[u8]) -> Option<Vec<Record>> {
    let mut records = Vec::new();
    while data.first().is_some_and(|byte| *byte != 0) {
        let space = memchr::memchr(b' ', data)?;
        let length = str::from_utf8(&data[..space]).ok()?.parse().ok()?;
        let pair = data.get(space + 1..length)?.strip_suffix(b"\n")?;
        let equals = memchr::memchr(b'=', pair)?;
        records.push((pair[..equals].into(), pair[equals + 1..].into()));
        data = &data[length..];
    }
    Some(records)
}

fn damaged_header() -> io::Error {
    invalid("its extended header is damaged")
}
