//! `rss_feed_reader`.

use sandboxd_tests::loopback::Response;
use serde_json::{Value, json};

use super::{Site, html, unwrapped};

const RSS: &str = r#"<rss version="2.0"><channel><title>News</title>
    <item><title>Old</title><comments>/talk</comments><link>/old</link><pubDate>Mon, 01 Jan 2024 10:00:00 GMT</pubDate></item>
    <item><title>Café &amp; a &lt; b</title><guid>https://example.com/new</guid><pubDate>Tue, 02 Jan 2024 11:00:00 +0100</pubDate>
    <description><![CDATA[<p>Some <b>news</b></p><script>track()</script>]]></description></item></channel></rss>"#;
const ATOM: &str = r#"<feed xmlns="http://www.w3.org/2005/Atom"><title>News</title>
    <entry><title type="html">Café &amp;amp; a &amp;lt; b</title><link rel="edit" href="/edit"/><link href="https://example.com/new"/>
    <updated>2024-01-02T10:00:00Z</updated><content type="html">&lt;p&gt;Some news&lt;/p&gt;</content></entry>
    <entry><title>Old</title><link href="/old"/><updated>2024-01-01T10:00:00Z</updated></entry></feed>"#;
const JSON: &str = r#"{"version": "https://jsonfeed.org/version/1.1", "title": "News", "items": [
    {"id": "1", "title": "Old", "url": "/old", "date_published": "2024-01-01T10:00:00Z"},
    {"id": "2", "title": "Café & a < b", "url": "https://example.com/new", "date_published": "2024-01-02T10:00:00Z", "content_html": "<p>Some news</p>"}]}"#;

fn read(site: &Site, path: &str, limit: Value) -> Value {
    site.agent.call(
        "rss_feed_reader",
        json!({"url": format!("{}{path}", site.url), "limit": limit}),
    )
}

#[test]
fn each_kind_of_feed_gives_the_same_entries_however_it_was_saved() {
    let site = Site::new(|request| {
        let declared = |charset| format!("<?xml version=\"1.0\" encoding=\"{charset}\"?>\r\n{RSS}");
        let body = match &request.path[1..] {
            "rss" => RSS.into(),
            "atom" => ATOM.into(),
            "json" => JSON.into(),
            "marked" => format!("\u{feff}{JSON}").into(),
            "latin" => encoding_rs::WINDOWS_1252
                .encode(&declared("ISO-8859-1"))
                .0
                .into_owned(),
            _ => format!("\u{feff}{}", declared("UTF-16"))
                .encode_utf16()
                .flat_map(u16::to_be_bytes)
                .collect::<Vec<_>>(),
        };
        Response::new(200, "application/octet-stream", body)
    });
    let entries = format!(
        "1. Café & a < b\n   https://example.com/new\n   2024-01-02T10:00:00+00:00\n   Some news\n\n2. Old\n   {}/old\n   2024-01-01T10:00:00+00:00",
        site.url
    );
    for path in ["/rss", "/atom", "/json", "/marked", "/latin", "/wide"] {
        let result = read(&site, path, Value::Null);
        assert_eq!(
            unwrapped(result["text"].as_str().unwrap()),
            format!("Source: {}{path}\nTitle: News\n\n{entries}", site.url)
        );
    }
}

#[test]
fn plain_text_in_a_feed_is_not_read_as_html() {
    let site = Site::new(|request| {
        let atom = r#"<feed xmlns="http://www.w3.org/2005/Atom"><entry><summary>Use Vec&lt;String&gt; now</summary></entry></feed>"#;
        let json = r#"{"version": "https://jsonfeed.org/version/1", "title": "", "items": [{"id": "1", "content_text": "Use Vec<String> now"}]}"#;
        Response::new(
            200,
            "text/plain",
            if request.path == "/atom" { atom } else { json },
        )
    });
    for path in ["/atom", "/json"] {
        assert_eq!(
            read(&site, path, Value::Null)["data"]["entries"][0]["summary"],
            "Use Vec<String> now",
            "{path}"
        );
    }
}

#[test]
fn the_limit_is_clamped_and_what_is_no_feed_is_never_an_empty_one() {
    let site = Site::new(|request| match &request.path[1..] {
        "page" => html("<html><body>Not a feed</body></html>"),
        "cut" => html(&RSS[..RSS.len() / 2]),
        count => html(format!(
            "<rss version='2.0'><channel>{}</channel></rss>",
            "<item><title>A</title></item>".repeat(count.parse().unwrap())
        )),
    });
    for (path, limit, note) in [
        ("/40", Value::Null, "[10 of 40 entries]"),
        ("/40", json!(99), "[30 of 40 entries]"),
        ("/0", json!(1), "[0 of 0 entries]"),
    ] {
        let result = read(&site, path, limit);
        assert!(result["text"].as_str().unwrap().ends_with(note), "{result}");
    }
    for path in ["/page", "/cut"] {
        assert_eq!(
            read(&site, path, Value::Null)["error"]["reason"],
            "invalid_input",
            "{path}"
        );
    }
}
