//! `update_pull_request`.

use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{
        Forge, RepoName,
        pulls::{Details, Edit, ForgeApi},
    },
    tool::{Context, Output, Safety, Tool, ToolMetadata, ToolOutcome},
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{pull_request::validate_title, resolve_repo};
use crate::workspace::diff;

pub(crate) struct UpdatePullRequest;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The repository, as OWNER/NAME.
    repo: String,
    /// The pull request's number.
    #[schemars(range(min = 1))]
    number: u64,
    /// A new one-line title.
    title: Option<String>,
    /// A new description, in Markdown. It replaces the whole of the old one.
    body: Option<String>,
    /// A comment to add, in Markdown.
    comment: Option<String>,
}

pub(crate) struct Plan {
    forge: Forge,
    name: RepoName,
    /// The pull request as it was when the call was prepared.
    pull: Details,
    /// Only what the pull request does not have yet.
    edit: Edit,
    comment: Option<String>,
}

impl Tool for UpdatePullRequest {
    type Input = Input;
    type Plan = Plan;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Changes a pull request's title or description, or adds a comment to it, for example to answer \
            a review. To change its commits, use git_push. A comment that repeats your latest one is not added.";
        ToolMetadata::new("update_pull_request", description, Safety::Publish)
    }

    fn check_setup(&self, spec: &Spec, secrets: &Secrets) -> Result<()> {
        super::check_credentials(spec, secrets)
    }

    fn intent(&self, input: &Input, spec: &Spec) -> Result<Intent> {
        let (_, name) = resolve_repo(&input.repo, spec)?;
        if let Some(title) = &input.title {
            validate_title(title)?;
        }
        let fields = [
            ("title", &input.title),
            ("description", &input.body),
            ("comment", &input.comment),
        ];
        let given = Vec::from_iter(
            fields
                .iter()
                .filter(|(_, text)| text.is_some())
                .map(|(name, _)| *name),
        );
        if given.is_empty() {
            return Err(Reason::InvalidInput
                .because("there is nothing to change")
                .hint("give title, body or comment"));
        }
        Ok(super::intent(
            &name,
            None,
            format!("{name}#{}: {}", input.number, given.join(", ")),
        ))
    }

    async fn prepare(&self, input: Input, _: &mut Intent, context: &Context) -> Result<Plan> {
        let host = context.git()?;
        let (forge, name) = resolve_repo(&input.repo, &context.spec)?;
        let api = ForgeApi {
            host: &host,
            forge: &forge,
            name: &name,
        };
        let title = input.title.map(|title| title.trim().to_owned());
        api.refuse_secrets(title.as_deref().unwrap_or_default())?;
        for text in input.body.iter().chain(&input.comment) {
            api.check_markdown(text)?;
        }
        let pull = api.details(input.number).await?;
        let edit = Edit {
            title: title
                .map(|title| api.keep_draft_prefix(&pull, &title))
                .filter(|title| *title != pull.title),
            body: input.body.filter(|body| *body != pull.body),
        };
        let mut comment = input.comment;
        if let Some(text) = &comment
            && api.ends_with_comment(pull.number, text).await?
        {
            comment = None;
        }
        Ok(Plan {
            forge,
            name,
            pull,
            edit,
            comment,
        })
    }

    fn is_already_done(&self, plan: &Plan) -> bool {
        plan.edit.is_empty() && plan.comment.is_none()
    }

    async fn preview(&self, plan: &mut Plan, _: &Context) -> Result<String> {
        let Plan {
            name,
            pull,
            edit,
            comment,
            ..
        } = &*plan;
        let mut text = format!(
            "{name}#{} by {}: {}\n",
            pull.number, pull.author, pull.title
        );
        if let Some(title) = &edit.title {
            text += &format!("\nnew title: {title}\n");
        }
        if let Some(body) = &edit.body {
            text += &format!("\n{}", diff::whole_file("description", &pull.body, body));
        }
        if let Some(comment) = comment {
            text += &format!("\ncomment:\n{comment}\n");
        }
        Ok(text)
    }

    async fn run(
        &self,
        permit: Permit<Plan>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let host = context.git()?;
        let was_approved = permit.was_approved();
        let Plan {
            forge,
            name,
            pull,
            edit,
            comment,
        } = permit.into_plan();
        let api = ForgeApi {
            host: &host,
            forge: &forge,
            name: &name,
        };
        let number = pull.number;
        if was_approved && edit.body.is_some() && api.details(number).await?.body != pull.body {
            return Err(Reason::StaleFile
                .because(
                    "someone changed the description while the call waited, so nothing was done",
                )
                .hint("read the pull request, and make the call again"));
        }
        let mut done = Vec::new();
        if !edit.is_empty() {
            api.edit(number, &edit).await?;
            done.push("edited");
            output.push(&format!("Edited pull request {number}.\n"));
        }
        if let Some(comment) = &comment {
            api.comment(number, comment).await?;
            done.push("commented");
            output.push(&format!("Commented on pull request {number}.\n"));
        }
        if done.is_empty() {
            done.push("unchanged");
            output.push(&format!("Pull request {number} already has that text.\n"));
        }
        output.push(&pull.url);
        let data = json!({"number": number, "url": pull.url, "edited": !edit.is_empty(), "commented": comment.is_some()});
        Ok(ToolOutcome::new(done.join(" and "), data))
    }
}
