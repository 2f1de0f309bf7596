//! The tools that an operator declares.
//!
//! A [`DeclaredToolRegistry`] holds those of one file for all sandboxes, and follows the file as it changes. [`EnabledTools`] is one
//! sandbox's view of it: the tools that its profile names, with its own connection to each MCP server.

mod agent;
mod auth;
mod browser;
mod build;
mod file;
mod function;
mod http;
mod mcp;
mod oauth;
mod request;
mod retriever;
mod template;

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use sandboxctl_config::{Declarations, Declared, JOINT, ToolExposure};
use sandboxctl_host::lock;
use sandboxd_proto::{Reason, Result};

use self::{
    build::Built,
    mcp::{Server, Session},
    oauth::Grants,
};
use crate::tool::{ProvidedTools, Provider, ProviderContext};

/// Tells one state of a file from another.
type Stamp = Option<(u64, u64, i64, i64)>;

/// A tool with the file that it was last seen in, and its settings. While those stay, so does what it has counted.
type Kept = (Arc<Declarations>, String, Built);
type Read = Result<Arc<Declarations>>;

pub struct DeclaredToolRegistry {
    /// Absent for declarations that are in no file.
    path: Option<PathBuf>,
    file: Mutex<Option<(Stamp, Read)>>,
    built: Mutex<HashMap<String, Kept>>,
    grants: Arc<Grants>,
}

impl DeclaredToolRegistry {
    pub fn of_file(path: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            path: Some(path),
            file: Mutex::default(),
            built: Mutex::default(),
            grants: Arc::default(),
        })
    }

    pub fn of(declarations: Declarations) -> Arc<Self> {
        let file = Mutex::new(Some((None, Ok(Arc::new(declarations)))));
        Arc::new(Self {
            path: None,
            file,
            built: Mutex::default(),
            grants: Arc::default(),
        })
    }

    fn current(&self) -> Result<Arc<Declarations>> {
        let facts = self.path.as_ref().and_then(|path| fs::metadata(path).ok());
        let (stamp, mut file) = (
            facts.map(|facts| (facts.ino(), facts.len(), facts.ctime(), facts.ctime_nsec())),
            lock(&self.file),
        );
        let read = || {
            (
                stamp,
                Declarations::read(self.path.as_deref().unwrap_or("".as_ref())).map(Arc::new),
            )
        };
        file.take_if(|(seen, _)| *seen != stamp);
        file.get_or_insert_with(read).1.clone()
    }

    /// `None` for one that is disabled.
    fn find(&self, file: &Arc<Declarations>, name: &str, team: &str) -> Result<Option<Built>> {
        let gone = || Reason::NotFound.because(format!("the tool {name} is no longer declared"));
        let declared = file.tools.get(name).ok_or_else(gone)?;
        if declared.enabled == Some(false) {
            return Ok(None);
        }
        let Declared {
            team: owner,
            shared_with,
            ..
        } = declared;
        if owner.as_ref().is_some_and(|owner| owner != team)
            && !shared_with.iter().any(|own| own == team || own == "*")
        {
            return Err(Reason::PermissionDenied
                .because(format!(
                    "the tool {name} is not shared with the team {team}"
                ))
                .hint("add that team to its `shared_with`, or use another profile"));
        }
        let mut all = lock(&self.built);
        if let Some((_, _, built)) = all
            .get(name)
            .filter(|(seen_in, ..)| Arc::ptr_eq(seen_in, file))
        {
            return Ok(Some(built.clone()));
        }
        let settings = format!("{declared:?}{:?}", auth::resolved(declared, file).ok());
        let built = match all.remove(name) {
            Some((_, earlier, built)) if earlier == settings => built,
            _ => build::build(name, file, &self.grants)?,
        };
        all.insert(name.into(), (file.clone(), settings, built.clone()));
        Ok(Some(built))
    }
}

pub struct EnabledTools {
    shelf: Arc<DeclaredToolRegistry>,
    names: Vec<String>,
    /// Of those that have none of their own.
    exposure: ToolExposure,
    sessions: Mutex<HashMap<String, Arc<Session>>>,
}

impl EnabledTools {
    pub fn new(
        shelf: Arc<DeclaredToolRegistry>,
        names: Vec<String>,
        exposure: ToolExposure,
    ) -> Self {
        Self {
            shelf,
            names,
            exposure,
            sessions: Mutex::default(),
        }
    }

    /// Refuses what could never work, and with `services` also what lacks a secret. It dials nothing.
    pub fn vet(
        &self,
        has_sandbox: bool,
        team: &str,
        services: Option<&ProviderContext>,
    ) -> Result<()> {
        if self.names.is_empty() {
            return Ok(());
        }
        let file = self.shelf.current()?;
        for name in &self.names {
            let Some(built) = self.shelf.find(&file, name, team)? else {
                continue;
            };
            let blame = |failure| file.origins.blame(&format!("tool.{name}"), failure);
            if built.is_in_sandbox() && !has_sandbox {
                let failure = Reason::Setup.because(format!(
                    "the tool {name} needs a sandbox, and this profile has none"
                ));
                return Err(blame(
                    failure.hint("remove `sandbox = false`, or take the tool out of `tools`"),
                ));
            }
            services
                .into_iter()
                .try_for_each(|services| built.check_setup(services))
                .map_err(blame)?;
        }
        Ok(())
    }

    fn session(&self, name: &str, server: Arc<Server>) -> Arc<Session> {
        let mut sessions = lock(&self.sessions);
        let kept = sessions
            .remove(name)
            .filter(|session| Arc::ptr_eq(&session.server, &server));
        sessions
            .entry(name.into())
            .or_insert(kept.unwrap_or_else(|| Session::new(server)))
            .clone()
    }
}

#[tonic::async_trait]
impl Provider for EnabledTools {
    async fn provide(
        &self,
        wanted: Option<&str>,
        services: &ProviderContext,
        provided: &mut ProvidedTools,
    ) {
        let own = wanted.map(|wanted| {
            wanted
                .split_once(JOINT)
                .map_or(wanted, |(provider, _)| provider)
        });
        let names = Vec::from_iter(
            self.names
                .iter()
                .filter(|name| own.is_none_or(|own| own == *name)),
        );
        let file = match self.shelf.current() {
            Ok(file) => file,
            Err(_) if names.is_empty() => return,
            Err(failure) if services.is_for_host => return provided.problems.push(failure),
            // Its words may quote the file, and these go to a model.
            Err(_) => {
                let failure = Reason::Setup
                    .because("the declared tools are off, because the configuration has a mistake");
                return provided
                    .problems
                    .push(failure.hint("the operator can see it with `sandboxctl tools ID`"));
            }
        };
        let exposure = |name: &str| {
            file.tools
                .get(name)
                .and_then(|tool| tool.exposure)
                .unwrap_or(self.exposure)
        };
        let (mut sessions, may_tell) = (Vec::new(), |name: &str| {
            services.is_for_host || exposure(name) != ToolExposure::Hidden
        });
        for name in names {
            match self.shelf.find(&file, name, &services.team) {
                Ok(Some(Built::Tool(tool))) => provided.tools.push(tool),
                Ok(Some(Built::Server(server))) if !services.may_dial => provided
                    .tools
                    .extend(wanted.and_then(|tool| server.presumed(tool))),
                Ok(Some(Built::Server(server))) => {
                    sessions.extend(may_tell(name).then(|| self.session(name, server)))
                }
                Ok(None) => {
                    lock(&self.sessions).remove(name);
                    let failure = Reason::NotFound
                        .because(format!("the operator has disabled the tool {name}"));
                    provided.problems.extend(
                        wanted
                            .filter(|_| may_tell(name))
                            .map(|_| failure.hint("take another approach")),
                    );
                }
                Err(failure) => provided.problems.extend(may_tell(name).then_some(failure)),
            }
        }
        let is_out_of_reach = |session: &Arc<Session>| {
            session.server.is_in_sandbox() && services.scope.sandbox().is_none()
        };
        provided.needs_sandbox |= sessions.iter().any(is_out_of_reach);
        for tools in
            futures_util::future::join_all(sessions.iter().map(|session| session.tools(services)))
                .await
        {
            match tools {
                Ok(tools) => provided.tools.extend(tools),
                Err(failure) => provided.problems.push(failure),
            }
        }
    }
}
