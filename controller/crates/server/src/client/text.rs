//! Text from a model or a sandbox, for a person to read. It cannot move the cursor, recolour, or reorder what is shown.

use std::borrow::Cow;

use sandboxd_proto::controller::{Approval, Question};

/// Every line of the detail is marked, so that none can pass for the controller's own words. One that would scroll out
/// of sight is counted at the end.
pub fn question(approval: &Approval) -> String {
    let Approval {
        call_id,
        sandbox_name: sandbox,
        tool,
        detail,
        ..
    } = approval;
    if !approval.questions.is_empty() {
        let fields = Vec::from_iter(approval.questions.iter().map(form_field)).join("\n\n");
        return format!("The agent in sandbox {sandbox} (call {call_id}) asks:\n{fields}");
    }
    let lines: Vec<_> = detail
        .trim_end_matches('\n')
        .split('\n')
        .map(|line| format!("  | {line}"))
        .collect();
    let long = lines.len() > 20 || detail.len() > 1500;
    let size = if long {
        format!(
            "\n({} lines and {} bytes in all)",
            lines.len(),
            detail.len()
        )
    } else {
        String::new()
    };
    let reason = cell(&approval.reason);
    harmless(&format!(
        "{tool} in sandbox {sandbox} (call {call_id}) asks because {reason}:\n{}{size}",
        lines.join("\n")
    ))
    .into_owned()
}

/// Its lines are marked too.
pub fn form_field(question @ Question { text, choices, .. }: &Question) -> String {
    let mark = |number| {
        if is_numbered(question) {
            format!("{number}.")
        } else {
            "-".into()
        }
    };
    let choices = (1..)
        .zip(choices)
        .map(|(number, choice)| format!("  {} {}", mark(number), cell(choice)));
    Vec::from_iter(
        harmless(text)
            .lines()
            .map(str::to_owned)
            .chain(choices)
            .map(|line| format!("  | {line}")),
    )
    .join("\n")
}

/// Choices that are numbers themselves get none.
pub fn is_numbered(question: &Question) -> bool {
    question
        .choices
        .iter()
        .all(|choice| choice.parse::<usize>().is_err())
}

/// On one line.
pub fn cell(text: &str) -> Cow<'_, str> {
    escape(text, is_deceptive, spell)
}

/// Keeps line breaks and tabs.
pub fn harmless(text: &str) -> Cow<'_, str> {
    escape(
        text,
        |character| is_deceptive(character) && !matches!(character, '\n' | '\t'),
        spell,
    )
}

fn spell(character: char) -> String {
    character.escape_default().to_string()
}

/// Controls, characters that turn the direction of text, and ones that take no room.
pub fn is_deceptive(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}

pub fn escape(
    text: &str,
    picks: impl Fn(char) -> bool,
    spell: impl Fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(&picks) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if picks(character) {
            escaped += &spell(character)
        } else {
            escaped.push(character)
        }
    }
    escaped.into()
}
