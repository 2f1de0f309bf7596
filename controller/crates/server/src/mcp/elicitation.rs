//! Presents approvals and the questions of `ask_user` as MCP elicitation forms, and submits the user's answers.

use rmcp::model::{ElicitRequestParams, ElicitResult, ElicitationAction, ElicitationSchema};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, DecideRequest, Question, Reply},
};
use serde_json::{Map, Value, json};

use super::Context;
use crate::client::{
    Client,
    text::{self, Colours},
};

/// A client would truncate a longer message, and its user would approve something that they had not seen.
const MAX_MESSAGE: usize = 16 << 10;

/// The choices of the field `remember`.
const ONCE: &str = "once";
const EXACT: &str = "always";
const PREFIX: &str = "always with any arguments";

/// Returns the form to show, or `None` if this client's user cannot be asked.
pub(super) fn form(
    approval: &Approval,
    client: &Client,
    context: &Context,
) -> Option<ElicitRequestParams> {
    let capability = context.client_capabilities()?.elicitation?;
    // A client that declares neither mode supports forms.
    let supports_forms = capability.form.is_some() || capability.url.is_none();
    if !supports_forms || !approval.client_may_decide {
        return None;
    }
    let (message, requested_schema) = if approval.questions.is_empty() {
        let mut message = text::format_approval(approval, Colours::Off);
        if approval.has_patch {
            message += &format!(
                "\nTo read the patch, run `sandboxctl approvals {} --patch`.",
                approval.call_id
            );
        }
        // A rule outlasts the call and the token, so only an operator may add one.
        let may_add_rules = client.status.role == "operator";
        (message, approval_schema(approval, may_add_rules)?)
    } else {
        let message = format!("The agent in sandbox {} asks:", approval.sandbox_name);
        (message, questions_schema(&approval.questions)?)
    };
    if message.len() > MAX_MESSAGE {
        return None;
    }
    Some(ElicitRequestParams::FormElicitationParams {
        meta: None,
        message,
        requested_schema,
    })
}

/// The form has a required field because some clients accept a form without fields automatically.
fn approval_schema(approval: &Approval, may_add_rules: bool) -> Option<ElicitationSchema> {
    let mut fields = json!({
        "approve": {"type": "boolean", "title": "Allow this call"},
        "reason": {"type": "string", "title": "Reason for denying (sent to the model)"},
    });
    let mut choices = vec![ONCE];
    let mut description = format!("{ONCE}: only this call.");
    for (choice, rules) in [
        (EXACT, &approval.narrowest_rules),
        (PREFIX, &approval.prefix_rules),
    ] {
        if let Some(rules) = text::format_rules(rules) {
            choices.push(choice);
            description += &format!(" {choice}: also {rules}.");
        }
    }
    if may_add_rules && choices.len() > 1 {
        fields["remember"] = json!({
            "type": "string",
            "title": "Allow from now on",
            "description": description,
            "enum": choices,
            "default": ONCE,
        });
    }
    serde_json::from_value(json!({"type": "object", "required": ["approve"], "properties": fields}))
        .ok()
}

fn questions_schema(questions: &[Question]) -> Option<ElicitationSchema> {
    let mut fields = Map::new();
    for (index, question) in questions.iter().enumerate() {
        fields.insert(field_name(index), field_schema(question));
    }
    let required = Vec::from_iter(fields.keys());
    let schema = json!({"type": "object", "required": required, "properties": fields});
    serde_json::from_value(schema).ok()
}

/// The number is zero-padded because a client may sort the fields by name.
fn field_name(index: usize) -> String {
    format!("q{:02}", index + 1)
}

fn field_schema(question: &Question) -> Value {
    let title = text::sanitize(&question.text);
    let choices = &question.choices;
    if choices.is_empty() {
        json!({"type": "string", "title": title})
    } else if question.multiple {
        json!({"type": "array", "title": title, "items": {"type": "string", "enum": choices}})
    } else {
        json!({"type": "string", "title": title, "enum": choices})
    }
}

/// Sends the user's answer to the controller. A dismissed form is no answer, so the call keeps waiting for an operator.
pub(super) async fn submit(
    client: &Client,
    approval: Approval,
    answer: ElicitResult,
) -> Result<()> {
    let fields = answer.content.unwrap_or_default();
    let approve = match answer.action {
        ElicitationAction::Accept => !approval.questions.is_empty() || fields["approve"] == true,
        ElicitationAction::Decline => false,
        _ => return Ok(()),
    };
    let reason = fields["reason"].as_str().filter(|text| !text.is_empty());
    let replies = (0..approval.questions.len()).map(|index| to_reply(&fields[field_name(index)]));
    let request = DecideRequest {
        call_id: approval.call_id,
        approve,
        reason: reason.map(str::to_owned),
        replies: replies.collect(),
        always: fields["remember"] == EXACT || fields["remember"] == PREFIX,
        prefix: fields["remember"] == PREFIX,
        by_client: true,
    };
    let Err(status) = client.approvals().decide(request).await else {
        return Ok(());
    };
    let failure = Failure::from(status);
    match failure.reason {
        // An operator decided first.
        Reason::NotFound => Ok(()),
        // The answers do not fit the questions, so the call keeps waiting.
        Reason::InvalidInput => Ok(()),
        _ => Err(failure),
    }
}

/// Converts the value of a field, which is a string or an array of strings.
fn to_reply(field: &Value) -> Reply {
    let items = match field {
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    let values = items.iter().filter_map(Value::as_str).map(str::to_owned);
    Reply {
        values: values.collect(),
    }
}
