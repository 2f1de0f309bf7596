//! What a builder holds besides tools.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use sandboxctl_config::{Profile, ToolExposure};
use sandboxd_proto::controller::Approval;
use secrecy::SecretString;

#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub profile: Profile,
    /// The file that the profile came from, and its name there.
    pub origin: Option<(PathBuf, String)>,
    /// It has the workspace tools and web search, unless they are turned off.
    pub has_defaults: bool,
    pub workspace: Option<bool>,
    pub web_search: Option<bool>,
    pub exposure: Option<ToolExposure>,
    /// A declared tool has an exposure of its own that needs cells.
    pub needs_cells: bool,
    pub mount: Option<PathBuf>,
    /// The files of that folder that are shared by name.
    pub share: Vec<String>,
    pub state: Option<PathBuf>,
    pub secrets: Vec<(String, SecretString)>,
    pub client: Option<reqwest::Client>,
    pub approver: Option<Judge>,
}

/// Says whether a call may run.
pub(crate) type Judge = Arc<dyn Fn(Approval) -> BoxFuture<'static, bool> + Send + Sync>;
