//! The types `http` and `webhook`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{
    Method, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderMap, LOCATION},
};
use sandboxctl_config::{HostPattern, ToolType};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard},
    time::now_ms,
};
use sandboxd_proto::{Failure, Reason, Result, controller::Image};
use secrecy::ExposeSecret;
use serde_json::Value;
use sha2::Sha256;
use url::Url;

use super::{
    auth::{Authenticator, Credential},
    build::ToolTable,
    request::{Request, RequestTemplate},
};
use crate::tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER, ToolServices};

const MAX_REDIRECTS: usize = 5;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

pub(super) struct Http {
    request: RequestTemplate,
    authenticator: Authenticator,
    /// The hosts that a redirect may lead to, besides the tool's own origin.
    allowed: Vec<HostPattern>,
}

impl Http {
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        let request = RequestTemplate::new(table)?;
        let allowed = table.declared.allowed_domains.clone();
        if table.declared.kind == Some(ToolType::Webhook) {
            table.required("signing_key", &table.declared.signing_key)?;
        }
        let (host, port) = net::endpoint(&request.origin)
            .map_err(|failure| table.setup_error("url", "has a wrong url", failure.message))?;
        if !allowed.is_empty() && !allowed.iter().any(|pattern| pattern.matches(&host, port)) {
            return Err(table.setup_error(
                "allowed_domains",
                format_args!("calls {host}, which its allowed_domains lack"),
                "add it",
            ));
        }
        Ok(Self {
            request,
            authenticator: Authenticator::new(table)?,
            allowed,
        })
    }

    /// Sends the request and follows redirects. Once a redirect leaves the origin, no header or credential is sent.
    ///
    /// Sets `has_acted` if a request that writes gets a 302 or 303, which may mean that the write took effect.
    async fn send(
        &self,
        input: &Value,
        credential: &Credential,
        context: &Context,
        has_acted: &mut bool,
    ) -> Result<Response, ActionError> {
        let net = context
            .sandbox
            .gateway
            .net()
            .map_err(ActionError::harmless)?;
        let Request {
            mut method,
            mut url,
            mut headers,
            mut body,
        } = self.request.render(input).map_err(ActionError::harmless)?;
        headers.extend(credential.headers.clone());
        if let Some(key) = &credential.signing_key {
            let payload = body.as_deref().unwrap_or_default();
            headers.extend(signature(key.expose_secret(), &context.call_id, payload)?);
        }
        // The operator chose the origin, so it is trusted. This is set once a redirect has left it.
        let mut external_guard = None;
        for hop in 0..=MAX_REDIRECTS {
            let mut address = url.clone();
            if external_guard.is_none()
                && let Some((name, key)) = &credential.query
            {
                address
                    .query_pairs_mut()
                    .append_pair(name, key.expose_secret());
            }
            let guard = external_guard.as_ref().unwrap_or(&Guard::TRUSTING);
            let mut request = net
                .request(method.clone(), address, guard, Encoding::Decoded)?
                .headers(headers.clone());
            if let Some(body) = &body {
                request = request.body(body.clone());
            }
            let response = request.send().await.map_err(|error| ActionError {
                is_harmless: hop == 0 && error.is_connect(),
                ..net::failure(error).into()
            })?;
            let Some(mut target) = redirect_target(&response, &url) else {
                return Ok(response);
            };

            let status = response.status().as_u16();
            if matches!(status, 302 | 303) && !is_read(&method) {
                *has_acted = true;
            }
            if let Some((name, _)) = &credential.query {
                remove_query_parameter(&mut target, name);
            }
            if status == 303 {
                method = Method::GET;
                body = None;
            }

            let (host, port) = net::endpoint(&target)?;
            let is_external =
                external_guard.is_some() || target.origin() != self.request.origin.origin();
            let may_follow = if is_external {
                let is_allowed = self
                    .allowed
                    .iter()
                    .any(|pattern| pattern.admits(&host, port));
                let leaks_credential = credential.redact_text(target.as_str()) != target.as_str();
                is_allowed && is_read(&method) && body.is_none() && !leaks_credential
            } else {
                // A 301 or 302 does not say whether to repeat a write.
                is_read(&method) || !matches!(status, 301 | 302)
            };
            if !may_follow {
                let hint = "the operator can change the tool's url, or for a GET add that host to its allowed_domains";
                let problem = credential.redact_text(&format!(
                    "the service redirects to {host}:{port}, which was not followed"
                ));
                return Err(Reason::Rejected.because(problem).hint(hint).into());
            }
            if is_external {
                external_guard = Some(Guard::new(
                    "network.allow_private",
                    &context.spec.network.allow_private,
                ));
                headers.clear();
            }
            url = target;
        }
        Err(Reason::Rejected
            .because(format!(
                "the service redirects more than {MAX_REDIRECTS} times"
            ))
            .into())
    }
}

fn is_read(method: &Method) -> bool {
    method == Method::GET || method == Method::HEAD
}

/// The URL that `response` redirects to, or `None` if it is not a valid redirect.
fn redirect_target(response: &Response, base: &Url) -> Option<Url> {
    if !matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308) {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    base.join(location).ok()
}

fn remove_query_parameter(url: &mut Url, name: &str) {
    if url.query().is_none() {
        return;
    }
    let mut pairs: Vec<_> = url.query_pairs().into_owned().collect();
    pairs.retain(|(parameter, _)| parameter != name);
    url.query_pairs_mut().clear().extend_pairs(pairs);
}

#[tonic::async_trait]
impl Action for Http {
    fn location(&self) -> Location {
        Location::Remote
    }

    fn describe(&self, input: &Value) -> Result<Option<String>> {
        let Request {
            method,
            url,
            headers,
            body,
        } = self.request.render(input)?;
        let mut text = format!("{method} {url}");
        for (name, value) in &headers {
            text += &format!("\n{name}: {}", String::from_utf8_lossy(value.as_bytes()));
        }
        if let Some(body) = body {
            text += &format!("\n\n{body}");
        }
        Ok(Some(text))
    }

    fn check_setup(&self, services: &ToolServices) -> Result<()> {
        self.authenticator.check_setup(services)
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        // If the network settings are wrong, nothing is sent.
        context.net().map_err(ActionError::harmless)?;
        self.authenticator
            .require_user_token(&context.services)
            .map_err(ActionError::harmless)?;
        let mut has_acted = false;
        let mut rejected_token = None;
        let answer = loop {
            let credential = self
                .authenticator
                .credential(&context.services, rejected_token.as_ref())
                .await
                .map_err(ActionError::harmless)?;
            let response = match self.send(input, &credential, context, &mut has_acted).await {
                Ok(response) => response,
                Err(action_error) => break Err(action_error),
            };
            // An access token can be revoked before it expires. A request that got a 401 was not carried out, so retry
            // once with a new token.
            let should_retry = response.status() == StatusCode::UNAUTHORIZED
                && credential.access_token.is_some()
                && rejected_token.is_none()
                && !has_acted;
            if !should_retry {
                break read_response(response, &credential).await;
            }
            rejected_token = credential.access_token;
        };
        // The caller decides from the tool's safety whether `may_have_acted` matters.
        answer.map_err(|action_error| ActionError {
            may_have_acted: has_acted,
            ..action_error
        })
    }
}

async fn read_response(
    response: Response,
    credential: &Credential,
) -> Result<ActionOutput, ActionError> {
    let status = response.status();
    let retry_delay = net::retry_after(response.headers());
    let content_type = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
        .to_lowercase();
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    let charset = net::charset(response.headers());
    let body = net::whole_body(response, MAX_ANSWER).await?;
    let http_status = Some(status.as_u16());
    if status.is_success() && IMAGE_TYPES.contains(&media_type) {
        let images = vec![Image {
            media_type: media_type.into(),
            data: body.into(),
        }];
        return Ok(ActionOutput {
            value: format!("An image of type {media_type}").into(),
            text: None,
            http_status,
            images,
        });
    }
    let text = match crate::web::charset::decode(&body, charset).text {
        text if text.contains('\0') => format!("{} bytes that are not text", body.len()),
        text => credential.redact_text(&text),
    };
    if !status.is_success() {
        return Err(ActionError {
            retry_delay,
            tool_output: text,
            ..status_failure(status, retry_delay).into()
        });
    }
    let mut value = parse_body(&text, media_type);
    credential.redact_json(&mut value);
    Ok(ActionOutput {
        value,
        text: Some(text),
        http_status,
        images: Vec::new(),
    })
}

/// Parses a body that is declared as JSON or looks like it. Any other body becomes a string, or null if it is empty.
fn parse_body(text: &str, media_type: &str) -> Value {
    let is_json = media_type.ends_with("json") || text.trim_start().starts_with(['{', '[']);
    if is_json && let Ok(value) = serde_json::from_str(text) {
        return value;
    }
    if text.is_empty() {
        Value::Null
    } else {
        text.into()
    }
}

fn status_failure(status: StatusCode, retry_delay: Option<Duration>) -> Failure {
    let wait = match retry_delay {
        Some(delay) => format!("try again in {} seconds", delay.as_secs()),
        None => "try again later".to_owned(),
    };
    let (reason, hint) = match status.as_u16() {
        401 | 403 => (
            Reason::Unauthorized,
            "its credential may not allow this; tell the user",
        ),
        404 | 410 => (Reason::NotFound, "check the input"),
        429 => (Reason::RateLimited, wait.as_str()),
        408 | 500.. => (Reason::Unavailable, wait.as_str()),
        _ => (Reason::Rejected, "check the input"),
    };
    reason
        .because(format!("the service answered {status}"))
        .hint(hint)
}

/// The signature headers of the Standard Webhooks specification. `id` is the call's ID, so a receiver can tell a retry
/// from a new call.
fn signature(key: &str, id: &str, body: &str) -> Result<HeaderMap> {
    let invalid_key = || {
        Reason::Setup
            .because("the signing key starts with whsec_, and the rest is not base64")
            .hint("set it again")
    };
    let key = match key.strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| invalid_key())?,
        None => key.as_bytes().to_vec(),
    };
    let time = (now_ms() / 1000).to_string();
    let mac = Hmac::<Sha256>::new_from_slice(&key)
        .map_err(|_| invalid_key())?
        .chain_update(format!("{id}.{time}.{body}"));
    let signed = format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()));
    let mut headers = HeaderMap::new();
    headers.insert("webhook-id", net::sensitive(id)?);
    headers.insert("webhook-timestamp", net::sensitive(&time)?);
    headers.insert("webhook-signature", net::sensitive(&signed)?);
    Ok(headers)
}
