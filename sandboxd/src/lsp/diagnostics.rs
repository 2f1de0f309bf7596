//! Gets the diagnostics of a file as it is now. An empty list always comes from the server, for exactly that content.

use std::{path::Path, sync::Arc, time::Duration};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Finding, QueryRequest},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    connection::{ServerState, list},
    dialect::{self, Dialect},
    findings::{RawAnswer, RawFinding},
    rust::is_unlinked,
    session::{Document, Session},
    text::{self, Text},
};
use crate::process::CLOCK;

/// How long to wait for a server's immediate reaction. A pause this long also ends a series of publications.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
/// A method that no server knows. The error reply shows that the server has read all earlier messages.
pub(super) const BARRIER: &str = "$/sandboxd/barrier";
const SEVERITY_HINT: u64 = 4;

pub(super) fn to_finding(problem: &Value, file: &Path) -> RawFinding {
    let kind = match problem["severity"].as_u64() {
        Some(2 | SEVERITY_HINT) => "warning",
        Some(3) => "information",
        _ => "error",
    };
    let code = match &problem["code"] {
        Value::String(code) => code.clone(),
        other => other
            .as_i64()
            .map(|code| code.to_string())
            .unwrap_or_default(),
    };
    let finding = Finding {
        kind: kind.into(),
        text: problem["message"].as_str().unwrap_or_default().into(),
        code,
        ..Default::default()
    };
    RawFinding::new(Ok(file.into()), &problem["range"], finding)
}

/// Converts one of tsserver's diagnostics to the protocol's form.
fn from_tsserver(diagnostic: &Value) -> Value {
    let zero_based = |field: &str| {
        diagnostic["start"][field]
            .as_u64()
            .unwrap_or(1)
            .saturating_sub(1)
    };
    let severity = match diagnostic["category"].as_str() {
        Some("warning") => 2,
        Some("message") => 3,
        Some("suggestion") => SEVERITY_HINT,
        _ => 1,
    };
    json!({
        "range": {"start": {"line": zero_based("line"), "character": zero_based("offset")}},
        "severity": severity,
        "code": diagnostic["code"],
        "message": diagnostic["text"],
    })
}

impl Session {
    pub(super) async fn diagnose(
        &mut self,
        file: &Path,
        request: &QueryRequest,
    ) -> Result<RawAnswer> {
        let mut problems = self.problems(file).await?;
        let mut raw = RawAnswer {
            complaint: self.complaint(),
            ..Default::default()
        };
        if self.dialect == Dialect::RustAnalyzer {
            self.correct_rust_diagnostics(file, request.compile, &mut problems, &mut raw)
                .await?;
        }
        problems.retain(|problem| problem["severity"] != SEVERITY_HINT || is_unlinked(problem));
        if problems.is_empty() && !request.only_if_warm && !self.is_file_checked(file).await? {
            raw.complaint = self.why_unchecked();
        }
        raw.unversioned = self.is_unversioned();
        raw.findings = problems
            .iter()
            .map(|problem| to_finding(problem, file))
            .collect();
        raw.findings
            .sort_by_key(|found| (found.finding.kind != "error", found.position));
        Ok(raw)
    }

    /// The problems that the server itself finds in `file` when it has `text`. `None` if the deadline passes first.
    pub(super) async fn problems_with(
        &mut self,
        file: &Path,
        text: Arc<Text>,
        deadline: Duration,
    ) -> Option<Result<Vec<RawFinding>>> {
        if CLOCK.now() >= deadline {
            return None;
        }
        self.sync_document(file, text);
        let mut problems = match CLOCK.timeout_at(deadline, self.problems(file)).await? {
            Ok(problems) => problems,
            Err(failure) => return Some(Err(failure)),
        };
        if self.dialect == Dialect::RustAnalyzer {
            self.remove_false_errors(&mut problems);
        }
        problems.retain(|problem| problem["severity"] != SEVERITY_HINT || is_unlinked(problem));
        Some(Ok(problems
            .iter()
            .map(|problem| to_finding(problem, file))
            .collect()))
    }

    /// Whether nothing ties the server's diagnostics to the content that was asked about.
    pub(super) fn is_unversioned(&self) -> bool {
        self.dialect == Dialect::Unknown
            && !self.supports_pull()
            && !self.connection.server_state().has_versions
    }

    /// What the server says is wrong with the project, or "".
    pub(super) fn complaint(&self) -> String {
        self.dialect
            .complaint(&self.connection.server_state())
            .into()
    }

    fn supports_pull(&self) -> bool {
        self.capabilities["diagnosticProvider"].is_object()
            || self
                .connection
                .server_state()
                .registered("textDocument/diagnostic")
                .next()
                .is_some()
    }

    async fn problems(&mut self, file: &Path) -> Result<Vec<Value>> {
        match self.dialect {
            Dialect::Typescript => self.ask_typescript(file).await,
            _ if self.supports_pull() => self.pull(file).await,
            _ => self.await_publication(file).await,
        }
    }

    /// Whether the server really checks `file`. It reports nothing for a file that it skips, just as for a clean one.
    /// So it is sent the file with a canary error appended, which never reaches the disk.
    async fn is_file_checked(&mut self, file: &Path) -> Result<bool> {
        let Document {
            text, is_checked, ..
        } = &self.documents[file];
        if *is_checked || self.server.canary.is_empty() {
            return Ok(true);
        }
        let real = text.clone();
        self.sync_document(
            file,
            Arc::new(Text::new(real.content.clone() + &self.server.canary)),
        );
        let is_checked = self
            .problems(file)
            .await?
            .iter()
            .any(|problem| problem["severity"] != SEVERITY_HINT);
        self.sync_document(file, real);
        if let Some(document) = self.documents.get_mut(file) {
            document.is_checked = is_checked;
        }
        Ok(is_checked)
    }

    fn why_unchecked(&self) -> String {
        let server_state = self.connection.server_state();
        let for_project_files = server_state.published.iter().filter(|(path, _)| {
            self.server
                .project_files
                .iter()
                .any(|name| path.ends_with(name))
        });
        let reported = for_project_files
            .flat_map(|(_, publication)| list(&publication["diagnostics"]))
            .find_map(|problem| problem["message"].as_str());
        let cause = match (reported, self.dialect.complaint(&server_state)) {
            (Some(message), _) => message,
            (None, "") => "the project leaves it out, or cannot be loaded. Try the compiler",
            (None, complaint) => complaint,
        };
        format!("it does not check this file: {cause}")
    }

    async fn pull(&self, file: &Path) -> Result<Vec<Value>> {
        let report = self
            .ask(
                "textDocument/diagnostic",
                json!({"textDocument": {"uri": text::uri(file)}}),
            )
            .await;
        let report = report.map_err(|failure| Reason::Unavailable.because(failure.message))?;
        report["items"].as_array().cloned().ok_or_else(|| {
            Reason::Unavailable.because(format!("the {} server gave no report", self.server.name))
        })
    }

    /// Many servers publish nothing when nothing has changed for a file, but all do when one is opened.
    async fn await_publication(&mut self, file: &Path) -> Result<Vec<Value>> {
        let document = &self.documents[file];
        if document.diagnosed == Some(self.clock) {
            return Ok(self.published(file));
        }
        let content = document.text.clone();
        self.drain_after_close(file).await;
        self.open(file, content);
        let version = self.clock;
        // gopls publishes once, and always with the version.
        let publishes_once = self.dialect == Dialect::Blocking;
        let is_current = |server_state: &ServerState| {
            let Some(publication) = server_state.published.get(file) else {
                return false;
            };
            let is_versioned = server_state.has_versions || publishes_once;
            !is_versioned || publication["version"] == version
        };
        self.connection.wait_until(is_current).await?;
        if !publishes_once {
            self.wait_until_quiet(file).await?;
            self.connection.wait_until(is_current).await?;
        }
        if let Some(document) = self.documents.get_mut(file) {
            document.diagnosed = Some(version);
        }
        Ok(self.published(file))
    }

    /// Waits until publications for `file` stop. Some servers publish syntax errors first, and the rest a moment later.
    async fn wait_until_quiet(&self, file: &Path) -> Result<()> {
        loop {
            let last = self.connection.server_state().published.get(file).cloned();
            self.connection
                .wait_until(|server_state| server_state.busy.is_empty())
                .await?;
            let next_publication = self
                .connection
                .wait_until(|server_state| server_state.published.get(file) != last.as_ref());
            match timeout(QUIET_PERIOD, next_publication).await {
                Ok(outcome) => outcome?,
                Err(_) => return Ok(()),
            }
        }
    }

    /// Closes `file`, and discards the empty diagnostics that servers publish on close, which are not the answer.
    async fn drain_after_close(&mut self, file: &Path) {
        let forget = |server_state: &mut ServerState| {
            server_state.published.remove(file);
        };
        self.close(file);
        if !self.connection.server_state().has_versions && self.dialect != Dialect::Blocking {
            self.connection.update_state(forget);
            let _ = timeout(
                4 * QUIET_PERIOD,
                self.connection.exchange(BARRIER, &json!({})),
            )
            .await;
            tokio::time::sleep(QUIET_PERIOD).await;
        }
        self.connection.update_state(forget);
    }

    fn published(&self, file: &Path) -> Vec<Value> {
        match self.connection.server_state().published.get(file) {
            Some(publication) => list(&publication["diagnostics"]).cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Asks tsserver directly, because its wrapper publishes without versions, and not at all if a clean file stays
    /// clean.
    async fn ask_typescript(&self, file: &Path) -> Result<Vec<Value>> {
        let answers = [
            self.ask_tsserver("syntacticDiagnosticsSync", file).await?,
            self.ask_tsserver("semanticDiagnosticsSync", file).await?,
        ];
        Ok(answers.iter().flatten().map(from_tsserver).collect())
    }

    pub(super) async fn ask_tsserver(&self, command: &str, file: &Path) -> Result<Vec<Value>> {
        let params = json!({"command": dialect::TSSERVER, "arguments": [command, {"file": text::uri(file)}]});
        let answer = self
            .connection
            .request("workspace/executeCommand", params)
            .await?;
        answer["body"].as_array().cloned().ok_or_else(|| {
            Reason::Unavailable
                .because("tsserver did not check the file")
                .hint("try again")
        })
    }
}
