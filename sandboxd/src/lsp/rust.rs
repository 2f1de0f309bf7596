//! rust-analyzer finds only some errors by itself, and where it sees only part of a project, some that are none.

use std::path::{Path, PathBuf};

use sandboxd_proto::{Result, daemon::StartRequest};
use serde_json::{Value, json};

use super::{
    connection::{Heard, list},
    diagnostics::BARRIER,
    dialect,
    findings::Raw,
    program,
    session::Session,
};

/// What it reports of code that a macro would have made.
const WITHOUT_MACROS: [&str; 2] = ["E0599", "macro-error"];
/// And of a crate that it could not load.
const WITHOUT_CRATES: [&str; 7] = ["E0277", "E0412", "E0425", "E0432", "E0433", "E0609", "unresolved-macro-call"];

impl Session {
    /// Keeps those of the server's own `problems` that can be trusted. With `compile`, the compiler is the judge wherever
    /// it got that far.
    pub(super) async fn weigh_rust(
        &self,
        file: &Path,
        compile: bool,
        problems: &mut Vec<Value>,
        raw: &mut Raw,
    ) -> Result<()> {
        let options: Value = serde_json::from_str(&self.server.initialization_options_json).unwrap_or_default();
        let (lacks_crates, lacks_macros) = (!raw.complaint.is_empty(), options["procMacro"]["enable"] == false);
        problems.retain(|problem| {
            let code = problem["code"].as_str().unwrap_or_default();
            !((lacks_crates || lacks_macros) && WITHOUT_MACROS.contains(&code)
                || lacks_crates && WITHOUT_CRATES.contains(&code))
        });
        raw.uncompiled = !compile;
        if !compile || self.connection.heard().signs.status["health"] == "error" {
            return Ok(());
        }
        let (compiled, broken) = self.compile(file).await?;
        let elsewhere =
            |other: PathBuf| format!("{} has errors, so the compiler may not have reached this file", other.display());
        // Trouble with the source of the standard library is none for the compiler. A build script that fails is.
        let is_harmless = raw.complaint.matches("Failed to").count() <= raw.complaint.matches("for sysroot").count();
        let failure =
            if is_harmless { self.connection.heard().signs.check_failure.clone() } else { raw.complaint.clone() };
        raw.complaint = if compiled.iter().any(is_error) { String::new() } else { broken.map_or(failure, elsewhere) };
        if raw.complaint.is_empty() && !compiled.iter().any(is_error) {
            raw.complaint = self.failure_of_cargo().await?;
        }
        problems.retain(|problem| !raw.complaint.is_empty() || is_unlinked(problem));
        problems.extend(compiled);
        Ok(())
    }

    /// The server passes on nothing when cargo fails with no place in the source, as it does for a build script. This
    /// finds all fresh, and so only says how it ended.
    async fn failure_of_cargo(&self) -> Result<String> {
        let argv = "cargo check --workspace --all-targets --quiet --color=never --message-format=short";
        let check =
            StartRequest { argv: argv.split(' ').map(Into::into).collect(), stdin: false, ..self.started.clone() };
        let (passed, said) = program::output(check, &self.around).await?;
        Ok(if passed {
            String::new()
        } else {
            format!("`cargo check` fails: {}", &said[said.find("error").unwrap_or(0)..])
        })
    }

    /// Has rust-analyzer run `cargo check`, whose results it publishes. Returns the file's, and some file that has an error.
    async fn compile(&self, file: &Path) -> Result<(Vec<Value>, Option<PathBuf>)> {
        let earlier = self.connection.heard().signs.checks;
        self.connection.amend(|heard| heard.signs.check_failure.clear());
        self.connection.notify("rust-analyzer/runFlycheck", json!({"textDocument": null}));
        let has_run =
            |heard: &Heard| heard.signs.checks > earlier && !heard.busy.iter().any(|token| dialect::is_check(token));
        self.connection.until(|heard| has_run(heard) || !heard.signs.check_failure.is_empty()).await?;
        self.connection.exchange(BARRIER, &json!({})).await?;
        let (heard, is_compilers) = (self.connection.heard(), |problem: &Value| problem["source"] != "rust-analyzer");
        let is_broken =
            |news: &Value| list(&news["diagnostics"]).any(|problem| is_compilers(problem) && is_error(problem));
        let broken = heard.published.iter().filter(|(_, news)| is_broken(news)).map(|(path, _)| path.clone()).min();
        drop(heard);
        Ok((self.published(file).into_iter().filter(is_compilers).collect(), broken))
    }
}

/// The one hint that matters: no crate holds the file, so nothing looks at it.
pub(super) fn is_unlinked(problem: &Value) -> bool {
    problem["code"] == "unlinked-file"
}

fn is_error(problem: &Value) -> bool {
    problem["severity"] == 1
}
