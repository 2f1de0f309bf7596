//! Puts a language server's answer into words. Only a whole answer may say that there is nothing.

use std::path::Path;

use sandboxctl_policy::{Decision, Effect, Intent, Places, Policy, Subject};
use sandboxctl_tools::tool::{Output, ToolOutcome, count};
use sandboxd_proto::daemon::{Finding, QueryResponse, Readiness};
use serde_json::{Value, json};

use super::Operation;
use crate::workspace::listed;

pub(super) struct Reader<'a> {
    pub policy: &'a Policy,
    pub places: &'a Places,
}

impl Reader<'_> {
    pub(super) fn report(
        &self,
        operation: Operation,
        answers: Vec<QueryResponse>,
        output: &mut Output,
    ) -> ToolOutcome {
        let (mut findings, mut notes, mut hover) = (Vec::new(), Vec::new(), String::new());
        let indexing = answers.iter().any(|answer| {
            ![Readiness::Ready, Readiness::Unconfirmed].contains(&answer.readiness())
        });
        for answer in answers {
            notes.extend(caveats(&answer));
            hover += &answer.text;
            findings.extend(answer.findings);
        }
        // The file that was asked about has been judged. A symbol or a place may be in any other.
        let total = findings.len();
        if ![Operation::Diagnostics, Operation::Symbols].contains(&operation)
            && self.policy.has_path_rules()
        {
            findings.retain(|finding| self.may_read(&finding.path));
        }
        notes.extend((total > findings.len()).then(|| {
            format!(
                "{} more are withheld by a permission rule",
                total - findings.len()
            )
        }));
        if indexing {
            notes.insert(
                0,
                "The server is still indexing, so this is not the whole answer. Ask again in a moment".into(),
            );
        }

        output.push(&hover);
        findings
            .iter()
            .for_each(|finding| output.push(&self.line(operation, finding)));
        let (is_empty, complete) = (findings.is_empty() && hover.is_empty(), notes.is_empty());
        let outcome = match operation {
            _ if indexing => "indexing".to_owned(),
            Operation::Hover if !is_empty => "described".to_owned(),
            Operation::Diagnostics => count(findings.len() as u64, "problem", "problems"),
            _ => count(findings.len() as u64, "result", "results"),
        };
        match operation {
            _ if indexing || !is_empty => {}
            Operation::Diagnostics if complete => output.note("[Clean: no problems in this file]"),
            _ if complete => output.note("[Nothing was found]"),
            _ => output.note("[Nothing was found, but that is not certain]"),
        }
        notes
            .iter()
            .for_each(|note| output.note(format!("[{note}]")));
        let state = match operation {
            _ if indexing => "indexing",
            Operation::Diagnostics if !is_empty => "problems",
            _ if !complete => "incomplete",
            Operation::Diagnostics => "clean",
            _ => "complete",
        };
        ToolOutcome::new(
            outcome,
            json!({"state": state, "complete": complete, "results": Value::from_iter(findings.iter().map(facts))}),
        )
    }

    pub(super) fn may_read(&self, path: &str) -> bool {
        let intent = Intent {
            effect: Effect::Read,
            subject: Subject::Path(path.into(), None),
            summary: String::new(),
        };
        self.policy.judge("lsp", &intent, self.places).decision() == Decision::Allow
    }

    pub(super) fn line(&self, operation: Operation, finding: &Finding) -> String {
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
        let near = Path::new(path)
            .strip_prefix(&self.places.workdir)
            .map_or(path.into(), Path::to_string_lossy);
        let place = format!("{}:{line}:{column}", listed(&near));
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

/// Why an answer may not be all there is.
fn caveats(answer: &QueryResponse) -> impl Iterator<Item = String> {
    [
        (answer.omitted > 0).then(|| format!("{} more are left out", answer.omitted)),
        answer.unversioned.then(|| {
            "This server does not say which version of the file it has checked. Confirm this with the compiler".into()
        }),
        (answer.readiness() == Readiness::Unconfirmed && !answer.unversioned)
            .then(|| "This server never says when it knows the whole project, so there may be more".into()),
        answer.uncompiled.then(|| {
            "The mode does not allow commands, so the compiler and macros did not run. Only they can be sure".into()
        }),
        (!answer.complaint.is_empty())
            .then(|| format!("The server has trouble with the project: {:.600}", answer.complaint)),
    ]
    .into_iter()
    .flatten()
}

pub(super) fn facts(
    Finding {
        path,
        line,
        column,
        source,
        kind,
        text,
        code,
        ..
    }: &Finding,
) -> Value {
    let mut facts = json!({"path": path, "line": line, "character": column, "source": source});
    for (key, value) in [("kind", kind), ("text", text), ("code", code)]
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
    {
        facts[key] = value.as_str().into();
    }
    facts
}
