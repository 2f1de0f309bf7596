//! Decides whether a call may run. It does no I/O.
//!
//! A tool runs only on a [`Permit`], which owns what the tool prepared and which only this module can make. So a path
//! that skips policy does not compile, and what was approved is what runs.

use sandboxd_proto::{Failure, Reason, Result};

use crate::config::Mode;

/// What one call would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Changes nothing, or only the agent's own notes.
    Read,
    EditInsideWorkspace,
    EditElsewhere,
    /// Runs a command, or steers one.
    Execute,
}

pub(crate) enum Verdict<Plan> {
    Allow(Permit<Plan>),
    Ask(Held<Plan>),
    Deny(Failure),
}

/// The right to carry out one plan.
pub(crate) struct Permit<Plan>(Plan);

impl<Plan> Permit<Plan> {
    pub(crate) fn into_plan(self) -> Plan {
        self.0
    }
}

/// A plan that waits for an operator.
pub(crate) struct Held<Plan>(Plan);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Approved,
    Denied(Option<String>),
    Expired,
}

impl<Plan> Held<Plan> {
    /// For pinning what the operator is about to be shown.
    pub(crate) fn plan(&mut self) -> &mut Plan {
        &mut self.0
    }

    pub(crate) fn settle(self, answer: Answer) -> Result<Permit<Plan>> {
        let message = match answer {
            Answer::Approved => return Ok(Permit(self.0)),
            Answer::Denied(None) => "the operator denied this call".to_owned(),
            Answer::Denied(Some(reason)) => format!("the operator denied this call: {reason}"),
            Answer::Expired => "nobody approved this call in time".to_owned(),
        };
        Err(Reason::Denied.because(message).hint("nothing was done; take another approach, or ask the user"))
    }
}

pub(crate) fn decide<Plan>(mode: Mode, effect: Effect, plan: Plan) -> Verdict<Plan> {
    match (mode, effect) {
        (Mode::AllowAll, _) | (_, Effect::Read) | (Mode::AcceptEdits, Effect::EditInsideWorkspace) => {
            Verdict::Allow(Permit(plan))
        }
        (Mode::Default | Mode::AcceptEdits, _) => Verdict::Ask(Held(plan)),
        (Mode::ReadOnly, _) => Verdict::Deny(
            Reason::Denied
                .because("this sandbox is in read_only mode, which denies changes and commands")
                .hint("use the tools that only read"),
        ),
    }
}
