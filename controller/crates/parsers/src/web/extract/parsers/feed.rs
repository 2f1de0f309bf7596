//! Parses RSS, Atom and JSON Feed.

use std::cmp::Reverse;

use feed_rs::{
    model::{Entry, FeedType, Text},
    parser::{Builder, ParseFeedError},
};
use regex::Regex;
use url::Url;

use super::{html, invalid};
use crate::web::{
    collapse_whitespace,
    extract::{Extracted, Item, ParseError},
};

const MAX_SUMMARY_CHARS: usize = 600;
const NOT_A_FEED: &str = "it is not an RSS, Atom or JSON feed; web_fetch reads other pages";

/// Sorts the entries newest first, if every one has a date.
pub(super) fn parse(text: &str, url: &Url) -> Result<Extracted, ParseError> {
    // The text is already UTF-8, so an XML declaration that names another encoding must go.
    let declaration = Regex::new(r"^\s*(<\?xml[^>]*>)?").map_err(|_| invalid(NOT_A_FEED))?;
    let text = declaration.replace(text, "");
    let parser = Builder::new().base_uri(Some(url)).build();
    let mut feed = parser.parse(text.as_bytes()).map_err(parse_error)?;

    let date = |entry: &Entry| entry.published.or(entry.updated);
    if feed.entries.iter().all(|entry| date(entry).is_some()) {
        feed.entries.sort_by_key(|entry| Reverse(date(entry)));
    }
    let mut items = Vec::new();
    for entry in &feed.entries {
        let link = entry_link(entry).and_then(|link| url.join(link).ok());
        items.push(Item {
            title: title(entry.title.as_ref()),
            url: link.map(String::from).unwrap_or_default(),
            published: date(entry).map(|date| date.to_rfc3339()),
            summary: summary(entry, &feed.feed_type),
        });
    }
    Ok(Extracted {
        title: title(feed.title.as_ref()),
        items,
        ..Default::default()
    })
}

fn parse_error(error: ParseFeedError) -> ParseError {
    invalid(match error {
        ParseFeedError::XmlReader(_) => {
            "the feed is not well-formed XML: it is cut off, or has a bare & or <; web_fetch shows it as text"
        }
        ParseFeedError::JsonSerde(_) => {
            "it is not valid JSON Feed: a field is missing, or of the wrong type; web_fetch shows it as text"
        }
        _ => NOT_A_FEED,
    })
}

/// Returns the entry's own link, or else its ID if that is a URL, or else its first enclosure.
fn entry_link(entry: &Entry) -> Option<&str> {
    for link in &entry.links {
        // A link with a target leads to the comments.
        if link.target.is_none() && matches!(link.rel.as_deref(), None | Some("alternate")) {
            return Some(&link.href);
        }
    }
    if entry.id.starts_with("http") {
        return Some(&entry.id);
    }
    let mut enclosures = entry.media.iter().flat_map(|media| &media.content);
    let url = enclosures.find_map(|enclosure| enclosure.url.as_ref())?;
    Some(url.as_str())
}

fn summary(entry: &Entry, feed_type: &FeedType) -> String {
    let (text, media_type) = if let Some(summary) = &entry.summary {
        (&summary.content, &summary.content_type)
    } else if let Some(content) = &entry.content
        && let Some(body) = &content.body
    {
        (body, &content.content_type)
    } else {
        return String::new();
    };
    let mut summary = match feed_type {
        FeedType::Atom | FeedType::JSON => to_plain_text(text, media_type),
        // RSS cannot say whether a description is HTML, and most are.
        _ => html::to_plain_text(text),
    };
    if let Some((end, _)) = summary.char_indices().nth(MAX_SUMMARY_CHARS) {
        summary.replace_range(end.., "…");
    }
    summary
}

fn title(text: Option<&Text>) -> String {
    match text {
        Some(text) => to_plain_text(&text.content, &text.content_type),
        None => String::new(),
    }
}

fn to_plain_text(text: &str, media_type: &impl ToString) -> String {
    if media_type.to_string().contains("html") {
        html::to_plain_text(text)
    } else {
        collapse_whitespace(text)
    }
}
