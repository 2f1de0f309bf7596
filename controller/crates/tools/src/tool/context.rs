//! What a call may use.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use sandboxctl_config::{Endpoint, ToolExposure};
use sandboxctl_host::{
    net::{Guard, Net},
    progress::ProgressReporter,
    secrets::{EphemeralSecret, Secrets, Vault},
    store::Store,
};
use sandboxctl_policy::{Decision, Effect, Intent, Places, Policy, Subject};
use sandboxctl_sandbox::{Daemon, Sandbox, Spec};
use sandboxd_proto::{
    Failure, Reason, Result, controller::ToolResult, daemon::StatRequest, host_files::Protection,
};

use super::{AgentCoordinator, CodeModeHost, Declaration};
use crate::{
    corpus::{Corpora, Found},
    git::{GitHost, GitStore},
    model::Model,
};

pub struct Context {
    pub call_id: String,
    pub sandbox: Arc<Sandbox>,
    /// The settings of its tools.
    pub spec: Arc<Spec>,
    /// A sub-agent's call must also be one that these settings allow.
    pub bounds: Vec<Arc<Spec>>,
    pub store: Arc<Store>,
    pub secrets: Arc<Secrets>,
    pub vault: Arc<Vault>,
    pub git: Arc<GitStore>,
    pub corpora: Arc<Corpora>,
    pub via: Via,
    pub progress: ProgressReporter,
    pub user_token: Option<Arc<EphemeralSecret>>,
    pub toolbox: Arc<dyn Toolbox>,
}

/// How a call comes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Model,
    Cell,
    Host,
}

/// The other tools, as one call sees them.
#[tonic::async_trait]
pub trait Toolbox: AgentCoordinator {
    /// As it is now.
    fn policy(&self) -> Arc<Policy>;

    /// Those that a model may use, and why there may be more.
    async fn offers(&self, means: &ProviderContext) -> (Vec<Offer>, Vec<Failure>);

    /// The names of those that fit best, and what fell short in ranking them.
    async fn search(
        &self,
        query: &str,
        most: usize,
        means: &ProviderContext,
    ) -> Result<(Vec<String>, Option<Failure>)>;

    fn bind(&self, names: &[String]) -> Result<()>;

    /// A cell's call, which is checked and recorded by itself. Dropping the future cancels it.
    fn call(&self, tool: String, arguments: String) -> BoxFuture<'static, Result<ToolResult>>;

    /// Where cells run, if not in the sandbox.
    fn cell_host(&self) -> Option<Arc<dyn CodeModeHost>>;
}

pub struct Offer {
    pub declaration: Arc<Declaration>,
    pub exposure: ToolExposure,
    pub is_bound: bool,
}

/// What it takes to ask a provider or a model. A profile has these too, but for the sandbox.
#[derive(Clone)]
pub struct ProviderContext {
    pub team: String,
    pub net: Arc<Net>,
    pub secrets: Arc<Secrets>,
    pub vault: Arc<Vault>,
    pub store: Arc<Store>,
    pub corpora: Arc<Corpora>,
    pub sandbox: Option<Arc<Sandbox>>,
    /// Otherwise a provider's tools are taken to be there, and it is not asked.
    pub may_dial: bool,
    /// No model will read the answer, so it may tell of hidden tools and of the configuration.
    pub is_for_host: bool,
    pub user_token: Option<Arc<EphemeralSecret>>,
}

impl ProviderContext {
    pub fn model<'a>(&'a self, endpoint: &'a Endpoint) -> Model<'a> {
        Model {
            endpoint,
            net: &self.net,
            secrets: &self.secrets,
        }
    }

    /// A tool that a team owns uses that team's, whoever calls it.
    pub fn secrets_of(&self, owner: Option<&str>) -> Result<Arc<Secrets>> {
        owner.map_or_else(|| Ok(self.secrets.clone()), |team| self.vault.of(team))
    }
}

impl Context {
    pub fn means(&self) -> Result<ProviderContext> {
        Ok(ProviderContext {
            team: self.sandbox.team().into(),
            net: self.sandbox.gateway.net()?,
            secrets: self.secrets.clone(),
            vault: self.vault.clone(),
            store: self.store.clone(),
            corpora: self.corpora.clone(),
            sandbox: Some(self.sandbox.clone()),
            may_dial: true,
            is_for_host: self.via == Via::Host,
            user_token: self.user_token.clone(),
        })
    }

    pub fn git(&self) -> Result<GitHost> {
        let storage = Guard::new("network.allow_private", &self.spec.network.allow_private);
        Ok(GitHost {
            shared: self.git.clone(),
            net: self.sandbox.gateway.net()?,
            storage,
            secrets: self.secrets.clone(),
        })
    }

    pub async fn daemon(&self) -> Result<Daemon> {
        self.sandbox.daemon().await
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.toolbox.policy()
    }

    /// By meaning too, where the profile has embeddings.
    pub async fn search_files(&self, roots: &[PathBuf], query: &str, most: usize) -> Result<Found> {
        if query.trim().is_empty() {
            return Err(Reason::InvalidInput
                .because("the query is empty")
                .hint("give a few words"));
        }
        let means = self.means()?;
        let model = self
            .spec
            .options
            .embeddings
            .as_ref()
            .map(|endpoint| (means.model(endpoint), &*self.store));
        self.corpora.search(roots, query, most, model).await
    }

    /// For what is about to leave the host.
    pub fn refuse_secrets(&self, text: &str) -> Result<()> {
        if self.secrets.redactor().finds(text.as_bytes()) {
            return Err(Reason::SecretFound
                .because("the request holds one of the operator's secrets, so it was not sent")
                .hint("leave it out"));
        }
        Ok(())
    }

    /// Resolves a path for a tool that is not judged by paths. Leave to call it is no leave to do what a rule keeps
    /// from `tool`, which is `read` or `write`.
    pub async fn unguarded_path(&self, tool: &str, path: &str) -> Result<String> {
        let daemon = self.daemon().await?;
        let real = daemon
            .files()
            .stat(StatRequest { path: path.into() })
            .await?
            .into_inner()
            .resolved_path;
        let subject = Subject::Path(path.into(), Some(real.clone().into()));
        let intent = Intent {
            effect: Effect::Read,
            subject,
            summary: String::new(),
        };
        let places = Places {
            mount_rules: self.sandbox.mount_rules(),
            ..daemon.places()
        };
        if tool == "write" && self.sandbox.settings_file(&real).await?.is_some() {
            return Err(Reason::PermissionDenied
                .because(format!(
                    "cannot write {path}: it {}",
                    Protection::Settings.describe()
                ))
                .hint("only the write and edit tools can ask about that file"));
        }
        match self.policy().judge(tool, &intent, &places) {
            ruling if ruling.decision() == Decision::Allow => Ok(real),
            ruling => Err(Reason::PermissionDenied
                .because(format!("cannot {tool} {path}: {}", ruling.why))
                .hint(format!("only the {tool} tool can ask about that file"))),
        }
    }
}
