//! `ask_user`. It waits among the approvals, and its permit brings the answers.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, names};
use sandboxd_proto::{Reason, Result, controller::Question};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_QUESTIONS: usize = 10;
const MAX_CHOICES: usize = 20;
const MAX_TEXT: usize = 2000;

pub(crate) struct AskUser;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Up to 10. Each has `question`, and perhaps `choices` and `multiple`.
    questions: Vec<Field>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Field {
    /// What to ask.
    question: String,
    /// Up to 20 answers to pick from. Without them, the answer is free text.
    #[serde(default, alias = "options")]
    choices: Option<Vec<String>>,
    /// Lets the user pick any number of the choices.
    #[serde(default)]
    multiple: Option<bool>,
}

impl Tool for AskUser {
    type Input = Input;
    type Plan = Vec<Question>;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Shows the user a form, and waits for their answers. Use it when you cannot go on without a \
            choice or a fact that only they have, and ask all at once. Never ask for a password or a key.";
        ToolMetadata {
            requires_approval: true,
            ..ToolMetadata::new(names::ASK_USER, description, Safety::Read)
        }
    }

    fn intent(&self, Input { questions }: &Input, _: &Spec) -> Result<Intent> {
        let is_fit = |text: &String| !text.trim().is_empty() && text.len() <= MAX_TEXT;
        let is_wrong = |Field {
                            question,
                            choices,
                            multiple,
                        }: &Field| {
            let choices = choices.as_deref().unwrap_or_default();
            let are_distinct = || {
                choices
                    .iter()
                    .enumerate()
                    .all(|(place, choice)| !choices[..place].contains(choice))
            };
            !is_fit(question)
                || choices.len() > MAX_CHOICES
                || !choices.iter().all(is_fit)
                || !are_distinct()
                || *multiple == Some(true) && choices.is_empty()
        };
        if !(1..=MAX_QUESTIONS).contains(&questions.len()) {
            return Err(Reason::InvalidInput
                .because("there is no question, or there are too many")
                .hint("ask 1 to 10"));
        }
        if let Some(place) = questions.iter().position(is_wrong) {
            return Err(Reason::InvalidInput.because(format!("questions[{place}] cannot be shown")).hint(
                "give it text of up to 2,000 bytes, and up to 20 choices that differ; `multiple` needs choices",
            ));
        }
        Ok(Intent::bare(
            Effect::Read,
            Vec::from_iter(questions.iter().map(|field| field.question.as_str())).join(" "),
        ))
    }

    async fn prepare(
        &self,
        input: Input,
        _: &mut Intent,
        context: &Context,
    ) -> Result<Vec<Question>> {
        let redactor = context.secrets.redactor();
        let clean = |text: &String| redactor.text(text.trim()).into_owned();
        let question = |field: &Field| Question {
            text: clean(&field.question),
            choices: field.choices.iter().flatten().map(clean).collect(),
            multiple: field.multiple.unwrap_or_default(),
        };
        Ok(input.questions.iter().map(question).collect())
    }

    fn questions(&self, plan: &Vec<Question>) -> Vec<Question> {
        plan.clone()
    }

    async fn run(
        &self,
        permit: Permit<Vec<Question>>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let answers = permit
            .plan()
            .iter()
            .zip(permit.replies())
            .map(|(question, reply)| {
                let answer = if question.multiple {
                    json!(reply.values)
                } else {
                    json!(reply.values.concat())
                };
                output.push(&format!("{}\nThe user answered: {answer}\n", question.text));
                json!({"question": question.text, "answer": answer})
            });
        Ok(ToolOutcome::new(
            "answered",
            json!({"answers": Value::from_iter(answers)}),
        ))
    }
}
