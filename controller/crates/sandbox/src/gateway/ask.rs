//! With `network.ask`, a connection to a host that is not allowed waits for an operator.

use std::{collections::HashMap, sync::Arc};

use sandboxctl_config::HostPattern;
use sandboxctl_host::{lock, store::Status, time::now_ms};
use sandboxctl_policy::Answer;
use sandboxd_proto::{Reason, Result, controller::Approval};
use tokio::sync::watch;
use tonic::async_trait;

use super::{Endpoint, Gateway, record::ConnectionRecord};

/// A connection to any further host is refused, so that a sandbox cannot bury the operator in requests.
const MAX_PENDING: usize = 16;

/// Puts a connection before the operators. A higher layer implements it.
#[async_trait]
pub trait ConnectionApprover: Send + Sync {
    /// Returns the answer and the actor who gave it. Approving with `always` allows `host` from then on. Dropping the
    /// future withdraws the request.
    async fn approve(
        &self,
        team: &str,
        approval: Approval,
        host: HostPattern,
    ) -> Result<(Answer, String)>;
}

/// The ID of the approval that was given, or `None` if the settings have changed so that none is needed.
type Outcome = Result<Option<String>>;

/// The approvals that wait. All connections to one endpoint share one.
#[derive(Default)]
pub(super) struct PendingApprovals(HashMap<Endpoint, (String, watch::Receiver<Option<Outcome>>)>);

impl Gateway {
    /// Asks for approval of `endpoint`, or joins the request that waits already. Returns `None` if it may not ask.
    pub(super) fn ask(
        self: &Arc<Self>,
        endpoint: &Endpoint,
    ) -> Option<impl Future<Output = Outcome> + use<>> {
        if !self.settings().ask {
            return None;
        }
        let mut pending = lock(&self.pending_approvals);
        // A request whose task was cancelled has no sender.
        pending
            .0
            .retain(|_, (_, outcome)| outcome.has_changed().is_ok());
        if !pending.0.contains_key(endpoint) {
            if pending.0.len() >= MAX_PENDING {
                return None;
            }
            let record = self.record_pending(&endpoint.to_string()).ok()?;
            let (sender, receiver) = watch::channel(None);
            let id = record.entry.id.clone();
            pending.0.insert(endpoint.clone(), (id, receiver));
            // The request outlives a program that gives up, so that `approve --always` still helps its next attempt.
            self.spawn(self.clone().run_approval(endpoint.clone(), record, sender));
        }
        let (id, mut outcome) = pending.0[endpoint].clone();
        let note = Reason::Denied
            .because(format!("a connection to {endpoint} waits for approval"))
            .hint(format!("the operator can run `sandboxctl approve {id}`"));
        let note = self.recorder.secrets.redactor().failure(note);
        lock(&self.refusals).push_pending(note, id);
        Some(async move {
            let answered = outcome.wait_for(Option::is_some).await;
            let answered = answered.ok().and_then(|outcome| outcome.clone());
            answered.unwrap_or_else(|| Err(Reason::Cancelled.because("the sandbox has stopped")))
        })
    }

    async fn run_approval(
        self: Arc<Self>,
        endpoint: Endpoint,
        mut record: ConnectionRecord,
        sender: watch::Sender<Option<Outcome>>,
    ) {
        let mut settings = self.settings.subscribe();
        let is_settled = async {
            let _ = settings
                .wait_for(|now| {
                    !now.ask || now.pattern_for(&endpoint.host, endpoint.port).is_some()
                })
                .await;
        };
        let approval = self.describe_request(&endpoint, &record);
        let approver = &self.host.connection_approver;
        let answer = tokio::select! {
            biased;
            answer = approver.approve(&self.recorder.team, approval, endpoint.pattern()) => Some(answer),
            () = is_settled => None,
        };
        let outcome = match answer {
            Some(answer) => answer.and_then(|(answer, actor)| {
                record.entry.decided_by = Some(actor);
                self.check_answer(&endpoint, answer)?;
                record.end_ok("approved");
                Ok(Some(record.entry.id.clone()))
            }),
            None => {
                record.end_ok("withdrawn, as the network settings have changed");
                Ok(None)
            }
        };
        if let Err(failure) = &outcome {
            record.entry.end(Status::Denied, &failure.message);
        }
        let mut pending = lock(&self.pending_approvals);
        pending.0.remove(&endpoint);
        lock(&self.refusals).remove_pending(&record.entry.id);
        sender.send_replace(Some(outcome));
    }

    fn describe_request(&self, endpoint: &Endpoint, record: &ConnectionRecord) -> Approval {
        let summary = record.entry.summary();
        let redactor = self.recorder.secrets.redactor();
        let rule = format!("network {}", endpoint.pattern());
        Approval {
            call_id: record.entry.id.clone(),
            sandbox: self.recorder.sandbox.clone(),
            sandbox_name: self.sandbox_name.clone(),
            tool: record.entry.tool.clone(),
            summary: summary.to_owned(),
            detail: format!("A program in the sandbox is connecting to {summary}."),
            reason: "the host is not allowed, and `network.ask` is set".into(),
            narrowest_rules: vec![redactor.text(&rule).into_owned()],
            asked_ms: now_ms(),
            ..Default::default()
        }
    }

    fn check_answer(&self, endpoint: &Endpoint, answer: Answer) -> Result<()> {
        let denied = format!("the operator denied the connection to {endpoint}");
        match answer {
            Answer::Approved(_) => Ok(()),
            Answer::Denied(None) => Err(Reason::Denied.because(denied)),
            Answer::Denied(Some(reason)) => {
                Err(Reason::Denied.because(format!("{denied}: {reason}")))
            }
            Answer::Expired => Err(self.unlisted_error(&endpoint.pattern())),
        }
    }
}
