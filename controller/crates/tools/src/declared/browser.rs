//! The type `browser`: Chromium renders a page in the sandbox, so it reaches only the hosts that the sandbox may.

use std::time::Instant;

use sandboxctl_host::net;
use sandboxctl_sandbox::{ProgramOutput, describe_exit};
use sandboxd_proto::{Reason, Result, daemon::StartRequest};
use serde_json::{Value, json};
use url::Url;

use super::{build::ToolTable, request::RequestTemplate};
use crate::{
    tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER, Page},
    web::fetch,
};

/// Chromium's own sandbox needs namespaces that a sandbox may not make. Scripts get five seconds of the page's own time.
const SCRIPT: &str = r#"profile=$(mktemp -d) || exit
trap 'rm -rf "$profile"' EXIT
chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --disable-background-networking \
  --disable-component-update --user-data-dir="$profile" --virtual-time-budget=5000 --dump-dom "$SANDBOXD_PAGE""#;

pub(super) struct Browser {
    /// The declared URL. If it is `None`, the model gives the URL.
    url: Option<RequestTemplate>,
}

impl Browser {
    pub(super) fn new(table: &mut ToolTable<'_>) -> Result<Self> {
        if table.declared.url.is_some() {
            return Ok(Self {
                url: Some(RequestTemplate::new(table)?),
            });
        }
        table.set_string_input("url", "The address, starting with https:// or http://.");
        Ok(Self { url: None })
    }

    fn url(&self, input: &Value) -> Result<Url> {
        match &self.url {
            Some(template) => Ok(template.render(input)?.url),
            None => fetch::parse_url(input["url"].as_str().unwrap_or_default()),
        }
    }
}

/// Extracts the error code from the page that Chromium renders in place of one that it cannot load.
fn error_page_code(page: &str) -> Option<&str> {
    if !page.contains(r#"id="main-frame-error""#) {
        return None;
    }
    let (_, rest) = page.split_once(r#"<div class="error-code">"#)?;
    rest.split('<').next()
}

/// Extracts a code such as `ERR_CONNECTION_REFUSED` from Chromium's standard error.
fn net_error_code(stderr: &str) -> Option<&str> {
    stderr.split("net::").nth(1)?.split_whitespace().next()
}

#[tonic::async_trait]
impl Action for Browser {
    fn location(&self) -> Location {
        Location::Remote
    }

    fn needs_sandbox(&self) -> bool {
        true
    }

    fn describe(&self, input: &Value) -> Result<Option<String>> {
        Ok(Some(self.url(input)?.into()))
    }

    async fn run(&self, input: &Value, context: &Context) -> Result<ActionOutput, ActionError> {
        let url = self.url(input)?;
        let started_at = Instant::now();
        let daemon = context.daemon().await.map_err(ActionError::harmless)?;
        let request = StartRequest {
            script: Some(SCRIPT.into()),
            env: [("SANDBOXD_PAGE".into(), url.to_string())].into(),
            init: context
                .sandbox
                .spec
                .machine
                .init
                .clone()
                .unwrap_or_default(),
            ..Default::default()
        };
        let ProgramOutput {
            stdout,
            stderr_tail,
            exit,
        } = daemon.run(request, b"", MAX_ANSWER).await?;
        let (host, port) = net::endpoint(&url)?;
        for refusal in context.sandbox.gateway.refused_since(started_at) {
            if refusal.blocks(&host, port) {
                let failure = Reason::BlockedAddress.because(refusal.message);
                return Err(ActionError::harmless(failure));
            }
        }
        let page = String::from_utf8_lossy(&stdout);
        let page_error = error_page_code(&page);
        if page_error.is_some() || exit.code != Some(0) || page.trim().is_empty() {
            let cause = match page_error.or_else(|| net_error_code(&stderr_tail)) {
                Some(code) => code.to_owned(),
                None => describe_exit(&exit),
            };
            let failure = Reason::Rejected.because(format!("the page did not load: {cause:.60}"));
            return Err(failure
                .hint("check the address, and that the sandbox may reach its host")
                .into());
        }
        let read_page = context.toolbox.page_reader();
        let Page { title, text } = read_page(stdout, &url).await?;
        let shown = format!("Source: {url}\nTitle: {title:.300}\n\n{text}");
        Ok(ActionOutput {
            text: Some(shown),
            ..json!({"url": url.as_str(), "title": title, "text": text}).into()
        })
    }
}
