//! The catalog of each sandbox and each profile.

use std::sync::Arc;

use sandboxctl_config::Origins;
use sandboxctl_host::{
    lock,
    net::Net,
    principal::{Principal, Role},
    secrets::Secrets,
};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::{Sandbox, Spec};
use sandboxctl_tools::{
    corpus::Skill,
    declared::EnabledTools,
    settings::ProfileSpec,
    tool::{ToolScope, ToolServices},
};
use sandboxd_proto::{Result, controller::ListToolsRequest};

use super::Controller;
use crate::catalog::{Addition, Catalog, ToolSession};

/// A sandbox's tools or a profile's, for listing them and for judging a call.
pub(crate) struct CatalogView {
    pub tool_session: Arc<ToolSession>,
    pub services: ToolServices,
    pub policy: Arc<Policy>,
}

impl Controller {
    /// A sandbox's own session. Its catalog is built at the first use, and again after a reload has changed the tools.
    pub(super) fn tool_session(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
    ) -> Result<Arc<ToolSession>> {
        let mut sessions = lock(&self.tool_sessions);
        if let Some(session) = sessions.get(&sandbox.id)
            && session.catalog.spec.provenance.tools_revision == sandbox.tools_revision()
        {
            return Ok(session.clone());
        }
        let catalog = self.catalog(sandbox.current_spec())?;
        let session = Arc::new(ToolSession::of_sandbox(catalog, &self.store, &sandbox.id)?);
        let previous = sessions.insert(sandbox.id.clone(), session.clone());
        if previous.is_none() {
            self.drop_tool_session_on_removal(sandbox);
        }
        Ok(session)
    }

    fn drop_tool_session_on_removal(self: &Arc<Self>, sandbox: &Sandbox) {
        let controller = Arc::downgrade(self);
        let removed = sandbox.removed.clone();
        let id = sandbox.id.clone();
        tokio::spawn(async move {
            removed.cancelled().await;
            if let Some(controller) = controller.upgrade() {
                // The session may close connections as it is dropped, so it outlives the lock.
                let _session = lock(&controller.tool_sessions).remove(&id);
            }
        });
    }

    pub(super) fn catalog(&self, spec: Spec) -> Result<Catalog> {
        let mut builder = self.builder.clone();
        if !spec.tools.options.tools.is_empty() {
            // Declared tools come first, so that no other provider can take one of their names, and with it their rules.
            let declared = Arc::new(self.declared_tools(&spec));
            builder.added.insert(0, Addition::Provider(declared));
        }
        Ok(builder.build(spec))
    }

    fn declared_tools(&self, spec: &Spec) -> EnabledTools {
        EnabledTools::new(
            self.declared_tools.clone(),
            spec.tools.options.tools.clone(),
            spec.tools.options.exposure,
        )
    }

    /// Fails if the spec's tools cannot work for this team.
    pub(super) fn validate_tools_for_team(
        &self,
        spec: &Spec,
        team: &str,
        origins: &Origins,
    ) -> Result<()> {
        if let Some(knowledge) = &spec.tools.options.knowledge {
            self.corpora
                .check(&knowledge.paths)
                .map_err(|failure| origins.locate_error("knowledge", failure))?;
        }
        if let Some(skills) = &spec.tools.options.skills {
            let blame = |failure| origins.locate_error("skills", failure);
            self.corpora.check(&skills.paths).map_err(blame)?;
            for failure in Skill::check_all(&skills.paths).map_err(blame)? {
                tracing::warn!("a skill is left out: {}", failure.message);
            }
        }
        if spec.tools.options.tools.is_empty() {
            return Ok(());
        }
        let scope = ToolScope::Profile(Arc::new(Net::plain()));
        let services = self.services_for_team(team, self.vault.for_team(team)?, scope);
        let has_sandbox = !spec.tools.options.no_workspace;
        self.declared_tools(spec)
            .validate(has_sandbox, team, Some(&services))
    }

    /// The catalog that a request names. A principal that is tied to one sandbox need not name it.
    pub(crate) fn catalog_view(
        self: &Arc<Self>,
        principal: &Principal,
        request: ListToolsRequest,
    ) -> Result<CatalogView> {
        let mut sandbox = request.sandbox;
        if sandbox.is_none() && request.profile.is_none() {
            sandbox = principal.sandbox.clone();
        }
        match sandbox {
            Some(sandbox) => self.sandbox_catalog_view(principal, &sandbox),
            None => self.profile_catalog_view(principal, request.profile),
        }
    }

    fn sandbox_catalog_view(
        self: &Arc<Self>,
        principal: &Principal,
        sandbox: &str,
    ) -> Result<CatalogView> {
        let sandbox = self.sandboxes.find(principal, sandbox)?;
        Ok(CatalogView {
            tool_session: self.tool_session(&sandbox)?,
            services: self.tool_services(&sandbox)?,
            policy: sandbox.policy(),
        })
    }

    fn profile_catalog_view(
        &self,
        principal: &Principal,
        profile: Option<String>,
    ) -> Result<CatalogView> {
        principal.require_role(Role::Orchestrator, "look at a profile")?;
        let spec = Spec::of_profile(principal, profile, &self.home)?;
        let team = principal.own_team();
        let has_sandbox = !spec.tools.options.no_workspace;
        self.declared_tools(&spec)
            .validate(has_sandbox, team, None)?;

        let secrets = self.vault.for_team(team)?;
        let net = Net::new(&spec.network, secrets.clone(), &self.home.scratch())?;
        let policy = Policy::new(spec.permissions.clone())?;
        let catalog = self.catalog(spec)?;
        Ok(CatalogView {
            tool_session: Arc::new(ToolSession::new(Arc::new(catalog))),
            services: self.services_for_team(team, secrets, ToolScope::Profile(Arc::new(net))),
            policy: Arc::new(policy),
        })
    }

    /// The services of a sandbox's tools, for use outside a call.
    pub(crate) fn tool_services(&self, sandbox: &Arc<Sandbox>) -> Result<ToolServices> {
        // Wrong network settings fail the request here, and not each provider later.
        sandbox.gateway.net()?;
        let team = sandbox.team();
        Ok(self.services_for_team(
            team,
            self.vault.for_team(team)?,
            ToolScope::Sandbox(sandbox.clone()),
        ))
    }

    pub(super) fn services_for_team(
        &self,
        team: &str,
        secrets: Arc<Secrets>,
        scope: ToolScope,
    ) -> ToolServices {
        ToolServices {
            team: team.into(),
            scope,
            secrets,
            vault: self.vault.clone(),
            store: self.store.clone(),
            corpora: self.corpora.clone(),
            may_dial: true,
            is_for_host: false,
            user_token: None,
        }
    }
}
