//! Turns a [`Ruling`] into the right to run a call.

use sandboxd_proto::{Failure, Reason, Result, controller::Reply};

use crate::{Decision, Ruling};

/// A ruling together with the call's prepared plan.
pub enum Verdict<Plan> {
    Allow(Permit<Plan>),
    Ask(PendingPlan<Plan>),
    Deny(Failure),
}

impl Ruling {
    /// Awaits `prepare` for the call's plan, unless the call is denied. A denied call is not even prepared, because
    /// preparing may use the operator's credential.
    pub async fn prepare<Plan>(
        &self,
        prepare: impl Future<Output = Result<Plan>>,
    ) -> Result<Verdict<Plan>> {
        match self.decision {
            Decision::Allow => Ok(Verdict::Allow(Permit {
                plan: prepare.await?,
                approval: None,
            })),
            Decision::Ask => Ok(Verdict::Ask(PendingPlan(prepare.await?))),
            Decision::Deny => {
                let message = format!("this call is denied: {}", self.why);
                Ok(Verdict::Deny(denial(message)))
            }
        }
    }
}

/// The right to carry out one plan.
pub struct Permit<Plan> {
    plan: Plan,
    /// Present if an operator approved the call. Holds their replies to the call's questions, if it had any.
    approval: Option<Vec<Reply>>,
}

impl<Plan> Permit<Plan> {
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Whether an operator approved the call, as opposed to the policy allowing it.
    pub fn was_approved(&self) -> bool {
        self.approval.is_some()
    }

    pub fn replies(&self) -> &[Reply] {
        self.approval.as_deref().unwrap_or_default()
    }

    pub fn into_plan(self) -> Plan {
        self.plan
    }
}

/// A plan that waits for an operator's approval.
pub struct PendingPlan<Plan>(Plan);

/// How a request for approval ended.
#[derive(Debug, PartialEq)]
pub enum Answer {
    /// Holds the replies to the call's questions, if it had any.
    Approved(Vec<Reply>),
    /// Holds the operator's reason, if they gave one.
    Denied(Option<String>),
    Expired,
}

impl<Plan> PendingPlan<Plan> {
    /// Mutable, so that a tool can pin the plan to the state that the operator is about to be shown.
    pub fn plan_mut(&mut self) -> &mut Plan {
        &mut self.0
    }

    /// Returns a permit if the answer is an approval, and a denial otherwise.
    pub fn into_permit(self, answer: Answer) -> Result<Permit<Plan>> {
        match answer {
            Answer::Approved(replies) => Ok(Permit {
                plan: self.0,
                approval: Some(replies),
            }),
            Answer::Denied(None) => Err(denial("the operator denied this call".into())),
            Answer::Denied(Some(reason)) => {
                Err(denial(format!("the operator denied this call: {reason}")))
            }
            Answer::Expired => Err(denial("nobody approved this call in time".into())),
        }
    }
}

fn denial(message: String) -> Failure {
    Reason::Denied
        .because(message)
        .hint("nothing was done; take another approach, or ask the user")
}
