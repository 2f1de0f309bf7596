//! Finds the commands of a script, with tree-sitter's grammar for bash.
//!
//! Deny and ask rules are matched against every command that the parser finds, at any depth. Allow rules need more: that
//! bash would run these commands and nothing else. [`validate`] checks that.

mod heredoc;
mod tree;
mod validate;

use std::{collections::HashMap, fmt};

use tree_sitter::{Node, Tree};

use self::tree::ParseBudget;
use crate::words::{Word, base_name};

/// How deep `sh -c` inside `sh -c` is followed.
const MAX_NESTING: u32 = 3;
/// Programs that run a script given in their arguments.
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "eval"];
/// How much of a command a message shows.
const MAX_DISPLAYED_WORDS: usize = 50;
const MAX_DISPLAYED_CHARS: usize = 200;

pub(crate) struct Script {
    pub commands: Vec<Command>,
    /// The construct that keeps allow rules from applying, worded to complete "a script with ...".
    pub unsupported: Option<String>,
    /// False if the parser ran out of budget, so that `commands` is incomplete.
    pub is_fully_parsed: bool,
}

impl Script {
    pub(crate) fn parse(source: &str) -> Self {
        let budget = &mut ParseBudget::default();
        let as_written = Self::parse_nested(source, 0, budget);
        let Some(inlined) = heredoc::inline(source) else {
            return as_written;
        };
        // Deny and ask rules see the commands of both forms.
        let mut script = Self::parse_nested(&inlined, 0, budget);
        script.add_nested(as_written);
        script
    }

    fn parse_nested(source: &str, depth: u32, budget: &mut ParseBudget) -> Self {
        let Some(tree) = tree::parse(source, budget) else {
            return Self {
                commands: Vec::new(),
                unsupported: Some("more syntax than can be checked".into()),
                is_fully_parsed: false,
            };
        };
        let own_commands = find_commands(&tree, source);
        let mut script = Self {
            commands: Vec::new(),
            unsupported: validate::script(&tree, source, &own_commands).err(),
            is_fully_parsed: true,
        };
        if depth < MAX_NESTING {
            for nested_source in own_commands.iter().flat_map(Command::nested_scripts) {
                script.add_nested(Self::parse_nested(&nested_source, depth + 1, budget));
            }
        }
        script.commands.extend(own_commands);
        script
    }

    fn add_nested(&mut self, nested: Self) {
        self.is_fully_parsed &= nested.is_fully_parsed;
        for mut command in nested.commands {
            command.is_nested = true;
            self.commands.push(command);
        }
    }
}

/// One simple command.
#[derive(Default)]
pub(crate) struct Command {
    /// The `NAME=VALUE` words before the program.
    pub assignments: Vec<Word>,
    /// The program and its arguments.
    pub words: Vec<Word>,
    /// The command is inside the argument of `sh -c` or `eval`.
    pub is_nested: bool,
    /// The command follows a `|`, or may be in a subshell that does.
    pub may_read_pipe: bool,
}

impl Command {
    /// The first word, or an empty string if there is none.
    pub(crate) fn program(&self) -> &str {
        self.words.first().map_or("", |word| &word.text)
    }

    /// A command of literal words.
    pub(crate) fn from_words(words: &[String]) -> Self {
        Self {
            words: words.iter().map(|word| Word::literal(word)).collect(),
            ..Self::default()
        }
    }

    /// `siblings` are the parts of the redirected statement that ends with this command, if there is one.
    fn from_node<'tree>(node: Node<'tree>, siblings: &[Node<'tree>], source: &str) -> Self {
        let mut word_nodes: Vec<_> = node
            .children(&mut node.walk())
            .filter(|child| !tree::is_redirection(child))
            .collect();
        // In `git >file push`, the grammar gives `push` to the redirection, but bash gives it to the command.
        for sibling in siblings {
            if sibling.kind() == "file_redirect" {
                let mut cursor = sibling.walk();
                let destinations = sibling.children_by_field_name("destination", &mut cursor);
                word_nodes.extend(destinations.skip(1));
            }
        }

        let mut command = Self::default();
        for word_node in word_nodes {
            let word = match Word::parse(tree::text(&word_node, source)) {
                Ok((word, "")) => word,
                _ => Word::unknown(),
            };
            if word_node.kind() == "variable_assignment" && command.words.is_empty() {
                command.assignments.push(word);
            } else {
                command.words.push(word);
            }
        }
        command
    }

    /// The scripts that this command passes to a shell or to `eval`.
    fn nested_scripts(&self) -> Vec<String> {
        let is_shell = |word: &Word| SHELLS.contains(&base_name(&word.text));
        let Some(shell) = self.words.iter().position(is_shell) else {
            return Vec::new();
        };
        let arguments = &self.words[shell + 1..];
        if self.words[shell].text == "eval" {
            let texts: Vec<&str> = arguments.iter().map(|word| word.text.as_str()).collect();
            return vec![texts.join(" ")];
        }
        let Some(option) = arguments.iter().position(has_c_option) else {
            return Vec::new();
        };
        // The first operand may be the value of another option, as in `-c -o pipefail SCRIPT`, so two are taken.
        let operands = arguments[option..].iter().filter(|word| !word.is_option());
        operands.take(2).map(|word| word.text.clone()).collect()
    }
}

impl fmt::Display for Command {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.assignments.iter().chain(&self.words);
        let quoted: Vec<_> = words.take(MAX_DISPLAYED_WORDS).map(Word::quoted).collect();
        write!(formatter, "{:.MAX_DISPLAYED_CHARS$}", quoted.join(" "))
    }
}

/// Whether `word` is `-c`, or a group of short options with it, such as `-ec`.
fn has_c_option(word: &Word) -> bool {
    word.is_option() && !word.text.starts_with("--") && word.text.contains('c')
}

/// Returns the commands at any depth of the tree, in source order.
fn find_commands(tree: &Tree, source: &str) -> Vec<Command> {
    let mut commands = Vec::new();
    // The parts of each redirected statement, by the offset at which its body ends. Its last command ends there too.
    let mut redirected_statements = HashMap::new();
    let mut follows_pipe = false;
    let mut has_piped_subshell = false;
    for node in tree::walk(tree, |_| true) {
        match node.kind() {
            "|" | "|&" => follows_pipe = true,
            "(" => has_piped_subshell |= follows_pipe,
            "redirected_statement" => {
                if let Some(body) = node.child_by_field_name("body") {
                    let parts: Vec<_> = node.children(&mut node.walk()).collect();
                    redirected_statements.insert(body.end_byte(), parts);
                }
            }
            "command" | "declaration_command" | "unset_command" => {
                let siblings = redirected_statements
                    .remove(&node.end_byte())
                    .unwrap_or_default();
                commands.push(Command {
                    may_read_pipe: follows_pipe || has_piped_subshell,
                    ..Command::from_node(node, &siblings, source)
                });
                follows_pipe = false;
            }
            _ => {}
        }
    }
    commands
}
