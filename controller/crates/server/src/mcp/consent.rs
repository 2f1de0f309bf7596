//! Approvals, and the questions of `ask_user`, as elicitations.

use rmcp::model::{ElicitRequestParams, ElicitResult, ElicitationAction, ElicitationSchema};
use sandboxd_proto::{
    Result,
    controller::{Approval, DecideRequest, Question, Reply},
};
use serde_json::{Map, Value, json};

use super::Context;
use crate::client::{Client, text};

/// A client would cut a longer one, and its user would approve what they had not seen.
const MAX_QUESTION: usize = 16 << 10;

/// The form to show, if this client's user can be asked.
pub(super) fn form(approval: &Approval, context: &Context) -> Option<ElicitRequestParams> {
    let ability = context.client_capabilities()?.elicitation?;
    let (message, fields) = if approval.questions.is_empty() {
        // Some clients accept a form with no field by themselves.
        let fields = ElicitationSchema::builder()
            .required_bool_with("approve", |field| field.title("Allow this call"))
            .optional_string_with("reason", |field| {
                field.title("If not, what to tell the model")
            });
        (text::question(approval), fields.build().ok()?)
    } else {
        let fields = Map::from_iter(
            named(&approval.questions).map(|(name, question)| (name, field(question))),
        );
        let schema = json!({"type": "object", "required": Vec::from_iter(fields.keys()), "properties": fields});
        (
            format!("The agent in sandbox {} asks:", approval.sandbox_name),
            serde_json::from_value(schema).ok()?,
        )
    };
    let can_show =
        (ability.form.is_some() || ability.url.is_none()) && message.len() <= MAX_QUESTION;
    (approval.client_may_decide && can_show).then_some(ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema: fields,
    })
}

/// A client may sort the fields by name.
fn named(questions: &[Question]) -> impl Iterator<Item = (String, &Question)> {
    (1..)
        .zip(questions)
        .map(|(number, question)| (format!("q{number:02}"), question))
}

fn field(
    Question {
        text,
        choices,
        multiple,
    }: &Question,
) -> Value {
    let (title, one) = (
        text::harmless(text),
        json!({"type": "string", "enum": choices}),
    );
    match (choices.is_empty(), multiple) {
        (true, _) => json!({"type": "string", "title": title}),
        (_, true) => json!({"type": "array", "title": title, "items": one}),
        (_, false) => json!({"type": "string", "title": title, "enum": choices}),
    }
}

/// A form that was dismissed is no answer, so the call goes on waiting for an operator.
pub(super) async fn pass_on(
    client: &Client,
    Approval {
        call_id, questions, ..
    }: Approval,
    answer: ElicitResult,
) -> Result<()> {
    let fields = answer.content.unwrap_or_default();
    let approve = match answer.action {
        ElicitationAction::Accept => !questions.is_empty() || fields["approve"] == true,
        ElicitationAction::Decline => false,
        _ => return Ok(()),
    };
    let reply = |(name, _): (String, _)| {
        let given = fields[&name]
            .as_array()
            .map_or(std::slice::from_ref(&fields[&name]), Vec::as_slice);
        Reply {
            values: given
                .iter()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
        }
    };
    let (reason, replies) = (
        fields["reason"]
            .as_str()
            .filter(|reason| !reason.is_empty())
            .map(str::to_owned),
        named(&questions).map(reply).collect(),
    );
    Ok(client
        .approvals()
        .decide(DecideRequest {
            call_id,
            approve,
            reason,
            replies,
            always: false,
            by_client: true,
        })
        .await
        .map(drop)?)
}
