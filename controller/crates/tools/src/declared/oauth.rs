//! OAuth 2.0 access tokens. They are kept in memory, and a refresh token that is replaced is stored.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use reqwest::{Method, header::ACCEPT};
use sandboxctl_config::{OAuth, SecretName};
use sandboxctl_host::{
    lock, net,
    net::{Encoding, Guard, Net},
    secrets::{EphemeralSecret, Secrets},
};
use sandboxd_proto::{Reason, Result};
use secrecy::ExposeSecret;
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::form_urlencoded::byte_serialize;

/// A token is renewed this long before its end, or after half of a short life.
const MARGIN: Duration = Duration::from_secs(30);
const USUAL_LIFE: Duration = Duration::from_secs(3600);

/// One for each team and client, since two refreshes at once could each void the other's token.
#[derive(Default)]
pub(super) struct Grants(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Vec<Grant>>>>>);

struct Grant {
    scopes: Vec<String>,
    token: Arc<EphemeralSecret>,
    until: Instant,
    /// Of the secrets behind it. The operator may set others.
    digest: [u8; 32],
}

impl Grants {
    pub(super) async fn token(
        &self,
        oauth: &OAuth,
        (team, secrets): (&str, &Arc<Secrets>),
        net: &Arc<Net>,
        refused: Option<&Arc<EphemeralSecret>>,
    ) -> Result<Arc<EphemeralSecret>> {
        let key = format!(
            "{:?}",
            (
                team,
                oauth.token_url.0.as_str(),
                &oauth.client_id,
                &oauth.refresh_token
            )
        );
        let grants = lock(&self.0).entry(key).or_default().clone();
        let (mut grants, digest) = (grants.lock_owned().await, digest(oauth, secrets)?);
        let is_refused =
            |grant: &Grant| refused.is_some_and(|refused| Arc::ptr_eq(refused, &grant.token));
        grants.retain(|grant| grant.until > Instant::now() && !is_refused(grant));
        if let Some(grant) = grants
            .iter()
            .find(|grant| grant.digest == digest && grant.scopes == oauth.scopes)
        {
            return Ok(grant.token.clone());
        }
        // A task of its own: a call that gives up must not lose the refresh token that the server has just replaced.
        let (oauth, secrets, net) = (oauth.clone(), secrets.clone(), net.clone());
        let renew = tokio::spawn(async move {
            let grant = ask(&oauth, &secrets, &net).await?;
            grants.retain(|earlier| earlier.scopes != grant.scopes);
            Ok(grants.push_mut(grant).token.clone())
        });
        renew
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }
}

fn value(name: &Option<SecretName>, secrets: &Secrets) -> Result<Option<String>> {
    name.as_ref()
        .map(|name| Ok(secrets.get(&name.secret)?.expose_secret().to_owned()))
        .transpose()
}

fn digest(oauth: &OAuth, secrets: &Secrets) -> Result<[u8; 32]> {
    let values = (
        value(&oauth.client_secret, secrets)?,
        value(&oauth.refresh_token, secrets)?,
    );
    Ok(Sha256::digest(format!("{values:?}")).into())
}

async fn ask(oauth: &OAuth, secrets: &Secrets, net: &Net) -> Result<Grant> {
    let (secret, refresh) = (
        value(&oauth.client_secret, secrets)?,
        value(&oauth.refresh_token, secrets)?,
    );
    if refresh.is_some() && !secrets.lasts() {
        return Err(Reason::Setup
            .because(
                "the server may replace the refresh token, and the new one would be lost with this temporary state",
            )
            .hint("give the builder a state_directory"));
    }
    let mut request = net.request(
        Method::POST,
        oauth.token_url.0.clone(),
        &Guard::TRUSTING,
        Encoding::Decoded,
    )?;
    let mut form = vec![(
        "grant_type",
        if refresh.is_some() {
            "refresh_token"
        } else {
            "client_credentials"
        }
        .to_owned(),
    )];
    form.extend(refresh.clone().map(|token| ("refresh_token", token)));
    form.extend(Some(("scope", oauth.scopes.join(" "))).filter(|_| !oauth.scopes.is_empty()));
    if oauth.basic {
        let encoded = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        request = request.basic_auth(encoded(&oauth.client_id), secret.as_deref().map(encoded));
    } else {
        form.extend(
            [("client_id", oauth.client_id.clone())]
                .into_iter()
                .chain(secret.map(|secret| ("client_secret", secret))),
        );
    }
    let (asked, response) = (
        Instant::now(),
        net::send(request.header(ACCEPT, "application/json").form(&form)).await?,
    );
    let status = response.status();
    let answer: Value =
        serde_json::from_slice(&net::body(response, 1 << 20).await?).unwrap_or_default();
    let Some(token) = answer["access_token"]
        .as_str()
        .filter(|_| status.is_success())
    else {
        // Only the standard's own words are passed on. The rest may quote what was sent.
        let codes = [
            "invalid_request",
            "invalid_client",
            "invalid_grant",
            "unauthorized_client",
            "unsupported_grant_type",
            "invalid_scope",
        ];
        let code = codes
            .iter()
            .find(|code| answer["error"] == **code)
            .map(|code| format!(" ({code})"))
            .unwrap_or_default();
        let (reason, hint) = match status.as_u16() {
            429 | 500.. => (Reason::Unavailable, "try again"),
            _ => (
                Reason::Unauthorized,
                "the operator must check the client's settings, or set a new refresh token",
            ),
        };
        return Err(reason
            .because(format!("the OAuth server gave no token: {status}{code}"))
            .hint(hint));
    };
    let new = answer["refresh_token"]
        .as_str()
        .filter(|new| !new.is_empty() && refresh.as_deref() != Some(new));
    if let Some((name, new)) = oauth.refresh_token.as_ref().zip(new) {
        secrets.rotate(
            &name.secret,
            refresh.as_deref().unwrap_or_default(),
            new.into(),
        )?;
    }
    let seconds = answer["expires_in"]
        .as_u64()
        .or_else(|| answer["expires_in"].as_str()?.parse().ok());
    let life = seconds.map_or(USUAL_LIFE, |seconds| {
        Duration::from_secs(seconds.min(1 << 24))
    });
    let until = asked + life - MARGIN.min(life / 2);
    Ok(Grant {
        scopes: oauth.scopes.clone(),
        token: EphemeralSecret::new(token)?,
        until,
        digest: digest(oauth, secrets)?,
    })
}
