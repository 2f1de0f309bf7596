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
    /// preparing may use the operator's credential. A plan that `is_already_done` needs no approval.
    ///
    /// `further_rulings` are those on what only the plan reveals. They can make this ruling stricter.
    pub async fn prepare<Plan>(
        &mut self,
        prepare: impl Future<Output = Result<Plan>>,
        further_rulings: impl FnOnce(&Plan) -> Vec<Self>,
        is_already_done: impl FnOnce(&Plan) -> bool,
    ) -> Result<Verdict<Plan>> {
        if self.decision == Decision::Deny {
            return Ok(self.refuse());
        }
        let plan = prepare.await?;
        for ruling in further_rulings(&plan) {
            self.tighten(ruling);
        }
        if self.decision == Decision::Deny {
            return Ok(self.refuse());
        }
        if self.decision == Decision::Ask && !is_already_done(&plan) {
            return Ok(Verdict::Ask(PendingPlan(plan)));
        }
        Ok(Verdict::Allow(Permit {
            plan,
            approval: None,
        }))
    }

    fn refuse<Plan>(&self) -> Verdict<Plan> {
        Verdict::Deny(denial(format!("this call is denied: {}", self.why)))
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
    Denied(Denial),
    Expired,
}

/// A refusal to approve.
#[derive(Debug, PartialEq)]
pub struct Denial {
    /// An MCP client has refused, and not an operator.
    pub by_client: bool,
    pub reason: Option<String>,
}

impl Denial {
    /// Says who has denied `what`, and why.
    pub fn describe(&self, what: &str) -> String {
        let who = if self.by_client {
            "the MCP client"
        } else {
            "the operator"
        };
        match &self.reason {
            Some(reason) => format!("{who} denied {what}: {reason}"),
            None => format!("{who} denied {what}"),
        }
    }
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
            Answer::Denied(denied) if denied.by_client && denied.reason.is_none() => {
                Err(denial(denied.describe("this call")).hint(
                    "nothing was done; ask the user. If they saw no form, their client declines every form, and \
                     `approver = \"operator\"` in the profile's permissions makes calls wait for `sandboxctl approve`",
                ))
            }
            Answer::Denied(denied) => Err(denial(denied.describe("this call"))),
            Answer::Expired => Err(denial("nobody approved this call in time".into())),
        }
    }
}

fn denial(message: String) -> Failure {
    Reason::Denied
        .because(message)
        .hint("nothing was done; take another approach, or ask the user")
}
