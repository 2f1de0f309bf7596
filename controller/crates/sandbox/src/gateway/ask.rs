//! With `network.ask`, a connection to a host that is not allowed waits for an operator.

use std::{collections::HashMap, sync::Arc};

use sandboxctl_config::HostPattern;
use sandboxctl_host::{lock, net::HOST_LOOPBACK_NAME, store::Status, time::now_ms};
use sandboxctl_policy::Answer;
use sandboxd_proto::{Reason, Result, controller::Approval};
use tokio::sync::{Semaphore, watch};
use tonic::async_trait;

use super::{Endpoint, Gateway, record::ConnectionRecord};

/// A connection to any further host is refused, so that a sandbox cannot bury the operator in requests.
const MAX_PENDING: usize = 16;
/// Further connections to a host that waits are refused. A connection keeps its place even if its program has given up, so
/// a retry loop would otherwise crowd out those to allowed hosts.
const MAX_WAITING_CONNECTIONS: usize = 32;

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

struct PendingApproval {
    id: String,
    outcome: watch::Receiver<Option<Outcome>>,
    /// Has a permit for each further connection that may wait.
    places: Arc<Semaphore>,
}

/// The approvals that wait. All connections to one endpoint share one.
#[derive(Default)]
pub(super) struct PendingApprovals(HashMap<Endpoint, PendingApproval>);

impl Gateway {
    /// In a group, a name with no dot is for a member, even if that has yet to join.
    pub(super) fn asks_about(&self, host: &str) -> bool {
        let is_for_member = self.group.is_some() && !host.contains(['.', ':']);
        self.asks() && !is_for_member && host != HOST_LOOPBACK_NAME
    }

    /// Asks for approval of `endpoint`, or joins the request that waits already. Returns `None` if it may not ask.
    pub(super) fn ask(
        self: &Arc<Self>,
        endpoint: &Endpoint,
    ) -> Option<impl Future<Output = Outcome> + use<>> {
        if !self.asks_about(&endpoint.host) {
            return None;
        }
        let mut pending = lock(&self.pending_approvals);
        // A request whose task was cancelled has no sender.
        pending
            .0
            .retain(|_, approval| approval.outcome.has_changed().is_ok());
        if !pending.0.contains_key(endpoint) {
            if pending.0.len() >= MAX_PENDING || !self.limits.refused.try_take() {
                return None;
            }
            let record = self.record_pending(&endpoint.to_string()).ok()?;
            let (sender, receiver) = watch::channel(None);
            let approval = PendingApproval {
                id: record.entry.id.clone(),
                outcome: receiver,
                places: Arc::new(Semaphore::new(MAX_WAITING_CONNECTIONS)),
            };
            pending.0.insert(endpoint.clone(), approval);
            // The request outlives a program that gives up, so that `approve --always` still helps its next attempt.
            self.spawn(self.clone().run_approval(endpoint.clone(), record, sender));
        }
        let PendingApproval {
            id,
            outcome,
            places,
        } = &pending.0[endpoint];
        let mut outcome = outcome.clone();
        let place = places.clone().try_acquire_owned();
        let note = Reason::Denied
            .because(format!("a connection to {endpoint} waits for approval"))
            .hint(format!("the operator can run `sandboxctl approve {id}`"));
        let note = self.recorder.secrets.redactor().failure(note);
        lock(&self.refusals).push_pending(note.clone(), id.clone());
        if place.is_err() {
            // A refusal stands even if it cannot be recorded.
            let _ = self.record_refusal("connect", &endpoint.to_string(), &note);
        }
        Some(async move {
            let _place = place.map_err(|_| note)?;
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
        match answer {
            Answer::Approved(_) => Ok(()),
            Answer::Denied(denial) => {
                Err(Reason::Denied
                    .because(denial.describe(&format!("the connection to {endpoint}"))))
            }
            Answer::Expired => Err(self.unlisted_error(&endpoint.pattern())),
        }
    }
}
