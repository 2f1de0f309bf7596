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
    // `from_str_radix` would accept a leading plus sign.
    if let Ok(digits) = str::from_utf8(&header)
        && !digits.starts_with('+')
        && let Ok(length) = usize::from_str_radix(digits, 16)
    {
        return Ok(length.checked_sub(4));
    }
    Err(io::Error::new(
        io::ErrorKind::InvalidData,
        "git sent something that is not a packet",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_headers_are_four_hex_digits_or_refused() {
        sandboxd_fuzz::run(&["0000", "0001", "0004", "fff0", "+00a", "00A9"], |bytes| {
            let Some(header) = bytes.first_chunk() else {
                return false;
            };
            let Ok(length) = length(*header) else {
                return false;
            };
            length.inspect(|length| {
                assert_eq!(frame(&vec![0; *length])[..4], header.to_ascii_lowercase())
            });
            true
        });
    }
}
