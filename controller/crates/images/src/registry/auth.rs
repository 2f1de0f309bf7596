//! Answers a registry's challenge, with Docker's login or with a token that was issued for it.

use base64::prelude::{BASE64_STANDARD, Engine};
use http_auth::ChallengeRef;
use reqwest::{
    Method, Url,
    header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE},
};
use sandboxctl_host::{docker_login::DockerCredential, net};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

use super::Repository;

const MAX_TOKEN_RESPONSE_BYTES: usize = 1 << 20;

impl Repository<'_> {
    /// Returns a value for the `Authorization` header, or `None` if there is nothing to offer.
    pub(super) async fn answer_challenge(
        &self,
        headers: &HeaderMap,
        login: Option<DockerCredential>,
    ) -> Result<Option<HeaderValue>> {
        let mut challenges = Vec::new();
        for header in headers.get_all(WWW_AUTHENTICATE) {
            let header = header.to_str().unwrap_or_default();
            challenges.extend(http_auth::parse_challenges(header).unwrap_or_default());
        }
        let bearer = challenges
            .iter()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        match (bearer, login) {
            (Some(challenge), login) => self.fetch_token(challenge, login).await.map(Some),
            (None, Some(DockerCredential::UsernamePassword(user, password))) => {
                basic(&user, &password).map(Some)
            }
            (None, _) => Ok(None),
        }
    }

    async fn fetch_token(
        &self,
        challenge: &ChallengeRef<'_>,
        login: Option<DockerCredential>,
    ) -> Result<HeaderValue> {
        let realm = parameter(challenge, "realm").unwrap_or_default();
        let mut url = Url::parse(&realm).map_err(|_| no_token())?;
        // After a redirect the repository may have another path. A login is never used for a scope that a server chooses.
        let scope = parameter(challenge, "scope")
            .filter(|_| login.is_none())
            .unwrap_or_else(|| format!("repository:{}:pull", self.path));
        let mut fields = vec![("scope", scope)];
        if let Some(service) = parameter(challenge, "service") {
            fields.push(("service", service));
        }
        let response = if let Some(DockerCredential::IdentityToken(token)) = login {
            fields.push(("grant_type", "refresh_token".into()));
            fields.push(("client_id", "sandboxctl".into()));
            fields.push(("refresh_token", token));
            net::send(self.request(Method::POST, url)?.form(&fields)).await?
        } else {
            url.query_pairs_mut().extend_pairs(&fields);
            let authorization = match login {
                Some(DockerCredential::UsernamePassword(user, password)) => {
                    Some(basic(&user, &password)?)
                }
                _ => None,
            };
            self.follow(&url, 0, authorization.as_ref()).await?
        };
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let body = net::body(response, MAX_TOKEN_RESPONSE_BYTES).await?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let token = body["token"]
            .as_str()
            .or(body["access_token"].as_str())
            .ok_or_else(no_token)?;
        net::sensitive(&format!("Bearer {token}")).map_err(|_| no_token())
    }
}

fn parameter(challenge: &ChallengeRef<'_>, name: &str) -> Option<String> {
    let (_, value) = challenge
        .params
        .iter()
        .find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.to_unescaped())
}

fn basic(user: &str, password: &str) -> Result<HeaderValue> {
    net::sensitive(&format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{user}:{password}"))
    ))
}

fn no_token() -> Failure {
    Reason::Rejected
        .because("the registry asks for a token, and issues none")
        .hint("ask whoever runs it")
}
