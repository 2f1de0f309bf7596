//! Formats text from a model or a sandbox for a person to read. The result cannot move the cursor, change colours or
//! reorder what a terminal shows.

use std::borrow::Cow;

use anstyle::AnsiColor;
use sandboxd_proto::controller::{Approval, Question};

/// A detail with more lines or bytes than this may scroll out of sight, so its size is shown after it.
const LONG_DETAIL_LINES: usize = 20;
const LONG_DETAIL_BYTES: usize = 1500;
/// Rules are offered only if they fit in this many bytes.
const MAX_RULES_SHOWN: usize = 300;

#[derive(Clone, Copy, PartialEq)]
pub enum Colours {
    On,
    Off,
}

/// Describes a call that is waiting for approval or for answers. What would be done comes first.
pub fn format_approval(approval: &Approval, colours: Colours) -> String {
    let Approval {
        call_id,
        sandbox_name: sandbox,
        tool,
        detail,
        ..
    } = approval;
    if !approval.questions.is_empty() {
        let questions = Vec::from_iter(approval.questions.iter().map(format_question)).join("\n\n");
        return format!("The agent in sandbox {sandbox} (call {call_id}) asks:\n{questions}");
    }
    let colours = if approval.detail_is_diff {
        colours
    } else {
        Colours::Off
    };
    let mut text = format_quoted(detail, colours);
    let lines = text.lines().count();
    if lines > LONG_DETAIL_LINES || detail.len() > LONG_DETAIL_BYTES {
        text += &format!("\n({lines} lines and {} bytes in total)", detail.len());
    }
    let cause = format!(
        "{tool} in sandbox {sandbox} (call {call_id}) needs approval because {}.",
        approval.reason
    );
    format!("{text}\n{}", sanitize_line(&cause))
}

/// Escapes and quotes untrusted text. With colours, it is taken for a unified diff.
pub fn format_quoted(text: &str, colours: Colours) -> String {
    let text = sanitize(text.trim_end_matches('\n'));
    let lines = text.split('\n').map(|line| {
        let colour = match line.bytes().next() {
            _ if colours == Colours::Off => return quote(line),
            Some(b'+') => AnsiColor::Green,
            Some(b'-') => AnsiColor::Red,
            Some(b'@') => AnsiColor::Cyan,
            _ => return quote(line),
        };
        let style = colour.on_default();
        quote(&format!("{style}{line}{style:#}"))
    });
    Vec::from_iter(lines).join("\n")
}

/// Returns `None` if there are no rules, or too many for someone to read before agreeing to them.
pub fn format_rules(rules: &[String]) -> Option<String> {
    let text = sanitize_line(&rules.join(", ")).into_owned();
    (1..=MAX_RULES_SHOWN).contains(&text.len()).then_some(text)
}

/// Formats one question of `ask_user`, followed by its choices.
pub fn format_question(question: &Question) -> String {
    let mut lines = Vec::from_iter(sanitize(&question.text).lines().map(quote));
    let is_numbered = is_numbered(question);
    for (index, choice) in question.choices.iter().enumerate() {
        let marker = if is_numbered {
            format!("{}.", index + 1)
        } else {
            "-".into()
        };
        lines.push(quote(&format!("  {marker} {}", sanitize_line(choice))));
    }
    lines.join("\n")
}

/// Marks a line as untrusted, so that it cannot pass for the controller's own words.
fn quote(line: &str) -> String {
    format!("  | {line}")
}

/// Whether the choices are shown with numbers. They are not if any choice is itself a number.
pub fn is_numbered(question: &Question) -> bool {
    question
        .choices
        .iter()
        .all(|choice| choice.parse::<usize>().is_err())
}

/// Escapes every deceptive character, including line breaks and tabs.
pub fn sanitize_line(text: &str) -> Cow<'_, str> {
    escape(text, is_deceptive, rust_escape)
}

/// Escapes every deceptive character except line breaks and tabs.
pub fn sanitize(text: &str) -> Cow<'_, str> {
    let needs_escape = |character| is_deceptive(character) && !matches!(character, '\n' | '\t');
    escape(text, needs_escape, rust_escape)
}

fn rust_escape(character: char) -> String {
    character.escape_default().to_string()
}

/// Whether the character is a control character, changes the direction of text, or is invisible.
pub fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}'
                | '\u{200b}'
                | '\u{200e}'
                | '\u{200f}'
                | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{2069}'
                | '\u{feff}'
                | '\u{e0000}'..='\u{e007f}'
        )
}

/// Replaces each character for which `needs_escape` is true with its `replacement`.
pub fn escape(
    text: &str,
    needs_escape: impl Fn(char) -> bool,
    replacement: impl Fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(&needs_escape) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            escaped += &replacement(character);
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}
