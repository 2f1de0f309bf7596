//! Reads manifests and blobs from a registry, by the OCI distribution protocol.
//!
//! A registry is hostile, and chooses where its redirects and its token service lead. So every request goes through [`Net`]
//! with a [`Guard`], and every body has a limit.

mod auth;
mod download;
mod endpoint;
mod retry;

use std::collections::BTreeMap;

use reqwest::{
    Method, Response, StatusCode, Url,
    header::{ACCEPT, AUTHORIZATION, HeaderValue, LOCATION, RANGE},
};
use sandboxctl_host::{
    docker_login,
    net::{self, Encoding, Guard, Net},
};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;
use tokio::sync::Mutex;

pub(crate) use self::endpoint::Endpoint;
use self::retry::{Retries, with_deadline};
use crate::{
    ImageName,
    manifest::{Digest, MAX_DOCUMENT_BYTES, OCI_INDEX, OCI_MANIFEST, document_too_large},
    name::Version,
};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_INDEX,
    OCI_MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];
const MAX_REDIRECTS: usize = 5;
const MAX_ERROR_BYTES: usize = 16 << 10;

/// One repository of a registry or a mirror.
pub(crate) struct Repository<'a> {
    net: &'a Net,
    guard: &'a Guard,
    endpoint: Endpoint,
    path: &'a str,
    /// The variables that locate Docker's logins.
    host_env: &'a BTreeMap<String, String>,
    /// The answer to the registry's last challenge.
    authorization: Mutex<Option<HeaderValue>>,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(
        net: &'a Net,
        guard: &'a Guard,
        endpoint: Endpoint,
        name: &'a ImageName,
        host_env: &'a BTreeMap<String, String>,
    ) -> Self {
        Self {
            net,
            guard,
            endpoint,
            path: &name.repository,
            host_env,
            authorization: Mutex::default(),
        }
    }

    pub(crate) async fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        match version {
            Version::Tag(tag) => self.read(&format!("manifests/{tag}")).await,
            Version::Digest(digest) => self.read_verified("manifests", digest).await,
        }
    }

    /// Reads a small blob.
    pub(crate) async fn document(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.read_verified("blobs", digest).await
    }

    async fn read_verified(&self, kind: &str, digest: &Digest) -> Result<Vec<u8>> {
        let content = self.read(&format!("{kind}/{digest}")).await?;
        digest.verify(&Digest::of(&content))?;
        Ok(content)
    }

    async fn read(&self, resource: &str) -> Result<Vec<u8>> {
        let mut retries = Retries::FOR_DOCUMENT;
        loop {
            let response = self.get(resource, 0, &mut retries).await?;
            match with_deadline(net::body(response, MAX_DOCUMENT_BYTES + 1)).await {
                Ok(content) if content.len() > MAX_DOCUMENT_BYTES => {
                    return Err(document_too_large());
                }
                Ok(content) => return Ok(content),
                Err(failure) => retries.wait(failure, None).await?,
            }
        }
    }

    /// Requests a resource from `offset` on, until the response is a success.
    async fn get(&self, resource: &str, offset: u64, retries: &mut Retries) -> Result<Response> {
        let url = self.endpoint.url(&format!("{}/{resource}", self.path));
        loop {
            match with_deadline(self.get_authorized(&url, offset)).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => {
                    let delay = net::retry_after(response.headers());
                    retries.wait(self.refusal(response).await, delay).await?;
                }
                Err(failure) => retries.wait(failure, None).await?,
            }
        }
    }

    /// Answers a challenge if there is one. That also renews a token that has expired.
    async fn get_authorized(&self, url: &Url, offset: u64) -> Result<Response> {
        let sent = self.authorization.lock().await.clone();
        let response = self.follow(url, offset, sent.as_ref()).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        // The target of a redirect may be another registry. It must not get this one's login.
        if response.url().origin() != url.origin() {
            return match self.answer_challenge(response.headers(), None).await? {
                Some(token) => self.follow(response.url(), offset, Some(&token)).await,
                None => Ok(response),
            };
        }
        let renewed = {
            let mut current = self.authorization.lock().await;
            if *current == sent {
                let login = docker_login::find(&self.endpoint.name, self.host_env).await?;
                *current = self.answer_challenge(response.headers(), login).await?;
            }
            current.clone()
        };
        match renewed {
            Some(authorization) => self.follow(url, offset, Some(&authorization)).await,
            None => Ok(response),
        }
    }

    /// Follows redirects. Only the origin of `first` is sent `authorization`.
    async fn follow(
        &self,
        first: &Url,
        offset: u64,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self
                .request(Method::GET, url.clone())?
                .header(ACCEPT, MANIFEST_TYPES.join(", "));
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if let Some(authorization) = authorization
                && url.origin() == first.origin()
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = net::send(request).await?;
            let location = response.headers().get(LOCATION);
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) if response.status().is_redirection() => url = next,
                _ => return Ok(response),
            }
        }
        Err(Reason::Rejected
            .because("the registry redirects too often")
            .hint("ask whoever runs it"))
    }

    fn request(&self, method: Method, url: Url) -> Result<reqwest::RequestBuilder> {
        if self.endpoint.is_encrypted() && url.scheme() != "https" {
            return Err(Reason::Rejected
                .because("the registry points to an address without HTTPS")
                .hint("ask whoever runs it"));
        }
        self.net
            .request(method, url, self.guard, Encoding::Untouched)
    }

    async fn refusal(&self, response: Response) -> Failure {
        let status = response.status();
        let body = with_deadline(net::body(response, MAX_ERROR_BYTES))
            .await
            .unwrap_or_default();
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        let registry = &self.endpoint.name;
        let mut message = format!("{registry} answered {status}");
        if let Some(detail) = body["errors"][0]["message"].as_str() {
            message += &format!(": {:?}", format!("{detail:.200}"));
        }
        match status.as_u16() {
            401 | 403 => Reason::PermissionDenied.because(message).hint(format!(
                "check the name, and run `docker login {registry}` for a private image"
            )),
            404 => Reason::NotFound
                .because(message)
                .hint("check the name and the tag"),
            407 => net::proxy_refusal(407),
            429 => Reason::RateLimited
                .because(message)
                .hint("try again later, log in, or set images.mirrors"),
            408 | 500.. => Reason::Unavailable.because(message).hint("try again"),
            _ => Reason::Rejected
                .because(message)
                .hint("check that the name starts with the address of a registry"),
        }
    }
}
