//! Git's packet lines: four hex digits that give the whole length, and then data.

use std::io;

pub const FLUSH: &[u8] = b"0000";
pub const DELIMITER: &[u8] = b"0001";
pub const MAX_DATA: usize = 65_516;

pub fn frame(data: &[u8]) -> Vec<u8> {
    [format!("{:04x}", data.len() + 4).as_bytes(), data].concat()
}

/// How much data follows a header. `None` for a flush or a delimiter.
pub fn length(header: [u8; 4]) -> io::Result<Option<usize>> {
    let length = str::from_utf8(&header).ok().and_then(|digits| usize::from_str_radix(digits, 16).ok());
    Ok(length
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "git sent something that is not a packet"))?
        .checked_sub(4))
}
