//! Pull requests on GitHub and Gitea, and merge requests on GitLab.

use reqwest::{Method, Response, StatusCode, Url, header};
use sandboxctl_config::ForgeKind;
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, sensitive},
    stamp,
};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{Forge, GitHost, RefName, RepoName, forge::below, quarantine::holds_secret};

const MAX_ANSWER: usize = 16 << 20;
const MAX_PAGES: u32 = 100;

pub struct Proposal {
    pub head: RefName,
    /// Whose fork the head is in, if it is in one.
    pub fork: Option<String>,
    pub base: RefName,
    pub title: String,
    pub body: String,
    pub draft: bool,
}

pub struct PullRequest {
    pub number: u64,
    pub url: String,
    /// It was open already.
    pub existing: bool,
}

/// The API of one repository.
pub struct Api<'a> {
    pub host: &'a GitHost,
    pub forge: &'a Forge,
    pub name: &'a RepoName,
}

impl Proposal {
    pub fn qualified_head(&self) -> String {
        self.fork.as_ref().map_or_else(
            || self.head.to_string(),
            |owner| format!("{owner}:{}", self.head),
        )
    }
}

impl Api<'_> {
    pub async fn default_branch(&self) -> Result<RefName> {
        let branch = self.get(self.url(&[])).await?["default_branch"]
            .as_str()
            .and_then(|branch| RefName::branch(branch).ok());
        branch.ok_or_else(|| {
            Reason::NotFound
                .because(format!("{} has no default branch", self.name))
                .hint("push one first, or give base")
        })
    }

    /// What can be refused before anyone is asked.
    pub fn check(&self, proposal: &Proposal) -> Result<()> {
        let redactor = self.host.secrets.redactor();
        if [
            &proposal.title,
            &proposal.body,
            &proposal.qualified_head(),
            proposal.base.as_str(),
        ]
        .iter()
        .any(|text| redactor.finds(text.as_bytes()))
        {
            return Err(
                holds_secret("the pull request").hint("take it out of the title and the body")
            );
        }
        if proposal.fork.is_some() && self.forge.kind == ForgeKind::GitLab {
            return Err(Reason::InvalidInput
                .because("on GitLab the head must be a branch of the same project")
                .hint("push it there"));
        }
        // GitLab would obey such a line with the operator's rights, and `/merge` is one.
        let is_action = |line: &str| {
            line.strip_prefix('/')
                .and_then(|rest| rest.split_whitespace().next())
                .is_some_and(|word| word.chars().all(|c| c.is_ascii_alphabetic() || c == '_'))
        };
        if self.forge.kind == ForgeKind::GitLab
            && proposal.body.replace('\r', "").lines().any(is_action)
        {
            return Err(Reason::InvalidInput
                .because("a line of the body starts like a GitLab quick action")
                .hint("put it in backticks"));
        }
        if proposal.fork.is_none() && proposal.head == proposal.base {
            return Err(Reason::InvalidInput
                .because(format!("head and base are both {}", proposal.base))
                .hint("push the change to a branch of its own"));
        }
        Ok(())
    }

    /// Returns the one that is open for these branches, if there is one.
    pub async fn open(&self, proposal: &Proposal) -> Result<PullRequest> {
        let Proposal {
            base,
            title,
            body,
            draft,
            ..
        } = proposal;
        let (head, base, marked) = (proposal.qualified_head(), base.as_str(), |mark: &str| {
            if *draft {
                format!("{mark} {title}")
            } else {
                title.clone()
            }
        });
        let fields = match self.forge.kind {
            ForgeKind::GitHub => {
                json!({"head": head, "base": base, "title": title, "body": body, "draft": draft})
            }
            ForgeKind::Gitea => {
                json!({"head": head, "base": base, "title": marked("WIP:"), "body": body})
            }
            ForgeKind::GitLab => {
                json!({"source_branch": head, "target_branch": base, "title": marked("Draft:"), "description": body})
            }
        };
        // Gitea would open an empty one. Whatever else is wrong, its answer to the request itself says best.
        if self.forge.kind == ForgeKind::Gitea {
            let range = format!("{base}...{head}");
            let compared = self
                .get(
                    self.url(
                        &["compare"]
                            .into_iter()
                            .chain(range.split('/'))
                            .collect::<Vec<_>>(),
                    ),
                )
                .await;
            if compared.is_ok_and(|compared| compared["total_commits"] == 0) {
                return Err(Reason::Rejected
                    .because(format!("there are no commits between {base} and {head}"))
                    .hint("commit and push first"));
            }
        }
        let request = self
            .request(Method::POST, self.list())?
            .header(header::CONTENT_TYPE, "application/json")
            .body(fields.to_string());
        let created = async { self.read(&answer(net::send(request).await?).await?, false) };
        let failure = match created.await {
            Err(failure) if matches!(failure.reason, Reason::Rejected | Reason::Unavailable) => {
                failure
            }
            other => return other,
        };
        match self.find(proposal).await {
            Ok(Some(open)) => Ok(open),
            Err(_) if failure.reason == Reason::Unavailable => Err(Reason::OutcomeUnknown
                .because(format!(
                    "the pull request may or may not have been opened: {}",
                    failure.message
                ))
                .hint("call again: one that is open is returned, and none is opened twice")),
            _ => Err(failure),
        }
    }

    async fn find(&self, proposal: &Proposal) -> Result<Option<PullRequest>> {
        let (head, base, owner) = (
            proposal.head.as_str(),
            proposal.base.as_str(),
            proposal.fork.as_deref().unwrap_or(self.name.owner()),
        );
        for page in 1..=MAX_PAGES {
            let (mut url, qualified, page) =
                (self.list(), format!("{owner}:{head}"), page.to_string());
            url.query_pairs_mut().extend_pairs(match self.forge.kind {
                ForgeKind::GitHub => vec![("state", "open"), ("head", &qualified), ("base", base)],
                ForgeKind::GitLab => vec![
                    ("state", "opened"),
                    ("source_branch", head),
                    ("target_branch", base),
                ],
                // It cannot filter by head.
                ForgeKind::Gitea => vec![
                    ("state", "open"),
                    ("base_branch", base),
                    ("limit", "50"),
                    ("page", &page),
                ],
            });
            let listed = self.get(url).await?;
            let listed = listed.as_array().map_or(&[][..], Vec::as_slice);
            let is_it = |open: &&Value| match self.forge.kind {
                ForgeKind::GitHub => true,
                ForgeKind::GitLab => open["source_project_id"] == open["target_project_id"],
                ForgeKind::Gitea => {
                    let from = open["head"]["repo"]["owner"]["login"]
                        .as_str()
                        .unwrap_or_default();
                    open["head"]["ref"] == head
                        && open["base"]["ref"] == base
                        && from.eq_ignore_ascii_case(owner)
                }
            };
            let found = listed.iter().find(is_it);
            if found.is_some() || listed.is_empty() || self.forge.kind != ForgeKind::Gitea {
                return found.map(|open| self.read(open, true)).transpose();
            }
        }
        Ok(None)
    }

    fn read(&self, described: &Value, existing: bool) -> Result<PullRequest> {
        let (number, url) = if self.forge.kind == ForgeKind::GitLab {
            ("iid", "web_url")
        } else {
            ("number", "html_url")
        };
        let read = described[number].as_u64().zip(described[url].as_str());
        let (number, url) = read.ok_or_else(|| {
            Reason::Unavailable
                .because("the forge's answer is not a pull request")
                .hint("check forge and api_url")
        })?;
        Ok(PullRequest {
            number,
            url: url.to_owned(),
            existing,
        })
    }

    fn list(&self) -> Url {
        self.url(&[if self.forge.kind == ForgeKind::GitLab {
            "merge_requests"
        } else {
            "pulls"
        }])
    }

    fn url(&self, rest: &[&str]) -> Url {
        let own = match self.forge.kind {
            ForgeKind::GitLab => below(&self.forge.api, ["projects", self.name.as_str()]),
            _ => below(
                &self.forge.api,
                ["repos"].into_iter().chain(self.name.as_str().split('/')),
            ),
        };
        below(&own, rest.iter().copied())
    }

    async fn get(&self, url: Url) -> Result<Value> {
        answer(net::send(self.request(Method::GET, url)?).await?).await
    }

    fn request(&self, method: Method, url: Url) -> Result<reqwest::RequestBuilder> {
        let mut request =
            self.host
                .net
                .request(method, url, &Guard::TRUSTING, Encoding::Decoded)?;
        if let Some(token) = self.forge.token(&self.host.secrets)? {
            request = match self.forge.kind {
                ForgeKind::GitLab => {
                    request.header("PRIVATE-TOKEN", sensitive(token.expose_secret())?)
                }
                _ => request.header(
                    header::AUTHORIZATION,
                    sensitive(&format!("Bearer {}", token.expose_secret()))?,
                ),
            };
        }
        Ok(match self.forge.kind {
            ForgeKind::GitHub => request
                .header(header::ACCEPT, "application/vnd.github+json")
                .header("X-GitHub-Api-Version", "2022-11-28"),
            _ => request.header(header::ACCEPT, "application/json"),
        })
    }
}

async fn answer(response: Response) -> Result<Value> {
    if !response.status().is_success() {
        return Err(refusal(response).await);
    }
    serde_json::from_slice(&net::body(response, MAX_ANSWER).await?).map_err(|_| {
        Reason::Unavailable
            .because("the forge's answer is not JSON")
            .hint("check forge and api_url in the profile")
    })
}

/// A forge's refusal, in its own words.
pub(super) async fn refusal(response: Response) -> Failure {
    let (status, headers) = (response.status(), response.headers().clone());
    let body = net::body(response, 64 << 10).await.unwrap_or_default();
    let mut words = Vec::new();
    match serde_json::from_slice::<Value>(&body) {
        Ok(json) => ["message", "errors", "error", "error_description"]
            .iter()
            .for_each(|key| gather(&json[key], &mut words)),
        // A page of HTML says no more than its status does.
        Err(_) => words.extend(
            Some(String::from_utf8_lossy(&body).trim().to_owned())
                .filter(|text| !text.is_empty() && !text.starts_with('<')),
        ),
    }
    let words = words.join("; ");
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<i64>().ok();
    let exhausted = number("x-ratelimit-remaining") == Some(0);
    let throttled =
        exhausted || number("retry-after").is_some() || words.to_lowercase().contains("rate limit");
    let wait = number("retry-after").or(number("x-ratelimit-reset")
        .filter(|_| exhausted)
        .map(|reset| reset.saturating_sub(stamp::now_ms() / 1000)));
    let (reason, hint) = match status {
        _ if status == StatusCode::TOO_MANY_REQUESTS
            || (status == StatusCode::FORBIDDEN && throttled) =>
        {
            (
                Reason::RateLimited,
                format!("try again in {} seconds", wait.unwrap_or(60).max(1)),
            )
        }
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => (
            Reason::Unauthorized,
            "the operator must check that the profile's credential is valid and has this right"
                .into(),
        ),
        StatusCode::NOT_FOUND => (
            Reason::NotFound,
            "check the repository's name, and that the head has been pushed and the base exists"
                .into(),
        ),
        _ if status.is_redirection() => (
            Reason::NotFound,
            "a redirect is never followed; use the repository's current name".into(),
        ),
        _ if status.is_client_error() => (
            Reason::Rejected,
            "check that the branch has been pushed, and differs from its base".into(),
        ),
        _ => (Reason::Unavailable, "try again".into()),
    };
    reason
        .because(format!(
            "the forge answered {status}{}{words}",
            if words.is_empty() { "" } else { ": " }
        ))
        .hint(hint)
}

/// Forges put their words in a string, a list or an object.
fn gather(value: &Value, words: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::String(text) => words.push(text.clone()),
        Value::Array(items) => items.iter().for_each(|item| gather(item, words)),
        Value::Object(fields) if fields.get("message").is_some_and(Value::is_string) => {
            gather(&fields["message"], words)
        }
        other => words.push(other.to_string()),
    }
}
