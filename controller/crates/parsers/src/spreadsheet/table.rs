//! A sheet's cells, and their Markdown table.

use std::collections::{BTreeMap, BTreeSet};

use super::workbook::SpreadsheetError;

const MAX_TEXT: usize = 20 << 20;
/// Longer runs of empty rows or columns are cut to this, so that one stray cell does not make a table of millions.
const MAX_GAP: u32 = 10;

/// The cells that show something, by row and column.
#[derive(Default)]
pub(super) struct Table {
    rows: BTreeMap<u32, BTreeMap<u32, String>>,
    text_bytes: usize,
}

impl Table {
    pub(super) fn set(
        &mut self,
        row: u32,
        column: u32,
        text: String,
    ) -> Result<(), SpreadsheetError> {
        if text.is_empty() {
            return Ok(());
        }
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT {
            return Err(SpreadsheetError::TooLarge);
        }
        self.rows.entry(row).or_default().insert(column, text);
        Ok(())
    }

    /// Appends the table. Its first row that is not empty is the heading.
    pub(super) fn write_markdown(&self, markdown: &mut String) -> Result<(), SpreadsheetError> {
        let columns = with_gaps(
            self.rows
                .values()
                .flat_map(BTreeMap::keys)
                .copied()
                .collect(),
        );
        let rows = with_gaps(self.rows.keys().copied().collect());
        for (position, row) in rows.iter().enumerate() {
            let cells = self.rows.get(row);
            for column in &columns {
                markdown.push_str("| ");
                if let Some(text) = cells.and_then(|cells| cells.get(column)) {
                    write_escaped(text, markdown);
                }
                markdown.push(' ');
            }
            markdown.push_str("|\n");
            if position == 0 {
                markdown.push_str(&"| --- ".repeat(columns.len()));
                markdown.push_str("|\n");
            }
            if markdown.len() > MAX_TEXT {
                return Err(SpreadsheetError::TooLarge);
            }
        }
        Ok(())
    }
}

/// The used rows or columns, and the empty ones between them.
fn with_gaps(used: BTreeSet<u32>) -> Vec<u32> {
    let mut shown: Vec<u32> = Vec::new();
    for index in used {
        if let Some(&previous) = shown.last() {
            shown.extend((previous + 1..index).take(MAX_GAP as usize));
        }
        shown.push(index);
    }
    shown
}

/// Escapes only what would break the table: a bar ends a cell, and a line break ends a row.
fn write_escaped(text: &str, markdown: &mut String) {
    let mut backslashes = 0;
    for character in text.replace("\r\n", "\n").chars() {
        match character {
            '|' => {
                // The backslashes before a bar are doubled, or they would cancel its escape.
                markdown.push_str(&"\\".repeat(backslashes));
                markdown.push_str("\\|");
            }
            '\n' | '\r' | '\u{b}' | '\u{c}' | '\u{85}' | '\u{2028}' | '\u{2029}' => {
                markdown.push_str("<br>")
            }
            other => markdown.push(other),
        }
        backslashes = if character == '\\' {
            backslashes + 1
        } else {
            0
        };
    }
}
