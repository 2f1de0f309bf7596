//! Edits a pull request, and comments on it.

use reqwest::Method;
use sandboxctl_config::ForgeKind;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::json;

use super::ForgeApi;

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

    /// Whether the latest comment has this text, as it does when a call is repeated.
    pub async fn ends_with_comment(&self, number: u64, body: &str) -> Result<bool> {
        let comments = self.general_comments(number).await?;
        let normalized = |text: &str| text.trim().replace("\r\n", "\n");
        Ok(comments
            .last()
            .is_some_and(|last| normalized(&last.body) == normalized(body)))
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
            .hint("make the call again: it asks the forge first, and does nothing twice"),
        Reason::Rejected | Reason::NotFound => {
            failure.hint("check the text, and that the pull request is not locked")
        }
        _ => failure,
    }
}
