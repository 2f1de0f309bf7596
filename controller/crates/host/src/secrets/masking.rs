//! Blots secrets out of bytes that stream by. Lengths stay as they are.
//!
//! Which bytes wait never depends on a secret's value: a sandbox that can have its guesses echoed would learn it from
//! that, a byte at a time.

use std::sync::Arc;

use super::Redactor;

/// No encoder wraps its lines sooner.
const MIN_WRAPPED: usize = 16;

pub struct Masking {
    redactor: Arc<Redactor>,
    held: Vec<u8>,
}

impl Masking {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self {
            redactor,
            held: Vec::new(),
        }
    }

    /// Returns the bytes that are now sure. A secret in a header goes on past a line break only as wrapped base64.
    pub fn push(&mut self, piece: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(piece);
        let least = self.held.len().saturating_sub(self.redactor.reach);
        let ends_line = |end: &usize| {
            self.held[..*end]
                .strip_suffix(b"\n")
                .is_some_and(|line| !may_be_wrapped(line))
        };
        self.release((least..=self.held.len()).rfind(ends_line).unwrap_or(least))
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.release(self.held.len())
    }

    fn release(&mut self, mut end: usize) -> Vec<u8> {
        for range in self.redactor.places(&self.held, end) {
            end = end.max(range.end);
            self.held[range].fill(b'*');
        }
        let rest = self.held.split_off(end);
        std::mem::replace(&mut self.held, rest)
    }
}

fn may_be_wrapped(line: &[u8]) -> bool {
    let end = line
        .strip_suffix(b"\r")
        .unwrap_or(line)
        .last_chunk::<MIN_WRAPPED>();
    end.is_some_and(|end| {
        end.iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masking() -> Masking {
        Masking::new(Arc::new(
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
