//! The tools that an operator declares.
//!
//! A [`DeclaredToolRegistry`] holds the tools of one configuration file for all sandboxes, and reloads the file when it
//! changes. [`EnabledTools`] is one sandbox's view of a registry: the tools that its profile names, and its own
//! connection to each MCP server.

mod agent;
mod auth;
mod body;
mod browser;
mod build;
mod file;
mod function;
mod http;
#[cfg_attr(not(feature = "mcp"), path = "mcp/disabled.rs")]
mod mcp;
mod oauth;
mod request;
mod retriever;
mod template;

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use sandboxctl_config::{Declarations, PROVIDER_SEPARATOR, ToolExposure};
use sandboxctl_host::lock;
use sandboxd_proto::{Failure, Reason, Result};

use self::{
    build::BuiltTool,
    mcp::{Server, Session},
    oauth::TokenCache,
};
use crate::tool::{ProvidedTools, Provider, ToolServices};

/// The metadata that shows whether a file has changed.
#[derive(PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl FileVersion {
    fn read(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self {
            inode: metadata.ino(),
            size: metadata.len(),
            ctime: metadata.ctime(),
            ctime_nsec: metadata.ctime_nsec(),
        })
    }
}

/// The result of the last attempt to load the declarations.
struct LoadedFile {
    /// `None` if there is no file.
    version: Option<FileVersion>,
    declarations: Result<Arc<Declarations>>,
}

/// A built tool. It is reused while its settings stay the same, so that its rate limit survives a reload.
struct CachedTool {
    /// The declarations that `settings` was last compared with.
    file: Arc<Declarations>,
    settings: String,
    built: BuiltTool,
}

pub struct DeclaredToolRegistry {
    /// `None` for declarations that do not come from a file.
    path: Option<PathBuf>,
    file: Mutex<Option<LoadedFile>>,
    built: Mutex<HashMap<String, CachedTool>>,
    token_cache: Arc<TokenCache>,
}

impl DeclaredToolRegistry {
    pub fn of_file(path: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            path: Some(path),
            file: Mutex::default(),
            built: Mutex::default(),
            token_cache: Arc::default(),
        })
    }

    pub fn of(declarations: Declarations) -> Arc<Self> {
        let file = Mutex::new(Some(LoadedFile {
            version: None,
            declarations: Ok(Arc::new(declarations)),
        }));
        Arc::new(Self {
            path: None,
            file,
            built: Mutex::default(),
            token_cache: Arc::default(),
        })
    }

    /// Returns the declarations, after reloading the file if it has changed.
    fn current(&self) -> Result<Arc<Declarations>> {
        let path = self.path.as_deref();
        let version = path.and_then(FileVersion::read);
        let mut file = lock(&self.file);
        if let Some(loaded) = &*file
            && loaded.version == version
        {
            return loaded.declarations.clone();
        }
        let declarations = Declarations::read(path.unwrap_or(Path::new(""))).map(Arc::new);
        *file = Some(LoadedFile {
            version,
            declarations: declarations.clone(),
        });
        declarations
    }

    /// Returns the tool `name` for `team`, building it if needed. Returns `None` if the tool is disabled.
    fn find(&self, file: &Arc<Declarations>, name: &str, team: &str) -> Result<Option<BuiltTool>> {
        let Some(declared) = file.tools.get(name) else {
            return Err(Reason::NotFound.because(format!("the tool {name} is no longer declared")));
        };
        if declared.enabled == Some(false) {
            return Ok(None);
        }
        let has_other_owner = declared.team.as_ref().is_some_and(|owner| owner != team);
        let is_shared = declared
            .shared_with
            .iter()
            .any(|shared| shared == team || shared == "*");
        if has_other_owner && !is_shared {
            return Err(Reason::PermissionDenied
                .because(format!(
                    "the tool {name} is not shared with the team {team}"
                ))
                .hint("add that team to its `shared_with`, or use another profile"));
        }
        let mut cache = lock(&self.built);
        if let Some(cached) = cache.get(name)
            && Arc::ptr_eq(&cached.file, file)
        {
            return Ok(Some(cached.built.clone()));
        }
        let settings = format!("{declared:?}{:?}", auth::resolve(declared, file).ok());
        let built = match cache.remove(name) {
            Some(cached) if cached.settings == settings => cached.built,
            _ => build::build(name, file, &self.token_cache)?,
        };
        cache.insert(
            name.into(),
            CachedTool {
                file: file.clone(),
                settings,
                built: built.clone(),
            },
        );
        Ok(Some(built))
    }
}

pub struct EnabledTools {
    registry: Arc<DeclaredToolRegistry>,
    names: Vec<String>,
    /// The exposure of tools that do not set their own.
    exposure: ToolExposure,
    sessions: Mutex<HashMap<String, Arc<Session>>>,
}

impl EnabledTools {
    pub fn new(
        registry: Arc<DeclaredToolRegistry>,
        names: Vec<String>,
        exposure: ToolExposure,
    ) -> Self {
        Self {
            registry,
            names,
            exposure,
            sessions: Mutex::default(),
        }
    }

    /// Rejects tools that could never work. With `services`, also rejects those that lack a secret. Opens no
    /// connection.
    pub fn validate(
        &self,
        has_sandbox: bool,
        team: &str,
        services: Option<&ToolServices>,
    ) -> Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        let file = self.registry.current()?;
        for name in &self.names {
            let Some(built) = self.registry.find(&file, name, team)? else {
                continue;
            };
            let locate = |failure| file.origins.locate_error(&format!("tool.{name}"), failure);
            if built.is_in_sandbox() && !has_sandbox {
                let failure = Reason::Setup.because(format!(
                    "the tool {name} needs a sandbox, and this profile has none"
                ));
                return Err(locate(
                    failure.hint("remove `sandbox = false`, or take the tool out of `tools`"),
                ));
            }
            if let Some(services) = services {
                built.check_setup(services).map_err(locate)?;
            }
        }
        Ok(())
    }

    /// Returns this sandbox's session with a server. A server that has been rebuilt gets a new session.
    fn session(&self, name: &str, server: Arc<Server>) -> Arc<Session> {
        let mut sessions = lock(&self.sessions);
        if let Some(session) = sessions.get(name)
            && Arc::ptr_eq(&session.server, &server)
        {
            return session.clone();
        }
        let session = Session::new(server);
        sessions.insert(name.into(), session.clone());
        session
    }

    /// The enabled names that could provide the tool `requested`, or all of them if it is `None`.
    fn names_for(&self, requested: Option<&str>) -> Vec<&String> {
        let Some(requested) = requested else {
            return self.names.iter().collect();
        };
        let provider = match requested.split_once(PROVIDER_SEPARATOR) {
            Some((server, _tool)) => server,
            None => requested,
        };
        self.names.iter().filter(|name| *name == provider).collect()
    }

    fn is_hidden(&self, file: &Declarations, name: &str) -> bool {
        let exposure = file.tools.get(name).and_then(|tool| tool.exposure);
        exposure.unwrap_or(self.exposure) == ToolExposure::Hidden
    }
}

#[tonic::async_trait]
impl Provider for EnabledTools {
    async fn provide(
        &self,
        requested: Option<&str>,
        services: &ToolServices,
        provided: &mut ProvidedTools,
    ) {
        let names = self.names_for(requested);
        let file = match self.registry.current() {
            Ok(file) => file,
            Err(failure) => {
                if !names.is_empty() {
                    provided
                        .problems
                        .push(configuration_failure(failure, services));
                }
                return;
            }
        };

        let mut sessions = Vec::new();
        for name in names {
            // A model must not learn that a hidden tool exists.
            let is_visible = services.is_for_host || !self.is_hidden(&file, name);
            match self.registry.find(&file, name, &services.team) {
                Ok(Some(BuiltTool::Tool(tool))) => provided.tools.push(tool),
                Ok(Some(BuiltTool::Server(server))) if !services.may_dial => {
                    if let Some(requested) = requested
                        && let Some(tool) = server.placeholder_tool(requested)
                    {
                        provided.tools.push(tool);
                    }
                }
                Ok(Some(BuiltTool::Server(server))) => {
                    if is_visible {
                        sessions.push(self.session(name, server));
                    }
                }
                Ok(None) => {
                    lock(&self.sessions).remove(name);
                    if is_visible && requested.is_some() {
                        let failure = Reason::NotFound
                            .because(format!("the operator has disabled the tool {name}"))
                            .hint("take another approach");
                        provided.problems.push(failure);
                    }
                }
                Err(failure) => {
                    if is_visible {
                        provided.problems.push(failure);
                    }
                }
            }
        }

        let any_in_sandbox = sessions
            .iter()
            .any(|session| session.server.is_in_sandbox());
        if any_in_sandbox && services.scope.sandbox().is_none() {
            provided.needs_sandbox = true;
        }
        let listings = sessions.iter().map(|session| session.tools(services));
        for listing in futures_util::future::join_all(listings).await {
            match listing {
                Ok(tools) => provided.tools.extend(tools),
                Err(failure) => provided.problems.push(failure),
            }
        }
    }
}

/// The failure to report for a file that does not load. The original may quote the file, so a model gets a generic one.
fn configuration_failure(failure: Failure, services: &ToolServices) -> Failure {
    if services.is_for_host {
        return failure;
    }
    Reason::Setup
        .because("the declared tools are off, because the configuration has a mistake")
        .hint("the operator can see it with `sandboxctl tools ID`")
}
