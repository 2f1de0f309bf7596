//! `calculate`. Arithmetic on huge numbers is slow, so it runs in a worker process with a CPU limit.

use sandboxctl_host::worker::{Worker, register_worker};
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{error::EvalError, expression, number::Formatted};

const MAX_EXPRESSION_BYTES: usize = 2000;

static CALCULATOR: Worker<String, Result<Formatted, EvalError>> = Worker {
    name: "calculator",
    cpu_seconds: 1,
    work: |text, _| expression::evaluate(&text)?.format(),
};
register_worker!(CALCULATOR);

pub(crate) struct Calculate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// For example (1.1 + 2/3) * 2^70, 15% of 80, 17 mod 5, 20! or sqrt(2) * ln(10). Write every `*`, and use no commas.
    expression: String,
}

impl Tool for Calculate {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Evaluates arithmetic exactly, with integers and fractions of up to 10,000 digits. Use it \
            instead of calculating yourself. Supports + - * / // ^ mod !, pi, e, sqrt, abs, round, floor, ceil, exp, \
            ln, log2, log10, sin, cos, tan, asin, acos and atan. Angles are in radians. A rounded result starts with \
            `approx.`.";
        ToolMetadata::new("calculate", description, Safety::Read)
    }

    fn intent(&self, Input { expression }: &Input, _: &Spec) -> Result<Intent> {
        if expression.len() > MAX_EXPRESSION_BYTES {
            return Err(Reason::InvalidInput
                .because("the expression is longer than 2,000 bytes")
                .hint("work it out in parts"));
        }
        Ok(Intent::bare(Effect::Read, expression))
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let expression = permit.into_plan().expression;
        // No answer means that the worker was killed, normally for exceeding a limit.
        let answer = CALCULATOR.run(expression, Vec::new()).await?;
        let answer = answer.unwrap_or(Err(EvalError::TooLarge));
        let Formatted {
            decimal: result,
            exact,
        } = answer.map_err(EvalError::into_failure)?;
        output.push(&match &exact {
            Some(exact) if *exact == result => result.clone(),
            Some(exact) => format!("approx. {result}, and exactly {exact}"),
            None => format!("approx. {result}"),
        });
        Ok(ToolOutcome::new(
            &result,
            json!({"result": result, "exact": exact}),
        ))
    }
}
