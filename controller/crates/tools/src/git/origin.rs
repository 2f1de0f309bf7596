//! Where a repository comes from, and where its submodules may.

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
    /// The top folder of one of the operator's own.
    Folder(PathBuf),
}

impl Origin {
    /// What an operator names: a folder by its absolute path, a repository of `forge`, or a public one by its address.
    pub fn of_operator(text: &str, forge: Option<Forge>) -> Result<Self> {
        if text.starts_with('/') {
            return Ok(Self::Folder(text.into()));
        }
        let web = Url::parse(text)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        if web.as_ref().is_some_and(|url| {
            !url.username().is_empty() || url.password().is_some() || url.query().is_some()
        }) {
            return Err(Reason::Setup
                .because("the address of --repo holds a credential")
                .hint("leave it out, and name a secret in the profile's git option"));
        }
        let forge = match (forge, &web) {
            (Some(forge), None) => forge,
            (Some(forge), Some(_)) if forge.repository(text).is_ok() => forge,
            (_, Some(url)) => Forge::anonymous(url)?,
            (None, None) => {
                return Err(Reason::Setup.because("--repo names no folder and no web address").hint(
                    "OWNER/NAME and ssh addresses need a profile with the git option; or clone it, and name the folder",
                ));
            }
        };
        let name = forge.repository(text)?;
        Ok(Self::Forge(forge.into(), name))
    }

    /// `whole` says that every branch and tag is about to be cloned.
    pub(super) async fn open(
        &self,
        host: &GitHost,
        whole: bool,
        progress: &ProgressReporter,
    ) -> Result<Source> {
        match self {
            Self::Forge(forge, name) => {
                host.shared
                    .mirrors
                    .open(forge.remote(name, host)?, whole, progress)
                    .await
            }
            Self::Folder(top) => open_folder(top).await,
        }
    }

    /// A submodule comes only from the same forge, and only if the profile allows it. That of a folder is inside it.
    pub(super) fn submodule(&self, path: &str, url: Option<&str>) -> Result<Self> {
        let (forge, parent) = match self {
            Self::Forge(forge, parent) => (forge, parent),
            Self::Folder(top) => {
                let folder = top.join(path);
                let is_there = folder.canonicalize().is_ok_and(|real| real == folder)
                    && folder.join(".git").exists();
                return is_there
                    .then_some(Self::Folder(folder))
                    .ok_or_else(|| Reason::NotFound.because("it is not checked out on the host"));
            }
        };
        let url =
            url.ok_or_else(|| Reason::NotFound.because(".gitmodules gives no address for it"))?;
        let relative = url
            .starts_with('.')
            .then(|| {
                Url::parse(&format!("{}/", forge.address(parent)))
                    .ok()?
                    .join(url)
                    .ok()
            })
            .flatten();
        let name = forge
            .locate(relative.as_ref().map_or(url, Url::as_str))
            .ok_or_else(|| Reason::Denied.because("it is not on this forge"))?;
        Ok(Self::Forge(forge.clone(), forge.repository(name.as_str())?))
    }
}

/// Only `upload-pack` and plumbing that reads objects are run on it, and those run nothing that it names.
async fn open_folder(top: &Path) -> Result<Source> {
    let not_one = || {
        Reason::Setup
            .because(format!(
                "{} is not the top folder of a git repository",
                top.display()
            ))
            .hint("name that folder, or use --copy")
    };
    let folder = Some(top.join(".git"))
        .filter(|git| git.exists())
        .unwrap_or_else(|| top.to_owned());
    let ran = Git::at(&folder)
        .args(["rev-parse", "--absolute-git-dir"])
        .attempt(Vec::new())
        .await?;
    let folder = PathBuf::from(
        String::from_utf8_lossy(&ran.checked().map_err(|_| not_one())?).trim_end_matches('\n'),
    );
    let promisors = Git::at(&folder).args([
        "config",
        "--get-regexp",
        r"^(remote\..*\.promisor|extensions\.partialclone)$",
    ]);
    if promisors.attempt(Vec::new()).await?.succeeded {
        return Err(Reason::Setup
            .because(format!(
                "{} is a partial clone, which lacks some of its history",
                top.display()
            ))
            .hint("use --copy, or name its remote"));
    }
    let url = Git::at(&folder)
        .args(["config", "--get", "remote.origin.url"])
        .attempt(Vec::new())
        .await?
        .output;
    let url = Some(
        String::from_utf8_lossy(&without_credentials(&url))
            .trim()
            .to_owned(),
    )
    .filter(|url| !url.is_empty());
    Ok(Source {
        refs: Refs::of(&folder).await?,
        folder,
        url: url.unwrap_or_else(|| top.to_string_lossy().into_owned()),
        packs: None,
        lease: None,
    })
}
