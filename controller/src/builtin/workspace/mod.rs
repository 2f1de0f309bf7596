//! The tools of the `sandbox` option. The daemon finds and does, and these put it in words.

mod bash;
mod cells;
mod diff;
mod edit;
mod glob;
mod grep;
mod ls;
mod notebook_edit;
mod process;
mod read;
mod search;
mod write;

use std::borrow::Cow;

use sandboxd_proto::{Reason, Result};

pub(crate) use self::{
    bash::Bash, edit::Edit, glob::Glob, grep::Grep, ls::Ls, notebook_edit::NotebookEdit, process::Process, read::Read,
    write::Write,
};
use crate::policy::{Effect, Intent, Subject};

/// The kernel's own limit.
const MAX_PATH: usize = 4096;

pub(super) fn on_path(effect: Effect, path: &str) -> Result<Intent> {
    let problem = match path {
        "" => "the path is empty",
        _ if path.contains('\0') => "the path holds a NUL byte",
        _ if path.len() >= MAX_PATH => "the path is longer than any file's",
        _ => return Ok(Intent { effect, subject: Subject::Path(path.to_owned(), None), summary: path.to_owned() }),
    };
    Err(Reason::InvalidInput.because(problem).hint("give one that is absolute, or relative to the working directory"))
}

fn change_of(path: &str, expected_sha256: Option<&str>) -> Result<Intent> {
    if path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{path} names a folder"))
            .hint("name a file; its folders are made with it"));
    }
    if expected_sha256.is_some_and(|hash| !hash.is_empty() && (hash.len() != 64 || hex::decode(hash).is_err())) {
        return Err(Reason::InvalidInput
            .because("expected_sha256 is not 64 hex digits")
            .hint("copy it from the result of read, write or edit"));
    }
    on_path(Effect::Edit, path)
}

fn or_here(path: &Option<String>) -> &str {
    path.as_deref().filter(|path| !path.is_empty()).unwrap_or(".")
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
    if name.contains(char::is_control) { serde_json::json!(name).to_string().into() } else { name.into() }
}
