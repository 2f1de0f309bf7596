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
    external::ExternalSources,
    findings, program, project, rename,
    text::{self, Text},
    watch::Watch,
};
use crate::{blocking, lock, process::CLOCK, setup::DaemonContext};

/// How long a server that is still indexing has to say what it knows so far.
const INDEXING_GRACE_PERIOD: Duration = Duration::from_secs(2);
const MAX_TIMEOUTS: u32 = 2;

pub(super) struct Session {
    pub server: LanguageServer,
    pub started: StartRequest,
    pub context: Arc<DaemonContext>,
    pub connection: Connection,
    pub capabilities: Value,
    pub dialect: Dialect,
    pub documents: BTreeMap<PathBuf, Document>,
    /// A logical clock that ticks with each change sent to the server. Document versions are taken from it.
    pub clock: u64,
    /// How many queries in a row have timed out.
    pub consecutive_timeouts: u32,
    /// Whether the server has been ready at least once.
    pub is_warm: bool,
    pub watch: Arc<Mutex<Watch>>,
    pub libraries: Vec<PathBuf>,
    pub library_mtimes: BTreeMap<PathBuf, (i64, i64)>,
    /// The sources that `watch` does not follow, from when the server became ready.
    pub external: Option<ExternalSources>,
    /// The run of `cargo check` whose result has not been taken.
    pub check: Option<AbortOnDropHandle<Result<Report>>>,
    /// The text of each file that is being changed, from before the change.
    pub kept_texts: BTreeMap<PathBuf, Arc<Text>>,
}

pub(super) struct Document {
    pub text: Arc<Text>,
    pub version: u64,
    /// The clock when diagnostics were last published for it as it is.
    pub diagnosed: Option<u64>,
    /// The server has shown that it would report an error in it.
    pub is_checked: bool,
}

impl Document {
    pub(super) fn new(text: Arc<Text>, version: u64) -> Self {
        Self {
            text,
            version,
            diagnosed: None,
            is_checked: false,
        }
    }
}

pub(super) fn timed_out(name: &str) -> Failure {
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
        let mut options = parse_options(&server.initialization_options_json)?;
        let mut settings = parse_options(&server.settings_json)?;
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
        let directories: Vec<_> = root
            .ancestors()
            .take_while(|directory| directory.starts_with(&top))
            .collect();
        let libraries = library_patterns(server, &directories, context);
        let mut nearby = Vec::from_iter(directories.into_iter().map(Path::to_owned));
        let hazards = server.hazards.clone();
        let root_entries = fs::read_dir(root);
        let start_watch = move || {
            let watch = Watch::new(&top)?;
            // A server that finds no project in its root looks one directory down.
            if let Ok(entries) = root_entries {
                nearby.extend(entries.flatten().map(|entry| entry.path()));
            }
            project::refuse_hazards(&hazards, watch.files(), &nearby)?;
            Ok(watch)
        };
        let watch = Arc::new(Mutex::new(blocking::run(start_watch).await?));

        let start = StartRequest {
            cwd: root.to_string_lossy().into_owned(),
            stdin: true,
            ..found.start_request(server, &server.command[1..], context)
        };
        let directory = json!({"uri": text::uri(root), "name": root.file_name().unwrap_or_default().to_string_lossy()});
        let connection =
            Connection::open(&server.name, &start, settings, directory.clone(), context).await?;
        let params = json!({
            "processId": null, "clientInfo": {"name": "sandboxd"}, "rootUri": directory["uri"], "workspaceFolders": [directory],
            "initializationOptions": options, "capabilities": capabilities(),
        });
        let mut initialize_result = CLOCK
            .timeout_at(deadline, connection.request("initialize", params))
            .await
            .ok_or_else(|| timed_out(&server.name))??;
        connection.notify("initialized", json!({}));
        let dialect = Dialect::of(&initialize_result, &connection.server_state());
        let capabilities = initialize_result
            .get_mut("capabilities")
            .map(Value::take)
            .unwrap_or_default();
        Ok(Self {
            server: server.clone(),
            started: start,
            context: context.clone(),
            consecutive_timeouts: 0,
            connection,
            capabilities,
            dialect,
            documents: BTreeMap::new(),
            clock: 1,
            is_warm: false,
            watch,
            libraries,
            library_mtimes: BTreeMap::new(),
            external: None,
            check: None,
            kept_texts: BTreeMap::new(),
        })
    }

    /// Why the server is unusable, if it has exited or hung.
    pub(super) fn failure_reason(&self) -> Option<String> {
        if let Some(reason) = &self.connection.server_state().exit_reason {
            return Some(reason.clone());
        }
        if self.consecutive_timeouts >= MAX_TIMEOUTS {
            return Some("stopped answering".into());
        }
        None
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
        self.sync_document(&file, text.clone());
        if request.keep_text {
            self.keep_text(&file, text.clone());
        }
        let lsp_request = self.lsp_request(request, &file)?;
        let is_ready = match CLOCK
            .timeout_at(deadline, self.wait_until_ready(&file))
            .await
        {
            Some(outcome) => {
                outcome?;
                true
            }
            None => false,
        };
        let asked = async {
            match lsp_request {
                // A rename or diagnostics from before the server has loaded the project cannot be trusted.
                Some((rename::METHOD, _)) | None if !is_ready => Ok(findings::RawAnswer::default()),
                Some((rename::METHOD, params)) => self.plan_rename(params).await,
                Some((method, params)) => self.navigate(method, params, &file).await,
                None => self.diagnose(&file, request).await,
            }
        };
        let deadline = if is_ready {
            deadline
        } else {
            deadline.max(CLOCK.now() + INDEXING_GRACE_PERIOD)
        };
        let answered = CLOCK.timeout_at(deadline, asked).await;
        // Restore the real text, in case the query timed out while the server had the canary.
        self.sync_document(&file, text);
        let raw = match answered {
            Some(Ok(raw)) => raw,
            _ if !is_ready => findings::RawAnswer::default(),
            Some(Err(failure)) => return Err(failure),
            // Some servers hold a request until they have indexed.
            None if self.is_busy() => {
                return Ok(QueryResponse {
                    readiness: Readiness::Indexing.into(),
                    ..Default::default()
                });
            }
            None => {
                // The check after an edit has a very short timeout, so it does not count.
                if !request.only_if_warm {
                    self.consecutive_timeouts += 1;
                }
                return Err(timed_out(&self.server.name));
            }
        };
        self.consecutive_timeouts = 0;
        let needs_whole_project = !matches!(
            request.operation(),
            Operation::Diagnostics | Operation::Hover | Operation::Symbols
        );
        let readiness = match self.dialect {
            _ if !is_ready => Readiness::Indexing,
            Dialect::Unknown if needs_whole_project || raw.unversioned => Readiness::Unconfirmed,
            _ => Readiness::Ready,
        };
        self.respond(raw, readiness).await
    }

    pub(super) async fn respond(
        &self,
        raw: findings::RawAnswer,
        readiness: Readiness,
    ) -> Result<QueryResponse> {
        let open = raw
            .paths()
            .filter_map(|path| Some((path.to_owned(), self.documents.get(path)?.text.clone())))
            .collect();
        Ok(QueryResponse {
            readiness: readiness.into(),
            ..blocking::run(move || Ok(raw.into_response(open))).await?
        })
    }

    /// Whether the server or the compiler is known to be at work.
    pub(super) fn is_busy(&self) -> bool {
        let server_state = self.connection.server_state();
        let is_compiling = self
            .check
            .as_ref()
            .is_some_and(|check| !check.is_finished());
        is_compiling || !server_state.busy.is_empty() || !self.dialect.is_ready(&server_state)
    }

    /// Sends a request whose answer goes to the caller.
    ///
    /// rust-analyzer reloads the project by itself, as when `Cargo.lock` appears, and meanwhile answers with nothing or
    /// from older content. So a request that overlaps a reload is made again.
    pub(super) async fn ask(&self, method: &str, params: Value) -> Result<Value> {
        if self.dialect != Dialect::RustAnalyzer
            || !self.dialect.is_ready(&self.connection.server_state())
        {
            return self.connection.request(method, params).await;
        }
        loop {
            let loads = self.connection.server_state().hints.loads;
            let answer = self.connection.request(method, params.clone()).await;
            // The status comes from the server's main loop, so it arrives before the reply to this.
            self.connection.exchange(BARRIER, &json!({})).await?;
            if self.connection.server_state().hints.loads == loads {
                return answer;
            }
            self.connection
                .wait_until(|server_state| self.dialect.is_ready(server_state))
                .await?;
        }
    }

    async fn scan_external(&self) -> Result<ExternalSources> {
        let mut libraries = Vec::from_iter(project::library_mtimes(&self.libraries).into_keys());
        // The caches of Go and Cargo are large, and a package in them never changes.
        libraries.retain(|directory| {
            self.dialect == Dialect::Pyright || directory.starts_with(&self.context.workspace)
        });
        let watch = self.watch.clone();
        let server = self.server.clone();
        blocking::run(move || Ok(ExternalSources::scan(libraries, server, &lock(&watch)))).await
    }

    pub(super) async fn wait_until_ready(&mut self, file: &Path) -> Result<()> {
        if self.dialect == Dialect::Typescript && !self.is_warm {
            self.ask_tsserver("semanticDiagnosticsSync", file).await?;
        }
        let dialect = self.dialect;
        self.connection
            .wait_until(|server_state| dialect.is_ready(server_state))
            .await?;
        if !self.is_warm {
            // Libraries are scanned only now, because a server may install packages as it starts.
            if dialect == Dialect::Pyright {
                // Pyright names its own package directories in its watchers.
                for pattern in self.watchers() {
                    if let Some(directory) = text::path_of(&pattern["baseUri"]) {
                        self.libraries.push(directory);
                    }
                }
            }
            self.external = Some(self.scan_external().await?);
            self.library_mtimes = project::library_mtimes(&self.libraries);
            self.is_warm = true;
        }
        Ok(())
    }
}

fn parse_options(json: &str) -> Result<Value> {
    if json.is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(json).map_err(|error| {
        Reason::InvalidInput.because(format!("the server's options are not JSON: {error}"))
    })
}

/// Makes the server's library patterns absolute. A pattern starts with `$VARIABLE/`, `~` or `/`, or else is relative to
/// each of `project_dirs`.
fn library_patterns(
    server: &LanguageServer,
    project_dirs: &[&Path],
    context: &DaemonContext,
) -> Vec<PathBuf> {
    let mut patterns = Vec::new();
    for pattern in &server.libraries {
        if let Some(rest) = pattern.strip_prefix('$')
            && let Some((name, rest)) = rest.split_once('/')
        {
            if let Some(directory) = server.env.get(name) {
                patterns.push(Path::new(directory).join(rest));
            } else if let Some(directory) = context.env.get(OsStr::new(name)) {
                patterns.push(Path::new(directory).join(rest));
            }
        } else if pattern.starts_with(['~', '/']) {
            patterns.push(context.absolute(pattern));
        } else {
            patterns.extend(project_dirs.iter().map(|directory| directory.join(pattern)));
        }
    }
    patterns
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
