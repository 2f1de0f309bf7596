//! What the core and the providers need to list tools, with or without a call. A tool gets a [`Context`](super::Context).

use std::sync::Arc;

use sandboxctl_config::Endpoint;
use sandboxctl_host::{
    net::Net,
    secrets::{EphemeralSecret, Secrets, Vault},
    store::Store,
};
use sandboxctl_sandbox::Sandbox;
use sandboxd_proto::Result;

use crate::{corpus::Corpora, model::Model};

/// The host's services, as one team may use them.
#[derive(Clone)]
pub struct ToolServices {
    pub team: String,
    pub scope: ToolScope,
    /// The secrets of `team`.
    pub secrets: Arc<Secrets>,
    pub vault: Arc<Vault>,
    pub store: Arc<Store>,
    pub corpora: Arc<Corpora>,
    /// If false, no provider is contacted, and a tool of one is assumed to exist.
    pub may_dial: bool,
    /// No model will read the answer, so it may mention hidden tools and quote the configuration.
    pub is_for_host: bool,
    pub user_token: Option<Arc<EphemeralSecret>>,
}

/// Whose tools are in use.
#[derive(Clone)]
pub enum ToolScope {
    Sandbox(Arc<Sandbox>),
    /// A profile's tools can be listed without a sandbox. This holds the profile's HTTP client.
    Profile(Arc<Net>),
}

impl ToolScope {
    pub fn sandbox(&self) -> Option<&Arc<Sandbox>> {
        match self {
            Self::Sandbox(sandbox) => Some(sandbox),
            Self::Profile(_) => None,
        }
    }
}

impl ToolServices {
    /// The guarded HTTP client. A sandbox's is looked up at each use, since a reload may replace it.
    pub fn net(&self) -> Result<Arc<Net>> {
        match &self.scope {
            ToolScope::Sandbox(sandbox) => sandbox.gateway.net(),
            ToolScope::Profile(net) => Ok(net.clone()),
        }
    }

    pub fn model_client(&self) -> Result<ModelClient> {
        Ok(ModelClient {
            net: self.net()?,
            secrets: self.secrets.clone(),
        })
    }

    /// The secrets for a tool. A tool that a team owns uses that team's secrets, whoever calls it.
    pub(crate) fn secrets_of(&self, owner: Option<&str>) -> Result<Arc<Secrets>> {
        match owner {
            Some(team) => self.vault.for_team(team),
            None => Ok(self.secrets.clone()),
        }
    }
}

/// Owns the HTTP client and the secrets that a [`Model`] borrows.
pub struct ModelClient {
    net: Arc<Net>,
    secrets: Arc<Secrets>,
}

impl ModelClient {
    pub fn model<'a>(&'a self, endpoint: &'a Endpoint) -> Model<'a> {
        Model {
            endpoint,
            net: &self.net,
            secrets: &self.secrets,
        }
    }
}
