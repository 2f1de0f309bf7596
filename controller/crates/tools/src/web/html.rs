//! Reads HTML: the main content of a page as Markdown, and DuckDuckGo's results.

use dom_query::{Document, Selection};
use dom_smoothie::{Config, Readability};
use encoding_rs::Encoding;
use htmd::{
    HtmlToMarkdown,
    element_handler::{Element, HandlerResult, Handlers},
    options::Options,
};
use regex::bytes::Regex;
use url::Url;

use super::{
    extract::{Extracted, Item},
    table,
};

const NEVER_READ: &str = "script, style, noscript, template, svg, iframe, select, dialog, img[src^='data:'], \
    button:not(:is(h1, h2, h3, h4, h5, h6, dt) > *, [aria-controls]), [hidden]:not([role=tabpanel], [role=region], [hidden=until-found])";
const AROUND_THE_CONTENT: &str = "nav, [role=navigation], [role=banner], [role=contentinfo], body > header, body > footer, body > aside";

/// What a `meta` tag or an XML declaration near the start says.
pub fn declared_charset(body: &[u8]) -> Option<&'static Encoding> {
    let declaration =
        Regex::new(r#"(?i-u)<(?:meta[^>]*charset|\?xml[^>]*encoding)\s*=\s*["']?\s*([\w-]+)"#)
            .ok()?;
    // A page that could be read as ASCII this far is not UTF-16, whatever it says.
    Encoding::for_label(&declaration.captures(&body[..body.len().min(8192)])?[1])
        .map(Encoding::output_encoding)
}

pub(super) fn to_markdown(html: &str, url: &Url) -> Result<Extracted, &'static str> {
    // XHTML may close these at once. To HTML, they would hold the rest of the page.
    let page = Document::from(
        html.contains("/1999/xhtml")
            .then(|| without_empty_tags(html))
            .flatten()
            .as_deref()
            .unwrap_or(html),
    );
    let title = one_line(&page.select("head > title").text());
    let base = page
        .select("base[href]")
        .attr("href")
        .and_then(|base| url.join(&base).ok())
        .unwrap_or_else(|| url.clone());
    let refresh = page.select("meta[http-equiv=refresh i]").attr("content");
    let refresh = refresh.and_then(|content| {
        base.join(content.split_once('=')?.1.trim_matches(['\'', ' ']))
            .ok()
    });
    page.select(NEVER_READ).remove();
    page.select(AROUND_THE_CONTENT).remove();
    // Code stays code, and a link within the page leads to nothing more.
    page.select("pre a, code a, a[href^='#']")
        .remove_attr("href");
    page.select("pre, code")
        .strip_elements(&["b", "em", "i", "strong"]);
    page.select("a, img").remove_attr("title");
    let says_nothing = |link: &Selection<'_>| {
        ["", "¶", "§", "#"].contains(&link.text().trim()) && !link.select("img").exists()
    };
    page.select("a:not(pre a, code a)")
        .iter()
        .filter(says_nothing)
        .for_each(|link| link.remove());
    for (selector, attribute) in [("a[href]", "href"), ("img[src]", "src")] {
        for element in page.select(selector).iter() {
            match element
                .attr(attribute)
                .and_then(|link| base.join(&link).ok())
                .filter(|link| ["http", "https", "mailto"].contains(&link.scheme()))
            {
                Some(link) => element.set_attr(attribute, link.as_str()),
                None => element.remove_attr(attribute),
            }
        }
    }
    table::reshape_all(&page);
    let options = Options {
        bare_pre_as_code_block: true,
        pad_table_cells: false,
        ul_bullet_spacing: 1,
        ol_number_spacing: 1,
        ..Default::default()
    };
    let converter = HtmlToMarkdown::builder()
        .options(options)
        .add_handler(vec!["a", "img"], with_literal_address)
        .add_handler(vec!["del", "s", "sub", "sup"], with_marks)
        .build();
    let mut text = converter
        .convert(main_content(&page))
        .map_err(|_| "the page is nested too deeply to read")?;
    text.extend(refresh.map(|target| format!("\n\nThis page forwards to {target}")));
    Ok(Extracted {
        title,
        text,
        ..Default::default()
    })
}

fn without_empty_tags(xhtml: &str) -> Option<String> {
    Some(
        regex::Regex::new(r"<(iframe|script|style|textarea|title)\b[^<>]*/>")
            .ok()?
            .replace_all(xhtml, "")
            .into(),
    )
}

/// Without a mark, two to the 32nd would read as 232.
fn with_marks(handlers: &dyn Handlers, element: &Element<'_>) -> Option<HandlerResult> {
    let content = handlers
        .walk_children(element.node, element.context)
        .content;
    let mark = if element.tag == "sup" { '^' } else { '_' };
    Some(
        match content.trim() {
            "" => content,
            text if ["del", "s"].contains(&element.tag) => format!("~~{text}~~"),
            text if text.contains(' ') => format!("{mark}({text})"),
            text => format!("{mark}{text}"),
        }
        .into(),
    )
}

/// A model copies an address as it stands, so one must not have Markdown's escapes.
fn with_literal_address(handlers: &dyn Handlers, element: &Element<'_>) -> Option<HandlerResult> {
    let mut converted = handlers.fallback(element)?;
    if let Some(start) = converted
        .content
        .rfind("](")
        .filter(|_| element.node.attr("href").is_some() || element.tag == "img")
    {
        let address = converted.content[start..]
            .replace(r"\&", "&")
            .replace(r"\(", "(")
            .replace(r"\)", ")");
        converted.content.replace_range(start.., &address);
    }
    Some(converted)
}

/// What the page itself marks as its content. Failing that, what looks like an article, unless that would lose code or a
/// table, which are often what the page is read for.
fn main_content(page: &Document) -> String {
    // Each with the share of the page's text that it must have. A lone article may be a teaser.
    let marked = [("main", 0.1), ("[role=main]", 0.1), ("article", 0.6)]
        .map(|(selector, share)| (page.select(selector), share));
    let everything = page.select("body");
    let size =
        |part: &Selection<'_>| part.text().split_whitespace().map(str::len).sum::<usize>() as f64;
    if let Some((main, _)) = marked
        .iter()
        .find(|(found, share)| found.length() == 1 && size(found) >= share * size(&everything))
    {
        return main.html().into();
    }
    let article = Readability::new(
        page.html(),
        None,
        Some(Config {
            keep_classes: true,
            ..Default::default()
        }),
    );
    let article = article
        .ok()
        .filter(Readability::is_probably_readable)
        .and_then(|mut article| article.parse().ok());
    let keeps_all = |content: &str| {
        Document::from(content).select("pre, th").length() == everything.select("pre, th").length()
    };
    article
        .map(|article| article.content)
        .filter(|content| keeps_all(content))
        .unwrap_or_else(|| everything.html())
        .into()
}

/// The text of a piece of HTML, on one line.
pub(super) fn plain(html: &str) -> String {
    let fragment = Document::from(html);
    fragment.select(NEVER_READ).remove();
    one_line(&fragment.formatted_text())
}

pub(super) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// A page with no results is an answer only if it says that there are none.
pub(super) fn search_results(html: &str, url: &Url) -> Result<Extracted, &'static str> {
    let page = Document::from(html);
    let hit = |result: Selection<'_>| {
        let link = result.select("a.result__a");
        let mut target = url.join(&link.attr("href")?).ok()?;
        if let Some((_, inner)) = target
            .query_pairs()
            .find(|(name, _)| name == "uddg" && target.path() == "/l/")
        {
            target = Url::parse(&inner).ok()?;
        }
        let summary = one_line(&result.select(".result__snippet").text());
        (target.path() != "/y.js").then(|| Item {
            title: one_line(&link.text()),
            url: target.into(),
            published: None,
            summary,
        })
    };
    let items: Vec<_> = page
        .select(".web-result:not(.result--ad)")
        .iter()
        .filter_map(hit)
        .collect();
    if page.select("form#challenge-form").exists() {
        return Err("challenge");
    }
    if items.is_empty() && !one_line(&page.select("body").text()).contains("No results") {
        return Err("its page has no results in a form that is known");
    }
    Ok(Extracted {
        items,
        ..Default::default()
    })
}
