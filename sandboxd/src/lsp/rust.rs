//! rust-analyzer finds only some errors by itself, and where it sees only part of a project, some that are none.

use std::path::Path;

use sandboxd_proto::{Reason, Result};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::{
    cargo::{Check, Report},
    findings::Raw,
    session::Session,
};

/// What it reports of code that a macro would have made.
const WITHOUT_MACROS: [&str; 2] = ["E0599", "macro-error"];
/// And of a crate that it could not load.
const WITHOUT_CRATES: [&str; 7] = [
    "E0277",
    "E0412",
    "E0425",
    "E0432",
    "E0433",
    "E0609",
    "unresolved-macro-call",
];

impl Session {
    /// Keeps those of the server's own `problems` that can be trusted. With `compile`, the compiler is the judge wherever
    /// it got that far.
    pub(super) async fn weigh_rust(
        &mut self,
        file: &Path,
        compile: bool,
        problems: &mut Vec<Value>,
        raw: &mut Raw,
    ) -> Result<()> {
        let options: Value =
            serde_json::from_str(&self.server.initialization_options_json).unwrap_or_default();
        let (lacks_crates, lacks_macros) = (
            !raw.complaint.is_empty(),
            options["procMacro"]["enable"] == false,
        );
        problems.retain(|problem| {
            let code = problem["code"].as_str().unwrap_or_default();
            !((lacks_crates || lacks_macros) && WITHOUT_MACROS.contains(&code)
                || lacks_crates && WITHOUT_CRATES.contains(&code))
        });
        raw.uncompiled = !compile;
        if !compile || self.connection.heard().signs.status["health"] == "error" {
            return Ok(());
        }
        let report = self.compile(file, options).await?;
        // Trouble with the source of the standard library is none for the compiler. A build script that fails is.
        let is_harmless = raw.complaint.matches("Failed to").count()
            <= raw.complaint.matches("for sysroot").count();
        if report.problems.iter().any(is_error) {
            raw.complaint.clear();
        } else if let Some(other) = report.broken_file {
            raw.complaint = format!(
                "{} has errors, so the compiler may not have reached this file",
                other.display()
            );
        } else if is_harmless {
            raw.complaint = report
                .failure
                .map(|words| format!("`cargo check` fails: {words}"))
                .unwrap_or_default();
        }
        problems.retain(|problem| !raw.complaint.is_empty() || is_unlinked(problem));
        problems.extend(report.problems);
        Ok(())
    }

    /// A check that outlasts its question goes on until the next one, which then finds more crates already built.
    async fn compile(&mut self, file: &Path, options: Value) -> Result<Report> {
        let check = Check {
            server: self.started.clone(),
            options,
            file: file.to_owned(),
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

/// The one hint that matters: no crate holds the file, so nothing looks at it.
pub(super) fn is_unlinked(problem: &Value) -> bool {
    problem["code"] == "unlinked-file"
}

fn is_error(problem: &Value) -> bool {
    problem["severity"] == 1
}
