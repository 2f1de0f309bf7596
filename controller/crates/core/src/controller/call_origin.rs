//! Who makes a call, and how that becomes the [`Context`] that the tool sees.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sandboxctl_host::{
    principal::Principal, progress::ProgressReporter, secrets::EphemeralSecret, store::Entry,
};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::Sandbox;
use sandboxctl_tools::tool::{
    CodeModeHost, Context, PageReader, SearchResult, ToolScope, ToolServices, Toolbox, Via,
    VisibleTool,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Approval, ToolResult},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Controller, agent::Agent};
use crate::catalog::{Call, CallRequest, Caller, ToolSession};

/// Who makes calls, and in which sandbox. Front ends and the agent loop fill this in. A tool never sees it.
#[derive(Clone)]
pub(crate) struct CallOrigin {
    pub principal: Principal,
    pub sandbox: Arc<Sandbox>,
    pub tool_session: Arc<ToolSession>,
    pub via: Via,
    /// One of the calls in `lineage` was made by the host.
    pub is_for_host: bool,
    pub user_token: Option<Arc<EphemeralSecret>>,
    pub caller: Arc<dyn Caller>,
    pub progress: ProgressReporter,
    /// The IDs of the calls that wait for this one, outermost first.
    pub lineage: Vec<String>,
    /// The agent that makes the call, if this controller runs the model.
    pub agent: Option<Arc<Agent>>,
}

impl CallOrigin {
    /// The current policy: the agent's, or else the sandbox's.
    pub(super) fn policy(&self) -> Arc<Policy> {
        match &self.agent {
            Some(agent) => agent.policy(),
            None => self.sandbox.policy(),
        }
    }

    /// The origin of the calls that the call `call_id` makes in turn.
    fn nested(&self, call_id: &str) -> Self {
        let mut nested = self.clone();
        nested.via = Via::Cell;
        nested.is_for_host = self.is_for_host || self.via == Via::Host;
        nested.lineage.push(call_id.into());
        nested
    }
}

/// A caller that ignores notifications.
struct SilentCaller;

impl Caller for SilentCaller {
    fn asking(&self, _: Approval) {}
}

/// The [`Toolbox`] of one call: the controller, and the origin of that call's nested calls.
pub(super) struct CallToolbox(pub Arc<Controller>, pub CallOrigin);

impl Controller {
    /// The default origin: the sandbox's own model, with nobody listening for progress or approvals.
    pub(crate) fn call_origin(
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
            caller: Arc::new(SilentCaller),
            progress: ProgressReporter::new(|_| {}),
            lineage: Vec::new(),
            agent: None,
        })
    }

    /// Sets up the call that `entry` names, for [`Call::execute`].
    pub(super) fn new_call<'a>(
        self: &'a Arc<Self>,
        origin: &'a CallOrigin,
        entry: Entry,
        arguments: &'a str,
    ) -> Call<'a> {
        let request = CallRequest {
            tool_session: &origin.tool_session,
            approvals: &self.approvals,
            caller: &*origin.caller,
            arguments,
            root_call_id: origin.lineage.first().cloned(),
        };
        let context = self.context(origin, &entry.id);
        Call::new(request, context, entry)
    }

    pub(super) fn context(self: &Arc<Self>, origin: &CallOrigin, call_id: &str) -> Context {
        let sandbox = &origin.sandbox;
        let scope = ToolScope::Sandbox(sandbox.clone());
        let services = ToolServices {
            is_for_host: origin.via == Via::Host,
            user_token: origin.user_token.clone(),
            ..self.services_for_team(sandbox.team(), sandbox.recorder.secrets.clone(), scope)
        };
        Context {
            call_id: call_id.into(),
            sandbox: sandbox.clone(),
            spec: origin.tool_session.catalog.spec.clone(),
            ancestor_specs: origin.tool_session.catalog.ancestor_specs.clone(),
            via: origin.via,
            progress: origin.progress.clone(),
            toolbox: Arc::new(CallToolbox(self.clone(), origin.nested(call_id))),
            git: self.git.clone(),
            secrets: services.secrets.clone(),
            store: services.store.clone(),
            services,
        }
    }

    /// Makes a call in a task of its own. Dropping the future cancels the call, and the task still records its end.
    pub(crate) fn spawn_call(
        self: &Arc<Self>,
        origin: CallOrigin,
        tool: String,
        arguments: String,
    ) -> BoxFuture<'static, Result<ToolResult>> {
        let controller = self.clone();
        Box::pin(async move {
            let cancel = CancellationToken::new();
            let _cancel_on_drop = cancel.clone().drop_guard();
            let call = async move {
                controller
                    .call(origin, &tool, &arguments, None, cancel.cancelled())
                    .await
            };
            tokio::spawn(call.in_current_span())
                .await
                .map_err(|error| Reason::Internal.because(error.to_string()))?
        })
    }
}

#[tonic::async_trait]
impl Toolbox for CallToolbox {
    fn policy(&self) -> Arc<Policy> {
        self.1.policy()
    }

    async fn visible_tools(&self, services: &ToolServices) -> (Vec<VisibleTool>, Vec<Failure>) {
        self.1.tool_session.visible_tools(services).await
    }

    async fn search(
        &self,
        query: &str,
        max: usize,
        services: &ToolServices,
    ) -> Result<SearchResult> {
        self.1.tool_session.search(query, max, services).await
    }

    fn bind(&self, names: &[String]) -> Result<()> {
        self.1.tool_session.bind(names)
    }

    fn call(&self, tool: String, arguments: String) -> BoxFuture<'static, Result<ToolResult>> {
        self.0.spawn_call(self.1.clone(), tool, arguments)
    }

    fn cell_host(&self) -> Option<Arc<dyn CodeModeHost>> {
        self.1.tool_session.catalog.cell_host.clone()
    }

    fn page_reader(&self) -> PageReader {
        self.1.tool_session.catalog.read_page
    }
}
