//! The tools of the `web` option. They run on the host, and all that they bring is wrapped as untrusted.

mod fetch;
mod search;

use sandboxctl_config::WebSettings;
use sandboxctl_host::net::Guard;
use sandboxctl_sandbox::Spec;
use sandboxd_proto::{Reason, Result};

pub use self::{
    fetch::{RssFeedReader, WebFetch},
    search::WebSearch,
};
use crate::web::extract::Item;

fn settings(spec: &Spec) -> Result<&WebSettings> {
    spec.web
        .as_ref()
        .ok_or_else(|| Reason::Setup.because("the profile has no web option"))
}

pub(super) fn guard(spec: &Spec) -> Guard {
    Guard::new(
        "web.allow_private",
        spec.web.as_ref().map_or(&[], |web| &web.allow_private),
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
