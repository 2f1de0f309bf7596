//! Writes the content of an archive's file, which may be sparse in any of GNU tar's four formats.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::PathBuf,
};

use tar::Entry;

use super::{BLOCK_BYTES, MAX_HEADER_BYTES, invalid, parse_number};

/// The smallest run of zeros that can become a hole.
const PAGE_BYTES: usize = 4096;

/// The `GNU.sparse.*` records of an entry.
#[derive(Default)]
pub(super) struct Sparse {
    pub name: Option<PathBuf>,
    size: Option<u64>,
    /// The offset and the length of each stored part, in turn.
    map: Vec<u64>,
    /// Whether the map is at the start of the content.
    has_inline_map: bool,
}

impl Sparse {
    pub(super) fn set(&mut self, field: &[u8], value: &[u8]) -> io::Result<()> {
        match field {
            b"name" => self.name = Some(OsStr::from_bytes(value).into()),
            b"size" | b"realsize" => self.size = Some(parse_number(value)?),
            b"major" => self.has_inline_map = value == b"1",
            b"map" | b"offset" | b"numbytes" => {
                for number in value.split(|byte| *byte == b',') {
                    self.map.push(parse_number(number)?);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

pub(super) struct Content {
    /// The file's size, with its holes.
    pub size: u64,
    /// The offset and the length of each part to read, in turn.
    map: Vec<u64>,
    /// The tar reader fills the holes of the oldest format with zeros.
    skips_zeros: bool,
}

impl Content {
    pub(super) fn of(entry: &mut Entry<'_, impl Read>, sparse: &Sparse) -> io::Result<Self> {
        let map = match sparse.size {
            None => vec![0, entry.size()],
            Some(_) if sparse.has_inline_map => read_inline_map(entry)?,
            Some(_) => sparse.map.clone(),
        };
        Ok(Self {
            size: sparse.size.unwrap_or(entry.size()),
            map,
            skips_zeros: entry.header().entry_type().is_gnu_sparse(),
        })
    }

    pub(super) fn write(
        &self,
        input: &mut impl Read,
        file: &File,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let step = if self.skips_zeros {
            PAGE_BYTES
        } else {
            buffer.len()
        };
        let mut written_end = 0;
        for [offset, length] in self.map.as_chunks::<2>().0 {
            let end = offset.saturating_add(*length);
            if end > self.size {
                return Err(damaged_map());
            }
            for position in (*offset..end).step_by(step) {
                let chunk = &mut buffer[..(end - position).min(step as u64) as usize];
                input
                    .read_exact(chunk)
                    .map_err(|_| invalid("its content is cut short"))?;
                if !self.skips_zeros || *chunk != [0; PAGE_BYTES] {
                    file.write_all_at(chunk, position)?;
                    written_end = position + chunk.len() as u64;
                }
            }
        }
        if written_end < self.size {
            file.set_len(self.size)?;
        }
        Ok(())
    }
}

/// Reads a count of parts and then the map, with one number on each line, padded to whole blocks.
fn read_inline_map(input: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut input = input.take(MAX_HEADER_BYTES);
    let mut numbers = Vec::new();
    let mut line = Vec::new();
    loop {
        let mut block = [0; BLOCK_BYTES];
        input.read_exact(&mut block).map_err(|_| damaged_map())?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(parse_number(&line)?);
            line.clear();
            if numbers[0].checked_mul(2) == Some(numbers.len() as u64 - 1) {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

fn damaged_map() -> io::Error {
    invalid("its map of holes is damaged")
}
