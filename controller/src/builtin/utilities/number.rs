//! Numbers that stay exact for as long as they can.

use std::f64::consts::{LN_2, LN_10};

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Pow, Signed, ToPrimitive, Zero};

use self::Number::{Exact, Near};

pub(super) const TOO_LARGE: &str = "that takes more than a second, or a number in it is too long";
const MAX_DIGITS: usize = 10_000;
/// Of a step on the way.
const MAX_BITS: u64 = 100_000;

#[derive(Clone)]
pub(super) enum Number {
    Exact(BigRational),
    Near(f64),
}

fn near(value: f64) -> Result<Number, String> {
    match value {
        _ if value.is_nan() => Err("that has no value among the real numbers".into()),
        _ if value.is_infinite() => Err(TOO_LARGE.into()),
        _ => Ok(Near(value)),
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
        let digits: BigInt = [whole, decimals].concat().parse().map_err(|_| format!("{text} is no number"))?;
        Ok(Exact(BigRational::from(BigInt::from(10)).pow(i32::from(exponent) - decimals.len() as i32) * digits))
    }

    fn float(&self) -> f64 {
        match self {
            Exact(value) => value.to_f64().unwrap_or(f64::NAN),
            Near(value) => *value,
        }
    }

    /// Good to a float's last digits, even near 1 and beyond a float's range.
    fn ln(&self) -> f64 {
        match self {
            Exact(value) if (0.5..2.0).contains(&self.float()) => Exact(value - BigInt::one()).float().ln_1p(),
            Exact(value) if value.is_positive() && !self.float().is_normal() => {
                let shift = value.numer().bits() as i32 - value.denom().bits() as i32;
                Exact(value / BigRational::from(BigInt::from(2)).pow(shift)).float().ln() + f64::from(shift) * LN_2
            }
            _ if self.float() > 0.0 => self.float().ln(),
            _ => f64::NAN,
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
            (_, Exact(divisor)) if sign == "/" && divisor.is_zero() => Err("that divides by zero".into()),
            (_, Near(0.0)) if sign == "/" => Err("that divides by zero".into()),
            (Exact(one), Exact(other)) if bits(&one) + bits(&other) > 2 * MAX_BITS => Err(TOO_LARGE.into()),
            (Exact(one), Exact(other)) => Ok(Exact(apply(one, sign, other))),
            (one, other)
                if [&one, &other]
                    .iter()
                    .any(|side| matches!(side, Exact(value) if !value.is_zero()) && !side.float().is_normal()) =>
            {
                Err(TOO_LARGE.into())
            }
            (one, other) => near(apply(one.float(), sign, other.float())),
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
            let degree =
                exponent.denom().to_u32().filter(|degree| *degree == 1 || base.is_positive() && *degree <= 1000);
            let root = degree.map(|degree| {
                (BigRational::new_raw(base.numer().nth_root(degree), base.denom().nth_root(degree)), degree)
            });
            if let (Some((root, degree)), Some(times)) = (root, exponent.numer().to_i32())
                && (bits(&root) - 1).saturating_mul(times.unsigned_abs().into()) <= MAX_BITS
                && Pow::pow(&root, degree) == *base
            {
                return Ok(Exact(root.pow(times)));
            }
        }
        match &exponent {
            _ if self.float().is_sign_positive() && !self.ln().is_nan() => near((self.ln() * exponent.float()).exp()),
            Exact(times) if times.is_integer() && self.float().is_sign_negative() => {
                let sign = if times.numer().bit(0) { -1.0 } else { 1.0 };
                near(sign * self.apply("abs")?.power(exponent)?.float())
            }
            _ => near(self.float().powf(exponent.float())),
        }
    }

    pub(super) fn factorial(self) -> Result<Self, String> {
        match self {
            Exact(value) if value.is_integer() && !value.is_negative() => Ok(Self::whole(
                (1..=value.to_u32().filter(|last| *last <= 9000).ok_or(TOO_LARGE)?)
                    .map(BigInt::from)
                    .product::<BigInt>(),
            )),
            _ => Err("`!` takes a whole number, 0 or more".into()),
        }
    }

    pub(super) fn apply(self, function: &str) -> Result<Self, String> {
        let float = self.float();
        match (function, &self) {
            ("abs", Exact(value)) => Ok(Exact(value.abs())),
            ("floor", Exact(value)) => Ok(Exact(value.floor())),
            ("ceil", Exact(value)) => Ok(Exact(value.ceil())),
            ("round", Exact(value)) => Ok(Exact(value.round())),
            ("floor" | "ceil" | "round", _) => {
                let shifted = float + if function == "round" { 0.5 } else { 0.0 };
                if (shifted - shifted.round()).abs() <= float.abs().max(1.0) * 1e-12 {
                    return Err(format!(
                        "what {function} is given is approximate, and so near an edge that it could go either way"
                    ));
                }
                Ok(Self::whole(shifted.floor() as i64 + i64::from(function == "ceil")))
            }
            ("sqrt", _) => self.power(Exact(BigRational::new(1.into(), 2.into()))),
            ("log2" | "log10", _) => {
                let (base, value) = if function == "log2" { (2, self.ln() / LN_2) } else { (10, self.ln() / LN_10) };
                let whole = Self::whole(value.round() as i32);
                let is_power = matches!((&self, Self::whole(base).power(whole.clone())), (Exact(own), Ok(Exact(power))) if *own == power);
                if is_power { Ok(whole) } else { near(value) }
            }
            ("sin" | "cos" | "tan", _) if float.abs() > 1e4 => {
                Err("the angle is too large to be known well; take whole turns off it".into())
            }
            ("tan", _) if float.cos().abs() < 1e-12 => near(f64::NAN),
            ("ln", _) => near(self.ln()),
            ("abs", _) => near(float.abs()),
            ("exp", _) => near(float.exp()),
            ("sin", _) => near(float.sin()),
            ("cos", _) => near(float.cos()),
            ("tan", _) => near(float.tan()),
            ("asin", _) => near(float.asin()),
            ("acos", _) => near(float.acos()),
            ("atan", _) => near(float.atan()),
            _ => Err(format!("there is no function {function:.40}; the tool's description lists them")),
        }
    }

    /// In decimals, and exactly if that is known and is not too long. The two are equal where the decimals end.
    pub(super) fn spell(self) -> Result<(String, Option<String>), String> {
        let rounded = |value: f64| {
            let value: f64 = format!("{value:.11e}").parse().unwrap_or(value);
            if value == 0.0 || (1e-6..1e12).contains(&value.abs()) {
                (value + 0.0).to_string()
            } else {
                format!("{value:e}")
            }
        };
        let Exact(value) = &self else { return Ok((rounded(self.float()), None)) };
        let places = value.denom().bits() as usize;
        let shifted = value.numer().abs() * BigInt::from(10).pow(places);
        let decimals = (&shifted % value.denom()).is_zero().then(|| {
            let digits = (shifted / value.denom()).to_string();
            let digits = "0".repeat((places + 1).saturating_sub(digits.len())) + &digits;
            let (whole, rest) = digits.split_at(digits.len() - places);
            format!("{}{whole}.{}", if value.is_negative() { "-" } else { "" }, rest.trim_end_matches('0'))
                .trim_end_matches('.')
                .to_owned()
        });
        let fits = |text: &String| text.len() <= MAX_DIGITS;
        match decimals.filter(fits) {
            Some(decimals) => Ok((decimals.clone(), Some(decimals))),
            None if self.float().is_normal() => Ok((rounded(self.float()), Some(value.to_string()).filter(fits))),
            None => Err(TOO_LARGE.into()),
        }
    }
}
