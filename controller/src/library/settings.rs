//! The part of [`ToolsBuilder`] that sets up a sandbox and its rules.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::FutureExt;
use sandboxctl_config as config;
use sandboxctl_config::{Mode, Profile, SandboxSettings, SelectionMode, ToolExposure};
use sandboxctl_core::catalog::Addition;
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::settings::ProfileSpec;
use sandboxd_proto::{Failure, controller::Approval};

use super::{ModelEndpoint, Tools, ToolsBuildError, ToolsBuilder, WebSearch, setup::ProfileSource};

impl ToolsBuilder {
    /// Starts from a profile of a `config.toml`, with its options, its rules and its declared tools, and nothing else.
    pub fn from_profile(file: impl AsRef<Path>, name: &str) -> Result<Self, Failure> {
        let file = std::fs::canonicalize(&file).map_err(|error| {
            Failure::io(format_args!("read {}", file.as_ref().display()), error)
        })?;
        let mut builder = Self::default();
        builder.setup.profile = config::load(&file, name)?;
        builder.setup.profile_source = Some(ProfileSource {
            file,
            name: name.into(),
        });
        builder.setup.workspace = Some(builder.setup.profile.sandbox.is_some());
        Ok(builder)
    }

    /// Leaves out the workspace tools and web search, unless they are asked for by name.
    pub fn without_defaults(mut self) -> Self {
        self.setup.has_defaults = false;
        self
    }

    /// Who may call the tools that have no exposure of their own, the built-in ones too.
    pub fn exposure(mut self, exposure: ToolExposure) -> Self {
        self.setup.exposure = Some(exposure);
        self
    }

    /// Turns the workspace tools on or off. They work in an empty sandbox, unless [`WorkspaceTools`](crate::WorkspaceTools)
    /// gives it a directory.
    pub fn workspace(mut self, is_on: bool) -> Self {
        self.setup.workspace = Some(is_on);
        self
    }

    /// Turns `web_search` on or off, or chooses its backend.
    pub fn web_search(mut self, search: impl Into<WebSearch>) -> Self {
        match search.into().0 {
            Ok(settings) => {
                self.setup.web_search = Some(settings.is_some());
                self.setup.profile.web.get_or_insert_default().search = settings;
                self
            }
            Err(failure) => self.refuse(ToolsBuildError::Setup(failure)),
        }
    }

    /// Adds `generate_image`, with this model. [`Tools::artifact`] gives what it makes.
    pub fn image_generation(mut self, model: ModelEndpoint) -> Self {
        match model.0 {
            Ok(endpoint) => self.setup.profile.image_generation = Some(endpoint),
            Err(failure) => return self.refuse(ToolsBuildError::Setup(failure)),
        }
        self
    }

    /// Where commands and relative paths start, inside the sandbox. A relative one lies in the workspace.
    pub fn working_directory(mut self, directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref().to_string_lossy().into_owned();
        if directory.trim().is_empty() {
            return self.refuse(ToolsBuildError::EmptyDirectory);
        }
        self.sandbox().working_directory = Some(directory);
        self
    }

    /// What runs scripts. By default bash, or else sh.
    pub fn default_shell(mut self, shell: impl Into<String>) -> Self {
        let shell = shell.into();
        if shell.trim().is_empty() {
            return self.refuse(ToolsBuildError::EmptyShell);
        }
        self.sandbox().shell = Some(shell);
        self
    }

    /// Variables for every command. A model can read them, and none is inherited from your process.
    pub fn process_environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.sandbox().env.extend(
            variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        self
    }

    /// The client for the services that you have configured: declared tools, MCP servers, search and models. An address
    /// that a model chooses never goes through it. Turn its redirects off, or it may take a credential to another host.
    pub fn remote_http_client(mut self, client: reqwest::Client) -> Self {
        self.setup.client = Some(client);
        self
    }

    /// What runs without asking, where no rule decides.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.setup.profile.permissions.mode = mode;
        self
    }

    /// Adds a rule that allows, such as `bash(cargo test *)`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.setup.profile.permissions.allow.push(rule.into());
        self
    }

    /// Adds a rule that asks. Such rules come before those that allow.
    pub fn ask(mut self, rule: impl Into<String>) -> Self {
        self.setup.profile.permissions.ask.push(rule.into());
        self
    }

    /// Adds a rule that denies. Such rules come before all others.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.setup.profile.permissions.deny.push(rule.into());
        self
    }

    /// Says whether a call that asks may run. Without this, each is denied. A model wrote the texts of an [`Approval`], so
    /// escape them before you show them.
    pub fn on_approval<Answer: Future<Output = bool> + Send + 'static>(
        mut self,
        approver: impl Fn(Approval) -> Answer + Send + Sync + 'static,
    ) -> Self {
        self.setup.approver = Some(Arc::new(move |approval| approver(approval).boxed()));
        self
    }

    /// Gives the value of a secret, which is kept in memory and redacted from every result. A secret that is named and not
    /// given is looked for in your process's environment.
    pub fn secret(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.setup.secrets.push((name.into(), value.into().into()));
        self
    }

    /// Offers only the `max` tools that fit a message, the built-in ones, and those that are [pinned](Self::pin).
    pub fn selection(mut self, mode: SelectionMode, max: usize) -> Self {
        let selection = self.setup.profile.selection.get_or_insert_default();
        selection.mode = mode;
        selection.max = max;
        self
    }

    /// Offers a tool whatever is selected. The name may hold `*`.
    pub fn pin(mut self, name: impl Into<String>) -> Self {
        let selection = self.setup.profile.selection.get_or_insert_default();
        selection.pinned.push(name.into());
        self
    }

    /// The model for [`SelectionMode::Vector`] and [`SelectionMode::Hybrid`].
    pub fn embeddings(mut self, model: ModelEndpoint) -> Self {
        match model.0 {
            Ok(endpoint) => self.setup.profile.embeddings = Some(endpoint),
            Err(failure) => return self.refuse(ToolsBuildError::Setup(failure)),
        }
        self
    }

    /// Keeps the history and the caches in this directory, which one `Tools` can use at a time. By default they are in a
    /// temporary one. The directory's disk must let programs run.
    pub fn state_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.setup.state = Some(directory.into());
        self
    }

    /// Checks the names, the rules and the settings. Nothing is started yet.
    pub fn build(self) -> Result<Tools, ToolsBuildError> {
        self.validate()?;
        let profile = self.profile();
        Spec::of_settings(profile.clone()).map_err(ToolsBuildError::Setup)?;
        Ok(Tools {
            builder: self,
            profile,
            session: Default::default(),
        })
    }

    fn sandbox(&mut self) -> &mut SandboxSettings {
        self.setup.profile.sandbox.get_or_insert_default()
    }

    /// The profile that is equivalent to the builder's settings.
    fn profile(&self) -> Profile {
        let setup = &self.setup;
        let mut profile = setup.profile.clone();
        if setup.has_defaults && setup.web_search.is_none() {
            profile.web.get_or_insert_default().search = Some(Default::default());
        }
        if let Some(web) = &profile.web
            && !web.fetch
            && !web.feeds
            && web.search.is_none()
        {
            profile.web = None;
        }
        if setup.workspace.unwrap_or(setup.has_defaults) {
            profile.sandbox.get_or_insert_default();
        } else {
            profile.sandbox = None;
        }

        let mut uses_default_exposure = profile.has_tools_of_its_own();
        profile.needs_cells = setup.needs_cells;
        for addition in &self.catalog.added {
            match addition {
                Addition::Provider(_) => uses_default_exposure = true,
                Addition::Tool(tool) => {
                    match tool.limits.exposure {
                        Some(exposure) => profile.needs_cells |= exposure.is_in_code(),
                        None => uses_default_exposure = true,
                    }
                    profile.added_tools.push(tool.declaration.name.clone());
                }
            }
        }
        if uses_default_exposure && setup.exposure.is_some() {
            profile.exposure = setup.exposure;
        }
        profile.added_tools.extend_from_slice(&self.declared_names);
        profile.has_cell_host = self.catalog.cell_host.is_some();
        profile.max_sandboxes = usize::MAX;
        profile
    }
}
