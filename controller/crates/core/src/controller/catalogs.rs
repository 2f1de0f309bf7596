//! The catalog of each sandbox and each profile.

use std::sync::Arc;

use sandboxctl_config::Origins;
use sandboxctl_host::{
    lock,
    net::Net,
    principal::{Role, Who},
};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::{Sandbox, Spec};
use sandboxctl_tools::{corpus::Skill, declared::Switched, tool::Means};
use sandboxd_proto::{Result, controller::ListToolsRequest};

use super::Controller;
use crate::catalog::{Addition, Catalog, Seat};

/// A sandbox's tools or a profile's, for listing them and for judging a call.
pub struct Outlook {
    pub seat: Arc<Seat>,
    pub means: Means,
    pub policy: Arc<Policy>,
}

impl Controller {
    /// A catalog is built at the sandbox's first use, and again after a reload has changed the tools.
    pub(super) fn seat(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Arc<Seat>> {
        let mut seats = lock(&self.seats);
        if let Some(seat) = seats.get(&sandbox.id)
            && seat.catalog.spec.provenance.tools_revision == sandbox.tools_revision()
        {
            return Ok(seat.clone());
        }
        let seat = Arc::new(Seat::of_sandbox(self.catalog(sandbox.current_spec())?, &self.store, &sandbox.id)?);
        if seats.insert(sandbox.id.clone(), seat.clone()).is_some() {
            return Ok(seat);
        }
        let (controller, removed, id) = (Arc::downgrade(self), sandbox.removed.clone(), sandbox.id.clone());
        tokio::spawn(async move {
            removed.cancelled().await;
            controller.upgrade().map(|controller| lock(&controller.seats).remove(&id))
        });
        Ok(seat)
    }

    pub(super) fn catalog(&self, spec: Spec) -> Result<Catalog> {
        let mut builder = self.builder.clone();
        if !spec.options.tools.is_empty() {
            // First, so that no other provider can take one of their names, and with it their rules.
            builder.added.insert(0, Addition::Provider(Arc::new(self.declared(&spec))));
        }
        Ok(builder.build(spec))
    }

    fn declared(&self, spec: &Spec) -> Switched {
        Switched::new(self.shelf.clone(), spec.options.tools.clone(), spec.options.exposure)
    }

    /// Refuses a spec whose tools cannot work for this team.
    pub(super) fn vet(&self, spec: &Spec, team: &str, origins: &Origins) -> Result<()> {
        if let Some(knowledge) = &spec.options.knowledge {
            self.corpora.check(&knowledge.paths).map_err(|failure| origins.blame("knowledge", failure))?;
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
        who: &Who,
        ListToolsRequest { sandbox, profile, .. }: ListToolsRequest,
    ) -> Result<Outlook> {
        if let Some(sandbox) = sandbox.or_else(|| who.sandbox.clone().filter(|_| profile.is_none())) {
            let sandbox = self.sandboxes.find(who, &sandbox)?;
            return Ok(Outlook {
                seat: self.seat(&sandbox)?,
                means: self.means_in(&sandbox)?,
                policy: sandbox.policy(),
            });
        }
        who.must_be(Role::Orchestrator, "look at a profile")?;
        let (spec, team) = (Spec::of_profile(who, profile, &self.home)?, who.own_team());
        self.declared(&spec).vet(!spec.options.no_workspace, team, None)?;
        let net = Net::new(&spec.network, self.vault.of(team)?, &self.home.scratch())?;
        let (means, policy) =
            (self.means(team, Arc::new(net), None)?, Arc::new(Policy::new(spec.permissions.clone())?));
        Ok(Outlook { seat: Arc::new(Seat::new(Arc::new(self.catalog(spec)?))), means, policy })
    }

    pub fn means_in(&self, sandbox: &Arc<Sandbox>) -> Result<Means> {
        self.means(sandbox.team(), sandbox.gateway.net()?, Some(sandbox.clone()))
    }

    fn means(&self, team: &str, net: Arc<Net>, sandbox: Option<Arc<Sandbox>>) -> Result<Means> {
        let (secrets, vault, store) = (self.vault.of(team)?, self.vault.clone(), self.store.clone());
        Ok(Means {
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
