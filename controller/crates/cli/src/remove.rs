//! The `rm` command.

use std::{
    io::{self, IsTerminal},
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use futures_util::future::join_all;
use sandboxctl_server::client::{Client, text::sanitize_line};
use sandboxctl_tools::{git::ObjectId, tool::count};
use sandboxd_proto::{
    Result,
    controller::{ListUnpushedRequest, RemoveRequest},
    daemon::UnpushedBranch,
};

use crate::{args::Remove, display, interrupted::Change, sandboxes, terminal::Prompter};

/// A sandbox that does not answer in this time is removed without a question.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BRANCHES_CHECKED: usize = 100;

/// Returns the exit code. A sandbox that cannot be removed does not stop the removal of the others.
pub(crate) async fn run(client: &Client, args: Remove) -> Result<u8> {
    let Remove {
        mut ids,
        label,
        force,
        yes,
    } = args;
    let is_by_label = !label.is_empty();
    if is_by_label {
        let labelled = sandboxes::find_by_labels(client, label).await?;
        ids.extend(labelled.into_iter().map(|sandbox| sandbox.id));
    }
    let mut exit_code = 0;
    if !yes
        && io::stdin().is_terminal()
        && let Some(prompter) = Prompter::open()
    {
        let confirmed = confirm_losses(client, &prompter, &ids).await?;
        exit_code = u8::from(confirmed.len() < ids.len());
        ids = confirmed;
    }
    if is_by_label {
        for id in &ids {
            display::line(id);
        }
    }
    let removals = ids.into_iter().map(async |sandbox| {
        let request = RemoveRequest { sandbox, force };
        client.sandboxes().remove(request).await
    });
    for result in join_all(removals).await {
        if let Err(status) = result {
            display::error(&Change::Remove.explain(status.into()));
            exit_code = 1;
        }
    }
    Ok(exit_code)
}

/// Asks about each sandbox that has commits which exist nowhere else. Returns the sandboxes to remove.
async fn confirm_losses(
    client: &Client,
    prompter: &Prompter,
    ids: &[String],
) -> Result<Vec<String>> {
    let surveys = ids
        .iter()
        .map(|id| tokio::time::timeout(SURVEY_TIMEOUT, unsaved_branches(client, id)));
    let mut confirmed = Vec::new();
    for (id, survey) in ids.iter().zip(join_all(surveys).await) {
        let branches = survey.ok().and_then(Result::ok).unwrap_or_default();
        let mut details =
            format!("The sandbox {id} has commits that were neither pushed nor pulled:");
        for UnpushedBranch {
            path,
            name,
            commits,
            ..
        } in &branches
        {
            let line = format!(
                "{} on {name:.100} in {path:.200}",
                count(*commits, "commit", "commits")
            );
            details += &format!("\n  {}", sanitize_line(&line));
        }
        let question = format!("`sandboxctl pull {id}` saves them. Remove it anyway?");
        if branches.is_empty() || prompter.confirm(&details, &question)? {
            confirmed.push(id.clone());
        }
    }
    Ok(confirmed)
}

/// The unpushed branches, except those that the current repository or the copied one has.
async fn unsaved_branches(client: &Client, id: &str) -> Result<Vec<UnpushedBranch>> {
    let request = ListUnpushedRequest { sandbox: id.into() };
    let mut branches = client
        .repositories()
        .list_unpushed(request)
        .await?
        .into_inner()
        .branches;
    branches.truncate(MAX_BRANCHES_CHECKED);
    let copied_from = sandboxes::get(client, id.into()).await?.copied_from;
    for directory in [Some("."), copied_from.as_deref()].into_iter().flatten() {
        branches.retain(|branch| !has_commit(directory.as_ref(), &branch.commit));
    }
    Ok(branches)
}

fn has_commit(directory: &Path, commit: &str) -> bool {
    let Some(commit) = ObjectId::new(commit) else {
        return false;
    };
    let status = Command::new("git")
        .args(["cat-file", "-e", commit.as_str()])
        .env("GIT_NO_LAZY_FETCH", "1")
        .current_dir(directory)
        .stdin(Stdio::null())
        .stderr(Stdio::null())
        .status();
    status.is_ok_and(|status| status.success())
}
