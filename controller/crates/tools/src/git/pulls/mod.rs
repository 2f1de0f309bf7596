//! Pull requests on GitHub and Gitea, and merge requests on GitLab.
//!
//! This file opens them, and makes the requests. The modules read their discussion and their checks, and change them.

mod checks;
mod discussion;
mod update;

use reqwest::{Method, RequestBuilder, Url, header};
use sandboxctl_config::ForgeKind;
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, sensitive},
};
use sandboxd_proto::{Reason, Result};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

pub use self::{
    checks::{Check, CheckState},
    discussion::{Comment, Details},
    update::Edit,
};
use super::{
    Forge, GitHost, RefName, RepoName, forge::append_path, forge_error::check_status,
    quarantine::secret_found,
};

const MAX_RESPONSE_BYTES: usize = 16 << 20;
const MAX_PAGES: u32 = 100;
/// Gitea's default limit.
const PAGE_SIZE: usize = 50;
const MAX_LISTED: usize = 1000;

/// A pull request that is yet to be opened.
pub struct NewPullRequest {
    pub head: RefName,
    /// The owner of the fork that holds `head`, if `head` is in a fork.
    pub fork: Option<String>,
    pub base: RefName,
    pub title: String,
    pub body: String,
    pub draft: bool,
}

pub struct PullRequest {
    pub number: u64,
    pub url: String,
    /// Whether the pull request was already open.
    pub existing: bool,
}

/// A client for the forge's REST API, for one repository.
pub struct ForgeApi<'a> {
    pub host: &'a GitHost,
    pub forge: &'a Forge,
    pub name: &'a RepoName,
}

impl NewPullRequest {
    /// Returns `OWNER:BRANCH` for a head in a fork, and otherwise `BRANCH`.
    pub fn qualified_head(&self) -> String {
        match &self.fork {
            Some(owner) => format!("{owner}:{}", self.head),
            None => self.head.to_string(),
        }
    }

    /// Gitea and GitLab mark a draft with a prefix in its title.
    fn title_with_draft_prefix(&self, prefix: &str) -> String {
        if self.draft {
            format!("{prefix} {}", self.title)
        } else {
            self.title.clone()
        }
    }

    fn request_body(&self, kind: ForgeKind) -> Value {
        let Self {
            title, body, draft, ..
        } = self;
        let head = self.qualified_head();
        let base = self.base.as_str();
        match kind {
            ForgeKind::GitHub => {
                let mut request = json!({"head": head, "base": base, "title": title, "body": body, "draft": draft});
                // The default is true, which GitHub refuses unless the token's user owns the fork.
                if self.fork.is_some() {
                    request["maintainer_can_modify"] = false.into();
                }
                request
            }
            ForgeKind::Gitea => {
                let title = self.title_with_draft_prefix("WIP:");
                json!({"head": head, "base": base, "title": title, "body": body})
            }
            ForgeKind::GitLab => {
                let title = self.title_with_draft_prefix("Draft:");
                json!({"source_branch": head, "target_branch": base, "title": title, "description": body})
            }
        }
    }
}

impl ForgeApi<'_> {
    pub async fn default_branch(&self) -> Result<RefName> {
        let repo = self.get(self.repo_url()).await?;
        if let Some(branch) = repo["default_branch"].as_str()
            && let Ok(branch) = RefName::branch(branch)
        {
            return Ok(branch);
        }
        Err(Reason::NotFound
            .because(format!("{} has no default branch", self.name))
            .hint("push one first, or give base"))
    }

    /// Makes the checks that need no request, so that nobody is asked to approve an invalid pull request.
    pub fn check(&self, proposal: &NewPullRequest) -> Result<()> {
        for text in [
            &proposal.title,
            &proposal.qualified_head(),
            proposal.base.as_str(),
        ] {
            self.refuse_secrets(text)?;
        }
        self.check_markdown(&proposal.body)?;
        if self.forge.kind == ForgeKind::GitLab && proposal.fork.is_some() {
            return Err(Reason::InvalidInput
                .because("on GitLab the head must be a branch of the same project")
                .hint("push it there"));
        }
        if proposal.fork.is_none() && proposal.head == proposal.base {
            return Err(Reason::InvalidInput
                .because(format!("head and base are both {}", proposal.base))
                .hint("push the change to a branch of its own"));
        }
        Ok(())
    }

    pub fn refuse_secrets(&self, text: &str) -> Result<()> {
        if self.host.secrets.redactor().finds(text.as_bytes()) {
            return Err(secret_found("the pull request").hint("take it out of the text"));
        }
        Ok(())
    }

    /// Checks a description or a comment.
    pub fn check_markdown(&self, text: &str) -> Result<()> {
        self.refuse_secrets(text)?;
        // GitLab would run a quick action, such as `/merge`, with the operator's permissions.
        if self.forge.kind == ForgeKind::GitLab
            && text.replace('\r', "").lines().any(is_quick_action)
        {
            return Err(Reason::InvalidInput
                .because("a line of the text starts like a GitLab quick action")
                .hint("put it in backticks"));
        }
        Ok(())
    }

    /// Opens a pull request, or returns the one that is already open for the same branches.
    pub async fn open(&self, proposal: &NewPullRequest) -> Result<PullRequest> {
        if self.forge.kind == ForgeKind::Gitea {
            self.check_has_commits(proposal).await?;
        }
        let body = proposal.request_body(self.forge.kind);
        let response = self.send(Method::POST, self.pulls_url(), &body).await;
        let failure = match response.and_then(|created| self.parse_pull_request(&created, false)) {
            Ok(created) => return Ok(created),
            Err(failure) => failure,
        };
        // `Rejected` may mean that one is already open, and `Unavailable` that only the response was lost.
        if !matches!(failure.reason, Reason::Rejected | Reason::Unavailable) {
            return Err(failure);
        }
        match self.find_open(proposal).await {
            Ok(Some(existing)) => Ok(existing),
            Err(_) if failure.reason == Reason::Unavailable => Err(Reason::OutcomeUnknown
                .because(format!(
                    "the pull request may or may not have been opened: {}",
                    failure.message
                ))
                .hint("call again: one that is open is returned, and none is opened twice")),
            _ => Err(failure),
        }
    }

    /// Gitea would open a pull request with no commits. If the comparison itself fails, the check passes, since the
    /// request to open the pull request gets a better error.
    async fn check_has_commits(&self, proposal: &NewPullRequest) -> Result<()> {
        let base = &proposal.base;
        let head = proposal.qualified_head();
        let path = format!("compare/{base}...{head}");
        let url = append_path(&self.repo_url(), path.split('/'));
        if let Ok(comparison) = self.get(url).await
            && comparison["total_commits"] == 0
        {
            return Err(Reason::Rejected
                .because(format!("there are no commits between {base} and {head}"))
                .hint("commit and push first"));
        }
        Ok(())
    }

    pub async fn find_open(&self, proposal: &NewPullRequest) -> Result<Option<PullRequest>> {
        for page in 1..=MAX_PAGES {
            let response = self.get(self.search_url(proposal, page)).await?;
            let candidates = response.as_array().map_or(&[][..], Vec::as_slice);
            for candidate in candidates {
                if self.has_same_branches(candidate, proposal) {
                    return Ok(Some(self.parse_pull_request(candidate, true)?));
                }
            }
            // Only Gitea needs more than one page, because it cannot filter by head.
            if candidates.is_empty() || self.forge.kind != ForgeKind::Gitea {
                break;
            }
        }
        Ok(None)
    }

    fn search_url(&self, proposal: &NewPullRequest, page: u32) -> Url {
        let head = proposal.head.as_str();
        let base = proposal.base.as_str();
        let qualified_head = format!("{}:{head}", self.head_owner(proposal));
        let page = page.to_string();
        let query = match self.forge.kind {
            ForgeKind::GitHub => vec![("state", "open"), ("head", &qualified_head), ("base", base)],
            ForgeKind::GitLab => vec![
                ("state", "opened"),
                ("source_branch", head),
                ("target_branch", base),
            ],
            ForgeKind::Gitea => vec![
                ("state", "open"),
                ("base_branch", base),
                ("limit", "50"),
                ("page", &page),
            ],
        };
        let mut url = self.pulls_url();
        url.query_pairs_mut().extend_pairs(query);
        url
    }

    /// Checks what the filters of [`Self::search_url`] cannot express.
    fn has_same_branches(&self, candidate: &Value, proposal: &NewPullRequest) -> bool {
        match self.forge.kind {
            ForgeKind::GitHub => true,
            ForgeKind::GitLab => candidate["source_project_id"] == candidate["target_project_id"],
            ForgeKind::Gitea => {
                let head = &candidate["head"];
                let owner = head["repo"]["owner"]["login"].as_str().unwrap_or_default();
                head["ref"] == proposal.head.as_str()
                    && candidate["base"]["ref"] == proposal.base.as_str()
                    && owner.eq_ignore_ascii_case(self.head_owner(proposal))
            }
        }
    }

    fn head_owner<'a>(&'a self, proposal: &'a NewPullRequest) -> &'a str {
        proposal.fork.as_deref().unwrap_or(self.name.owner())
    }

    fn parse_pull_request(&self, json: &Value, existing: bool) -> Result<PullRequest> {
        let (number_key, url_key) = match self.forge.kind {
            ForgeKind::GitLab => ("iid", "web_url"),
            ForgeKind::GitHub | ForgeKind::Gitea => ("number", "html_url"),
        };
        if let Some(number) = json[number_key].as_u64()
            && let Some(url) = json[url_key].as_str()
        {
            return Ok(PullRequest {
                number,
                url: url.to_owned(),
                existing,
            });
        }
        Err(Reason::Unavailable
            .because("the forge's answer is not a pull request")
            .hint("check forge and api_url"))
    }

    fn repo_url(&self) -> Url {
        let name = self.name.as_str();
        match self.forge.kind {
            // GitLab takes the whole name as one percent-encoded segment.
            ForgeKind::GitLab => append_path(&self.forge.api, ["projects", name]),
            ForgeKind::GitHub | ForgeKind::Gitea => {
                append_path(&self.forge.api, format!("repos/{name}").split('/'))
            }
        }
    }

    fn pulls_url(&self) -> Url {
        let collection = match self.forge.kind {
            ForgeKind::GitLab => "merge_requests",
            ForgeKind::GitHub | ForgeKind::Gitea => "pulls",
        };
        append_path(&self.repo_url(), [collection])
    }

    async fn get(&self, url: Url) -> Result<Value> {
        send_for_json(self.request(Method::GET, url)?).await
    }

    /// A URL below the repository's. `path` has no text of a model's or of the forge's, except for numbers and commit IDs.
    fn url(&self, path: &str) -> Url {
        append_path(&self.repo_url(), path.split('/'))
    }

    /// The URL of a pull request, followed by `rest`.
    fn pull_url(&self, number: u64, rest: &[&str]) -> Url {
        let number = number.to_string();
        append_path(
            &self.pulls_url(),
            [number.as_str()].into_iter().chain(rest.iter().copied()),
        )
    }

    /// Reads the pages of a list, which is the response itself or its field `key`.
    async fn list(&self, url: Url, key: Option<&str>) -> Result<Vec<Value>> {
        let size_parameter = if self.forge.kind == ForgeKind::Gitea {
            "limit"
        } else {
            "per_page"
        };
        let mut items = Vec::new();
        for page in 1..=MAX_LISTED / PAGE_SIZE {
            let mut url = url.clone();
            url.query_pairs_mut()
                .append_pair(size_parameter, &PAGE_SIZE.to_string())
                .append_pair("page", &page.to_string());
            let response = self.get(url).await?;
            let list = key
                .map_or(&response, |key| &response[key])
                .as_array()
                .cloned()
                .unwrap_or_default();
            // Some of Gitea's lists have no pages, and come whole each time.
            if !list.is_empty() && list.first() == items.first() {
                return Ok(items);
            }
            let is_last = list.len() < PAGE_SIZE;
            items.extend(list);
            if is_last {
                return Ok(items);
            }
        }
        Err(Reason::LimitExceeded.because(format!("there are {MAX_LISTED} or more")))
    }

    async fn send(&self, method: Method, url: Url, body: &Value) -> Result<Value> {
        let request = self
            .request(method, url)?
            .header(header::CONTENT_TYPE, "application/json");
        send_for_json(request.body(body.to_string())).await
    }

    /// Builds a request that carries the token, so `url` must be below the forge's API URL.
    fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        let net = &self.host.net;
        let mut request = net.request(method, url, &Guard::TRUSTING, Encoding::Decoded)?;
        if let Some(token) = self.forge.token(&self.host.secrets)? {
            let token = token.expose_secret();
            request = match self.forge.kind {
                ForgeKind::GitLab => request.header("PRIVATE-TOKEN", sensitive(token)?),
                ForgeKind::GitHub | ForgeKind::Gitea => request.header(
                    header::AUTHORIZATION,
                    sensitive(&format!("Bearer {token}"))?,
                ),
            };
        }
        Ok(match self.forge.kind {
            ForgeKind::GitHub => request
                .header(header::ACCEPT, "application/vnd.github+json")
                .header("X-GitHub-Api-Version", "2022-11-28"),
            ForgeKind::GitLab | ForgeKind::Gitea => {
                request.header(header::ACCEPT, "application/json")
            }
        })
    }
}

/// A field that is missing or is no string counts as empty.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Whether `line` starts with a slash and a word, as GitLab's quick actions do.
fn is_quick_action(line: &str) -> bool {
    let Some(rest) = line.strip_prefix('/') else {
        return false;
    };
    let Some(word) = rest.split_whitespace().next() else {
        return false;
    };
    word.chars().all(|c| c.is_ascii_alphabetic() || c == '_')
}

async fn send_for_json(request: RequestBuilder) -> Result<Value> {
    let response = check_status(net::send(request).await?).await?;
    let body = net::body(response, MAX_RESPONSE_BYTES).await?;
    serde_json::from_slice(&body).map_err(|_| {
        Reason::Unavailable
            .because("the forge's answer is not JSON")
            .hint("check forge and api_url in the profile")
    })
}
