//! `.dockerignore`. Its patterns differ from git's: each starts at the top of the context, and an exception can bring back a file
//! from an ignored directory.

use std::path::Path;

use regex::Regex;
use sandboxd_proto::Result;

use crate::{invalid, pattern::literal, steps::absolute};

#[derive(Default)]
pub struct DockerIgnore {
    rules: Vec<Rule>,
}

struct Rule {
    /// Matches the paths that the pattern names, and all below them.
    regex: Regex,
    is_exception: bool,
    /// The pattern up to its first special character.
    literal_prefix: String,
}

impl DockerIgnore {
    pub fn parse(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let exception = line.trim().strip_prefix('!');
            let pattern = absolute("/", exception.unwrap_or(line).trim());
            let pattern = &pattern[1..];
            let regex = Regex::new(&translate(pattern)).map_err(|_| {
                invalid(format!("{line:?} in .dockerignore is not a valid pattern"))
            })?;
            rules.push(Rule {
                regex,
                is_exception: exception.is_some(),
                literal_prefix: pattern
                    .split(['*', '?', '[', '\\'])
                    .next()
                    .unwrap_or_default()
                    .into(),
            });
        }
        Ok(Self { rules })
    }

    /// `path` is relative to the context. The last rule that matches decides.
    pub fn ignores(&self, path: &Path) -> bool {
        let path = path.to_string_lossy();
        let rule = self.rules.iter().rfind(|rule| rule.regex.is_match(&path));
        rule.is_some_and(|rule| !rule.is_exception)
    }

    /// Whether an exception may match something in this directory.
    pub fn may_keep_below(&self, directory: &Path) -> bool {
        let directory = format!("{}/", directory.to_string_lossy());
        self.rules.iter().any(|rule| {
            rule.is_exception
                && (rule.literal_prefix.starts_with(&directory)
                    || directory.starts_with(&rule.literal_prefix))
        })
    }
}

fn translate(pattern: &str) -> String {
    let mut regex = String::from("(?s)^");
    let mut characters = pattern.chars().peekable();
    let mut is_in_class = false;
    while let Some(character) = characters.next() {
        match character {
            '\\' => regex += &literal(characters.next().unwrap_or('\\')),
            ']' | '^' | '-' if is_in_class => {
                is_in_class = character != ']';
                regex.push(character);
            }
            _ if is_in_class => regex += &literal(character),
            '[' => {
                is_in_class = true;
                regex.push('[');
            }
            '*' if characters.next_if_eq(&'*').is_some() => {
                let is_whole_component = characters.next_if_eq(&'/').is_some();
                regex += if is_whole_component { "(.*/)?" } else { ".*" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            _ => regex += &literal(character),
        }
    }
    regex + "(/|$)"
}
