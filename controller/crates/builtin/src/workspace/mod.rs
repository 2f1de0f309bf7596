//! The tools of the `sandbox` option. The daemon finds and does, and these put it in words.

mod bash;
mod cells;
mod diff;
mod edit;
mod existing;
mod format;
mod glob;
mod grep;
mod ls;
mod notebook_edit;
mod placeholders;
mod process;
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

/// The kernel's own limit.
const MAX_PATH: usize = 4096;

pub(super) fn on_path(effect: Effect, path: &str) -> Result<Intent> {
    let problem = match path {
        "" => "the path is empty",
        _ if path.contains('\0') => "the path holds a NUL byte",
        _ if path.len() >= MAX_PATH => "the path is longer than any file's",
        _ => {
            return Ok(Intent {
                effect,
                subject: Subject::Path(path.to_owned(), None),
                summary: path.to_owned(),
            });
        }
    };
    Err(Reason::InvalidInput
        .because(problem)
        .hint("give one that is absolute, or relative to the working directory"))
}

fn change_of(path: &str, expected_sha256: Option<&str>) -> Result<Intent> {
    if path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{path} names a folder"))
            .hint("name a file; its folders are made with it"));
    }
    if expected_sha256
        .is_some_and(|hash| !hash.is_empty() && (hash.len() != 64 || hex::decode(hash).is_err()))
    {
        return Err(Reason::InvalidInput
            .because("expected_sha256 is not 64 hex digits")
            .hint("copy it from the result of read, write or edit"));
    }
    on_path(Effect::Edit, path)
}

fn is_notebook(path: &str) -> bool {
    path.to_lowercase().ends_with(".ipynb")
}

/// Says in a result that the file no longer shares its content with its other hard links.
fn report_split_links(split_links: u64, output: &mut Output, done: &mut ToolOutcome) {
    if split_links > 0 {
        let links = count(
            split_links,
            "other hard link, which keeps",
            "other hard links, which keep",
        );
        output.note(format!(
            "[The file was split from its {links} the old content]"
        ));
        done.data["split_links"] = split_links.into();
    }
}

/// Says in a result how the encoding, the byte-order mark or the line endings changed.
fn report_format_changes(changes: Vec<String>, output: &mut Output, done: &mut ToolOutcome) {
    for change in &changes {
        output.note(format!("[This {change}]"));
    }
    if !changes.is_empty() {
        done.data["format_changes"] = changes.into();
    }
}

/// The same for an approval, as lines above its diff.
fn format_heading(changes: &[String]) -> String {
    changes
        .iter()
        .map(|change| format!("# {change}\n"))
        .collect()
}

fn or_here(path: &Option<String>) -> &str {
    path.as_deref()
        .filter(|path| !path.is_empty())
        .unwrap_or(".")
}

/// The path that policy judged, which is the one to use.
pub(super) fn judged_path(intent: &Intent) -> String {
    match &intent.subject {
        Subject::Path(_, Some(resolved)) => resolved.to_string_lossy().into_owned(),
        Subject::Path(given, None) => given.clone(),
        _ => String::new(),
    }
}

/// A name on a line of its own. One that holds a line break could pass for two, so it is quoted.
pub(super) fn listed(name: &str) -> Cow<'_, str> {
    if name.contains(char::is_control) {
        serde_json::json!(name).to_string().into()
    } else {
        name.into()
    }
}
