//! The type `browser`: Chromium renders a page in the sandbox, so it reaches only the hosts that the sandbox may.

use std::time::Instant;

use sandboxctl_host::net;
use sandboxctl_sandbox::{Ran, describe_exit};
use sandboxd_proto::{Reason, Result, daemon::StartRequest};
use serde_json::{Value, json};
use url::Url;

use super::{build::Table, request::Form};
use crate::{
    tool::{Action, ActionError, ActionOutput, Context, Location, MAX_ANSWER, Page},
    web::fetch,
};

/// Chromium's own sandbox needs namespaces that a sandbox may not make. Scripts get five seconds of the page's own time.
const SCRIPT: &str = r#"profile=$(mktemp -d) || exit
trap 'rm -rf "$profile"' EXIT
chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-first-run --disable-background-networking \
  --disable-component-update --user-data-dir="$profile" --virtual-time-budget=5000 --dump-dom "$SANDBOXD_PAGE""#;

/// Without a form, the model gives the address.
pub(super) struct Browser(Option<Form>);

impl Browser {
    pub(super) fn new(table: &mut Table<'_>) -> Result<Self> {
        if table.declared.url.is_some() {
            return Form::new(table).map(|form| Self(Some(form)));
        }
        table.input["properties"] = json!({"url": {"type": "string", "description": "The address, starting with https:// or http://."}});
        table.input["required"] = json!(["url"]);
        Ok(Self(None))
    }

    fn url(&self, input: &Value) -> Result<Url> {
        self.0.as_ref().map_or_else(
            || fetch::parse_url(input["url"].as_str().unwrap_or_default()),
            |form| Ok(form.fill(input)?.url),
        )
    }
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
        let (url, start, daemon) = (
            self.url(input)?,
            Instant::now(),
            context.daemon().await.map_err(ActionError::harmless)?,
        );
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
        let Ran {
            stdout,
            complaint,
            exit,
        } = daemon.run(request, b"", MAX_ANSWER).await?;
        let (host, port) = net::endpoint(&url)?;
        let refused = context.sandbox.gateway.refused_since(start);
        if let Some(words) = refused.iter().find(|words| {
            words.starts_with(&format!("{host} ")) || words.starts_with(&format!("{host}:{port} "))
        }) {
            return Err(ActionError::harmless(Reason::BlockedAddress.because(words)));
        }
        let page = String::from_utf8_lossy(&stdout);
        // For a page that it cannot load, Chromium renders one of its own.
        let own_error = page
            .split_once(r#"<div class="error-code">"#)
            .filter(|_| page.contains(r#"id="main-frame-error""#))
            .and_then(|(_, rest)| rest.split('<').next());
        if own_error.is_some() || exit.code != Some(0) || page.trim().is_empty() {
            let code =
                own_error.or_else(|| complaint.split("net::").nth(1)?.split_whitespace().next());
            let failure = Reason::Rejected.because(format!(
                "the page did not load: {:.60}",
                code.map_or_else(|| describe_exit(&exit), str::to_owned)
            ));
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
