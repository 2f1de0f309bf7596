//! What a tool may use during a call.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use sandboxctl_config::ToolExposure;
use sandboxctl_host::{
    net::{Guard, Net},
    progress::ProgressReporter,
    secrets::Secrets,
    store::Store,
};
use sandboxctl_policy::{Decision, Effect, Intent, Policy, SandboxPaths, Subject};
use sandboxctl_sandbox::{Daemon, Sandbox, Spec};
use sandboxd_proto::{
    Failure, Reason, Result, controller::ToolResult, daemon::StatRequest, host_files::Protection,
};

use super::{AgentCoordinator, CodeModeHost, Declaration, ModelClient, PageReader, ToolServices};
use crate::{
    corpus::{Corpora, KnowledgeResults},
    git::{GitHost, GitStore},
};

/// All that a tool may use during one call.
pub struct Context {
    pub call_id: String,
    pub sandbox: Arc<Sandbox>,
    /// The settings of the caller's tools. For a sub-agent they differ from the sandbox's own.
    pub spec: Arc<Spec>,
    /// For a sub-agent, the specs of the agents above it. Each of them must allow the call too.
    pub ancestor_specs: Vec<Arc<Spec>>,
    pub via: Via,
    pub progress: ProgressReporter,
    pub toolbox: Arc<dyn Toolbox>,
    pub git: Arc<GitStore>,
    /// The secrets of the sandbox's team.
    pub secrets: Arc<Secrets>,
    pub store: Arc<Store>,
    /// For the core and the providers, which also work outside a call. A built-in tool has no need of it.
    #[doc(hidden)]
    pub services: ToolServices,
}

/// Who makes a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Model,
    /// JavaScript that `run_code` is running.
    Cell,
    /// The program that hosts the model.
    Host,
}

/// A call's access to the other tools of its catalog.
#[tonic::async_trait]
pub trait Toolbox: AgentCoordinator {
    /// The current policy. An approval or a reload may change it during a call.
    fn policy(&self) -> Arc<Policy>;

    /// See [`Context::visible_tools`].
    async fn visible_tools(&self, services: &ToolServices) -> (Vec<VisibleTool>, Vec<Failure>);

    /// See [`Context::search_tools`].
    async fn search(
        &self,
        query: &str,
        max: usize,
        services: &ToolServices,
    ) -> Result<SearchResult>;

    /// Lets the model call these tools from now on.
    fn bind(&self, names: &[String]) -> Result<()>;

    /// Makes a cell's call, which is checked and recorded like any other. Dropping the future cancels the call.
    fn call(&self, tool: String, arguments: String) -> BoxFuture<'static, Result<ToolResult>>;

    /// Where cells run, if not in the sandbox.
    fn cell_host(&self) -> Option<Arc<dyn CodeModeHost>>;

    fn page_reader(&self) -> PageReader;
}

pub struct VisibleTool {
    pub declaration: Arc<Declaration>,
    pub exposure: ToolExposure,
    pub is_bound: bool,
}

pub struct SearchResult {
    /// The tools that match, best first.
    pub names: Vec<String>,
    /// Why the ranking fell back to keywords, if it did.
    pub warning: Option<Failure>,
}

impl Context {
    pub fn git(&self) -> Result<GitHost> {
        let storage = Guard::new("network.allow_private", &self.spec.network.allow_private);
        Ok(GitHost {
            shared: self.git.clone(),
            net: self.net()?,
            storage,
            secrets: self.secrets.clone(),
        })
    }

    /// The guarded HTTP client.
    pub fn net(&self) -> Result<Arc<Net>> {
        self.services.net()
    }

    pub fn model_client(&self) -> Result<ModelClient> {
        self.services.model_client()
    }

    pub fn corpora(&self) -> &Arc<Corpora> {
        &self.services.corpora
    }

    /// The tools that a model may know of, and the reasons why some may be missing.
    pub async fn visible_tools(&self) -> (Vec<VisibleTool>, Vec<Failure>) {
        self.toolbox.visible_tools(&self.services).await
    }

    /// Ranks the visible tools by how well they match `query`.
    pub async fn search_tools(&self, query: &str, max: usize) -> Result<SearchResult> {
        self.toolbox.search(query, max, &self.services).await
    }

    pub async fn daemon(&self) -> Result<Daemon> {
        self.sandbox.daemon().await
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.toolbox.policy()
    }

    /// Searches the operator's files by keyword, and by embeddings too if the profile has them.
    pub async fn search_files(
        &self,
        roots: &[PathBuf],
        query: &str,
        max: usize,
    ) -> Result<KnowledgeResults> {
        if query.trim().is_empty() {
            return Err(Reason::InvalidInput
                .because("the query is empty")
                .hint("give a few words"));
        }
        let client = self.model_client()?;
        let endpoint = self.spec.tools.options.embeddings.as_ref();
        let embeddings = endpoint.map(|endpoint| (client.model(endpoint), &*self.store));
        self.corpora().search(roots, query, max, embeddings).await
    }

    /// Fails if `text`, which is about to leave the host, contains a secret.
    pub fn refuse_secrets(&self, text: &str) -> Result<()> {
        if self.secrets.redactor().finds(text.as_bytes()) {
            return Err(Reason::SecretFound
                .because("the request holds one of the operator's secrets, so it was not sent")
                .hint("leave it out"));
        }
        Ok(())
    }

    /// Resolves `path`, and fails unless the policy lets `tool` (`read` or `write`) touch it without asking.
    ///
    /// This is for tools whose own rules have no paths. Permission to call one must not bypass the rules about files.
    pub async fn authorize_path(&self, tool: &str, path: &str) -> Result<String> {
        let daemon = self.daemon().await?;
        let stat = daemon
            .files()
            .stat(StatRequest { path: path.into() })
            .await?;
        let resolved = stat.into_inner().resolved_path;
        let intent = Intent {
            effect: Effect::Read,
            subject: Subject::Path(path.into(), Some(resolved.clone().into())),
            summary: String::new(),
        };
        let sandbox_paths = SandboxPaths {
            mount_rules: self.sandbox.mount_rules(),
            ..daemon.sandbox_paths()
        };
        if tool == "write" && self.sandbox.settings_file(&resolved).await?.is_some() {
            return Err(Reason::PermissionDenied
                .because(format!(
                    "cannot write {path}: it {}",
                    Protection::Settings.describe()
                ))
                .hint("only the write and edit tools can ask about that file"));
        }
        let ruling = self.policy().judge(tool, &intent, &sandbox_paths);
        if ruling.decision() != Decision::Allow {
            return Err(Reason::PermissionDenied
                .because(format!("cannot {tool} {path}: {}", ruling.why))
                .hint(format!("only the {tool} tool can ask about that file")));
        }
        Ok(resolved)
    }
}
