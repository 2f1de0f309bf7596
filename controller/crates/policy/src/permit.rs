//! From a ruling to the right to run.

use sandboxd_proto::{Failure, Reason, Result, controller::Reply};

use super::{Decision, Ruling};

pub enum Verdict<Plan> {
    Allow(Permit<Plan>),
    Ask(Held<Plan>),
    Deny(Failure),
}

/// The right to carry out one plan.
pub struct Permit<Plan> {
    plan: Plan,
    /// Once someone has said yes: their answers to any questions.
    replies: Option<Vec<Reply>>,
}

impl<Plan> Permit<Plan> {
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// An operator said yes to it.
    pub fn was_approved(&self) -> bool {
        self.replies.is_some()
    }

    pub fn replies(&self) -> &[Reply] {
        self.replies.as_deref().unwrap_or_default()
    }

    pub fn into_plan(self) -> Plan {
        self.plan
    }
}

/// A plan that waits for an operator.
pub struct Held<Plan>(Plan);

#[derive(Debug, PartialEq)]
pub enum Answer {
    /// With the answers to the call's questions, if it has any.
    Approved(Vec<Reply>),
    Denied(Option<String>),
    Expired,
}

impl<Plan> Held<Plan> {
    /// For pinning what the operator is about to be shown.
    pub fn plan(&mut self) -> &mut Plan {
        &mut self.0
    }

    pub fn settle(self, answer: Answer) -> Result<Permit<Plan>> {
        Err(denial(match answer {
            Answer::Approved(replies) => {
                return Ok(Permit {
                    plan: self.0,
                    replies: Some(replies),
                });
            }
            Answer::Denied(None) => "the operator denied this call".to_owned(),
            Answer::Denied(Some(reason)) => format!("the operator denied this call: {reason}"),
            Answer::Expired => "nobody approved this call in time".to_owned(),
        }))
    }
}

impl Ruling {
    /// For a call that the profile itself rules out.
    pub fn refusal(why: String) -> Self {
        Self {
            decision: Decision::Deny,
            rules: Vec::new(),
            narrowest: Err(why.clone()),
            why,
        }
    }

    /// For a call that was waiting. A change of mode since then does not answer for the operator.
    pub fn keep_asking(&mut self) {
        if self.decision == Decision::Allow {
            (self.decision, self.why) = (
                Decision::Ask,
                "it asked before the rules were changed".into(),
            );
        }
    }

    /// For a tool that asks whatever the mode and the allow rules say.
    pub fn insist(&mut self) {
        let why = "the tool requires approval for every call".to_owned();
        if self.decision == Decision::Allow {
            (self.decision, self.rules, self.why) =
                (Decision::Ask, vec!["requires_approval".into()], why.clone());
        }
        self.narrowest = Err(why);
    }

    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// A call that is denied is not even prepared, since preparing may use the operator's credential.
    pub async fn on<Plan>(
        &self,
        prepare: impl Future<Output = Result<Plan>>,
    ) -> Result<Verdict<Plan>> {
        Ok(match self.decision {
            Decision::Allow => Verdict::Allow(Permit {
                plan: prepare.await?,
                replies: None,
            }),
            Decision::Ask => Verdict::Ask(Held(prepare.await?)),
            Decision::Deny => Verdict::Deny(denial(format!("this call is denied: {}", self.why))),
        })
    }
}

fn denial(message: String) -> Failure {
    Reason::Denied
        .because(message)
        .hint("nothing was done; take another approach, or ask the user")
}
