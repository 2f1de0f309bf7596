//! The tools of the `web` option. They run on the host, and all that they bring is wrapped as untrusted.

mod engines;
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

pub(crate) use self::{
    fetch::{RssFeedReader, WebFetch},
    search::WebSearch,
};

fn settings(spec: &Spec) -> Result<&WebSettings> {
    spec.tools
        .web
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile has no web option"))
}

pub(super) fn guard(spec: &Spec) -> Guard {
    Guard::new(
        "web.allow_private",
        spec.tools
            .web
            .as_ref()
            .map_or(&[], |web| &web.allow_private),
    )
}

fn list(items: &[Item]) -> String {
    let entry = |(
        number,
        Item {
            title,
            url,
            published,
            summary,
        },
    ): (usize, &Item)| {
        let lines = [
            url.as_str(),
            published.as_deref().unwrap_or_default(),
            summary,
        ]
        .into_iter()
        .filter(|line| !line.is_empty());
        format!(
            "{number}. {title}\n{}\n",
            lines.map(|line| format!("   {line}\n")).collect::<String>()
        )
    };
    (1..).zip(items).map(entry).collect()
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
