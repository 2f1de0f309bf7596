//! Reads a pull request, with its reviews and comments, in the same form for every forge.

use sandboxctl_config::ForgeKind;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

use super::{ForgeApi, text};
use crate::git::ObjectId;

/// Gitea needs a request for the comments of each review.
const MAX_REVIEWS_WITH_COMMENTS: usize = 100;

pub struct Details {
    pub number: u64,
    pub url: String,
    pub title: String,
    pub body: String,
    pub author: String,
    /// `open`, `merged` or `closed`.
    pub state: &'static str,
    pub is_draft: bool,
    pub head: String,
    pub base: String,
    pub head_commit: Option<ObjectId>,
    pub has_conflicts: bool,
    /// On GitLab, the latest pipeline.
    pub(super) pipeline: Option<u64>,
}

/// A review or a comment.
pub struct Comment {
    pub author: String,
    /// `commented`, `approved`, `requested changes` or `dismissed review`.
    pub kind: &'static str,
    /// As the forge gives it, in RFC 3339. Empty if unknown.
    pub time: String,
    /// The file that the comment is about.
    pub path: Option<String>,
    pub line: Option<u64>,
    pub is_resolved: bool,
    pub body: String,
}

impl ForgeApi<'_> {
    pub async fn details(&self, number: u64) -> Result<Details> {
        let json = self
            .get(self.pull_url(number, &[]))
            .await
            .map_err(|failure| match failure.reason {
                Reason::NotFound => {
                    failure.hint("check the repository's name and the pull request's number")
                }
                _ => failure,
            })?;
        let identity = self.parse_pull_request(&json, true)?;
        let state = match json["state"].as_str() {
            Some("open" | "opened") => "open",
            _ if json["merged"] == true || json["state"] == "merged" => "merged",
            _ => "closed",
        };
        let either = |github: &Value, gitlab: &Value| {
            text(if self.forge.kind == ForgeKind::GitLab {
                gitlab
            } else {
                github
            })
        };
        Ok(Details {
            number: identity.number,
            url: identity.url,
            title: text(&json["title"]),
            body: either(&json["body"], &json["description"]),
            author: either(&json["user"]["login"], &json["author"]["username"]),
            state,
            is_draft: json["draft"] == true,
            head: either(&json["head"]["ref"], &json["source_branch"]),
            base: either(&json["base"]["ref"], &json["target_branch"]),
            head_commit: ObjectId::new(&either(&json["head"]["sha"], &json["sha"])),
            // Gitea never calls a draft mergeable.
            has_conflicts: state == "open"
                && (json["has_conflicts"] == true
                    || (json["mergeable"] == false && json["draft"] != true)),
            pipeline: json["head_pipeline"]["id"].as_u64(),
        })
    }

    /// The reviews and all comments, oldest first. A part that cannot be read is added to `problems`.
    pub async fn discussion(
        &self,
        number: u64,
        problems: &mut Vec<(&'static str, Failure)>,
    ) -> Vec<Comment> {
        let (general, reviews) = tokio::join!(self.general_comments(number), self.reviews(number));
        let mut comments = Vec::new();
        for (part, result) in [("comments", general), ("reviews", reviews)] {
            match result {
                Ok(found) => comments.extend(found),
                Err(failure) => problems.push((part, failure)),
            }
        }
        comments.sort_by_cached_key(|comment| {
            (
                comment.time.is_empty(),
                comment.time.parse::<jiff::Timestamp>().ok(),
            )
        });
        comments
    }

    /// The comments that belong to no review. On GitLab, that is all of them.
    pub(super) async fn general_comments(&self, number: u64) -> Result<Vec<Comment>> {
        if self.forge.kind != ForgeKind::GitLab {
            let comments = self
                .list(self.url(&format!("issues/{number}/comments")), None)
                .await?;
            return Ok(comments.iter().map(github_comment).collect());
        }
        let mut url = self.pull_url(number, &["notes"]);
        url.set_query(Some("order_by=created_at&sort=asc"));
        let notes = self.list(url, None).await?;
        Ok(notes
            .iter()
            .filter(|note| note["system"] != true)
            .map(gitlab_note)
            .collect())
    }

    /// The verdicts, with the comments on lines.
    async fn reviews(&self, number: u64) -> Result<Vec<Comment>> {
        if self.forge.kind == ForgeKind::GitLab {
            return self.gitlab_reviews(number).await;
        }
        let reviews = self.list(self.pull_url(number, &["reviews"]), None).await?;
        let mut comments = Vec::from_iter(reviews.iter().filter_map(github_review));
        let mut on_lines = Vec::new();
        if self.forge.kind == ForgeKind::GitHub {
            on_lines = self
                .list(self.pull_url(number, &["comments"]), None)
                .await?;
        }
        let has_comments = |review: &&Value| {
            review["comments_count"].as_u64() > Some(0) && review["state"] != "PENDING"
        };
        for review in reviews
            .iter()
            .filter(has_comments)
            .rev()
            .take(MAX_REVIEWS_WITH_COMMENTS)
        {
            let id = review["id"].as_u64().unwrap_or_default().to_string();
            on_lines.extend(
                self.list(self.pull_url(number, &["reviews", &id, "comments"]), None)
                    .await?,
            );
        }
        comments.extend(on_lines.iter().map(github_comment));
        Ok(comments)
    }

    async fn gitlab_reviews(&self, number: u64) -> Result<Vec<Comment>> {
        let verdict = |entry: &Value, kind| Comment {
            author: text(&entry["user"]["username"]),
            kind,
            ..gitlab_note(&Value::Null)
        };
        let approvals = self.get(self.pull_url(number, &["approvals"])).await?;
        let approvers = approvals["approved_by"].as_array().into_iter().flatten();
        let mut comments = Vec::from_iter(approvers.map(|entry| verdict(entry, "approved")));
        let reviewers = self
            .list(self.pull_url(number, &["reviewers"]), None)
            .await?;
        let objectors = reviewers
            .iter()
            .filter(|entry| entry["state"] == "requested_changes");
        comments.extend(objectors.map(|entry| verdict(entry, "requested changes")));
        Ok(comments)
    }
}

/// Gitea's comments have the same fields, except that it calls a line a position.
fn github_comment(json: &Value) -> Comment {
    let lines =
        ["line", "original_line", "position", "original_position"].map(|key| json[key].as_u64());
    Comment {
        author: text(&json["user"]["login"]),
        kind: "commented",
        time: text(&json["created_at"]),
        path: json["path"].as_str().map(str::to_owned),
        line: lines.into_iter().flatten().find(|line| *line > 0),
        is_resolved: json["resolver"].is_object(),
        body: text(&json["body"]),
    }
}

/// Returns `None` for a review that says nothing itself, or has not been submitted.
fn github_review(json: &Value) -> Option<Comment> {
    let comment = github_comment(json);
    let kind = match json["state"].as_str()? {
        _ if json["dismissed"] == true => "dismissed review",
        "DISMISSED" => "dismissed review",
        "APPROVED" => "approved",
        "CHANGES_REQUESTED" | "REQUEST_CHANGES" => "requested changes",
        "COMMENTED" | "COMMENT" if !comment.body.is_empty() => "commented",
        _ => return None,
    };
    Some(Comment {
        kind,
        time: text(&json["submitted_at"]),
        ..comment
    })
}

fn gitlab_note(json: &Value) -> Comment {
    let position = &json["position"];
    Comment {
        author: text(&json["author"]["username"]),
        kind: "commented",
        time: text(&json["created_at"]),
        path: position["new_path"].as_str().map(str::to_owned),
        line: position["new_line"]
            .as_u64()
            .or(position["old_line"].as_u64()),
        is_resolved: json["resolved"] == true,
        body: text(&json["body"]),
    }
}
