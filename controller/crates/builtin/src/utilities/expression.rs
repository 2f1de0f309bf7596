//! A recursive descent evaluator for arithmetic. The syntax is Python's, with `^` for a power. Notation that people
//! read in more than one way is rejected.

use std::{f64::consts, sync::LazyLock};

use regex::Regex;

use super::{
    error::EvalError,
    estimate::Estimate,
    number::{Number, Operator},
};

const MAX_DEPTH: usize = 100;
/// Matches one token. A `%` directly after a number, and before a space, a `)` or the end, is part of that number.
#[allow(clippy::unwrap_used, reason = "the pattern is fixed")]
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?:%(?:\s|$|\)))?|[a-zA-Z][a-zA-Z0-9]*|\*\*|//|!!|\S")
        .unwrap()
});

struct Parser<'a> {
    /// The remaining tokens in reverse order, so that `pop` returns the next one.
    tokens: Vec<&'a str>,
    depth: usize,
}

pub(super) fn evaluate(text: &str) -> Result<Number, EvalError> {
    let mut parser = Parser {
        tokens: TOKEN
            .find_iter(text)
            .map(|token| token.as_str().trim())
            .collect(),
        depth: 0,
    };
    parser.tokens.reverse();
    let value = parser.sum()?;
    match parser.tokens.pop() {
        Some(token) => Err(unexpected_token(token)),
        None => Ok(value),
    }
}

fn unexpected_token(token: &str) -> EvalError {
    if token == "," {
        return EvalError::with_hint(
            "a comma could be read in several ways",
            "write 1234.5, and to round to 2 places round(x * 100) / 100",
        );
    }
    if token.starts_with(|first: char| first.is_alphanumeric() || first == '(') {
        return EvalError::with_hint(
            format!("`{token:.40}` follows a value"),
            "put `*` or another sign between them",
        );
    }
    EvalError::invalid(format!("`{token}` has no meaning there"))
}

fn is_number(token: &str) -> bool {
    token.starts_with(|first: char| first.is_ascii_digit())
        || (token.len() > 1 && token.starts_with('.'))
}

impl<'a> Parser<'a> {
    /// Consumes the next token if it is one of `any`.
    fn take(&mut self, any: &[&str]) -> Option<&'a str> {
        self.tokens.pop_if(|token| any.contains(token))
    }

    fn sum(&mut self) -> Result<Number, EvalError> {
        let mut value = self.product()?;
        while let Some(sign) = self.take(&["+", "-", "−"]) {
            let operator = if sign == "+" {
                Operator::Add
            } else {
                Operator::Subtract
            };
            value = value.combine(operator, self.product()?)?;
        }
        Ok(value)
    }

    fn product(&mut self) -> Result<Number, EvalError> {
        let mut value = self.signed()?;
        while let Some(sign) = self.take(&["*", "×", "/", "÷", "//", "%", "mod"]) {
            let other = self.signed()?;
            let quotient = || value.clone().combine(Operator::Divide, other.clone());
            value = match sign {
                "*" | "×" => value.combine(Operator::Multiply, other)?,
                "/" | "÷" => quotient()?,
                "//" => quotient()?.apply("floor")?,
                _ => {
                    let multiple = quotient()?
                        .apply("floor")?
                        .combine(Operator::Multiply, other)?;
                    value.combine(Operator::Subtract, multiple)?
                }
            };
        }
        Ok(value)
    }

    fn signed(&mut self) -> Result<Number, EvalError> {
        if self.depth >= MAX_DEPTH {
            return Err(EvalError::with_hint(
                "the expression is nested more than 100 deep",
                "work it out in parts",
            ));
        }
        self.depth += 1;
        let value = match self.take(&["+", "-", "−"]) {
            Some("+") => self.signed(),
            Some(_) => Number::integer(0).combine(Operator::Subtract, self.signed()?),
            None => self.power(),
        };
        self.depth -= 1;
        value
    }

    fn power(&mut self) -> Result<Number, EvalError> {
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

    fn atom(&mut self) -> Result<Number, EvalError> {
        let Some(token) = self.tokens.pop() else {
            return Err(EvalError::with_hint(
                "the expression ends where a value must come",
                "give one, such as 2^10",
            ));
        };
        match token {
            "(" => self.parenthesized(),
            "pi" | "π" => Ok(Number::Approximate(Estimate::rounded(consts::PI))),
            "e" => Ok(Number::Approximate(Estimate::rounded(consts::E))),
            "log" => Err(EvalError::with_hint(
                "the base of log is unclear",
                "write ln, log10 or log2",
            )),
            _ if token.len() > 1 && token.contains('%') => self.percentage(token),
            _ if is_number(token) => Number::parse(token),
            _ if token.starts_with(|first: char| first.is_ascii_alphabetic()) => {
                self.function_call(token)
            }
            _ => Err(unexpected_token(token)),
        }
    }

    /// Evaluates `15% of 80`, given its first token.
    fn percentage(&mut self, token: &str) -> Result<Number, EvalError> {
        if self.take(&["of"]).is_none() {
            return Err(EvalError::with_hint(
                "a percentage could be of several things",
                "write 15% of 80, or 80 * 0.15",
            ));
        }
        let percent = Number::parse(token.trim_end_matches(['%', ')']))?;
        let fraction = percent.combine(Operator::Divide, Number::integer(100))?;
        fraction.combine(Operator::Multiply, self.signed()?)
    }

    fn function_call(&mut self, name: &str) -> Result<Number, EvalError> {
        if self.take(&["("]).is_none() {
            return Err(EvalError::with_hint(
                format!("`{name:.40}` is not a constant"),
                "write pi or e, or a function with brackets",
            ));
        }
        self.parenthesized()?.apply(name)
    }

    fn parenthesized(&mut self) -> Result<Number, EvalError> {
        let value = self.sum()?;
        match self.tokens.pop() {
            Some(")") => Ok(value),
            Some(token) => Err(unexpected_token(token)),
            None => Err(EvalError::invalid("a bracket is not closed")),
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
            let a = (random.below(2001) as i128 - 1000) * scale + 1;
            let b = random.below(40) as i128 + 1;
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
                    evaluate(&text).unwrap().format().unwrap().exact,
                    Some(value.to_string()),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn any_run_of_tokens_gives_a_number_or_an_error() {
        let mut random = sandboxd_fuzz::Random(1);
        let mut numbers = 0;
        let tokens = Vec::from_iter(
            "0 1 -2 0.5 1e308 1e-400 7 ( ) + - * / // ^ ! % of mod pi ln( sqrt( floor( tan( exp( log2( . é".split(' '),
        );
        for _ in 0..20_000 {
            let text = Vec::from_iter(
                (0..=random.below(7)).map(|_| tokens[random.below(tokens.len() as u64) as usize]),
            )
            .join(" ");
            if let Ok(formatted) = evaluate(&text).and_then(Number::format) {
                let decimals = formatted.decimal;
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
