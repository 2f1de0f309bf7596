//! The tools that the `sandbox` option enables: commands, files and search.
//!
//! Each tool validates its input, sends a request to the sandbox's daemon, and formats the response for a model.
//! This file has the helpers that several tools share.

mod bash;
mod cells;
pub(crate) mod diff;
mod differences;
mod edit;
mod edit_mismatch;
mod existing;
mod format;
mod glob;
mod grep;
mod grep_hints;
mod image;
mod ls;
mod near_names;
mod notebook_edit;
mod page;
mod placeholders;
mod process;
mod process_wait;
mod read;
mod search;
mod settings;
mod write;

use std::borrow::Cow;

use sandboxctl_policy::{Effect, Intent, Subject};
use sandboxctl_tools::tool::{Output, ToolOutcome, count};
use sandboxd_proto::{Reason, Result};

pub(crate) use self::{
    bash::Bash, edit::Edit, glob::Glob, grep::Grep, ls::Ls, notebook_edit::NotebookEdit,
    process::Process, read::Read, write::Write,
};

/// Linux's `PATH_MAX`.
const MAX_PATH: usize = 4096;

/// Validates `path`, and returns the intent to access it.
pub(super) fn path_intent(effect: Effect, path: &str) -> Result<Intent> {
    let invalid = |problem: &str| {
        Reason::InvalidInput
            .because(problem)
            .hint("give one that is absolute, or relative to the working directory")
    };
    if path.is_empty() {
        return Err(invalid("the path is empty"));
    }
    if path.contains('\0') {
        return Err(invalid("the path holds a NUL byte"));
    }
    if path.len() >= MAX_PATH {
        return Err(invalid("the path is longer than any file's"));
    }
    Ok(Intent {
        effect,
        subject: Subject::Path(path.to_owned(), None),
        summary: path.to_owned(),
    })
}

/// Validates the target of a change, and returns the intent to edit it.
fn edit_intent(path: &str, expected_sha256: Option<&str>) -> Result<Intent> {
    if path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{path} names a directory"))
            .hint("name a file; its directories are made with it"));
    }
    // An empty hash is valid, and means that the file must not exist.
    if let Some(hash) = expected_sha256
        && !hash.is_empty()
        && (hash.len() != 64 || hex::decode(hash).is_err())
    {
        return Err(Reason::InvalidInput
            .because("expected_sha256 is not 64 hex digits")
            .hint("copy it from the result of read, write or edit"));
    }
    path_intent(Effect::Edit, path)
}

fn is_notebook(path: &str) -> bool {
    path.to_lowercase().ends_with(".ipynb")
}

/// Notes in the result that the file no longer shares its content with its other hard links.
pub(super) fn report_split_links(split_links: u64, output: &mut Output, outcome: &mut ToolOutcome) {
    if split_links > 0 {
        let links = count(
            split_links,
            "other hard link, which keeps",
            "other hard links, which keep",
        );
        output.note(format!(
            "[The file was split from its {links} the old content]"
        ));
        outcome.data["split_links"] = split_links.into();
    }
}

/// Notes in the result how the encoding, the byte-order mark or the line endings changed.
fn report_format_changes(changes: Vec<String>, output: &mut Output, outcome: &mut ToolOutcome) {
    for change in &changes {
        output.note(format!("[This {change}]"));
    }
    if !changes.is_empty() {
        outcome.data["format_changes"] = changes.into();
    }
}

/// Formats the changes of format as comment lines, which an approval shows above its diff.
fn format_heading(changes: &[String]) -> String {
    changes
        .iter()
        .map(|change| format!("# {change}\n"))
        .collect()
}

fn path_or_workdir(path: Option<&str>) -> &str {
    match path {
        None | Some("") => ".",
        Some(path) => path,
    }
}

/// Converts a protobuf string, which is empty when it is unset, to an `Option`.
fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

/// The path that the policy checked. A tool must use this path, and not the one in its input.
pub(super) fn checked_path(intent: &Intent) -> String {
    match &intent.subject {
        Subject::Path(_, Some(resolved)) => resolved.to_string_lossy().into_owned(),
        Subject::Path(given, None) => given.clone(),
        _ => String::new(),
    }
}

/// Quotes a name that has control characters. In a list, a name with a line break could otherwise pass for two.
pub(super) fn quote_name(name: &str) -> Cow<'_, str> {
    if name.contains(char::is_control) {
        serde_json::json!(name).to_string().into()
    } else {
        name.into()
    }
}
