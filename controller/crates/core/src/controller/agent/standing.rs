//! Who an agent is, and which tools and rules it works under.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, AtomicUsize},
};

use sandboxctl_config as config;
use sandboxctl_config::{Endpoint, Mode, Origins, Permissions};
use sandboxctl_host::{lock, principal::Principal};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{SubagentRequest, Via};
use sandboxd_proto::{
    Reason, Result,
    controller::{Approval, RunAgentResponse, run_agent_response::Event},
};
use tokio::sync::mpsc::UnboundedSender;

use super::team::{LEAD, Team};
use crate::{
    catalog::{Caller, ToolSession},
    controller::{CallOrigin, Controller},
};

/// A sub-agent this far below the lead starts none.
const MAX_DEPTH: usize = 3;
const USUAL_INSTRUCTIONS: &str = "Do the task with the tools that you are given, and check your work. Then answer in a few \
    sentences, and say what you could not do.";

/// Tokens in and out. Absent once a model has not reported them.
type Tally = Arc<Mutex<Option<(u64, u64)>>>;

pub struct Agent {
    pub name: String,
    pub(super) team: Arc<Team>,
    pub(super) job: Arc<Job>,
    /// The lead's first, and its own last.
    tallies: Vec<Tally>,
    /// After a handoff: the rules in place of the sandbox's.
    handed: Option<Policy>,
    /// What each sub-agent down to this one adds.
    narrowing: Vec<Policy>,
    /// Where a handoff leads once this round is over, with its note.
    pub(super) next: Mutex<Option<(CallOrigin, String)>>,
}

/// What the agents of one task share.
#[derive(Default)]
pub(super) struct Job {
    events: Option<UnboundedSender<RunAgentResponse>>,
    pub steps: AtomicU64,
    /// How often a sub-agent was started or woken.
    pub errands: AtomicUsize,
}

impl Agent {
    pub(super) fn lead(team: Arc<Team>, events: Option<UnboundedSender<RunAgentResponse>>) -> Self {
        let (job, tallies) = (
            Arc::new(Job {
                events,
                ..Job::default()
            }),
            vec![new_tally()],
        );
        Self {
            name: LEAD.into(),
            team,
            job,
            tallies,
            handed: None,
            narrowing: Vec::new(),
            next: Mutex::default(),
        }
    }

    fn copy(&self) -> Self {
        let Self {
            name,
            team,
            job,
            tallies,
            handed,
            narrowing,
            next: _,
        } = self;
        let (name, team, job, tallies) = (name.clone(), team.clone(), job.clone(), tallies.clone());
        Self {
            name,
            team,
            job,
            tallies,
            handed: handed.clone(),
            narrowing: narrowing.clone(),
            next: Mutex::default(),
        }
    }

    /// It follows the lead's sandbox, even from a fork. A mode that the operator gave that sandbox outlasts a handoff.
    pub fn policy(&self) -> Arc<Policy> {
        let mut policy = self.team.sandbox.policy();
        if let Some(handed) = &self.handed {
            let mut handed = handed.within(None);
            if policy.permissions.mode != self.team.sandbox.current_spec().options.mode {
                handed.permissions.mode = policy.permissions.mode;
            }
            policy = Arc::new(handed);
        }
        self.narrowing
            .iter()
            .fold(policy, |outer, own| Arc::new(own.within(Some(outer))))
    }

    pub(super) fn instructions(&self, spec: &Spec) -> String {
        let place = (spec.has_files() && !spec.options.no_workspace).then(|| {
            format!(
                "You work in a sandbox, in {}.",
                spec.working_directory.display()
            )
        });
        let role = spec.options.is_subagent.then(|| {
            format!(
                "You are the sub-agent {}. Your answer goes to the agent that started you.",
                self.name
            )
        });
        let own = spec
            .options
            .instructions
            .clone()
            .unwrap_or(USUAL_INSTRUCTIONS.into());
        Vec::from_iter([Some(own), place, role].into_iter().flatten()).join("\n\n")
    }

    pub(super) fn tell(&self, event: Event) {
        let agent = Some(self.name.clone())
            .filter(|name| name != LEAD)
            .unwrap_or_default();
        if let Some(events) = &self.job.events {
            let _ = events.send(RunAgentResponse {
                agent,
                event: Some(event),
            });
        }
    }

    pub(super) fn spend(&self, tokens: Option<(u64, u64)>) {
        for mut tally in self.tallies.iter().map(|tally| lock(tally)) {
            *tally = tally
                .zip(tokens)
                .map(|(sum, more)| (sum.0.saturating_add(more.0), sum.1.saturating_add(more.1)));
        }
    }

    /// With what its sub-agents spent.
    pub(super) fn spent(&self) -> Option<(u64, u64)> {
        *lock(self.tallies.last()?)
    }
}

fn new_tally() -> Tally {
    Arc::new(Mutex::new(Some((0, 0))))
}

impl Caller for Agent {
    fn asking(&self, approval: Approval) {
        self.tell(Event::Asking(approval));
    }
}

pub(super) fn model_of(spec: &Spec) -> Result<&Endpoint> {
    spec.options.model.as_ref().ok_or_else(|| {
        Reason::Setup.because(format!("the sandbox's profile, {}, has no model", spec.profile)).hint(
            format!(
                r#"add model = {{ base_url = "...", name = "..." }} to [profile.{}] in config.toml, and run `sandboxctl update ID --reload`"#,
                spec.profile
            ),
        )
    })
}

impl Controller {
    /// It is read afresh, as the sandbox's team may see it.
    fn peer(&self, principal: &Principal, team: &str, profile: &str) -> Result<Spec> {
        Spec::of_profile(
            &Principal {
                team: Some(team.into()),
                ..principal.clone()
            },
            Some(profile.into()),
            &self.home,
        )
    }

    /// Refuses a spec that names a profile whose agent could not work in its sandbox.
    pub(in crate::controller) fn vet_peers(
        &self,
        spec: &Spec,
        principal: &Principal,
        origins: &Origins,
    ) -> Result<()> {
        let (options, team) = (&spec.options, principal.own_team());
        let declared = if options.tools.is_empty() {
            Default::default()
        } else {
            config::Declarations::read(&self.home.config)?.tools
        };
        let of_tools = options
            .tools
            .iter()
            .filter_map(|name| Some(("tools", declared.get(name)?.profile.as_ref()?)));
        let named = options
            .subagents
            .iter()
            .map(|peer| ("subagents", &peer.name))
            .chain(options.handoffs.iter().map(|peer| ("handoffs", &peer.name)));
        for (key, name) in named.chain(of_tools) {
            let vet = || {
                let peer = self.peer(principal, team, name)?;
                if key == "handoffs" && peer.has_files() && !spec.has_files() {
                    return Err(Reason::Setup
                        .because(format!(
                            "the profile {name} needs a sandbox, and would be handed none"
                        ))
                        .hint("give this profile one"));
                }
                let peer = if key == "handoffs" {
                    spec.handed_to(peer)
                } else {
                    spec.shared_with(&peer)
                };
                if peer.options.model.is_none() {
                    return Err(Reason::Setup
                        .because(format!("neither this profile nor {name} has a model"))
                        .hint("add `model` to one"));
                }
                let secrets = self.vault.of(team)?;
                peer.secrets()
                    .into_iter()
                    .try_for_each(|(_, name)| secrets.get(name).map(drop))?;
                self.vet(&peer, team, &Origins::default())
            };
            vet().map_err(|failure| origins.blame(key, failure))?;
        }
        Ok(())
    }

    /// The same agent in the same sandbox, with the tools and the rules of another profile.
    pub(super) fn successor(
        &self,
        call_origin: &CallOrigin,
        agent: &Agent,
        profile: &str,
    ) -> Result<CallOrigin> {
        let sandbox = &call_origin.sandbox;
        let spec = call_origin.tool_session.catalog.spec.handed_to(self.peer(
            &call_origin.principal,
            sandbox.team(),
            profile,
        )?);
        let agent = Agent {
            handed: Some(Policy::new(spec.permissions.clone())?),
            ..agent.copy()
        };
        self.seated(call_origin, agent, spec, Vec::new())
    }

    /// It has what both the parent and its own profile allow.
    pub(super) fn subagent(
        &self,
        parent: &CallOrigin,
        above: &Agent,
        name: &str,
        errand: &SubagentRequest,
    ) -> Result<CallOrigin> {
        let (catalog, own) = (
            &parent.tool_session.catalog,
            self.peer(&parent.principal, parent.sandbox.team(), &errand.profile)?,
        );
        let (mut spec, mut agent) = (
            catalog.spec.shared_with(&own),
            Agent {
                name: name.into(),
                ..above.copy()
            },
        );
        if agent.tallies.len() > MAX_DEPTH {
            return Err(Reason::LimitExceeded
                .because(format!("sub-agents go only {MAX_DEPTH} deep"))
                .hint("do the work yourself"));
        }
        spec.options
            .subagents
            .retain(|_| agent.tallies.len() < MAX_DEPTH);
        // No model may learn what the host gave it.
        spec.options.team &= !parent.is_for_host;
        agent.tallies.push(new_tally());
        agent.narrowing.push(Policy::new(own.permissions.clone())?);
        if errand.only_reads {
            agent.narrowing.push(Policy::new(Permissions {
                mode: Mode::ReadOnly,
                ..Default::default()
            })?);
        }
        // Which profiles it may start is for its own list alone to say.
        let options = config::Options {
            subagents: spec.options.subagents.clone(),
            ..own.options
        };
        let inherited = catalog.bounds.iter().map(|bound| Spec {
            options: options.clone(),
            ..Spec::clone(bound)
        });
        let bounds = inherited
            .chain([Spec {
                options: options.clone(),
                ..own
            }])
            .map(Arc::new)
            .collect();
        self.seated(parent, agent, spec, bounds)
    }

    fn seated(
        &self,
        call_origin: &CallOrigin,
        agent: Agent,
        spec: Spec,
        bounds: Vec<Arc<Spec>>,
    ) -> Result<CallOrigin> {
        let (mut catalog, agent) = (self.catalog(spec)?, Arc::new(agent));
        catalog.bounds = bounds;
        let caller = if agent.job.events.is_some() {
            agent.clone()
        } else {
            call_origin.caller.clone()
        };
        Ok(CallOrigin {
            tool_session: Arc::new(ToolSession::new(Arc::new(catalog))),
            via: Via::Model,
            caller,
            agent: Some(agent),
            ..call_origin.clone()
        })
    }
}
