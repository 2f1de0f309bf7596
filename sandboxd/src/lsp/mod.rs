//! The client of language servers.
//!
//! Each server and project root has a slot here, which starts, reuses and restarts its [`session`]. A session talks
//! over a [`connection`], and before each query tells the server the [`changes`] that its [`watch`] has seen.
//! [`dialect`], [`rust`], [`cargo`] and [`typescript`] handle the quirks of particular servers. [`diagnostics`] and
//! [`navigation`] send the queries, and [`findings`] turns the answers into locations with their source lines.
//!
//! A [`survey`] covers the [`sources`] of a directory, to check them or to find [`declarations`] by name. [`dependents`]
//! finds the errors that a change caused in other files. [`rename`] plans a rename, and [`rewrite`] carries it out.

mod cargo;
mod changes;
mod connection;
mod declarations;
mod dependents;
mod diagnostics;
mod dialect;
mod external;
mod findings;
mod navigation;
mod program;
mod project;
mod rename;
mod rewrite;
mod rust;
mod session;
mod sources;
mod survey;
mod text;
mod typescript;
mod watch;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxd_proto::{
    Reason, Result,
    daemon::{language_service_server::LanguageService, *},
};
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use self::{session::Session, sources::Scope};
use crate::{blocking, lock, process::CLOCK, setup::DaemonContext};

/// Beyond this many servers, the least recently used one is stopped.
const MAX_SERVERS: usize = 8;
const MAX_CRASHES: usize = 4;
const CRASH_WINDOW: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Languages {
    context: Arc<DaemonContext>,
    /// Ordered from least to most recently used.
    slots: Arc<Mutex<Vec<Arc<Slot>>>>,
}

struct Slot {
    name: String,
    root: PathBuf,
    /// Files outside the workspace, such as a library's, that this server's answers led to. It also serves queries on
    /// them.
    mentioned: Mutex<BTreeSet<PathBuf>>,
    /// Locked for the whole of a query.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<Session>,
    /// The time and the reason of each recent crash.
    crashes: Vec<(Instant, String)>,
}

impl Languages {
    pub(crate) fn new(context: Arc<DaemonContext>) -> Self {
        Self {
            context,
            slots: Arc::default(),
        }
    }

    async fn answer(self, request: QueryRequest) -> Result<QueryResponse> {
        let server = request.server.clone().unwrap_or_default();
        if request.only_if_warm
            && !lock(&self.slots)
                .iter()
                .any(|slot| slot.name == server.name)
        {
            return Ok(QueryResponse::default());
        }
        let timeout = match request.timeout_ms {
            0 => Duration::from_secs(60),
            timeout_ms => Duration::from_millis(timeout_ms.min(1 << 32)),
        };
        let deadline = CLOCK.now() + timeout;
        let path = self.context.absolute(&request.path);
        match request.operation() {
            Operation::Diagnostics if !request.only_if_warm && path.is_dir() => {
                self.survey(&request, &server, path, deadline).await
            }
            Operation::Declarations if path.is_dir() => {
                self.survey(&request, &server, path, deadline).await
            }
            Operation::Declarations => {
                let subject = self.find_subject(&request, &server).await?;
                let in_file = self
                    .survey(&request, &server, subject.file, deadline)
                    .await?;
                if !in_file.findings.is_empty() || !in_file.unchecked_files.is_empty() {
                    return Ok(in_file);
                }
                self.survey(&request, &server, subject.root, deadline).await
            }
            _ => {
                let subject = self.find_subject(&request, &server).await?;
                self.ask_server(&request, &server, subject, None, deadline)
                    .await
            }
        }
    }

    /// Asks the server of `subject`'s project about that file, or about all the files of `scope`.
    async fn ask_server(
        &self,
        request: &QueryRequest,
        server: &LanguageServer,
        subject: project::Subject,
        scope: Option<&Scope>,
        deadline: Duration,
    ) -> Result<QueryResponse> {
        let Some(slot) = self.slot(&server.name, &subject, !request.only_if_warm) else {
            return Ok(QueryResponse::default());
        };
        let mut state = CLOCK
            .timeout_at(deadline, slot.state.lock())
            .await
            .ok_or_else(|| session::timed_out(&server.name))?;

        state.record_exit();
        if let Some(session) = &mut state.session {
            let is_reusable = session.server == *server
                && session
                    .sync_changes(&subject.file, request.only_if_warm)
                    .await?;
            if !is_reusable {
                state.session = None;
            }
        }
        let session = match state.session.take() {
            Some(session) => session,
            None if request.only_if_warm => return Ok(QueryResponse::default()),
            None => {
                state
                    .start(server, &slot.root, &self.context, deadline)
                    .await?
            }
        };
        let session = state.session.insert(session);
        let answer = match scope {
            Some(scope) => {
                session
                    .survey(request, &subject.file, scope, deadline)
                    .await
            }
            None if request.operation() == Operation::CausedErrors => {
                session.caused_errors(&subject.file, deadline).await
            }
            None => session.answer(request, subject.file, deadline).await,
        };
        state.record_exit();
        let answer = answer?;
        let mut mentioned = lock(&slot.mentioned);
        for finding in &answer.findings {
            let path = Path::new(&finding.path);
            if !path.starts_with(&self.context.workspace) {
                mentioned.insert(path.to_owned());
            }
        }
        Ok(answer)
    }

    async fn find_subject(
        &self,
        request: &QueryRequest,
        server: &LanguageServer,
    ) -> Result<project::Subject> {
        let context = self.context.clone();
        let path = request.path.clone();
        let server = server.clone();
        let any_file = request.operation() == Operation::WorkspaceSymbols;
        blocking::run(move || project::subject(&path, any_file, &server, &context)).await
    }

    /// Finds or creates the slot that serves `subject`, and marks it as the most recently used.
    fn slot(&self, name: &str, subject: &project::Subject, may_create: bool) -> Option<Arc<Slot>> {
        let mut slots = lock(&self.slots);
        let serves = |slot: &Arc<Slot>| {
            slot.name == name
                && (slot.root == subject.root || lock(&slot.mentioned).contains(&subject.file))
        };
        let slot = match slots.iter().rposition(serves) {
            Some(index) => slots.remove(index),
            None if !may_create => return None,
            None => Arc::new(Slot {
                name: name.into(),
                root: subject.root.clone(),
                mentioned: Mutex::default(),
                state: tokio::sync::Mutex::default(),
            }),
        };
        if slots.len() == MAX_SERVERS {
            slots.remove(0);
        }
        slots.push(slot.clone());
        Some(slot)
    }
}

impl State {
    /// If the server has exited or hung, records a crash and drops the session.
    fn record_exit(&mut self) {
        if let Some(reason) = self.session.as_ref().and_then(Session::failure_reason) {
            self.crashes.push((Instant::now(), reason));
            self.session = None;
        }
    }

    async fn start(
        &mut self,
        server: &LanguageServer,
        root: &Path,
        context: &Arc<DaemonContext>,
        deadline: Duration,
    ) -> Result<Session> {
        self.crashes
            .retain(|(when, _)| when.elapsed() < CRASH_WINDOW);
        if self.crashes.len() >= MAX_CRASHES
            && let Some((_, reason)) = self.crashes.last()
        {
            return Err(Reason::Unavailable
                .because(format!(
                    "the {} server has failed {MAX_CRASHES} times, and is not started again. Last: {reason}",
                    server.name
                ))
                .hint("use the compiler or grep; it gets another chance in five minutes"));
        }
        let started = Session::start(server, root, context, deadline).await;
        // A missing program or a refused project is not a crash: it can be fixed at any time.
        if let Err(failure) = &started
            && !matches!(failure.reason, Reason::Setup | Reason::Denied)
        {
            self.crashes.push((Instant::now(), failure.message.clone()));
        }
        started
    }
}

#[tonic::async_trait]
impl LanguageService for Languages {
    async fn find_server(
        &self,
        request: Request<FindServerRequest>,
    ) -> Result<Response<FindServerResponse>, Status> {
        let server = request.into_inner().server.unwrap_or_default();
        let found = program::find(&server, &self.context).await?;
        Ok(Response::new(FindServerResponse {
            path: found.program,
        }))
    }

    async fn query(
        &self,
        request: Request<QueryRequest>,
    ) -> Result<Response<QueryResponse>, Status> {
        // The query runs in its own task, so that cancelling the call loses no change that the server has yet to be
        // sent.
        let task = tokio::spawn(self.clone().answer(request.into_inner()));
        let answer = task
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?;
        Ok(Response::new(answer?))
    }

    async fn apply_rename(
        &self,
        request: Request<ApplyRenameRequest>,
    ) -> Result<Response<ApplyRenameResponse>, Status> {
        let files = request.into_inner().files;
        let context = self.context.clone();
        let split_links = blocking::run(move || rewrite::apply(files, &context)).await?;
        Ok(Response::new(ApplyRenameResponse { split_links }))
    }
}
