//! Gets and caches OAuth 2.0 access tokens. They stay in memory. A rotated refresh token is written to the secret
//! store.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use reqwest::{Method, RequestBuilder, StatusCode, header::ACCEPT};
use sandboxctl_config::{OAuth, SecretName};
use sandboxctl_host::{
    lock, net,
    net::{Encoding, Guard, Net},
    secrets::{EphemeralSecret, Secrets},
};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::ExposeSecret;
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::form_urlencoded::byte_serialize;

/// A token is renewed this long before it expires, or halfway through its lifetime if that is later.
const RENEWAL_MARGIN: Duration = Duration::from_secs(30);
const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME_SECONDS: u64 = 1 << 24;
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// The error codes of RFC 6749. Nothing else of an error response is passed on, because it may quote the request.
const STANDARD_ERROR_CODES: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

/// The access tokens of each team and client. Each list has its own lock, because two concurrent refreshes could
/// invalidate each other's tokens.
#[derive(Default)]
pub(super) struct TokenCache(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Vec<Grant>>>>>);

struct Grant {
    scopes: Vec<String>,
    token: Arc<EphemeralSecret>,
    renew_at: Instant,
    /// A digest of the secrets that the token was issued for. The token is not reused once the operator changes them.
    digest: [u8; 32],
}

impl TokenCache {
    /// Returns a cached access token other than `rejected_token`, or requests a new one.
    pub(super) async fn token(
        &self,
        oauth: &OAuth,
        team: &str,
        secrets: &Arc<Secrets>,
        net: &Arc<Net>,
        rejected_token: Option<&Arc<EphemeralSecret>>,
    ) -> Result<Arc<EphemeralSecret>> {
        let client = (
            team,
            oauth.token_url.0.as_str(),
            &oauth.client_id,
            &oauth.refresh_token,
        );
        let key = format!("{client:?}");
        let grants = lock(&self.0).entry(key).or_default().clone();
        let mut grants = grants.lock_owned().await;
        let digest = secrets_digest(oauth, secrets)?;
        grants.retain(|grant| grant.renew_at > Instant::now());
        if let Some(rejected_token) = rejected_token {
            grants.retain(|grant| !Arc::ptr_eq(rejected_token, &grant.token));
        }
        for grant in grants.iter() {
            if grant.digest == digest && grant.scopes == oauth.scopes {
                return Ok(grant.token.clone());
            }
        }

        // Renew in a separate task, so that a cancelled call does not lose a refresh token that the server has just
        // rotated.
        let oauth = oauth.clone();
        let secrets = secrets.clone();
        let net = net.clone();
        let renew = tokio::spawn(async move {
            let grant = request_grant(&oauth, &secrets, &net).await?;
            let token = grant.token.clone();
            grants.retain(|earlier| earlier.scopes != grant.scopes);
            grants.push(grant);
            Ok(token)
        });
        renew
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }
}

fn read_secret(name: Option<&SecretName>, secrets: &Secrets) -> Result<Option<String>> {
    let Some(name) = name else {
        return Ok(None);
    };
    Ok(Some(secrets.get(&name.secret)?.expose_secret().to_owned()))
}

fn secrets_digest(oauth: &OAuth, secrets: &Secrets) -> Result<[u8; 32]> {
    let client_secret = read_secret(oauth.client_secret.as_ref(), secrets)?;
    let refresh_token = read_secret(oauth.refresh_token.as_ref(), secrets)?;
    Ok(Sha256::digest(format!("({client_secret:?}, {refresh_token:?})")).into())
}

async fn request_grant(oauth: &OAuth, secrets: &Secrets, net: &Net) -> Result<Grant> {
    let client_secret = read_secret(oauth.client_secret.as_ref(), secrets)?;
    let refresh_token = read_secret(oauth.refresh_token.as_ref(), secrets)?;
    if refresh_token.is_some() && !secrets.is_persistent() {
        return Err(Reason::Setup
            .because(
                "the server may replace the refresh token, and the new one would be lost with \
                 this temporary state",
            )
            .hint("give the builder a state_directory"));
    }
    let request = token_request(
        oauth,
        client_secret.as_deref(),
        refresh_token.as_deref(),
        net,
    )?;
    let requested_at = Instant::now();
    let response = net::send(request).await?;
    let status = response.status();
    let body = net::body(response, MAX_RESPONSE_BYTES).await?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let token = match body["access_token"].as_str() {
        Some(token) if status.is_success() => token,
        _ => return Err(token_failure(status, &body)),
    };

    if let Some(name) = &oauth.refresh_token
        && let Some(old) = &refresh_token
        && let Some(new) = body["refresh_token"].as_str()
        && !new.is_empty()
        && new != old
    {
        secrets.rotate(&name.secret, old, new.into())?;
    }
    let lifetime = token_lifetime(&body["expires_in"]);
    Ok(Grant {
        scopes: oauth.scopes.clone(),
        token: EphemeralSecret::new(token)?,
        renew_at: requested_at + lifetime - RENEWAL_MARGIN.min(lifetime / 2),
        digest: secrets_digest(oauth, secrets)?,
    })
}

fn token_request(
    oauth: &OAuth,
    client_secret: Option<&str>,
    refresh_token: Option<&str>,
    net: &Net,
) -> Result<RequestBuilder> {
    let mut request = net.request(
        Method::POST,
        oauth.token_url.0.clone(),
        &Guard::TRUSTING,
        Encoding::Decoded,
    )?;
    let mut form = match refresh_token {
        Some(token) => vec![("grant_type", "refresh_token"), ("refresh_token", token)],
        None => vec![("grant_type", "client_credentials")],
    };
    let scope = oauth.scopes.join(" ");
    if !oauth.scopes.is_empty() {
        form.push(("scope", &scope));
    }
    if oauth.basic {
        let encode = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
        request = request.basic_auth(encode(&oauth.client_id), client_secret.map(encode));
    } else {
        form.push(("client_id", &oauth.client_id));
        if let Some(secret) = client_secret {
            form.push(("client_secret", secret));
        }
    }
    Ok(request.header(ACCEPT, "application/json").form(&form))
}

/// Parses `expires_in`, which some servers send as a string.
fn token_lifetime(expires_in: &Value) -> Duration {
    let seconds = match expires_in {
        Value::String(text) => text.parse().ok(),
        other => other.as_u64(),
    };
    match seconds {
        Some(seconds) => Duration::from_secs(seconds.min(MAX_LIFETIME_SECONDS)),
        None => DEFAULT_LIFETIME,
    }
}

fn token_failure(status: StatusCode, body: &Value) -> Failure {
    let mut message = format!("the OAuth server gave no token: {status}");
    if let Some(code) = body["error"].as_str()
        && STANDARD_ERROR_CODES.contains(&code)
    {
        message += &format!(" ({code})");
    }
    match status.as_u16() {
        429 | 500.. => Reason::Unavailable.because(message).hint("try again"),
        _ => Reason::Unauthorized
            .because(message)
            .hint("the operator must check the client's settings, or set a new refresh token"),
    }
}
