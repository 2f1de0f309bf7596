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

/// A reference to a secret, written as `{ secret = "NAME" }`.
#[derive(Clone, Debug, Serialize)]
pub struct SecretName {
    pub secret: String,
}

impl<'de> Deserialize<'de> for SecretName {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const FORM: &str =
            r#"{ secret = "NAME" }, with the value stored by `sandboxctl secret set NAME`"#;
        struct NameVisitor;

        impl<'de> Visitor<'de> for NameVisitor {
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
                let first_entry = table.next_entry::<String, String>()?;
                let second_key = table.next_key::<String>()?;
                match (first_entry, second_key) {
                    (Some((key, secret)), None) if key == "secret" => Ok(SecretName { secret }),
                    _ => Err(de::Error::custom(format!("write {FORM}"))),
                }
            }
        }

        deserializer.deserialize_any(NameVisitor)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct RepositoryPattern(pub String);

impl TryFrom<String> for RepositoryPattern {
    type Error = &'static str;

    fn try_from(pattern: String) -> Result<Self, &'static str> {
        if !is_repository_pattern(&pattern) {
            return Err(r#"a repository is written as "OWNER/NAME" or "OWNER/*""#);
        }
        Ok(Self(pattern))
    }
}

/// The address of a service, to which paths are added.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct ServiceUrl(pub Url);

impl TryFrom<String> for ServiceUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let url = match Url::parse(&text) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => return Err("the address must be a URL that starts with https:// or http://"),
        };
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        if has_credentials || url.query().is_some() || url.fragment().is_some() {
            return Err(
                "the address must hold no user, password or query; a token belongs in a secret",
            );
        }
        Ok(Self(url))
    }
}

impl From<ServiceUrl> for String {
    fn from(url: ServiceUrl) -> Self {
        url.0.into()
    }
}

/// The author of commits, written as `"Name <address>"` or as a table with `name` and `email`.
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
        const FORM: &str = r#"an author is written as "Name <address>""#;

        let (name, email) = match &written {
            WrittenAuthor::Line(line) => {
                let unclosed = line.trim().strip_suffix('>').ok_or(FORM)?;
                unclosed.split_once('<').ok_or(FORM)?
            }
            WrittenAuthor::Table { name, email } => (name.as_str(), email.as_str()),
        };
        let is_valid =
            |part: &str| !part.trim().is_empty() && !part.contains(['<', '>', '\n', '\0']);
        if !is_valid(name) || !is_valid(email) {
            return Err(FORM);
        }
        Ok(Self {
            name: name.trim().into(),
            email: email.trim().into(),
        })
    }
}
