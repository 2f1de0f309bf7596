//! Parses RSS, Atom and JSON Feed.

use std::{borrow::Cow, cmp::Reverse};

use feed_rs::{
    model::{Entry, FeedType, Text},
    parser::{Builder, ParseFeedError},
};
use regex::{Captures, Regex};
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
    let text = escape_stray_markup(&text);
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

/// Escapes each `&` and `<` that cannot be markup. Many feeds have one, and an XML parser stops at it.
fn escape_stray_markup(text: &str) -> Cow<'_, str> {
    // CDATA sections and comments are matched so that their content is skipped.
    const CANDIDATE: &str = r"(?s)<!\[CDATA\[.*?\]\]>|<!--.*?-->|<[\s0-9=]|&(?:[A-Za-z][A-Za-z0-9]*;|#([0-9]+);|#x([0-9A-Fa-f]+);)?";
    if !text.trim_start().starts_with('<') {
        return text.into();
    }
    let Ok(candidate) = Regex::new(CANDIDATE) else {
        return text.into();
    };
    let is_character = |digits: &str, radix| {
        u32::from_str_radix(digits, radix)
            .is_ok_and(|code| code != 0 && char::from_u32(code).is_some())
    };
    candidate.replace_all(text, |found: &Captures<'_>| {
        let is_invalid_reference = found
            .get(1)
            .is_some_and(|digits| !is_character(digits.as_str(), 10))
            || found
                .get(2)
                .is_some_and(|digits| !is_character(digits.as_str(), 16));
        match &found[0] {
            "&" => "&amp;".to_owned(),
            _ if is_invalid_reference => char::REPLACEMENT_CHARACTER.to_string(),
            stray if stray.starts_with('<') && !stray.starts_with("<!") => {
                stray.replace('<', "&lt;")
            }
            markup => markup.to_owned(),
        }
    })
}

fn parse_error(error: ParseFeedError) -> ParseError {
    invalid(match error {
        ParseFeedError::XmlReader(_) => {
            "the feed is not well-formed XML: it is cut off, or its tags do not match; web_fetch shows it as text"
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
