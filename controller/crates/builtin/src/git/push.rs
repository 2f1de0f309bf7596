//! `git_push`.

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{
        RefName, RepoName,
        deliver::find_remote,
        push::{Push, PushRequest},
    },
    tool::{Context, DEFAULT_STEP_TIMEOUT, Output, Safety, Tool, ToolMetadata, ToolOutcome, count},
};
use sandboxd_proto::{
    Result,
    daemon::{Arrival, ReceiveRequest, receive_request::Step},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{find_clone, resolve_repo};

pub(crate) struct GitPush;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The repository, as OWNER/NAME.
    repo: String,
    /// The local branch to push. The remote branch has the same name.
    branch: String,
    /// The clone's directory. Defaults to the repository's name.
    path: Option<String>,
    /// After an amend or a rebase, replace commits that this sandbox pushed. Always needs approval.
    #[serde(default)]
    replace: bool,
}

pub(crate) struct Plan {
    name: RepoName,
    push: Push,
    path: String,
    /// The clone's remote for this repository, if it has one.
    remote: Option<String>,
}

impl Tool for GitPush {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Pushes a local branch's commits and their LFS files to the forge. Use it instead of `git \
            push`. Commit first: uncommitted changes are not pushed. Creates or fast-forwards the remote branch, and \
            never drops anyone else's commits. If the remote has moved, call git_fetch, merge or rebase, and push again. \
            Returns the branch's new commit.";
        ToolMetadata {
            step_timeout: super::TRANSFER_TIMEOUT,
            ..ToolMetadata::new("git_push", description, Safety::Publish)
        }
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        super::check_credentials(spec, secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        let (_, name) = resolve_repo(&input.repo, spec)?;
        let branch = RefName::branch(&input.branch)?;
        let mut intent = super::intent(&name, Some(&branch), format!("{name}:{branch}"));
        if input.replace {
            intent.effect = Effect::Overwrite;
        }
        Ok(intent)
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let host = context.git()?;
        let (forge, name) = resolve_repo(&input.repo, &context.spec)?;
        let branch = RefName::branch(&input.branch)?;
        let survey = find_clone(input.path, &forge, &name, context).await?;
        let daemon = context.daemon().await?;
        let request = PushRequest {
            forge: &forge,
            name: &name,
            branch,
            replace: input.replace,
            state_directory: context.sandbox.state_directory(),
        };
        let push = Push::pin(&host, request, &daemon, &survey, &context.progress).await?;
        intent.summary += &format!(
            " to {} ({})",
            push.new.short(),
            count(push.commits, "commit", "commits")
        );
        if !push.dropped.is_empty() {
            intent.summary += &format!(", dropping {}", push.dropped.len());
        }
        Ok(Plan {
            remote: find_remote(&survey, &forge, &name),
            path: survey.path,
            name,
            push,
        })
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        let push = &mut plan.push;
        let mut branch = push.branch.to_string();
        if push.is_to_default_branch() {
            branch += ", the default branch";
        }
        let from = match &push.old {
            Some(old) => format!("from {}", old.short()),
            None => "which is new".to_owned(),
        };
        let lfs_line = match push.lfs_files.len() as u64 {
            0 => String::new(),
            files => format!(
                "with {} of {} bytes\n",
                count(files, "LFS file", "LFS files"),
                push.lfs_files.iter().map(|file| file.size).sum::<u64>()
            ),
        };
        let commits = count(push.commits, "commit", "commits");
        let dropping = match push.dropped.len() as u64 {
            0 => String::new(),
            dropped => format!(
                ", and DROP {} that this sandbox pushed",
                count(dropped, "commit", "commits")
            ),
        };
        Ok(format!(
            "push {commits} to {}{dropping}\nbranch {branch}, {from}, to {}\n{lfs_line}\n{}",
            push.url(),
            push.new,
            push.describe().await?
        ))
    }

    async fn patch(&self, plan: &Plan) -> Result<String> {
        plan.push.patch().await
    }

    fn is_already_done(&self, plan: &Plan) -> bool {
        plan.push.old.as_ref() == Some(&plan.push.new)
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let host = context.git()?;
        let Plan {
            name,
            push,
            path,
            remote,
        } = permit.into_plan();
        let branch = push.branch.to_string();
        let commit = push.new.to_string();
        let changed = push.old.as_ref() != Some(&push.new);
        let outcome = if changed {
            let remote_output = push.send(&host, &context.progress).await?;
            let mut pushed = format!(
                "Pushed {} to {name}: {branch} is now at {}.",
                count(push.commits, "commit", "commits"),
                push.new.short()
            );
            if !push.dropped.is_empty() {
                pushed += &format!(
                    " That replaced {}.",
                    count(push.dropped.len() as u64, "commit", "commits")
                );
            }
            output.push(format!("{pushed}\n{remote_output}").trim_end());
            format!("pushed {commit}")
        } else {
            output.push(&format!(
                "Nothing to push: {name} already has {branch} at {}.",
                push.new.short()
            ));
            "up to date".to_owned()
        };
        if changed {
            for submodule in push.moved_submodules().await.unwrap_or_default() {
                output.note(format!(
                    "[This moves the submodule {submodule}. If its commit is new, push that repository too]"
                ));
            }
        }
        if let Some(remote) = remote {
            let arrival = Arrival {
                path,
                remote,
                branches: [(branch.clone(), commit.clone())].into(),
                track: branch.clone(),
                ..Default::default()
            };
            // The push has succeeded, so a failure here is only a note.
            let update = update_tracking_branch(arrival, context);
            let updated = tokio::time::timeout(DEFAULT_STEP_TIMEOUT, update).await;
            if !matches!(updated, Ok(Ok(()))) {
                output.note("[The clone's remote branch was not updated. git_fetch does that]");
            }
        }
        let data = json!({
            "branch": branch,
            "commit": commit,
            "previous": push.old.as_ref().map(ToString::to_string),
            "commits": push.commits,
            "dropped": push.dropped.len(),
            "changed": changed,
            "bytes": push.bytes(),
        });
        Ok(ToolOutcome::new(outcome, data))
    }
}

/// Moves the remote-tracking branch in the sandbox's clone, as `git push` would.
async fn update_tracking_branch(arrival: Arrival, context: &Context) -> Result<()> {
    let steps = [Step::Arrival(arrival), Step::Commit(true)];
    let requests = steps.map(|step| ReceiveRequest { step: Some(step) });
    let daemon = context.daemon().await?;
    daemon.repos().receive(tokio_stream::iter(requests)).await?;
    Ok(())
}
