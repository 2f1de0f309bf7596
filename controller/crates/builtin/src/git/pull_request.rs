//! `open_pull_request`.

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{
        Forge, RefName, RepoName,
        pulls::{ForgeApi, NewPullRequest, PullRequest},
    },
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome},
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::resolve_repo;

pub(crate) struct OpenPullRequest;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The repository, as OWNER/NAME.
    repo: String,
    /// The pushed branch with the changes. For a fork, OWNER:BRANCH.
    head: String,
    /// A one-line summary of the change.
    title: String,
    /// The branch to merge into. Defaults to the repository's default branch.
    base: Option<String>,
    /// The description, in Markdown.
    body: Option<String>,
    /// Open it as a draft.
    #[serde(default)]
    draft: bool,
}

pub(crate) struct Plan {
    forge: Forge,
    name: RepoName,
    proposal: NewPullRequest,
    /// The pull request that is already open for the same branches.
    existing: Option<PullRequest>,
}

impl Input {
    /// Splits `head` into the owner of the fork, if any, and the branch. The profile must allow the fork too.
    fn parse_head(&self, forge: &Forge, name: &RepoName) -> Result<(Option<String>, RefName)> {
        let (owner, branch) = self
            .head
            .split_once(':')
            .unwrap_or((name.owner(), &self.head));
        if owner.eq_ignore_ascii_case(name.owner()) {
            return Ok((None, RefName::branch(branch)?));
        }
        let fork = forge.repository(&format!("{owner}/{}", name.short()))?;
        Ok((Some(fork.owner().to_owned()), RefName::branch(branch)?))
    }
}

impl Tool for OpenPullRequest {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Opens a pull request (a merge request on GitLab). Push the branch with git_push first. \
            Returns the number and URL. If one is already open for these branches, returns it unchanged. Later \
            pushes to the branch update it automatically.";
        ToolMetadata::new("open_pull_request", description, Safety::Publish)
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        super::check_credentials(spec, secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        let (forge, name) = resolve_repo(&input.repo, spec)?;
        let (_, head) = input.parse_head(&forge, &name)?;
        if let Some(base) = &input.base {
            // Reject an invalid name before asking for approval.
            RefName::branch(base)?;
        }
        validate_title(&input.title)?;
        Ok(super::intent(
            &name,
            Some(&head),
            format!("{name}:{}: {}", input.head, input.title),
        ))
    }

    async fn prepare(&self, input: Input, _: &mut Intent, context: &Context) -> Result<Plan> {
        let host = context.git()?;
        let (forge, name) = resolve_repo(&input.repo, &context.spec)?;
        let (fork, head) = input.parse_head(&forge, &name)?;
        let api = ForgeApi {
            host: &host,
            forge: &forge,
            name: &name,
        };
        let base = match &input.base {
            Some(base) => RefName::branch(base)?,
            None => api.default_branch().await?,
        };
        let proposal = NewPullRequest {
            head,
            fork,
            base,
            title: input.title.trim().into(),
            body: input.body.unwrap_or_default(),
            draft: input.draft,
        };
        api.check(&proposal)?;
        // If the search fails, the request to open one gets a better error.
        let existing = api.find_open(&proposal).await.unwrap_or_default();
        Ok(Plan {
            forge,
            name,
            proposal,
            existing,
        })
    }

    fn is_already_done(&self, plan: &Plan) -> bool {
        plan.existing.is_some()
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        let Plan { name, proposal, .. } = &*plan;
        let NewPullRequest {
            base, title, body, ..
        } = proposal;
        let prefix = if proposal.draft { "draft in " } else { "" };
        let head = proposal.qualified_head();
        Ok(format!(
            "{prefix}{name}: merge {head} into {base}\n\n{title}\n\n{body}"
        ))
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
            proposal,
            existing,
        } = permit.into_plan();
        let api = ForgeApi {
            host: &host,
            forge: &forge,
            name: &name,
        };
        let PullRequest {
            number,
            url,
            existing,
        } = match existing {
            Some(existing) => existing,
            None => api.open(&proposal).await?,
        };
        if existing {
            output.push(&format!(
                "Pull request {number} is already open, and was not changed: {url}"
            ));
        } else {
            output.push(&format!("Opened pull request {number}: {url}"));
        }
        Ok(ToolOutcome::new(
            url.clone(),
            json!({"url": url, "number": number, "existing": existing, "base": proposal.base.as_str()}),
        ))
    }
}

pub(super) fn validate_title(title: &str) -> Result<()> {
    let title = title.trim();
    if title.is_empty() || title.contains(['\n', '\r']) {
        return Err(Reason::InvalidInput
            .because("the title is empty, or more than one line")
            .hint("give one line, and put the rest in body"));
    }
    Ok(())
}
