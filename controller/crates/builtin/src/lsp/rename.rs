//! The `rename` operation: an edit of several files, which the policy judges one by one.

use std::path::Path;

use sandboxctl_policy::{Decision, Effect, Intent, Ruling, Subject};
use sandboxctl_tools::tool::{Context, Output, ToolOutcome, count};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ApplyRenameRequest, QueryResponse, RenamedFile},
    host_files::Protection,
};
use serde_json::json;

use super::{
    Baseline, Query,
    lookup::{self, Lookup},
    query_server,
    report::{self, Reporter},
};
use crate::workspace::{diff, path_intent, quote_name, report_split_links};

const MAX_NAME_BYTES: usize = 500;
/// The daemon applies the same limit, but is not trusted to.
const MAX_FILES: usize = 500;

pub(crate) struct Rename {
    /// The file in which the symbol was found.
    origin: String,
    /// The changes. Each file's hash pins them to the content that `diff` shows.
    files: Vec<RenamedFile>,
    diff: String,
    /// The reasons why the server may have missed a use of the symbol.
    caveats: Vec<String>,
    pub rulings: Vec<Ruling>,
}

pub(super) fn check_name(name: &str) -> Result<()> {
    let is_blank = |character: char| character.is_whitespace() || character.is_control();
    if name.len() > MAX_NAME_BYTES || name.contains(is_blank) {
        return Err(Reason::InvalidInput
            .because("new_name is not a name")
            .hint("give one identifier, without spaces"));
    }
    Ok(())
}

impl Rename {
    pub(super) async fn plan(mut query: Query, context: &Context) -> Result<Self> {
        let daemon = context.daemon().await?;
        let policy = context.policy();
        let mut sandbox_paths = daemon.sandbox_paths();
        sandbox_paths.mount_rules = context.sandbox.mount_rules();
        let reporter = Reporter {
            policy: &policy,
            sandbox_paths: &sandbox_paths,
        };
        let request = if query.is_by_name {
            let Lookup { request, gaps } = lookup::find(&daemon, query.requests, &reporter).await?;
            match request {
                Some(request) if gaps.is_empty() => request,
                _ => return Err(incomplete(&gaps)),
            }
        } else {
            query.requests.pop().unwrap_or_default()
        };
        let origin = request.path.clone();
        // The server is asked before any approval, and its errors quote the file.
        if !reporter.may_read(&origin) {
            return Err(Reason::Denied
                .because("a rename cannot start in a file that a rule restricts")
                .hint("name a use of the symbol in another file"));
        }
        let answer = query_server(&daemon, request).await?;
        if report::is_indexing(&answer) {
            return Err(incomplete(&[answer]));
        }
        let caveats = report::caveats(&answer);
        let mut files = answer.renamed_files;
        if files.is_empty() {
            return Err(Reason::InvalidInput
                .because("the server finds nothing to rename there")
                .hint(
                    "name a symbol of the project, and give it a name that it does not have yet",
                ));
        }
        if files.len() > MAX_FILES {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "the rename would change more than {MAX_FILES} files"
                ))
                .hint("use the language's own tools through bash"));
        }
        let mut shown = String::new();
        let mut rulings = Vec::new();
        for file in &mut files {
            rulings.extend(judge(&file.path, &reporter)?);
            shown += &diff::unified(&file.path, &std::mem::take(&mut file.hunks));
        }
        Ok(Self {
            origin,
            files,
            diff: shown,
            caveats,
            rulings,
        })
    }

    pub(super) fn describe_files(&self) -> String {
        count(self.files.len() as u64, "file", "files")
    }

    pub(super) fn preview(&self) -> String {
        let mut preview = String::new();
        for caveat in &self.caveats {
            preview += &format!("# {}\n", caveat.replace('\n', " "));
        }
        preview + &self.diff
    }

    pub(super) async fn apply(self, context: &Context, output: &mut Output) -> Result<ToolOutcome> {
        let replacements: u64 = self
            .files
            .iter()
            .map(|file| file.replacements.len() as u64)
            .sum();
        let made = format!(
            "{} in {}",
            count(replacements, "replacement", "replacements"),
            self.describe_files()
        );
        let paths = Vec::from_iter(self.files.iter().map(|file| file.path.clone()));
        let baseline = Baseline::take(&self.origin, context).await;
        let request = ApplyRenameRequest { files: self.files };
        let daemon = context.daemon().await?;
        let split_links = daemon
            .languages()
            .apply_rename(request)
            .await?
            .into_inner()
            .split_links;

        output.push(&self.diff);
        output.note(format!("[Made {made}]"));
        for caveat in &self.caveats {
            output.note(format!("[{caveat}]"));
        }
        let complete = self.caveats.is_empty();
        let state = if complete { "complete" } else { "incomplete" };
        let mut outcome = ToolOutcome::new(
            made,
            json!({"state": state, "complete": complete, "files": paths, "replacements": replacements}),
        );
        report_split_links(split_links, output, &mut outcome);
        // Not every server notices that the new name is taken, or is a keyword.
        if let Some(baseline) = baseline {
            baseline.report_file(context, output, &mut outcome).await;
        }
        Ok(outcome)
    }
}

fn incomplete(answers: &[QueryResponse]) -> Failure {
    let problem = if answers.iter().any(report::is_indexing) {
        "the server is still indexing".to_owned()
    } else {
        Vec::from_iter(answers.iter().flat_map(report::caveats)).join("; ")
    };
    Reason::Unavailable
        .because(format!(
            "nothing was renamed, because a use could be missed: {problem}"
        ))
        .hint("try again in a moment, with the symbol's path and line")
}

/// Judges the change to one file as a call of `edit`, and as a call of `lsp` that shows the file.
fn judge(path: &str, reporter: &Reporter<'_>) -> Result<Vec<Ruling>> {
    let Reporter {
        policy,
        sandbox_paths,
    } = reporter;
    let intent = |effect| -> Result<Intent> {
        Ok(Intent {
            subject: Subject::Path(path.into(), Some(sandbox_paths.absolute(path))),
            ..path_intent(effect, path)?
        })
    };
    let read = policy.judge("lsp", &intent(Effect::Read)?, sandbox_paths);
    let name = if read.decision() == Decision::Allow {
        quote_name(path)
    } else {
        "a withheld file".into()
    };
    let mut rulings = vec![
        read,
        policy.judge("edit", &intent(Effect::Edit)?, sandbox_paths),
    ];
    // Only the controller can write such a file, so it could not change together with the others.
    if let Some(rules) = &sandbox_paths.mount_rules
        && let Ok(relative) = Path::new(path).strip_prefix(&sandbox_paths.workspace)
        && rules.needs_approval(relative)
    {
        let mut denial = Ruling::denial(format!(
            "it {}; use references and edit instead",
            Protection::Settings.describe()
        ));
        denial.rules.push("mounted directory".into());
        rulings.push(denial);
    }
    for ruling in &mut rulings {
        ruling.why = format!("the rename changes {name}, and {}", ruling.why);
    }
    Ok(rulings)
}
