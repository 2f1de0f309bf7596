//! The `approvals`, `approve` and `deny` commands, and the approval prompt on a terminal.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use sandboxctl_server::client::{
    Client,
    text::{format_approval, format_quoted, format_rules},
};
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
const NO_LONGER_PENDING: &str = "That call is no longer waiting.";

pub(crate) async fn run(client: &Client, args: Approvals) -> Result<()> {
    match args.call_id {
        Some(call_id) if args.patch => show_patch(client, call_id).await,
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
        display::line(&format_approval(&approval, display::colours(io::stdout())));
    }
    Ok(())
}

async fn show_patch(client: &Client, call_id: String) -> Result<()> {
    let patch = get_patch(client, call_id).await?;
    if patch.is_empty() {
        return Err(Reason::InvalidInput
            .because("this call has no patch; only a push with changes has one")
            .hint("leave out --patch to see the call in full"));
    }
    if io::stdout().is_terminal() {
        display::line(&format_quoted(&patch, display::colours(io::stdout())));
    } else {
        display::line(&patch);
    }
    Ok(())
}

pub(crate) async fn approve(
    client: &Client,
    call_id: String,
    always: bool,
    prefix: bool,
) -> Result<()> {
    let request = DecideRequest {
        call_id,
        approve: true,
        always: always || prefix,
        prefix,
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
    let mut patch = String::new();
    if approval.has_patch {
        patch = get_patch(client, call_id.clone())
            .await
            .unwrap_or_else(|failure| failure.to_string());
    }
    let approval = approval.clone();
    let prompt = move || {
        if approval.questions.is_empty() {
            prompt_for_approval(&prompter, &approval, &patch)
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

/// Text that is not one of the choices denies the call, and is sent to the model as the reason.
fn prompt_for_approval(
    prompter: &Prompter,
    approval: &Approval,
    patch: &str,
) -> io::Result<DecideRequest> {
    let colours = display::colours(io::stderr());
    let has_prefix = format_rules(&approval.prefix_rules).is_some();
    let choices = format_choices(approval);
    let mut request = DecideRequest {
        call_id: approval.call_id.clone(),
        ..Default::default()
    };
    let mut shown = format_approval(approval, colours);
    loop {
        let answer = prompter
            .prompt(&format!("{shown}\n\n{choices}"))?
            .unwrap_or_default();
        let choice = answer.to_lowercase();
        match choice.as_str() {
            "" | "n" | "no" => {}
            "y" | "yes" => request.approve = true,
            "a" | "always" => {
                request.approve = true;
                request.always = true;
            }
            "p" | "prefix" if has_prefix => {
                request.approve = true;
                request.always = true;
                request.prefix = true;
            }
            "d" | "diff" if approval.has_patch => {
                shown = format_quoted(patch, colours);
                continue;
            }
            // A single character is a slip or a question, and no reason.
            _ if choice == "help" || choice.chars().count() == 1 => {
                shown = "Type one of these letters, and press Enter. A rule lasts for the life of this sandbox.".into();
                continue;
            }
            _ => request.reason = Some(answer),
        }
        return Ok(request);
    }
}

fn format_choices(approval: &Approval) -> String {
    let mut choices = vec![("y", "allow this call".to_owned())];
    for (key, rules) in [
        ("a", &approval.narrowest_rules),
        ("p", &approval.prefix_rules),
    ] {
        if let Some(rules) = format_rules(rules) {
            choices.push((key, format!("also allow from now on: {rules}")));
        }
    }
    if approval.has_patch {
        choices.push(("d", "show the patch".into()));
    }
    choices.push(("N", "deny, or type a reason for the model".into()));
    let mut text = String::new();
    for (key, meaning) in &choices {
        text += &format!("  {key}  {meaning}\n");
    }
    let keys = Vec::from_iter(choices.iter().map(|(key, _)| *key));
    format!("{text}Allow? [{}/?] ", keys.join("/"))
}

async fn get_patch(client: &Client, call_id: String) -> Result<String> {
    let request = GetApprovalRequest {
        call_id,
        patch: true,
    };
    Ok(client
        .approvals()
        .get_approval(request)
        .await?
        .into_inner()
        .patch)
}

pub(crate) async fn get(client: &Client, call_id: String) -> Result<Approval> {
    let request = GetApprovalRequest {
        call_id,
        patch: false,
    };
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
        "prefix_rules": approval.prefix_rules,
        "asked": display::time(approval.asked_ms),
        "questions": Value::from_iter(questions),
    })
}
