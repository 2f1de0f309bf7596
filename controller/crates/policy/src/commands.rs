//! Patterns for one simple command: words, in which `*` stands for anything. One at the very end takes more words too.

use super::{rule::Flaw, shell::Command, words::Word};

/// Variables that an allow rule looks past. None of them names a file or a program.
const HARMLESS: [&str; 12] = [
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

pub(super) struct CommandPattern {
    words: Vec<Word>,
    /// More words may follow.
    open: bool,
}

impl CommandPattern {
    pub(super) fn parse(pattern: &str) -> Result<Self, Flaw> {
        let (mut words, mut rest) = (Vec::new(), pattern);
        while !rest.is_empty() {
            let (word, after) = Word::read(rest).map_err(|what| {
                (
                    format!("holds {what}"),
                    "put it in single quotes if it is meant as text".into(),
                )
            })?;
            if after.len() == rest.len() {
                return Err((
                    "is not one simple command".into(),
                    "write a rule for each command, with no operators or redirections".into(),
                ));
            }
            words.push(word);
            rest = after.trim_start_matches([' ', '\t']);
        }
        let open = words.last().is_some_and(|word| {
            word.stars
                .last()
                .is_some_and(|star| star + 1 == word.text.len())
        });
        words.pop_if(|word| open && word.text == "*");
        Ok(Self { words, open })
    }

    /// Whether the command is sure to be one of those that the pattern stands for.
    pub(super) fn allows(&self, command: &Command) -> bool {
        let words: Vec<_> = significant(command).collect();
        let fits = if self.open {
            words.len() >= self.words.len()
        } else {
            words.len() == self.words.len()
        };
        // A wildcard in the pattern must not take a variable for the program.
        let is_variable = |index| index < words.len() - command.words.len();
        let matches = |(index, (expected, word)): (usize, (&Word, &&Word))| {
            word.is_literal()
                && expected.covers(&word.text)
                && (!is_variable(index) || expected.text.contains('='))
        };
        fits && !is_variable(self.words.len())
            && self.words.iter().zip(&words).enumerate().all(matches)
    }

    /// Whether the command is one of those, looking past variables, wrappers, the program's folder and options.
    pub(super) fn catches(&self, command: &Command) -> bool {
        let starts = if is_wrapper(command) {
            command.words.len().min(64)
        } else {
            command.words.len().min(1)
        };
        self.allows(command) || (0..starts).any(|start| self.catches_from(&command.words[start..]))
    }

    fn catches_from(&self, words: &[Word]) -> bool {
        let (Some((program, expected)), Some((first, rest))) =
            (self.words.split_first(), words.split_first())
        else {
            return false;
        };
        let (mut rest, mut after_option) = (rest.iter(), false);
        let mut comes_next = |expected: &Word| {
            for word in rest.by_ref() {
                let (is_option, is_value) = (word.text.starts_with('-'), after_option);
                after_option = is_option;
                // An option may stand anywhere. Any other word must come next, but for options and their values.
                if expected.covers(&word.text)
                    || !(is_option || is_value || expected.text.starts_with('-'))
                {
                    return expected.covers(&word.text);
                }
            }
            false
        };
        is_program(program, &first.text)
            && expected.iter().all(&mut comes_next)
            && (self.open || rest.next().is_none())
    }

    /// Whether the command might turn out to be one of those. No allow rule holds for such a command.
    pub(super) fn resembles(&self, command: &Command) -> bool {
        let Some((program, expected)) = self.words.split_first() else {
            return false;
        };
        let anywhere = is_wrapper(command) || !expected.is_empty();
        let names_it = |word: &Word| {
            word.text
                .split(|c: char| c.is_whitespace() || "=;&|".contains(c))
                .any(|part| is_program(program, part))
        };
        let Some(start) = command
            .words
            .iter()
            .take(if anywhere { usize::MAX } else { 1 })
            .position(names_it)
        else {
            return false;
        };
        let could_be = |word: &Word, expected: &Word| {
            (word.expands && !word.text.starts_with('~'))
                || word.covers(&expected.text)
                || word
                    .text
                    .split([' ', '='])
                    .any(|part| expected.covers(part))
        };
        let takes_more = command.words[..start]
            .iter()
            .any(|word| word.text.ends_with("xargs") || word.text.ends_with("parallel"));
        takes_more
            || expected.iter().all(|expected| {
                command.words[start..]
                    .iter()
                    .any(|word| could_be(word, expected))
            })
    }
}

/// The text of a pattern for this command alone. There is none if a word of it expands.
pub(super) fn exactly(command: &Command) -> Option<String> {
    let words = significant(command).map(|word| word.is_literal().then(|| word.quoted()));
    Some(words.collect::<Option<Vec<_>>>()?.join(" "))
}

/// Its words, after the variables that are not harmless.
fn significant(command: &Command) -> impl Iterator<Item = &Word> {
    let is_harmless = |word: &&Word| {
        let plain = |value: &str| {
            value
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_.,=:".contains(character))
        };
        word.text
            .split_once('=')
            .is_some_and(|(name, value)| HARMLESS.contains(&name) && plain(value))
    };
    command
        .assignments
        .iter()
        .filter(move |word| !is_harmless(word))
        .chain(&command.words)
}

fn is_program(expected: &Word, name: &str) -> bool {
    expected.covers(name) || expected.covers(name.rsplit('/').next().unwrap_or(name))
}

fn is_wrapper(command: &Command) -> bool {
    command.words.first().is_some_and(|first| {
        WRAPPERS
            .iter()
            .any(|wrapper| first.text.rsplit('/').next() == Some(wrapper))
    })
}
