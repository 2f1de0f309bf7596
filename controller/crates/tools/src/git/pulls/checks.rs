//! Reads the checks of a pull request's latest commit, and the logs of their jobs.

use reqwest::{Method, Response, header};
use sandboxctl_config::ForgeKind;
use sandboxctl_host::net::{self, Encoding, Guard};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

use super::{Details, ForgeApi, text};
use crate::{git::forge_error::check_status, tool::TerminalText};

/// How much of the end of a log is kept while it streams in. The result is cut from that, after redaction.
const LOG_WINDOW_BYTES: usize = 256 << 10;
const MAX_LOG_BYTES: usize = 256 << 20;
const MAX_GITEA_RUNS: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CheckState {
    Failed,
    Pending,
    Passed,
    Skipped,
}

pub struct Check {
    pub name: String,
    pub state: CheckState,
    pub description: String,
    /// The job of the forge's own CI, which has a log.
    pub job: Option<u64>,
}

impl CheckState {
    /// Reads the first of these fields that is set. A word that is not known to be harmless counts as a failure.
    fn of(json: &Value, keys: &[&str]) -> Self {
        let word = keys
            .iter()
            .filter_map(|key| json[key].as_str())
            .find(|word| !word.is_empty());
        match word.unwrap_or_default() {
            "success" | "neutral" | "warning" => Self::Passed,
            "skipped" | "manual" => Self::Skipped,
            "created"
            | "in_progress"
            | "pending"
            | "preparing"
            | "queued"
            | "requested"
            | "running"
            | "scheduled"
            | "waiting"
            | "waiting_for_resource" => Self::Pending,
            _ => Self::Failed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Pending => "pending",
            Self::Passed => "passed",
            Self::Skipped => "skipped",
        }
    }
}

impl ForgeApi<'_> {
    /// Failed checks come first. A part that cannot be read is added to `problems`.
    pub async fn checks(
        &self,
        pull: &Details,
        problems: &mut Vec<(&'static str, Failure)>,
    ) -> Vec<Check> {
        let Some(commit) = &pull.head_commit else {
            return Vec::new();
        };
        let (statuses, jobs) = tokio::join!(
            self.statuses(commit.as_str()),
            self.jobs(pull, commit.as_str())
        );
        let mut checks = Vec::new();
        for (part, result) in [("jobs", jobs), ("statuses", statuses)] {
            match result {
                Ok(found) => checks.extend(found),
                // A forge without CI of its own has no list of jobs.
                Err(failure)
                    if part == "jobs"
                        && failure.reason == Reason::NotFound
                        && pull.pipeline.is_none() => {}
                Err(failure) => problems.push((part, failure)),
            }
        }
        // GitLab and Gitea also list their own jobs among the statuses, the latter as "WORKFLOW / JOB (EVENT)".
        let jobs = Vec::from_iter(
            checks
                .iter()
                .filter(|check| check.job.is_some())
                .map(|job| (job.name.clone(), job.state)),
        );
        checks.retain(|check| {
            let repeats = |(name, state): &(String, CheckState)| {
                *state == check.state
                    && (check.name == *name || check.name.contains(&format!(" / {name} (")))
            };
            check.job.is_some() || !jobs.iter().any(repeats)
        });
        checks.sort_by_key(|check| check.state);
        checks
    }

    /// What other services have reported about the commit.
    async fn statuses(&self, commit: &str) -> Result<Vec<Check>> {
        let statuses = match self.forge.kind {
            ForgeKind::GitLab => {
                self.list(
                    self.url(&format!("repository/commits/{commit}/statuses")),
                    None,
                )
                .await?
            }
            _ => {
                self.list(
                    self.url(&format!("commits/{commit}/status")),
                    Some("statuses"),
                )
                .await?
            }
        };
        let checks = statuses.iter().map(|status| Check {
            name: text(status.get("context").unwrap_or(&status["name"])),
            state: CheckState::of(status, &["state", "status"]),
            description: text(&status["description"]),
            job: None,
        });
        Ok(checks.collect())
    }

    async fn jobs(&self, pull: &Details, commit: &str) -> Result<Vec<Check>> {
        let jobs = match (self.forge.kind, pull.pipeline) {
            (ForgeKind::GitHub, _) => {
                self.list(
                    self.url(&format!("commits/{commit}/check-runs")),
                    Some("check_runs"),
                )
                .await?
            }
            (ForgeKind::Gitea, _) => self.gitea_jobs(commit).await?,
            (ForgeKind::GitLab, Some(pipeline)) => {
                self.list(self.url(&format!("pipelines/{pipeline}/jobs")), None)
                    .await?
            }
            (ForgeKind::GitLab, None) => Vec::new(),
        };
        let checks = jobs.iter().map(|job| {
            // On GitHub, any app can add a check run. That of Actions has the ID of its job.
            let has_log =
                self.forge.kind != ForgeKind::GitHub || job["app"]["slug"] == "github-actions";
            let mut description = text(&job["output"]["title"]);
            if job["allow_failure"] == true {
                description = "allowed to fail".into();
            }
            Check {
                name: text(&job["name"]),
                state: CheckState::of(job, &["conclusion", "status"]),
                description,
                job: job["id"].as_u64().filter(|_| has_log),
            }
        });
        Ok(checks.collect())
    }

    async fn gitea_jobs(&self, commit: &str) -> Result<Vec<Value>> {
        let mut url = self.url("actions/runs");
        url.query_pairs_mut().append_pair("head_sha", commit);
        let mut jobs = Vec::new();
        for run in self
            .list(url, Some("workflow_runs"))
            .await?
            .iter()
            .take(MAX_GITEA_RUNS)
        {
            let id = run["id"].as_u64().unwrap_or_default();
            jobs.extend(
                self.list(self.url(&format!("actions/runs/{id}/jobs")), Some("jobs"))
                    .await?,
            );
        }
        Ok(jobs)
    }

    /// The end of a job's log, without terminal escapes.
    pub async fn log_tail(&self, job: u64) -> Result<String> {
        let path = match self.forge.kind {
            ForgeKind::GitLab => format!("jobs/{job}/trace"),
            ForgeKind::GitHub | ForgeKind::Gitea => format!("actions/jobs/{job}/logs"),
        };
        let response = net::send(self.request(Method::GET, self.url(&path))?).await?;
        let mut response = check_status(self.follow_to_storage(response).await?).await?;
        let mut window = Vec::new();
        let mut total = 0;
        while let Some(chunk) = net::next_chunk(&mut response).await? {
            total += chunk.len();
            if total > MAX_LOG_BYTES {
                return Err(Reason::LimitExceeded
                    .because(format!("it is larger than {} MiB", MAX_LOG_BYTES >> 20)));
            }
            window.extend_from_slice(&chunk);
            if window.len() > 2 * LOG_WINDOW_BYTES {
                window.drain(..window.len() - LOG_WINDOW_BYTES);
            }
        }
        let mut log = String::new();
        let mut terminal = TerminalText::default();
        terminal.push(&window, &mut |text| log.push_str(text));
        terminal.finish(&mut |text| log.push_str(text));
        Ok(log)
    }

    /// A forge may redirect to a signed URL of its storage, which gets no token.
    async fn follow_to_storage(&self, response: Response) -> Result<Response> {
        let location = response
            .headers()
            .get(header::LOCATION)
            .and_then(|location| location.to_str().ok());
        let Some(url) = location.and_then(|location| response.url().join(location).ok()) else {
            return Ok(response);
        };
        if url.scheme() != "https" && url.scheme() != self.forge.api.scheme() {
            return Err(Reason::BlockedAddress.because("the forge named an address without HTTPS"));
        }
        // The operator chose the forge, so it may be at a private address. The forge chose any other server.
        let guard = if url.origin() == self.forge.api.origin() {
            &Guard::TRUSTING
        } else {
            &self.host.storage
        };
        net::send(
            self.host
                .net
                .request(Method::GET, url, guard, Encoding::Decoded)?,
        )
        .await
    }
}
