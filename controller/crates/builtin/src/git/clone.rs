//! `git_clone`.

use std::path::Path;

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Decision, Effect, Intent, Permit, Policy, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{RepoName, deliver::Delivery, origin::Origin},
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, next},
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{EntryKind, StatRequest},
};

use super::{
    resolve_repo, settings,
    transfer::{Input, Plan, report},
};

const NAME: &str = "git_clone";

pub(crate) struct GitClone;

impl Tool for GitClone {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Clones a repository into the sandbox, with its submodules and LFS files. Use it instead \
            of `git clone`, which cannot reach the forge from here. The clone is an ordinary repository, ready for \
            commits: use git in bash for local work, and git_fetch and git_push to exchange commits. Never \
            overwrites a non-empty directory. Returns the branch and commit, and lists anything that was not \
            fetched.";
        ToolMetadata {
            outward: true,
            step_timeout: super::TRANSFER_TIMEOUT,
            ..ToolMetadata::new(NAME, description, Safety::Write)
        }
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        super::check_credentials(spec, secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        Ok(input.plan(spec)?.intent())
    }

    /// Checks the destination early, to avoid a pointless approval or download. The daemon checks it again.
    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let mut plan = input.plan(&context.spec)?;
        let mut files = context.daemon().await?.files();
        let request = StatRequest {
            path: plan.order.path.clone(),
        };
        let found = files.stat(request).await?.into_inner();
        let is_free = match found.entry.map(|entry| entry.kind()) {
            None => true,
            Some(EntryKind::Folder) => is_empty_dir(&found.resolved_path, context).await?,
            Some(_) => false,
        };
        if !is_free {
            return Err(Reason::AlreadyExists
                .because(format!(
                    "{} already exists, and is not an empty directory",
                    found.resolved_path
                ))
                .hint("give another path; to update a clone that is there, use git_fetch"));
        }
        plan.order.path = found.resolved_path;
        intent.summary = plan.summary();
        Ok(plan)
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        Ok(format!(
            "clone {}\nwith the submodules that the profile allows",
            plan.summary()
        ))
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let host = context.git()?;
        let approved = permit.was_approved();
        let Plan { forge, name, order } = permit.into_plan();
        let policy = context.policy();
        let path = order.path.clone();
        authorize_destination(&path, &policy, approved, context).await?;

        context.sandbox.expect_marks()?;
        let delivery = Delivery {
            host: &host,
            daemon: &context.daemon().await?,
            progress: &context.progress,
        };
        let origin = Origin::Forge(forge.into(), name.clone());
        let author = &settings(&context.spec)?.author;
        let authorize =
            |submodule: &RepoName| authorize_submodule(submodule, &policy, approved, context);
        let delivered = delivery
            .clone_recursive(origin, order, author, &authorize)
            .await?;

        let state = match (&delivered.branch, &delivered.commit) {
            (Some(branch), Some(commit)) => format!("on branch {branch}, at {}", commit.short()),
            (None, Some(commit)) => format!("at {}, on no branch", commit.short()),
            (_, None) => "which is empty".to_owned(),
        };
        output.push(&format!("Cloned {name} into {path}, {state}.\n"));
        if !delivered.submodules.is_empty() {
            output.push(&format!(
                "Submodules: {}\n",
                delivered.submodules.join(", ")
            ));
        }
        let mut data = report(&delivered, &path, output);
        data["submodules"] = delivered.submodules.into();
        Ok(ToolOutcome::new(state, data))
    }
}

async fn is_empty_dir(path: &str, context: &Context) -> Result<bool> {
    let daemon = context.daemon().await?;
    let mut listing = daemon.list(path.to_owned()).await?.into_inner();
    let first_page = next(&mut listing).await?;
    Ok(first_page.is_none_or(|page| page.entries.is_empty()))
}

/// Applies the policy for `write` to the destination. Permission to clone is not permission to write outside the
/// workspace, or where a rule forbids it.
async fn authorize_destination(
    path: &str,
    policy: &Policy,
    approved: bool,
    context: &Context,
) -> Result<()> {
    let sandbox_paths = context.daemon().await?.sandbox_paths();
    let write = Intent {
        effect: Effect::Edit,
        subject: Subject::Path(format!("{path}/.git"), None),
        summary: String::new(),
    };
    let ruling = policy.judge("write", &write, &sandbox_paths);
    if ruling.rules.is_empty() && Path::new(path).starts_with(&sandbox_paths.workspace) {
        return Ok(());
    }
    match ruling.decision() {
        Decision::Allow => Ok(()),
        Decision::Ask if approved => Ok(()),
        Decision::Ask | Decision::Deny => Err(Reason::PermissionDenied
            .because(format!("cannot clone into {path}: {}", ruling.why))
            .hint("give another path")),
    }
}

/// Decides whether a submodule may be cloned, without asking anyone. An operator's approval of the clone covers the
/// submodules that need approval only because of the mode, and not those that match an `ask` rule.
fn authorize_submodule(
    submodule: &RepoName,
    policy: &Policy,
    approved: bool,
    context: &Context,
) -> Result<()> {
    for spec in &context.ancestor_specs {
        if resolve_repo(&submodule.to_string(), spec).is_err() {
            return Err(
                Reason::Denied.because("it is not among the `repos` of the sub-agent's profile")
            );
        }
    }
    let intent = super::intent(submodule, None, String::new());
    let ruling = policy.judge(NAME, &intent, &context.spec.sandbox_paths());
    match ruling.decision() {
        Decision::Allow => Ok(()),
        Decision::Ask if approved && ruling.rules.is_empty() => Ok(()),
        Decision::Ask | Decision::Deny => Err(Reason::Denied.because(ruling.why)),
    }
}
