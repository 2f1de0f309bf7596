//! Printing. Text from a model or a sandbox stays text: it cannot move the cursor, recolour, or reorder what is shown.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, SystemTime},
};

pub(super) use sandboxctl_server::client::text::harmless;
use sandboxctl_server::client::text::{cell, escape, is_deceptive};
use sandboxd_proto::Failure;
use serde_json::{Value, json};

use super::args::Listing;

/// As a program does that SIGPIPE ends.
pub(super) const BROKEN_PIPE: u8 = 141;

/// Ends the process if nobody reads any more.
pub(super) fn write(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            std::process::exit(BROKEN_PIPE.into())
        }
        Err(error) => {
            complain(&Failure::io("write the output", error));
            std::process::exit(1);
        }
    }
}

pub(super) fn line(text: &str) {
    write(format!("{text}{}", if text.ends_with('\n') { "" } else { "\n" }).as_bytes());
}

/// Exactly as it is for a program, and made harmless for a terminal.
pub(super) fn untrusted(text: &str) {
    line(&if io::stdout().is_terminal() {
        harmless(text)
    } else {
        text.into()
    });
}

pub(super) fn json(value: &Value) {
    line(&json_text(value));
}

/// On one line. What JSON lets stand but a terminal would obey is escaped too.
pub(super) fn json_text(value: &Value) -> String {
    let units = |character: char| {
        character
            .encode_utf16(&mut [0; 2])
            .iter()
            .map(|unit| format!("\\u{unit:04x}"))
            .collect()
    };
    escape(&value.to_string(), is_deceptive, units).into_owned()
}

pub(super) fn failure_json(
    Failure {
        reason,
        message,
        hint,
    }: &Failure,
) -> Value {
    json!({"reason": reason.name(), "message": message, "hint": hint, "retryable": reason.retryable()})
}

/// To standard error.
pub(super) fn tell(text: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}

pub(super) fn complain(failure: &Failure) {
    tell(&failure.to_string());
}

/// An object, as JSON or with a line for each field that has a value.
pub(super) fn facts(object: &Value, listing: Listing) {
    if listing.json {
        return json(object);
    }
    let fields = object
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_null() && ![json!([]), json!({})].contains(value));
    table(fields.map(|(name, value)| {
        [
            name.clone(),
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned),
        ]
    }));
}

/// As a table, or as an array of objects with these `fields`.
pub(super) fn records<const N: usize>(
    fields: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
    listing: Listing,
) {
    if listing.json {
        return json(
            &rows
                .map(|cells| Value::from_iter(fields.into_iter().zip(cells)))
                .collect(),
        );
    }
    table(
        [fields.map(str::to_uppercase)]
            .into_iter()
            .chain(rows.map(|cells| cells.map(Option::unwrap_or_default))),
    );
}

/// Each column is as wide as its widest cell.
pub(super) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| cell(&row[column]).chars().count())
            .max()
            .unwrap_or(0)
    });
    write(
        rows.iter()
            .map(|cells| row(cells, widths) + "\n")
            .collect::<String>()
            .as_bytes(),
    );
}

pub(super) fn row<const N: usize>(cells: &[String; N], widths: [usize; N]) -> String {
    let padded = cells.iter().zip(widths).map(|(text, width)| {
        let text = cell(text);
        format!(
            "{text}{}",
            " ".repeat(width.saturating_sub(text.chars().count()))
        )
    });
    padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
}

/// In RFC 3339, in UTC.
pub(super) fn time(milliseconds: i64) -> String {
    humantime::format_rfc3339_seconds(
        SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds.unsigned_abs()),
    )
    .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_steer_a_terminal_is_spelt_out() {
        let text = "é\x1b[2K\r\u{202e}\u{9b}\tx\n";
        assert_eq!(harmless(text), "é\\u{1b}[2K\\r\\u{202e}\\u{9b}\tx\n");
        assert!(!cell(text).contains(char::is_control));
        let json = json_text(&text.into());
        assert!(!json.contains(is_deceptive));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
