//! A client for OpenAI-compatible model APIs. Every request is made on the host, so the API key never enters a sandbox.

mod chat;
mod embeddings;
mod finish;
mod media;
mod reply;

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
    finish::FinishReason,
    reply::{Reply, ToolCall},
};

const MAX_RETRIES: u32 = 2;
const INITIAL_BACKOFF: Duration = Duration::from_millis(500);
/// A request is not retried if the server asks for a longer delay than this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// A model may work for minutes before it sends anything.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_RESPONSE_BYTES: usize = 64 << 20;
const MAX_ERROR_BODY_BYTES: usize = 64 << 10;

/// A client for one model.
pub struct Model<'a> {
    pub endpoint: &'a Endpoint,
    pub net: &'a Net,
    pub secrets: &'a Secrets,
}

struct FailedAttempt {
    failure: Failure,
    is_retryable: bool,
    /// The delay that the server asked for.
    retry_after: Option<Duration>,
}

impl Model<'_> {
    /// Builds a request for a path below the base URL, with the API key.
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
        let authorization = net::sensitive(&format!("Bearer {}", key.expose_secret()))?;
        Ok(request.header(AUTHORIZATION, authorization))
    }

    /// Lays `fields` over the profile's parameters, and adds the model's name. Redacts `fields`, and drops null ones.
    fn request_body(&self, mut fields: Value) -> serde_json::Map<String, Value> {
        self.secrets.redactor().json(&mut fields);
        let mut body = self.endpoint.parameters.clone();
        if let Value::Object(fields) = fields {
            for (name, value) in fields {
                if !value.is_null() {
                    body.insert(name, value);
                }
            }
        }
        body.insert("model".into(), self.endpoint.name.as_str().into());
        body
    }

    async fn get(&self, path: &[&str]) -> Result<Response> {
        self.send_with_retries(|| self.request(Method::GET, path))
            .await
    }

    async fn post(&self, path: &[&str], fields: Value) -> Result<Response> {
        let body = self.request_body(fields);
        self.send_with_retries(|| Ok(self.request(Method::POST, path)?.json(&body)))
            .await
    }

    /// Retries in the same cases as OpenAI's own clients. Returns only a successful response.
    async fn send_with_retries(
        &self,
        build_request: impl Fn() -> Result<RequestBuilder>,
    ) -> Result<Response> {
        let mut retries = 0;
        loop {
            let sending = build_request()?.send();
            let Ok(result) = tokio::time::timeout(IDLE_TIMEOUT, sending).await else {
                let name = &self.endpoint.name;
                return Err(Reason::TimedOut.because(format!("{name} sent nothing for 10 minutes")));
            };
            let attempt = match result {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) => self.read_error_response(response).await,
                Err(error) => {
                    let failure = net::failure(error);
                    FailedAttempt {
                        is_retryable: failure.reason.retryable(),
                        retry_after: None,
                        failure,
                    }
                }
            };
            let delay = attempt.retry_after.unwrap_or(backoff(retries));
            if !attempt.is_retryable || retries == MAX_RETRIES || delay > MAX_RETRY_DELAY {
                return Err(attempt.failure);
            }
            tokio::time::sleep(delay).await;
            retries += 1;
        }
    }

    async fn read_error_response(&self, response: Response) -> FailedAttempt {
        let should_retry = response
            .headers()
            .get("x-should-retry")
            .map(|value| value == "true");
        let retry_after = net::retry_after(response.headers());
        let failure = self.status_failure(response).await;
        FailedAttempt {
            is_retryable: should_retry.unwrap_or(failure.reason.retryable()),
            retry_after,
            failure,
        }
    }

    async fn status_failure(&self, response: Response) -> Failure {
        let status = response.status();
        let body = net::body(response, MAX_ERROR_BODY_BYTES)
            .await
            .unwrap_or_default();
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let error = &json["error"];
        let message = match error["message"].as_str().or(error.as_str()) {
            Some(message) => message.into(),
            None => String::from_utf8_lossy(&body),
        };
        // Redacted before it is truncated, since half a secret would not be recognized.
        let message = self.secrets.redactor().text(&message);
        let (reason, hint) = match status {
            _ if error["code"] == "insufficient_quota" => {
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
                message.trim()
            ))
            .hint(hint)
    }

    async fn read_json<T: serde::de::DeserializeOwned>(&self, response: Response) -> Result<T> {
        let body = net::whole_body(response, MAX_RESPONSE_BYTES).await?;
        serde_json::from_slice(&body).map_err(|_| self.malformed_response())
    }

    fn malformed_response(&self) -> Failure {
        Reason::Rejected
            .because(format!(
                "the answer of {} is not what an OpenAI-compatible API gives",
                self.endpoint.name
            ))
            .hint("check its base_url")
    }
}

fn backoff(retries: u32) -> Duration {
    INITIAL_BACKOFF * (1 << retries)
}
