//! Agents that work under another profile than their sandbox's: sub-agents, and the targets of handoffs.

use std::sync::Arc;

use sandboxctl_config::{Declarations, Endpoint, Mode, Options, Origins, Permissions};
use sandboxctl_host::principal::Principal;
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    settings::{Delegation, ProfileSpec},
    tool::{SubagentRequest, Via},
};
use sandboxd_proto::{Reason, Result};

use super::Agent;
use crate::{
    catalog::ToolSession,
    controller::{CallOrigin, Controller},
};

/// A sub-agent this far below the lead starts none.
const MAX_DEPTH: usize = 3;

/// How a profile uses a peer, which is another profile that it names.
#[derive(Clone, Copy, PartialEq)]
enum PeerKind {
    Subagent,
    Handoff,
}

pub(super) fn model_of(spec: &Spec) -> Result<&Endpoint> {
    let profile = &spec.profile;
    spec.tools.options.model.as_ref().ok_or_else(|| {
        let hint = format!(
            r#"add model = {{ base_url = "...", name = "..." }} to [profile.{profile}] in config.toml, and run `sandboxctl update ID --reload`"#
        );
        Reason::Setup.because(format!("the sandbox's profile, {profile}, has no model")).hint(hint)
    })
}

impl Controller {
    /// Refuses a spec that names a profile whose agent could not work in its sandbox.
    pub(in crate::controller) fn validate_peers(
        &self,
        spec: &Spec,
        principal: &Principal,
        origins: &Origins,
    ) -> Result<()> {
        let options = &spec.tools.options;
        let declared = if options.tools.is_empty() {
            Default::default()
        } else {
            Declarations::read(&self.home.config)?.tools
        };
        let validate = |key: &str, name: &str, kind| {
            self.validate_peer(spec, principal, name, kind)
                .map_err(|failure| origins.locate_error(key, failure))
        };
        for peer in &options.subagents {
            validate("subagents", &peer.name, PeerKind::Subagent)?;
        }
        for peer in &options.handoffs {
            validate("handoffs", &peer.name, PeerKind::Handoff)?;
        }
        for name in &options.tools {
            if let Some(tool) = declared.get(name)
                && let Some(profile) = &tool.profile
            {
                validate("tools", profile, PeerKind::Subagent)?;
            }
        }
        Ok(())
    }

    fn validate_peer(
        &self,
        spec: &Spec,
        principal: &Principal,
        name: &str,
        kind: PeerKind,
    ) -> Result<()> {
        let team = principal.own_team();
        let peer = self.load_peer(principal, team, name)?;
        if kind == PeerKind::Handoff && peer.has_files() && !spec.has_files() {
            return Err(Reason::Setup
                .because(format!(
                    "the profile {name} needs a sandbox, and would be handed none"
                ))
                .hint("give this profile one"));
        }
        let effective = match kind {
            PeerKind::Handoff => spec.handed_to(peer),
            PeerKind::Subagent => spec.shared_with(&peer),
        };
        if effective.tools.options.model.is_none() {
            return Err(Reason::Setup
                .because(format!("neither this profile nor {name} has a model"))
                .hint("add `model` to one"));
        }
        let secrets = self.vault.for_team(team)?;
        for (_, secret_name) in effective.secrets() {
            secrets.get(secret_name)?;
        }
        self.validate_tools_for_team(&effective, team, &Origins::default())
    }

    /// Reads a profile afresh, as the team may see it.
    fn load_peer(&self, principal: &Principal, team: &str, profile: &str) -> Result<Spec> {
        let in_team = Principal {
            team: Some(team.into()),
            ..principal.clone()
        };
        Spec::of_profile(&in_team, Some(profile.into()), &self.home)
    }

    /// The same agent in the same sandbox, with the tools and the rules of another profile.
    pub(super) fn handoff_origin(
        &self,
        origin: &CallOrigin,
        agent: &Agent,
        profile: &str,
    ) -> Result<CallOrigin> {
        let peer = self.load_peer(&origin.principal, origin.sandbox.team(), profile)?;
        let spec = origin.tool_session.catalog.spec.handed_to(peer);
        let agent = agent.after_handoff(Policy::new(spec.permissions.clone())?);
        self.agent_origin(origin, agent, spec, Vec::new())
    }

    /// A sub-agent, which can do only what both its parent and its own profile allow.
    pub(super) fn subagent_origin(
        &self,
        parent_origin: &CallOrigin,
        parent: &Agent,
        name: &str,
        request: &SubagentRequest,
    ) -> Result<CallOrigin> {
        let parent_catalog = &parent_origin.tool_session.catalog;
        let team = parent_origin.sandbox.team();
        let mut own = self.load_peer(&parent_origin.principal, team, &request.profile)?;
        let depth = parent.depth() + 1;
        if depth > MAX_DEPTH {
            return Err(Reason::LimitExceeded
                .because(format!("sub-agents go only {MAX_DEPTH} deep"))
                .hint("do the work yourself"));
        }
        let mut spec = parent_catalog.spec.shared_with(&own);
        if depth == MAX_DEPTH {
            spec.tools.options.subagents.clear();
        }
        if parent_origin.is_for_host {
            // No other model may learn what the host gave this one.
            spec.tools.options.team = false;
        }

        let mut policies = vec![Policy::new(own.permissions.clone())?];
        if request.only_reads {
            policies.push(Policy::new(Permissions {
                mode: Mode::ReadOnly,
                ..Default::default()
            })?);
        }
        let agent = parent.subagent(name, policies);

        // Only the sub-agent's own list says which profiles it may start.
        let options = Options {
            subagents: spec.tools.options.subagents.clone(),
            ..own.tools.options
        };
        let mut bounds = Vec::new();
        for inherited in &parent_catalog.ancestor_specs {
            let mut bound = Spec::clone(inherited);
            bound.tools.options = options.clone();
            bounds.push(Arc::new(bound));
        }
        own.tools.options = options;
        bounds.push(Arc::new(own));
        self.agent_origin(parent_origin, agent, spec, bounds)
    }

    /// The origin of `agent`'s calls, with a tool session of its own.
    fn agent_origin(
        &self,
        base: &CallOrigin,
        agent: Agent,
        spec: Spec,
        bounds: Vec<Arc<Spec>>,
    ) -> Result<CallOrigin> {
        let mut catalog = self.catalog(spec)?;
        catalog.ancestor_specs = bounds;
        let agent = Arc::new(agent);
        let mut origin = base.clone();
        origin.tool_session = Arc::new(ToolSession::new(Arc::new(catalog)));
        origin.via = Via::Model;
        if agent.task.events.is_some() {
            origin.caller = agent.clone();
        }
        origin.agent = Some(agent);
        Ok(origin)
    }
}
