//! Hides `NaN` and `Infinity` from the JSON parser. They are not JSON, but Python writes them and Jupyter reads them.

/// Returns `json` with each of those words replaced by a number of the same length, or `None` if it has none.
pub(super) fn mask(json: &str) -> Option<String> {
    let mut masked = None;
    let mut in_string = false;
    let mut escaped = false;
    for (index, byte) in json.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            b'N' | b'I' if !in_string => {
                let mut words = ["NaN", "Infinity"].into_iter();
                let Some(word) = words.find(|word| json[index..].starts_with(word)) else {
                    continue;
                };
                let bytes = masked.get_or_insert_with(|| json.as_bytes().to_vec());
                bytes[index..index + word.len()].fill(b'1');
            }
            _ => {}
        }
    }
    String::from_utf8(masked?).ok()
}

/// Returns the part of `json` that is where `slice` is in `masked`.
pub(super) fn unmask<'a>(slice: &str, masked: &str, json: &'a str) -> &'a str {
    let start = slice.as_ptr().addr() - masked.as_ptr().addr();
    &json[start..start + slice.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_words_outside_strings_are_masked() {
        assert_eq!(
            mask(r#"["NaN \" NaN\\", NaN, -Infinity]"#).as_deref(),
            Some(r#"["NaN \" NaN\\", 111, -11111111]"#)
        );
        assert_eq!(mask(r#"{"NaN": 1}"#), None);
        assert_eq!(mask("[None]"), None);
    }
}
