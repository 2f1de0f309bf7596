//! The `answer` command, and the prompts for the questions of `ask_user` on a terminal.

use std::io;

use sandboxctl_server::client::{Client, text};
use sandboxd_proto::{
    Result,
    controller::{Approval, DecideRequest, Question, Reply},
};

use crate::{approvals, terminal::Prompter};

pub(crate) async fn answer(client: &Client, call_id: String, answers: &[String]) -> Result<()> {
    let approval = approvals::get(client, call_id).await?;
    // Surplus answers are sent as free text, so that the controller reports the wrong count.
    let free_text = Question::default();
    let mut replies = Vec::new();
    for (index, answer) in answers.iter().enumerate() {
        let question = approval.questions.get(index).unwrap_or(&free_text);
        replies.push(parse_reply(question, answer));
    }
    let request = DecideRequest {
        call_id: approval.call_id,
        approve: true,
        replies,
        ..Default::default()
    };
    approvals::decide(client, request).await
}

/// Prompts for each question in turn. The end of input declines the call.
pub(crate) fn prompt_for_answers(
    prompter: &Prompter,
    approval: &Approval,
) -> io::Result<DecideRequest> {
    let mut request = DecideRequest {
        call_id: approval.call_id.clone(),
        ..Default::default()
    };
    let mut replies = Vec::new();
    let mut heading = format!("The agent in sandbox {} asks:\n", approval.sandbox_name);
    for question in &approval.questions {
        let Some(reply) = prompt_until_valid(prompter, &heading, question)? else {
            return Ok(request);
        };
        replies.push(reply);
        heading.clear();
    }
    request.approve = true;
    request.replies = replies;
    Ok(request)
}

/// Returns `None` at the end of input.
fn prompt_until_valid(
    prompter: &Prompter,
    heading: &str,
    question: &Question,
) -> io::Result<Option<Reply>> {
    let label = input_label(question);
    let mut prompt = format!("{heading}{}\n{label}: ", text::format_question(question));
    while let Some(answer) = prompter.prompt(&prompt)? {
        let reply = parse_reply(question, &answer);
        let Some(problem) = sandboxctl_core::approvals::reply_problem(question, &reply) else {
            return Ok(Some(reply));
        };
        prompt = format!("That {}. {label}: ", text::sanitize_line(&problem));
    }
    Ok(None)
}

fn input_label(question: &Question) -> &'static str {
    if question.choices.is_empty() {
        return "Answer";
    }
    match (text::is_numbered(question), question.multiple) {
        (true, true) => "Numbers, separated by commas",
        (true, false) => "Number",
        (false, true) => "Choices, separated by commas",
        (false, false) => "Choice",
    }
}

fn parse_reply(question: &Question, answer: &str) -> Reply {
    // A choice may itself contain commas.
    let is_list = question.multiple && choice_by_name(question, answer).is_none();
    if !is_list {
        let values = vec![parse_value(question, answer)];
        return Reply { values };
    }
    let mut values = Vec::new();
    for part in answer.split(',') {
        if !part.trim().is_empty() {
            values.push(parse_value(question, part));
        }
    }
    Reply { values }
}

/// Resolves the name or the number of a choice. Any other answer is free text.
fn parse_value(question: &Question, answer: &str) -> String {
    match choice_by_name(question, answer).or_else(|| choice_by_number(question, answer)) {
        Some(choice) => choice.clone(),
        None => answer.trim().to_owned(),
    }
}

fn choice_by_name<'a>(question: &'a Question, answer: &str) -> Option<&'a String> {
    let answer = answer.trim().to_lowercase();
    let mut choices = question.choices.iter();
    choices.find(|choice| choice.to_lowercase() == answer)
}

fn choice_by_number<'a>(question: &'a Question, answer: &str) -> Option<&'a String> {
    if !text::is_numbered(question) {
        return None;
    }
    let number: usize = answer.trim().parse().ok()?;
    question.choices.get(number.checked_sub(1)?)
}
