//! The tools of the `web` option. They run on the host, and all that they bring is wrapped as untrusted.

mod fetch;
mod search;

use sandboxd_proto::{Reason, Result};

pub(crate) use self::{
    fetch::{RssFeedReader, WebFetch},
    search::WebSearch,
};
use crate::{
    config::WebSettings,
    sandbox::Spec,
    tool::{Context, Tool},
    web::extract::Item,
};

/// The tools whose stored output is outside text.
pub(crate) const NAMES: [&str; 3] = [WebFetch::NAME, WebSearch::NAME, RssFeedReader::NAME];

fn settings(spec: &Spec) -> Result<&WebSettings> {
    spec.web.as_ref().ok_or_else(|| Reason::Setup.because("the profile has no web option"))
}

fn refuse_secrets(text: &str, context: &Context) -> Result<()> {
    if context.secrets.redactor().finds(text.as_bytes()) {
        return Err(Reason::SecretFound
            .because("the request holds one of the operator's secrets, so it was not sent")
            .hint("leave it out"));
    }
    Ok(())
}

fn list(items: &[Item]) -> String {
    let entry = |(number, Item { title, url, published, summary }): (usize, &Item)| {
        let lines = [url.as_str(), published.as_deref().unwrap_or_default(), summary]
            .into_iter()
            .filter(|line| !line.is_empty());
        format!("{number}. {title}\n{}\n", lines.map(|line| format!("   {line}\n")).collect::<String>())
    };
    (1..).zip(items).map(entry).collect()
}
