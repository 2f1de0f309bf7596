//! Listing tools, and asking what the policy would decide, for a sandbox or a profile.

use sandboxctl_config::{Permissions, parse_choice};
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_policy::Policy;
use sandboxd_proto::{
    Result,
    controller::{
        CheckPolicyRequest, CheckPolicyResponse, ListToolsRequest, ListToolsResponse, View,
    },
};

use super::{Operation, Service};
use crate::controller::parse_user_token;

impl Service {
    pub async fn list_tools(
        &self,
        principal: &Principal,
        mut request: ListToolsRequest,
    ) -> Result<ListToolsResponse> {
        let controller = self.authorize(principal, Operation::ListTools)?;
        let view = request.view();
        let message = request.message.take();
        let user_token = parse_user_token(request.user_token.take().as_deref())?;
        let is_caller = principal.role == Role::Caller;

        let catalog = controller.catalog_view(principal, request)?;
        let mut context = catalog.services;
        context.user_token = user_token;
        context.is_for_host = view == View::All && !is_caller;
        let mut list = catalog
            .tool_session
            .list(view, message.as_deref(), &context)
            .await?;
        if is_caller {
            list.tools.retain(|tool| tool.exposure != "hidden");
        }
        Ok(list)
    }

    /// Says what the policy would decide about a call, without making it.
    pub async fn check_policy(
        &self,
        principal: &Principal,
        request: CheckPolicyRequest,
    ) -> Result<CheckPolicyResponse> {
        let controller = self.authorize(principal, Operation::CheckPolicy)?;
        let CheckPolicyRequest {
            scope,
            mode,
            tool,
            arguments_json,
        } = request;
        let catalog = controller.catalog_view(principal, scope.unwrap_or_default())?;
        let mode = match mode {
            Some(mode) => parse_choice("mode", &mode)?,
            None => catalog.policy.permissions.mode,
        };
        let policy = Policy::new(Permissions {
            mode,
            ..catalog.policy.permissions.clone()
        })?;
        let context = &catalog.services;
        let redactor = context.secrets.redactor();
        let ruling = catalog
            .tool_session
            .check(&policy, &tool, &arguments_json, context)
            .await
            .map_err(|failure| redactor.failure(failure))?;
        Ok(CheckPolicyResponse {
            decision: ruling.decision().name().into(),
            reason: redactor.text(&ruling.why).into(),
            rules: ruling.rules,
            mode: mode.to_string(),
        })
    }
}
