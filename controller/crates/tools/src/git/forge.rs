//! A forge (GitHub, GitLab or Gitea) as a profile configures it: its URLs, its token and the allowed repositories.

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
    /// The name of the secret that holds the token.
    token_secret: Option<String>,
}

impl Forge {
    pub fn has_host(&self, host: &str) -> bool {
        self.url.host_str() == Some(host)
    }

    pub fn new(settings: &GitSettings) -> Result<Self> {
        let kind = settings.forge;
        let url = match (&settings.forge_url, kind) {
            (Some(url), _) => url.0.clone(),
            (None, ForgeKind::GitLab) => parse_url("https://gitlab.com")?,
            (None, _) => parse_url("https://github.com")?,
        };
        let host = url.host_str().unwrap_or_default();
        let api = match (&settings.api_url, kind) {
            (Some(api), _) => api.0.clone(),
            (None, ForgeKind::GitHub) if host == "github.com" || host.ends_with(".ghe.com") => {
                parse_url(&format!("https://api.{host}"))?
            }
            (None, ForgeKind::GitHub) => append_path(&url, ["api", "v3"]),
            (None, ForgeKind::Gitea) => append_path(&url, ["api", "v1"]),
            (None, ForgeKind::GitLab) => append_path(&url, ["api", "v4"]),
        };
        Ok(Self {
            kind,
            url,
            api,
            repos: settings.repos.clone(),
            token_secret: settings.credential.as_ref().map(|name| name.secret.clone()),
        })
    }

    /// A forge without a token that allows every repository on the server of `url`.
    pub(super) fn anonymous(url: &Url) -> Result<Self> {
        let url = parse_url(&url.origin().ascii_serialization())?;
        Ok(Self {
            // GitLab is the kind that allows a repository path of any depth.
            kind: ForgeKind::GitLab,
            api: url.clone(),
            url,
            repos: vec![RepositoryPattern("*".into())],
            token_secret: None,
        })
    }

    /// Parses a repository's name or its URL on this forge, and fails unless the profile allows that repository.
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
        // GitHub and Gitea would read a third path segment as an API route.
        if self.kind != ForgeKind::GitLab && name.as_str().matches('/').count() > 1 {
            return Err(Reason::InvalidInput
                .because("only GitLab has repositories of more than two parts")
                .hint("write it as OWNER/NAME"));
        }
        let is_allowed = self
            .repos
            .iter()
            .any(|pattern| repository_matches(&pattern.0, name.as_str()));
        if is_allowed {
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

    /// Returns the repository that an HTTP or SSH address names, if it is on this forge. Does not check `repos`.
    pub(super) fn locate(&self, address: &str) -> Option<RepoName> {
        let url = parse_git_address(address)?;
        if !url.host_str()?.eq_ignore_ascii_case(self.url.host_str()?) {
            return None;
        }
        let path = match url.scheme() {
            "ssh" | "git" => url.path(),
            "http" | "https" if url.port() == self.url.port() => {
                let base_path = self.url.path().trim_end_matches('/');
                url.path().strip_prefix(base_path)?
            }
            _ => return None,
        };
        RepoName::new(path.strip_prefix('/')?).ok()
    }

    pub(super) fn clone_url(&self, name: &RepoName) -> Url {
        append_path(&self.url, format!("{name}.git").split('/'))
    }

    /// Returns what git needs to reach a repository, including the token.
    pub(super) fn remote(&self, name: &RepoName, host: &GitHost) -> Result<Remote> {
        let url = self.clone_url(name);
        let token = self.token(&host.secrets)?;
        let authorization = token.map(|token| self.basic_authorization(&token));
        Ok(Remote {
            settings: host.net.git_settings(&url)?,
            url: url.into(),
            authorization,
        })
    }

    fn basic_authorization(&self, token: &SecretString) -> SecretString {
        let user = if self.kind == ForgeKind::GitLab {
            "oauth2"
        } else {
            "x-access-token"
        };
        let encoded = BASE64_STANDARD.encode(format!("{user}:{}", token.expose_secret()));
        format!("Basic {encoded}").into()
    }

    /// Reads the token. Nothing caches it, so a rotated token takes effect at once.
    pub fn token(&self, secrets: &Secrets) -> Result<Option<SecretString>> {
        match &self.token_secret {
            Some(name) => Ok(Some(secrets.get(name)?)),
            None => Ok(None),
        }
    }
}

/// Parses a URL, or an scp-style address such as `git@host:owner/name`.
fn parse_git_address(address: &str) -> Option<Url> {
    if let Some((host, path)) = address.split_once(':')
        && !path.starts_with("//")
    {
        let path = path.trim_start_matches('/');
        return Url::parse(&format!("ssh://{host}/{path}")).ok();
    }
    Url::parse(address).ok()
}

/// Appends segments to the path of `base`, and percent-encodes each.
pub(super) fn append_path<'a>(base: &Url, segments: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

fn parse_url(url: &str) -> Result<Url> {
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
                forge.clone_url(&forge.repository(text).unwrap()).as_str(),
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
