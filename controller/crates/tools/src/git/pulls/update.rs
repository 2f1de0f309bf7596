//! Edits a pull request, and comments on it.

use reqwest::Method;
use sandboxctl_config::ForgeKind;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::json;

use super::{Details, ForgeApi, append_path};

/// The fields to replace.
pub struct Edit {
    pub title: Option<String>,
    pub body: Option<String>,
}

impl Edit {
    pub fn is_empty(&self) -> bool {
        self.title.is_none() && self.body.is_none()
    }
}

impl ForgeApi<'_> {
    pub async fn edit(&self, number: u64, edit: &Edit) -> Result<()> {
        let (method, body_key) = match self.forge.kind {
            ForgeKind::GitLab => (Method::PUT, "description"),
            ForgeKind::GitHub | ForgeKind::Gitea => (Method::PATCH, "body"),
        };
        let mut fields = json!({});
        for (key, value) in [("title", &edit.title), (body_key, &edit.body)] {
            if let Some(value) = value {
                fields[key] = value.as_str().into();
            }
        }
        self.send(method, self.pull_url(number, &[]), &fields)
            .await
            .map_err(explain)?;
        Ok(())
    }

    /// Whether the latest comment is the token's own and has this text, as when a call is repeated.
    pub async fn ends_with_comment(&self, number: u64, body: &str) -> Result<bool> {
        let comments = self.general_comments(number).await?;
        let normalized = |text: &str| text.trim().replace("\r\n", "\n");
        let Some(last) = comments
            .last()
            .filter(|last| normalized(&last.body) == normalized(body))
        else {
            return Ok(false);
        };
        // Some tokens may not ask whose they are. A comment twice is then better than none.
        let user = self.get(append_path(&self.forge.api, ["user"])).await;
        Ok(user.is_ok_and(|user| user["login"] == last.author || user["username"] == last.author))
    }

    /// Gitea and GitLab would take a new title without the draft's prefix to mean that it is ready.
    pub fn keep_draft_prefix(&self, pull: &Details, title: &str) -> String {
        let prefix = match self.forge.kind {
            ForgeKind::Gitea if pull.is_draft => "WIP:",
            ForgeKind::GitLab if pull.is_draft => "Draft:",
            _ => return title.into(),
        };
        format!("{prefix} {}", title.trim_start_matches(prefix).trim_start())
    }

    pub async fn comment(&self, number: u64, body: &str) -> Result<()> {
        let url = match self.forge.kind {
            ForgeKind::GitLab => self.pull_url(number, &["notes"]),
            ForgeKind::GitHub | ForgeKind::Gitea => self.url(&format!("issues/{number}/comments")),
        };
        self.send(Method::POST, url, &json!({"body": body}))
            .await
            .map_err(explain)?;
        Ok(())
    }
}

fn explain(failure: Failure) -> Failure {
    match failure.reason {
        Reason::Unavailable => Reason::OutcomeUnknown
            .because(format!(
                "the change may or may not have arrived: {}",
                failure.message
            ))
            .hint("read the pull request before you make the call again"),
        Reason::Rejected | Reason::NotFound => {
            failure.hint("check the text, and that the pull request is not locked")
        }
        _ => failure,
    }
}
