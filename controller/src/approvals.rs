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
    waiting: Mutex<Vec<(Approval, oneshot::Sender<Answer>)>>,
    added: watch::Sender<()>,
}

/// One call's place in the list. Dropping it withdraws the question.
pub(crate) struct Question<'a> {
    approvals: &'a Approvals,
    call_id: String,
    answer: oneshot::Receiver<Answer>,
}

impl Approvals {
    pub(crate) fn ask(&self, approval: Approval) -> Question<'_> {
        let ((sender, answer), call_id) = (oneshot::channel(), approval.call_id.clone());
        lock(&self.waiting).push((approval, sender));
        self.added.send_replace(());
        Question { approvals: self, call_id, answer }
    }

    /// Without their details.
    pub(crate) fn list(&self) -> Vec<Approval> {
        let brief = |(approval, _): &(Approval, _)| Approval {
            call_id: approval.call_id.clone(),
            sandbox: approval.sandbox.clone(),
            sandbox_name: approval.sandbox_name.clone(),
            tool: approval.tool.clone(),
            summary: approval.summary.clone(),
            detail: String::new(),
            asked_ms: approval.asked_ms,
        };
        lock(&self.waiting).iter().map(brief).collect()
    }

    /// Changes whenever a call starts to wait.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.added.subscribe()
    }

    pub(crate) fn get(&self, call_id: &str) -> Result<Approval> {
        let waiting = lock(&self.waiting);
        Ok(waiting[position(&waiting, call_id)?].0.clone())
    }

    pub(crate) fn answer(&self, call_id: &str, answer: Answer) -> Result<()> {
        let mut waiting = lock(&self.waiting);
        let index = position(&waiting, call_id)?;
        let _ = waiting.remove(index).1.send(answer);
        Ok(())
    }
}

fn position<T>(waiting: &[(Approval, T)], prefix: &str) -> Result<usize> {
    let mut found =
        (0..waiting.len()).filter(|index| !prefix.is_empty() && waiting[*index].0.call_id.starts_with(prefix));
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
        lock(&self.approvals.waiting).retain(|(approval, _)| approval.call_id != self.call_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_unanswered_call_expires_and_can_no_longer_be_approved() {
        let approvals = Approvals::default();
        let question = approvals.ask(Approval { call_id: "abc".into(), ..Approval::default() });
        assert_eq!(approvals.answer("", Answer::Approved).unwrap_err().reason, Reason::NotFound);
        assert_eq!(question.answer(Duration::from_millis(1)).await, Answer::Expired);
        assert_eq!(approvals.answer("abc", Answer::Approved).unwrap_err().reason, Reason::NotFound);
    }
}
