//! A forge as a profile sets it up: its addresses, its credential, and the repositories that the credential is for.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use sandboxctl_config::{ForgeKind, GitSettings, RepositoryPattern};
use sandboxctl_host::{git::Remote, secrets::Secrets};
use sandboxctl_policy::repository_matches;
use sandboxd_proto::{Reason, Result};
use secrecy::{ExposeSecret, SecretString};

use super::{GitHost, RepoName};

#[derive(Clone)]
pub struct Forge {
    pub(super) kind: ForgeKind,
    pub(super) url: Url,
    pub(super) api: Url,
    repos: Vec<RepositoryPattern>,
    secret: Option<String>,
}

impl Forge {
    pub fn new(settings: &GitSettings) -> Result<Self> {
        let kind = settings.forge;
        let url = match (&settings.forge_url, kind) {
            (Some(url), _) => url.0.clone(),
            (None, ForgeKind::GitLab) => fixed("https://gitlab.com")?,
            (None, _) => fixed("https://github.com")?,
        };
        let host = url.host_str().unwrap_or_default();
        let api = match (&settings.api_url, kind) {
            (Some(api), _) => api.0.clone(),
            (None, ForgeKind::GitHub) if host == "github.com" || host.ends_with(".ghe.com") => {
                fixed(&format!("https://api.{host}"))?
            }
            (None, ForgeKind::GitHub) => below(&url, ["api", "v3"]),
            (None, ForgeKind::Gitea) => below(&url, ["api", "v1"]),
            (None, ForgeKind::GitLab) => below(&url, ["api", "v4"]),
        };
        Ok(Self {
            kind,
            url,
            api,
            repos: settings.repos.clone(),
            secret: settings.credential.as_ref().map(|name| name.secret.clone()),
        })
    }

    /// Any repository of the server that `url` is on, with no credential and with a path of any length.
    pub(super) fn anonymous(url: &Url) -> Result<Self> {
        let url = fixed(&url.origin().ascii_serialization())?;
        Ok(Self {
            kind: ForgeKind::GitLab,
            api: url.clone(),
            url,
            repos: vec![RepositoryPattern("*".into())],
            secret: None,
        })
    }

    /// A repository that the profile allows, from its name or its address on this forge.
    pub fn repository(&self, text: &str) -> Result<RepoName> {
        let name = if text.contains(':') {
            let hint = format!(
                "this profile reaches only {}; write the repository as OWNER/NAME",
                self.url
            );
            self.locate(text).ok_or_else(|| {
                Reason::InvalidInput
                    .because("that address is not a repository of this forge")
                    .hint(hint)
            })?
        } else {
            RepoName::new(text)?
        };
        // On the others, a third part would be read as a route of the API.
        if self.kind != ForgeKind::GitLab && name.as_str().matches('/').count() > 1 {
            return Err(Reason::InvalidInput
                .because("only GitLab has repositories of more than two parts")
                .hint("write it as OWNER/NAME"));
        }
        if self
            .repos
            .iter()
            .any(|pattern| repository_matches(&pattern.0, name.as_str()))
        {
            return Ok(name);
        }
        let repos: Vec<_> = self
            .repos
            .iter()
            .map(|pattern| pattern.0.as_str())
            .collect();
        Err(Reason::Denied
            .because(format!("{name} is not among the profile's repos"))
            .hint(format!("they are: {}", repos.join(", "))))
    }

    /// The repository that a web or ssh address stands for, if it is on this forge.
    pub(super) fn locate(&self, address: &str) -> Option<RepoName> {
        let scp = address
            .split_once(':')
            .filter(|(_, path)| !path.starts_with("//"))
            .map(|(host, path)| format!("ssh://{host}/{}", path.trim_start_matches('/')));
        let url = Url::parse(scp.as_deref().unwrap_or(address)).ok()?;
        let path = match url.scheme() {
            _ if !url.host_str()?.eq_ignore_ascii_case(self.url.host_str()?) => return None,
            "ssh" | "git" => url.path(),
            "http" | "https" if url.port() == self.url.port() => url
                .path()
                .strip_prefix(self.url.path().trim_end_matches('/'))?,
            _ => return None,
        };
        RepoName::new(path.strip_prefix('/')?).ok()
    }

    pub(super) fn address(&self, name: &RepoName) -> Url {
        below(&self.url, format!("{name}.git").split('/'))
    }

    pub(super) fn remote(&self, name: &RepoName, host: &GitHost) -> Result<Remote> {
        let user = if self.kind == ForgeKind::GitLab {
            "oauth2"
        } else {
            "x-access-token"
        };
        let basic = |token: SecretString| {
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{user}:{}", token.expose_secret()))
            )
            .into()
        };
        let (url, authorization) = (self.address(name), self.token(&host.secrets)?.map(basic));
        Ok(Remote {
            settings: host.net.git_settings(&url)?,
            url: url.into(),
            authorization,
        })
    }

    /// It is read at each use, so that a new value takes effect at once.
    pub fn token(&self, secrets: &Secrets) -> Result<Option<SecretString>> {
        self.secret
            .as_ref()
            .map(|name| secrets.get(name))
            .transpose()
    }
}

/// Adds parts to a path, and encodes each.
pub(super) fn below<'a>(base: &Url, parts: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    url
}

fn fixed(url: &str) -> Result<Url> {
    Url::parse(url)
        .map_err(|error| Reason::Setup.because(format!("{url} is not an address: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forge(settings: &str) -> Forge {
        Forge::new(&toml::from_str(&format!("repos = ['acme/*']\n{settings}")).unwrap()).unwrap()
    }

    #[test]
    fn the_api_follows_from_the_forge() {
        for (settings, api) in [
            ("", "https://api.github.com/"),
            (
                "forge_url = 'https://git.example.com'",
                "https://git.example.com/api/v3",
            ),
            (
                "forge = 'gitea'\nforge_url = 'https://example.com/git/'",
                "https://example.com/git/api/v1",
            ),
            ("forge = 'gitlab'", "https://gitlab.com/api/v4"),
        ] {
            assert_eq!(forge(settings).api.as_str(), api);
        }
    }

    #[test]
    fn only_this_forges_allowed_repositories_are_reached() {
        let forge = forge("forge_url = 'https://example.com/git'");
        for text in [
            "acme/app",
            "https://example.com/git/acme/app.git",
            "git@example.com:acme/app.git",
            "ssh://git@EXAMPLE.com:22/acme/app",
        ] {
            assert_eq!(
                forge.address(&forge.repository(text).unwrap()).as_str(),
                "https://example.com/git/acme/app.git"
            );
        }
        for text in [
            "other/app",
            "acme/group/app",
            "https://example.org/git/acme/app",
            "https://example.com:8443/git/acme/app",
            "https://example.com/gitacme/app",
            "ext::acme/app",
        ] {
            assert!(forge.repository(text).is_err(), "{text}");
        }
    }
}
