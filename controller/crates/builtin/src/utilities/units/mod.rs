//! `unit_convert`.
//!
//! [`table`] defines the units, [`lookup`] finds what a word may stand for, and [`parse`] does so for a whole expression.
//! [`mod@convert`] answers only if all the readings that fit each other give the same result.

mod convert;
mod lookup;
mod parse;
mod table;
mod unit;

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Failure, Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use self::{
    convert::{Conversion, convert},
    unit::UnitError,
};

pub(crate) struct UnitConvert;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ConvertInput {
    /// The amount.
    value: f64,
    /// The value's unit, such as km, lb, celsius, km/h, m^2, kWh or MiB. Case matters: MB is not Mb.
    from_unit: String,
    /// The unit to convert to.
    to_unit: String,
}

impl Tool for UnitConvert {
    type Input = ConvertInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Converts an amount between units of length, area, volume, mass, time, speed, temperature, \
            energy, pressure, data and more. Gallons, cups and ounces are US units. Does not convert currencies.";
        ToolMetadata::new("unit_convert", description, Safety::Read)
    }

    fn intent(
        &self,
        ConvertInput {
            value,
            from_unit,
            to_unit,
        }: &ConvertInput,
        _: &Spec,
    ) -> Result<Intent> {
        Ok(Intent::bare(
            Effect::Read,
            format!("{value} {from_unit:.60} to {to_unit:.60}"),
        ))
    }

    async fn run(
        &self,
        permit: Permit<ConvertInput>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let ConvertInput {
            value,
            from_unit,
            to_unit,
        } = permit.into_plan();
        let from = from_unit.clone();
        let to = to_unit.clone();
        let Conversion {
            result,
            is_exact,
            notes,
        } = sandboxctl_host::blocking(move || Ok(convert(value, &from, &to)?)).await?;
        let sign = if is_exact { "=" } else { "≈" };
        output.push(&format!("{value} {from_unit} {sign} {result} {to_unit}"));
        for note in notes {
            output.note(format!("[{note}]"));
        }
        Ok(ToolOutcome::new(
            result.to_string(),
            json!({"result": result, "unit": to_unit}),
        ))
    }
}

impl From<UnitError> for Failure {
    fn from(UnitError { message, hint }: UnitError) -> Self {
        Reason::InvalidInput.because(message).hint(hint)
    }
}
