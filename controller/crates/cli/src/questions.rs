//! `answer`, and the form of `ask_user` on a terminal.

use std::io;

use sandboxctl_server::client::{Client, text};
use sandboxd_proto::{
    Result,
    controller::{Approval, DecideRequest, Question, Reply},
};

use super::{approvals, terminal::Prompter};

pub(super) async fn answer(client: &Client, call_id: String, answers: &[String]) -> Result<()> {
    let (
        Approval {
            call_id, questions, ..
        },
        unasked,
    ) = (approvals::get(client, call_id).await?, Question::default());
    let replies = answers
        .iter()
        .enumerate()
        .map(|(place, typed)| reply(questions.get(place).unwrap_or(&unasked), typed))
        .collect();
    approvals::decide(
        client,
        DecideRequest {
            call_id,
            approve: true,
            replies,
            ..Default::default()
        },
    )
    .await
}

/// The end of input declines.
pub(super) fn fill_in(terminal: &Prompter, approval: &Approval) -> io::Result<DecideRequest> {
    let mut request = DecideRequest {
        call_id: approval.call_id.clone(),
        ..Default::default()
    };
    let mut heading = format!("The agent in sandbox {} asks:\n", approval.sandbox_name);
    for question in &approval.questions {
        let how = match (question.choices.is_empty(), question.multiple) {
            (true, _) => "Answer",
            (_, true) if !text::is_numbered(question) => "Choices, with commas between",
            (_, false) if !text::is_numbered(question) => "Choice",
            (_, true) => "Numbers, with commas between",
            (_, false) => "Number",
        };
        let mut prompt = format!(
            "{}{}\n{how}: ",
            std::mem::take(&mut heading),
            text::form_field(question)
        );
        request.replies.push(loop {
            let Some(typed) = terminal.prompt(&prompt)? else {
                return Ok(DecideRequest {
                    replies: Vec::new(),
                    ..request
                });
            };
            let reply = reply(question, &typed);
            match sandboxctl_core::approvals::misfit(question, &reply) {
                Some(problem) => prompt = format!("That {}. {how}: ", text::cell(&problem)),
                None => break reply,
            }
        });
    }
    Ok(DecideRequest {
        approve: true,
        ..request
    })
}

/// A choice is given as itself, or by its number.
fn reply(question: &Question, typed: &str) -> Reply {
    let named = |typed: &str| {
        question
            .choices
            .iter()
            .find(|choice| choice.to_lowercase() == typed.trim().to_lowercase())
    };
    let numbered = |typed: &str| {
        question
            .choices
            .get(typed.trim().parse::<usize>().ok()?.checked_sub(1)?)
    };
    let one = |typed: &str| {
        named(typed)
            .or_else(|| numbered(typed).filter(|_| text::is_numbered(question)))
            .cloned()
            .unwrap_or_else(|| typed.trim().into())
    };
    let is_list = question.multiple && named(typed).is_none();
    Reply {
        values: if is_list {
            typed
                .split(',')
                .filter(|part| !part.trim().is_empty())
                .map(one)
                .collect()
        } else {
            vec![one(typed)]
        },
    }
}
