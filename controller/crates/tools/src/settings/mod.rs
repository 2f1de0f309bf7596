//! What the tools need of a profile and of a sandbox, and how their settings pass to another agent.

mod delegation;
mod requirements;
mod validate;

use std::sync::Arc;

use sandboxctl_config as config;
use sandboxctl_config::{Origins, Profile};
use sandboxctl_host::{home::Home, principal::Principal};
use sandboxctl_sandbox::{Sandbox, SetupError, Spec, ToolSettings, ToolValidator, unresolved_spec};
use sandboxd_proto::{Result, controller::CreateRequest};
use tonic::async_trait;

pub use self::delegation::Delegation;

/// The checks that the sandbox layer runs on behalf of the tools.
pub struct ToolChecks;

#[async_trait]
impl ToolValidator for ToolChecks {
    fn validate_profile(&self, profile: &Profile) -> Result<()> {
        validate::validate_profile(profile)
    }

    fn validate_settings(&self, tools: &ToolSettings, origins: &Origins) -> Result<()> {
        validate::validate_web(tools, origins)?;
        validate::validate_lsp(tools, origins)
    }

    async fn check_requirements(&self, sandbox: &Arc<Sandbox>) -> Result<(), SetupError> {
        requirements::check(sandbox).await
    }
}

/// Validates a profile and gives its [`Spec`], without creating a sandbox.
pub trait ProfileSpec: Sized {
    /// For a profile of the configuration file. `None` is the default profile.
    fn of_profile(principal: &Principal, name: Option<String>, home: &Home) -> Result<Self>;

    /// For the sandbox that a request would create.
    fn of_request(principal: &Principal, request: CreateRequest, home: &Home) -> Result<Self>;

    /// For a profile that is in no file.
    fn of_settings(profile: Profile) -> Result<Self>;
}

impl ProfileSpec for Spec {
    fn of_profile(principal: &Principal, name: Option<String>, home: &Home) -> Result<Self> {
        let request = CreateRequest {
            profile: name,
            ..Default::default()
        };
        Self::of_request(principal, request, home)
    }

    fn of_request(principal: &Principal, request: CreateRequest, home: &Home) -> Result<Self> {
        let profile = config::load(
            &home.config,
            request.profile.as_deref().unwrap_or("default"),
        )?;
        unresolved_spec(principal, request, profile, &ToolChecks)
    }

    fn of_settings(profile: Profile) -> Result<Self> {
        unresolved_spec(
            &Principal::owner(),
            CreateRequest::default(),
            profile,
            &ToolChecks,
        )
    }
}
