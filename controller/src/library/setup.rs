//! What a builder holds besides tools.

use std::{path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use sandboxctl_config::{Profile, ToolExposure};
use sandboxd_proto::controller::Approval;
use secrecy::SecretString;

#[derive(Clone, Default)]
pub(crate) struct Setup {
    pub profile: Profile,
    pub profile_source: Option<ProfileSource>,
    /// The workspace tools and web search are on, unless they are turned off.
    pub has_defaults: bool,
    pub workspace: Option<bool>,
    pub web_search: Option<bool>,
    pub exposure: Option<ToolExposure>,
    /// A declared tool has an exposure of its own that needs cells.
    pub needs_cells: bool,
    pub mount: Option<PathBuf>,
    /// The files of the mounted directory that are shared by name.
    pub share: Vec<String>,
    pub state: Option<PathBuf>,
    pub secrets: Vec<(String, SecretString)>,
    pub client: Option<reqwest::Client>,
    pub approver: Option<Approver>,
}

/// The file that a profile came from, and its name there.
#[derive(Clone)]
pub(crate) struct ProfileSource {
    pub file: PathBuf,
    pub name: String,
}

/// Says whether a call may run.
pub(crate) type Approver = Arc<dyn Fn(Approval) -> BoxFuture<'static, bool> + Send + Sync>;
