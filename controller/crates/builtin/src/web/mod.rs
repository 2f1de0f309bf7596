//! The tools of the `web` option. They run on the host, and everything they return is wrapped as untrusted.

mod engines;
mod feed;
mod fetch;
mod search;

use futures_util::future::BoxFuture;
use sandboxctl_config::WebSettings;
use sandboxctl_host::net::Guard;
use sandboxctl_parsers::web::extract::{Format, Item, extract};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::Page;
use sandboxd_proto::{Reason, Result};
use url::Url;

pub(crate) use self::{feed::RssFeedReader, fetch::WebFetch, search::WebSearch};

fn settings(spec: &Spec) -> Result<&WebSettings> {
    spec.tools
        .web
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile has no web option"))
}

/// The guard that blocks private addresses, except those in `web.allow_private`.
pub(super) fn guard(spec: &Spec) -> Guard {
    Guard::new(
        "web.allow_private",
        spec.tools
            .web
            .as_ref()
            .map_or(&[], |web| &web.allow_private),
    )
}

/// Renders search results or feed entries as a numbered list.
fn render_items(items: &[Item]) -> String {
    let mut text = String::new();
    for (number, item) in (1..).zip(items) {
        text += &format!("{number}. {}\n", item.title);
        let published = item.published.as_deref().unwrap_or_default();
        for line in [item.url.as_str(), published, &item.summary] {
            if !line.is_empty() {
                text += &format!("   {line}\n");
            }
        }
        text.push('\n');
    }
    text
}

/// The core's [`PageReader`](sandboxctl_tools::tool::PageReader).
pub(crate) fn read_page(html: Vec<u8>, url: &Url) -> BoxFuture<'_, Result<Page>> {
    Box::pin(async move {
        let extracted = extract(Format::Html, html, url, Some(encoding_rs::UTF_8)).await?;
        Ok(Page {
            title: extracted.title,
            text: extracted.text,
        })
    })
}
