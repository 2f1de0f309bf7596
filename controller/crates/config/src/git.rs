//! A profile's `git` option. A sandbox stores it as it is, so it holds the name of a secret and never a value.

use reqwest::Url;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor},
};

use super::is_repository_pattern;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct GitSettings {
    pub credential: Option<SecretName>,
    pub repos: Vec<RepositoryPattern>,
    pub forge: ForgeKind,
    pub forge_url: Option<ServiceUrl>,
    pub api_url: Option<ServiceUrl>,
    pub author: Author,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    #[default]
    GitHub,
    Gitea,
    GitLab,
}

/// `{ secret = "NAME" }`.
#[derive(Clone, Debug, Serialize)]
pub struct SecretName {
    pub secret: String,
}

impl<'de> Deserialize<'de> for SecretName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const FORM: &str =
            r#"{ secret = "NAME" }, with the value stored by `sandboxctl secret set NAME`"#;
        struct Name;

        impl<'de> Visitor<'de> for Name {
            type Value = SecretName;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str(FORM)
            }

            /// The usual message would quote the text, which is likely to be the secret itself.
            fn visit_str<E: de::Error>(self, _: &str) -> Result<SecretName, E> {
                Err(E::custom(format!(
                    "a secret is not written in the configuration: write {FORM}"
                )))
            }

            fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<SecretName, A::Error> {
                match (
                    table.next_entry::<String, String>()?,
                    table.next_key::<String>()?,
                ) {
                    (Some((key, secret)), None) if key == "secret" => Ok(SecretName { secret }),
                    _ => Err(de::Error::custom(format!("write {FORM}"))),
                }
            }
        }

        deserializer.deserialize_any(Name)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct RepositoryPattern(pub String);

impl TryFrom<String> for RepositoryPattern {
    type Error = &'static str;

    fn try_from(pattern: String) -> Result<Self, &'static str> {
        Some(pattern)
            .filter(|pattern| is_repository_pattern(pattern))
            .map(Self)
            .ok_or(r#"a repository is written as "OWNER/NAME" or "OWNER/*""#)
    }
}

/// The address of a service, to which paths are added.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceUrl(pub Url);

impl TryFrom<String> for ServiceUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let url = Url::parse(&text)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or("the address must be a URL that starts with https:// or http://")?;
        let plain = url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none();
        plain
            .then_some(Self(url))
            .ok_or("the address must hold no user, password or query; a token belongs in a secret")
    }
}

impl From<ServiceUrl> for String {
    fn from(url: ServiceUrl) -> Self {
        url.0.into()
    }
}

/// `"Name <address>"`, or a table with `name` and `email`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "WrittenAuthor")]
pub struct Author {
    pub name: String,
    pub email: String,
}

impl Default for Author {
    fn default() -> Self {
        Self {
            name: "Agent".into(),
            email: "agent@sandbox.invalid".into(),
        }
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"an author is written as "Name <address>""#
)]
enum WrittenAuthor {
    Line(String),
    Table { name: String, email: String },
}

impl TryFrom<WrittenAuthor> for Author {
    type Error = &'static str;

    fn try_from(written: WrittenAuthor) -> Result<Self, &'static str> {
        let (name, email) = match &written {
            WrittenAuthor::Line(line) => line
                .trim()
                .strip_suffix('>')
                .and_then(|line| line.split_once('<'))
                .unwrap_or_default(),
            WrittenAuthor::Table { name, email } => (name.as_str(), email.as_str()),
        };
        let fits = [name, email]
            .iter()
            .all(|part| !part.trim().is_empty() && !part.contains(['<', '>', '\n', '\0']));
        fits.then(|| Self {
            name: name.trim().into(),
            email: email.trim().into(),
        })
        .ok_or(r#"an author is written as "Name <address>""#)
    }
}
