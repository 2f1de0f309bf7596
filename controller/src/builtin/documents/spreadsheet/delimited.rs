//! Reads CSV and TSV. Every cell stays the text that it is in the file.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{
    table::Table,
    workbook::{Converted, SpreadsheetError},
};

/// In order of preference. A file with semicolons often has a decimal comma in every row too, and seldom the reverse.
const DELIMITERS: [u8; 4] = *b"\t;,|";
const SAMPLED_RECORDS: usize = 1000;
/// Never occurs in UTF-8, so it splits nothing.
const NO_DELIMITER: u8 = 0xff;

/// `text` is UTF-8 without a byte-order mark.
pub(super) fn read(text: &[u8], delimiter: Option<u8>) -> Result<Converted, SpreadsheetError> {
    let (delimiter, text) = match text {
        // Excel reads such a first line as the name of the delimiter.
        [b's', b'e', b'p', b'=', declared, b'\r' | b'\n', rest @ ..] => (*declared, rest),
        _ => (delimiter.unwrap_or_else(|| detect_delimiter(text)), text),
    };
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text);
    let mut table = Table::default();
    for (row, record) in (0..).zip(reader.records()) {
        let record = record.map_err(|_| SpreadsheetError::Damaged)?;
        for (column, field) in (0..).zip(&record) {
            table.set(row, column, field.into())?;
        }
    }
    let mut converted = Converted::default();
    table.write_markdown(&mut converted.markdown)?;
    Ok(converted)
}

/// Picks the delimiter that occurs in the most records.
fn detect_delimiter(text: &[u8]) -> u8 {
    let records = unquoted_records(text);
    let mut best = NO_DELIMITER;
    let mut best_count = 0;
    for delimiter in DELIMITERS {
        let count = records.iter().filter(|record| record.contains(&delimiter)).count();
        let is_in_heading = records.first().is_some_and(|heading| heading.contains(&delimiter));
        // Commas are the rule, so they also count below a long preamble. Any other sign may be part of a few cells.
        let is_plausible = is_in_heading || delimiter == b',' || 2 * count > records.len();
        let wins_tie = delimiter == b',' && best == b';' && count == best_count && is_prose_with_commas(&records);
        if is_plausible && (count > best_count || wins_tie) {
            best = delimiter;
            best_count = count;
        }
    }
    if best == b',' && is_one_column_of_decimals(&records) { NO_DELIMITER } else { best }
}

/// Whether a space follows each semicolon, as in prose, while some comma is neither punctuation nor a decimal comma.
fn is_prose_with_commas(records: &[Vec<u8>]) -> bool {
    let triples = || records.iter().flat_map(|record| record.windows(3));
    let separates = |before: u8, after: u8| after != b' ' && !(before.is_ascii_digit() && after.is_ascii_digit());
    triples().all(|bytes| bytes[1] != b';' || bytes[2] == b' ')
        && triples().any(|bytes| bytes[1] == b',' && separates(bytes[0], bytes[2]))
}

/// The first records that are not empty, with each quoted field reduced to one quote.
fn unquoted_records(text: &[u8]) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    let mut record = Vec::new();
    let mut is_quoted = false;
    for &byte in text {
        // A quote in the middle of a field, as in `5" nail`, opens nothing.
        let may_open_quotes = record.last().is_none_or(|last| DELIMITERS.contains(last) || *last == b'"');
        match byte {
            b'"' if is_quoted => is_quoted = false,
            _ if is_quoted => {}
            b'"' if may_open_quotes => {
                is_quoted = true;
                record.push(byte);
            }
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
    static DECIMAL: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^[-+\p{Sc}\s]*\d[\d.\s]*,\d+([eE][-+]?\d+)?[%\p{Sc}\s]*$").ok());
    let Some((heading, rest)) = records.split_first() else { return false };
    let is_decimal = |record: &[u8]| DECIMAL.as_ref().is_some_and(|decimal| decimal.is_match(record));
    !heading.contains(&b',') && rest.iter().all(|record| !record.contains(&b',') || is_decimal(record))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// The table without the line below its heading.
    fn rows(text: &str) -> Vec<String> {
        let markdown = read(text.as_bytes(), None).unwrap().markdown;
        markdown.lines().filter(|line| !line.starts_with("| --- ")).map(Into::into).collect()
    }

    #[test]
    fn the_delimiter_is_told_from_signs_within_cells() {
        for (text, expected) in [
            ("a;b\r\n1,5;2,25\r\n", &["| a | b |", "| 1,5 | 2,25 |"][..]),
            ("1,5;2,5\n3,5;4,5", &["| 1,5 | 2,5 |", "| 3,5 | 4,5 |"]),
            ("a;b;c\rx;1,5\ry;2,5", &["| a | b | c |", "| x | 1,5 |  |", "| y | 2,5 |  |"]),
            ("Preis\n1,5\n7\n-1.234,50 €", &["| Preis |", "| 1,5 |", "| 7 |", "| -1.234,50 € |"]),
            ("Report\na,b\n1,2", &["| Report |  |", "| a | b |", "| 1 | 2 |"]),
            ("a,\"x;y\"\nb,\"\"\"z\"\";\"", &["| a | x;y |", "| b | \"z\"; |"]),
            ("name,tags\nx,a;b;c\ny,d;e", &["| name | tags |", "| x | a;b;c |", "| y | d;e |"]),
            ("5\" nail;1,5\n6\" nail;2", &["| 5\" nail | 1,5 |", "| 6\" nail | 2 |"]),
            ("1,Smith; J,NY\n2,Doe; J,LA", &["| 1 | Smith; J | NY |", "| 2 | Doe; J | LA |"]),
            ("a\tb\n1,5\t007", &["| a | b |", "| 1,5 | 007 |"]),
            ("a|b\n1|2", &["| a | b |", "| 1 | 2 |"]),
            ("note\nx|y\nz", &["| note |", "| x\\|y |", "| z |"]),
            ("sep=,\r\na;b,c", &["| a;b | c |"]),
            ("a,b\n\"one\r\ntwo\",\\|", &["| a | b |", "| one<br>two | \\\\\\| |"]),
            ("", &[]),
        ] {
            assert_eq!(rows(text), expected, "{text:?}");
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
