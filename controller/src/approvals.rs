//! The calls that wait for an operator.

use std::{sync::Mutex, time::Duration};

use sandboxd_proto::{Reason, Result, controller::Approval};
use tokio::sync::{oneshot, watch};

use crate::{lock, policy::Answer};

/// An unanswered call is denied after this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Approvals {
    /// Oldest first.
    waiting: Mutex<Vec<Waiting>>,
    added: watch::Sender<()>,
}

struct Waiting {
    approval: Approval,
    rules: Result<Vec<String>, String>,
    sender: oneshot::Sender<Answer>,
}

/// One call's place in the list. Dropping it withdraws the question.
pub(crate) struct Question<'a> {
    approvals: &'a Approvals,
    call_id: String,
    answer: oneshot::Receiver<Answer>,
}

impl Approvals {
    /// `rules` are the narrowest that would allow the call, or why there are none.
    pub(crate) fn ask(&self, approval: Approval, rules: Result<Vec<String>, String>) -> Question<'_> {
        let ((sender, answer), call_id) = (oneshot::channel(), approval.call_id.clone());
        lock(&self.waiting).push(Waiting { approval, rules, sender });
        self.added.send_replace(());
        Question { approvals: self, call_id, answer }
    }

    /// Without their details.
    pub(crate) fn list(&self) -> Vec<Approval> {
        let brief = |waiting: &mut Waiting| {
            let detail = std::mem::take(&mut waiting.approval.detail);
            let brief = waiting.approval.clone();
            waiting.approval.detail = detail;
            brief
        };
        lock(&self.waiting).iter_mut().map(brief).collect()
    }

    /// Changes whenever a call starts to wait.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.added.subscribe()
    }

    pub(crate) fn get(&self, call_id: &str) -> Result<(Approval, Result<Vec<String>, String>)> {
        let waiting = lock(&self.waiting);
        let Waiting { approval, rules, .. } = &waiting[position(&waiting, call_id)?];
        Ok((approval.clone(), rules.clone()))
    }

    pub(crate) fn answer(&self, call_id: &str, answer: Answer) -> Result<()> {
        let mut waiting = lock(&self.waiting);
        let index = position(&waiting, call_id)?;
        let _ = waiting.remove(index).sender.send(answer);
        Ok(())
    }
}

fn position(waiting: &[Waiting], prefix: &str) -> Result<usize> {
    let mut found =
        (0..waiting.len()).filter(|index| !prefix.is_empty() && waiting[*index].approval.call_id.starts_with(prefix));
    let hint = "`sandboxctl approvals` lists the calls that wait, and `sandboxctl result` says how one ended";
    match (found.next(), found.next()) {
        (Some(index), None) => Ok(index),
        (None, _) => Err(Reason::NotFound.because(format!("no call {prefix:?} is waiting for approval")).hint(hint)),
        _ => Err(Reason::AmbiguousMatch.because(format!("several waiting calls start with {prefix:?}")).hint(hint)),
    }
}

impl Question<'_> {
    pub(crate) async fn answer(mut self, patience: Duration) -> Answer {
        tokio::time::timeout(patience, &mut self.answer).await.ok().and_then(Result::ok).unwrap_or(Answer::Expired)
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
        let question = approvals.ask(Approval { call_id: "abc".into(), ..Approval::default() }, Ok(Vec::new()));
        assert_eq!(approvals.answer("", Answer::Approved).unwrap_err().reason, Reason::NotFound);
        assert_eq!(question.answer(Duration::from_millis(1)).await, Answer::Expired);
        assert_eq!(approvals.answer("abc", Answer::Approved).unwrap_err().reason, Reason::NotFound);
    }
}
