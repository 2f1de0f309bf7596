//! Reads RSS, Atom and JSON Feed.

use feed_rs::{
    model::{Entry, FeedType, Text},
    parser::ParseFeedError,
};
use regex::Regex;
use url::Url;

use super::{
    extract::{Extracted, Item},
    html,
};

const MAX_SUMMARY: usize = 600;

/// Newest first, if every entry has a date.
pub(super) fn read(text: &str, url: &Url) -> Result<Extracted, &'static str> {
    const NOT_ONE: &str = "it is not an RSS, Atom or JSON feed; web_fetch reads other pages";
    // The text is UTF-8 by now, whatever its declaration says.
    let text = Regex::new(r"^\s*(<\?xml[^>]*>)?")
        .map_err(|_| NOT_ONE)?
        .replace(text, "");
    let mut feed = feed_rs::parser::Builder::new().base_uri(Some(url)).build().parse(text.as_bytes()).map_err(
        |error| match error {
            ParseFeedError::XmlReader(_) => {
                "the feed is not well-formed XML: it is cut off, or has a bare & or <; web_fetch shows it as text"
            }
            ParseFeedError::JsonSerde(_) => {
                "it is not valid JSON Feed: a field is missing, or of the wrong type; web_fetch shows it as text"
            }
            _ => NOT_ONE,
        },
    )?;
    let date = |entry: &Entry| entry.published.or(entry.updated);
    if feed.entries.iter().all(|entry| date(entry).is_some()) {
        feed.entries
            .sort_by_key(|entry| std::cmp::Reverse(date(entry)));
    }
    let item = |entry: &Entry| {
        // A link with a target leads to the comments.
        let own = entry.links.iter().find(|link| {
            link.target.is_none()
                && link
                    .rel
                    .as_deref()
                    .is_none_or(|relation| relation == "alternate")
        });
        let enclosure = || {
            entry
                .media
                .iter()
                .flat_map(|media| &media.content)
                .find_map(|content| Some(content.url.as_ref()?.as_str()))
        };
        let link = own
            .map(|link| link.href.as_str())
            .or(entry.id.starts_with("http").then_some(&entry.id))
            .or_else(enclosure);
        let content = || {
            entry
                .content
                .as_ref()
                .and_then(|content| Some((content.body.as_ref()?, &content.content_type)))
        };
        let summary = entry
            .summary
            .as_ref()
            .map(|summary| (&summary.content, &summary.content_type))
            .or_else(content);
        // RSS has no way to say which a description is, and most are HTML.
        let read = |(text, kind): (&String, _)| {
            line(
                text,
                kind,
                ![FeedType::Atom, FeedType::JSON].contains(&feed.feed_type),
            )
        };
        let mut summary = summary.map(read).unwrap_or_default();
        if let Some((end, _)) = summary.char_indices().nth(MAX_SUMMARY) {
            summary.replace_range(end.., "…");
        }
        let url = link
            .and_then(|link| url.join(link).ok())
            .map(String::from)
            .unwrap_or_default();
        Item {
            title: title(entry.title.as_ref()),
            url,
            published: date(entry).map(|date| date.to_rfc3339()),
            summary,
        }
    };
    Ok(Extracted {
        title: title(feed.title.as_ref()),
        items: feed.entries.iter().map(item).collect(),
        ..Default::default()
    })
}

fn title(text: Option<&Text>) -> String {
    text.map(|text| line(&text.content, &text.content_type, false))
        .unwrap_or_default()
}

fn line(text: &str, media_type: &impl ToString, is_html: bool) -> String {
    if is_html || media_type.to_string().contains("html") {
        html::plain(text)
    } else {
        html::one_line(text)
    }
}
