//! Prints output. Text from a model or a sandbox is escaped, so that it cannot move the cursor, change colours or
//! reorder what a terminal shows.

use std::{
    fmt::{self, Write as _},
    io::{self, IsTerminal, Write},
    time::{Duration, SystemTime},
};

use sandboxctl_server::client::text::{Colours, escape, is_deceptive, sanitize, sanitize_line};
use sandboxd_proto::Failure;
use serde_json::{Value, json};

use crate::args::OutputOptions;

/// The exit code that a shell reports for a process killed by SIGPIPE.
const EXIT_BROKEN_PIPE: i32 = 141;

/// Writes to standard output, and exits the process if that fails.
pub(crate) fn write(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
            std::process::exit(EXIT_BROKEN_PIPE)
        }
        Err(cause) => {
            error(&Failure::io("write the output", cause));
            std::process::exit(1);
        }
    }
}

/// Prints `text` unescaped, and adds a final newline if it has none.
pub(crate) fn line(text: &str) {
    if text.ends_with('\n') {
        write(text.as_bytes());
    } else {
        write(format!("{text}\n").as_bytes());
    }
}

/// Prints text from a model or a sandbox: escaped on a terminal, and unchanged for a program.
pub(crate) fn untrusted(text: &str) {
    if io::stdout().is_terminal() {
        line(&sanitize(text));
    } else {
        line(text);
    }
}

pub(crate) fn json(value: &Value) {
    line(&format_json(value));
}

/// Formats JSON on one line. Also escapes the characters that JSON allows but a terminal would interpret.
pub(crate) fn format_json(value: &Value) -> String {
    escape(&value.to_string(), is_deceptive, json_escape).into_owned()
}

fn json_escape(character: char) -> String {
    let mut escaped = String::new();
    for unit in character.encode_utf16(&mut [0; 2]) {
        let _ = write!(escaped, "\\u{unit:04x}");
    }
    escaped
}

pub(crate) fn failure_json(failure: &Failure) -> Value {
    json!({
        "reason": failure.reason.name(),
        "message": failure.message,
        "hint": failure.hint,
        "retryable": failure.reason.retryable(),
    })
}

/// Follows the `NO_COLOR` convention.
pub(crate) fn colours(stream: impl IsTerminal) -> Colours {
    let is_refused = crate::non_empty_env("NO_COLOR").is_some()
        || crate::non_empty_env("TERM").as_deref() == Some("dumb");
    if stream.is_terminal() && !is_refused {
        Colours::On
    } else {
        Colours::Off
    }
}

/// Prints an escaped line on standard error.
pub(crate) fn notice(text: &str) {
    let _ = writeln!(io::stderr(), "{}", sanitize(text));
}

/// Prints a failure and its hint on standard error.
pub(crate) fn error(failure: &Failure) {
    notice(&failure.to_string());
}

/// Prints an object as JSON, or as a table with one row for each field that is not empty.
pub(crate) fn object(object: &Value, listing: OutputOptions) {
    if listing.json {
        return json(object);
    }
    let mut rows = Vec::new();
    for (name, value) in object.as_object().into_iter().flatten() {
        if !is_empty(value) {
            rows.push([name.clone(), format_value(value)]);
        }
    }
    table(rows);
}

/// Whether `value` is `null`, `[]` or `{}`.
pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// Formats a JSON value for a table: a string without its quotes, and `null` as an empty cell.
pub(crate) fn format_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Prints rows as a table, or as a JSON array of objects with these `fields`.
pub(crate) fn records<const N: usize>(
    fields: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
    listing: OutputOptions,
) {
    if listing.json {
        let objects = rows.map(|cells| Value::from_iter(fields.into_iter().zip(cells)));
        json(&objects.collect());
    } else {
        let rows = rows.map(|cells| cells.map(Option::unwrap_or_default));
        table_with_header(fields, rows);
    }
}

/// Prints a table below a row of column names in upper case.
pub(crate) fn table_with_header<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    table(std::iter::once(header.map(str::to_uppercase)).chain(rows));
}

/// Prints a table in which each column is as wide as its widest cell.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().collect();
    let mut widths = [0; N];
    for cells in &rows {
        for (width, cell) in widths.iter_mut().zip(cells) {
            *width = sanitize_line(cell).chars().count().max(*width);
        }
    }
    let mut text = String::new();
    for cells in &rows {
        text += &format_row(cells, widths);
        text.push('\n');
    }
    write(text.as_bytes());
}

/// Escapes each cell and pads it to the width of its column.
pub(crate) fn format_row<const N: usize>(cells: &[String; N], widths: [usize; N]) -> String {
    let mut row = String::new();
    for (cell, width) in cells.iter().zip(widths) {
        let cell = sanitize_line(cell);
        // `{:width$}` would panic on a column wider than 65,535 characters.
        let padding = width.saturating_sub(cell.chars().count());
        row += &cell;
        row += &" ".repeat(padding + 2);
    }
    row.trim_end().to_owned()
}

/// Formats a Unix timestamp as RFC 3339, in UTC.
pub(crate) fn time(milliseconds: i64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds.unsigned_abs());
    humantime::format_rfc3339_seconds(time).to_string()
}

/// A list of paths that displays as the first `MAX`, followed by a count of the rest.
#[derive(Default)]
pub(crate) struct PathList<const MAX: usize> {
    pub first: Vec<String>,
    pub total: usize,
}

impl<const MAX: usize> PathList<MAX> {
    pub(crate) fn push(&mut self, path: String) {
        self.total += 1;
        if self.first.len() < MAX {
            self.first.push(path);
        }
    }

    pub(crate) fn extend(&mut self, paths: Vec<String>) {
        for path in paths {
            self.push(path);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.total == 0
    }
}

impl<const MAX: usize> fmt::Display for PathList<MAX> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.first.join(", "))?;
        if self.total > self.first.len() {
            write!(out, " and {} more", self.total - self.first.len())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_control_characters_are_escaped() {
        let text = "é\x1b[2K\r\u{202e}\u{9b}\tx\n";
        assert_eq!(sanitize(text), "é\\u{1b}[2K\\r\\u{202e}\\u{9b}\tx\n");
        assert!(!sanitize_line(text).contains(char::is_control));
        let json = format_json(&text.into());
        assert!(!json.contains(is_deceptive));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
