//! Writes JSON with the indentation, line endings and spacing that a notebook already has.

use serde_json::Value;

pub(super) struct Layout<'a> {
    /// Empty for a file on one line.
    newline: &'a str,
    indent: &'a str,
    colon: &'a str,
}

/// How deep a cell lies in a notebook.
pub(super) const CELL: usize = 2;

impl<'a> Layout<'a> {
    /// Goes by the start of the notebook's first member.
    pub(super) fn of(text: &'a str) -> Self {
        let lead = text.split(['{', '"']).nth(1).unwrap_or_default();
        let newline = ["\r\n", "\n"]
            .into_iter()
            .find(|newline| lead.contains(newline))
            .unwrap_or_default();
        let indent = lead.rsplit_once('\n').map_or("", |(_, indent)| indent);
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

    /// What stands between two items at this depth.
    pub(super) fn separator(&self, depth: usize) -> String {
        format!(
            ",{}{}",
            if self.newline.is_empty() {
                &self.colon[1..]
            } else {
                self.newline
            },
            self.indent.repeat(depth)
        )
    }

    /// `depth` is that of the brackets.
    pub(super) fn enclose(
        &self,
        [open, close]: [char; 2],
        items: &[String],
        depth: usize,
    ) -> String {
        if items.is_empty() {
            return format!("{open}{close}");
        }
        let [outer, inner] = [depth, depth + 1]
            .map(|depth| format!("{}{}", self.newline, self.indent.repeat(depth)));
        format!(
            "{open}{inner}{}{outer}{close}",
            items.join(&self.separator(depth + 1))
        )
    }

    pub(super) fn cell(&self, members: &[(String, String)]) -> String {
        let member = |(name, value): &(String, String)| {
            format!("{}{}{value}", Value::from(name.as_str()), self.colon)
        };
        self.enclose(
            ['{', '}'],
            &Vec::from_iter(members.iter().map(member)),
            CELL,
        )
    }

    /// As Jupyter writes it, which is in the lines of Python's `splitlines`.
    pub(super) fn lines(&self, source: &str) -> String {
        let ends = [
            '\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}',
        ];
        let mut lines = Vec::<String>::new();
        for piece in source.split_inclusive(ends) {
            match lines.last_mut() {
                Some(last) if piece == "\n" && last.ends_with('\r') => last.push('\n'),
                _ => lines.push(piece.into()),
            }
        }
        self.enclose(
            ['[', ']'],
            &Vec::from_iter(lines.into_iter().map(|line| Value::from(line).to_string())),
            CELL + 1,
        )
    }
}
