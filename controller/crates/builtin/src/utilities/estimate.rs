//! A float with a bound on its rounding error, so that `calculate` shows no digit that rounding has spoilt.

use super::error::EvalError;

/// How many digits are shown if all of them are known.
const MAX_DIGITS: usize = 12;
/// A result that cannot be told from 0, such as `sin(pi)`, is shown as 0 if its error is below this.
const NEGLIGIBLE: f64 = 1e-12;

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub value: f64,
    /// How far the true value may be from `value`.
    pub error: f64,
}

impl Estimate {
    pub(super) fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    /// A value that is accurate except for its last bit.
    pub(super) fn rounded(value: f64) -> Self {
        Self {
            value,
            error: value.abs() * f64::EPSILON,
        }
    }

    pub(super) fn may_be_zero(self) -> bool {
        self.value.abs() <= self.error
    }

    pub(super) fn map(self, function: impl Fn(f64) -> f64) -> Self {
        self.combine(Self::exact(0.0), |value, _| function(value))
    }

    /// The new error is how far the result moves at the ends of both ranges, plus its own rounding.
    pub(super) fn combine(self, other: Self, function: impl Fn(f64, f64) -> f64) -> Self {
        let result = Self::rounded(function(self.value, other.value));
        let mut spread = 0.0_f64;
        for left in [self.value - self.error, self.value + self.error] {
            for right in [other.value - other.error, other.value + other.error] {
                // `max` ignores the NaN of an end that is outside the function's domain.
                spread = spread.max((function(left, right) - result.value).abs());
            }
        }
        Self {
            error: result.error + spread,
            ..result
        }
    }

    /// Rounds to the digits that are known. Fails if there is none.
    pub(super) fn to_decimal(self) -> Result<String, EvalError> {
        let known_digits = (self.value.abs() / self.error).log10().floor();
        if self.value == 0.0 || known_digits < 1.0 {
            if self.value.abs() + self.error < NEGLIGIBLE {
                return Ok("0".into());
            }
            return Err(EvalError::lost_to_rounding());
        }
        let decimals = (known_digits as usize).min(MAX_DIGITS) - 1;
        let value: f64 = format!("{:.decimals$e}", self.value)
            .parse()
            .unwrap_or(self.value);
        Ok(if (1e-6..1e12).contains(&value.abs()) {
            value.to_string()
        } else {
            format!("{value:e}")
        })
    }
}
