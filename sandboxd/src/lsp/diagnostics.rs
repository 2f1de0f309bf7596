//! Gets the problems of a file as it is now. An empty list is only ever one that the server gave for that content.

use std::{path::Path, sync::Arc, time::Duration};

use sandboxd_proto::{
    Reason, Result,
    daemon::{Finding, QueryRequest},
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    connection::{Heard, list},
    dialect::{self, Dialect},
    findings::{Raw, Unplaced},
    rust::is_unlinked,
    session::{Document, Session},
    text::{self, Text},
};

/// How long a server may take over what it says at once, and the pause that ends a series of publications.
const MOMENT: Duration = Duration::from_millis(250);
/// A request that no server knows. Its error shows that all before it was read.
pub(super) const BARRIER: &str = "$/sandboxd/barrier";
const HINT: u64 = 4;

impl Session {
    pub(super) async fn diagnose(&mut self, file: &Path, request: &QueryRequest) -> Result<Raw> {
        let mut problems = self.problems(file).await?;
        let mut raw = Raw {
            complaint: self.dialect.complaint(&self.connection.heard()).into(),
            ..Default::default()
        };
        if self.dialect == Dialect::RustAnalyzer {
            self.weigh_rust(file, request.compile, &mut problems, &mut raw)
                .await?;
        }
        problems.retain(|problem| problem["severity"] != HINT || is_unlinked(problem));
        if problems.is_empty() && !request.only_if_warm && !self.checks(file).await? {
            raw.complaint = self.why_unchecked();
        }
        let found = |problem: &Value| {
            let kind = match problem["severity"].as_u64() {
                Some(2 | HINT) => "warning",
                Some(3) => "information",
                _ => "error",
            };
            let code = problem["code"]
                .as_str()
                .map(str::to_owned)
                .or(problem["code"].as_i64().map(|code| code.to_string()));
            let text = problem["message"].as_str().unwrap_or_default().into();
            Unplaced::new(
                Ok(file.into()),
                &problem["range"],
                Finding {
                    kind: kind.into(),
                    text,
                    code: code.unwrap_or_default(),
                    ..Default::default()
                },
            )
        };
        raw.unversioned = self.dialect == Dialect::Unknown
            && !self.pulls()
            && !self.connection.heard().has_versions;
        raw.findings = problems.iter().map(found).collect();
        raw.findings
            .sort_by_key(|found| (found.finding.kind != "error", found.position));
        Ok(raw)
    }

    fn pulls(&self) -> bool {
        self.capabilities["diagnosticProvider"].is_object()
            || self
                .connection
                .heard()
                .registered("textDocument/diagnostic")
                .next()
                .is_some()
    }

    async fn problems(&mut self, file: &Path) -> Result<Vec<Value>> {
        match self.dialect {
            Dialect::Typescript => self.ask_typescript(file).await,
            _ if self.pulls() => self.pull(file).await,
            _ => self.await_publication(file).await,
        }
    }

    /// A server reports nothing for a file that it passes over, just as for a clean one. So it is shown the file with an
    /// error added, which never reaches the disk.
    async fn checks(&mut self, file: &Path) -> Result<bool> {
        let Document {
            text, is_checked, ..
        } = &self.documents[file];
        if *is_checked || self.server.canary.is_empty() {
            return Ok(true);
        }
        let real = text.clone();
        self.show(
            file,
            Arc::new(Text::new(real.content.clone() + &self.server.canary)),
        );
        let is_checked = self
            .problems(file)
            .await?
            .iter()
            .any(|problem| problem["severity"] != HINT);
        self.show(file, real);
        self.documents
            .entry(file.into())
            .and_modify(|document| document.is_checked = is_checked);
        Ok(is_checked)
    }

    fn why_unchecked(&self) -> String {
        let heard = self.connection.heard();
        let of_project = heard.published.iter().filter(|(path, _)| {
            self.server
                .project_files
                .iter()
                .any(|name| path.ends_with(name))
        });
        let said = of_project
            .flat_map(|(_, news)| list(&news["diagnostics"]))
            .find_map(|problem| problem["message"].as_str());
        let cause = said.or(Some(self.dialect.complaint(&heard)).filter(|words| !words.is_empty()));
        format!(
            "it does not check this file: {}",
            cause.unwrap_or("the project leaves it out, or cannot be loaded. Try the compiler")
        )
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
        if document.diagnosed != Some(self.clock) {
            let content = document.text.clone();
            self.drain_after_close(file).await;
            self.open(file, content);
            // gopls publishes once, and always with the version.
            let (version, is_exact) = (self.clock, self.dialect == Dialect::Blocking);
            let is_current = |heard: &Heard| {
                heard.published.get(file).is_some_and(|news| {
                    !(heard.has_versions || is_exact) || news["version"] == version
                })
            };
            self.connection.until(is_current).await?;
            if !is_exact {
                self.settle(file)
                    .await
                    .and(self.connection.until(is_current).await)?;
            }
            self.documents
                .entry(file.into())
                .and_modify(|document| document.diagnosed = Some(version));
        }
        Ok(self.published(file))
    }

    /// Some servers publish the syntax errors first, and the rest a moment later.
    async fn settle(&self, file: &Path) -> Result<()> {
        loop {
            let last = self.connection.heard().published.get(file).cloned();
            self.connection.until(|heard| heard.busy.is_empty()).await?;
            let Ok(more) = timeout(
                MOMENT,
                self.connection
                    .until(|heard| heard.published.get(file) != last.as_ref()),
            )
            .await
            else {
                return Ok(());
            };
            more?;
        }
    }

    /// Closing a file has its problems published as none, which must not be taken for the answer.
    async fn drain_after_close(&mut self, file: &Path) {
        let forget = |heard: &mut Heard| drop(heard.published.remove(file));
        self.close(file);
        if !self.connection.heard().has_versions && self.dialect != Dialect::Blocking {
            self.connection.amend(forget);
            let _ = timeout(4 * MOMENT, self.connection.exchange(BARRIER, &json!({}))).await;
            tokio::time::sleep(MOMENT).await;
        }
        self.connection.amend(forget);
    }

    fn published(&self, file: &Path) -> Vec<Value> {
        self.connection
            .heard()
            .published
            .get(file)
            .into_iter()
            .flat_map(|news| list(&news["diagnostics"]))
            .cloned()
            .collect()
    }

    /// It publishes with no version, and says nothing when a clean file stays clean.
    async fn ask_typescript(&self, file: &Path) -> Result<Vec<Value>> {
        let answers = [
            self.ask_tsserver("syntacticDiagnosticsSync", file).await?,
            self.ask_tsserver("semanticDiagnosticsSync", file).await?,
        ];
        let problem = |own: &Value| {
            let [line, character] = ["line", "offset"]
                .map(|field| own["start"][field].as_u64().unwrap_or(1).saturating_sub(1));
            let severity = ["error", "warning", "message", "suggestion"]
                .iter()
                .position(|name| own["category"] == *name)
                .unwrap_or(0)
                + 1;
            json!({"range": {"start": {"line": line, "character": character}}, "severity": severity, "code": own["code"], "message": own["text"]})
        };
        Ok(answers.iter().flatten().map(problem).collect())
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
