//! Corrects rust-analyzer's diagnostics. It finds only some errors by itself, and reports false ones if it could load
//! only part of a project.

use std::path::Path;

use sandboxd_proto::{Reason, Result};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::{
    cargo::{Check, Report},
    diagnostics::to_finding,
    findings::RawAnswer,
    session::Session,
    sources::Scope,
};

/// The false errors that rust-analyzer reports for code that a macro would have generated.
const FALSE_WITHOUT_MACROS: [&str; 2] = ["E0599", "macro-error"];
/// The false errors that it reports when it could not load a crate.
const FALSE_WITHOUT_CRATES: [&str; 7] = [
    "E0277",
    "E0412",
    "E0425",
    "E0432",
    "E0433",
    "E0609",
    "unresolved-macro-call",
];

impl Session {
    /// Removes the `problems` that cannot be trusted. With `compile`, the compiler's diagnostics replace the server's,
    /// provided that the compiler reached the file.
    pub(super) async fn correct_rust_diagnostics(
        &mut self,
        file: &Path,
        compile: bool,
        problems: &mut Vec<Value>,
        raw: &mut RawAnswer,
    ) -> Result<()> {
        self.remove_false_errors(problems);
        raw.uncompiled = !compile;
        if !compile || !self.can_compile() {
            return Ok(());
        }
        let report = self.compile(file).await?;
        let is_harmless = is_harmless(&raw.complaint);
        if report.problems.iter().any(|(_, problem)| is_error(problem)) {
            raw.complaint.clear();
        } else if let Some(other) = report.broken_file {
            raw.complaint = format!(
                "{} has errors, so the compiler may not have reached this file",
                other.display()
            );
        } else if is_harmless {
            raw.complaint = report
                .failure
                .map(|message| format!("`cargo check` fails: {message}"))
                .unwrap_or_default();
        }
        problems.retain(|problem| !raw.complaint.is_empty() || is_unlinked(problem));
        problems.extend(report.problems.into_iter().map(|(_, problem)| problem));
        Ok(())
    }

    /// Checks all of `scope` with one run of the compiler.
    pub(super) async fn compile_all(&mut self, scope: &Scope) -> Result<RawAnswer> {
        let report = self.compile(&scope.path).await?;
        let mut raw = RawAnswer::default();
        let compiled = scope
            .files
            .iter()
            .filter(|file| report.compiled.contains(*file))
            .count();
        raw.checked_files = compiled as u64;
        let reason = if report.failure.is_some() {
            "errors stopped the compiler before it finished them"
        } else {
            "no crate includes them with the current features and target"
        };
        raw.skip_files(scope.files.len() - compiled, reason);
        let has_errors = report.broken_file.is_some()
            || report.problems.iter().any(|(_, problem)| is_error(problem));
        if !has_errors {
            let complaint = self.complaint();
            if let Some(message) = report.failure {
                raw.complaint = format!("`cargo check` fails: {message}");
            } else if !is_harmless(&complaint) {
                raw.complaint = complaint;
            }
        }
        for (file, problem) in &report.problems {
            raw.findings.push(to_finding(problem, file));
        }
        Ok(raw)
    }

    /// Whether cargo can load the project.
    pub(super) fn can_compile(&self) -> bool {
        self.connection.server_state().hints.status["health"] != "error"
    }

    pub(super) fn remove_false_errors(&self, problems: &mut Vec<Value>) {
        let lacks_crates = !self.complaint().is_empty();
        let lacks_macros = lacks_crates || self.options()["procMacro"]["enable"] == false;
        problems.retain(|problem| {
            let code = problem["code"].as_str().unwrap_or_default();
            let is_false = (lacks_macros && FALSE_WITHOUT_MACROS.contains(&code))
                || (lacks_crates && FALSE_WITHOUT_CRATES.contains(&code));
            !is_false
        });
    }

    fn options(&self) -> Value {
        serde_json::from_str(&self.server.initialization_options_json).unwrap_or_default()
    }

    /// Runs `cargo check`. If the query times out, the check keeps running, so the next query finds more crates built.
    async fn compile(&mut self, scope: &Path) -> Result<Report> {
        let check = Check {
            server: self.started.clone(),
            options: self.options(),
            scope: scope.to_owned(),
            watch: self.watch.clone(),
            context: self.context.clone(),
        };
        let finished = self
            .check
            .insert(AbortOnDropHandle::new(tokio::spawn(check.run())))
            .await;
        self.check = None;
        finished.map_err(|error| Reason::Internal.because(error.to_string()))?
    }
}

/// Whether this is the one hint that matters: the file belongs to no crate, so nothing checks it.
pub(super) fn is_unlinked(problem: &Value) -> bool {
    problem["code"] == "unlinked-file"
}

/// Missing standard library sources do not affect the compiler, but a failed build script does.
fn is_harmless(complaint: &str) -> bool {
    complaint.matches("Failed to").count() <= complaint.matches("for sysroot").count()
}

fn is_error(problem: &Value) -> bool {
    problem["severity"] == 1
}
