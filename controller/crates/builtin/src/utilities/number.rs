//! Numbers that stay exact for as long as they can.

use std::f64::consts::{LN_2, LN_10};

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Pow, Signed, ToPrimitive, Zero};

use self::Number::{Exact, Near};
use super::estimate::{Estimate, lost_to_rounding};

pub(super) const TOO_LARGE: &str = "that takes more than a second, or a number in it is too long";
const NOT_REAL: &str = "that has no value among the real numbers";
const MAX_DIGITS: usize = 10_000;
/// Of a step on the way.
const MAX_BITS: u64 = 100_000;

#[derive(Clone)]
pub(super) enum Number {
    Exact(BigRational),
    Near(Estimate),
}

fn near(estimate: Estimate) -> Result<Number, String> {
    match estimate.value {
        value if value.is_nan() => Err(NOT_REAL.into()),
        value if value.is_infinite() => Err(TOO_LARGE.into()),
        _ if !estimate.error.is_finite() => Err(lost_to_rounding()),
        _ => Ok(Near(estimate)),
    }
}

fn bits(value: &BigRational) -> u64 {
    value.numer().bits().max(value.denom().bits())
}

impl Number {
    pub(super) fn whole(value: impl Into<BigInt>) -> Self {
        Exact(value.into().into())
    }

    /// Digits, perhaps with a point and an exponent.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, decimals) = digits.split_once('.').unwrap_or((digits, ""));
        let exponent = exponent
            .parse::<i16>()
            .ok()
            .filter(|power| usize::from(power.unsigned_abs()) <= MAX_DIGITS)
            .ok_or(TOO_LARGE)?;
        let digits: BigInt = [whole, decimals]
            .concat()
            .parse()
            .map_err(|_| format!("{text} is no number"))?;
        Ok(Exact(
            BigRational::from(BigInt::from(10)).pow(i32::from(exponent) - decimals.len() as i32)
                * digits,
        ))
    }

    fn float(&self) -> f64 {
        match self {
            Exact(value) => value.to_f64().unwrap_or(f64::NAN),
            Near(estimate) => estimate.value,
        }
    }

    fn estimate(&self) -> Estimate {
        match self {
            Exact(value) if BigRational::from_float(self.float()).as_ref() == Some(value) => {
                Estimate::exact(self.float())
            }
            Exact(_) => Estimate::rounded(self.float()),
            Near(estimate) => *estimate,
        }
    }

    /// Good to a float's last digits, even near 1 and beyond a float's range.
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

    /// `sign` is `+`, `-`, `*` or `/`.
    pub(super) fn combine(self, sign: &str, other: Self) -> Result<Self, String> {
        fn apply<T: num_traits::NumOps>(one: T, sign: &str, other: T) -> T {
            match sign {
                "+" => one + other,
                "-" => one - other,
                "*" => one * other,
                _ => one / other,
            }
        }
        match (self, other) {
            (_, Exact(divisor)) if sign == "/" && divisor.is_zero() => {
                Err("that divides by zero".into())
            }
            (_, Near(divisor)) if sign == "/" && divisor.may_be_zero() => {
                Err("that divides by zero, or by a number that rounding cannot tell from it".into())
            }
            (Exact(one), Exact(other)) if bits(&one) + bits(&other) > 2 * MAX_BITS => {
                Err(TOO_LARGE.into())
            }
            (Exact(one), Exact(other)) => Ok(Exact(apply(one, sign, other))),
            (one, other)
                if [&one, &other].iter().any(|side| {
                    matches!(side, Exact(value) if !value.is_zero()) && !side.float().is_normal()
                }) =>
            {
                Err(TOO_LARGE.into())
            }
            (one, other) => near(
                one.estimate()
                    .combine(other.estimate(), |one, other| apply(one, sign, other)),
            ),
        }
    }

    pub(super) fn power(self, exponent: Self) -> Result<Self, String> {
        if let (Exact(base), Exact(exponent)) = (&self, &exponent) {
            if base.is_zero() {
                return if exponent.is_negative() {
                    Err("that divides by zero".into())
                } else {
                    Ok(Self::whole(u8::from(exponent.is_zero())))
                };
            }
            let degree = exponent
                .denom()
                .to_u32()
                .filter(|degree| *degree == 1 || base.is_positive() && *degree <= 1000);
            let root = degree.map(|degree| {
                (
                    BigRational::new_raw(
                        base.numer().nth_root(degree),
                        base.denom().nth_root(degree),
                    ),
                    degree,
                )
            });
            if let (Some((root, degree)), Some(times)) = (root, exponent.numer().to_i32())
                && (bits(&root) - 1).saturating_mul(times.unsigned_abs().into()) <= MAX_BITS
                && Pow::pow(&root, degree) == *base
            {
                return Ok(Exact(root.pow(times)));
            }
        }
        match &exponent {
            _ if matches!(self, Near(base) if base.may_be_zero()) && exponent.float() < 0.0 => {
                Err(lost_to_rounding())
            }
            _ if self.float().is_sign_positive() && !self.ln().value.is_nan() => near(
                self.ln()
                    .combine(exponent.estimate(), |ln, times| ln * times)
                    .map(f64::exp),
            ),
            Exact(times) if times.is_integer() && self.float().is_sign_negative() => {
                let sign = if times.numer().bit(0) { -1.0 } else { 1.0 };
                near(
                    self.apply("abs")?
                        .power(exponent)?
                        .estimate()
                        .map(|size| sign * size),
                )
            }
            _ => near(self.estimate().combine(exponent.estimate(), f64::powf)),
        }
    }

    pub(super) fn factorial(self) -> Result<Self, String> {
        match self {
            Exact(value) if value.is_integer() && !value.is_negative() => Ok(Self::whole(
                (1..=value
                    .to_u32()
                    .filter(|last| *last <= 9000)
                    .ok_or(TOO_LARGE)?)
                    .map(BigInt::from)
                    .product::<BigInt>(),
            )),
            _ => Err("`!` takes a whole number, 0 or more".into()),
        }
    }

    pub(super) fn apply(self, function: &str) -> Result<Self, String> {
        let estimate = self.estimate();
        let float = estimate.value;
        match (function, &self) {
            ("abs", Exact(value)) => Ok(Exact(value.abs())),
            ("floor", Exact(value)) => Ok(Exact(value.floor())),
            ("ceil", Exact(value)) => Ok(Exact(value.ceil())),
            ("round", Exact(value)) => Ok(Exact(value.round())),
            ("floor" | "ceil" | "round", _) => {
                let shifted = float + if function == "round" { 0.5 } else { 0.0 };
                if (shifted - shifted.round()).abs()
                    <= (float.abs().max(1.0) * 1e-12).max(estimate.error)
                {
                    return Err(format!(
                        "what {function} is given is approximate, and so near an edge that it could go either way"
                    ));
                }
                Ok(Self::whole(
                    shifted.floor() as i64 + i64::from(function == "ceil"),
                ))
            }
            ("sqrt", _) => self.power(Exact(BigRational::new(1.into(), 2.into()))),
            ("log2" | "log10", _) => {
                let (base, ln_base) = if function == "log2" {
                    (2, LN_2)
                } else {
                    (10, LN_10)
                };
                let value = self.ln().map(|ln| ln / ln_base);
                let whole = Self::whole(value.value.round() as i32);
                let is_power = matches!((&self, Self::whole(base).power(whole.clone())), (Exact(own), Ok(Exact(power))) if *own == power);
                if is_power { Ok(whole) } else { near(value) }
            }
            ("sin" | "cos" | "tan", _) if float.abs() > 1e4 => {
                Err("the angle is too large to be known well; take whole turns off it".into())
            }
            ("sin" | "cos" | "tan", _) if estimate.error > 0.1 => Err(lost_to_rounding()),
            ("tan", _) if float.cos().abs() < estimate.error.max(1e-12) => Err(NOT_REAL.into()),
            ("ln", _) => near(self.ln()),
            ("abs", _) => near(estimate.map(f64::abs)),
            ("exp", _) => near(estimate.map(f64::exp)),
            ("sin", _) => near(estimate.map(f64::sin)),
            ("cos", _) => near(estimate.map(f64::cos)),
            ("tan", _) => near(estimate.map(f64::tan)),
            ("asin", _) => near(estimate.map(f64::asin)),
            ("acos", _) => near(estimate.map(f64::acos)),
            ("atan", _) => near(estimate.map(f64::atan)),
            _ => Err(format!(
                "there is no function {function:.40}; the tool's description lists them"
            )),
        }
    }

    /// In decimals, and exactly if that is known and is not too long. The two are equal where the decimals end.
    pub(super) fn spell(self) -> Result<(String, Option<String>), String> {
        let Exact(value) = &self else {
            return Ok((self.estimate().to_decimal()?, None));
        };
        let places = value.denom().bits() as usize;
        let shifted = value.numer().abs() * BigInt::from(10).pow(places);
        let decimals = (&shifted % value.denom()).is_zero().then(|| {
            let digits = (shifted / value.denom()).to_string();
            let digits = "0".repeat((places + 1).saturating_sub(digits.len())) + &digits;
            let (whole, rest) = digits.split_at(digits.len() - places);
            format!(
                "{}{whole}.{}",
                if value.is_negative() { "-" } else { "" },
                rest.trim_end_matches('0')
            )
            .trim_end_matches('.')
            .to_owned()
        });
        let fits = |text: &String| text.len() <= MAX_DIGITS;
        match decimals.filter(fits) {
            Some(decimals) => Ok((decimals.clone(), Some(decimals))),
            None if self.float().is_normal() => Ok((
                self.estimate().to_decimal()?,
                Some(value.to_string()).filter(fits),
            )),
            None => Err(TOO_LARGE.into()),
        }
    }
}
