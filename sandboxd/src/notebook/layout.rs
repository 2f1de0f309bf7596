//! Writes JSON with the indentation, line endings and spacing that a notebook already has.

use serde_json::Value;

pub(super) struct Layout<'a> {
    /// Empty for a file on one line.
    newline: &'a str,
    indent: &'a str,
    colon: &'a str,
}

/// The nesting depth of a cell in a notebook's JSON.
pub(super) const CELL_DEPTH: usize = 2;

impl<'a> Layout<'a> {
    /// Detects the layout from the white space around the notebook's first member.
    pub(super) fn of(text: &'a str) -> Self {
        let whitespace = text.split(['{', '"']).nth(1).unwrap_or_default();
        let newline = ["\r\n", "\n"]
            .into_iter()
            .find(|newline| whitespace.contains(newline))
            .unwrap_or_default();
        let indent = whitespace
            .rsplit_once('\n')
            .map_or("", |(_, indent)| indent);
        let colon = if text
            .split_once(':')
            .is_some_and(|(_, rest)| rest.starts_with(' '))
        {
            ": "
        } else {
            ":"
        };
        Self {
            newline,
            indent,
            colon,
        }
    }

    /// The text between two items at `depth`.
    pub(super) fn separator(&self, depth: usize) -> String {
        // On one line, a comma is followed by a space if a colon is.
        let spacing = if self.newline.is_empty() {
            &self.colon[1..]
        } else {
            self.newline
        };
        format!(",{spacing}{}", self.indent.repeat(depth))
    }

    /// Puts `items` between brackets that are at `depth`.
    pub(super) fn enclose(
        &self,
        [open, close]: [char; 2],
        items: &[String],
        depth: usize,
    ) -> String {
        if items.is_empty() {
            return format!("{open}{close}");
        }
        let outer = format!("{}{}", self.newline, self.indent.repeat(depth));
        let inner = format!("{outer}{}", self.indent);
        format!(
            "{open}{inner}{}{outer}{close}",
            items.join(&self.separator(depth + 1))
        )
    }

    pub(super) fn cell(&self, members: &[(String, String)]) -> String {
        let member = |(name, value): &(String, String)| {
            format!("{}{}{value}", Value::from(name.as_str()), self.colon)
        };
        let members: Vec<String> = members.iter().map(member).collect();
        self.enclose(['{', '}'], &members, CELL_DEPTH)
    }

    /// Formats `source` as Jupyter does: as a list of lines, split as by Python's `splitlines`.
    pub(super) fn lines(&self, source: &str) -> String {
        let line_breaks = [
            '\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}',
        ];
        let mut lines = Vec::<String>::new();
        for piece in source.split_inclusive(line_breaks) {
            match lines.last_mut() {
                Some(last) if piece == "\n" && last.ends_with('\r') => last.push('\n'),
                _ => lines.push(piece.into()),
            }
        }
        let lines: Vec<String> = lines
            .into_iter()
            .map(|line| Value::from(line).to_string())
            .collect();
        self.enclose(['[', ']'], &lines, CELL_DEPTH + 1)
    }
}
