//! The tools of the `git` option. The host talks to the forge, and the sandbox never sees the credential.

mod clone;
mod pull_request;
mod push;

use std::time::Duration;

use sandboxctl_config::GitSettings;
use sandboxctl_host::secrets::Secrets;
use sandboxctl_policy::{Effect, Intent, Subject};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::{
    git::{Forge, RefName, RepoName, deliver::remote_of},
    tool::Context,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{SurveyRequest, SurveyResponse},
};

pub(crate) use self::{
    clone::{GitClone, GitFetch},
    pull_request::OpenPullRequest,
    push::GitPush,
};

/// A large repository may take this long to cross.
const TIMEOUT: Duration = Duration::from_secs(3600);

fn settings(spec: &Spec) -> Result<&GitSettings> {
    spec.tools
        .git
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile has no git option"))
}

fn needs(spec: &Spec, secrets: &Secrets) -> Result<()> {
    Forge::new(settings(spec)?)?.token(secrets).map(drop)
}

/// The forge, and a repository on it that the profile allows.
fn locate(repo: &str, spec: &Spec) -> Result<(Forge, RepoName)> {
    let forge = Forge::new(settings(spec)?)?;
    forge.repository(repo).map(|name| (forge, name))
}

fn intent(name: &RepoName, branch: Option<&RefName>, summary: String) -> Intent {
    Intent {
        effect: Effect::Remote,
        subject: Subject::Repository(name.to_string(), branch.map(ToString::to_string)),
        summary,
    }
}

/// The sandbox's clone. Without a path it is the folder of the repository's name, or else the working directory if that
/// is a clone of it.
async fn find_clone(
    path: Option<String>,
    forge: &Forge,
    name: &RepoName,
    context: &Context,
) -> Result<SurveyResponse> {
    let survey = async |path: String| {
        Ok(context
            .daemon()
            .await?
            .repos()
            .survey(SurveyRequest { path: Some(path) })
            .await?
            .into_inner())
    };
    let (named, found): (_, Result<SurveyResponse>) = (
        path.is_some(),
        survey(path.unwrap_or_else(|| name.short().to_owned())).await,
    );
    match found {
        Err(failure) if !named && failure.reason == Reason::NotFound => survey(".".into())
            .await
            .ok()
            .filter(|here| remote_of(here, forge, name).is_some())
            .ok_or(failure),
        found => found,
    }
}
