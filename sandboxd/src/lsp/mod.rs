//! The client of language servers.
//!
//! Each server and project root has a slot here, which starts, reuses and restarts its [`session`]. A session speaks
//! over a [`connection`], and before each question tells the server the [`changes`] that its [`watch`] has seen.
//! [`dialect`], [`rust`], [`cargo`] and [`typescript`] hold what is known of particular servers. [`diagnostics`] and
//! [`navigation`] ask, and [`findings`] turns the answers into places with their source lines.

mod cargo;
mod changes;
mod connection;
mod diagnostics;
mod dialect;
mod findings;
mod navigation;
mod outside;
mod program;
mod project;
mod rust;
mod session;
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

use self::session::Session;
use crate::{blocking, lock, process::CLOCK, setup::DaemonContext};

/// Past this, the one that was used longest ago is ended.
const MAX_SERVERS: usize = 8;
const MAX_CRASHES: usize = 4;
const CRASHES_COUNT_FOR: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Languages {
    context: Arc<DaemonContext>,
    /// The one that was used last comes last.
    slots: Arc<Mutex<Vec<Arc<Slot>>>>,
}

struct Slot {
    name: String,
    root: PathBuf,
    /// Files outside the workspace that its answers led to, such as those of a library. Questions about them stay here.
    mentioned: Mutex<BTreeSet<PathBuf>>,
    /// One question at a time.
    state: tokio::sync::Mutex<State>,
}

#[derive(Default)]
struct State {
    session: Option<Session>,
    /// When, and its last words.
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
        let patience = Duration::from_millis(if request.timeout_ms == 0 {
            60_000
        } else {
            request.timeout_ms.min(1 << 32)
        });
        let deadline = CLOCK.now() + patience;
        let (context, path, wanted) = (self.context.clone(), request.path.clone(), server.clone());
        let any_file = request.operation() == Operation::WorkspaceSymbols;
        let subject =
            blocking::run(move || project::subject(&path, any_file, &wanted, &context)).await?;
        let Some(slot) = self.slot(&server.name, &subject, !request.only_if_warm) else {
            return Ok(QueryResponse::default());
        };
        let late = || session::late(&server.name);
        let mut state = CLOCK
            .timeout_at(deadline, slot.state.lock())
            .await
            .ok_or_else(late)?;

        state.bury();
        if let Some(session) = &mut state.session
            && !(session.server == server
                && session
                    .catch_up(&subject.file, request.only_if_warm)
                    .await?)
        {
            state.session = None;
        }
        let session = match state.session.take() {
            Some(session) => session,
            None if request.only_if_warm => return Ok(QueryResponse::default()),
            None => {
                state
                    .start(&server, &slot.root, &self.context, deadline)
                    .await?
            }
        };
        let answer = state
            .session
            .insert(session)
            .answer(&request, subject.file, deadline)
            .await;
        state.bury();
        let paths = answer
            .iter()
            .flat_map(|answer| &answer.findings)
            .map(|finding| Path::new(&finding.path));
        lock(&slot.mentioned).extend(
            paths
                .filter(|path| !path.starts_with(&self.context.workspace))
                .map(Path::to_owned),
        );
        answer
    }

    fn slot(&self, name: &str, subject: &project::Subject, may_add: bool) -> Option<Arc<Slot>> {
        let mut slots = lock(&self.slots);
        let serves = |slot: &Arc<Slot>| {
            slot.name == name
                && (slot.root == subject.root || lock(&slot.mentioned).contains(&subject.file))
        };
        let slot = match slots.iter().rposition(serves) {
            Some(index) => slots.remove(index),
            None if !may_add => return None,
            None => {
                let (mentioned, state) = Default::default();
                Arc::new(Slot {
                    name: name.into(),
                    root: subject.root.clone(),
                    mentioned,
                    state,
                })
            }
        };
        if slots.len() == MAX_SERVERS {
            slots.remove(0);
        }
        slots.push(slot.clone());
        Some(slot)
    }
}

impl State {
    /// Takes note of a server that has ended.
    fn bury(&mut self) {
        if let Some(words) = self.session.as_ref().and_then(Session::last_words) {
            self.crashes.push((Instant::now(), words));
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
            .retain(|(when, _)| when.elapsed() < CRASHES_COUNT_FOR);
        if let Some((_, words)) = self
            .crashes
            .last()
            .filter(|_| self.crashes.len() >= MAX_CRASHES)
        {
            return Err(Reason::Unavailable
                .because(format!(
                    "the {} server has failed {MAX_CRASHES} times, and is not started again. Last: {words}",
                    server.name
                ))
                .hint("use the compiler or grep; it gets another chance in five minutes"));
        }
        Session::start(server, root, context, deadline)
            .await
            .inspect_err(|failure| {
                // What is missing or refused may be mended at any time.
                if ![Reason::Setup, Reason::Denied].contains(&failure.reason) {
                    self.crashes.push((Instant::now(), failure.message.clone()));
                }
            })
    }
}

#[tonic::async_trait]
impl LanguageService for Languages {
    async fn find_server(
        &self,
        request: Request<FindServerRequest>,
    ) -> Result<Response<FindServerResponse>, Status> {
        let found = program::find(
            &request.into_inner().server.unwrap_or_default(),
            &self.context,
        )
        .await?;
        Ok(Response::new(FindServerResponse {
            path: found.program,
        }))
    }

    async fn query(
        &self,
        request: Request<QueryRequest>,
    ) -> Result<Response<QueryResponse>, Status> {
        // A task of its own, so that a call that is dropped midway loses no change that the server has yet to hear of.
        let answer = tokio::spawn(self.clone().answer(request.into_inner())).await;
        Ok(Response::new(answer.map_err(|error| {
            Reason::Internal.because(error.to_string())
        })??))
    }
}
