//! Patterns for one simple command.
//!
//! A pattern is a list of words, in which `*` matches any text. A `*` at the very end also matches further words.
//!
//! There are three ways to match, so that doubt always leads to the stricter decision:
//!
//! | Method | True if the command | Used for |
//! |---|---|---|
//! | [`allows`](CommandPattern::allows) | certainly matches | allow rules |
//! | [`catches`](CommandPattern::catches) | matches, ignoring wrappers and options | deny and ask rules |
//! | [`may_match`](CommandPattern::may_match) | could match once it runs | keeping allow rules off such a command |

use crate::{
    rule::RuleError,
    shell::Command,
    words::{Word, base_name},
};

/// Variables that an allow rule ignores. None of them names a file or a program.
const HARMLESS_VARIABLES: [&str; 12] = [
    "CI",
    "COLUMNS",
    "FORCE_COLOR",
    "LANG",
    "LC_ALL",
    "NODE_ENV",
    "NO_COLOR",
    "PYTHONUNBUFFERED",
    "RUST_BACKTRACE",
    "RUST_LOG",
    "TERM",
    "TZ",
];

/// Programs that run the command in their arguments.
const WRAPPERS: [&str; 20] = [
    "builtin", "busybox", "command", "doas", "env", "exec", "find", "flock", "ionice", "nice",
    "nohup", "parallel", "setsid", "stdbuf", "strace", "sudo", "time", "timeout", "watch", "xargs",
];

/// How many words of a wrapper's command are tried as the start of the wrapped command.
const MAX_WRAPPER_WORDS: usize = 64;

pub(crate) struct CommandPattern {
    words: Vec<Word>,
    /// The pattern ends in `*`, so a command may have more words than the pattern.
    allows_more_words: bool,
}

impl CommandPattern {
    pub(crate) fn parse(pattern: &str) -> Result<Self, RuleError> {
        let mut words = Vec::new();
        let mut rest = pattern;
        while !rest.is_empty() {
            let (word, after) = Word::parse(rest).map_err(|construct| {
                (
                    format!("holds {construct}"),
                    "put it in single quotes if it is meant as text".into(),
                )
            })?;
            let is_at_operator = after.len() == rest.len();
            if is_at_operator {
                return Err((
                    "is not one simple command".into(),
                    "write a rule for each command, with no operators or redirections".into(),
                ));
            }
            words.push(word);
            rest = after.trim_start_matches([' ', '\t']);
        }
        let allows_more_words = words.last().is_some_and(Word::ends_in_wildcard);
        if allows_more_words {
            // A lone `*` also matches no word at all.
            words.pop_if(|word| word.text == "*");
        }
        Ok(Self {
            words,
            allows_more_words,
        })
    }

    /// Whether the command certainly matches the pattern.
    pub(crate) fn allows(&self, command: &Command) -> bool {
        let words: Vec<&Word> = significant_words(command).collect();
        let assignment_count = words.len() - command.words.len();
        if words.len() < self.words.len() {
            return false;
        }
        if words.len() > self.words.len() && !self.allows_more_words {
            return false;
        }
        // A wildcard must not match a variable assignment, or `A=a-test anything` would pass as the program `*-test`.
        // That holds for the final wildcard here, and for the others in the loop.
        if assignment_count > self.words.len() {
            return false;
        }
        for (index, (expected, word)) in self.words.iter().zip(words).enumerate() {
            if !word.is_literal() || !expected.matches(&word.text) {
                return false;
            }
            if index < assignment_count && !expected.text.contains('=') {
                return false;
            }
        }
        true
    }

    /// Whether the command matches the pattern, ignoring variables, wrappers, the program's directory and options.
    pub(crate) fn catches(&self, command: &Command) -> bool {
        if self.allows(command) {
            return true;
        }
        let max_starts = if is_wrapper(command) {
            MAX_WRAPPER_WORDS
        } else {
            1
        };
        let starts = command.words.len().min(max_starts);
        (0..starts).any(|start| self.matches_ignoring_options(&command.words[start..]))
    }

    /// Whether `words`, which start with a program, match the pattern once extra options are left out.
    fn matches_ignoring_options(&self, words: &[Word]) -> bool {
        let Some((expected_program, expected_arguments)) = self.words.split_first() else {
            return false;
        };
        let Some((program, arguments)) = words.split_first() else {
            return false;
        };
        if !matches_program(expected_program, &program.text) {
            return false;
        }

        let mut arguments = arguments.iter();
        let mut previous_was_option = false;
        for expected in expected_arguments {
            loop {
                let Some(argument) = arguments.next() else {
                    return false;
                };
                let may_be_option_value = previous_was_option;
                previous_was_option = argument.is_option();
                if expected.matches(&argument.text) {
                    break;
                }
                // An expected option may be anywhere. Only options and their values may come before any other word.
                let can_skip = expected.is_option() || argument.is_option() || may_be_option_value;
                if !can_skip {
                    return false;
                }
            }
        }
        self.allows_more_words || arguments.next().is_none()
    }

    /// Whether the command could turn out to match the pattern when it runs. If the pattern is that of a deny or ask
    /// rule, no allow rule applies to such a command.
    pub(crate) fn may_match(&self, command: &Command) -> bool {
        let Some((program, expected_arguments)) = self.words.split_first() else {
            return false;
        };
        // A pattern with no arguments is searched for only in a wrapper's arguments.
        let words_to_search = if is_wrapper(command) || !expected_arguments.is_empty() {
            command.words.len()
        } else {
            1
        };
        let mut candidates = command.words.iter().take(words_to_search);
        let Some(start) = candidates.position(|word| mentions_program(word, program)) else {
            return false;
        };

        let (before, from_program) = command.words.split_at(start);
        if before.iter().any(appends_arguments) {
            return true;
        }
        expected_arguments
            .iter()
            .all(|expected| from_program.iter().any(|word| may_become(word, expected)))
    }
}

/// Returns the text of a pattern that matches only this command. There is none if the shell expands one of its words.
pub(crate) fn exact_pattern(command: &Command) -> Option<String> {
    let mut words = Vec::new();
    for word in significant_words(command) {
        if !word.is_literal() {
            return None;
        }
        words.push(word.quoted());
    }
    Some(words.join(" "))
}

/// The command's variable assignments that are not harmless, and then its words.
pub(crate) fn significant_words(command: &Command) -> impl Iterator<Item = &Word> {
    command
        .assignments
        .iter()
        .filter(|assignment| !is_harmless(assignment))
        .chain(&command.words)
}

fn is_harmless(assignment: &Word) -> bool {
    let Some((name, value)) = assignment.text.split_once('=') else {
        return false;
    };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,=:".contains(c);
    HARMLESS_VARIABLES.contains(&name) && value.chars().all(is_plain)
}

/// Whether `program` matches `expected`, with or without its directory.
fn matches_program(expected: &Word, program: &str) -> bool {
    expected.matches(program) || expected.matches(base_name(program))
}

/// Whether any part of `word` names `program`, as in `sh -c 'a; git push'` or `--exec=git`.
fn mentions_program(word: &Word, program: &Word) -> bool {
    word.text
        .split(|c: char| c.is_whitespace() || "=;&|".contains(c))
        .any(|part| matches_program(program, part))
}

/// Whether `word` could expand to `expected`, or contains it.
fn may_become(word: &Word, expected: &Word) -> bool {
    // A leading `~` expands only to a path.
    let may_expand_to_anything = word.has_expansion && !word.text.starts_with('~');
    let mut parts = word.text.split([' ', '=']);
    may_expand_to_anything
        || word.matches(&expected.text)
        || parts.any(|part| expected.matches(part))
}

/// Whether `word` is a program that adds arguments from its input to the command that it runs.
fn appends_arguments(word: &Word) -> bool {
    word.text.ends_with("xargs") || word.text.ends_with("parallel")
}

pub(crate) fn is_wrapper(command: &Command) -> bool {
    let Some(program) = command.words.first() else {
        return false;
    };
    WRAPPERS.contains(&base_name(&program.text))
}
