//! `calculate` and `unit_convert`. An expression can loop or recurse, so it is worked out in a process apart.

use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::arithmetic::{self, APPROXIMATE};
use crate::{
    apart::{Worker, enlist},
    policy::{Effect, Intent, Permit},
    sandbox::Spec,
    tool::{Context, Done, Output, Safety, Tool, plan_is_input},
};

const MAX_EXPRESSION: usize = 2000;
const MAX_RESULT: usize = 10_000;

/// Works out each of some expressions.
static CALCULATOR: Worker<Vec<String>, Vec<Result<String, String>>> = Worker {
    name: "calculator",
    cpu_seconds: 1,
    work: |expressions, _| expressions.iter().map(|expression| arithmetic::evaluate(expression)).collect(),
};
enlist!(CALCULATOR);

async fn work_out<const N: usize>(expressions: [String; N]) -> Result<[Result<String, String>; N]> {
    let results = CALCULATOR
        .ask(expressions.into(), Vec::new())
        .await?
        .filter(|all| all.iter().flatten().all(|one| one.len() <= MAX_RESULT));
    results.and_then(|all| all.try_into().ok()).ok_or_else(too_large)
}

fn too_large() -> Failure {
    Reason::LimitExceeded
        .because("that takes more than a second, or its result has more than 10,000 digits")
        .hint("use smaller numbers, or work with logarithms")
}

pub(crate) struct Calculate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CalculateInput {
    /// Such as (1.1 + 2/3) * 2^70, 15% of 80, 17 mod 5, 20!, or sqrt(2) * ln(10). It holds no comma.
    expression: String,
}

impl Tool for Calculate {
    const NAME: &str = "calculate";
    const DESCRIPTION: &str = "Works out arithmetic exactly, with whole numbers and fractions of any size. Use it in place \
        of doing sums yourself. It has + - * / ^ mod !, pi, e, and sqrt, abs, round, floor, ceil, exp, ln, log2, log10, sin, \
        cos and tan, in radians. A result that had to be rounded starts with `approx.`.";
    const SAFETY: Safety = Safety::Read;

    type Input = CalculateInput;
    plan_is_input!();

    fn intent(CalculateInput { expression }: &CalculateInput, _: &Spec) -> Result<Intent> {
        let is_log =
            |(start, _): (usize, &str)| !expression[start + 3..].starts_with(|next: char| next.is_ascii_digit());
        let (problem, hint) = match expression.trim() {
            "" => ("is empty", "give one, such as 2^10"),
            _ if expression.len() > MAX_EXPRESSION => ("is longer than 2,000 bytes", "work it out in parts"),
            _ if expression.contains(',') => (
                "holds a comma, which could be read in several ways",
                "write 1234.5; a function takes one argument, so round to 2 places with round(x * 100) / 100",
            ),
            _ if expression.match_indices("log").any(is_log) => {
                ("has log, whose base is unclear", "write ln, log10 or log2")
            }
            _ if expression.contains(['#', ';', '\n', '"', '\'', '@', '\\', ':']) || expression.contains("//") => {
                ("holds a sign that is not arithmetic", "give one plain expression; for a // b write floor(a / b)")
            }
            _ => return Ok(Intent::bare(Effect::Read, expression)),
        };
        Err(Reason::InvalidInput.because(format!("the expression {problem}")).hint(hint))
    }

    async fn run(&self, permit: Permit<CalculateInput>, _: &Context, output: &mut Output) -> Result<Done> {
        let expression = permit.into_plan().expression;
        let [plain, exact, rounded] =
            work_out([expression.clone(), format!("({expression}) to exact"), format!("({expression}) to 15 sf")])
                .await?;
        let plain = plain.map_err(|problem| match problem {
            _ if problem.contains("too large") => too_large(),
            _ => {
                Reason::InvalidInput.because(format!("cannot work that out: {problem}")).hint("correct the expression")
            }
        })?;
        let (result, exact) = match plain.starts_with(APPROXIMATE) {
            true => (rounded.unwrap_or(plain), exact.ok().filter(|exact| !exact.starts_with(APPROXIMATE))),
            false => (plain.clone(), Some(plain)),
        };
        output.push(&match exact.as_ref().filter(|exact| **exact != result) {
            Some(exact) => format!("{result}, and exactly {exact}"),
            None => result.clone(),
        });
        Ok(Done::new(&result, json!({"result": result.trim_start_matches(APPROXIMATE), "exact": exact})))
    }
}

pub(crate) struct UnitConvert;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConvertInput {
    /// The amount.
    value: f64,
    /// Its unit, such as km, lb, celsius, km/h, m^2, kWh or MiB. Case matters: MB is not Mb.
    from_unit: String,
    /// The unit to give it in.
    to_unit: String,
}

impl Tool for UnitConvert {
    const NAME: &str = "unit_convert";
    const DESCRIPTION: &str = "Converts an amount between units of length, area, volume, mass, time, speed, temperature, \
        energy, pressure, data and more. Gallons, cups and ounces are American. It has no currencies.";
    const SAFETY: Safety = Safety::Read;

    type Input = ConvertInput;
    plan_is_input!();

    fn intent(ConvertInput { value, from_unit, to_unit }: &ConvertInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, format!("{value} {} to {}", unit(from_unit)?, unit(to_unit)?)))
    }

    async fn run(&self, permit: Permit<ConvertInput>, _: &Context, output: &mut Output) -> Result<Done> {
        let ConvertInput { value, from_unit, to_unit } = permit.into_plan();
        let (from, to) = (unit(&from_unit)?, unit(&to_unit)?);
        let [converted, known_from, known_to] =
            work_out([format!("({value}) ({from}) to ({to}) to 15 sf"), format!("1 ({from})"), format!("1 ({to})")])
                .await?;
        // A word such as `hex` or `pi` can follow `to`, and is no unit.
        let is_unit = |one: &Result<String, String>| {
            one.as_ref().is_ok_and(|text| {
                text.starts_with('1') && !text[1..].starts_with(|next: char| next.is_ascii_digit()) && text.len() > 1
            })
        };
        if let Some((name, _)) =
            [(&from_unit, known_from), (&to_unit, known_to)].into_iter().find(|(_, one)| !is_unit(one))
        {
            return Err(unknown(name));
        }
        let wrong = |problem| {
            Reason::InvalidInput
                .because(format!("cannot convert {from_unit} to {to_unit}: {problem}"))
                .hint("give two units of one kind")
        };
        let converted = converted.map_err(wrong)?;
        let digits = converted
            .trim_start_matches(APPROXIMATE)
            .split(|sign: char| !sign.is_ascii_digit() && !"-.".contains(sign))
            .next()
            .unwrap_or_default();
        let result: f64 = digits.parse().map_err(|_| wrong("the result is no number".into()))?;
        output.push(&format!(
            "{value} {from_unit} {} {digits} {to_unit}",
            if converted.starts_with(APPROXIMATE) { "≈" } else { "=" }
        ));
        Ok(Done::new(digits, json!({"result": result, "unit": to_unit})))
    }
}

/// As the library spells it.
fn unit(given: &str) -> Result<String> {
    let is_plain = |sign: char| sign.is_alphanumeric() || " /*^_-°%".contains(sign);
    let is_amount = given.trim().starts_with(|first: char| first.is_ascii_digit() || first == '-');
    if given.trim().is_empty() || given.len() > 60 || is_amount || !given.chars().all(is_plain) {
        return Err(unknown(given));
    }
    // The library would take `mb` for a millibit.
    if ["kb", "mb", "gb", "tb", "pb"].contains(&given.split('/').next().unwrap_or_default().trim()) {
        return Err(Reason::InvalidInput
            .because(format!("{given} could be bits or bytes"))
            .hint("write MB for megabytes, and Mb for megabits"));
    }
    let spelt = match given.trim() {
        "c" => "celsius",
        "f" => "fahrenheit",
        "k" => "kelvin",
        "in" => "inch",
        "m2" | "m3" | "cm2" | "cm3" | "km2" | "ft2" | "ft3" | "in2" | "in3" => {
            return unit(&given.replace('2', "^2").replace('3', "^3"));
        }
        "fl oz" | "fl_oz" => "floz",
        other => other.trim_start_matches("degrees ").trim_start_matches("degree "),
    };
    let joined = ["nautical mile", "fluid ounce", "light year", "metric ton", "short ton", "long ton"]
        .iter()
        .any(|name| spelt.starts_with(name));
    Ok(if joined { spelt.replacen(' ', "_", 1) } else { spelt.replace("sq ", "square ").replace("in^", "inch^") })
}

fn unknown(name: &str) -> Failure {
    Reason::InvalidInput
        .because(format!("there is no unit {:?}", format!("{name:.60}")))
        .hint("give a symbol or a name, such as km, miles, celsius or km/h")
}
