//! The credentials of a declared tool. They are read at each call, and what comes back is searched for them.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName};
use sandboxctl_config::{Auth, Declarations, Declared, HeaderSetting, OAuth, SecretName};
use sandboxctl_host::{
    net,
    secrets::{EphemeralSecret, Redactor},
};
use sandboxd_proto::{Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::{build::Table, oauth::Grants, request::header_name};
use crate::tool::ProviderContext;

pub(super) struct Access {
    /// The team whose secrets these are, if not the caller's.
    owner: Option<String>,
    parts: Vec<(Slot, Source)>,
    signing_key: Option<SecretName>,
    grants: Arc<Grants>,
}

enum Slot {
    /// With what comes before the value.
    Header(HeaderName, String),
    Query(String),
    /// With the user's name.
    Basic(String),
}

enum Source {
    Secret(String),
    Granted(OAuth),
    EndUser,
}

#[derive(Default)]
pub(super) struct Credential {
    pub headers: HeaderMap,
    pub query: Option<(String, SecretString)>,
    pub signing_key: Option<SecretString>,
    /// The access token in it, which a server may refuse before its time.
    pub granted: Option<Arc<EphemeralSecret>>,
    redactors: Vec<Arc<Redactor>>,
}

/// With a connection's own in place of its name. Fails with a name that stands for none.
pub(super) fn resolved<'a>(
    declared: &'a Declared,
    file: &'a Declarations,
) -> Result<&'a Auth, &'a str> {
    match declared.auth.as_ref().unwrap_or(&Auth::None {}) {
        Auth::Connection { name } => file.connections.get(name).ok_or(name),
        own => Ok(own),
    }
}

impl Access {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        let auth = resolved(table.declared, table.file).map_err(|name| {
            table.refuse(
                "auth",
                format_args!("names the connection {name:?}, which is not there"),
                format!("add a [connection.{name}] table"),
            )
        })?;
        let header = |name: &str, prefix: &str| {
            header_name(table, "auth", name).map(|name| Slot::Header(name, prefix.into()))
        };
        let (bearer, stored) = (
            Slot::Header(AUTHORIZATION, "Bearer ".into()),
            |name: &SecretName| Source::Secret(name.secret.clone()),
        );
        let mut parts = Vec::from_iter(match auth {
            Auth::None {} => None,
            Auth::ApiKey {
                key,
                header: name,
                query: None,
            } => Some((
                header(name.as_deref().unwrap_or("x-api-key"), "")?,
                stored(key),
            )),
            Auth::ApiKey {
                key,
                header: None,
                query: Some(name),
            } => Some((Slot::Query(name.clone()), stored(key))),
            Auth::ApiKey { .. } => {
                return Err(table.refuse(
                    "auth",
                    "puts its key in a header and in the query",
                    "keep one",
                ));
            }
            Auth::Bearer { token } => Some((bearer, stored(token))),
            Auth::Basic { username, password } => {
                Some((Slot::Basic(username.clone()), stored(password)))
            }
            Auth::Header {
                name,
                value,
                prefix,
            } => Some((header(name, prefix)?, stored(value))),
            Auth::Oauth2(settings) => Some((bearer, Source::Granted(settings.clone()))),
            Auth::UserToken { header: None } => Some((bearer, Source::EndUser)),
            Auth::UserToken { header: Some(name) } => Some((header(name, "")?, Source::EndUser)),
            Auth::Connection { .. } => {
                return Err(table.refuse(
                    "auth",
                    "names a connection that names another",
                    "name that one",
                ));
            }
        });
        for (name, setting) in &table.declared.headers {
            if let HeaderSetting::Secret { secret, prefix } = setting {
                parts.push((header(name, prefix)?, Source::Secret(secret.clone())));
            }
        }
        let Declared {
            team, signing_key, ..
        } = table.declared;
        Ok(Self {
            owner: team.clone(),
            parts,
            signing_key: signing_key.clone(),
            grants: table.grants.clone(),
        })
    }

    pub(super) fn is_of_end_user(&self) -> bool {
        self.parts
            .iter()
            .any(|(_, source)| matches!(source, Source::EndUser))
    }

    /// A list can do without their token, and a call cannot.
    pub(super) fn has_end_user(&self, services: &ProviderContext) -> Result<()> {
        if self.is_of_end_user() && services.user_token.is_none() {
            return Err(Reason::Unauthorized
                .because("this tool acts as an end user, and no token of theirs came with the call")
                .hint("the host must pass one as user_token"));
        }
        Ok(())
    }

    pub(super) fn is_in_query(&self) -> bool {
        self.parts
            .iter()
            .any(|(slot, _)| matches!(slot, Slot::Query(_)))
    }

    pub(super) fn check_setup(&self, services: &ProviderContext) -> Result<()> {
        let secrets = services.secrets_of(self.owner.as_deref())?;
        self.names()
            .iter()
            .try_for_each(|name| secrets.get(name).map(drop))
    }

    fn names(&self) -> Vec<String> {
        let names = self.parts.iter().flat_map(|(_, source)| match source {
            Source::Secret(name) => vec![name],
            Source::Granted(oauth) => oauth
                .client_secret
                .iter()
                .chain(&oauth.refresh_token)
                .map(|name| &name.secret)
                .collect(),
            Source::EndUser => Vec::new(),
        });
        names
            .chain(self.signing_key.iter().map(|name| &name.secret))
            .cloned()
            .collect()
    }

    /// `refused` is an access token that must not be used again.
    pub(super) async fn credential(
        &self,
        services: &ProviderContext,
        refused: Option<&Arc<EphemeralSecret>>,
    ) -> Result<Credential> {
        let (secrets, mut credential) = (
            services.secrets_of(self.owner.as_deref())?,
            Credential::default(),
        );
        for (slot, source) in &self.parts {
            let passing = match source {
                Source::Secret(_) => None,
                Source::Granted(oauth) => {
                    let team = self.owner.as_ref().unwrap_or(&services.team);
                    let token = self
                        .grants
                        .token(oauth, (team, &secrets), &services.net()?, refused)
                        .await?;
                    Some(credential.granted.insert(token).clone())
                }
                Source::EndUser if services.user_token.is_none() => continue,
                Source::EndUser => services.user_token.clone(),
            };
            let value = match source {
                Source::Secret(name) => secrets.get(name)?,
                _ => passing
                    .as_ref()
                    .map(|token| token.value.clone())
                    .unwrap_or_default(),
            };
            credential
                .redactors
                .extend(passing.map(|token| token.redactor.clone()));
            let (name, text) = match slot {
                Slot::Header(name, prefix) => {
                    (name.clone(), format!("{prefix}{}", value.expose_secret()))
                }
                Slot::Basic(user) => {
                    let pair = BASE64_STANDARD.encode(format!("{user}:{}", value.expose_secret()));
                    // So short a password is not looked for in base64.
                    if value.expose_secret().len() < 6 {
                        credential
                            .redactors
                            .push(EphemeralSecret::new(&pair)?.redactor.clone());
                    }
                    (AUTHORIZATION, format!("Basic {pair}"))
                }
                Slot::Query(name) => {
                    credential.query = Some((name.clone(), value));
                    continue;
                }
            };
            credential.headers.insert(name, net::sensitive(&text)?);
        }
        credential.signing_key = self
            .signing_key
            .as_ref()
            .map(|name| secrets.get(&name.secret))
            .transpose()?;
        // The call's own redactor knows only the caller's team, and only as it was when the call began.
        if !self.names().is_empty() {
            credential
                .redactors
                .push(secrets.redactor_of(self.names())?);
        }
        Ok(credential)
    }
}

impl Credential {
    pub(super) fn hide_in_text(&self, text: &str) -> String {
        self.redactors.iter().fold(text.into(), |text, redactor| {
            redactor.text(&text).into_owned()
        })
    }

    pub(super) fn hide_in_json(&self, value: &mut Value) {
        self.redactors
            .iter()
            .for_each(|redactor| redactor.json(value));
    }
}
