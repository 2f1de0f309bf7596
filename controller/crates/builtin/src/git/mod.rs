//! The tools of the `git` option. The host talks to the forge, and the sandbox never sees the credential.

mod clone;
mod fetch;
mod pull_request;
mod push;
mod read_pull_request;
mod transfer;
mod update_pull_request;

use std::time::Duration;

use sandboxctl_config::GitSettings;
use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Effect, Intent, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{Forge, RefName, RepoName, deliver::find_remote},
    tool::Context,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{SurveyRequest, SurveyResponse},
};

pub(crate) use self::{
    clone::GitClone, fetch::GitFetch, pull_request::OpenPullRequest, push::GitPush,
    read_pull_request::ReadPullRequest, update_pull_request::UpdatePullRequest,
};

/// The time limit for a clone, a fetch or a push. A large repository may need all of it.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3600);

fn settings(spec: &Spec) -> Result<&GitSettings> {
    spec.tools
        .git
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile has no git option"))
}

/// Checks that the forge is configured, and that its token is available.
fn check_credentials(spec: &Spec, secrets: &Secrets) -> Result<()> {
    let forge = Forge::new(settings(spec)?)?;
    forge.token(secrets)?;
    Ok(())
}

/// Returns the forge and the repository's validated name. Fails unless the profile allows the repository.
fn resolve_repo(repo: &str, spec: &Spec) -> Result<(Forge, RepoName)> {
    let forge = Forge::new(settings(spec)?)?;
    let name = forge.repository(repo)?;
    Ok((forge, name))
}

fn intent(name: &RepoName, branch: Option<&RefName>, summary: String) -> Intent {
    Intent {
        effect: Effect::Remote,
        subject: Subject::Repository(name.to_string(), branch.map(ToString::to_string)),
        summary,
    }
}

/// Inspects the sandbox's clone at `path`. The default is the directory named after the repository or, if that is
/// missing, the working directory, provided that it is a clone of the same repository.
async fn find_clone(
    path: Option<String>,
    forge: &Forge,
    name: &RepoName,
    context: &Context,
) -> Result<SurveyResponse> {
    if let Some(path) = path {
        return survey(path, context).await;
    }
    let not_found = match survey(name.short().to_owned(), context).await {
        Err(failure) if failure.reason == Reason::NotFound => failure,
        other => return other,
    };
    match survey(".".into(), context).await {
        Ok(clone) if find_remote(&clone, forge, name).is_some() => Ok(clone),
        _ => Err(not_found),
    }
}

async fn survey(path: String, context: &Context) -> Result<SurveyResponse> {
    let daemon = context.daemon().await?;
    let request = SurveyRequest { path: Some(path) };
    Ok(daemon.repos().survey(request).await?.into_inner())
}
