//! Decodes text whose charset may not be declared.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8};

/// How much the detector reads, from the first byte that is not ASCII.
const SAMPLE_BYTES: usize = 64 << 10;
/// The detector judges a letter by its neighbours, so the sample starts a little earlier.
const LEAD_BYTES: usize = 16;

pub struct Decoded<'a> {
    pub text: Cow<'a, str>,
    /// The legacy encoding that was detected, if the text declared none and is not UTF-8.
    pub guessed: Option<&'static Encoding>,
    /// Whether some bytes were not valid, and became U+FFFD.
    pub is_malformed: bool,
}

/// A byte-order mark wins over `declared`. With neither, the encoding is detected as a browser does it.
pub fn decode<'a>(bytes: &'a [u8], declared: Option<&'static Encoding>) -> Decoded<'a> {
    let is_known = declared.is_some() || Encoding::for_bom(bytes).is_some();
    let guessed = if is_known || is_mostly_utf8(bytes) {
        None
    } else {
        Some(detect(bytes))
    };
    let (text, _, is_malformed) = declared.or(guessed).unwrap_or(UTF_8).decode(bytes);
    Decoded {
        text,
        guessed,
        is_malformed,
    }
}

/// Like [`decode`], but text that needs no conversion keeps the buffer of `bytes`.
pub fn decode_owned(mut bytes: Vec<u8>, declared: Option<&'static Encoding>) -> Decoded<'static> {
    let Decoded {
        text,
        guessed,
        is_malformed,
    } = decode(&bytes, declared);
    let text = match text {
        Cow::Owned(converted) => converted,
        Cow::Borrowed(unchanged) => {
            let bom_length = bytes.len() - unchanged.len();
            bytes.drain(..bom_length);
            String::from_utf8(bytes).expect("the decoder borrows only valid UTF-8")
        }
    };
    Decoded {
        text: text.into(),
        guessed,
        is_malformed,
    }
}

/// One stray byte, or a cut in the last character, must not turn all the accents of a UTF-8 text into other letters.
fn is_mostly_utf8(bytes: &[u8]) -> bool {
    if str::from_utf8(bytes).is_ok() {
        return true;
    }
    let mut valid = 0;
    let mut invalid = 0;
    for chunk in bytes.utf8_chunks() {
        valid += chunk
            .valid()
            .chars()
            .filter(|character| !character.is_ascii())
            .count();
        invalid += usize::from(!chunk.invalid().is_empty());
    }
    valid > invalid
}

fn detect(bytes: &[u8]) -> &'static Encoding {
    let rest = &bytes[Encoding::ascii_valid_up_to(bytes).saturating_sub(LEAD_BYTES)..];
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let sample = &rest[..rest.len().min(SAMPLE_BYTES)];
    let reaches_end = sample.len() == rest.len();
    detector.feed(sample, reaches_end);
    detector.guess(None, Utf8Detection::Deny)
}
