//! Formats a language server's answer. Only a complete answer may claim that there is nothing to find.

use std::path::Path;

use sandboxctl_policy::{Decision, Effect, Intent, Policy, SandboxPaths, Subject};
use sandboxctl_tools::tool::{Output, ToolOutcome, count};
use sandboxd_proto::daemon::{Finding, QueryResponse, Readiness};
use serde_json::{Value, json};

use super::Operation;
use crate::workspace::quote_name;

const MAX_REASONS: usize = 10;

/// Formats findings, and withholds those in files that the policy forbids reading.
pub(super) struct Reporter<'a> {
    pub policy: &'a Policy,
    pub sandbox_paths: &'a SandboxPaths,
}

impl Reporter<'_> {
    pub(super) fn report(
        &self,
        operation: Operation,
        is_directory: bool,
        answers: Vec<QueryResponse>,
        output: &mut Output,
    ) -> ToolOutcome {
        let mut findings = Vec::new();
        let mut notes = Vec::new();
        let mut hover = String::new();
        let indexing = answers.iter().any(is_indexing);
        let mut checked = 0_u64;
        let mut unchecked = 0_u64;
        for answer in answers {
            checked = checked.saturating_add(answer.checked_files);
            unchecked = unchecked.saturating_add(unchecked_files(&answer));
            notes.extend(caveats(&answer));
            hover += &answer.text;
            findings.extend(answer.findings);
        }
        // The policy has checked only the queried file. The other operations can return locations in any file.
        let total = findings.len();
        let is_one_file =
            !is_directory && [Operation::Diagnostics, Operation::Symbols].contains(&operation);
        if !is_one_file && self.policy.has_path_rules() {
            findings.retain(|finding| self.may_read(&finding.path));
        }
        let withheld = total - findings.len();
        if withheld > 0 {
            notes.push(format!("{withheld} more are withheld by a permission rule"));
        }
        if indexing {
            notes.insert(
                0,
                "The server is still indexing, so this is not the whole answer. Ask again in a moment".into(),
            );
        }

        output.push(&hover);
        for finding in &findings {
            output.push(&self.format_finding(operation, finding));
        }
        let is_empty = findings.is_empty() && hover.is_empty();
        let complete = notes.is_empty();
        let outcome = match operation {
            _ if indexing => "indexing".to_owned(),
            Operation::Hover if !is_empty => "described".to_owned(),
            Operation::Diagnostics => count(findings.len() as u64, "problem", "problems"),
            _ => count(findings.len() as u64, "result", "results"),
        };
        if is_empty && !indexing {
            if !complete {
                output.note("[Nothing was found, but that is not certain]");
            } else if operation == Operation::Diagnostics && is_directory {
                output.note(format!(
                    "[Clean: no problems in {}]",
                    count(checked, "file", "files")
                ));
            } else if operation == Operation::Diagnostics {
                output.note("[Clean: no problems in this file]");
            } else {
                output.note("[Nothing was found]");
            }
        }
        for note in &notes {
            output.note(format!("[{note}]"));
        }
        let state = match operation {
            _ if indexing => "indexing",
            Operation::Diagnostics if !is_empty => "problems",
            _ if !complete => "incomplete",
            Operation::Diagnostics => "clean",
            _ => "complete",
        };
        let mut data = json!({"state": state, "complete": complete, "results": Value::from_iter(findings.iter().map(to_json))});
        if operation == Operation::Diagnostics && is_directory {
            data["checked_files"] = checked.into();
            data["unchecked_files"] = unchecked.into();
        }
        ToolOutcome::new(outcome, data)
    }

    pub(super) fn may_read(&self, path: &str) -> bool {
        let intent = Intent {
            effect: Effect::Read,
            subject: Subject::Path(path.into(), None),
            summary: String::new(),
        };
        self.policy
            .judge("lsp", &intent, self.sandbox_paths)
            .decision()
            == Decision::Allow
    }

    pub(super) fn format_finding(&self, operation: Operation, finding: &Finding) -> String {
        let Finding {
            path,
            line,
            column,
            source,
            kind,
            text,
            code,
            depth,
        } = finding;
        let relative_path = match Path::new(path).strip_prefix(&self.sandbox_paths.workdir) {
            Ok(relative) => relative.to_string_lossy(),
            Err(_) => path.into(),
        };
        let place = format!("{}:{line}:{column}", quote_name(&relative_path));
        match operation {
            Operation::Diagnostics => {
                let code = if code.is_empty() {
                    String::new()
                } else {
                    format!(" [{code}]")
                };
                format!(
                    "{place}: {kind}{code}: {}\n    | {source}\n",
                    text.trim().replace('\n', "\n    ")
                )
            }
            Operation::Symbols => {
                format!(
                    "{}{line}:{column} {kind} {text}: {source}\n",
                    "  ".repeat((*depth).min(20) as usize)
                )
            }
            Operation::WorkspaceSymbols => format!("{place}: {kind} {text}: {source}\n"),
            _ => format!("{place}: {source}\n"),
        }
    }
}

pub(super) fn is_indexing(answer: &QueryResponse) -> bool {
    ![Readiness::Ready, Readiness::Unconfirmed].contains(&answer.readiness())
}

pub(super) fn unchecked_files(answer: &QueryResponse) -> u64 {
    answer
        .unchecked_files
        .values()
        .copied()
        .fold(0, u64::saturating_add)
}

/// Lists the reasons why an answer may be incomplete.
pub(super) fn caveats(answer: &QueryResponse) -> Vec<String> {
    let mut caveats = Vec::new();
    for (reason, files) in answer.unchecked_files.iter().take(MAX_REASONS) {
        let files = count(*files, "file was", "files were");
        caveats.push(format!("{files} not checked: {reason:.600}"));
    }
    if answer.omitted > 0 {
        caveats.push(format!("{} more are left out", answer.omitted));
    }
    if answer.unversioned {
        caveats.push(
            "This server does not say which version of the file it has checked. Confirm \
             this with the compiler"
                .into(),
        );
    } else if answer.readiness() == Readiness::Unconfirmed {
        caveats.push(
            "This server never says when it knows the whole project, so there may be more".into(),
        );
    }
    if answer.uncompiled {
        caveats.push(
            "The mode does not allow commands, so the compiler and macros did not run. \
             Only they can be sure"
                .into(),
        );
    }
    if !answer.complaint.is_empty() {
        caveats.push(format!(
            "The server has trouble with the project: {:.600}",
            answer.complaint
        ));
    }
    caveats
}

pub(super) fn to_json(finding: &Finding) -> Value {
    let mut data = json!({
        "path": finding.path,
        "line": finding.line,
        "character": finding.column,
        "source": finding.source,
    });
    for (key, value) in [
        ("kind", &finding.kind),
        ("text", &finding.text),
        ("code", &finding.code),
    ] {
        if !value.is_empty() {
            data[key] = value.as_str().into();
        }
    }
    data
}
