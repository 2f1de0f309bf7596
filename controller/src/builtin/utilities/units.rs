//! `unit_convert`. fend can be made to loop, so it runs in a process apart.

use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use crate::{
    apart::{Worker, enlist},
    policy::{Effect, Intent, Permit},
    sandbox::Spec,
    tool::{Context, Done, Output, Safety, Tool, plan_is_input},
};

const APPROXIMATE: &str = "approx. ";

static CONVERTER: Worker<[String; 3], [Result<String, String>; 3]> = Worker {
    name: "converter",
    cpu_seconds: 1,
    work: |expressions, _| {
        expressions.map(|one| Ok(fend_core::evaluate(&one, &mut fend_core::Context::new())?.get_main_result().into()))
    },
};
enlist!(CONVERTER);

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
        let mut both = [unit(&from_unit)?, unit(&to_unit)?];
        // The library counts a turn as 2π, which is right beside radians and wrong beside hertz.
        if both.iter().any(|unit| unit.ends_with("Hz") || unit.ends_with("hertz")) {
            both = both.map(|unit| unit.replace("rpm", "minute^-1"));
        }
        let [from, to] = &both;
        let asked = [format!("({value}) ({from}) to ({to}) to 15 sf"), format!("1 ({from})"), format!("1 ({to})")];
        let [converted, known_from, known_to] =
            CONVERTER.ask(asked, Vec::new()).await?.ok_or_else(|| unknown(&from_unit))?;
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
        "Cal" => "kcal",
        "mcg" => "microgram",
        "ton" | "tons" => {
            return Err(Reason::InvalidInput
                .because("there are three kinds of ton")
                .hint("write tonne, short ton or long ton"));
        }
        raised if raised.contains(['²', '³']) => return unit(&raised.replace('²', "^2").replace('³', "^3")),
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
