//! One run of a server for one project: its start, and its answers.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{LanguageServer, Operation, QueryRequest, QueryResponse, Readiness, StartRequest},
};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{
    cargo::Report,
    connection::Connection,
    diagnostics::BARRIER,
    dialect::{self, Dialect},
    findings,
    outside::Outside,
    program, project,
    text::{self, Text},
    watch::Watch,
};
use crate::{blocking, lock, process::CLOCK, setup::DaemonContext};

/// How long a server that is still indexing has to say what it knows so far.
const LAST_CHANCE: Duration = Duration::from_secs(2);
const MAX_SILENCES: u32 = 2;

pub(super) struct Session {
    pub server: LanguageServer,
    pub started: StartRequest,
    pub context: Arc<DaemonContext>,
    pub connection: Connection,
    pub capabilities: Value,
    pub dialect: Dialect,
    pub documents: BTreeMap<PathBuf, Document>,
    /// Rises with all that the server is told. It is also the version of what is sent next.
    pub clock: u64,
    /// How many questions in a row it has left unanswered.
    silences: u32,
    /// It has been ready once.
    pub is_warm: bool,
    pub watch: Arc<Mutex<Watch>>,
    pub libraries: Vec<PathBuf>,
    pub library_stamps: BTreeMap<PathBuf, (i64, i64)>,
    /// The sources that `watch` does not follow, from when the server became ready.
    pub outside: Option<Outside>,
    /// The run of `cargo check` whose result has not been taken.
    pub check: Option<AbortOnDropHandle<Result<Report>>>,
}

pub(super) struct Document {
    pub text: Arc<Text>,
    pub version: u64,
    /// The clock when diagnostics were last published for it as it is.
    pub diagnosed: Option<u64>,
    /// The server has shown that it would report an error in it.
    pub is_checked: bool,
}

pub(super) fn late(name: &str) -> Failure {
    Reason::TimedOut
        .because(format!(
            "the {name} server did not answer in time, so nothing is known"
        ))
        .hint("try again, or use the compiler")
}

impl Session {
    pub(super) async fn start(
        server: &LanguageServer,
        root: &Path,
        context: &Arc<DaemonContext>,
        deadline: Duration,
    ) -> Result<Self> {
        let parse =
            |json: &str| serde_json::from_str::<Value>(if json.is_empty() { "null" } else { json });
        let wrong = |error| {
            Reason::InvalidInput.because(format!("the server's options are not JSON: {error}"))
        };
        let (mut options, mut settings) = (
            parse(&server.initialization_options_json).map_err(wrong)?,
            parse(&server.settings_json).map_err(wrong)?,
        );
        let found = program::find(server, context).await?;
        dialect::add_environment(&mut settings, root, &found.project_import_paths);
        if let Some(tsserver) = &found.tsserver
            && let Some(path) = options.pointer_mut("/tsserver/path")
        {
            *path = tsserver.to_string_lossy().into();
        }
        // A project may use files of the workspace that lie outside its root.
        let top = if root.starts_with(&context.workspace) {
            context.workspace.clone()
        } else {
            root.to_owned()
        };
        let folders: Vec<_> = root
            .ancestors()
            .take_while(|folder| folder.starts_with(&top))
            .collect();
        let variable = |name: &str| {
            server
                .env
                .get(name)
                .map(PathBuf::from)
                .or_else(|| context.env.get(OsStr::new(name)).map(PathBuf::from))
        };
        let places = |pattern: &String| match pattern
            .strip_prefix('$')
            .and_then(|rest| rest.split_once('/'))
        {
            Some((name, rest)) => Vec::from_iter(variable(name).map(|folder| folder.join(rest))),
            None if pattern.starts_with(['~', '/']) => vec![context.absolute(pattern)],
            None => folders.iter().map(|folder| folder.join(pattern)).collect(),
        };
        let libraries = server.libraries.iter().flat_map(places).collect();
        let mut nearby = Vec::from_iter(folders.into_iter().map(Path::to_owned));
        let hazards = server.hazards.clone();
        let root_entries = fs::read_dir(root);
        let survey = move || {
            let watch = Watch::new(&top)?;
            // A server that finds no project in its root looks one folder down.
            nearby.extend(
                root_entries
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|entry| entry.path()),
            );
            project::refuse_hazards(&hazards, watch.files(), &nearby).map(|()| watch)
        };
        let watch = Arc::new(Mutex::new(blocking::run(survey).await?));

        let start = StartRequest {
            cwd: root.to_string_lossy().into_owned(),
            stdin: true,
            ..found.start(server, &server.command[1..], context)
        };
        let folder = json!({"uri": text::uri(root), "name": root.file_name().unwrap_or_default().to_string_lossy()});
        let connection =
            Connection::open(&server.name, &start, settings, folder.clone(), context).await?;
        let hello = json!({
            "processId": null, "clientInfo": {"name": "sandboxd"}, "rootUri": folder["uri"], "workspaceFolders": [folder],
            "initializationOptions": options, "capabilities": capabilities(),
        });
        let mut greeting = CLOCK
            .timeout_at(deadline, connection.request("initialize", hello))
            .await
            .ok_or_else(|| late(&server.name))??;
        connection.notify("initialized", json!({}));
        let dialect = Dialect::of(&greeting, &connection.heard());
        let (documents, library_stamps) = Default::default();
        let capabilities = greeting
            .get_mut("capabilities")
            .map(Value::take)
            .unwrap_or_default();
        Ok(Self {
            server: server.clone(),
            started: start,
            context: context.clone(),
            silences: 0,
            connection,
            capabilities,
            dialect,
            documents,
            clock: 1,
            is_warm: false,
            watch,
            libraries,
            library_stamps,
            outside: None,
            check: None,
        })
    }

    pub(super) fn last_words(&self) -> Option<String> {
        let hung = || (self.silences >= MAX_SILENCES).then(|| "stopped answering".into());
        self.connection.heard().ended.clone().or_else(hung)
    }

    pub(super) async fn answer(
        &mut self,
        request: &QueryRequest,
        file: PathBuf,
        deadline: Duration,
    ) -> Result<QueryResponse> {
        if request.only_if_warm && !self.is_warm {
            return Ok(QueryResponse::default());
        }
        let path = file.clone();
        let text = Arc::new(blocking::run(move || Text::read(&path)).await?);
        self.show(&file, text.clone());
        let question = self.question(request, &file)?;
        let is_ready = CLOCK
            .timeout_at(deadline, self.become_ready(&file))
            .await
            .transpose()?
            .is_some();
        let asked = async {
            match question {
                Some((method, params)) => self.navigate(method, params, &file).await,
                None if is_ready => self.diagnose(&file, request).await,
                // What it reports before it knows the project is not to be trusted.
                None => Ok(findings::Raw::default()),
            }
        };
        let answered = CLOCK
            .timeout_at(
                deadline.max(
                    CLOCK.now()
                        + if is_ready {
                            Duration::ZERO
                        } else {
                            LAST_CHANCE
                        },
                ),
                asked,
            )
            .await;
        // The time may have run out while it had the canary.
        self.show(&file, text);
        let raw = match answered {
            Some(Ok(raw)) => raw,
            _ if !is_ready => findings::Raw::default(),
            Some(Err(failure)) => return Err(failure),
            // Some servers hold a request until they have indexed.
            None if self.is_busy() => {
                return Ok(QueryResponse {
                    readiness: Readiness::Indexing.into(),
                    ..Default::default()
                });
            }
            None => {
                // The check after an edit gives it only a moment.
                self.silences += u32::from(!request.only_if_warm);
                return Err(late(&self.server.name));
            }
        };
        self.silences = 0;
        let looks_around = ![Operation::Diagnostics, Operation::Hover, Operation::Symbols]
            .contains(&request.operation());
        let readiness = match self.dialect {
            _ if !is_ready => Readiness::Indexing,
            Dialect::Unknown if looks_around || raw.unversioned => Readiness::Unconfirmed,
            _ => Readiness::Ready,
        };
        let open = raw
            .paths()
            .filter_map(|path| Some((path.to_owned(), self.documents.get(path)?.text.clone())))
            .collect();
        Ok(QueryResponse {
            readiness: readiness.into(),
            ..blocking::run(move || Ok(raw.place(open))).await?
        })
    }

    /// Whether the server or the compiler is known to be at work.
    fn is_busy(&self) -> bool {
        let heard = self.connection.heard();
        let is_compiling = self
            .check
            .as_ref()
            .is_some_and(|check| !check.is_finished());
        is_compiling || !heard.busy.is_empty() || !self.dialect.is_ready(&heard)
    }

    /// Sends a request whose answer goes to the caller.
    ///
    /// rust-analyzer reloads the project by itself, as when `Cargo.lock` appears, and meanwhile answers with nothing or
    /// from older content. So a request that overlaps a reload is made again.
    pub(super) async fn ask(&self, method: &str, params: Value) -> Result<Value> {
        if self.dialect != Dialect::RustAnalyzer || !self.dialect.is_ready(&self.connection.heard())
        {
            return self.connection.request(method, params).await;
        }
        loop {
            let loads = self.connection.heard().signs.loads;
            let answer = self.connection.request(method, params.clone()).await;
            // Its status comes from its main loop, and so before the reply to this.
            self.connection.exchange(BARRIER, &json!({})).await?;
            if self.connection.heard().signs.loads == loads {
                return answer;
            }
            self.connection
                .until(|heard| self.dialect.is_ready(heard))
                .await?;
        }
    }

    async fn scan_outside(&self) -> Result<Outside> {
        let mut libraries = Vec::from_iter(project::library_stamps(&self.libraries).into_keys());
        // The caches of Go and Cargo are large, and a package in them never changes.
        libraries.retain(|folder| {
            self.dialect == Dialect::Pyright || folder.starts_with(&self.context.workspace)
        });
        let watch = self.watch.clone();
        let server = self.server.clone();
        blocking::run(move || Ok(Outside::scan(libraries, server, &lock(&watch)))).await
    }

    async fn become_ready(&mut self, file: &Path) -> Result<()> {
        if self.dialect == Dialect::Typescript && !self.is_warm {
            self.ask_tsserver("semanticDiagnosticsSync", file).await?;
        }
        let dialect = self.dialect;
        self.connection
            .until(|heard| dialect.is_ready(heard))
            .await?;
        if !self.is_warm {
            // Only now, because a server may install packages as it starts. Pyright names its own folders of them.
            let named = self
                .watchers()
                .into_iter()
                .filter(|_| dialect == Dialect::Pyright);
            self.libraries
                .extend(named.filter_map(|pattern| text::path_of(&pattern["baseUri"])));
            self.outside = Some(self.scan_outside().await?);
            (self.library_stamps, self.is_warm) = (project::library_stamps(&self.libraries), true);
        }
        Ok(())
    }
}

fn capabilities() -> Value {
    json!({
        "general": {"positionEncodings": ["utf-16"]},
        "window": {"workDoneProgress": true},
        "workspace": {
            // With `workspaceFolders` here, pyright would not start until its settings change.
            "configuration": true,
            "didChangeWatchedFiles": {"dynamicRegistration": true, "relativePatternSupport": true},
        },
        "textDocument": {
            "diagnostic": {"dynamicRegistration": true},
            "documentSymbol": {"hierarchicalDocumentSymbolSupport": true},
            "hover": {"contentFormat": ["markdown", "plaintext"]},
            "publishDiagnostics": {"versionSupport": true},
        },
        "experimental": {"serverStatusNotification": true},
    })
}
