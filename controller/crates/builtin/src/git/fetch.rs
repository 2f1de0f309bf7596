//! `git_fetch`.

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::deliver::Delivery,
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome},
};
use sandboxd_proto::Result;
use serde_json::json;

use super::{
    find_clone,
    transfer::{Input, Plan, report},
};

/// The maximum length of `updated` in a result.
const MAX_LISTED_BRANCHES: usize = 1000;

pub(crate) struct GitFetch;

impl Tool for GitFetch {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Fetches new commits from the forge into a clone in the sandbox, like `git fetch`. Use it \
            before a merge or rebase, or when git_push says that the remote has moved. Updates tags and \
            remote-tracking branches such as origin/main, never your branches or files. With ref, fetches only that \
            ref and its LFS files, and sets FETCH_HEAD. A larger depth deepens a shallow clone. Returns what \
            changed.";
        ToolMetadata {
            outward: true,
            step_timeout: super::TRANSFER_TIMEOUT,
            ..ToolMetadata::new("git_fetch", description, Safety::Write)
        }
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        super::check_credentials(spec, secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        Ok(input.plan(spec)?.intent())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let mut plan = input.plan(&context.spec)?;
        let survey = find_clone(input.path, &plan.forge, &plan.name, context).await?;
        plan.order.path = survey.path;
        intent.summary = plan.summary();
        Ok(plan)
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        Ok(format!("fetch {}", plan.summary()))
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let host = context.git()?;
        let Plan {
            forge,
            name,
            mut order,
        } = permit.into_plan();
        let survey = find_clone(Some(order.path.clone()), &forge, &name, context).await?;
        // A depth would make a full clone shallow, and a fetch must not remove history.
        if survey.shallow.is_empty() {
            order.depth = None;
        }
        let delivery = Delivery {
            host: &host,
            daemon: &context.daemon().await?,
            progress: &context.progress,
        };
        let delivered = delivery.fetch(&forge, &name, &order, &survey).await?;
        let outcome = if delivered.moved.is_empty() && delivered.bytes == 0 {
            output.push(&format!(
                "Fetched {name} into {}: nothing new.\n",
                order.path
            ));
            "nothing new"
        } else {
            output.push(&format!("Fetched {name} into {}.\n", order.path));
            "fetched"
        };
        for (branch, commit) in &delivered.moved {
            let state = match commit {
                Some(commit) => format!("is now at {}", commit.short()),
                None => "is gone".to_owned(),
            };
            output.push(&format!("{}/{branch} {state}\n", delivered.remote));
        }
        if order.reference.is_some()
            && let Some(commit) = &delivered.commit
        {
            output.push(&format!("FETCH_HEAD is {}\n", commit.short()));
        }
        if !delivered.kept_tags.is_empty() {
            output.note(format!(
                "[These tags differ on the remote, and stay as they are here: {}]",
                delivered.kept_tags.join(", ")
            ));
        }
        let mut data = report(&delivered, &order.path, output);
        data["remote"] = delivered.remote.as_str().into();
        let mut updated = Vec::new();
        for (branch, commit) in delivered.moved.iter().take(MAX_LISTED_BRANCHES) {
            let commit = commit.as_ref().map(ToString::to_string);
            updated.push(json!({"branch": branch, "commit": commit}));
        }
        data["updated"] = updated.into();
        Ok(ToolOutcome::new(outcome, data))
    }
}
