//! Finds the units that one word may stand for.
//!
//! People type `mah` for mAh and `KG` for kg, so a symbol's letter case cannot simply be believed. Nor can it be ignored,
//! as mW and MW show. Where the case leaves doubt, a word has several readings.

use super::{
    parse,
    table::{Definition, PREFIXES, Prefix, Size, UNITS},
    unit::{Unit, parse_decimal},
};

/// How far to look for readings.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    /// Matches symbols only as they are written. The table's own definitions use this.
    Exact,
    /// Also matches what the word may have been meant as, unless it is already a customary symbol.
    Likely,
    /// Also matches customary symbols in any case. This is used when the likely readings are of the wrong kind, as
    /// siemens is for the `S` in "MIN to S".
    Wide,
}

/// A unit of the table, perhaps with a prefix.
#[derive(Clone, Copy)]
struct Match {
    definition: &'static Definition,
    prefix: Option<&'static Prefix>,
}

pub(super) fn readings(word: &str, search: Search) -> Vec<Unit> {
    let exact = symbol_matches(word, |one, other| one == other);
    let mut units = Vec::new();
    for unit in exact
        .iter()
        .chain(&name_matches(word))
        .filter_map(Match::unit)
    {
        add_if_new(&mut units, unit);
    }
    if search == Search::Exact {
        return units;
    }
    let mut recased = symbol_matches(word, str::eq_ignore_ascii_case);
    // The capital B of `MBPS` or `mBps` may have been meant as bytes.
    let may_mean_bytes =
        |found: &Match| found.definition.symbols.starts_with('B') && word.contains('B');
    recased.retain(|found| {
        found.is_customary() && (!found.definition.is_case_sensitive || may_mean_bytes(found))
    });
    let has_upper_case = word.contains(char::is_uppercase);
    // Neither a capitalised word nor one all in capitals shows that its case was chosen. `mHz` does.
    let is_case_chosen =
        word.contains(char::is_lowercase) && word.chars().skip(1).any(char::is_uppercase);
    let is_believed =
        !units.is_empty() && (is_case_chosen || exact.iter().all(Match::is_customary));
    let exact_dimensions = Vec::from_iter(units.iter().map(|unit| unit.dimension));
    for unit in recased.iter().filter_map(Match::unit) {
        // `kb` is the symbol of the kilobit, but is as often typed for kB.
        let is_typed_alike = !has_upper_case && exact_dimensions.contains(&unit.dimension);
        if !is_believed || is_typed_alike {
            add_if_new(&mut units, unit);
        } else if search == Search::Wide && !exact_dimensions.contains(&unit.dimension) {
            add_if_new(
                &mut units,
                Unit {
                    unlikely_words: 1,
                    ..unit
                },
            );
        }
    }
    units
}

fn add_if_new(units: &mut Vec<Unit>, unit: Unit) {
    if !units
        .iter()
        .any(|known| known.dimension == unit.dimension && known.factor == unit.factor)
    {
        units.push(unit);
    }
}

fn symbol_matches(word: &str, is_equal: fn(&str, &str) -> bool) -> Vec<Match> {
    let mut matches = Vec::new();
    for definition in UNITS {
        for symbol in definition.symbols.split_whitespace() {
            let Some((start, end)) = word
                .len()
                .checked_sub(symbol.len())
                .and_then(|at| word.split_at_checked(at))
            else {
                continue;
            };
            if is_equal(end, symbol) {
                matches.extend(with_prefix(definition, start, |prefix| {
                    is_equal(prefix.symbol, start)
                }));
            }
        }
    }
    matches
}

/// Names ignore case, and may be in the plural.
fn name_matches(word: &str) -> Vec<Match> {
    let word = word.to_lowercase();
    let singulars = [
        Some(word.as_str()),
        word.strip_suffix('s'),
        word.strip_suffix("es"),
    ];
    let mut matches = Vec::new();
    for definition in UNITS {
        for name in definition.names() {
            for start in singulars
                .iter()
                .flatten()
                .filter_map(|singular| singular.strip_suffix(name))
            {
                matches.extend(with_prefix(definition, start, |prefix| {
                    prefix.name == start
                }));
            }
        }
    }
    matches
}

/// The matches of a word that ends in a spelling of `definition`, and has `start` before that.
fn with_prefix(
    definition: &'static Definition,
    start: &str,
    is_spelled: impl Fn(&Prefix) -> bool,
) -> Vec<Match> {
    if start.is_empty() {
        return vec![Match {
            definition,
            prefix: None,
        }];
    }
    let prefixes = PREFIXES
        .iter()
        .filter(|prefix| definition.takes(prefix) && is_spelled(prefix));
    prefixes
        .map(|prefix| Match {
            definition,
            prefix: Some(prefix),
        })
        .collect()
}

impl Match {
    fn is_customary(&self) -> bool {
        let mut customary = self.definition.customary_prefixes.split_whitespace();
        self.prefix
            .is_none_or(|prefix| customary.any(|symbol| symbol == prefix.symbol))
    }

    fn unit(&self) -> Option<Unit> {
        let Self { definition, prefix } = self;
        let mut unit = match definition.size {
            Size::Base(base) => Unit::base(base),
            Size::Defined(expression) => parse::definition(expression)?,
        };
        unit.name = definition.names().next()?.into();
        unit.zero = definition.zero.and_then(parse_decimal);
        unit.notes.extend(definition.note);
        if let Some(prefix) = prefix {
            unit.name.insert_str(0, prefix.name);
            unit.factor *= prefix.factor();
        }
        Some(unit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_is_defined_and_has_a_first_name_that_no_other_of_its_kind_has() {
        for definition in UNITS {
            let unit = Match {
                definition,
                prefix: None,
            }
            .unit();
            let unit =
                unit.unwrap_or_else(|| panic!("{:?} is not defined", definition.names().next()));
            let mut namesakes = parse::readings(&unit.name, Search::Likely).unwrap();
            namesakes.retain(|other| other.dimension == unit.dimension);
            assert!(!namesakes.is_empty(), "{}", unit.name);
            assert!(
                namesakes.iter().all(|other| other.factor == unit.factor),
                "{}",
                unit.name
            );
        }
    }
}
