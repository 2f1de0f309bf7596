//! Reads CSV and TSV. Every cell stays the text that it is in the file.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{
    table::Table,
    workbook::{Converted, SpreadsheetError, UnclosedQuotes},
};

/// The delimiters, in order of preference. A file with semicolons often has a decimal comma in every row too, and seldom
/// the reverse.
const DELIMITERS: [u8; 4] = *b"\t;,|";
const SAMPLED_RECORDS: usize = 1000;
/// A byte that never occurs in UTF-8, so it splits nothing.
const NO_DELIMITER: u8 = 0xff;

/// `text` is UTF-8 without a byte-order mark.
pub(super) fn read(text: &[u8], delimiter: Option<u8>) -> Result<Converted, SpreadsheetError> {
    let (delimiter, text) = match text {
        // Excel reads such a first line as the name of the delimiter.
        [b's', b'e', b'p', b'=', declared, b'\r', b'\n', rest @ ..]
        | [b's', b'e', b'p', b'=', declared, b'\r' | b'\n', rest @ ..] => (*declared, rest),
        _ => (delimiter.unwrap_or_else(|| detect_delimiter(text)), text),
    };
    let mut converted = Converted::default();
    let text = escape_unclosed_quotes(text, delimiter, &mut converted.unclosed_quotes);
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(text.as_slice());
    let mut table = Table::default();
    for (row, record) in (0..).zip(reader.records()) {
        let record = record.map_err(|_| SpreadsheetError::Damaged)?;
        for (column, field) in (0..).zip(&record) {
            table.set(row, column, field.into())?;
        }
    }
    table.write_markdown(&mut converted.markdown)?;
    Ok(converted)
}

/// Rewrites each field whose opening quote is never closed, so that the quote is read as text. The parser would
/// otherwise take the rows below it for part of that field.
fn escape_unclosed_quotes(
    text: &[u8],
    delimiter: u8,
    unclosed: &mut Option<UnclosedQuotes>,
) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len());
    let mut row = 1;
    let mut rest = text;
    while !rest.is_empty() {
        let quoted = quoted_length(rest, &[delimiter]).unwrap_or(0);
        let end = memchr::memchr3(delimiter, b'\r', b'\n', &rest[quoted..])
            .map_or(rest.len(), |end| quoted + end);
        let field = &rest[..end];
        if field.starts_with(b"\"") && quoted == 0 {
            unclosed
                .get_or_insert(UnclosedQuotes {
                    first_row: row,
                    count: 0,
                })
                .count += 1;
            write_quoted(field, &mut escaped);
        } else {
            escaped.extend_from_slice(field);
        }
        let separator = match &rest[end..] {
            [b'\r', b'\n', ..] => b"\r\n",
            after => &after[..after.len().min(1)],
        };
        if separator != [delimiter] {
            row += 1;
        }
        escaped.extend_from_slice(separator);
        rest = &rest[end + separator.len()..];
    }
    escaped
}

fn write_quoted(field: &[u8], text: &mut Vec<u8>) {
    text.push(b'"');
    for &byte in field {
        if byte == b'"' {
            text.push(b'"');
        }
        text.push(byte);
    }
    text.push(b'"');
}

/// The length of the quoted text at the start of `text`, with both quotes. `None` if no quote opens, or none closes.
fn quoted_length(text: &[u8], delimiters: &[u8]) -> Option<usize> {
    if !text.starts_with(b"\"") {
        return None;
    }
    let mut end = 1;
    loop {
        end += memchr::memchr(b'"', &text[end..])? + 1;
        if text.get(end) != Some(&b'"') {
            break;
        }
        // A doubled quote stands for one.
        end += 1;
    }
    // A quote on a later line that does not end a field belongs to another field, and most often opens that.
    let spans_lines = memchr::memchr2(b'\r', b'\n', &text[..end]).is_some();
    let next = text[end..].iter().find(|byte| **byte != b' ');
    let ends_field = next.is_none_or(|next| delimiters.contains(next) || b"\r\n".contains(next));
    if spans_lines && !ends_field {
        None
    } else {
        Some(end)
    }
}

/// Picks the delimiter that occurs in the most records.
fn detect_delimiter(text: &[u8]) -> u8 {
    let records = unquoted_records(text);
    let mut best = NO_DELIMITER;
    let mut best_count = 0;
    for delimiter in DELIMITERS {
        let count = records
            .iter()
            .filter(|record| record.contains(&delimiter))
            .count();
        let is_in_heading = records
            .first()
            .is_some_and(|heading| heading.contains(&delimiter));
        // Commas are the rule, so they also count below a long preamble. Any other sign may be part of a few cells.
        let is_plausible = is_in_heading || delimiter == b',' || 2 * count > records.len();
        let wins_tie = delimiter == b','
            && best == b';'
            && count == best_count
            && is_prose_with_commas(&records);
        if is_plausible && (count > best_count || wins_tie) {
            best = delimiter;
            best_count = count;
        }
    }
    if best == b',' && is_one_column_of_decimals(&records) {
        NO_DELIMITER
    } else {
        best
    }
}

/// Whether a space follows each semicolon, as in prose, while some comma is neither punctuation nor a decimal comma.
fn is_prose_with_commas(records: &[Vec<u8>]) -> bool {
    let triples = || records.iter().flat_map(|record| record.windows(3));
    let separates = |before: u8, after: u8| {
        after != b' ' && !(before.is_ascii_digit() && after.is_ascii_digit())
    };
    triples().all(|bytes| bytes[1] != b';' || bytes[2] == b' ')
        && triples().any(|bytes| bytes[1] == b',' && separates(bytes[0], bytes[2]))
}

/// The first records that are not empty, with each quoted field reduced to one quote.
fn unquoted_records(text: &[u8]) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    let mut record = Vec::new();
    let mut position = 0;
    while let Some(&byte) = text.get(position) {
        // A quote in the middle of a field, as in `5" nail`, opens nothing.
        let may_open_quotes = record.last().is_none_or(|last| DELIMITERS.contains(last));
        let quoted = if may_open_quotes {
            quoted_length(&text[position..], &DELIMITERS)
        } else {
            None
        };
        position += quoted.unwrap_or(1);
        match byte {
            b'\r' | b'\n' if record.is_empty() => {}
            b'\r' | b'\n' => records.push(std::mem::take(&mut record)),
            _ => record.push(byte),
        }
        if records.len() == SAMPLED_RECORDS {
            break;
        }
    }
    if !record.is_empty() {
        records.push(record);
    }
    records
}

/// Whether the heading is one cell, and each comma below it is the decimal comma of a lone number such as `-1.234,5 €`.
fn is_one_column_of_decimals(records: &[Vec<u8>]) -> bool {
    static DECIMAL: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"^[-+\p{Sc}\s]*\d[\d.\s]*,\d+([eE][-+]?\d+)?[%\p{Sc}\s]*$").ok()
    });
    let Some((heading, rest)) = records.split_first() else {
        return false;
    };
    let is_decimal = |record: &[u8]| {
        DECIMAL
            .as_ref()
            .is_some_and(|decimal| decimal.is_match(record))
    };
    !heading.contains(&b',')
        && rest
            .iter()
            .all(|record| !record.contains(&b',') || is_decimal(record))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// The table without the line below its heading.
    fn rows(text: &str) -> Vec<String> {
        let markdown = read(text.as_bytes(), None).unwrap().markdown;
        markdown
            .lines()
            .filter(|line| !line.starts_with("| --- "))
            .map(Into::into)
            .collect()
    }

    #[test]
    fn the_delimiter_is_told_from_signs_within_cells() {
        for (text, expected) in [
            ("a;b\r\n1,5;2,25\r\n", &["| a | b |", "| 1,5 | 2,25 |"][..]),
            ("1,5;2,5\n3,5;4,5", &["| 1,5 | 2,5 |", "| 3,5 | 4,5 |"]),
            (
                "a;b;c\rx;1,5\ry;2,5",
                &["| a | b | c |", "| x | 1,5 |  |", "| y | 2,5 |  |"],
            ),
            (
                "Preis\n1,5\n7\n-1.234,50 €",
                &["| Preis |", "| 1,5 |", "| 7 |", "| -1.234,50 € |"],
            ),
            (
                "Report\na,b\n1,2",
                &["| Report |  |", "| a | b |", "| 1 | 2 |"],
            ),
            (
                "a,\"x;y\"\nb,\"\"\"z\"\";\"",
                &["| a | x;y |", "| b | \"z\"; |"],
            ),
            (
                "name,tags\nx,a;b;c\ny,d;e",
                &["| name | tags |", "| x | a;b;c |", "| y | d;e |"],
            ),
            (
                "5\" nail;1,5\n6\" nail;2",
                &["| 5\" nail | 1,5 |", "| 6\" nail | 2 |"],
            ),
            (
                "1,Smith; J,NY\n2,Doe; J,LA",
                &["| 1 | Smith; J | NY |", "| 2 | Doe; J | LA |"],
            ),
            ("a\tb\n1,5\t007", &["| a | b |", "| 1,5 | 007 |"]),
            ("a|b\n1|2", &["| a | b |", "| 1 | 2 |"]),
            ("note\nx|y\nz", &["| note |", "| x\\|y |", "| z |"]),
            ("sep=,\r\na;b,c", &["| a;b | c |"]),
            (
                "a,b\n\"one\r\ntwo\",\\|",
                &["| a | b |", "| one<br>two | \\\\\\| |"],
            ),
            ("", &[]),
        ] {
            assert_eq!(rows(text), expected, "{text:?}");
        }
    }

    #[test]
    fn a_quote_that_is_never_closed_is_text_and_its_row_is_named() {
        for (text, expected, first_row, count) in [
            (
                "a,b\n1,\"x\n2,y\n",
                &["| a | b |", "| 1 | \"x |", "| 2 | y |"][..],
                2,
                1,
            ),
            ("\"a;b\r\n1,5;2", &["| \"a | b |", "| 1,5 | 2 |"], 1, 1),
            (
                "a,b\n\"x \"\"y\"\",1\n2,\"\"",
                &["| a | b |", "| \"x \"\"y\"\" | 1 |", "| 2 |  |"],
                2,
                1,
            ),
            (
                "a,b\n1,\"x\n2,\"y,z\"\n",
                &["| a | b |", "| 1 | \"x |", "| 2 | y,z |"],
                2,
                1,
            ),
            (
                "a,\"b\r\nc\"\r\n\r\n1,\"x\r\n2,\"y",
                &["| a | b<br>c |", "| 1 | \"x |", "| 2 | \"y |"],
                3,
                2,
            ),
            ("sep=,\r\na,\"", &["| a | \" |"], 1, 1),
        ] {
            assert_eq!(rows(text), expected, "{text:?}");
            let unclosed = read(text.as_bytes(), None).unwrap().unclosed_quotes;
            assert_eq!(
                unclosed,
                Some(UnclosedQuotes { first_row, count }),
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_quote_that_is_closed_or_opens_nothing_is_not_reported() {
        for text in [
            "a,\"b\nc\"",
            "a,\"b\nc\" \n",
            "5\" nail,1\n",
            "\"a\" b,\"\"\"\"\n",
        ] {
            assert_eq!(
                read(text.as_bytes(), None).unwrap().unclosed_quotes,
                None,
                "{text:?}"
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn cells_come_back_as_they_were_written(
            cells in prop::collection::vec(["[a0-9é,;\t\"\n]{0,6}", "[a0-9é,;\t\"\n]{1,6}"], 1..8),
            delimiter in prop::sample::select(&b",;\t"[..]),
        ) {
            let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
            writer.write_record(["one", "two"]).unwrap();
            let mut expected = vec!["| one | two |".to_owned()];
            for row in &cells {
                writer.write_record(row).unwrap();
                expected.push(format!("| {} |", row.join(" | ").replace('\n', "<br>")));
            }
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();
            prop_assert_eq!(rows(&text), expected);
        }
    }
}
