//! The tools of the `sandbox` option. The daemon finds and does, and these put it in words.

mod bash;
mod diff;
mod edit;
mod ls;
mod process;
mod read;
mod search;
mod write;

use std::{borrow::Cow, path::Path};

use sandboxd_proto::{
    Reason, Result,
    daemon::{StatRequest, Target},
};

pub(crate) use self::{
    bash::{Bash, describe as describe_exit},
    edit::Edit,
    ls::Ls,
    process::Process,
    read::Read,
    search::{Glob, Grep},
    write::Write,
};
use crate::{policy::Effect, tool::Context};

/// The kernel's own limit.
const MAX_PATH: usize = 4096;

fn check_path(path: &str) -> Result<()> {
    let problem = match path {
        "" => "the path is empty",
        _ if path.contains('\0') => "the path holds a NUL byte",
        _ if path.len() >= MAX_PATH => "the path is longer than any file's",
        _ => return Ok(()),
    };
    Err(Reason::InvalidInput.because(problem).hint("give one that is absolute, or relative to the working directory"))
}

/// Resolves the file that a change is for, so that policy and the operator judge the file that would really change.
async fn pin(path: String, expected_sha256: Option<String>, context: &Context) -> Result<(Target, Effect)> {
    check_path(&path)?;
    if path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{path} names a folder"))
            .hint("name a file; its folders are made with it"));
    }
    if expected_sha256.as_ref().is_some_and(|hash| !hash.is_empty() && (hash.len() != 64 || hex::decode(hash).is_err()))
    {
        return Err(Reason::InvalidInput
            .because("expected_sha256 is not 64 hex digits")
            .hint("copy it from the result of read, write or edit"));
    }
    let daemon = context.daemon().await?;
    let path = daemon.files().stat(StatRequest { path }).await?.into_inner().resolved_path;
    check_path(&path)?;
    let inside = Path::new(&path).starts_with(&daemon.facts.workspace);
    let effect = if inside { Effect::EditInsideWorkspace } else { Effect::EditElsewhere };
    Ok((Target { path, resolved: true, expected_sha256 }, effect))
}

/// A name on a line of its own. One that holds a line break could pass for two, so it is quoted.
fn listed(name: &str) -> Cow<'_, str> {
    if name.contains(char::is_control) { serde_json::json!(name).to_string().into() } else { name.into() }
}
