//! Models behind an OpenAI-compatible API. Every request is made here on the host, where the key is.

mod chat;
mod embeddings;
mod finish;
mod media;

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response, StatusCode, header::AUTHORIZATION};
use sandboxctl_config::Endpoint;
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, Net},
    secrets::Secrets,
};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::ExposeSecret;
use serde_json::Value;

pub use self::{
    chat::{Reply, ToolCall},
    finish::Finish,
};

const RETRIES: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// A server that asks for more is not waited for.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A model may think, or draw, for long before it sends anything.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ANSWER: usize = 64 << 20;

pub struct Model<'a> {
    pub endpoint: &'a Endpoint,
    pub net: &'a Net,
    pub secrets: &'a Secrets,
}

impl Model<'_> {
    fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let mut url = self.endpoint.base_url.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let request = self
            .net
            .request(method, url, &Guard::TRUSTING, Encoding::Decoded)?;
        let Some(key) = &self.endpoint.key else {
            return Ok(request);
        };
        let key = self.secrets.get(&key.secret)?;
        Ok(request.header(
            AUTHORIZATION,
            net::sensitive(&format!("Bearer {}", key.expose_secret()))?,
        ))
    }

    /// Adds the model's name and its parameters. No secret goes along, and no field that is null.
    fn with_parameters(&self, mut fields: Value) -> serde_json::Map<String, Value> {
        self.secrets.redactor().json(&mut fields);
        let mut all = self.endpoint.parameters.clone();
        all.extend(
            fields
                .as_object_mut()
                .map(std::mem::take)
                .into_iter()
                .flatten()
                .filter(|(_, value)| !value.is_null()),
        );
        all.insert("model".into(), self.endpoint.name.as_str().into());
        all
    }

    async fn post(&self, path: &[&str], fields: Value) -> Result<Response> {
        let body = self.with_parameters(fields);
        self.send(|| Ok(self.request(Method::POST, path)?.json(&body)))
            .await
    }

    /// Tries again where the API's own clients do.
    async fn send(&self, request: impl Fn() -> Result<RequestBuilder>) -> Result<Response> {
        let mut tries = 0;
        loop {
            let silent = |_| {
                Reason::TimedOut.because(format!(
                    "{} sent nothing for 10 minutes",
                    self.endpoint.name
                ))
            };
            let (failure, may_retry, asked) = match tokio::time::timeout(TIMEOUT, request()?.send())
                .await
                .map_err(silent)?
            {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => {
                    let advice = response
                        .headers()
                        .get("x-should-retry")
                        .map(|advice| advice == "true");
                    let (asked, failure) =
                        (net::retry_after(&response), self.refusal(response).await);
                    let may_retry = advice.unwrap_or(failure.reason.retryable());
                    (failure, may_retry, asked)
                }
                Err(error) => {
                    let failure = net::failure(error);
                    let may_retry = failure.reason.retryable();
                    (failure, may_retry, None)
                }
            };
            let pause = asked.unwrap_or(FIRST_PAUSE * (1 << tries));
            if !may_retry || tries == RETRIES || pause > LONGEST_PAUSE {
                return Err(failure);
            }
            tokio::time::sleep(pause).await;
            tries += 1;
        }
    }

    async fn refusal(&self, response: Response) -> Failure {
        let status = response.status();
        let body = net::body(response, 64 << 10).await.unwrap_or_default();
        let error = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let words = error["error"]["message"]
            .as_str()
            .or(error["error"].as_str())
            .map(Into::into);
        // A secret must be found before a cut can halve it.
        let words = self
            .secrets
            .redactor()
            .text(&words.unwrap_or_else(|| String::from_utf8_lossy(&body)))
            .into_owned();
        let (reason, hint) = match status {
            _ if error["error"]["code"] == "insufficient_quota" => {
                (Reason::NoCredit, "add credit to the account")
            }
            StatusCode::PAYMENT_REQUIRED => (Reason::NoCredit, "add credit to the account"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                (Reason::Unauthorized, "the operator must check its key")
            }
            StatusCode::TOO_MANY_REQUESTS => (Reason::RateLimited, "try again later"),
            StatusCode::NOT_FOUND => (
                Reason::Rejected,
                "check its name, and its base_url, which often ends in /v1",
            ),
            StatusCode::REQUEST_TIMEOUT | StatusCode::CONFLICT => {
                (Reason::Unavailable, "try again")
            }
            _ if status.is_server_error() => (Reason::Unavailable, "try again"),
            _ => (
                Reason::Rejected,
                "change the request, or the profile's settings for this model",
            ),
        };
        reason
            .because(format!(
                "the API of the model {} answered {status}: {:.500}",
                self.endpoint.name,
                words.trim()
            ))
            .hint(hint)
    }

    async fn read<T: serde::de::DeserializeOwned>(&self, response: Response) -> Result<T> {
        serde_json::from_slice(&net::whole_body(response, MAX_ANSWER).await?)
            .map_err(|_| self.garbled())
    }

    fn garbled(&self) -> Failure {
        Reason::Rejected
            .because(format!(
                "the answer of {} is not what an OpenAI-compatible API gives",
                self.endpoint.name
            ))
            .hint("check its base_url")
    }
}
