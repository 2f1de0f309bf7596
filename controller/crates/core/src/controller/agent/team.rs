//! A sandbox's sub-agents, and the messages between them. They last as long as this controller.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, atomic::Ordering},
};

use sandboxctl_host::{lock, stamp};
use sandboxctl_sandbox::Sandbox;
use sandboxctl_tools::tool::{AgentCoordinator, Report, SubagentRequest};
use sandboxd_proto::{
    Reason, Result,
    controller::{AgentEnd, ForkRequest, Lifetimes},
};

use super::{Agent, conversation::Conversation};
use crate::controller::{CallOrigin, call_origin::Inner};

pub(super) const LEAD: &str = "lead";
/// How often one task may start or wake a sub-agent, and how many a sandbox remembers.
const MAX_AGENTS: usize = 64;
const MAX_FORKS: usize = 32;
const MAX_UNREAD: usize = 32;
/// A fork has the ID of the lead's sandbox under this label.
const PARENT: &str = "parent";
/// If the lead's sandbox has a lease, its forks stop after this long without use. They keep their files.
const FORK_IDLE_MS: u64 = 3_600_000;

/// By the IDs of their sandboxes.
#[derive(Default)]
pub(crate) struct Teams(Arc<Mutex<HashMap<String, Arc<Team>>>>);

pub(super) struct Team {
    /// The lead's.
    pub sandbox: Arc<Sandbox>,
    lead: tokio::sync::Mutex<()>,
    forking: tokio::sync::Mutex<()>,
    /// Oldest first.
    members: Mutex<Vec<Member>>,
    unread: Mutex<HashMap<String, Vec<String>>>,
}

struct Member {
    name: String,
    /// Its name and its profile.
    parent: (String, String),
    errand: SubagentRequest,
    /// It is locked while the agent works.
    desk: Arc<tokio::sync::Mutex<Desk>>,
}

#[derive(Default)]
struct Desk {
    conversation: Conversation,
    fork: Option<Arc<Sandbox>>,
}

impl Teams {
    pub(super) fn of(&self, sandbox: &Arc<Sandbox>) -> Arc<Team> {
        let new = || {
            let (teams, removed, id) =
                (self.0.clone(), sandbox.removed.clone(), sandbox.id.clone());
            tokio::spawn(async move {
                removed.cancelled().await;
                lock(&teams).remove(&id);
            });
            let (lead, forking, members, unread) = Default::default();
            Arc::new(Team {
                sandbox: sandbox.clone(),
                lead,
                forking,
                members,
                unread,
            })
        };
        lock(&self.0)
            .entry(sandbox.id.clone())
            .or_insert_with(new)
            .clone()
    }
}

impl Team {
    pub(super) fn take_lead(&self) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        self.lead.try_lock().map_err(|_| {
            Reason::AlreadyExists
                .because(format!(
                    "an agent is at work in the sandbox {}",
                    self.sandbox.name
                ))
                .hint("wait for it, or give this task a fork")
        })
    }

    pub(super) fn take_messages(&self, name: &str) -> Vec<String> {
        lock(&self.unread).remove(name).unwrap_or_default()
    }

    pub(super) fn has_messages(&self, name: &str) -> bool {
        lock(&self.unread).contains_key(name)
    }

    pub(super) fn forget_those_that_have_ended(&self) {
        lock(&self.members)
            .extract_if(.., |member| member.desk.try_lock().is_ok())
            .for_each(|member| drop(self.take_messages(&member.name)));
    }

    /// To make room, it forgets the oldest that has ended.
    fn enrol(&self, member: Member) -> Result<()> {
        let mut members = lock(&self.members);
        if member.name == LEAD || members.iter().any(|other| other.name == member.name) {
            return Err(Reason::AlreadyExists
                .because(format!("an agent is named {}", member.name))
                .hint("choose another name, or send it a message"));
        }
        if members.len() == MAX_AGENTS {
            let full = || {
                Reason::LimitExceeded
                    .because(format!("{MAX_AGENTS} sub-agents are at work"))
                    .hint("wait for some to end")
            };
            let place = members
                .iter()
                .position(|other| other.desk.try_lock().is_ok())
                .ok_or_else(full)?;
            self.take_messages(&members.remove(place).name);
        }
        members.push(member);
        Ok(())
    }
}

/// A last reply that was cut off before its first word leaves the parent nothing to work with.
fn require_answer(end: AgentEnd) -> Result<AgentEnd> {
    if end.answer.is_empty() && end.reason != "max_iterations" {
        return Err(Reason::Rejected
            .because(format!(
                "the model's API ended its reply before any text ({})",
                end.reason
            ))
            .hint("reword the task, or divide it"));
    }
    Ok(end)
}

impl Inner {
    /// A model that is not this controller's to run leads the team of its sandbox.
    fn agent(&self) -> Arc<Agent> {
        self.1
            .agent
            .clone()
            .unwrap_or_else(|| Arc::new(Agent::lead(self.0.teams.of(&self.1.sandbox), None)))
    }

    fn identity(&self, agent: &Agent) -> (String, String) {
        (
            agent.name.clone(),
            self.1.tool_session.catalog.spec.profile.clone(),
        )
    }

    fn delegate(&self, above: &Agent, name: &str, errand: &SubagentRequest) -> Result<CallOrigin> {
        if above.job.errands.fetch_add(1, Ordering::Relaxed) >= MAX_AGENTS {
            return Err(Reason::LimitExceeded
                .because(format!("this task has had {MAX_AGENTS} runs of sub-agents"))
                .hint("do the rest yourself"));
        }
        self.0.subagent(&self.1, above, name, errand)
    }

    async fn work(
        &self,
        mut call_origin: CallOrigin,
        name: &str,
        Desk { conversation, fork }: &mut Desk,
        task: String,
    ) -> Result<Report> {
        call_origin.sandbox = fork.clone().unwrap_or(call_origin.sandbox);
        conversation.begin(task);
        let end = self
            .0
            .converse(call_origin, conversation, None, &|_| Ok(()))
            .await
            .and_then(require_answer);
        let fork = fork.as_ref().map(|fork| fork.id.clone());
        let place = fork
            .as_ref()
            .map(|id| format!(" in the sandbox {id}"))
            .unwrap_or_default();
        let end = end.map_err(|failure| sandboxd_proto::Failure {
            message: format!(
                "the agent {name} failed{place}, perhaps with part of its work done: {}",
                failure.message
            ),
            ..failure
        })?;
        Ok(Report {
            name: name.into(),
            end,
            fork,
        })
    }

    async fn fork(&self, team: &Arc<Team>) -> Result<Option<Arc<Sandbox>>> {
        let (
            controller,
            team,
            CallOrigin {
                principal, sandbox, ..
            },
        ) = (self.0.clone(), team.clone(), self.1.clone());
        // It goes on to its end, so that no half of a sandbox is left.
        let fork = tokio::spawn(async move {
            let (_turn, lead) = (team.forking.lock().await, &team.sandbox);
            let all = controller
                .sandboxes
                .list(&sandboxctl_host::principal::Principal::controller());
            if all
                .iter()
                .filter(|other| {
                    other.team() == lead.team() && other.labels.get(PARENT) == Some(&lead.id)
                })
                .count()
                >= MAX_FORKS
            {
                return Err(Reason::LimitExceeded
                    .because(format!("this sandbox has {MAX_FORKS} forks"))
                    .hint("leave fork out, or have the operator remove some"));
            }
            let lifetimes = lead.is_held().then(|| Lifetimes {
                idle_ms: Some(FORK_IDLE_MS),
                ..Default::default()
            });
            let request = ForkRequest {
                labels: [(PARENT.into(), lead.id.clone())].into(),
                lifetimes,
                ..Default::default()
            };
            controller
                .sandboxes
                .fork(&principal, &sandbox, request)
                .await
        });
        Ok(fork
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))??
            .pop())
    }
}

#[tonic::async_trait]
impl AgentCoordinator for Inner {
    fn membership(&self) -> (String, String) {
        let agent = self.agent();
        (agent.team.sandbox.id.clone(), agent.name.clone())
    }

    async fn spawn(&self, mut errand: SubagentRequest) -> Result<Report> {
        let (above, desk, task) = (
            self.agent(),
            Arc::<tokio::sync::Mutex<Desk>>::default(),
            std::mem::take(&mut errand.task),
        );
        errand.is_private |= self.1.is_for_host;
        let name =
            errand
                .name
                .clone()
                .unwrap_or(format!("{}-{}", errand.profile, stamp::new_id(3)?));
        let (call_origin, mut own, is_forked) = (
            self.delegate(&above, &name, &errand)?,
            desk.clone().lock_owned().await,
            errand.fork,
        );
        above.team.enrol(Member {
            name: name.clone(),
            parent: self.identity(&above),
            errand,
            desk,
        })?;
        if is_forked {
            own.fork = self
                .fork(&above.team)
                .await
                .inspect_err(|_| lock(&above.team.members).retain(|member| member.name != name))?;
        }
        self.work(call_origin, &name, &mut own, task).await
    }

    async fn send(&self, to: &str, message: &str) -> Result<Option<Report>> {
        let (sender, message) = (
            self.agent(),
            &*self.1.sandbox.recorder.secrets.redactor().text(message),
        );
        let (team, letter) = (
            &sender.team,
            format!(
                "[A message from the agent {}, and not from the user]\n{message}",
                sender.name
            ),
        );
        let ended = {
            let members = lock(&team.members);
            let reachable = || members.iter().filter(|member| !member.errand.is_private);
            let member = reachable().find(|member| member.name == to);
            if member.is_none() && to != LEAD {
                let names = Vec::from_iter(
                    [LEAD]
                        .into_iter()
                        .chain(reachable().map(|member| member.name.as_str())),
                );
                return Err(Reason::NotFound
                    .because(format!("there is no agent {to:.80}"))
                    .hint(format!("the agents are: {}", names.join(", "))));
            }
            member.and_then(|member| {
                Some((
                    member.desk.clone().try_lock_owned().ok()?,
                    member.parent == self.identity(&sender),
                    member.errand.clone(),
                ))
            })
        };
        match ended {
            Some((desk, _, errand)) if errand.fork && desk.fork.is_none() => Err(Reason::NotFound
                .because(format!("the agent {to} never began"))
                .hint("start another")),
            Some((mut desk, true, errand)) if !self.1.is_for_host => self
                .work(
                    self.delegate(&sender, to, &errand)?,
                    to,
                    &mut desk,
                    message.into(),
                )
                .await
                .map(Some),
            Some(_) => Err(Reason::PermissionDenied
                .because(format!(
                    "the agent {to} has ended, and only the one that started it can wake it"
                ))
                .hint("tell lead")),
            None => match lock(&team.unread).entry(to.into()).or_default() {
                unread if unread.len() == MAX_UNREAD => Err(Reason::LimitExceeded
                    .because(format!("{to} has {MAX_UNREAD} messages yet to read"))
                    .hint("put the rest in your answer")),
                unread => {
                    unread.push(letter);
                    Ok(None)
                }
            },
        }
    }

    fn take_messages(&self) -> Vec<String> {
        // The loop passes them on by itself.
        if self.1.agent.is_some() {
            Vec::new()
        } else {
            self.agent().team.take_messages(LEAD)
        }
    }

    async fn hand_off(&self, profile: &str, note: &str) -> Result<Option<Report>> {
        let agent = self.agent();
        let next = self.0.successor(&self.1, &agent, profile)?;
        if self.1.agent.is_none() {
            let _sole = agent.team.take_lead()?;
            return self
                .work(next, profile, &mut Desk::default(), note.into())
                .await
                .map(Some);
        }
        match &mut *lock(&agent.next) {
            Some(_) => Err(Reason::AlreadyExists
                .because("the task is already handed off")
                .hint("make one handoff at a time")),
            empty => {
                *empty = Some((next, note.into()));
                Ok(None)
            }
        }
    }
}
