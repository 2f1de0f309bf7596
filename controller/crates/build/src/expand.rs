//! Removes the quotes from an instruction's words and expands their variables, as Docker does.

use std::{
    collections::BTreeMap,
    iter::Peekable,
    str::Chars,
    sync::atomic::{AtomicUsize, Ordering},
};

use sandboxd_proto::{Reason, Result};

use crate::{invalid, pattern};

pub(crate) type Variables = BTreeMap<String, String>;

const MAX_NESTING: usize = 32;
const MAX_EXPANDED_BYTES: usize = 64 << 20;

/// Counts the text that a build derives from variables, since a short Dockerfile can double a value in each line.
#[derive(Default)]
pub(crate) struct Budget(AtomicUsize);

impl Budget {
    pub(crate) fn spend(&self, bytes: usize) -> Result<()> {
        let spent = self.0.fetch_add(bytes, Ordering::Relaxed);
        if spent.saturating_add(bytes) > MAX_EXPANDED_BYTES {
            let problem = format!(
                "the variables expand to more than {} MiB",
                MAX_EXPANDED_BYTES >> 20
            );
            return Err(Reason::LimitExceeded
                .because(problem)
                .hint("keep large values in files"));
        }
        Ok(())
    }

    pub(crate) fn spend_on(&self, variables: &Variables) -> Result<()> {
        // An entry takes memory besides its text.
        self.spend(
            variables
                .iter()
                .map(|(name, value)| name.len() + value.len() + 64)
                .sum(),
        )
    }
}

/// Splits text at the spaces outside quotes. The words keep their quotes and escapes.
pub(crate) fn split_words(text: &str, escape: char) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_separator = |character: char| {
        if is_escaped {
            is_escaped = false;
        } else if character == escape && quote != Some('\'') {
            is_escaped = true;
        } else if quote == Some(character) {
            quote = None;
        } else if quote.is_none() && matches!(character, '"' | '\'') {
            quote = Some(character);
        } else {
            return quote.is_none() && character.is_whitespace();
        }
        false
    };
    text.split(is_separator)
        .filter(|word| !word.is_empty())
        .collect()
}

#[derive(Clone, Copy)]
pub(crate) struct Expander<'a> {
    variables: &'a Variables,
    budget: &'a Budget,
    escape: char,
    keeps_quotes: bool,
    keeps_escapes: bool,
    nesting: usize,
}

type Input<'a> = Peekable<Chars<'a>>;

impl<'a> Expander<'a> {
    pub(crate) fn new(variables: &'a Variables, escape: char, budget: &'a Budget) -> Self {
        Self {
            variables,
            budget,
            escape,
            keeps_quotes: false,
            keeps_escapes: false,
            nesting: 0,
        }
    }

    pub(crate) fn word(self, text: &str) -> Result<String> {
        self.until(&mut text.chars().peekable(), None)
    }

    pub(crate) fn heredoc(self, text: &str) -> Result<String> {
        Self {
            escape: '\\',
            keeps_quotes: true,
            ..self
        }
        .word(text)
    }

    /// Reads the arguments of `ENV` or `LABEL`: `NAME=VALUE...`, or the older `NAME VALUE`.
    pub(crate) fn pairs(self, text: &str) -> Result<Vec<(String, String)>> {
        let words = split_words(text, self.escape);
        let mut raw_pairs = Vec::new();
        if words.first().is_some_and(|first| first.contains('=')) {
            for word in words {
                let pair = word.split_once('=');
                raw_pairs.push(pair.ok_or_else(|| {
                    invalid(format!("expected NAME=VALUE, and found {word:.100}"))
                })?);
            }
        } else {
            let (name, value) = text
                .split_once(char::is_whitespace)
                .ok_or_else(|| invalid("expected NAME=VALUE"))?;
            raw_pairs.push((name, value.trim()));
        }
        let mut pairs = Vec::new();
        for (name, value) in raw_pairs {
            let name = self.word(name)?;
            if name.is_empty() {
                return Err(invalid("a name is empty"));
            }
            pairs.push((name, self.word(value)?));
        }
        Ok(pairs)
    }

    /// Expands the input up to `end`, which it consumes. `None` is the end of the input.
    fn until(self, input: &mut Input<'_>, end: Option<char>) -> Result<String> {
        let mut text = String::new();
        while let Some(character) = input.next() {
            match character {
                _ if Some(character) == end => return Ok(text),
                '$' => text += &self.variable(input)?,
                '\'' if !self.keeps_quotes => text += &single_quoted(input)?,
                '"' if !self.keeps_quotes => text += &self.double_quoted(input)?,
                _ if character == self.escape => {
                    if self.keeps_escapes {
                        text.push('\\');
                    }
                    text.extend(input.next());
                }
                _ => text.push(character),
            }
        }
        match end {
            Some(end) => Err(invalid(format!("a `${{` lacks its `{end}`"))),
            None => Ok(text),
        }
    }

    fn double_quoted(self, input: &mut Input<'_>) -> Result<String> {
        let mut text = String::new();
        while let Some(character) = input.next() {
            match character {
                '"' => return Ok(text),
                '$' => text += &self.variable(input)?,
                _ if character == self.escape => {
                    let escaped = input.next_if(|next| ['"', '$', self.escape].contains(next));
                    text.push(escaped.unwrap_or(character));
                }
                _ => text.push(character),
            }
        }
        Err(invalid("a double quote is not closed"))
    }

    /// Expands what follows a `$`.
    fn variable(self, input: &mut Input<'_>) -> Result<String> {
        let has_braces = input.next_if_eq(&'{').is_some();
        let name = read_name(input);
        if name.is_empty() {
            return if has_braces {
                Err(invalid("a `${` has no name"))
            } else {
                Ok("$".into())
            };
        }
        let value = self.variables.get(&name).map(String::as_str);
        self.budget.spend(value.map_or(0, str::len))?;
        if !has_braces || input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default().into());
        }
        if self.nesting == MAX_NESTING {
            return Err(invalid("the variables are nested too deeply"));
        }
        let nested = Self {
            nesting: self.nesting + 1,
            keeps_escapes: false,
            ..self
        };
        match input.next_if(|next| matches!(next, '#' | '%' | '/')) {
            Some(operator) => nested.edit(input, operator, value.unwrap_or_default()),
            None => nested.choose(input, &name, value),
        }
    }

    /// Expands the rest of `${NAME:-WORD}`, `${NAME:+WORD}` or `${NAME:?WORD}`. Without the colon, an empty value counts as set.
    fn choose(self, input: &mut Input<'_>, name: &str, mut value: Option<&str>) -> Result<String> {
        if input.next_if_eq(&':').is_some() && value == Some("") {
            value = None;
        }
        let operator = input.next();
        let word = self.until(input, Some('}'))?;
        match (operator, value) {
            (Some('-' | '?'), Some(value)) => Ok(value.into()),
            (Some('-'), None) | (Some('+'), Some(_)) => Ok(word),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => Err(invalid(format!("{name:.100} is not set. {word:.200}"))
                .hint("set it with --build-arg")),
            _ => Err(invalid(format!(
                "`${{{name:.100}` has an operator that Dockerfiles lack"
            ))),
        }
    }

    /// Expands the rest of `${NAME#PATTERN}`, `${NAME%PATTERN}` or `${NAME/PATTERN/TEXT}`.
    fn edit(self, input: &mut Input<'_>, operator: char, value: &str) -> Result<String> {
        let is_doubled = input.next_if_eq(&operator).is_some();
        let end = if operator == '/' { '/' } else { '}' };
        let pattern = Self {
            keeps_escapes: true,
            ..self
        }
        .until(input, Some(end))?;
        match operator {
            '#' => pattern::trim_prefix(value, &pattern, is_doubled),
            '%' => pattern::trim_suffix(value, &pattern, is_doubled),
            _ => {
                let text = self.until(input, Some('}'))?;
                self.budget
                    .spend(text.len().saturating_mul(value.len() + 1))?;
                pattern::replace(value, &pattern, &text, is_doubled)
            }
        }
    }
}

fn single_quoted(input: &mut Input<'_>) -> Result<String> {
    let mut text = String::new();
    for character in input {
        if character == '\'' {
            return Ok(text);
        }
        text.push(character);
    }
    Err(invalid("a single quote is not closed"))
}

/// The shell's special and positional parameters count as names, and are never set.
fn read_name(input: &mut Input<'_>) -> String {
    if let Some(special) = input.next_if(|next| "@*#?-$!".contains(*next)) {
        return special.into();
    }
    let is_positional = input.peek().is_some_and(char::is_ascii_digit);
    let is_part = |next: &char| {
        next.is_ascii_digit() || (!is_positional && (next.is_alphanumeric() || *next == '_'))
    };
    std::iter::from_fn(|| input.next_if(is_part)).collect()
}
