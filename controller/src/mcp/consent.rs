//! Approvals as elicitations.

use rmcp::model::{ElicitRequestParams, ElicitResult, ElicitationAction, ElicitationSchema};
use sandboxd_proto::{
    Result,
    controller::{Approval, DecideRequest},
};

use super::Context;
use crate::client::{Client, text};

/// A client would cut a longer one, and its user would approve what they had not seen.
const MAX_QUESTION: usize = 16 << 10;

/// The form to show, if this client's user can be asked.
pub(super) fn form(approval: &Approval, context: &Context) -> Option<ElicitRequestParams> {
    let ability = context.client_capabilities()?.elicitation?;
    let (has_forms, message) = (ability.form.is_some() || ability.url.is_none(), text::question(approval));
    // Some clients accept a form with no field by themselves.
    let fields = ElicitationSchema::builder()
        .required_bool_with("approve", |field| field.title("Allow this call"))
        .optional_string_with("reason", |field| field.title("If not, what to tell the model"));
    let requested_schema =
        fields.build().ok().filter(|_| approval.client_may_decide && has_forms && message.len() <= MAX_QUESTION)?;
    Some(ElicitRequestParams::FormElicitationParams { meta: None, message, requested_schema })
}

/// A form that was dismissed is no answer, so the call goes on waiting for an operator.
pub(super) async fn pass_on(client: &Client, call_id: String, answer: ElicitResult) -> Result<()> {
    let fields = answer.content.unwrap_or_default();
    let approve = match answer.action {
        ElicitationAction::Accept => fields["approve"] == true,
        ElicitationAction::Decline => false,
        _ => return Ok(()),
    };
    let reason = fields["reason"].as_str().filter(|reason| !reason.is_empty()).map(str::to_owned);
    Ok(client
        .approvals()
        .decide(DecideRequest { call_id, approve, reason, always: false, by_client: true })
        .await
        .map(drop)?)
}
