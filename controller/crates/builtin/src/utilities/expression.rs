//! Reads arithmetic as Python does, but with `^` for a power. What people read in two ways is refused.
//!
//! An error is the problem, and perhaps `; ` and what to write.

use std::{f64::consts, sync::LazyLock};

use regex::Regex;

use super::{estimate::Estimate, number::Number};

const MAX_DEPTH: usize = 100;
/// A `%` that touches its number and nothing after it is a percent sign.
#[allow(clippy::unwrap_used, reason = "the pattern is fixed")]
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?:%(?:\s|$|\)))?|[a-zA-Z][a-zA-Z0-9]*|\*\*|//|!!|\S")
        .unwrap()
});

struct Reader<'a> {
    /// The last comes first.
    tokens: Vec<&'a str>,
    depth: usize,
}

pub(super) fn evaluate(text: &str) -> Result<Number, String> {
    let mut reader = Reader {
        tokens: TOKEN
            .find_iter(text)
            .map(|token| token.as_str().trim())
            .collect(),
        depth: 0,
    };
    reader.tokens.reverse();
    let value = reader.sum()?;
    reader
        .tokens
        .pop()
        .map_or(Ok(value), |token| Err(misplaced(token)))
}

fn misplaced(token: &str) -> String {
    match token {
        "," => {
            "a comma could be read in several ways; write 1234.5, and to round to 2 places round(x * 100) / 100".into()
        }
        _ if token.starts_with(|first: char| first.is_alphanumeric() || first == '(') => {
            format!("`{token:.40}` follows a value; put `*` or another sign between them")
        }
        _ => format!("`{token}` has no meaning there"),
    }
}

impl<'a> Reader<'a> {
    fn take(&mut self, any: &[&str]) -> Option<&'a str> {
        self.tokens.pop_if(|token| any.contains(token))
    }

    fn sum(&mut self) -> Result<Number, String> {
        let mut value = self.product()?;
        while let Some(sign) = self.take(&["+", "-", "−"]) {
            value = value.combine(if sign == "+" { "+" } else { "-" }, self.product()?)?;
        }
        Ok(value)
    }

    fn product(&mut self) -> Result<Number, String> {
        let mut value = self.signed()?;
        while let Some(sign) = self.take(&["*", "×", "/", "÷", "//", "%", "mod"]) {
            let other = self.signed()?;
            let quotient = || value.clone().combine("/", other.clone());
            value = match sign {
                "*" | "×" => value.combine("*", other)?,
                "/" | "÷" => quotient()?,
                "//" => quotient()?.apply("floor")?,
                _ => value
                    .clone()
                    .combine("-", quotient()?.apply("floor")?.combine("*", other)?)?,
            };
        }
        Ok(value)
    }

    fn signed(&mut self) -> Result<Number, String> {
        self.depth += 1;
        let value = match self.take(&["+", "-", "−"]) {
            _ if self.depth > MAX_DEPTH => {
                Err("the expression is nested more than 100 deep; work it out in parts".into())
            }
            Some("+") => self.signed(),
            Some(_) => Number::whole(0).combine("-", self.signed()?),
            None => self.power(),
        };
        self.depth -= 1;
        value
    }

    fn power(&mut self) -> Result<Number, String> {
        let mut value = self.atom()?;
        if self.take(&["!"]).is_some() {
            value = value.factorial()?;
        }
        if self.take(&["^", "**"]).is_some() {
            value.power(self.signed()?)
        } else {
            Ok(value)
        }
    }

    fn atom(&mut self) -> Result<Number, String> {
        match self
            .tokens
            .pop()
            .ok_or("the expression ends where a value must come; give one, such as 2^10")?
        {
            "(" => self.rest_of_brackets(),
            "pi" | "π" => Ok(Number::Near(Estimate::rounded(consts::PI))),
            "e" => Ok(Number::Near(Estimate::rounded(consts::E))),
            "log" => Err("the base of log is unclear; write ln, log10 or log2".into()),
            percent if percent.len() > 1 && percent.contains('%') => {
                self.take(&["of"]).ok_or(
                    "a percentage could be of several things; write 15% of 80, or 80 * 0.15",
                )?;
                Number::parse(percent.trim_end_matches(['%', ')']))?
                    .combine("/", Number::whole(100))?
                    .combine("*", self.signed()?)
            }
            digits
                if digits.starts_with(|first: char| first.is_ascii_digit())
                    || digits.len() > 1 && digits.starts_with('.') =>
            {
                Number::parse(digits)
            }
            name if name.starts_with(|first: char| first.is_ascii_alphabetic()) => {
                self.take(&["("]).ok_or(format!(
                    "`{name:.40}` is no constant; write pi or e, or a function with brackets"
                ))?;
                self.rest_of_brackets()?.apply(name)
            }
            other => Err(misplaced(other)),
        }
    }

    fn rest_of_brackets(&mut self) -> Result<Number, String> {
        let value = self.sum()?;
        match self.tokens.pop() {
            Some(")") => Ok(value),
            other => Err(other.map_or("a bracket is not closed".into(), misplaced)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_and_rounding_agree_with_whole_numbers() {
        let mut random = sandboxd_fuzz::Random(1);
        for _ in 0..500 {
            let scale = 10_i128.pow(random.below(28) as u32);
            let (a, b) = (
                (random.below(2001) as i128 - 1000) * scale + 1,
                random.below(40) as i128 + 1,
            );
            for (text, value) in [
                (format!("{a} // {b}"), a.div_euclid(b)),
                (format!("{a} % {b}"), a.rem_euclid(b)),
                (format!("{a} mod -{b}"), -(-a).rem_euclid(b)),
                (format!("ceil({a} / {b})"), -(-a).div_euclid(b)),
                (
                    format!("round({a} / {b})"),
                    (2 * a.abs() + b) / (2 * b) * a.signum(),
                ),
                (format!("sqrt(({a} / {b})^2) * {b}"), a.abs()),
            ] {
                assert_eq!(
                    evaluate(&text).unwrap().spell().unwrap().1,
                    Some(value.to_string()),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn any_run_of_tokens_gives_a_number_or_an_error() {
        let (mut random, mut numbers) = (sandboxd_fuzz::Random(1), 0);
        let tokens = Vec::from_iter(
            "0 1 -2 0.5 1e308 1e-400 7 ( ) + - * / // ^ ! % of mod pi ln( sqrt( floor( tan( exp( log2( . é".split(' '),
        );
        for _ in 0..20_000 {
            let text = Vec::from_iter(
                (0..=random.below(7)).map(|_| tokens[random.below(tokens.len() as u64) as usize]),
            )
            .join(" ");
            if let Ok((decimals, _)) = evaluate(&text).and_then(Number::spell) {
                assert!(
                    decimals.parse::<f64>().is_ok_and(|value| !value.is_nan())
                        && !decimals.contains("inf"),
                    "{text} = {decimals}"
                );
                numbers += 1;
            }
        }
        assert!(numbers > 500);
    }
}
