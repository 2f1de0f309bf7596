//! What a builder can be given, besides tools that are written in Rust.

use std::{path::PathBuf, sync::Arc};

use sandboxctl_config::{
    Declarations, Endpoint, Engine, EngineSettings, SearchSettings, SecretName, ServiceUrl,
    ToolExposure,
};
use sandboxctl_tools::declared::{DeclaredToolRegistry, EnabledTools};
use sandboxd_proto::{Failure, Reason, Result};

use super::{ToolSource, ToolsBuildError, ToolsBuilder};

/// The workspace tools, on a directory of this machine. The directory is mounted in a `local` sandbox, as by `--mount`: untracked
/// credential files are withheld, and files that the host runs are protected.
#[derive(Clone, Debug)]
pub struct WorkspaceTools {
    directory: PathBuf,
    shared: Vec<String>,
}

impl WorkspaceTools {
    /// A relative path is taken from the current directory.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            shared: Vec::new(),
        }
    }

    /// Lets the tools read and change one credential or settings file, such as `.env`. The path is relative to the directory.
    #[must_use]
    pub fn share(mut self, path: impl Into<String>) -> Self {
        self.shared.push(path.into());
        self
    }
}

impl ToolSource for WorkspaceTools {
    fn id(&self) -> Option<String> {
        Some("workspace".into())
    }

    fn install(self, mut builder: ToolsBuilder) -> ToolsBuilder {
        let Ok(directory) = std::path::absolute(self.directory) else {
            return builder.refuse(ToolsBuildError::EmptyDirectory);
        };
        builder.setup.mount = Some(directory);
        builder.setup.share = self.shared;
        builder.workspace(true)
    }
}

/// Tools and MCP servers that are declared as in `config.toml`, in `[tool.NAME]` tables. All are switched on.
pub struct DeclaredTools(Declarations);

impl DeclaredTools {
    /// Reads TOML.
    pub fn parse(text: &str) -> Result<Self> {
        Declarations::parse(
            "declared tools".as_ref(),
            text.trim_start_matches('\u{feff}'),
        )
        .map(Self)
    }
}

impl ToolSource for DeclaredTools {
    fn install(self, mut builder: ToolsBuilder) -> ToolsBuilder {
        let mut names = Vec::new();
        for (name, tool) in self.0.tools.iter() {
            names.push(name.clone());
            builder
                .setup
                .profile
                .declared
                .insert(name.clone(), tool.outline());
            if tool.exposure.is_some_and(ToolExposure::is_in_code) {
                builder.setup.needs_cells = true;
            }
        }
        builder.declared_names.extend_from_slice(&names);
        let tools = EnabledTools::new(DeclaredToolRegistry::of(self.0), names, Default::default());
        match tools.validate(true, sandboxctl_host::principal::DEFAULT_TEAM, None) {
            Ok(()) => builder.add_provider(Arc::new(tools)),
            Err(failure) => builder.refuse(ToolsBuildError::Setup(failure)),
        }
    }
}

/// The backend of `web_search`. `true` is DuckDuckGo, which needs no key, and `false` is none. A `key` is the name of a
/// [secret](ToolsBuilder::secret).
pub struct WebSearch(pub(super) Result<Option<SearchSettings>>);

impl From<bool> for WebSearch {
    fn from(is_on: bool) -> Self {
        Self(Ok(is_on.then(SearchSettings::default)))
    }
}

impl WebSearch {
    /// Exa.
    pub fn exa(key: &str) -> Self {
        Self::with_key(Engine::Exa, key)
    }

    /// Brave.
    pub fn brave(key: &str) -> Self {
        Self::with_key(Engine::Brave, key)
    }

    /// Tavily.
    pub fn tavily(key: &str) -> Self {
        Self::with_key(Engine::Tavily, key)
    }

    /// Bocha.
    pub fn bocha(key: &str) -> Self {
        Self::with_key(Engine::Bocha, key)
    }

    /// Reaches the backend at another address.
    #[must_use]
    pub fn base_url(self, url: &str) -> Self {
        let Ok(Some(mut settings)) = self.0 else {
            return self;
        };
        match service_url(url) {
            Ok(url) => settings.of_mut(settings.first()).base_url = Some(url),
            Err(failure) => return Self(Err(failure)),
        }
        Self(Ok(Some(settings)))
    }

    fn with_key(backend: Engine, key: &str) -> Self {
        let mut settings = SearchSettings {
            backend,
            ..Default::default()
        };
        *settings.of_mut(backend) = EngineSettings {
            key: Some(SecretName { secret: key.into() }),
            base_url: None,
        };
        Self(Ok(Some(settings)))
    }
}

/// A model behind an OpenAI-compatible API.
pub struct ModelEndpoint(pub(super) Result<Endpoint>);

impl ModelEndpoint {
    /// `base_url` often ends in `/v1`.
    pub fn new(base_url: &str, name: &str) -> Self {
        Self(service_url(base_url).map(|base_url| Endpoint {
            base_url,
            name: name.into(),
            key: None,
            parameters: Default::default(),
        }))
    }

    /// The name of the [secret](ToolsBuilder::secret) that holds its key.
    #[must_use]
    pub fn key(self, secret: &str) -> Self {
        Self(self.0.map(|endpoint| Endpoint {
            key: Some(SecretName {
                secret: secret.into(),
            }),
            ..endpoint
        }))
    }
}

fn service_url(url: &str) -> Result<ServiceUrl, Failure> {
    url.to_owned()
        .try_into()
        .map_err(|form: &str| Reason::Setup.because("a base_url is wrong").hint(form))
}
