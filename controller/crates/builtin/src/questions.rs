//! `ask_user`. The call waits in the approval queue, and its permit carries the user's answers.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, names};
use sandboxd_proto::{Reason, Result, controller::Question};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_QUESTIONS: usize = 10;
const MAX_CHOICES: usize = 20;
const MAX_TEXT_BYTES: usize = 2000;

pub(crate) struct AskUser;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// Up to 10 questions. Each has `question`, and optionally `choices` and `multiple`.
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

impl Field {
    fn is_valid(&self) -> bool {
        let choices = self.choices.as_deref().unwrap_or_default();
        if !is_valid_text(&self.question) || choices.len() > MAX_CHOICES {
            return false;
        }
        for (index, choice) in choices.iter().enumerate() {
            if !is_valid_text(choice) || choices[..index].contains(choice) {
                return false;
            }
        }
        let needs_choices = self.multiple == Some(true);
        !needs_choices || !choices.is_empty()
    }
}

fn is_valid_text(text: &str) -> bool {
    !text.trim().is_empty() && text.len() <= MAX_TEXT_BYTES
}

impl Tool for AskUser {
    type Input = Input;
    type Plan = Vec<Question>;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Shows the user a form and waits for the answers. Use it when you cannot continue without \
            a decision or fact from the user. Ask all questions in one call. Never ask for a password or key.";
        ToolMetadata {
            requires_approval: true,
            ..ToolMetadata::new(names::ASK_USER, description, Safety::Read)
        }
    }

    fn intent(&self, Input { questions }: &Input, _: &Spec) -> Result<Intent> {
        if !(1..=MAX_QUESTIONS).contains(&questions.len()) {
            return Err(Reason::InvalidInput
                .because("there is no question, or there are too many")
                .hint("ask 1 to 10"));
        }
        if let Some(index) = questions.iter().position(|field| !field.is_valid()) {
            return Err(Reason::InvalidInput.because(format!("questions[{index}] cannot be shown")).hint(
                "give it text of up to 2,000 bytes, and up to 20 choices that differ; `multiple` needs choices",
            ));
        }
        let texts: Vec<_> = questions
            .iter()
            .map(|field| field.question.as_str())
            .collect();
        Ok(Intent::bare(Effect::Read, texts.join(" ")))
    }

    async fn prepare(
        &self,
        input: Input,
        _: &mut Intent,
        context: &Context,
    ) -> Result<Vec<Question>> {
        let redactor = context.secrets.redactor();
        let redact = |text: &String| redactor.text(text.trim()).into_owned();
        let question = |field: &Field| Question {
            text: redact(&field.question),
            choices: field.choices.iter().flatten().map(redact).collect(),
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
        let mut answers = Vec::new();
        for (question, reply) in permit.plan().iter().zip(permit.replies()) {
            let answer = if question.multiple {
                json!(reply.values)
            } else {
                json!(reply.values.concat())
            };
            output.push(&format!("{}\nThe user answered: {answer}\n", question.text));
            answers.push(json!({"question": question.text, "answer": answer}));
        }
        Ok(ToolOutcome::new("answered", json!({"answers": answers})))
    }
}
