//! The commands that need no allow rule, because they change nothing and read no file.
//!
//! They are `cd`, `pwd`, `ls`, `echo`, and filters that read only their standard input. An option that is not listed here
//! makes a command an ordinary one.

use std::path::{Component, Path};

use crate::{commands::significant_words, shell::Command, words::Word};

/// The most paths that one script may list without a rule, if each has to be resolved.
const MAX_LISTED_PATHS: usize = 32;

/// The arguments with which a program is harmless.
struct Usage {
    program: &'static str,
    /// The short options without a value.
    flags: &'static str,
    /// The short options with a value.
    value_options: &'static str,
    /// Any further operand would name a file.
    max_operands: usize,
}

const fn usage(
    program: &'static str,
    flags: &'static str,
    value_options: &'static str,
    max_operands: usize,
) -> Usage {
    Usage {
        program,
        flags,
        value_options,
        max_operands,
    }
}

const USAGES: [Usage; 12] = [
    usage("cat", "n", "", 0),
    usage("cut", "", "cdf", 0),
    usage("false", "", "", 0),
    usage("grep", "EFchinoqvwx", "ABCm", 1),
    usage("head", "", "cn", 0),
    usage("pwd", "LP", "", 0),
    usage("sort", "Vfhnru", "kt", 0),
    usage("tail", "", "cn", 0),
    usage("tr", "ds", "", 2),
    usage("true", "", "", 0),
    usage("uniq", "cdiu", "", 0),
    usage("wc", "clmw", "", 0),
];

/// The options with which `ls` looks at nothing but its operands and their entries.
const LS: Usage = usage("ls", "1AFSadhilnprst", "", usize::MAX);

pub(crate) fn is_harmless(command: &Command) -> bool {
    let has_assignment = significant_words(command).count() > command.words.len();
    let Some((program, arguments)) = command.words.split_first() else {
        return false;
    };
    if has_assignment || !program.is_literal() {
        return false;
    }
    match program.text.as_str() {
        "cd" => arguments.len() <= 1 && arguments.iter().all(is_one_path),
        "echo" => arguments.iter().all(Word::is_literal),
        // No option of `ls` writes or reads a file. Braces could expand to any number of words.
        "ls" => arguments
            .iter()
            .all(|word| word.is_literal() || !word.text.contains('{')),
        name => USAGES
            .iter()
            .any(|usage| usage.program == name && usage.operands(arguments).is_some()),
    }
}

/// Whether the shell runs a harmless command itself, without searching PATH.
pub(crate) fn is_builtin(command: &Command) -> bool {
    ["cd", "echo", "false", "pwd", "true"].contains(&command.program())
}

pub(crate) fn is_cd(command: &Command) -> bool {
    command.program() == "cd"
}

pub(crate) fn is_ls(command: &Command) -> bool {
    command.program() == "ls"
}

/// Whether a pipe leads into a command that is not harmless. `echo` and the filters could then give any input to a program
/// that was allowed only with the input of other allowed commands, as in `echo 'rm -r .' | sh`.
pub(crate) fn may_feed_a_program(commands: &[&Command]) -> bool {
    commands
        .iter()
        .any(|command| command.may_read_pipe && !is_harmless(command))
}

/// The paths that the script's `ls` commands may list, from any directory that it may be in. `None` if they are not known.
pub(crate) fn listed_paths(commands: &[&Command], cwd: Option<&str>) -> Option<Vec<String>> {
    let mut directories = vec![cwd.unwrap_or(".").to_owned()];
    let mut paths = Vec::new();
    for command in commands {
        let arguments = command.words.get(1..).unwrap_or_default();
        if is_cd(command) {
            // A `cd` may fail, or be in a subshell, so the earlier directories remain possible.
            let target = known_cd_target(arguments)?;
            let entered =
                Vec::from_iter(directories.iter().map(|directory| join(directory, target)));
            directories.extend(entered);
        } else if is_ls(command) {
            let mut operands = Vec::from_iter(
                LS.operands(arguments)?
                    .iter()
                    .map(|word| word.text.as_str()),
            );
            if operands.is_empty() {
                operands.push(".");
            }
            for directory in &directories {
                paths.extend(operands.iter().map(|operand| join(directory, operand)));
            }
        } else if ["pushd", "popd", "builtin", "command", "eval", "source", "."]
            .contains(&command.program())
        {
            return None;
        }
        if directories.len().max(paths.len()) > MAX_LISTED_PATHS {
            return None;
        }
    }
    Some(paths)
}

/// The shell resolves `..` before it follows links, and the kernel does so after.
fn known_cd_target(arguments: &[Word]) -> Option<&str> {
    let [target] = arguments else {
        return None;
    };
    let goes_up = Path::new(&target.text)
        .components()
        .any(|part| part == Component::ParentDir);
    (target.is_literal() && !target.is_option() && !goes_up).then_some(&target.text)
}

/// The result never starts with a literal `~`, which would be taken for the home directory.
fn join(directory: &str, path: &str) -> String {
    let directory = if directory.is_empty() { "." } else { directory };
    Path::new(directory)
        .join(path)
        .to_string_lossy()
        .into_owned()
}

/// Whether the word is literal, apart from a leading `~/`.
fn is_one_path(word: &Word) -> bool {
    word.is_literal() || (word.text.starts_with("~/") && !word.text.contains(['*', '?', '[', '{']))
}

impl Usage {
    /// Returns the operands, or `None` if the arguments do not fit. Options must come first, because some programs take a
    /// later one for a file.
    fn operands<'a>(&self, arguments: &'a [Word]) -> Option<&'a [Word]> {
        if !arguments.iter().all(Word::is_literal) {
            return None;
        }
        let mut rest = arguments;
        while let Some((word, after)) = rest.split_first()
            && let Some(letters) = word.text.strip_prefix('-')
        {
            rest = after;
            if self.takes_next_word(letters)? {
                rest = rest.get(1..)?;
            }
        }
        let fits = rest.len() <= self.max_operands && !rest.iter().any(Word::is_option);
        fits.then_some(rest)
    }

    /// Reads a group of short options. Returns whether the next word is the last one's value, or `None` if one is unknown.
    fn takes_next_word(&self, letters: &str) -> Option<bool> {
        if letters.is_empty() {
            return None;
        }
        let is_line_count = letters.bytes().all(|byte| byte.is_ascii_digit());
        if is_line_count && ["head", "tail"].contains(&self.program) {
            return Some(false);
        }
        let mut after_flags = letters
            .trim_start_matches(|letter| self.flags.contains(letter))
            .chars();
        match after_flags.next() {
            None => Some(false),
            Some(letter) if self.value_options.contains(letter) => {
                Some(after_flags.next().is_none())
            }
            Some(_) => None,
        }
    }
}
