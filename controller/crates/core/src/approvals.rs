//! The calls that wait for an operator.

use std::{sync::Mutex, time::Duration};

use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_policy::Answer;
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, Question as Asked, Reply},
};
use tokio::sync::{oneshot, watch};

/// An unanswered call is denied after this long.
pub const TIMEOUT: Duration = Duration::from_secs(3600);

/// Of one sandbox.
const MAX_WAITING: usize = 128;
const MAX_REPLY: usize = 64 << 10;
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Approvals {
    /// Oldest first.
    waiting: Mutex<Vec<Waiting>>,
    added: watch::Sender<()>,
}

struct Waiting {
    team: String,
    approval: Approval,
    argument_bytes: usize,
    rules: Result<Vec<String>, String>,
    sender: oneshot::Sender<(Answer, String)>,
}

/// One call's place in the list. Dropping it withdraws the question.
pub struct Question<'a> {
    approvals: &'a Approvals,
    call_id: String,
    answer: oneshot::Receiver<(Answer, String)>,
}

impl Approvals {
    pub fn has_room(&self, new: &Approval, argument_bytes: usize) -> Result<()> {
        let waiting = lock(&self.waiting);
        let own = || {
            waiting
                .iter()
                .filter(|other| other.approval.sandbox == new.sandbox)
        };
        let bytes: usize = own()
            .map(|other| other.argument_bytes + other.approval.detail.len())
            .sum();
        if own().count() < MAX_WAITING
            && (bytes == 0 || bytes + argument_bytes + new.detail.len() <= MAX_BYTES)
        {
            return Ok(());
        }
        Err(Reason::LimitExceeded
            .because("too much of this sandbox already waits for approval")
            .hint("wait for those calls, or cancel them"))
    }

    /// `rules` are the narrowest that would allow the call, or why there are none.
    pub fn ask(
        &self,
        team: &str,
        (approval, argument_bytes): (Approval, usize),
        rules: Result<Vec<String>, String>,
    ) -> Question<'_> {
        let ((sender, answer), call_id) = (oneshot::channel(), approval.call_id.clone());
        lock(&self.waiting).push(Waiting {
            team: team.into(),
            approval,
            argument_bytes,
            rules,
            sender,
        });
        self.added.send_replace(());
        Question {
            approvals: self,
            call_id,
            answer,
        }
    }

    /// Without their details.
    pub fn list(&self, principal: &Principal) -> Vec<Approval> {
        let brief = |waiting: &mut Waiting| {
            let detail = std::mem::take(&mut waiting.approval.detail);
            let brief = waiting.approval.clone();
            waiting.approval.detail = detail;
            brief
        };
        lock(&self.waiting)
            .iter_mut()
            .filter(|waiting| waiting.is_seen_by(principal))
            .map(brief)
            .collect()
    }

    /// Changes whenever a call starts to wait.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.added.subscribe()
    }

    pub fn get(
        &self,
        principal: &Principal,
        call_id: &str,
    ) -> Result<(Approval, Result<Vec<String>, String>)> {
        let waiting = lock(&self.waiting);
        let Waiting {
            approval, rules, ..
        } = &waiting[position(&waiting, principal, call_id)?];
        Ok((approval.clone(), rules.clone()))
    }

    /// A call's own, and those of the calls that it waits on, but for the ones in `told`.
    pub fn of_call(&self, call_id: &str, told: &[String]) -> Vec<Approval> {
        let is_its = |approval: &&Approval| {
            approval.call_id == call_id || approval.parent_call_id.as_deref() == Some(call_id)
        };
        let waiting = lock(&self.waiting);
        waiting
            .iter()
            .map(|waiting| &waiting.approval)
            .filter(is_its)
            .filter(|its| !told.contains(&its.call_id))
            .cloned()
            .collect()
    }

    pub fn answer(&self, principal: &Principal, call_id: &str, answer: Answer) -> Result<()> {
        let mut waiting = lock(&self.waiting);
        let index = position(&waiting, principal, call_id)?;
        let _ = waiting
            .remove(index)
            .sender
            .send((answer, principal.actor()));
        Ok(())
    }
}

/// What is wrong with a reply, completing "that ...".
pub fn misfit(
    Asked {
        choices, multiple, ..
    }: &Asked,
    Reply { values }: &Reply,
) -> Option<String> {
    match &values[..] {
        _ if values.iter().map(String::len).sum::<usize>() > MAX_REPLY => {
            Some("is longer than 64 KiB".into())
        }
        _ if !choices.is_empty() && !values.iter().all(|value| choices.contains(value)) => {
            Some(format!("is none of: {}", choices.join(", ")))
        }
        [_] => None,
        _ => (!multiple).then(|| "must be one value".into()),
    }
}

/// Whether `replies` answer these `questions`, of which an approval has none.
pub fn check_replies(call_id: &str, questions: &[Asked], replies: &[Reply]) -> Result<()> {
    let problem = match (1..)
        .zip(questions)
        .zip(replies)
        .find_map(|((number, question), reply)| Some((number, misfit(question, reply)?)))
    {
        _ if questions.is_empty() && !replies.is_empty() => {
            return Err(Reason::InvalidInput
                .because("this call asks no question")
                .hint("approve it, or deny it"));
        }
        _ if questions.len() != replies.len() => {
            format!(
                "this call needs one answer for each of its questions, of which it has {}",
                questions.len()
            )
        }
        Some((number, problem)) => format!("answer {number} {problem}"),
        None => return Ok(()),
    };
    Err(Reason::InvalidInput.because(problem).hint(format!(
        "it still waits: `sandboxctl answer {call_id} ANSWER...` answers it"
    )))
}

impl Waiting {
    fn is_seen_by(&self, principal: &Principal) -> bool {
        principal.sees(&self.team, &self.approval.sandbox)
    }
}

fn position(waiting: &[Waiting], principal: &Principal, prefix: &str) -> Result<usize> {
    let mut found = (0..waiting.len()).filter(|index| {
        !prefix.is_empty()
            && waiting[*index].is_seen_by(principal)
            && waiting[*index].approval.call_id.starts_with(prefix)
    });
    let hint = "`sandboxctl approvals` lists the calls that wait, and `sandboxctl result` says how one ended";
    match (found.next(), found.next()) {
        (Some(index), None) => Ok(index),
        (None, _) => Err(Reason::NotFound
            .because(format!("no call {prefix:?} is waiting for approval"))
            .hint(hint)),
        _ => Err(Reason::AmbiguousMatch
            .because(format!("several waiting calls start with {prefix:?}"))
            .hint(hint)),
    }
}

impl Question<'_> {
    /// With who gave it.
    pub async fn answer(mut self, patience: Duration) -> (Answer, String) {
        let answer = tokio::time::timeout(patience, &mut self.answer).await;
        answer
            .ok()
            .and_then(Result::ok)
            .unwrap_or_else(|| (Answer::Expired, "timeout".into()))
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        lock(&self.approvals.waiting).retain(|waiting| waiting.approval.call_id != self.call_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_unanswered_call_expires_and_can_no_longer_be_approved() {
        let approvals = Approvals::default();
        let question = approvals.ask(
            "a",
            (
                Approval {
                    call_id: "abc".into(),
                    ..Approval::default()
                },
                0,
            ),
            Ok(Vec::new()),
        );
        assert_eq!(
            approvals
                .answer(&Principal::owner(), "", Answer::Approved(Vec::new()))
                .unwrap_err()
                .reason,
            Reason::NotFound
        );
        assert_eq!(
            question.answer(Duration::from_millis(1)).await.0,
            Answer::Expired
        );
        assert_eq!(
            approvals
                .answer(&Principal::owner(), "abc", Answer::Approved(Vec::new()))
                .unwrap_err()
                .reason,
            Reason::NotFound
        );
    }
}
