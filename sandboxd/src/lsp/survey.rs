//! Queries of all the sources in a directory. The answer counts each file as checked, or as not checked for some reason.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use sandboxd_proto::{
    Reason, Result,
    daemon::{LanguageServer, Operation, QueryRequest, QueryResponse, Readiness},
};

use super::{
    Languages, MAX_SERVERS,
    declarations::Name,
    dialect::Dialect,
    findings::{MAX_FINDINGS, RawAnswer},
    project::Subject,
    session::Session,
    sources::{self, Scope},
    text::Text,
};
use crate::{blocking, process::CLOCK};

/// How many files get the canary together. Each change makes a server redo much of its work.
const BATCH_SIZE: usize = 40;
pub(super) const OUT_OF_TIME: &str = "time ran out. Name a smaller directory";
pub(super) const UNREADABLE: &str = "they cannot be read, or are larger than 16 MiB";
pub(super) const SERVER_FAILED: &str = "the server failed on them";
const LEFT_OUT: &str = "the server leaves them out of the project, or cannot load them";
const TOO_MANY_PROJECTS: &str = "the directory holds too many projects. Name one of them";

impl Languages {
    /// Asks the server of each project at `path`, and merges the answers.
    pub(super) async fn survey(
        &self,
        request: &QueryRequest,
        server: &LanguageServer,
        path: PathBuf,
        deadline: Duration,
    ) -> Result<QueryResponse> {
        let word = match request.operation() {
            Operation::Declarations => Some(Name::parse(&request.query).own.to_owned()),
            _ => None,
        };
        let context = self.context.clone();
        let settings = server.clone();
        let list = move || sources::list(&path, word.as_deref(), &settings, &context, deadline);
        let sources = blocking::run(list).await?;

        let mut merged = QueryResponse {
            readiness: Readiness::Ready.into(),
            ..Default::default()
        };
        skip_files(&mut merged, sources.unreadable as u64, UNREADABLE);
        let is_only_project = sources.by_root.len() == 1;
        for (index, (root, scope)) in sources.by_root.into_iter().enumerate() {
            let files = scope.files.len() as u64;
            if index >= MAX_SERVERS {
                skip_files(&mut merged, files, TOO_MANY_PROJECTS);
                continue;
            }
            if CLOCK.now() >= deadline {
                skip_files(&mut merged, files, OUT_OF_TIME);
                continue;
            }
            let subject = Subject {
                file: scope.files[0].clone(),
                root,
            };
            match self
                .ask_server(request, server, subject, Some(&scope), deadline)
                .await
            {
                Ok(answer) => merge(&mut merged, answer),
                Err(failure) if is_only_project => return Err(failure),
                Err(failure) if failure.reason == Reason::TimedOut => {
                    skip_files(&mut merged, files, OUT_OF_TIME)
                }
                Err(failure) => skip_files(&mut merged, files, &failure.message),
            }
        }
        merged
            .findings
            .sort_by_key(|finding| finding.kind != "error");
        merged.omitted += merged.findings.len().saturating_sub(MAX_FINDINGS) as u64;
        merged.findings.truncate(MAX_FINDINGS);
        Ok(merged)
    }
}

fn skip_files(answer: &mut QueryResponse, count: u64, reason: &str) {
    if count > 0 {
        *answer.unchecked_files.entry(reason.into()).or_default() += count;
    }
}

fn merge(merged: &mut QueryResponse, answer: QueryResponse) {
    if merged.readiness() != Readiness::Indexing && answer.readiness() != Readiness::Ready {
        merged.readiness = answer.readiness;
    }
    // The compiler also reports on a project that lies within another.
    let known = merged.findings.len();
    for finding in answer.findings {
        if !merged.findings[..known].contains(&finding) {
            merged.findings.push(finding);
        }
    }
    merged.omitted += answer.omitted;
    merged.uncompiled |= answer.uncompiled;
    merged.unversioned |= answer.unversioned;
    merged.checked_files += answer.checked_files;
    if merged.complaint.is_empty() {
        merged.complaint = answer.complaint;
    }
    for (reason, count) in answer.unchecked_files {
        skip_files(merged, count, &reason);
    }
}

pub(super) async fn read(file: &Path) -> Result<Arc<Text>> {
    let path = file.to_owned();
    blocking::run(move || Text::read(&path).map(Arc::new)).await
}

impl Session {
    /// Answers for the files of `scope`, of which `first` is one. At the deadline, returns what it has.
    pub(super) async fn survey(
        &mut self,
        request: &QueryRequest,
        first: &Path,
        scope: &Scope,
        deadline: Duration,
    ) -> Result<QueryResponse> {
        let text = read(first).await?;
        self.sync_document(first, text);
        let mut too_late = RawAnswer::default();
        too_late.skip_files(scope.files.len(), "time ran out");
        match CLOCK
            .timeout_at(deadline, self.wait_until_ready(first))
            .await
        {
            Some(outcome) => outcome?,
            None => return self.respond(too_late, Readiness::Indexing).await,
        }
        let mut raw = if request.operation() == Operation::Declarations {
            self.find_declarations(&request.query, &scope.files, deadline)
                .await?
        } else if self.dialect == Dialect::RustAnalyzer && request.compile && self.can_compile() {
            match CLOCK.timeout_at(deadline, self.compile_all(scope)).await {
                Some(raw) => raw?,
                None => return self.respond(too_late, Readiness::Indexing).await,
            }
        } else {
            self.check_files(&scope.files, request.compile, deadline)
                .await?
        };
        if raw.checked_files > 0 {
            self.consecutive_timeouts = 0;
        } else if CLOCK.now() >= deadline && !self.is_busy() {
            self.consecutive_timeouts += 1;
        }
        raw.findings.sort_by_cached_key(|found| {
            (
                found.finding.kind != "error",
                found.path.clone(),
                found.position,
            )
        });
        self.respond(raw, Readiness::Ready).await
    }

    async fn check_files(
        &mut self,
        files: &[PathBuf],
        compile: bool,
        deadline: Duration,
    ) -> Result<RawAnswer> {
        let mut raw = RawAnswer::default();
        for batch in files.chunks(BATCH_SIZE) {
            if CLOCK.now() >= deadline {
                raw.skip_files(batch.len(), OUT_OF_TIME);
                continue;
            }
            let closed = self.closed_among(batch);
            let silent = self.check_batch(batch, &mut raw, deadline).await;
            self.confirm_checked(silent, &mut raw, deadline).await;
            for file in closed {
                self.close(&file);
            }
            self.require_running().await?;
        }
        raw.complaint = self.complaint();
        raw.unversioned = self.is_unversioned();
        raw.uncompiled = self.dialect == Dialect::RustAnalyzer && !compile;
        Ok(raw)
    }

    /// Adds the problems of the files to `raw`. Returns the files that have none.
    async fn check_batch(
        &mut self,
        files: &[PathBuf],
        raw: &mut RawAnswer,
        deadline: Duration,
    ) -> Vec<(PathBuf, Arc<Text>)> {
        // Opening a file also makes a server redo work, so all are opened first.
        let mut texts = Vec::new();
        for file in files {
            match read(file).await {
                Ok(text) => {
                    self.sync_document(file, text.clone());
                    texts.push((file.clone(), text));
                }
                Err(_) => raw.skip_files(1, UNREADABLE),
            }
        }
        let mut silent = Vec::new();
        for (file, text) in texts {
            match self.problems_with(&file, text.clone(), deadline).await {
                None => raw.skip_files(1, OUT_OF_TIME),
                Some(Err(_)) => raw.skip_files(1, SERVER_FAILED),
                Some(Ok(problems)) if problems.is_empty() => silent.push((file, text)),
                Some(Ok(problems)) => {
                    raw.checked_files += 1;
                    raw.findings.extend(problems);
                }
            }
        }
        silent
    }

    /// Counts a file without problems as checked only if the server finds the canary in it.
    async fn confirm_checked(
        &mut self,
        files: Vec<(PathBuf, Arc<Text>)>,
        raw: &mut RawAnswer,
        deadline: Duration,
    ) {
        if self.server.canary.is_empty() {
            raw.checked_files += files.len() as u64;
            return;
        }
        let mut canaries = Vec::new();
        for (file, text) in &files {
            let canary = Arc::new(Text::new(text.content.clone() + &self.server.canary));
            self.sync_document(file, canary.clone());
            canaries.push((file.clone(), canary));
        }
        for (file, canary) in canaries {
            match self.problems_with(&file, canary, deadline).await {
                None => raw.skip_files(1, OUT_OF_TIME),
                Some(Err(_)) => raw.skip_files(1, SERVER_FAILED),
                Some(Ok(problems)) if problems.is_empty() => raw.skip_files(1, LEFT_OUT),
                Some(Ok(_)) => raw.checked_files += 1,
            }
        }
        for (file, text) in files {
            self.sync_document(&file, text);
        }
    }

    /// Returns the files that are not open. A query of many files closes them again, since each costs the server time.
    pub(super) fn closed_among(&self, files: &[PathBuf]) -> Vec<PathBuf> {
        files
            .iter()
            .filter(|file| !self.documents.contains_key(*file))
            .cloned()
            .collect()
    }

    /// Fails if the server has exited.
    pub(super) async fn require_running(&self) -> Result<()> {
        self.connection.wait_until(|_| true).await
    }
}
