//! The patterns in `${NAME#PATTERN}`, `${NAME%PATTERN}` and `${NAME/PATTERN/TEXT}`, whose wildcards are `*` and `?`.

use regex::{NoExpand, Regex};
use sandboxd_proto::Result;

use crate::invalid;

pub(crate) fn trim_prefix(value: &str, pattern: &str, longest: bool) -> Result<String> {
    let regex = compile(&format!("^{}", atoms(pattern, longest).concat()))?;
    Ok(regex.replace(value, "").into_owned())
}

/// A regular expression finds the leftmost match, so the shortest suffix is found by reading backwards.
pub(crate) fn trim_suffix(value: &str, pattern: &str, longest: bool) -> Result<String> {
    let mut atoms = atoms(pattern, longest);
    atoms.reverse();
    let reversed: String = value.chars().rev().collect();
    let regex = compile(&format!("^{}", atoms.concat()))?;
    Ok(regex.replace(&reversed, "").chars().rev().collect())
}

pub(crate) fn replace(value: &str, pattern: &str, text: &str, all: bool) -> Result<String> {
    let regex = compile(&atoms(pattern, true).concat())?;
    let limit = if all { 0 } else { 1 };
    Ok(regex.replacen(value, limit, NoExpand(text)).into_owned())
}

/// Translates each character of a pattern into a regular expression.
fn atoms(pattern: &str, greedy: bool) -> Vec<String> {
    let mut atoms = Vec::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        atoms.push(match character {
            '*' if greedy => ".*".into(),
            '*' => ".*?".into(),
            '?' => ".".into(),
            '\\' => literal(characters.next().unwrap_or('\\')),
            _ => literal(character),
        });
    }
    atoms
}

pub(crate) fn literal(character: char) -> String {
    regex::escape(character.encode_utf8(&mut [0; 4]))
}

fn compile(expression: &str) -> Result<Regex> {
    Regex::new(&format!("(?s){expression}")).map_err(|_| invalid("a pattern is too long"))
}
