//! The catalog of each sandbox and each profile.

use std::sync::Arc;

use sandboxctl_config::Origins;
use sandboxctl_host::{
    lock,
    net::Net,
    principal::{Principal, Role},
};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::{Sandbox, Spec};
use sandboxctl_tools::{corpus::Skill, declared::EnabledTools, tool::ProviderContext};
use sandboxd_proto::{Result, controller::ListToolsRequest};

use super::Controller;
use crate::catalog::{Addition, Catalog, ToolSession};

/// A sandbox's tools or a profile's, for listing them and for judging a call.
pub struct CatalogView {
    pub tool_session: Arc<ToolSession>,
    pub means: ProviderContext,
    pub policy: Arc<Policy>,
}

impl Controller {
    /// A catalog is built at the sandbox's first use, and again after a reload has changed the tools.
    pub(super) fn tool_session(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
    ) -> Result<Arc<ToolSession>> {
        let mut tool_sessions = lock(&self.tool_sessions);
        if let Some(tool_session) = tool_sessions.get(&sandbox.id)
            && tool_session.catalog.spec.provenance.tools_revision == sandbox.tools_revision()
        {
            return Ok(tool_session.clone());
        }
        let tool_session = Arc::new(ToolSession::of_sandbox(
            self.catalog(sandbox.current_spec())?,
            &self.store,
            &sandbox.id,
        )?);
        if tool_sessions
            .insert(sandbox.id.clone(), tool_session.clone())
            .is_some()
        {
            return Ok(tool_session);
        }
        let (controller, removed, id) = (
            Arc::downgrade(self),
            sandbox.removed.clone(),
            sandbox.id.clone(),
        );
        tokio::spawn(async move {
            removed.cancelled().await;
            controller
                .upgrade()
                .map(|controller| lock(&controller.tool_sessions).remove(&id))
        });
        Ok(tool_session)
    }

    pub(super) fn catalog(&self, spec: Spec) -> Result<Catalog> {
        let mut builder = self.builder.clone();
        if !spec.options.tools.is_empty() {
            // First, so that no other provider can take one of their names, and with it their rules.
            builder
                .added
                .insert(0, Addition::Provider(Arc::new(self.declared(&spec))));
        }
        Ok(builder.build(spec))
    }

    fn declared(&self, spec: &Spec) -> EnabledTools {
        EnabledTools::new(
            self.shelf.clone(),
            spec.options.tools.clone(),
            spec.options.exposure,
        )
    }

    /// Refuses a spec whose tools cannot work for this team.
    pub(super) fn vet(&self, spec: &Spec, team: &str, origins: &Origins) -> Result<()> {
        if let Some(knowledge) = &spec.options.knowledge {
            self.corpora
                .check(&knowledge.paths)
                .map_err(|failure| origins.blame("knowledge", failure))?;
        }
        if let Some(skills) = &spec.options.skills {
            self.corpora
                .check(&skills.paths)
                .and_then(|()| Skill::check_all(&skills.paths))
                .map_err(|failure| origins.blame("skills", failure))?;
        }
        if spec.options.tools.is_empty() {
            return Ok(());
        }
        self.declared(spec).vet(
            !spec.options.no_workspace,
            team,
            Some(&self.means(team, Arc::new(Net::plain()), None)?),
        )
    }

    /// A caller need not name its sandbox.
    pub fn outlook(
        self: &Arc<Self>,
        principal: &Principal,
        ListToolsRequest {
            sandbox, profile, ..
        }: ListToolsRequest,
    ) -> Result<CatalogView> {
        if let Some(sandbox) =
            sandbox.or_else(|| principal.sandbox.clone().filter(|_| profile.is_none()))
        {
            let sandbox = self.sandboxes.find(principal, &sandbox)?;
            return Ok(CatalogView {
                tool_session: self.tool_session(&sandbox)?,
                means: self.means_in(&sandbox)?,
                policy: sandbox.policy(),
            });
        }
        principal.must_be(Role::Orchestrator, "look at a profile")?;
        let (spec, team) = (
            Spec::of_profile(principal, profile, &self.home)?,
            principal.own_team(),
        );
        self.declared(&spec)
            .vet(!spec.options.no_workspace, team, None)?;
        let net = Net::new(&spec.network, self.vault.of(team)?, &self.home.scratch())?;
        let (means, policy) = (
            self.means(team, Arc::new(net), None)?,
            Arc::new(Policy::new(spec.permissions.clone())?),
        );
        Ok(CatalogView {
            tool_session: Arc::new(ToolSession::new(Arc::new(self.catalog(spec)?))),
            means,
            policy,
        })
    }

    pub fn means_in(&self, sandbox: &Arc<Sandbox>) -> Result<ProviderContext> {
        self.means(
            sandbox.team(),
            sandbox.gateway.net()?,
            Some(sandbox.clone()),
        )
    }

    fn means(
        &self,
        team: &str,
        net: Arc<Net>,
        sandbox: Option<Arc<Sandbox>>,
    ) -> Result<ProviderContext> {
        let (secrets, vault, store) =
            (self.vault.of(team)?, self.vault.clone(), self.store.clone());
        Ok(ProviderContext {
            team: team.into(),
            net,
            secrets,
            vault,
            store,
            corpora: self.corpora.clone(),
            sandbox,
            may_dial: true,
            is_for_host: false,
            user_token: None,
        })
    }
}
