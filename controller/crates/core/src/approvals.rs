//! The calls and connections that wait for approval, or for the user's answers.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxctl_config::HostPattern;
use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_policy::Answer;
use sandboxctl_sandbox::{ConnectionApprover, backend::async_trait};
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, Question, Reply},
};
use tokio::sync::{oneshot, watch};

/// An unanswered call is denied after this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(3600);

const MAX_CALLS_PER_SANDBOX: usize = 128;
/// Counts the arguments and the details of the calls that wait.
const MAX_BYTES_PER_SANDBOX: usize = 64 << 20;
const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Approvals {
    /// Oldest first.
    waiting: Mutex<Vec<WaitingCall>>,
    added: watch::Sender<()>,
}

#[derive(Clone)]
pub(crate) struct PendingApproval {
    pub approval: Approval,
    pub always: Always,
    /// The changes in full, if `approval` only sums them up.
    pub patch: Arc<str>,
}

/// What approving with `always` adds to the sandbox.
#[derive(Clone)]
pub(crate) enum Always {
    /// The narrowest rules that would allow a call, or why there are none.
    Rules(Result<Vec<String>, String>),
    /// The host of a connection.
    Host(HostPattern),
}

struct WaitingCall {
    team: String,
    pending: PendingApproval,
    argument_bytes: usize,
    /// Takes the answer and the actor who gave it.
    sender: oneshot::Sender<(Answer, String)>,
}

/// One call's place in the list. Dropping the ticket withdraws the request for approval.
pub(crate) struct Ticket<'a> {
    approvals: &'a Approvals,
    call_id: String,
    receiver: oneshot::Receiver<(Answer, String)>,
}

impl Approvals {
    /// Refuses a call whose sandbox has too much waiting already. A single call may be of any size.
    pub(crate) fn check_capacity(&self, new: &Approval, argument_bytes: usize) -> Result<()> {
        let mut calls = 0;
        let mut bytes = 0;
        for call in lock(&self.waiting).iter() {
            let approval = &call.pending.approval;
            if approval.sandbox == new.sandbox {
                calls += 1;
                bytes += call.argument_bytes + approval.detail.len() + call.pending.patch.len();
            }
        }
        let fits = bytes == 0 || bytes + argument_bytes + new.detail.len() <= MAX_BYTES_PER_SANDBOX;
        if calls < MAX_CALLS_PER_SANDBOX && fits {
            return Ok(());
        }
        Err(Reason::LimitExceeded
            .because("too much of this sandbox already waits for approval")
            .hint("wait for those calls, or cancel them"))
    }

    /// Adds a call to the list.
    pub(crate) fn ask(
        &self,
        team: &str,
        pending: PendingApproval,
        argument_bytes: usize,
    ) -> Ticket<'_> {
        let (sender, receiver) = oneshot::channel();
        let call_id = pending.approval.call_id.clone();
        lock(&self.waiting).push(WaitingCall {
            team: team.into(),
            pending,
            argument_bytes,
            sender,
        });
        self.added.send_replace(());
        Ticket {
            approvals: self,
            call_id,
            receiver,
        }
    }

    /// The approvals that the principal can see, without their details.
    pub(crate) fn list(&self, principal: &Principal) -> Vec<Approval> {
        let mut approvals = Vec::new();
        for call in lock(&self.waiting).iter_mut() {
            if call.is_visible_to(principal) {
                // A detail can be large, so it is set aside while the rest is cloned.
                let approval = &mut call.pending.approval;
                let detail = std::mem::take(&mut approval.detail);
                approvals.push(approval.clone());
                approval.detail = detail;
            }
        }
        approvals
    }

    /// How many tool calls wait, which leaves out connections.
    pub(crate) fn count_calls(&self) -> usize {
        let is_call = |call: &&WaitingCall| matches!(call.pending.always, Always::Rules(_));
        lock(&self.waiting).iter().filter(is_call).count()
    }

    /// Changes whenever a call starts to wait.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.added.subscribe()
    }

    pub(crate) fn get(&self, principal: &Principal, id_prefix: &str) -> Result<PendingApproval> {
        let waiting = lock(&self.waiting);
        let index = position(&waiting, principal, id_prefix)?;
        Ok(waiting[index].pending.clone())
    }

    /// The approvals of a call and of the calls nested in it, except those whose IDs are in `skip`.
    pub(crate) fn of_call(&self, call_id: &str, skip: &[String]) -> Vec<Approval> {
        let mut approvals = Vec::new();
        for call in lock(&self.waiting).iter() {
            let approval = &call.pending.approval;
            let belongs =
                approval.call_id == call_id || approval.parent_call_id.as_deref() == Some(call_id);
            if belongs && !skip.contains(&approval.call_id) {
                approvals.push(approval.clone());
            }
        }
        approvals
    }

    /// Makes `call_id` the parent of the sandbox's connections that have none, and that began to wait at `since_ms` or later.
    pub(crate) fn claim_connections(
        &self,
        sandbox: &str,
        call_id: &str,
        since_ms: i64,
    ) -> Vec<Approval> {
        let mut claimed = Vec::new();
        for call in lock(&self.waiting).iter_mut() {
            let PendingApproval {
                approval, always, ..
            } = &mut call.pending;
            if matches!(always, Always::Host(_))
                && approval.sandbox == sandbox
                && approval.parent_call_id.is_none()
                && approval.asked_ms >= since_ms
            {
                approval.parent_call_id = Some(call_id.into());
                claimed.push(approval.clone());
            }
        }
        if !claimed.is_empty() {
            // A retry that has joined the call looks for its approvals again.
            self.added.send_replace(());
        }
        claimed
    }

    pub(crate) fn answer(
        &self,
        principal: &Principal,
        id_prefix: &str,
        answer: Answer,
    ) -> Result<()> {
        let mut waiting = lock(&self.waiting);
        let index = position(&waiting, principal, id_prefix)?;
        let call = waiting.remove(index);
        let _ = call.sender.send((answer, principal.actor()));
        Ok(())
    }
}

#[async_trait]
impl ConnectionApprover for Approvals {
    async fn approve(
        &self,
        team: &str,
        approval: Approval,
        host: HostPattern,
    ) -> Result<(Answer, String)> {
        self.check_capacity(&approval, 0)?;
        let pending = PendingApproval {
            approval,
            always: Always::Host(host),
            patch: Arc::default(),
        };
        let ticket = self.ask(team, pending, 0);
        Ok(ticket.answer(TIMEOUT).await)
    }
}

impl WaitingCall {
    fn is_visible_to(&self, principal: &Principal) -> bool {
        principal.sees(&self.team, &self.pending.approval.sandbox)
    }
}

/// Finds the one visible call whose ID starts with `prefix`.
fn position(waiting: &[WaitingCall], principal: &Principal, prefix: &str) -> Result<usize> {
    let is_match = |call: &WaitingCall| {
        !prefix.is_empty()
            && call.is_visible_to(principal)
            && call.pending.approval.call_id.starts_with(prefix)
    };
    let hint = "`sandboxctl approvals` lists the calls that wait, and `sandboxctl result` says how one ended";
    let Some(index) = waiting.iter().position(is_match) else {
        return Err(Reason::NotFound
            .because(format!("no call {prefix:?} is waiting for approval"))
            .hint(hint));
    };
    if waiting[index + 1..].iter().any(is_match) {
        return Err(Reason::AmbiguousMatch
            .because(format!("several waiting calls start with {prefix:?}"))
            .hint(hint));
    }
    Ok(index)
}

impl Ticket<'_> {
    /// Waits for the answer, and returns it with the actor who gave it.
    pub(crate) async fn answer(mut self, timeout: Duration) -> (Answer, String) {
        match tokio::time::timeout(timeout, &mut self.receiver).await {
            Ok(Ok(answer)) => answer,
            _ => (Answer::Expired, "timeout".into()),
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.approvals.waiting).retain(|call| call.pending.approval.call_id != self.call_id);
    }
}

/// What is wrong with a reply, in words that complete "the answer ...".
pub fn reply_problem(question: &Question, reply: &Reply) -> Option<String> {
    let choices = &question.choices;
    let values = &reply.values;
    if values.iter().map(String::len).sum::<usize>() > MAX_REPLY_BYTES {
        return Some("is longer than 64 KiB".into());
    }
    if !choices.is_empty() && !values.iter().all(|value| choices.contains(value)) {
        return Some(format!("is none of: {}", choices.join(", ")));
    }
    if values.len() != 1 && !question.multiple {
        return Some("must be one value".into());
    }
    None
}

/// Checks that `replies` answer `questions`. A plain request for approval has no questions.
pub(crate) fn validate_replies(
    call_id: &str,
    questions: &[Question],
    replies: &[Reply],
) -> Result<()> {
    if questions.is_empty() && !replies.is_empty() {
        return Err(Reason::InvalidInput
            .because("this call asks no question")
            .hint("approve it, or deny it"));
    }
    let invalid = |message: String| {
        let hint = format!("it still waits: `sandboxctl answer {call_id} ANSWER...` answers it");
        Reason::InvalidInput.because(message).hint(hint)
    };
    if questions.len() != replies.len() {
        let count = questions.len();
        return Err(invalid(format!(
            "this call needs one answer for each of its questions, of which it has {count}"
        )));
    }
    for (index, (question, reply)) in questions.iter().zip(replies).enumerate() {
        if let Some(problem) = reply_problem(question, reply) {
            return Err(invalid(format!("answer {} {problem}", index + 1)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_unanswered_call_expires_and_can_no_longer_be_approved() {
        let approvals = Approvals::default();
        let approve = |id| approvals.answer(&Principal::owner(), id, Answer::Approved(Vec::new()));
        let approval = Approval {
            call_id: "abc".into(),
            ..Approval::default()
        };
        let pending = PendingApproval {
            approval,
            always: Always::Rules(Ok(Vec::new())),
            patch: Arc::default(),
        };
        let ticket = approvals.ask("a", pending, 0);
        assert_eq!(approve("").unwrap_err().reason, Reason::NotFound);

        let (answer, _) = ticket.answer(Duration::from_millis(1)).await;
        assert_eq!(answer, Answer::Expired);
        assert_eq!(approve("abc").unwrap_err().reason, Reason::NotFound);
    }
}
