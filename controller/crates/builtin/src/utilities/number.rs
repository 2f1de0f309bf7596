//! Numbers that stay exact for as long as they can.

use std::f64::consts::{LN_2, LN_10};

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Pow, Signed, ToPrimitive, Zero};
use serde::{Deserialize, Serialize};

use self::Number::{Approximate, Exact};
use super::{error::EvalError, estimate::Estimate};

/// The maximum length of a result.
const MAX_DIGITS: usize = 10_000;
/// The maximum size of an intermediate value.
const MAX_BITS: u64 = 100_000;
const MAX_ROOT_DEGREE: u32 = 1000;
const MAX_FACTORIAL: u32 = 9000;

#[derive(Clone)]
pub(super) enum Number {
    Exact(BigRational),
    Approximate(Estimate),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

impl Operator {
    fn apply<T: num_traits::NumOps>(self, left: T, right: T) -> T {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
        }
    }
}

/// A number as text. The two forms are equal if the decimal is exact.
#[derive(Deserialize, Serialize)]
pub(super) struct Formatted {
    pub decimal: String,
    /// The exact value as a decimal or a fraction, if it is known and not too long.
    pub exact: Option<String>,
}

/// Wraps an estimate, and rejects one that is not finite.
fn approximate(estimate: Estimate) -> Result<Number, EvalError> {
    match estimate.value {
        value if value.is_nan() => Err(EvalError::not_real()),
        value if value.is_infinite() => Err(EvalError::TooLarge),
        _ if !estimate.error.is_finite() => Err(EvalError::lost_to_rounding()),
        _ => Ok(Approximate(estimate)),
    }
}

fn bits(value: &BigRational) -> u64 {
    value.numer().bits().max(value.denom().bits())
}

impl Number {
    pub(super) fn integer(value: impl Into<BigInt>) -> Self {
        Exact(value.into().into())
    }

    /// Parses digits with an optional decimal point and exponent.
    pub(super) fn parse(text: &str) -> Result<Self, EvalError> {
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (integer, decimals) = digits.split_once('.').unwrap_or((digits, ""));
        let exponent: i16 = exponent.parse().map_err(|_| EvalError::TooLarge)?;
        if usize::from(exponent.unsigned_abs()) > MAX_DIGITS {
            return Err(EvalError::TooLarge);
        }
        let Ok(mantissa) = format!("{integer}{decimals}").parse::<BigInt>() else {
            return Err(EvalError::invalid(format!("{text} is not a number")));
        };
        let scale = i32::from(exponent) - decimals.len() as i32;
        Ok(Exact(
            BigRational::from(BigInt::from(10)).pow(scale) * mantissa,
        ))
    }

    fn float(&self) -> f64 {
        match self {
            Exact(value) => value.to_f64().unwrap_or(f64::NAN),
            Approximate(estimate) => estimate.value,
        }
    }

    fn estimate(&self) -> Estimate {
        match self {
            Exact(value) if BigRational::from_float(self.float()).as_ref() == Some(value) => {
                Estimate::exact(self.float())
            }
            Exact(_) => Estimate::rounded(self.float()),
            Approximate(estimate) => *estimate,
        }
    }

    /// The natural logarithm, accurate to a float's last digits even near 1 and beyond a float's range.
    fn ln(&self) -> Estimate {
        match self {
            Exact(value) if (0.5..2.0).contains(&self.float()) => {
                Exact(value - BigInt::one()).estimate().map(f64::ln_1p)
            }
            Exact(value) if value.is_positive() && !self.float().is_normal() => {
                let shift = value.numer().bits() as i32 - value.denom().bits() as i32;
                let scaled = Exact(value / BigRational::from(BigInt::from(2)).pow(shift));
                scaled
                    .estimate()
                    .map(|scaled| scaled.ln() + f64::from(shift) * LN_2)
            }
            _ if self.float() > self.estimate().error => self.estimate().map(f64::ln),
            _ => Estimate::exact(f64::NAN),
        }
    }

    /// Whether converting to a float would overflow or underflow.
    fn exceeds_float_range(&self) -> bool {
        matches!(self, Exact(value) if !value.is_zero()) && !self.float().is_normal()
    }

    pub(super) fn combine(self, operator: Operator, other: Self) -> Result<Self, EvalError> {
        if operator == Operator::Divide {
            match &other {
                Exact(divisor) if divisor.is_zero() => return Err(EvalError::division_by_zero()),
                Approximate(divisor) if divisor.may_be_zero() => {
                    return Err(EvalError::invalid(
                        "that divides by zero, or by a number that rounding cannot tell from it",
                    ));
                }
                _ => {}
            }
        }
        match (self, other) {
            (Exact(left), Exact(right)) => {
                if bits(&left) + bits(&right) > 2 * MAX_BITS {
                    return Err(EvalError::TooLarge);
                }
                Ok(Exact(operator.apply(left, right)))
            }
            (left, right) => {
                if left.exceeds_float_range() || right.exceeds_float_range() {
                    return Err(EvalError::TooLarge);
                }
                let apply = |left, right| operator.apply(left, right);
                approximate(left.estimate().combine(right.estimate(), apply))
            }
        }
    }

    pub(super) fn power(self, exponent: Self) -> Result<Self, EvalError> {
        if let Exact(base) = &self
            && let Exact(exponent) = &exponent
        {
            if base.is_zero() {
                if exponent.is_negative() {
                    return Err(EvalError::division_by_zero());
                }
                return Ok(Self::integer(if exponent.is_zero() { 1 } else { 0 }));
            }
            if let Some(power) = exact_power(base, exponent) {
                return Ok(Exact(power));
            }
        }
        if matches!(self, Approximate(base) if base.may_be_zero()) && exponent.float() < 0.0 {
            return Err(EvalError::lost_to_rounding());
        }
        // Going through the logarithm also handles a base beyond a float's range.
        if self.float().is_sign_positive() && !self.ln().value.is_nan() {
            let ln_power = self
                .ln()
                .combine(exponent.estimate(), |ln, times| ln * times);
            return approximate(ln_power.map(f64::exp));
        }
        if let Exact(times) = &exponent
            && times.is_integer()
            && self.float().is_sign_negative()
        {
            let is_odd = times.numer().bit(0);
            let sign = if is_odd { -1.0 } else { 1.0 };
            let magnitude = self.apply("abs")?.power(exponent)?;
            return approximate(magnitude.estimate().map(|value| sign * value));
        }
        approximate(self.estimate().combine(exponent.estimate(), f64::powf))
    }

    pub(super) fn factorial(self) -> Result<Self, EvalError> {
        let value = match self {
            Exact(value) if value.is_integer() && !value.is_negative() => value,
            _ => return Err(EvalError::invalid("`!` takes a whole number, 0 or more")),
        };
        match value.to_u32() {
            Some(last) if last <= MAX_FACTORIAL => {
                let product: BigInt = (1..=last).map(BigInt::from).product();
                Ok(Self::integer(product))
            }
            _ => Err(EvalError::TooLarge),
        }
    }

    /// The logarithm to `base`, which is exact for an exact power of `base`.
    fn log(&self, base: u32, ln_base: f64) -> Result<Self, EvalError> {
        let estimate = self.ln().map(|ln| ln / ln_base);
        let nearest = Self::integer(estimate.value.round() as i32);
        if let Exact(value) = self
            && let Ok(Exact(power)) = Self::integer(base).power(nearest.clone())
            && *value == power
        {
            return Ok(nearest);
        }
        approximate(estimate)
    }

    pub(super) fn apply(self, function: &str) -> Result<Self, EvalError> {
        let estimate = self.estimate();
        let float = estimate.value;
        match (function, &self) {
            ("abs", Exact(value)) => Ok(Exact(value.abs())),
            ("floor", Exact(value)) => Ok(Exact(value.floor())),
            ("ceil", Exact(value)) => Ok(Exact(value.ceil())),
            ("round", Exact(value)) => Ok(Exact(value.round())),
            ("floor" | "ceil" | "round", _) => round_estimate(estimate, function),
            ("sqrt", _) => self.power(Exact(BigRational::new(1.into(), 2.into()))),
            ("log2", _) => self.log(2, LN_2),
            ("log10", _) => self.log(10, LN_10),
            ("sin" | "cos" | "tan", _) if float.abs() > 1e4 => Err(EvalError::with_hint(
                "the angle is too large to be known well",
                "take whole turns off it",
            )),
            ("sin" | "cos" | "tan", _) if estimate.error > 0.1 => {
                Err(EvalError::lost_to_rounding())
            }
            ("tan", _) if float.cos().abs() < estimate.error.max(1e-12) => {
                Err(EvalError::not_real())
            }
            ("ln", _) => approximate(self.ln()),
            ("abs", _) => approximate(estimate.map(f64::abs)),
            ("exp", _) => approximate(estimate.map(f64::exp)),
            ("sin", _) => approximate(estimate.map(f64::sin)),
            ("cos", _) => approximate(estimate.map(f64::cos)),
            ("tan", _) => approximate(estimate.map(f64::tan)),
            ("asin", _) => approximate(estimate.map(f64::asin)),
            ("acos", _) => approximate(estimate.map(f64::acos)),
            ("atan", _) => approximate(estimate.map(f64::atan)),
            _ => Err(EvalError::with_hint(
                format!("there is no function {function:.40}"),
                "the tool's description lists them",
            )),
        }
    }

    pub(super) fn format(self) -> Result<Formatted, EvalError> {
        let mut exact = None;
        if let Exact(value) = &self {
            if let Some(decimal) = terminating_decimal(value)
                && decimal.len() <= MAX_DIGITS
            {
                return Ok(Formatted {
                    exact: Some(decimal.clone()),
                    decimal,
                });
            }
            if !self.float().is_normal() {
                return Err(EvalError::TooLarge);
            }
            let fraction = value.to_string();
            if fraction.len() <= MAX_DIGITS {
                exact = Some(fraction);
            }
        }
        let decimal = self.estimate().to_decimal()?;
        Ok(Formatted { decimal, exact })
    }
}

/// Raises a nonzero `base` to `exponent`. Returns `None` if the result is irrational or too large.
fn exact_power(base: &BigRational, exponent: &BigRational) -> Option<BigRational> {
    let degree = exponent.denom().to_u32()?;
    if degree > MAX_ROOT_DEGREE || (degree > 1 && !base.is_positive()) {
        return None;
    }
    let times = exponent.numer().to_i32()?;
    let root = BigRational::new_raw(base.numer().nth_root(degree), base.denom().nth_root(degree));
    let result_bits = (bits(&root) - 1).saturating_mul(times.unsigned_abs().into());
    if result_bits > MAX_BITS || Pow::pow(&root, degree) != *base {
        return None;
    }
    Some(root.pow(times))
}

/// Applies `floor`, `ceil` or `round`. Fails if the rounding error could change the result.
fn round_estimate(estimate: Estimate, function: &str) -> Result<Number, EvalError> {
    let shifted = estimate.value + if function == "round" { 0.5 } else { 0.0 };
    let tolerance = (estimate.value.abs().max(1.0) * 1e-12).max(estimate.error);
    if (shifted - shifted.round()).abs() <= tolerance {
        return Err(EvalError::invalid(format!(
            "what {function} is given is approximate, and so near an edge that it could go either way"
        )));
    }
    let floor = shifted.floor() as i64;
    Ok(Number::integer(floor + i64::from(function == "ceil")))
}

/// Writes `value` as a decimal. Returns `None` if its digits repeat forever.
fn terminating_decimal(value: &BigRational) -> Option<String> {
    // A terminating decimal has no more places than its denominator has bits.
    let places = value.denom().bits() as usize;
    let shifted = value.numer().abs() * BigInt::from(10).pow(places);
    if !(&shifted % value.denom()).is_zero() {
        return None;
    }
    let digits = (shifted / value.denom()).to_string();
    let padded = "0".repeat((places + 1).saturating_sub(digits.len())) + &digits;
    let (integer, fraction) = padded.split_at(padded.len() - places);
    let sign = if value.is_negative() { "-" } else { "" };
    match fraction.trim_end_matches('0') {
        "" => Some(format!("{sign}{integer}")),
        fraction => Some(format!("{sign}{integer}.{fraction}")),
    }
}
