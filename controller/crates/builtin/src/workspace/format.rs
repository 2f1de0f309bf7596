//! Describes changes of encoding, byte-order mark and line endings, which a diff does not show.

use sandboxd_proto::daemon::Hunk;

use super::existing::ExistingFile;

const BYTE_ORDER_MARK: char = '\u{feff}';
const UTF_8: &str = "UTF-8";

/// How a text is stored.
#[derive(Clone, Copy)]
pub(super) struct TextFormat {
    encoding: &'static str,
    has_byte_order_mark: bool,
    /// `None` for a text with no line break.
    line_endings: Option<LineEndings>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LineEndings {
    Lf,
    Crlf,
    Cr,
    Mixed,
}

impl LineEndings {
    pub(super) fn of(text: &str) -> Option<Self> {
        let line_feeds = text.matches('\n').count();
        let pairs = text.matches("\r\n").count();
        match (line_feeds, pairs) {
            (0, _) if text.contains('\r') => Some(Self::Cr),
            (0, _) => None,
            (_, 0) => Some(Self::Lf),
            _ if pairs == line_feeds => Some(Self::Crlf),
            _ => Some(Self::Mixed),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Lf => "LF",
            Self::Crlf => "CRLF",
            Self::Cr => "CR",
            Self::Mixed => "a mix of LF and CRLF",
        }
    }
}

impl TextFormat {
    /// The format that `text` has when it is written as it is.
    pub(super) fn of_text(text: &str) -> Self {
        Self {
            encoding: UTF_8,
            has_byte_order_mark: text.starts_with(BYTE_ORDER_MARK),
            line_endings: LineEndings::of(text),
        }
    }

    pub(super) fn of_file(file: &ExistingFile) -> Self {
        // The sandbox's own words are not repeated, since they would appear in an approval.
        let encoding = match file.summary.encoding.as_str() {
            "UTF-16LE" => "UTF-16LE",
            "UTF-16BE" => "UTF-16BE",
            "UTF-32LE" => "UTF-32LE",
            "UTF-32BE" => "UTF-32BE",
            _ if file.summary.binary => "binary data or UTF-16",
            _ if file.summary.malformed => "another one, such as Latin-1,",
            _ => UTF_8,
        };
        Self {
            encoding,
            has_byte_order_mark: file.summary.byte_order_mark,
            line_endings: LineEndings::of(&file.text),
        }
    }

    /// Returns one phrase for each difference, such as "changes the line endings from CRLF to LF".
    pub(super) fn changes_to(self, new: Self) -> Vec<String> {
        let mut changes = Vec::new();
        if self.encoding != new.encoding {
            changes.push(format!(
                "changes the encoding from {} to {}",
                self.encoding, new.encoding
            ));
        }
        if self.has_byte_order_mark != new.has_byte_order_mark {
            let verb = if new.has_byte_order_mark {
                "adds a"
            } else {
                "removes the"
            };
            changes.push(format!("{verb} byte-order mark"));
        }
        if let (Some(old), Some(new)) = (self.line_endings, new.line_endings)
            && old != new
        {
            changes.push(format!(
                "changes the line endings from {} to {}",
                old.name(),
                new.name()
            ));
        }
        changes
    }
}

/// How an edit changes the format of the lines in its hunks.
pub(super) fn changes_in_hunks(hunks: &[Hunk]) -> Vec<String> {
    let before: String = hunks
        .iter()
        .flat_map(|hunk| &hunk.before)
        .map(|excerpt| excerpt.text.as_str())
        .collect();
    let after: String = hunks
        .iter()
        .flat_map(|hunk| &hunk.after)
        .map(|excerpt| excerpt.text.as_str())
        .collect();
    TextFormat::of_text(&before).changes_to(TextFormat::of_text(&after))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(old: &str, new: &str) -> Vec<String> {
        TextFormat::of_text(old).changes_to(TextFormat::of_text(new))
    }

    #[test]
    fn only_a_real_change_of_format_is_named() {
        for (old, new) in [
            ("a\r\n", "b\r\nc\r\n"),
            ("a\r\n", "one line"),
            ("", "a\r\n"),
            ("a\n", "50%\r100%\n"),
        ] {
            assert!(changes(old, new).is_empty(), "{old:?} {new:?}");
        }
        assert_eq!(
            changes("a\rb\r", "a\nb\n"),
            ["changes the line endings from CR to LF"]
        );
        assert_eq!(
            changes("a\r\n", "\u{feff}a\r\nb\n"),
            [
                "adds a byte-order mark",
                "changes the line endings from CRLF to a mix of LF and CRLF"
            ]
        );
    }
}
