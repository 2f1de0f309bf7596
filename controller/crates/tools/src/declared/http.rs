//! The types `http` and `webhook`.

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
    stamp::now_ms,
};
use sandboxd_proto::{Reason, Result, controller::Image};
use secrecy::ExposeSecret;
use serde_json::Value;
use sha2::Sha256;

use super::{
    auth::{Access, Credential},
    build::Table,
    request::{Form, Request},
};
use crate::tool::{
    Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER, ProviderContext,
};

const MAX_REDIRECTS: usize = 5;
const IMAGES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

pub(super) struct Http {
    form: Form,
    access: Access,
    /// Where a redirect may lead, besides its own origin.
    allowed: Vec<HostPattern>,
}

impl Http {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        let (form, allowed) = (Form::new(table)?, table.declared.allowed_domains.clone());
        if table.declared.kind == Some(ToolType::Webhook) {
            table.required("signing_key", &table.declared.signing_key)?;
        }
        let (host, port) = net::endpoint(&form.origin)
            .map_err(|failure| table.refuse("url", "has a wrong url", failure.message))?;
        if !allowed.is_empty() && !allowed.iter().any(|pattern| pattern.matches(&host, port)) {
            return Err(table.refuse(
                "allowed_domains",
                format_args!("calls {host}, which its allowed_domains lack"),
                "add it",
            ));
        }
        Ok(Self {
            form,
            access: Access::new(table)?,
            allowed,
        })
    }

    /// Follows redirects. Once one has left the origin, no header and no credential goes along. One that
    /// answers a change may mean that the change is made, and sets `has_acted`.
    async fn exchange(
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
        } = self.form.fill(input).map_err(ActionError::harmless)?;
        headers.extend(credential.headers.clone());
        if let Some(key) = &credential.signing_key {
            headers.extend(signature(
                key.expose_secret(),
                &context.call_id,
                body.as_deref().unwrap_or_default(),
            )?);
        }
        let mut guard = None;
        for hop in 0..=MAX_REDIRECTS {
            let mut address = url.clone();
            if let Some((name, key)) = credential.query.as_ref().filter(|_| guard.is_none()) {
                address
                    .query_pairs_mut()
                    .append_pair(name, key.expose_secret());
            }
            let request = net.request(
                method.clone(),
                address,
                guard.as_ref().unwrap_or(&Guard::TRUSTING),
                Encoding::Decoded,
            )?;
            let request = body
                .clone()
                .into_iter()
                .fold(request.headers(headers.clone()), |request, body| {
                    request.body(body)
                });
            let response = request.send().await.map_err(|error| ActionError {
                is_harmless: hop == 0 && error.is_connect(),
                ..net::failure(error).into()
            })?;
            let status = response.status().as_u16();
            let target = response
                .headers()
                .get(LOCATION)
                .and_then(|target| url.join(target.to_str().ok()?).ok());
            let Some(mut target) = target.filter(|_| [301, 302, 303, 307, 308].contains(&status))
            else {
                return Ok(response);
            };
            *has_acted |=
                [302, 303].contains(&status) && ![Method::GET, Method::HEAD].contains(&method);
            if let Some((name, _)) = credential
                .query
                .as_ref()
                .filter(|_| target.query().is_some())
            {
                let others = Vec::from_iter(
                    target
                        .query_pairs()
                        .into_owned()
                        .filter(|(own, _)| own != name),
                );
                target.query_pairs_mut().clear().extend_pairs(others);
            }
            if status == 303 {
                (method, body) = (Method::GET, None);
            }
            let ((host, port), is_read) = (
                net::endpoint(&target)?,
                [Method::GET, Method::HEAD].contains(&method),
            );
            let leaves = guard.is_some() || target.origin() != self.form.origin.origin();
            let is_allowed = self
                .allowed
                .iter()
                .any(|pattern| pattern.admits(&host, port))
                && body.is_none();
            if leaves
                && !(is_allowed
                    && is_read
                    && credential.hide_in_text(target.as_str()) == target.as_str())
                || status < 303 && !is_read
            {
                let hint = "the operator can change the tool's url, or for a GET add that host to its allowed_domains";
                let problem = credential.hide_in_text(&format!(
                    "the service redirects to {host}:{port}, which was not followed"
                ));
                return Err(Reason::Rejected.because(problem).hint(hint).into());
            }
            if leaves {
                guard = Some(Guard::new(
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
        } = self.form.fill(input)?;
        let headers = headers.iter().map(|(name, value)| {
            format!("\n{name}: {}", String::from_utf8_lossy(value.as_bytes()))
        });
        let body = body.map(|body| format!("\n\n{body}")).unwrap_or_default();
        Ok(Some(format!(
            "{method} {url}{}{body}",
            headers.collect::<String>()
        )))
    }

    fn check_setup(&self, services: &ProviderContext) -> Result<()> {
        self.access.check_setup(services)
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        // If the network settings are wrong, nothing is sent.
        context.net().map_err(ActionError::harmless)?;
        self.access
            .has_end_user(context)
            .map_err(ActionError::harmless)?;
        let (mut has_acted, mut refused) = (false, None);
        let answer = loop {
            let credential = self
                .access
                .credential(context, refused.as_ref())
                .await
                .map_err(ActionError::harmless)?;
            let response = match self
                .exchange(input, &credential, context, &mut has_acted)
                .await
            {
                Ok(response) => response,
                Err(action_error) => break Err(action_error),
            };
            // A token can end before its time. A request that was turned away at the door was not carried out.
            if response.status() != StatusCode::UNAUTHORIZED
                || has_acted
                || refused.is_some()
                || credential.granted.is_none()
            {
                break read(response, &credential).await;
            }
            refused = credential.granted;
        };
        // Whether that matters depends on the tool's safety.
        answer.map_err(|action_error| ActionError {
            may_have_acted: has_acted,
            ..action_error
        })
    }
}

async fn read(response: Response, credential: &Credential) -> Result<ActionOutput, ActionError> {
    let (status, retry_delay) = (response.status(), net::retry_after(response.headers()));
    let declared = response
        .headers()
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
        .to_lowercase();
    let media_type = declared.split(';').next().unwrap_or_default().trim();
    let charset = net::charset(response.headers());
    let (body, http_status) = (
        net::whole_body(response, MAX_ANSWER).await?,
        Some(status.as_u16()),
    );
    if status.is_success() && IMAGES.contains(&media_type) && body.len() <= 5 << 20 {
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
        text => credential.hide_in_text(&text),
    };
    if status.is_success() {
        let is_json = media_type.ends_with("json") || text.trim_start().starts_with(['{', '[']);
        let parsed = serde_json::from_str(&text).ok().filter(|_| is_json);
        let mut value = parsed.unwrap_or_else(|| {
            if text.is_empty() {
                Value::Null
            } else {
                text.as_str().into()
            }
        });
        credential.hide_in_json(&mut value);
        return Ok(ActionOutput {
            value,
            text: Some(text),
            http_status,
            images: Vec::new(),
        });
    }
    let wait = retry_delay.map_or("try again later".into(), |retry_delay| {
        format!("try again in {} seconds", retry_delay.as_secs())
    });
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
    Err(ActionError {
        retry_delay,
        tool_output: text,
        ..reason
            .because(format!("the service answered {status}"))
            .hint(hint)
            .into()
    })
}

/// As Standard Webhooks has it. The ID is the call's, so a receiver can tell a retry from a new call.
fn signature(key: &str, id: &str, body: &str) -> Result<HeaderMap> {
    let unfit = || {
        Reason::Setup
            .because("the signing key starts with whsec_, and the rest is not base64")
            .hint("set it again")
    };
    let key = key
        .strip_prefix("whsec_")
        .map_or(Ok(key.into()), |encoded| BASE64_STANDARD.decode(encoded))
        .map_err(|_| unfit())?;
    let time = (now_ms() / 1000).to_string();
    let mac = Hmac::<Sha256>::new_from_slice(&key)
        .map_err(|_| unfit())?
        .chain_update(format!("{id}.{time}.{body}"));
    let signed = format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()));
    let headers = [
        ("webhook-id", id),
        ("webhook-timestamp", &time),
        ("webhook-signature", &signed),
    ];
    headers
        .into_iter()
        .map(|(name, value)| Ok((http::HeaderName::from_static(name), net::sensitive(value)?)))
        .collect()
}
