//! The credentials of a declared tool. They are read for each call, and redacted from the response.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName};
use sandboxctl_config::{Auth, Declarations, DeclaredTool, HeaderSetting, OAuth, SecretName};
use sandboxctl_host::{
    net,
    secrets::{EphemeralSecret, Redactor},
};
use sandboxd_proto::{Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::{build::ToolTable, oauth::TokenCache, request::header_name};
use crate::tool::ToolServices;

/// The redactor does not search for the base64 form of a secret that is shorter than this.
const MIN_BASE64_REDACTED_LEN: usize = 6;

/// A tool's authentication settings, from which each call gets a [`Credential`].
pub(super) struct Authenticator {
    /// The team that owns the secrets. `None` means the caller's team.
    owner: Option<String>,
    parts: Vec<AuthPart>,
    signing_key: Option<SecretName>,
    token_cache: Arc<TokenCache>,
}

/// One secret value in a request.
struct AuthPart {
    slot: Slot,
    source: Source,
}

/// Where in the request a value goes.
enum Slot {
    Header { name: HeaderName, prefix: String },
    Query(String),
    Basic { username: String },
}

/// Where a value comes from.
enum Source {
    Secret(String),
    OAuth(OAuth),
    EndUser,
}

/// The secret values for one call.
#[derive(Default)]
pub(super) struct Credential {
    pub headers: HeaderMap,
    pub query: Option<(String, SecretString)>,
    pub signing_key: Option<SecretString>,
    /// The OAuth access token in `headers`. A server may reject it before it expires.
    pub access_token: Option<Arc<EphemeralSecret>>,
    redactors: Vec<Arc<Redactor>>,
}

/// Returns a tool's `auth`, or that of the connection that it names. The error is the name of an unknown connection.
pub(super) fn resolve<'a>(
    declared: &'a DeclaredTool,
    file: &'a Declarations,
) -> Result<&'a Auth, &'a str> {
    match declared.auth.as_ref().unwrap_or(&Auth::None {}) {
        Auth::Connection { name } => file.connections.get(name).ok_or(name),
        auth => Ok(auth),
    }
}

impl Slot {
    fn header(table: &ToolTable<'_>, name: &str, prefix: &str) -> Result<Self> {
        Ok(Self::Header {
            name: header_name(table, "auth", name)?,
            prefix: prefix.into(),
        })
    }

    fn bearer() -> Self {
        Self::Header {
            name: AUTHORIZATION,
            prefix: "Bearer ".into(),
        }
    }
}

impl AuthPart {
    fn secret(slot: Slot, name: &str) -> Self {
        Self {
            slot,
            source: Source::Secret(name.into()),
        }
    }

    /// Converts a resolved `auth` setting. Returns `None` if the tool has no authentication.
    fn from_auth(table: &ToolTable<'_>, auth: &Auth) -> Result<Option<Self>> {
        let part = match auth {
            Auth::None {} => return Ok(None),
            Auth::ApiKey { key, header, query } => {
                let slot = match (header, query) {
                    (None, None) => Slot::header(table, "x-api-key", "")?,
                    (Some(name), None) => Slot::header(table, name, "")?,
                    (None, Some(name)) => Slot::Query(name.clone()),
                    (Some(_), Some(_)) => {
                        let problem = "puts its key in a header and in the query";
                        return Err(table.setup_error("auth", problem, "keep one"));
                    }
                };
                Self::secret(slot, &key.secret)
            }
            Auth::Bearer { token } => Self::secret(Slot::bearer(), &token.secret),
            Auth::Basic { username, password } => {
                let username = username.clone();
                Self::secret(Slot::Basic { username }, &password.secret)
            }
            Auth::Header {
                name,
                value,
                prefix,
            } => Self::secret(Slot::header(table, name, prefix)?, &value.secret),
            Auth::Oauth2(settings) => Self {
                slot: Slot::bearer(),
                source: Source::OAuth(settings.clone()),
            },
            Auth::UserToken { header } => {
                let slot = match header {
                    Some(name) => Slot::header(table, name, "")?,
                    None => Slot::bearer(),
                };
                Self {
                    slot,
                    source: Source::EndUser,
                }
            }
            Auth::Connection { .. } => {
                let problem = "names a connection that names another";
                return Err(table.setup_error("auth", problem, "name that one"));
            }
        };
        Ok(Some(part))
    }
}

impl Authenticator {
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        let auth = resolve(table.declared, table.file).map_err(|name| {
            table.setup_error(
                "auth",
                format_args!("names the connection {name:?}, which is not there"),
                format!("add a [connection.{name}] table"),
            )
        })?;
        let mut parts = Vec::new();
        if let Some(part) = AuthPart::from_auth(table, auth)? {
            parts.push(part);
        }
        for (name, setting) in &table.declared.headers {
            if let HeaderSetting::Secret { secret, prefix } = setting {
                parts.push(AuthPart::secret(Slot::header(table, name, prefix)?, secret));
            }
        }
        let DeclaredTool {
            team, signing_key, ..
        } = table.declared;
        Ok(Self {
            owner: team.clone(),
            parts,
            signing_key: signing_key.clone(),
            token_cache: table.token_cache.clone(),
        })
    }

    pub(super) fn uses_user_token(&self) -> bool {
        self.parts
            .iter()
            .any(|part| matches!(part.source, Source::EndUser))
    }

    /// Fails if the tool acts as an end user and the call has no user token. Listing a server's tools does not need
    /// one.
    pub(super) fn require_user_token(&self, services: &ToolServices) -> Result<()> {
        if self.uses_user_token() && services.user_token.is_none() {
            return Err(Reason::Unauthorized
                .because("this tool acts as an end user, and no token of theirs came with the call")
                .hint("the host must pass one as user_token"));
        }
        Ok(())
    }

    #[cfg(feature = "mcp")]
    pub(super) fn is_in_query(&self) -> bool {
        self.parts
            .iter()
            .any(|part| matches!(part.slot, Slot::Query(_)))
    }

    pub(super) fn check_setup(&self, services: &ToolServices) -> Result<()> {
        let secrets = services.secrets_of(self.owner.as_deref())?;
        for name in self.secret_names() {
            secrets.get(&name)?;
        }
        Ok(())
    }

    fn secret_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for part in &self.parts {
            match &part.source {
                Source::Secret(name) => names.push(name.clone()),
                Source::OAuth(oauth) => {
                    if let Some(name) = &oauth.client_secret {
                        names.push(name.secret.clone());
                    }
                    if let Some(name) = &oauth.refresh_token {
                        names.push(name.secret.clone());
                    }
                }
                Source::EndUser => {}
            }
        }
        if let Some(name) = &self.signing_key {
            names.push(name.secret.clone());
        }
        names
    }

    /// Reads the secrets for one call. `rejected_token` is an access token that the server has rejected, and must not
    /// be reused.
    pub(super) async fn credential(
        &self,
        services: &ToolServices,
        rejected_token: Option<&Arc<EphemeralSecret>>,
    ) -> Result<Credential> {
        let secrets = services.secrets_of(self.owner.as_deref())?;
        let mut credential = Credential::default();
        for part in &self.parts {
            let value = match &part.source {
                Source::Secret(name) => secrets.get(name)?,
                Source::OAuth(oauth) => {
                    let team = self.owner.as_ref().unwrap_or(&services.team);
                    let net = services.net()?;
                    let token = self
                        .token_cache
                        .token(oauth, team, &secrets, &net, rejected_token)
                        .await?;
                    credential.redactors.push(token.redactor.clone());
                    credential.access_token = Some(token.clone());
                    token.value.clone()
                }
                Source::EndUser => {
                    let Some(token) = &services.user_token else {
                        continue;
                    };
                    credential.redactors.push(token.redactor.clone());
                    token.value.clone()
                }
            };
            credential.insert(&part.slot, value)?;
        }
        if let Some(name) = &self.signing_key {
            credential.signing_key = Some(secrets.get(&name.secret)?);
        }
        // The call's own redactor knows only the secrets of the caller's team, as they were when the call began.
        let names = self.secret_names();
        if !names.is_empty() {
            credential.redactors.push(secrets.redactor_for(names)?);
        }
        Ok(credential)
    }
}

impl Credential {
    fn insert(&mut self, slot: &Slot, value: SecretString) -> Result<()> {
        match slot {
            Slot::Header { name, prefix } => {
                let header = net::sensitive(&format!("{prefix}{}", value.expose_secret()))?;
                self.headers.insert(name.clone(), header);
            }
            Slot::Basic { username } => {
                let password = value.expose_secret();
                let encoded = BASE64_STANDARD.encode(format!("{username}:{password}"));
                if password.len() < MIN_BASE64_REDACTED_LEN {
                    let secret = EphemeralSecret::new(&encoded)?;
                    self.redactors.push(secret.redactor.clone());
                }
                let header = net::sensitive(&format!("Basic {encoded}"))?;
                self.headers.insert(AUTHORIZATION, header);
            }
            Slot::Query(name) => self.query = Some((name.clone(), value)),
        }
        Ok(())
    }

    pub(super) fn redact_text(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for redactor in &self.redactors {
            text = redactor.text(&text).into_owned();
        }
        text
    }

    pub(super) fn redact_json(&self, value: &mut Value) {
        for redactor in &self.redactors {
            redactor.json(value);
        }
    }
}
