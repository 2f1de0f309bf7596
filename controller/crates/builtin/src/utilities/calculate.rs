//! `calculate`. Long numbers take long, so it works in a process apart.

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

use super::{expression, number::TOO_LARGE};

const MAX_EXPRESSION: usize = 2000;

/// Gives the result in decimals, and exactly if that is known.
static CALCULATOR: Worker<String, Result<(String, Option<String>), String>> = Worker {
    name: "calculator",
    cpu_seconds: 1,
    work: |text, _| expression::evaluate(&text)?.spell(),
};
register_worker!(CALCULATOR);

pub(crate) struct Calculate;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Such as (1.1 + 2/3) * 2^70, 15% of 80, 17 mod 5, 20!, or sqrt(2) * ln(10). Write every `*`, and no comma.
    expression: String,
}

impl Tool for Calculate {
    type Input = Input;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Works out arithmetic exactly, with whole numbers and fractions of up to 10,000 digits. Use it in \
            place of doing sums yourself. It has + - * / // ^ mod !, pi, e, and sqrt, abs, round, floor, ceil, exp, ln, log2, log10, \
            sin, cos, tan, asin, acos and atan, in radians. A result that had to be rounded starts with `approx.`.";
        ToolMetadata::new("calculate", description, Safety::Read)
    }

    fn intent(&self, Input { expression }: &Input, _: &Spec) -> Result<Intent> {
        if expression.len() > MAX_EXPRESSION {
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
        let worked_out = CALCULATOR
            .ask(permit.into_plan().expression, Vec::new())
            .await?;
        let (result, exact) = worked_out
            .unwrap_or(Err(TOO_LARGE.into()))
            .map_err(|problem| match problem.split_once("; ") {
                _ if problem == TOO_LARGE => Reason::LimitExceeded
                    .because(problem)
                    .hint("use smaller numbers, or work with logarithms"),
                Some((problem, hint)) => Reason::InvalidInput.because(problem).hint(hint),
                None => Reason::InvalidInput
                    .because(problem)
                    .hint("correct the expression"),
            })?;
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
