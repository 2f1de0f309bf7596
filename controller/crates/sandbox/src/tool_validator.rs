//! The checks that need to know what the tools are. A higher layer implements them.

use std::sync::Arc;

use sandboxctl_config::{Origins, Profile};
use sandboxd_proto::{Failure, Result};
use tonic::async_trait;

use crate::{Sandbox, ToolSettings};

/// Refuses settings with which a profile's tools cannot work. A create calls the methods in this order.
#[async_trait]
pub trait ToolValidator: Send + Sync {
    /// Checks a profile before a request's options are merged into it.
    fn validate_profile(&self, profile: &Profile) -> Result<()>;

    /// Checks the merged settings.
    fn validate_settings(&self, tools: &ToolSettings, origins: &Origins) -> Result<()>;

    /// Checks that a running sandbox has the programs that its tools need.
    async fn check_requirements(&self, sandbox: &Arc<Sandbox>) -> Result<(), SetupError>;
}

/// A failure to set a sandbox up.
pub struct SetupError {
    /// The profile key whose value caused the failure, if that is known.
    pub key: Option<&'static str>,
    pub failure: Failure,
}

impl SetupError {
    pub fn caused_by(key: &'static str, failure: Failure) -> Self {
        Self {
            key: Some(key),
            failure,
        }
    }
}

impl From<Failure> for SetupError {
    fn from(failure: Failure) -> Self {
        Self { key: None, failure }
    }
}
