//! The sandbox of a program that embeds the controller.
//!
//! Such a program gives what no message can carry: a profile, an HTTP client and a callback for approvals. It also holds
//! its sandbox by a handle, so that a call after the sandbox's end is still a result for the model.

use std::{future::pending, sync::Arc};

use sandboxctl_config::Profile;
use sandboxctl_host::{principal::Principal, progress::ProgressReporter};
use sandboxd_proto::{
    Result,
    controller::{CallRequest, CreateRequest, ListToolsResponse, ToolResult, View},
};
use secrecy::SecretString;
use tracing::{Instrument, debug_span};

use super::{Operation, Service, calls::apply_call_options};
use crate::{catalog::Caller, controller::CallOrigin};

pub struct EmbeddedRequest {
    pub create: CreateRequest,
    /// Takes the place of the profile that `create` names.
    pub profile: Profile,
    /// Names and values, which are kept only in memory.
    pub secrets: Vec<(String, SecretString)>,
    /// The state directory will be deleted, so a secret that is stored in it does not last.
    pub has_temporary_state: bool,
    /// The client for configured services.
    pub http_client: Option<reqwest::Client>,
    /// Is told of each call that waits for approval.
    pub caller: Arc<dyn Caller>,
}

/// A handle that only the sandbox's creator has.
#[derive(Clone)]
pub struct EmbeddedSandbox {
    origin: CallOrigin,
}

impl EmbeddedSandbox {
    pub fn is_removed(&self) -> bool {
        self.origin.sandbox.removed.is_cancelled()
    }
}

impl Service {
    pub async fn create_embedded(
        &self,
        principal: &Principal,
        request: EmbeddedRequest,
    ) -> Result<EmbeddedSandbox> {
        let controller = self.authorize(principal, Operation::Embed)?;
        let team = principal.own_team();
        if request.has_temporary_state {
            controller.vault.for_team(team)?.mark_temporary();
        }
        for (name, value) in request.secrets {
            controller
                .vault
                .for_team(team)?
                .set_in_memory(&name, value)?;
        }
        let progress = ProgressReporter::new(|_| {});
        // Unoptimized, this future would fill a small thread's stack.
        let create = Box::pin(controller.create(
            principal,
            request.create,
            Some(request.profile),
            &progress,
            pending,
        ));
        let span = debug_span!("service.create", team);
        let sandbox = create.instrument(span).await?.sandbox;
        if let Some(client) = request.http_client {
            let _ = sandbox.gateway.net()?.own_client.set(client);
        }
        let mut origin = controller.call_origin(principal, &sandbox)?;
        origin.caller = request.caller;
        Ok(EmbeddedSandbox { origin })
    }

    /// Lists the tools that a model is to be given, for `message` if there is one.
    pub async fn list_embedded_tools(
        &self,
        principal: &Principal,
        sandbox: &EmbeddedSandbox,
        message: Option<&str>,
    ) -> Result<ListToolsResponse> {
        let controller = self.authorize(principal, Operation::ListTools)?;
        let origin = &sandbox.origin;
        let context = controller.tool_services(&origin.sandbox)?;
        origin
            .tool_session
            .list(View::Unspecified, message, &context)
            .await
    }

    /// Makes a call and waits for its result. Dropping the future cancels the call.
    ///
    /// The request's `sandbox`, `no_wait` and `idempotency_key` are not used.
    pub async fn call_embedded(
        &self,
        principal: &Principal,
        sandbox: &EmbeddedSandbox,
        request: CallRequest,
    ) -> Result<ToolResult> {
        let controller = self.authorize(principal, Operation::Call)?;
        let mut origin = sandbox.origin.clone();
        origin.principal = principal.clone();
        apply_call_options(&mut origin, &request)?;
        let span = debug_span!("service.call", sandbox = origin.sandbox.id);
        controller
            .spawn_call(origin, request.tool, request.arguments_json)
            .instrument(span)
            .await
    }

    pub async fn remove_embedded(
        &self,
        principal: &Principal,
        sandbox: &EmbeddedSandbox,
    ) -> Result<()> {
        let controller = self.authorize(principal, Operation::Remove)?;
        controller
            .sandboxes
            .remove(principal, &sandbox.origin.sandbox)
            .await
    }

    /// Removes a sandbox that the program has dropped. The history names the controller, and a failed removal is logged.
    pub async fn discard_embedded(
        &self,
        principal: &Principal,
        sandbox: &EmbeddedSandbox,
    ) -> Result<()> {
        let controller = self.authorize(principal, Operation::Embed)?;
        controller.sandboxes.discard(&sandbox.origin.sandbox).await;
        Ok(())
    }
}
