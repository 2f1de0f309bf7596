//! `git_clone` and `git_fetch`.

use std::path::Path;

use sandboxctl_policy::{Decision, Effect, Intent, Permit, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{
        Forge, RefName, RepoName,
        deliver::{Arrived, Delivery, Order},
        origin::Origin,
    },
    tool::{Context, Output, ProviderContext, Safety, Tool, ToolMetadata, ToolOutcome, next},
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{EntryKind, StatRequest},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{find_clone, locate, settings};

const MAX_LISTED: usize = 50;

pub(crate) struct GitClone;
pub(crate) struct GitFetch;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The repository, as OWNER/NAME.
    repo: String,
    /// A branch, a tag, a commit, or another ref such as refs/pull/7/head. By default, the default branch, and the others too.
    #[serde(rename = "ref")]
    reference: Option<String>,
    /// The clone's folder. By default, the repository's name.
    path: Option<String>,
    /// Brings only this many commits of history.
    #[schemars(range(min = 1))]
    depth: Option<u32>,
}

pub(crate) struct Plan {
    forge: Forge,
    name: RepoName,
    order: Order,
}

impl Input {
    fn plan(&self, spec: &Spec) -> Result<Plan> {
        let (forge, name) = locate(&self.repo, spec)?;
        if self
            .depth
            .is_some_and(|depth| !(1..=i32::MAX as u32).contains(&depth))
        {
            return Err(Reason::InvalidInput
                .because("depth is out of range")
                .hint("give 1 or more, or leave it out for all history"));
        }
        let (reference, path) = (
            self.reference.as_deref().map(RefName::new).transpose()?,
            self.path.clone().unwrap_or_else(|| name.short().into()),
        );
        Ok(Plan {
            forge,
            name,
            order: Order {
                path,
                reference,
                depth: self.depth,
            },
        })
    }
}

impl Plan {
    fn summary(&self) -> String {
        let Order {
            path,
            reference,
            depth,
        } = &self.order;
        let (reference, depth) = (
            reference.as_ref().map(|name| format!(" at {name}")),
            depth.map(|depth| format!(", depth {depth}")),
        );
        format!(
            "{}{} into {path}{}",
            self.name,
            reference.unwrap_or_default(),
            depth.unwrap_or_default()
        )
    }

    fn intent(&self) -> Intent {
        super::intent(&self.name, None, self.summary())
    }
}

impl Tool for GitClone {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Clones a repository into the sandbox, with its submodules and LFS files. Use it in place \
            of `git clone`, which cannot reach the forge from here. The result is an ordinary repository that is ready to \
            commit in: use git in bash for all local work, and git_fetch and git_push to exchange commits. It never \
            overwrites a folder that has content. Returns the branch and the commit, and lists anything that did not arrive.";
        ToolMetadata {
            outward: true,
            step_timeout: super::TIMEOUT,
            ..ToolMetadata::new("git_clone", description, Safety::Write)
        }
    }

    fn check_setup(&self, spec: &Spec, services: &ProviderContext) -> Result<()> {
        super::needs(spec, &services.secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        Ok(input.plan(spec)?.intent())
    }

    /// The daemon checks the folder again. This check is so that nobody is asked, and nothing fetched, in vain.
    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let (mut plan, mut files) = (input.plan(&context.spec)?, context.daemon().await?.files());
        let found = files
            .stat(StatRequest {
                path: plan.order.path.clone(),
            })
            .await?
            .into_inner();
        let is_free = match found.entry.map(|entry| entry.kind()) {
            Some(EntryKind::Folder) => {
                let mut listing = context
                    .daemon()
                    .await?
                    .list(found.resolved_path.clone())
                    .await?
                    .into_inner();
                next(&mut listing)
                    .await?
                    .is_none_or(|page| page.entries.is_empty())
            }
            other => other.is_none(),
        };
        if !is_free {
            return Err(Reason::AlreadyExists
                .because(format!(
                    "{} already exists, and is not an empty folder",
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
        let (Plan { forge, name, order }, spec, policy) =
            (permit.into_plan(), &context.spec, context.policy());
        // A clone writes files. Leave to clone is not leave to write where a rule or the workspace's edge says no.
        let places = context.daemon().await?.places();
        let writing = Intent {
            effect: Effect::Edit,
            subject: Subject::Path(format!("{}/.git", order.path), None),
            summary: String::new(),
        };
        let ruling = policy.judge("write", &writing, &places);
        let is_guarded =
            !ruling.rules.is_empty() || !Path::new(&order.path).starts_with(&places.workspace);
        if is_guarded
            && (ruling.decision() == Decision::Deny
                || (ruling.decision() == Decision::Ask && !approved))
        {
            return Err(Reason::PermissionDenied
                .because(format!("cannot clone into {}: {}", order.path, ruling.why))
                .hint("give another path"));
        }
        // Nobody is asked about each submodule. An operator's yes to the clone covers those that only the mode asks about.
        let admits = |submodule: &RepoName| match policy.judge(
            self.metadata().name,
            &super::intent(submodule, None, String::new()),
            &spec.places(),
        ) {
            _ if !context
                .bounds
                .iter()
                .all(|bound| super::locate(&submodule.to_string(), bound).is_ok()) =>
            {
                Err(Reason::Denied
                    .because("it is not among the `repos` of the sub-agent's profile"))
            }
            ruling if ruling.decision() == Decision::Allow => Ok(()),
            ruling if ruling.decision() == Decision::Ask && ruling.rules.is_empty() && approved => {
                Ok(())
            }
            ruling => Err(Reason::Denied.because(ruling.why)),
        };
        let (path, delivery) = (
            order.path.clone(),
            Delivery {
                host: &host,
                daemon: &context.daemon().await?,
                progress: &context.progress,
            },
        );
        let arrived = delivery
            .clone_all(
                Origin::Forge(forge.into(), name.clone()),
                order,
                &settings(spec)?.author,
                &admits,
            )
            .await?;
        let state = match (&arrived.branch, &arrived.commit) {
            (Some(branch), Some(commit)) => format!("on branch {branch}, at {}", commit.short()),
            (None, Some(commit)) => format!("at {}, on no branch", commit.short()),
            (_, None) => "which is empty".to_owned(),
        };
        output.push(&format!("Cloned {name} into {path}, {state}.\n"));
        if !arrived.submodules.is_empty() {
            output.push(&format!("Submodules: {}\n", arrived.submodules.join(", ")));
        }
        let mut data = report(&arrived, &path, output);
        data["submodules"] = arrived.submodules.into();
        Ok(ToolOutcome::new(state, data))
    }
}

impl Tool for GitFetch {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Brings new commits from the forge into a clone in the sandbox, as `git fetch` would. Use \
            it before you merge or rebase, and when git_push says that the remote has moved. It updates the remote branches, \
            such as origin/main, and the tags, and never touches your branches or files. With ref it fetches only that, as \
            FETCH_HEAD too, and brings its LFS files. A larger depth deepens a shallow clone. Returns what moved.";
        ToolMetadata {
            outward: true,
            step_timeout: super::TIMEOUT,
            ..ToolMetadata::new("git_fetch", description, Safety::Write)
        }
    }

    fn check_setup(&self, spec: &Spec, services: &ProviderContext) -> Result<()> {
        super::needs(spec, &services.secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        Ok(input.plan(spec)?.intent())
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, context: &Context) -> Result<Plan> {
        let mut plan = input.plan(&context.spec)?;
        plan.order.path = find_clone(input.path, &plan.forge, &plan.name, context)
            .await?
            .path;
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
        // A fetch takes no history away.
        order.depth = order.depth.filter(|_| !survey.shallow.is_empty());
        let delivery = Delivery {
            host: &host,
            daemon: &context.daemon().await?,
            progress: &context.progress,
        };
        let arrived = delivery.fetch(&forge, &name, &order, &survey).await?;
        let outcome = if arrived.moved.is_empty() && arrived.bytes == 0 {
            "nothing new"
        } else {
            "fetched"
        };
        output.push(&format!(
            "Fetched {name} into {}{}.\n",
            order.path,
            if outcome == "fetched" {
                ""
            } else {
                ": nothing new"
            }
        ));
        for (branch, commit) in &arrived.moved {
            let now = commit.as_ref().map_or("is gone".to_owned(), |commit| {
                format!("is now at {}", commit.short())
            });
            output.push(&format!("{}/{branch} {now}\n", arrived.remote));
        }
        if let Some(commit) = arrived
            .commit
            .as_ref()
            .filter(|_| order.reference.is_some())
        {
            output.push(&format!("FETCH_HEAD is {}\n", commit.short()));
        }
        if !arrived.kept_tags.is_empty() {
            output.note(format!(
                "[These tags differ on the remote, and stay as they are here: {}]",
                arrived.kept_tags.join(", ")
            ));
        }
        let mut data = report(&arrived, &order.path, output);
        data["remote"] = arrived.remote.as_str().into();
        data["updated"] = arrived
            .moved
            .iter()
            .take(1000)
            .map(|(branch, commit)| json!({"branch": branch, "commit": commit.as_ref().map(ToString::to_string)}))
            .collect();
        Ok(ToolOutcome::new(outcome, data))
    }
}

/// Says what did not arrive, and gives the facts that a clone and a fetch share.
fn report(arrived: &Arrived, path: &str, output: &mut Output) -> Value {
    if arrived.shallow {
        output.push("Its history is shallow. git_fetch with a larger depth brings more.\n");
    }
    arrived
        .missing
        .iter()
        .for_each(|(what, why)| output.push(&format!("Not fetched: {what}: {why}\n")));
    json!({
        "path": path,
        "branch": arrived.branch.as_ref().map(RefName::as_str),
        "commit": arrived.commit.as_ref().map(ToString::to_string),
        "shallow": arrived.shallow,
        "complete": arrived.missing.is_empty(),
        "not_fetched": Vec::from_iter(arrived.missing.iter().take(MAX_LISTED).map(|(what, why)| json!({"item": what, "reason": why}))),
        "bytes": arrived.bytes,
    })
}
