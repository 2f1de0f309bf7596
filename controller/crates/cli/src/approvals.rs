//! The `approvals`, `approve` and `deny` commands, and the approval prompt on a terminal.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use sandboxctl_server::client::{Client, text::format_approval};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, DecideRequest, GetApprovalRequest, ListApprovalsRequest},
};
use serde_json::{Value, json};

use crate::{
    args::{Approvals, OutputOptions},
    display, questions,
    terminal::Prompter,
};

/// How often an open prompt checks whether its call has been decided elsewhere.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The prompt mentions the `a` answer only if the rules that it would add fit in this many bytes.
const MAX_RULES_SHOWN: usize = 300;
const NO_LONGER_PENDING: &str = "That call is no longer waiting.";

pub(crate) async fn run(client: &Client, args: Approvals) -> Result<()> {
    match args.call_id {
        Some(call_id) => show(client, call_id, args.listing).await,
        None if args.watch => watch(client, args.listing).await,
        None => list(client, args.listing).await,
    }
}

async fn list(client: &Client, listing: OutputOptions) -> Result<()> {
    let request = ListApprovalsRequest { watch: false };
    let mut stream = client
        .approvals()
        .list_approvals(request)
        .await?
        .into_inner();
    let mut pending = Vec::new();
    while let Some(response) = stream.message().await? {
        if let Some(approval) = response.approval {
            pending.push(approval);
        }
    }
    if listing.json {
        display::json(&pending.iter().map(to_json).collect());
    } else {
        let header = ["CALL", "SANDBOX", "TOOL", "SUMMARY"];
        display::table_with_header(header, pending.into_iter().map(to_row));
    }
    Ok(())
}

async fn watch(client: &Client, listing: OutputOptions) -> Result<()> {
    let request = ListApprovalsRequest { watch: true };
    let mut stream = client
        .approvals()
        .list_approvals(request)
        .await?
        .into_inner();
    while let Some(response) = stream.message().await?
        && let Some(approval) = response.approval
    {
        if listing.json {
            display::json(&to_json(&approval));
        } else if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            display::line(&display::format_row(&to_row(approval), [0; 4]));
        } else if let Ok(detailed) = get(client, approval.call_id).await {
            prompt_or_notify(client, &detailed).await;
        }
    }
    Ok(())
}

async fn show(client: &Client, call_id: String, listing: OutputOptions) -> Result<()> {
    let approval = get(client, call_id).await?;
    if listing.json {
        let mut object = to_json(&approval);
        object["detail"] = approval.detail.into();
        display::json(&object);
    } else {
        display::line(&format_approval(&approval));
    }
    Ok(())
}

pub(crate) async fn approve(client: &Client, call_id: String, always: bool) -> Result<()> {
    let request = DecideRequest {
        call_id,
        approve: true,
        always,
        ..Default::default()
    };
    decide(client, request).await
}

pub(crate) async fn deny(client: &Client, call_id: String, reason: Option<String>) -> Result<()> {
    let request = DecideRequest {
        call_id,
        reason,
        ..Default::default()
    };
    decide(client, request).await
}

pub(crate) async fn decide(client: &Client, request: DecideRequest) -> Result<()> {
    let response = client.approvals().decide(request).await?.into_inner();
    for rule in &response.rules {
        display::notice(&format!("This sandbox now allows {rule}"));
    }
    if let Some(cause) = &response.no_rule {
        display::notice(&format!(
            "Approved this call only. No rule was added: {cause}"
        ));
    }
    Ok(())
}

/// Prompts for a decision if the user is at a terminal and may decide. Otherwise prints the commands that decide.
pub(crate) async fn prompt_or_notify(client: &Client, approval: &Approval) {
    let has_questions = !approval.questions.is_empty();
    let role = &client.status.role;
    let may_decide = role == "operator" || (has_questions && role == "orchestrator");
    match Prompter::open() {
        Some(prompter) if may_decide => prompt_and_decide(client, prompter, approval).await,
        _ => print_instructions(approval),
    }
}

fn print_instructions(approval: &Approval) {
    let id = &approval.call_id;
    display::notice(&if approval.questions.is_empty() {
        format!(
            "Waiting for approval. In another terminal, review the call with `sandboxctl approvals {id}`, then run \
             `sandboxctl approve {id}` or `sandboxctl deny {id}`"
        )
    } else {
        format!(
            "Waiting for an answer. In another terminal, read the questions with `sandboxctl approvals {id}`, then \
             run `sandboxctl answer {id} ANSWER...`"
        )
    });
}

async fn prompt_and_decide(client: &Client, prompter: Prompter, approval: &Approval) {
    let call_id = &approval.call_id;
    if is_gone(client, call_id).await {
        return;
    }
    // Ends the blocking prompt when this function returns or is cancelled.
    let _cancel_prompt = prompter.cancel.clone().drop_guard();
    let approval = approval.clone();
    let prompt = move || {
        if approval.questions.is_empty() {
            prompt_for_approval(&prompter, &approval)
        } else {
            questions::prompt_for_answers(&prompter, &approval)
        }
    };
    let decided_elsewhere = async {
        while !is_gone(client, call_id).await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    let answer = tokio::select! {
        answer = tokio::task::spawn_blocking(prompt) => answer,
        () = decided_elsewhere => return display::notice(&format!("\n{NO_LONGER_PENDING}")),
    };
    let outcome = match answer.map_err(io::Error::other).flatten() {
        Ok(request) => decide(client, request).await,
        Err(error) => Err(Failure::io("prompt on the terminal", error)),
    };
    match outcome {
        Ok(()) => {}
        Err(failure) if failure.reason == Reason::NotFound => display::notice(NO_LONGER_PENDING),
        Err(failure) => display::error(&failure),
    }
}

/// Whether the call has stopped waiting for a decision.
async fn is_gone(client: &Client, call_id: &str) -> bool {
    let approval = get(client, call_id.to_owned()).await;
    approval.is_err_and(|failure| failure.reason == Reason::NotFound)
}

/// Any answer other than yes, no or always denies the call, and is sent to the model as the reason.
fn prompt_for_approval(prompter: &Prompter, approval: &Approval) -> io::Result<DecideRequest> {
    let mut prompt = format_approval(approval);
    let rules = display::format_row(&[approval.narrowest_rules.join(", ")], [0]);
    if !rules.is_empty() && rules.len() <= MAX_RULES_SHOWN {
        prompt += &format!("\nAnswer `a` to also allow from now on: {rules}");
    }
    prompt += "\n\nAllow? [y/N] ";
    let answer = prompter.prompt(&prompt)?.unwrap_or_default();
    let mut request = DecideRequest {
        call_id: approval.call_id.clone(),
        ..Default::default()
    };
    match answer.to_lowercase().as_str() {
        "y" | "yes" => request.approve = true,
        "a" | "always" => {
            request.approve = true;
            request.always = true;
        }
        "" | "n" | "no" => {}
        _ => request.reason = Some(answer),
    }
    Ok(request)
}

pub(crate) async fn get(client: &Client, call_id: String) -> Result<Approval> {
    let request = GetApprovalRequest { call_id };
    let response = client.approvals().get_approval(request).await?;
    Ok(response.into_inner().approval.unwrap_or_default())
}

fn to_row(approval: Approval) -> [String; 4] {
    [
        approval.call_id,
        approval.sandbox_name,
        approval.tool,
        approval.summary,
    ]
}

fn to_json(approval: &Approval) -> Value {
    let questions = approval.questions.iter().map(|question| {
        json!({
            "question": question.text,
            "choices": question.choices,
            "multiple": question.multiple,
        })
    });
    json!({
        "call_id": approval.call_id,
        "sandbox": approval.sandbox,
        "sandbox_name": approval.sandbox_name,
        "tool": approval.tool,
        "summary": approval.summary,
        "reason": approval.reason,
        "narrowest_rules": approval.narrowest_rules,
        "asked": display::time(approval.asked_ms),
        "questions": Value::from_iter(questions),
    })
}
