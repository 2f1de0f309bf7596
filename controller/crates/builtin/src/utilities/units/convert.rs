//! Converts an amount, with exact fractions up to the last step.

use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive, Zero};

use super::{
    lookup::Search,
    parse,
    unit::{Unit, UnitError, parse_decimal},
};

/// The number of significant digits that a float always keeps.
const PRECISION: usize = 15;

pub(super) struct Conversion {
    pub result: f64,
    pub is_exact: bool,
    /// The conventions that the result rests on.
    pub notes: Vec<&'static str>,
}

/// A reading of each side, such that one converts to the other.
struct Pair {
    from: Unit,
    to: Unit,
}

pub(super) fn convert(value: f64, from: &str, to: &str) -> Result<Conversion, UnitError> {
    let out_of_range = || {
        UnitError::new(
            "the result is too large or too small",
            "convert to another unit",
        )
    };
    let amount = parse_decimal(&format!("{value:e}")).ok_or_else(out_of_range)?;
    let pair = only_pair(from, to)?;
    let exact = pair.apply(amount)?;
    let float = exact.to_f64().ok_or_else(out_of_range)?;
    let digits = format!("{float:.*e}", PRECISION - 1);
    let result: f64 = digits.parse().map_err(|_| out_of_range())?;
    if !exact.is_zero() && !result.is_normal() {
        return Err(out_of_range());
    }
    // A whole number that a float holds exactly, such as the bytes in a pebibyte, keeps all its digits.
    let is_whole = exact.is_integer() && float.abs() < 2_f64.powi(53);
    let mut notes = [pair.from.notes, pair.to.notes].concat();
    notes.sort_unstable();
    notes.dedup();
    let is_exact = is_whole || parse_decimal(&digits) == Some(exact);
    Ok(Conversion {
        result: if is_whole { float } else { result },
        is_exact,
        notes,
    })
}

/// Fails unless all the readings that fit each other amount to the same conversion.
fn only_pair(from: &str, to: &str) -> Result<Pair, UnitError> {
    let mut pairs = compatible_pairs(from, to, Search::Likely)?;
    if pairs.is_empty() {
        pairs = compatible_pairs(from, to, Search::Wide).unwrap_or_default();
        let fewest = pairs.iter().map(Pair::unlikely_words).min();
        pairs.retain(|pair| Some(pair.unlikely_words()) == fewest);
    }
    let Some(first) = pairs.first() else {
        let message = format!("cannot convert {from} to {to}: they measure different things");
        return Err(UnitError::new(message, "give two units of one kind"));
    };
    if pairs.iter().all(|pair| pair.is_same_conversion_as(first)) {
        return Ok(pairs.swap_remove(0));
    }
    let doubts = [
        describe_readings(from, pairs.iter().map(|pair| &pair.from)),
        describe_readings(to, pairs.iter().map(|pair| &pair.to)),
    ];
    let doubts = Vec::from_iter(doubts.into_iter().flatten());
    Err(UnitError::new(
        doubts.join(", and "),
        "write the one that you mean as it is named here",
    ))
}

fn compatible_pairs(from: &str, to: &str, search: Search) -> Result<Vec<Pair>, UnitError> {
    let sources = parse::readings(from, search)?;
    let targets = parse::readings(to, search)?;
    let mut pairs = Vec::new();
    for from in &sources {
        for to in &targets {
            if from.dimension == to.dimension || from.is_reciprocal_of(to) {
                pairs.push(Pair {
                    from: from.clone(),
                    to: to.clone(),
                });
            }
        }
    }
    Ok(pairs)
}

/// Returns `None` if there is only one.
fn describe_readings<'a>(
    written: &str,
    readings: impl Iterator<Item = &'a Unit>,
) -> Option<String> {
    let mut names = Vec::from_iter(readings.map(|unit| unit.name.as_str()));
    names.sort_unstable();
    names.dedup();
    (names.len() > 1).then(|| format!("{written} could be {}", names.join(" or ")))
}

impl Pair {
    fn unlikely_words(&self) -> usize {
        self.from.unlikely_words + self.to.unlikely_words
    }

    fn is_reciprocal(&self) -> bool {
        self.from.dimension != self.to.dimension
    }

    /// The zeros of two scales of temperature. If either side is a difference, both are.
    fn zeros(&self) -> Option<(&BigRational, &BigRational)> {
        self.from.zero.as_ref().zip(self.to.zero.as_ref())
    }

    fn scale(&self) -> BigRational {
        if self.is_reciprocal() {
            &self.from.factor * &self.to.factor
        } else {
            &self.from.factor / &self.to.factor
        }
    }

    fn is_same_conversion_as(&self, other: &Self) -> bool {
        self.scale() == other.scale()
            && self.zeros() == other.zeros()
            && self.is_reciprocal() == other.is_reciprocal()
    }

    fn apply(&self, amount: BigRational) -> Result<BigRational, UnitError> {
        if let Some((from_zero, to_zero)) = self.zeros() {
            let above_absolute_zero = amount + from_zero;
            if above_absolute_zero.is_negative() {
                let hint = "for a difference of temperatures, use delta_C, delta_F or delta_K";
                return Err(UnitError::new(
                    "that temperature is below absolute zero",
                    hint,
                ));
            }
            return Ok(above_absolute_zero * self.scale() - to_zero);
        }
        if !self.is_reciprocal() {
            return Ok(amount * self.scale());
        }
        if amount.is_zero() {
            let message = format!("0 {} would be infinite in {}", self.from.name, self.to.name);
            return Err(UnitError::new(message, "give an amount other than 0"));
        }
        Ok((amount * self.scale()).recip())
    }
}

#[cfg(test)]
mod tests;
