//! A sandbox's sub-agents, and the messages between them. They last as long as this controller.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_sandbox::{Sandbox, Sandboxes};
use sandboxctl_tools::tool::SubagentRequest;
use sandboxd_proto::{
    Reason, Result,
    controller::{ForkRequest, Lifetimes},
};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, OwnedMutexGuard};

use super::conversation::Conversation;

pub(super) const LEAD: &str = "lead";
/// How many sub-agents a sandbox remembers.
const MAX_MEMBERS: usize = 64;
const MAX_FORKS: usize = 32;
const MAX_UNREAD: usize = 32;
/// A fork has the ID of the lead's sandbox under this label.
const PARENT_LABEL: &str = "parent";
/// If the lead's sandbox has a lease, its forks stop after this long without use. They keep their files.
const FORK_IDLE_MS: u64 = 3_600_000;

/// By sandbox ID.
#[derive(Default)]
pub(crate) struct Teams(Arc<Mutex<HashMap<String, Arc<Team>>>>);

pub(super) struct Team {
    /// The lead's sandbox.
    pub sandbox: Arc<Sandbox>,
    /// Held while a lead agent works.
    lead_lock: AsyncMutex<()>,
    /// Held while forks are counted and one is made.
    fork_lock: AsyncMutex<()>,
    /// Oldest first.
    members: Mutex<Vec<Member>>,
    /// By recipient.
    unread: Mutex<HashMap<String, Vec<String>>>,
}

pub(super) struct Member {
    pub name: String,
    pub parent: AgentIdentity,
    pub request: SubagentRequest,
    /// Locked while the agent works.
    pub state: Arc<AsyncMutex<MemberState>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct AgentIdentity {
    pub name: String,
    pub profile: String,
}

#[derive(Default)]
pub(super) struct MemberState {
    pub conversation: Conversation,
    pub fork: Option<Arc<Sandbox>>,
}

/// A member that is not at work, locked so that nobody else wakes it.
pub(super) struct IdleMember {
    pub parent: AgentIdentity,
    pub request: SubagentRequest,
    pub state: OwnedMutexGuard<MemberState>,
}

impl Member {
    fn is_idle(&self) -> bool {
        self.state.try_lock().is_ok()
    }
}

impl Teams {
    /// A sandbox's team is made at its first use, and dropped when the sandbox is removed.
    pub(super) fn of(&self, sandbox: &Arc<Sandbox>) -> Arc<Team> {
        let mut teams = lock(&self.0);
        if let Some(team) = teams.get(&sandbox.id) {
            return team.clone();
        }
        let team = Arc::new(Team {
            sandbox: sandbox.clone(),
            lead_lock: AsyncMutex::default(),
            fork_lock: AsyncMutex::default(),
            members: Mutex::default(),
            unread: Mutex::default(),
        });
        teams.insert(sandbox.id.clone(), team.clone());
        self.drop_team_on_removal(sandbox);
        team
    }

    fn drop_team_on_removal(&self, sandbox: &Sandbox) {
        let teams = self.0.clone();
        let removed = sandbox.removed.clone();
        let id = sandbox.id.clone();
        tokio::spawn(async move {
            removed.cancelled().await;
            lock(&teams).remove(&id);
        });
    }
}

impl Team {
    pub(super) fn take_lead(&self) -> Result<MutexGuard<'_, ()>> {
        self.lead_lock.try_lock().map_err(|_| {
            Reason::AlreadyExists
                .because(format!(
                    "an agent is at work in the sandbox {}",
                    self.sandbox.name
                ))
                .hint("wait for it, or give this task a fork")
        })
    }

    pub(super) fn queue_message(&self, to: &str, message: String) -> Result<()> {
        let mut unread = lock(&self.unread);
        let inbox = unread.entry(to.into()).or_default();
        if inbox.len() == MAX_UNREAD {
            return Err(Reason::LimitExceeded
                .because(format!("{to} has {MAX_UNREAD} messages yet to read"))
                .hint("put the rest in your answer"));
        }
        inbox.push(message);
        Ok(())
    }

    pub(super) fn take_messages(&self, name: &str) -> Vec<String> {
        lock(&self.unread).remove(name).unwrap_or_default()
    }

    pub(super) fn has_messages(&self, name: &str) -> bool {
        lock(&self.unread).contains_key(name)
    }

    /// A full team makes room by removing its oldest idle member.
    pub(super) fn add_member(&self, member: Member) -> Result<()> {
        let mut members = lock(&self.members);
        if member.name == LEAD || members.iter().any(|other| other.name == member.name) {
            return Err(Reason::AlreadyExists
                .because(format!("an agent is named {}", member.name))
                .hint("choose another name, or send it a message"));
        }
        if members.len() == MAX_MEMBERS {
            let Some(index) = members.iter().position(Member::is_idle) else {
                return Err(Reason::LimitExceeded
                    .because(format!("{MAX_MEMBERS} sub-agents are at work"))
                    .hint("wait for some to end"));
            };
            let oldest = members.remove(index);
            self.take_messages(&oldest.name);
        }
        members.push(member);
        Ok(())
    }

    pub(super) fn remove_member(&self, name: &str) {
        lock(&self.members).retain(|member| member.name != name);
    }

    pub(super) fn remove_idle_members(&self) {
        let mut members = lock(&self.members);
        for member in members.extract_if(.., |member| member.is_idle()) {
            self.take_messages(&member.name);
        }
    }

    /// Finds the recipient of a message. Returns `None` for the lead, and for a member that is at work.
    pub(super) fn lock_if_idle(&self, name: &str) -> Result<Option<IdleMember>> {
        if name == LEAD {
            return Ok(None);
        }
        let members = lock(&self.members);
        let reachable = || members.iter().filter(|member| !member.request.is_private);
        let Some(member) = reachable().find(|member| member.name == name) else {
            let mut names = vec![LEAD];
            names.extend(reachable().map(|member| member.name.as_str()));
            return Err(Reason::NotFound
                .because(format!("there is no agent {name:.80}"))
                .hint(format!("the agents are: {}", names.join(", "))));
        };
        let Ok(state) = member.state.clone().try_lock_owned() else {
            return Ok(None);
        };
        Ok(Some(IdleMember {
            parent: member.parent.clone(),
            request: member.request.clone(),
            state,
        }))
    }

    /// Forks `original` for a sub-agent. The fork counts toward the limit of the lead's sandbox.
    pub(super) async fn fork(
        &self,
        sandboxes: &Arc<Sandboxes>,
        principal: &Principal,
        original: &Arc<Sandbox>,
    ) -> Result<Option<Arc<Sandbox>>> {
        let _forking = self.fork_lock.lock().await;
        let lead = &self.sandbox;
        let mut existing = sandboxes.list(&Principal::controller());
        existing.retain(|other| {
            other.team() == lead.team() && other.labels.get(PARENT_LABEL) == Some(&lead.id)
        });
        if existing.len() >= MAX_FORKS {
            return Err(Reason::LimitExceeded
                .because(format!("this sandbox has {MAX_FORKS} forks"))
                .hint("leave fork out, or have the operator remove some"));
        }
        let mut request = ForkRequest::default();
        request.labels.insert(PARENT_LABEL.into(), lead.id.clone());
        if lead.is_held() {
            request.lifetimes = Some(Lifetimes {
                idle_ms: Some(FORK_IDLE_MS),
                ..Default::default()
            });
        }
        let mut forks = sandboxes.fork(principal, original, request).await?;
        Ok(forks.pop())
    }
}
