//! Checks that bash would run the commands that the parser found, and nothing else.
//!
//! A script passes only if it consists of plain words, operators, comments and harmless redirections. The grammar and
//! bash may disagree, so every word and every gap between words is checked again against the source text.
//!
//! Each error names a construct, worded to complete "no rule can allow a script with ...".

use std::sync::LazyLock;

use regex::Regex;
use tree_sitter::{Node, Tree};

use super::{Command, tree};
use crate::words::Word;

/// The error for a syntax error, and for any text that bash might read differently from the grammar.
const AMBIGUOUS: &str = "syntax that is not fully understood";

const OPERATORS: [&str; 8] = [";", "&", "&&", "||", "|", "|&", "(", ")"];

/// Builtins that take a variable's name as an argument, and so run any command in the name's subscript.
const VARIABLE_BUILTINS: [&str; 9] = [
    "[",
    "getopts",
    "let",
    "mapfile",
    "printf",
    "read",
    "readarray",
    "test",
    "wait",
];

/// Matches a redirection to or from `/dev/null`, and one that copies or closes a file descriptor.
static HARMLESS_REDIRECTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:(?:[0-9]?(?:>>?|<)|&>>?) */dev/null|[0-9]?[<>]&[0-9-])$")
        .expect("the pattern is fixed")
});

/// The kind of the previous element of the script.
#[derive(Clone, Copy, PartialEq)]
enum Previous {
    Start,
    /// Holds the operator's first character.
    Operator(u8),
    /// A command, a redirection or a comment.
    Command,
}

/// The white space between two elements.
#[derive(Clone, Copy, PartialEq)]
enum Gap {
    Empty,
    Spaces,
    LineBreak,
}

impl Gap {
    /// Returns `None` unless `text` is only white space. A line continuation after a space counts as a space.
    fn parse(text: &str) -> Option<Self> {
        let text = text.replace(" \\\n", " ");
        if !text.bytes().all(|byte| b" \t\n".contains(&byte)) {
            None
        } else if text.contains('\n') {
            Some(Self::LineBreak)
        } else if text.is_empty() {
            Some(Self::Empty)
        } else {
            Some(Self::Spaces)
        }
    }

    fn between(source: &str, start: usize, end: usize) -> Result<Self, &'static str> {
        let text = source.get(start..end).ok_or(AMBIGUOUS)?;
        Self::parse(text).ok_or(AMBIGUOUS)
    }
}

/// Fails unless allow rules may be applied to `commands`, which the parser found in `tree`.
pub(super) fn script(tree: &Tree, source: &str, commands: &[Command]) -> Result<(), String> {
    validate_syntax(tree, source)?;
    if commands.is_empty() {
        return Err("no command".into());
    }
    if commands.iter().any(may_evaluate_variable) {
        return Err("a builtin that may set or evaluate a variable".into());
    }
    Ok(())
}

/// Fails unless the source is exactly the tree's elements, with only white space between them.
fn validate_syntax(tree: &Tree, source: &str) -> Result<(), String> {
    if tree.root_node().has_error() {
        return Err(AMBIGUOUS.into());
    }
    let mut previous = Previous::Start;
    let mut previous_end = 0;
    for node in tree::walk(tree, is_group) {
        if is_group(&node) {
            continue;
        }
        let gap = Gap::between(source, previous_end, node.start_byte())?;
        previous = validate_element(node, source, previous, gap)?;
        previous_end = node.end_byte();
    }
    Gap::between(source, previous_end, source.len())?;
    Ok(())
}

/// Whether the node only groups other elements.
fn is_group(node: &Node<'_>) -> bool {
    matches!(
        node.kind(),
        "program" | "list" | "pipeline" | "subshell" | "redirected_statement"
    )
}

/// Validates one element, given what comes before it. Returns the element's own kind.
fn validate_element(
    node: Node<'_>,
    source: &str,
    previous: Previous,
    gap: Gap,
) -> Result<Previous, String> {
    match node.kind() {
        "command" => {
            validate_words(node, source)?;
            if continues_command(previous, gap) {
                return Err(AMBIGUOUS.into());
            }
            Ok(Previous::Command)
        }
        "file_redirect" => {
            validate_redirection(node, source, previous, gap)?;
            Ok(Previous::Command)
        }
        "heredoc_redirect" | "herestring_redirect" => Err("a here-document".into()),
        "comment" => {
            // To bash, a `#` that touches a word is part of that word.
            let touches_word = previous == Previous::Command && gap == Gap::Empty;
            if touches_word || tree::text(&node, source).contains('\n') {
                return Err(AMBIGUOUS.into());
            }
            Ok(Previous::Command)
        }
        operator if OPERATORS.contains(&operator) => {
            validate_operator(operator, previous, gap)?;
            Ok(Previous::Operator(operator.as_bytes()[0]))
        }
        kind => Err(format!(
            "more than plain commands ({})",
            kind.replace('_', " ")
        )),
    }
}

/// Whether bash would read the next element as part of the previous command.
fn continues_command(previous: Previous, gap: Gap) -> bool {
    previous == Previous::Command && gap != Gap::LineBreak
}

/// Fails unless the parser splits a command into the same words as bash would.
fn validate_words(command: Node<'_>, source: &str) -> Result<(), &'static str> {
    let mut previous_end = None;
    for word in command.children(&mut command.walk()) {
        if tree::is_redirection(&word) {
            return Err("a redirection before or among a command's words");
        }
        let (_, rest) = Word::parse(source.get(word.start_byte()..).unwrap_or_default())?;
        let end_for_bash = source.len() - rest.len();
        if word.byte_range().is_empty() || word.end_byte() != end_for_bash {
            return Err(AMBIGUOUS);
        }
        if let Some(end) = previous_end
            && Gap::between(source, end, word.start_byte())? == Gap::LineBreak
        {
            return Err(AMBIGUOUS);
        }
        previous_end = Some(word.end_byte());
    }
    Ok(())
}

fn validate_redirection(
    node: Node<'_>,
    source: &str,
    previous: Previous,
    gap: Gap,
) -> Result<(), &'static str> {
    let text = tree::text(&node, source);
    if !HARMLESS_REDIRECTION.is_match(text) {
        return Err("a redirection to or from a file");
    }
    let follows_command = matches!(previous, Previous::Command | Previous::Operator(b')'));
    if !follows_command || gap == Gap::LineBreak {
        return Err(AMBIGUOUS);
    }
    if gap == Gap::Empty {
        // In `a2>&1`, bash takes the digit as part of the word.
        let starts_with_digit = text.starts_with(|first: char| first.is_ascii_digit());
        // `{name}>` sets a variable, and evaluates its subscript.
        let follows_brace = source[..node.start_byte()].ends_with('}');
        if starts_with_digit || follows_brace {
            return Err(AMBIGUOUS);
        }
    }
    Ok(())
}

fn validate_operator(operator: &str, previous: Previous, gap: Gap) -> Result<(), &'static str> {
    // To bash, two operators that touch can be a different operator, such as `((`.
    let merges_with_previous = match previous {
        Previous::Start | Previous::Command | Previous::Operator(b')') => false,
        Previous::Operator(b'(') => true,
        Previous::Operator(_) => operator != "(",
    };
    if gap == Gap::Empty && merges_with_previous {
        return Err(AMBIGUOUS);
    }
    // A `(` after a word does not start a subshell.
    if operator == "(" && continues_command(previous, gap) {
        return Err(AMBIGUOUS);
    }
    Ok(())
}

fn may_evaluate_variable(command: &Command) -> bool {
    let Some((program, arguments)) = command.words.split_first() else {
        return false;
    };
    let may_name_variable =
        |word: &Word| !word.is_literal() || word.text.starts_with("-v") || word.text.contains('[');
    VARIABLE_BUILTINS.contains(&program.text.as_str()) && arguments.iter().any(may_name_variable)
}
