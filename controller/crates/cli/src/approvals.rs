//! `approvals`, `approve` and `deny`, and the question on a terminal.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use sandboxctl_server::client::{Client, text::question};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        Approval, DecideRequest, DecideResponse, GetApprovalRequest, ListApprovalsRequest,
    },
};
use serde_json::{Value, json};

use super::{args::Listing, display, questions, terminal::Prompter};

pub(super) async fn list(client: &Client, listing: Listing) -> Result<()> {
    let (mut stream, mut waiting) = (
        client
            .approvals()
            .list_approvals(ListApprovalsRequest { watch: false })
            .await?
            .into_inner(),
        Vec::new(),
    );
    while let Some(message) = stream.message().await? {
        waiting.extend(message.approval);
    }
    if listing.json {
        display::json(&waiting.iter().map(facts).collect());
    } else {
        display::table(
            [["CALL", "SANDBOX", "TOOL", "SUMMARY"].map(str::to_owned)]
                .into_iter()
                .chain(waiting.into_iter().map(cells)),
        );
    }
    Ok(())
}

pub(super) async fn watch(client: &Client, listing: Listing) -> Result<()> {
    let mut stream = client
        .approvals()
        .list_approvals(ListApprovalsRequest { watch: true })
        .await?
        .into_inner();
    while let Some(approval) = stream.message().await?.and_then(|message| message.approval) {
        if listing.json {
            display::json(&facts(&approval));
        } else if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
            display::line(&display::row(&cells(approval), [0; 4]));
        } else if let Ok(whole) = get(client, approval.call_id).await {
            ask_or_announce(client, &whole).await;
        }
    }
    Ok(())
}

pub(super) async fn show(client: &Client, call_id: String, listing: Listing) -> Result<()> {
    let approval = get(client, call_id).await?;
    if listing.json {
        let mut object = facts(&approval);
        object["detail"] = approval.detail.into();
        display::json(&object);
    } else {
        display::line(&question(&approval));
    }
    Ok(())
}

pub(super) async fn decide(client: &Client, request: DecideRequest) -> Result<()> {
    let DecideResponse { rules, no_rule } = client.approvals().decide(request).await?.into_inner();
    rules
        .iter()
        .for_each(|rule| display::tell(&format!("This sandbox now allows {rule}")));
    no_rule
        .iter()
        .for_each(|why| display::tell(&format!("Approved this once. No rule was added: {why}")));
    Ok(())
}

/// Asks on the terminal, if this command runs on one. Otherwise it says where the call can be answered.
pub(super) async fn ask_or_announce(client: &Client, approval: &Approval) {
    let (id, is_form) = (&approval.call_id, !approval.questions.is_empty());
    let may_answer =
        client.status.role == "operator" || is_form && client.status.role == "orchestrator";
    let Some(terminal) = Prompter::open().filter(|_| may_answer) else {
        let (what, how) = match is_form {
            true => ("an answer", format!("sandboxctl answer {id} ANSWER...")),
            false => (
                "approval",
                format!("sandboxctl approve {id} or sandboxctl deny {id}"),
            ),
        };
        return display::tell(&format!(
            "Waiting for {what}. In another terminal: sandboxctl approvals {id}, then {how}"
        ));
    };
    let is_over = async || {
        get(client, id.clone())
            .await
            .is_err_and(|failure| failure.reason == Reason::NotFound)
    };
    if is_over().await {
        return;
    }
    let (approval, _asking) = (approval.clone(), terminal.abandoned.clone().drop_guard());
    let ask = move || {
        if is_form {
            questions::fill_in(&terminal, &approval)
        } else {
            ask(&terminal, &approval)
        }
    };
    let settled_elsewhere = async {
        while !is_over().await {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    let answer = tokio::select! {
        answer = tokio::task::spawn_blocking(ask) => answer,
        () = settled_elsewhere => return display::tell("\nThat call is no longer waiting."),
    };
    let decided = match answer.map_err(io::Error::other).flatten() {
        Ok(request) => decide(client, request).await,
        Err(error) => Err(Failure::io("ask on the terminal", error)),
    };
    match decided {
        Err(failure) if failure.reason == Reason::NotFound => {
            display::tell("That call is no longer waiting.")
        }
        Err(failure) => display::complain(&failure),
        Ok(()) => {}
    }
}

fn ask(terminal: &Prompter, approval: &Approval) -> io::Result<DecideRequest> {
    let rules = display::row(&[approval.narrowest_rules.join(", ")], [0]);
    let offer = if rules.is_empty() || rules.len() > 300 {
        String::new()
    } else {
        format!("\n`a` also allows from now on: {rules}")
    };
    let answer = terminal
        .prompt(&format!("{}{offer}\n\nAllow? [y/N] ", question(approval)))?
        .unwrap_or_default();
    let is = |words: &[&str]| words.contains(&answer.to_lowercase().as_str());
    let (always, bare_no) = (is(&["a", "always"]), is(&["", "n", "no"]));
    let approve = always || is(&["y", "yes"]);
    let reason = Some(answer).filter(|_| !approve && !bare_no);
    Ok(DecideRequest {
        call_id: approval.call_id.clone(),
        approve,
        always,
        reason,
        ..Default::default()
    })
}

pub(super) async fn get(client: &Client, call_id: String) -> Result<Approval> {
    Ok(client
        .approvals()
        .get_approval(GetApprovalRequest { call_id })
        .await?
        .into_inner()
        .approval
        .unwrap_or_default())
}

fn cells(approval: Approval) -> [String; 4] {
    [
        approval.call_id,
        approval.sandbox_name,
        approval.tool,
        approval.summary,
    ]
}

fn facts(approval: &Approval) -> Value {
    let Approval {
        call_id,
        sandbox,
        tool,
        summary,
        ..
    } = approval;
    let questions = Value::from_iter(approval.questions.iter().map(
        |one| json!({"question": one.text, "choices": one.choices, "multiple": one.multiple}),
    ));
    json!({"call_id": call_id, "sandbox": sandbox, "sandbox_name": approval.sandbox_name, "tool": tool, "summary": summary, "reason": approval.reason, "narrowest_rules": approval.narrowest_rules, "asked": display::time(approval.asked_ms), "questions": questions})
}
