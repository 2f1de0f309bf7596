//! What the readers have in common: their result, their errors, and the number formats of a workbook.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    format::{DateSystem, NumberFormat, builtin_code},
    table::Table,
};

#[derive(Default, Deserialize, Serialize)]
pub struct Converted {
    pub markdown: String,
    /// How many formulas are shown as written, because the file holds no result for them.
    pub uncalculated_formulas: u64,
    pub unclosed_quotes: Option<UnclosedQuotes>,
}

/// The cells of a CSV or TSV file that start with a quote which is never closed.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct UnclosedQuotes {
    /// Counted from 1, with the heading and empty rows, as a spreadsheet numbers them.
    pub first_row: u64,
    pub count: u64,
}

impl Converted {
    pub(super) fn add_sheet(
        &mut self,
        name: &str,
        is_hidden: bool,
        table: &Table,
    ) -> Result<(), SpreadsheetError> {
        if !self.markdown.is_empty() {
            self.markdown.push('\n');
        }
        let name = name.replace(char::is_control, " ");
        let suffix = if is_hidden { " (hidden)" } else { "" };
        self.markdown += &format!("## {name}{suffix}\n");
        table.write_markdown(&mut self.markdown)
    }
}

/// No variant holds text of the file, so an error can be shown without the wrapper for untrusted text.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum SpreadsheetError {
    Damaged,
    Encrypted,
    Unsupported,
    InArchive,
    TooLarge,
}

/// The number format of each cell style. Cells name their style by its index.
pub(super) struct Styles {
    format_ids: Vec<u32>,
    formats: HashMap<u32, NumberFormat>,
    general: NumberFormat,
    date_system: DateSystem,
}

impl Styles {
    /// `format_ids` has one entry for each style. `custom_codes` are the formats that the workbook defines, by ID.
    pub(super) fn new(
        format_ids: Vec<u32>,
        custom_codes: &HashMap<u32, String>,
        date_system: DateSystem,
    ) -> Self {
        let mut formats = HashMap::new();
        for &id in &format_ids {
            let code = custom_codes
                .get(&id)
                .map_or(builtin_code(id), String::as_str);
            formats
                .entry(id)
                .or_insert_with(|| NumberFormat::parse(code));
        }
        Self {
            format_ids,
            formats,
            general: NumberFormat::parse("General"),
            date_system,
        }
    }

    pub(super) fn date_system(&self) -> DateSystem {
        self.date_system
    }

    pub(super) fn show_number(&self, style: usize, value: f64) -> String {
        self.format(style).show_number(value, self.date_system)
    }

    pub(super) fn show_text(&self, style: usize, text: &str) -> String {
        self.format(style).show_text(text)
    }

    fn format(&self, style: usize) -> &NumberFormat {
        self.format_ids
            .get(style)
            .and_then(|id| self.formats.get(id))
            .unwrap_or(&self.general)
    }
}

pub(super) fn show_boolean(value: bool) -> String {
    if value { "TRUE" } else { "FALSE" }.into()
}
