//! Listing tools, and asking what the policy would decide, for a sandbox or a profile.

use std::path::PathBuf;

use sandboxctl_config::{self as config, Permissions, parse_choice};
use sandboxctl_host::principal::{Principal, Role};
use sandboxctl_policy::Policy;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    instructions::{Environment, describe_sandbox},
    settings::ProfileSpec,
};
use sandboxd_proto::{
    Result,
    controller::{
        CheckPolicyRequest, CheckPolicyResponse, GetInstructionsRequest, GetInstructionsResponse,
        ListToolsRequest, ListToolsResponse, View,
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

    /// Describes a sandbox to a model, or the sandbox that a request would create.
    pub fn get_instructions(
        &self,
        principal: &Principal,
        request: GetInstructionsRequest,
    ) -> Result<GetInstructionsResponse> {
        let controller = self.authorize(principal, Operation::ListTools)?;
        let Some(options) = request.options else {
            let query = match &principal.sandbox {
                Some(own) if request.sandbox.is_empty() => own,
                _ => &request.sandbox,
            };
            let sandbox = controller.sandboxes.find(principal, query)?;
            let text = describe_sandbox(&sandbox, &sandbox.policy());
            return Ok(GetInstructionsResponse { text });
        };
        principal.require_role(Role::Orchestrator, "look at a profile")?;
        let profile = config::load(
            &controller.home.config,
            options.profile.as_deref().unwrap_or("default"),
        )?;
        let settings = profile.sandbox.unwrap_or_default();
        let has_image = options.image.is_some() || settings.image.is_some();
        let has_read_only_root = !has_image || options.read_only_root || settings.read_only_root;
        let depends_on_files = has_image || options.snapshot.is_some();
        let mount = options.mount.clone().map(PathBuf::from);
        let spec = Spec::of_request(principal, options, &controller.home)?;
        let working_directory = match &mount {
            Some(mount) if spec.machine.working_directory == spec.machine.workspace => {
                Some(mount.as_path())
            }
            _ if depends_on_files => None,
            _ => Some(spec.machine.working_directory.as_path()),
        };
        let environment = Environment {
            spec: &spec,
            policy: &Policy::new(spec.permissions.clone())?,
            working_directory,
            is_mounted: mount.is_some(),
            has_read_only_root,
        };
        Ok(GetInstructionsResponse {
            text: environment.describe(),
        })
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
