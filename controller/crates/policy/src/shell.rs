//! Finds the commands of a script, with tree-sitter's grammar for bash.
//!
//! Rules that restrict get every command that the parser finds, at any depth. Rules that allow need more: that bash
//! would run these commands and nothing else. So the script may hold only plain words and operators, and every word and
//! every gap between them is checked against the text, in case the grammar and bash disagree.

use std::{collections::HashMap, fmt, ops::ControlFlow, sync::LazyLock};

use regex::Regex;
use tree_sitter::{Node, ParseOptions, ParseState, Parser, Tree};

use super::words::Word;

/// The parser reports after each hundred steps. This many reports is a few mebibytes of ordinary script.
const MAX_REPORTS: u32 = 30_000;
/// How deep `sh -c` inside `sh -c` is followed.
const MAX_NESTING: u32 = 3;
const OPERATORS: [&str; 8] = [";", "&", "&&", "||", "|", "|&", "(", ")"];
/// These read a variable's name from an argument, and so run whatever stands in its subscript.
const NAMES_VARIABLES: [&str; 9] = [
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

pub(super) struct Script {
    pub commands: Vec<Command>,
    /// What keeps allow rules from applying. It completes "a script with ...".
    pub obstacle: Option<String>,
    /// The parser got to its end.
    pub read: bool,
}

#[derive(Default)]
pub(super) struct Command {
    /// The `NAME=VALUE` words before it.
    pub assignments: Vec<Word>,
    pub words: Vec<Word>,
    /// It is in the argument of `sh -c` or `eval`.
    pub inner: bool,
}

impl Command {
    pub(super) fn of(words: &[String]) -> Self {
        Self {
            words: words.iter().map(|word| Word::plain(word)).collect(),
            ..Self::default()
        }
    }

    /// The scripts that it hands to a shell.
    fn scripts(&self) -> Vec<String> {
        let is_shell = |word: &Word| {
            matches!(
                word.text.rsplit('/').next(),
                Some("sh" | "bash" | "dash" | "zsh" | "eval")
            )
        };
        let mut rest = self
            .words
            .iter()
            .skip_while(|word| !is_shell(word))
            .map(|word| word.text.as_str());
        match rest.next() {
            Some("eval") => vec![rest.collect::<Vec<_>>().join(" ")],
            _ => {
                let after_option = rest.skip_while(|word| {
                    !(word.starts_with('-') && !word.starts_with("--") && word.contains('c'))
                });
                after_option
                    .filter(|word| !word.starts_with('-'))
                    .take(2)
                    .map(str::to_owned)
                    .collect()
            }
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words: Vec<_> = self
            .assignments
            .iter()
            .chain(&self.words)
            .take(50)
            .map(Word::quoted)
            .collect();
        write!(out, "{:.200}", words.join(" "))
    }
}

impl Script {
    pub(super) fn parse(source: &str) -> Self {
        Self::parse_nested(source, 0, &mut 0)
    }

    fn parse_nested(source: &str, depth: u32, reports: &mut u32) -> Self {
        let Some(tree) = parse(source, reports) else {
            return Self {
                commands: Vec::new(),
                obstacle: Some("more in it than can be checked".into()),
                read: false,
            };
        };
        // By where the redirected command ends.
        let mut redirections = HashMap::new();
        let commands: Vec<_> = nodes(&tree, |_| true)
            .filter_map(|node| {
                if let Some(body) = (node.kind() == "redirected_statement")
                    .then(|| node.child_by_field_name("body"))
                    .flatten()
                {
                    redirections.insert(
                        body.end_byte(),
                        Vec::from_iter(node.children(&mut node.walk())),
                    );
                }
                is_command(&node).then(|| {
                    command(
                        node,
                        &redirections.remove(&node.end_byte()).unwrap_or_default(),
                        source,
                    )
                })
            })
            .collect();
        let obstacle = check(&tree, source)
            .err()
            .or_else(|| check_commands(&commands).err());
        let mut script = Self {
            obstacle,
            read: true,
            commands: Vec::new(),
        };
        for inner in commands
            .iter()
            .flat_map(Command::scripts)
            .filter(|_| depth < MAX_NESTING)
        {
            let inner = Self::parse_nested(&inner, depth + 1, reports);
            script.read &= inner.read;
            script
                .commands
                .extend(inner.commands.into_iter().map(|command| Command {
                    inner: true,
                    ..command
                }));
        }
        script.commands.extend(commands);
        script
    }
}

fn parse(source: &str, reports: &mut u32) -> Option<Tree> {
    let mut parser = Parser::new();
    parser
        .set_language(&tree_sitter_bash::LANGUAGE.into())
        .ok()?;
    let mut report = |_: &ParseState| {
        *reports += 1;
        if *reports > MAX_REPORTS {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let options = ParseOptions::new().progress_callback(&mut report);
    parser.parse_with_options(
        &mut |offset, _| source.as_bytes().get(offset..).unwrap_or_default(),
        None,
        Some(options),
    )
}

/// In the order of the text, with no recursion. The children of a node come only if it is to be `entered`.
fn nodes<'tree>(
    tree: &'tree Tree,
    entered: impl Fn(&Node<'tree>) -> bool,
) -> impl Iterator<Item = Node<'tree>> {
    let mut cursor = tree.walk();
    std::iter::successors(Some(tree.root_node()), move |last| {
        if !(entered(last) && cursor.goto_first_child()) {
            while !cursor.goto_next_sibling() {
                cursor.goto_parent().then_some(())?;
            }
        }
        Some(cursor.node())
    })
}

fn is_command(node: &Node<'_>) -> bool {
    matches!(
        node.kind(),
        "command" | "declaration_command" | "unset_command"
    )
}

fn text<'a>(node: &Node<'_>, source: &'a str) -> &'a str {
    source.get(node.byte_range()).unwrap_or_default()
}

fn command<'tree>(node: Node<'tree>, following: &[Node<'tree>], source: &str) -> Command {
    let mut command = Command::default();
    let mut children: Vec<_> = node
        .children(&mut node.walk())
        .filter(|child| !child.kind().ends_with("redirect"))
        .collect();
    // The grammar gives the words after a redirection to that, where bash gives them to the command.
    for redirection in following
        .iter()
        .filter(|sibling| sibling.kind() == "file_redirect")
    {
        children.extend(
            redirection
                .children_by_field_name("destination", &mut redirection.walk())
                .skip(1),
        );
    }
    for child in children {
        let word = match Word::read(text(&child, source)) {
            Ok((word, "")) => word,
            _ => Word {
                expands: true,
                ..Word::default()
            },
        };
        let is_prefix = child.kind() == "variable_assignment" && command.words.is_empty();
        if is_prefix {
            &mut command.assignments
        } else {
            &mut command.words
        }
        .push(word);
    }
    command
}

/// What came last in the text.
#[derive(Clone, Copy, PartialEq)]
enum Last {
    Start,
    Operator(u8),
    /// A command or its redirection.
    Command,
}

/// Fails unless the text is exactly the commands, operators and harmless redirections of the tree.
fn check(tree: &Tree, source: &str) -> Result<(), String> {
    static HARMLESS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(?:(?:[0-9]?(?:>>?|<)|&>>?) */dev/null|[0-9]?[<>]&[0-9-])$")
            .expect("the pattern is fixed")
    });
    const PUZZLING: &str = "syntax that is not fully understood";
    let is_group = |node: &Node<'_>| {
        matches!(
            node.kind(),
            "program" | "list" | "pipeline" | "subshell" | "redirected_statement"
        )
    };
    if tree.root_node().has_error() {
        return Err(PUZZLING.into());
    }
    let (mut end, mut last) = (0, Last::Start);
    for node in nodes(tree, is_group).filter(|node| !is_group(node)) {
        let (gap, own) = (
            source.get(end..node.start_byte()).ok_or(PUZZLING)?,
            text(&node, source),
        );
        let new_line = breaks_line(gap).ok_or(PUZZLING)?;
        let (fits, now) = match node.kind() {
            "command" => (
                check_words(node, source)? && (last != Last::Command || new_line),
                Last::Command,
            ),
            "file_redirect" if HARMLESS.is_match(own) => {
                // `{name}>` sets a variable, and evaluates its subscript.
                let joins_the_word = gap.is_empty()
                    && (own.starts_with(|first: char| first.is_ascii_digit())
                        || source[..end].ends_with('}'));
                (
                    matches!(last, Last::Command | Last::Operator(b')'))
                        && !new_line
                        && !joins_the_word,
                    Last::Command,
                )
            }
            "file_redirect" => return Err("a redirection to or from a file".into()),
            "heredoc_redirect" | "herestring_redirect" => return Err("a here-document".into()),
            "comment" => (
                (last != Last::Command || !gap.is_empty()) && !own.contains('\n'),
                Last::Command,
            ),
            // Two operators that touch are another one to bash, such as `((`.
            kind if OPERATORS.contains(&kind) => {
                let touches = gap.is_empty()
                    && matches!(last, Last::Operator(before) if before != b')' && (kind != "(" || before == b'('));
                (
                    !touches && (kind != "(" || last != Last::Command || new_line),
                    Last::Operator(kind.as_bytes()[0]),
                )
            }
            kind => {
                return Err(format!(
                    "more than plain commands ({})",
                    kind.replace('_', " ")
                ));
            }
        };
        (end, last) = Some((node.end_byte(), now))
            .filter(|_| fits)
            .ok_or(PUZZLING)?;
    }
    source
        .get(end..)
        .and_then(breaks_line)
        .map(drop)
        .ok_or(PUZZLING.into())
}

/// Whether a gap holds a line break. `None` if it is not only white space.
fn breaks_line(gap: &str) -> Option<bool> {
    let gap = gap.replace(" \\\n", " ");
    gap.bytes()
        .all(|byte| b" \t\n".contains(&byte))
        .then(|| gap.contains('\n'))
}

/// Whether the parser's words are the ones that bash would see.
fn check_words(command: Node<'_>, source: &str) -> Result<bool, String> {
    let mut end = None;
    for word in command.children(&mut command.walk()) {
        if word.kind().ends_with("redirect") {
            return Err("a redirection before or among a command's words".into());
        }
        let rest = Word::read(source.get(word.start_byte()..).unwrap_or_default())?.1;
        let gap_fits = end.is_none_or(|end| {
            source
                .get(end..word.start_byte())
                .is_some_and(|gap| breaks_line(gap) == Some(false))
        });
        if !gap_fits || word.byte_range().is_empty() || source.len() - rest.len() != word.end_byte()
        {
            return Ok(false);
        }
        end = Some(word.end_byte());
    }
    Ok(true)
}

fn check_commands(commands: &[Command]) -> Result<(), String> {
    let names_a_variable = |command: &Command| {
        let is_suspect = |word: &Word| {
            !word.is_literal() || word.text.starts_with("-v") || word.text.contains('[')
        };
        command.words.split_first().is_some_and(|(name, rest)| {
            NAMES_VARIABLES.contains(&name.text.as_str()) && rest.iter().any(is_suspect)
        })
    };
    match commands {
        [] => Err("no command".into()),
        _ if commands.iter().any(names_a_variable) => {
            Err("a builtin that may set or evaluate a variable".into())
        }
        _ => Ok(()),
    }
}
