//! Parses DuckDuckGo's HTML results page.

use dom_query::{Document, Selection};
use url::Url;

use super::invalid;
use crate::web::{
    collapse_whitespace,
    extract::{Extracted, Item, ParseError},
};

/// A page without results is an error unless it says that there are none, since the layout may have changed.
pub(super) fn parse(html: &str, url: &Url) -> Result<Extracted, ParseError> {
    let page = Document::from(html);
    if page.select("form#challenge-form").exists() {
        return Err(ParseError::BotChallenge);
    }
    let results = page.select(".web-result:not(.result--ad)");
    let items: Vec<_> = results
        .iter()
        .filter_map(|result| parse_result(&result, url))
        .collect();
    if items.is_empty() && !collapse_whitespace(&page.select("body").text()).contains("No results")
    {
        return Err(invalid("its page has no results in a form that is known"));
    }
    Ok(Extracted {
        items,
        ..Default::default()
    })
}

fn parse_result(result: &Selection<'_>, page_url: &Url) -> Option<Item> {
    let link = result.select("a.result__a");
    let mut target = page_url.join(&link.attr("href")?).ok()?;
    // Unwraps DuckDuckGo's redirect.
    if target.path() == "/l/"
        && let Some((_, destination)) = target.query_pairs().find(|(name, _)| name == "uddg")
    {
        target = Url::parse(&destination).ok()?;
    }
    let is_ad = target.path() == "/y.js";
    if is_ad {
        return None;
    }
    Some(Item {
        title: collapse_whitespace(&link.text()),
        url: target.into(),
        published: None,
        summary: collapse_whitespace(&result.select(".result__snippet").text()),
    })
}
