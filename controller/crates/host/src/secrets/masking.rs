//! Overwrites secrets in a stream of bytes with `*`, which keeps the stream's length.
//!
//! Which bytes are held back never depends on a secret's value. Otherwise a sandbox that can have its guesses echoed
//! could learn the secret from the delay, a byte at a time.

use std::sync::Arc;

use super::Redactor;

/// No encoder wraps base64 into shorter lines.
const MIN_WRAPPED_LINE_BYTES: usize = 16;

pub struct StreamMasker {
    redactor: Arc<Redactor>,
    pending: Vec<u8>,
}

impl StreamMasker {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self {
            redactor,
            pending: Vec::new(),
        }
    }

    /// Adds a chunk, and returns the masked bytes that are now safe to send.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        self.pending.extend_from_slice(chunk);
        self.release(self.safe_end())
    }

    /// Returns all of the remaining bytes, masked.
    pub fn finish(mut self) -> Vec<u8> {
        self.release(self.pending.len())
    }

    /// The offset before which no incomplete secret can start.
    ///
    /// The masked secrets are sent in headers, so one can span a line break only as wrapped base64. Any other complete
    /// line is safe at once.
    fn safe_end(&self) -> usize {
        let len = self.pending.len();
        let always_safe = len.saturating_sub(self.redactor.max_match_len());
        for end in (always_safe..=len).rev() {
            if let Some(line) = self.pending[..end].strip_suffix(b"\n")
                && !may_be_wrapped_base64(line)
            {
                return end;
            }
        }
        always_safe
    }

    /// Masks and returns the bytes before `end`, along with the rest of a secret that spans `end`.
    fn release(&mut self, mut end: usize) -> Vec<u8> {
        for range in self.redactor.ranges_to_hide(&self.pending, end) {
            end = end.max(range.end);
            self.pending[range].fill(b'*');
        }
        let rest = self.pending.split_off(end);
        std::mem::replace(&mut self.pending, rest)
    }
}

fn may_be_wrapped_base64(line: &[u8]) -> bool {
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let Some(tail) = line.last_chunk::<MIN_WRAPPED_LINE_BYTES>() else {
        return false;
    };
    tail.iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masking() -> StreamMasker {
        StreamMasker::new(Arc::new(
            Redactor::new(&["made-up-key".into(), "made-up".into()]).unwrap(),
        ))
    }

    #[test]
    fn a_secret_is_masked_wherever_pieces_end() {
        let stream = b"\xff made-up-keymade%2Dup-key made-u\nbWFkZS11cC1rZXk= made-up".repeat(5);
        for size in 1..100 {
            let mut masking = masking();
            let masked: Vec<u8> = stream
                .chunks(size)
                .flat_map(|piece| masking.push(piece))
                .collect();
            let expected =
                b"\xff ************************ made-u\n**************k= *******".repeat(5);
            assert_eq!([masked, masking.finish()].concat(), expected, "{size}");
        }
    }

    #[test]
    fn wrapped_base64_is_masked_when_a_piece_ends_with_its_line() {
        let mut masking = masking();
        let pieces = [
            masking.push(b"QUFBQUFBQUFBQUFBbWFkZ\r\n"),
            masking.push(b"S11cC1rZXk=\n"),
        ];
        assert_eq!(
            [pieces.concat(), masking.finish()].concat(),
            b"QUFBQUFBQUFBQUFB****************k=\n"
        );
    }

    #[test]
    fn a_whole_line_never_waits_and_a_right_guess_waits_like_a_wrong_one() {
        for guess in ["made", "mode"] {
            assert_eq!(
                masking().push(format!("data: 1\n\n{guess}").as_bytes()),
                b"data: 1\n\n"
            );
        }
    }
}
