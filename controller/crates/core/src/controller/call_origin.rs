//! Who makes a call and from where, and how that call reaches the other tools.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sandboxctl_host::{principal::Principal, progress::ProgressReporter, secrets::EphemeralSecret};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::Sandbox;
use sandboxctl_tools::tool::{CodeModeHost, Context, Offer, ProviderContext, Toolbox, Via};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, ToolResult},
};
use tokio_util::sync::CancellationToken;

use super::{Controller, agent::Agent};
use crate::catalog::{Caller, ToolSession};

#[derive(Clone)]
pub struct CallOrigin {
    pub principal: Principal,
    pub sandbox: Arc<Sandbox>,
    pub tool_session: Arc<ToolSession>,
    pub via: Via,
    /// A call of the host waits on it.
    pub is_for_host: bool,
    pub user_token: Option<Arc<EphemeralSecret>>,
    pub caller: Arc<dyn Caller>,
    pub progress: ProgressReporter,
    /// The calls that wait on this one, outermost first.
    pub lineage: Vec<String>,
    /// Absent where the model is not this controller's to run.
    pub agent: Option<Arc<Agent>>,
}

impl CallOrigin {
    /// As it is now.
    pub(super) fn policy(&self) -> Arc<Policy> {
        self.agent
            .as_ref()
            .map_or_else(|| self.sandbox.policy(), |agent| agent.policy())
    }
}

struct Nobody;

impl Caller for Nobody {
    fn asking(&self, _: Approval) {}
}

/// The toolbox of one call. Its asker is that of the calls which this one makes.
pub(super) struct Inner(pub Arc<Controller>, pub CallOrigin);

impl Controller {
    /// A sandbox's own model, with nobody listening.
    pub fn call_origin(
        self: &Arc<Self>,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
    ) -> Result<CallOrigin> {
        Ok(CallOrigin {
            principal: principal.clone(),
            tool_session: self.tool_session(sandbox)?,
            sandbox: sandbox.clone(),
            via: Via::Model,
            is_for_host: false,
            user_token: None,
            caller: Arc::new(Nobody),
            progress: ProgressReporter::new(|_| {}),
            lineage: Vec::new(),
            agent: None,
        })
    }

    pub(super) fn context(self: &Arc<Self>, call_origin: &CallOrigin, call_id: &str) -> Context {
        let mut inner = CallOrigin {
            via: Via::Cell,
            is_for_host: call_origin.is_for_host || call_origin.via == Via::Host,
            ..call_origin.clone()
        };
        inner.lineage.push(call_id.into());
        Context {
            call_id: call_id.into(),
            sandbox: call_origin.sandbox.clone(),
            spec: call_origin.tool_session.catalog.spec.clone(),
            bounds: call_origin.tool_session.catalog.bounds.clone(),
            store: self.store.clone(),
            secrets: call_origin.sandbox.recorder.secrets.clone(),
            vault: self.vault.clone(),
            git: self.git.clone(),
            corpora: self.corpora.clone(),
            via: call_origin.via,
            progress: call_origin.progress.clone(),
            user_token: call_origin.user_token.clone(),
            toolbox: Arc::new(Inner(self.clone(), inner)),
        }
    }

    /// The call goes on in a task of its own, so that one whose future is dropped still ends on record.
    pub fn call_apart(
        self: &Arc<Self>,
        call_origin: CallOrigin,
        tool: String,
        arguments: String,
    ) -> BoxFuture<'static, Result<ToolResult>> {
        let (controller, dropped) = (self.clone(), CancellationToken::new());
        Box::pin(async move {
            let _guard = dropped.clone().drop_guard();
            let call = tokio::spawn(async move {
                controller
                    .call(call_origin, (&tool, &arguments, None), dropped.cancelled())
                    .await
            });
            call.await
                .map_err(|error| Reason::Internal.because(error.to_string()))?
        })
    }
}

#[tonic::async_trait]
impl Toolbox for Inner {
    fn policy(&self) -> Arc<Policy> {
        self.1.policy()
    }

    async fn offers(&self, means: &ProviderContext) -> (Vec<Offer>, Vec<Failure>) {
        self.1.tool_session.offers(means).await
    }

    async fn search(
        &self,
        query: &str,
        most: usize,
        means: &ProviderContext,
    ) -> Result<(Vec<String>, Option<Failure>)> {
        self.1.tool_session.search(query, most, means).await
    }

    fn bind(&self, names: &[String]) -> Result<()> {
        self.1.tool_session.bind(names)
    }

    fn call(&self, tool: String, arguments: String) -> BoxFuture<'static, Result<ToolResult>> {
        self.0.call_apart(self.1.clone(), tool, arguments)
    }

    fn cell_host(&self) -> Option<Arc<dyn CodeModeHost>> {
        self.1.tool_session.catalog.cell_host.clone()
    }
}
