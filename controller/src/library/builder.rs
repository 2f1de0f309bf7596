//! The part of [`ToolsBuilder`] that adds tools and checks their names.

use std::{collections::HashSet, fmt, sync::Arc};

use sandboxctl_config::{PROVIDER_SEPARATOR, ToolExposure, is_valid_tool_name};
use sandboxctl_core::catalog::{Addition, CatalogBuilder, is_always_offered};
use sandboxctl_policy::is_built_in;
use sandboxctl_tools::tool::{
    CachedProvider, CodeModeHost, DynamicToolProvider, FunctionTool, Provider,
};

/// Chooses tools, and the sandbox and the rules that they run under. Start with [`Tools::builder`](crate::Tools::builder).
#[derive(Clone)]
#[must_use]
pub struct ToolsBuilder {
    pub(crate) catalog: CatalogBuilder,
    pub(crate) setup: super::setup::Setup,
    /// The names of the declared tools that were added.
    pub(crate) declared_names: Vec<String>,
    source_ids: Vec<String>,
    /// The first error, which `build` reports.
    error: Option<ToolsBuildError>,
}

impl Default for ToolsBuilder {
    fn default() -> Self {
        Self {
            catalog: CatalogBuilder::new(sandboxctl_builtin::BUILT_INS),
            setup: Default::default(),
            declared_names: Vec::new(),
            source_ids: Vec::new(),
            error: None,
        }
    }
}

/// What [`ToolsBuilder::add`] takes: one tool, or several that belong together.
pub trait ToolSource {
    /// Two sources with the same ID are a mistake.
    fn id(&self) -> Option<String> {
        None
    }

    /// Adds the source's tools.
    fn install(self, builder: ToolsBuilder) -> ToolsBuilder;
}

impl ToolSource for FunctionTool {
    fn install(self, builder: ToolsBuilder) -> ToolsBuilder {
        builder.tool(self)
    }
}

/// Why [`ToolsBuilder::build`] refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolsBuildError {
    /// Two tools have this name.
    DuplicateName(String),
    /// A built-in tool has this name, whether or not it is on. Rules that name it would not mean yours.
    BuiltInName(String),
    /// The catalog keeps this name for itself, as it does `run_code`, and any with `__` in it for providers.
    ReservedName(String),
    /// A tool has no name.
    EmptyName,
    /// Model APIs would not take this name.
    InvalidName(String),
    /// A source with this ID was added twice.
    DuplicateSource(String),
    /// The working directory, or the directory to mount, is an empty path.
    EmptyDirectory,
    /// The shell is an empty string.
    EmptyShell,
    /// A schema, a rule or a setting is wrong.
    Setup(sandboxd_proto::Failure),
}

impl fmt::Display for ToolsBuildError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DuplicateName(name) => write!(out, "two tools are named {name}; rename one"),
            Self::BuiltInName(name) => {
                write!(out, "{name} is the name of a built-in tool; choose another")
            }
            Self::ReservedName(name) => write!(
                out,
                "the name {name} is reserved; choose another, without `{PROVIDER_SEPARATOR}`"
            ),
            Self::EmptyName => write!(out, "a tool has an empty name; give it one"),
            Self::InvalidName(name) => {
                write!(
                    out,
                    "{name:?} cannot name a tool; use up to 64 ASCII letters, digits, `_` and `-`"
                )
            }
            Self::DuplicateSource(id) => write!(out, "the source {id} is added twice; add it once"),
            Self::EmptyDirectory => write!(
                out,
                "a directory is given as an empty path; name one, such as \".\""
            ),
            Self::EmptyShell => write!(
                out,
                "the shell is an empty string; name one, or leave it out"
            ),
            Self::Setup(failure) => {
                write!(out, "{}", failure.to_string().trim_start_matches("error: "))
            }
        }
    }
}

impl std::error::Error for ToolsBuildError {}

impl ToolsBuilder {
    /// Adds a tool, with the builder's [`exposure`](Self::exposure) unless it has its own.
    pub fn tool(mut self, tool: FunctionTool) -> Self {
        let name = tool.name().to_owned();
        match tool.into_custom() {
            Ok(tool) => self.catalog.added.push(Addition::Tool(tool)),
            Err(problem) => {
                let failure = sandboxd_proto::Reason::Setup
                    .because(format!("the schema of {name} is wrong: {problem}"));
                return self.refuse(ToolsBuildError::Setup(
                    failure.hint("give a struct, or the JSON Schema of an object"),
                ));
            }
        }
        self
    }

    /// Adds a tool with an exposure of its own.
    pub fn tool_with_exposure(self, tool: FunctionTool, exposure: ToolExposure) -> Self {
        self.tool(tool.exposure(exposure))
    }

    /// Adds a tool, or a source of several.
    #[allow(clippy::should_implement_trait, reason = "this is not addition")]
    pub fn add(mut self, source: impl ToolSource) -> Self {
        if let Some(id) = source.id() {
            if self.source_ids.contains(&id) {
                return self.refuse(ToolsBuildError::DuplicateSource(id));
            }
            self.source_ids.push(id);
        }
        source.install(self)
    }

    /// Adds tools that may come and go.
    pub fn provider(self, provider: impl DynamicToolProvider) -> Self {
        self.shared_provider(Arc::new(provider))
    }

    /// Like [`provider`](Self::provider), for a provider that you keep, or that several catalogs use.
    pub fn shared_provider(mut self, provider: Arc<dyn DynamicToolProvider>) -> Self {
        self.setup.profile.has_unknown_tools = true;
        self.add_provider(Arc::new(CachedProvider::new(provider)))
    }

    /// Runs the cells of `run_code` there, and not in the sandbox.
    pub fn code_mode_host(mut self, host: impl CodeModeHost) -> Self {
        self.catalog.cell_host = Some(Arc::new(host));
        self
    }

    pub(crate) fn add_provider(mut self, provider: Arc<dyn Provider>) -> Self {
        self.catalog.added.push(Addition::Provider(provider));
        self
    }

    pub(crate) fn refuse(mut self, error: ToolsBuildError) -> Self {
        self.error.get_or_insert(error);
        self
    }

    /// Reports the first error of an earlier step, or else the first name that cannot be used.
    pub(crate) fn validate(&self) -> Result<(), ToolsBuildError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let mut names = Vec::new();
        for addition in &self.catalog.added {
            if let Addition::Tool(tool) = addition {
                names.push(&tool.declaration.name);
            }
        }
        names.extend(&self.declared_names);
        names.extend(&self.setup.profile.tools);

        let mut taken = HashSet::new();
        for name in names {
            validate_name(name)?;
            if !taken.insert(name) {
                return Err(ToolsBuildError::DuplicateName(name.clone()));
            }
        }
        Ok(())
    }
}

fn validate_name(name: &str) -> Result<(), ToolsBuildError> {
    if name.trim().is_empty() {
        return Err(ToolsBuildError::EmptyName);
    }
    if is_always_offered(name) || name.contains(PROVIDER_SEPARATOR) {
        return Err(ToolsBuildError::ReservedName(name.into()));
    }
    if is_built_in(name) {
        return Err(ToolsBuildError::BuiltInName(name.into()));
    }
    if !is_valid_tool_name(name) {
        return Err(ToolsBuildError::InvalidName(name.into()));
    }
    Ok(())
}
