//! Where a repository is cloned from, and where its submodules may be cloned from.

use std::path::{Path, PathBuf};

use reqwest::Url;
use sandboxctl_host::{
    git::{Git, without_credentials},
    progress::ProgressReporter,
};
use sandboxd_proto::{Reason, Result};

use super::{
    Forge, GitHost, RepoName,
    source::{Refs, Source},
};

#[derive(Clone)]
pub enum Origin {
    Forge(Box<Forge>, RepoName),
    /// The root of one of the operator's repositories on the host.
    Directory(PathBuf),
}

impl Origin {
    /// Parses the operator's `--repo`: an absolute path, a repository of `forge`, or the URL of a public repository.
    pub fn from_repo_option(text: &str, forge: Option<Forge>) -> Result<Self> {
        if text.starts_with('/') {
            return Ok(Self::Directory(text.into()));
        }
        let http_url = Url::parse(text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        if http_url.as_ref().is_some_and(may_hold_credential) {
            return Err(Reason::Setup
                .because("the address of --repo holds a credential")
                .hint("leave it out, and name a secret in the profile's git option"));
        }
        let forge = match (forge, &http_url) {
            (Some(forge), None) => forge,
            (Some(forge), Some(_)) if forge.repository(text).is_ok() => forge,
            // The token is only for the repositories that the profile allows.
            (_, Some(url)) => Forge::anonymous(url)?,
            (None, None) => {
                return Err(Reason::Setup.because("--repo names no directory and no web address").hint(
                    "OWNER/NAME and ssh addresses need a profile with the git option; or clone it, and name the directory",
                ));
            }
        };
        let name = forge.repository(text)?;
        Ok(Self::Forge(forge.into(), name))
    }

    /// `is_full_clone` says that every branch and tag is about to be cloned.
    pub(super) async fn open(
        &self,
        host: &GitHost,
        is_full_clone: bool,
        progress: &ProgressReporter,
    ) -> Result<Source> {
        match self {
            Self::Forge(forge, name) => {
                open_mirror(host, forge, name, is_full_clone, progress).await
            }
            Self::Directory(root) => open_local(root).await,
        }
    }

    /// Returns the origin of a submodule. A forge's submodule must be an allowed repository on the same forge. A local
    /// repository's submodule must be checked out inside that repository.
    pub(super) fn submodule(&self, path: &str, url: Option<&str>) -> Result<Self> {
        match self {
            Self::Forge(forge, parent) => {
                let name = forge_submodule(forge, parent, url)?;
                Ok(Self::Forge(forge.clone(), name))
            }
            Self::Directory(root) => {
                let directory = root.join(path);
                // A symlink could lead out of the repository.
                let is_canonical = directory.canonicalize().is_ok_and(|real| real == directory);
                if !is_canonical || !directory.join(".git").exists() {
                    return Err(Reason::NotFound.because("it is not checked out on the host"));
                }
                Ok(Self::Directory(directory))
            }
        }
    }
}

fn may_hold_credential(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some() || url.query().is_some()
}

fn forge_submodule(forge: &Forge, parent: &RepoName, url: Option<&str>) -> Result<RepoName> {
    let Some(url) = url else {
        return Err(Reason::NotFound.because(".gitmodules gives no address for it"));
    };
    let name = if url.starts_with('.')
        && let Ok(base) = Url::parse(&format!("{}/", forge.clone_url(parent)))
        && let Ok(absolute) = base.join(url)
    {
        forge.locate(absolute.as_str())
    } else {
        forge.locate(url)
    };
    let Some(name) = name else {
        return Err(Reason::Denied.because("it is not on this forge"));
    };
    forge.repository(name.as_str())
}

/// Updates and leases the mirror of a forge's repository.
pub(super) async fn open_mirror(
    host: &GitHost,
    forge: &Forge,
    name: &RepoName,
    is_full_clone: bool,
    progress: &ProgressReporter,
) -> Result<Source> {
    let remote = forge.remote(name, host)?;
    host.shared
        .mirrors
        .open(remote, is_full_clone, progress)
        .await
}

/// Opens one of the operator's repositories. Only `upload-pack` and read-only plumbing are run on it, and those never
/// run a hook or a command from its config.
async fn open_local(root: &Path) -> Result<Source> {
    let git_dir = find_git_dir(root).await?;
    if is_partial_clone(&git_dir).await? {
        return Err(Reason::Setup
            .because(format!(
                "{} is a partial clone, which lacks some of its history",
                root.display()
            ))
            .hint("use --copy, or name its remote"));
    }
    let mut url = origin_url(&git_dir).await?;
    if url.is_empty() {
        url = root.to_string_lossy().into_owned();
    }
    Ok(Source {
        refs: Refs::read(&git_dir).await?,
        git_dir,
        url,
        exact_packs: None,
        lease: None,
    })
}

async fn find_git_dir(root: &Path) -> Result<PathBuf> {
    let dot_git = root.join(".git");
    let candidate = if dot_git.exists() { &dot_git } else { root };
    let result = Git::at(candidate)
        .args(["rev-parse", "--absolute-git-dir"])
        .attempt(Vec::new())
        .await?;
    let Ok(output) = result.checked() else {
        return Err(Reason::Setup
            .because(format!(
                "{} is not the top directory of a git repository",
                root.display()
            ))
            .hint("name that directory, or use --copy"));
    };
    Ok(String::from_utf8_lossy(&output)
        .trim_end_matches('\n')
        .into())
}

async fn is_partial_clone(git_dir: &Path) -> Result<bool> {
    const KEYS: &str = r"^(remote\..*\.promisor|extensions\.partialclone)$";
    let result = Git::at(git_dir)
        .args(["config", "--get-regexp", KEYS])
        .attempt(Vec::new())
        .await?;
    Ok(result.succeeded)
}

/// Returns the URL of the remote `origin` without its credentials, or an empty string.
async fn origin_url(git_dir: &Path) -> Result<String> {
    let result = Git::at(git_dir)
        .args(["config", "--get", "remote.origin.url"])
        .attempt(Vec::new())
        .await?;
    let url = without_credentials(&result.output);
    Ok(String::from_utf8_lossy(&url).trim().to_owned())
}
