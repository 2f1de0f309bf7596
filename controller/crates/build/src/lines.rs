//! Splits a Dockerfile into instructions, each with its here-documents.
//!
//! `parse_dockerfile` finds a here-document only at the start of a `RUN`, and leaves the continuations in a command. So it is
//! given one joined instruction at a time.

use std::collections::HashSet;

use parse_dockerfile::{Command, Instruction};
use sandboxd_proto::{Failure, Result};

use crate::{expand::split_words, invalid};

const MAX_SUMMARY_BYTES: usize = 200;

/// One instruction.
pub(crate) struct Line {
    /// The number of its first line in the file.
    pub number: usize,
    /// The instruction, without its continuations and comments.
    pub text: String,
    pub heredocs: Vec<Heredoc>,
    /// A whole Dockerfile whose second instruction is this one.
    standalone: String,
}

pub(crate) struct Heredoc {
    pub name: String,
    pub content: String,
    /// The name is not quoted, so the content has variables.
    pub expands: bool,
    strips_tabs: bool,
}

impl Line {
    pub(crate) fn parse(&self) -> Result<Instruction<'_>> {
        // `parse_dockerfile` refuses `ENTRYPOINT []`, which is how a Dockerfile clears the entrypoint of its base.
        let compact: String = self.text.split_whitespace().collect();
        let clears_entrypoint = compact.eq_ignore_ascii_case("ENTRYPOINT[]");
        let source = if clears_entrypoint {
            "FROM scratch\nENTRYPOINT [\"placeholder\"]"
        } else {
            &self.standalone
        };
        let parsed =
            parse_dockerfile::parse_iter(source).and_then(|mut all| all.nth(1).transpose());
        match parsed {
            Ok(Some(Instruction::Entrypoint(mut entrypoint))) if clears_entrypoint => {
                if let Command::Exec(arguments) = &mut entrypoint.arguments {
                    arguments.value.clear();
                }
                Ok(Instruction::Entrypoint(entrypoint))
            }
            Ok(Some(instruction)) => Ok(instruction),
            Ok(None) => Err(self.blame(invalid("expected an instruction"))),
            Err(error) => Err(self.blame(invalid(format!("{error:#}")))),
        }
    }

    /// The instruction's text from a position that [`Self::parse`] has reported.
    pub(crate) fn text_from(&self, position: usize) -> &str {
        self.standalone[position..]
            .lines()
            .next()
            .unwrap_or_default()
            .trim()
    }

    pub(crate) fn summary(&self) -> String {
        let end = self.text.floor_char_boundary(MAX_SUMMARY_BYTES);
        let ellipsis = if end < self.text.len() { "..." } else { "" };
        format!("{}{ellipsis}", &self.text[..end])
    }

    /// Adds the instruction and its place to a failure.
    pub(crate) fn blame(&self, mut failure: Failure) -> Failure {
        failure.message = format!(
            "line {}, `{}`: {}",
            self.number,
            self.summary(),
            failure.message
        );
        failure
    }
}

/// Fails at the first instruction beyond `max_count`.
pub(crate) fn split(file: &str, escape: char, max_count: usize) -> Result<Vec<Line>> {
    let all_lines: HashSet<&str> = file.lines().map(str::trim).collect();
    let mut rest = (1..).zip(file.lines());
    let mut lines = Vec::new();
    while let Some((number, first)) = rest.find(|(_, line)| is_code(line)) {
        if lines.len() == max_count {
            return Err(invalid(format!(
                "the Dockerfile has more than {max_count} instructions"
            )));
        }
        let mut text = String::new();
        let mut part = first.trim_start();
        while let Some(continued) = part.trim_end_matches([' ', '\t']).strip_suffix(escape)
            && !continued.ends_with(escape)
        {
            text += continued;
            part = rest
                .find(|(_, line)| is_code(line))
                .map_or("", |(_, line)| line);
        }
        text += part;
        text.truncate(text.trim_end().len());

        let mut standalone = format!("# escape={escape}\nFROM scratch\n{text}\n");
        let mut heredocs = find_heredocs(&text, &all_lines);
        for heredoc in &mut heredocs {
            standalone += &format!("{}\n", heredoc.name);
            if !heredoc.read(&mut rest) {
                return Err(invalid(format!(
                    "line {number}: the here-document has no closing {:.100}",
                    heredoc.name
                )));
            }
        }
        lines.push(Line {
            number,
            text,
            heredocs,
            standalone,
        });
    }
    Ok(lines)
}

fn is_code(line: &str) -> bool {
    let line = line.trim_start();
    !line.is_empty() && !line.starts_with('#')
}

/// Returns the here-documents that an instruction opens, still without their content.
fn find_heredocs(text: &str, all_lines: &HashSet<&str>) -> Vec<Heredoc> {
    let words = split_words(text, '\\');
    let keyword = words
        .first()
        .copied()
        .unwrap_or_default()
        .to_ascii_uppercase();
    let mut heredocs = Vec::new();
    if !["RUN", "COPY", "ADD", "ONBUILD"].contains(&keyword.as_str()) {
        return heredocs;
    }
    for (index, word) in words.iter().enumerate() {
        let redirection = word.trim_start_matches(|character: char| character.is_ascii_digit());
        let Some(marker) = redirection.strip_prefix("<<") else {
            continue;
        };
        let mut quoted_name = marker.strip_prefix('-').unwrap_or(marker);
        let is_detached = quoted_name.is_empty();
        if is_detached {
            quoted_name = words.get(index + 1).copied().unwrap_or_default();
        }
        let name = quoted_name.replace(['"', '\'', '\\'], "");
        // `<<` on its own is also the shell's shift operator.
        if name.is_empty()
            || name.contains('<')
            || (is_detached && !all_lines.contains(name.as_str()))
        {
            continue;
        }
        heredocs.push(Heredoc {
            expands: name == quoted_name,
            name,
            content: String::new(),
            strips_tabs: marker.starts_with('-'),
        });
    }
    heredocs
}

impl Heredoc {
    /// Takes the content from the following lines. Returns false if they never close it.
    fn read<'a>(&mut self, lines: impl Iterator<Item = (usize, &'a str)>) -> bool {
        for (_, mut line) in lines {
            if self.strips_tabs {
                line = line.trim_start_matches('\t');
            }
            if line == self.name {
                return true;
            }
            self.content += line;
            self.content.push('\n');
        }
        false
    }
}
