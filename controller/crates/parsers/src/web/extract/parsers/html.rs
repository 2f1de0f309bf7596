//! Converts the main content of an HTML page to Markdown.

use dom_query::{Document, Selection};
use dom_smoothie::{Config, Readability};
use htmd::{
    HtmlToMarkdown,
    element_handler::{Element, HandlerResult, Handlers},
    options::Options,
};
use regex::Regex;
use url::Url;

use super::{code, invalid, math, streaming, table};
use crate::web::{
    collapse_whitespace,
    extract::{Extracted, ParseError},
};

/// Selects the elements that hold nothing for a reader.
const NON_CONTENT: &str = "script, style, noscript, template, svg, iframe, select, dialog, body title, img[src^='data:'], \
    button:not(:is(h1, h2, h3, h4, h5, h6, dt) > *, [aria-controls]), [hidden]:not([role=tabpanel], [role=region], [hidden=until-found])";
/// Selects the navigation, headers and footers around the content.
const PAGE_CHROME: &str = "nav, [role=navigation], [role=banner], [role=contentinfo], body > header, body > footer, body > aside";

/// Selectors with which a page marks its content, each with the share of the page's text that the element must hold.
/// An `article` needs more, because a lone one may be a teaser.
const CONTENT_MARKERS: [(&str, f64); 3] = [("main", 0.1), ("[role=main]", 0.1), ("article", 0.6)];

pub(super) fn to_markdown(html: &str, url: &Url) -> Result<Extracted, ParseError> {
    let page = parse_document(html);
    streaming::assemble(&page);
    // A streamed page may have its title in the body.
    let title = collapse_whitespace(&page.select_single("title:not(svg title)").text());
    let base = base_url(&page, url);
    let refresh_target = refresh_target(&page, &base);
    math::rewrite_all(&page);
    remove_noise(&page);
    code::flatten_all(&page);
    make_urls_absolute(&page, &base);
    table::reshape_all(&page);
    let mut text = markdown_converter()
        .convert(main_content(&page))
        .map_err(|_| invalid("the page is nested too deeply to read"))?;
    if let Some(target) = refresh_target {
        text += &format!("\n\nThis page forwards to {target}");
    }
    Ok(Extracted {
        title,
        text,
        ..Default::default()
    })
}

/// Returns the text of an HTML fragment, on one line.
pub(super) fn to_plain_text(html: &str) -> String {
    let fragment = Document::from(html);
    fragment.select(NON_CONTENT).remove();
    collapse_whitespace(&fragment.formatted_text())
}

fn parse_document(html: &str) -> Document {
    // In XHTML these tags can be self-closing. An HTML parser would take the rest of the page as their content.
    const SELF_CLOSING: &str = r"<(iframe|script|style|textarea|title)\b[^<>]*/>";
    if html.contains("/1999/xhtml")
        && let Ok(self_closing) = Regex::new(SELF_CLOSING)
    {
        return Document::from(&*self_closing.replace_all(html, ""));
    }
    Document::from(html)
}

fn base_url(page: &Document, url: &Url) -> Url {
    if let Some(href) = page.select("base[href]").attr("href")
        && let Ok(base) = url.join(&href)
    {
        return base;
    }
    url.clone()
}

/// Returns the URL in a tag such as `<meta http-equiv="refresh" content="0; url=...">`.
fn refresh_target(page: &Document, base: &Url) -> Option<Url> {
    let content = page.select("meta[http-equiv=refresh i]").attr("content")?;
    let (_, target) = content.split_once('=')?;
    base.join(target.trim_matches(['\'', ' '])).ok()
}

fn remove_noise(page: &Document) {
    page.select(NON_CONTENT).remove();
    page.select(PAGE_CHROME).remove();
    // Code must have no Markdown in it, and a link within the page leads to nothing new.
    page.select("pre a, code a, a[href^='#']")
        .remove_attr("href");
    page.select("pre, code")
        .strip_elements(&["b", "em", "i", "strong"]);
    page.select("a, img").remove_attr("title");
    for link in page.select("a:not(pre a, code a)").iter() {
        let is_bare_anchor = matches!(link.text().trim(), "" | "¶" | "§" | "#");
        if is_bare_anchor && !link.select("img").exists() {
            link.remove();
        }
    }
}

/// Resolves the URLs of links and images, and removes those that are not HTTP or `mailto`.
fn make_urls_absolute(page: &Document, base: &Url) {
    for (selector, attribute) in [("a[href]", "href"), ("img[src]", "src")] {
        for element in page.select(selector).iter() {
            if let Some(value) = element.attr(attribute)
                && let Ok(url) = base.join(&value)
                && matches!(url.scheme(), "http" | "https" | "mailto")
            {
                element.set_attr(attribute, url.as_str());
            } else {
                element.remove_attr(attribute);
            }
        }
    }
}

fn markdown_converter() -> HtmlToMarkdown {
    let options = Options {
        bare_pre_as_code_block: true,
        pad_table_cells: false,
        ul_bullet_spacing: 1,
        ol_number_spacing: 1,
        ..Default::default()
    };
    HtmlToMarkdown::builder()
        .options(options)
        .add_handler(vec!["a", "img"], convert_link)
        .add_handler(vec!["del", "s", "sub", "sup"], convert_text_style)
        .build()
}

/// Marks strikethrough, subscript and superscript. Without a mark, `2<sup>32</sup>` would read as 232.
fn convert_text_style(handlers: &dyn Handlers, element: &Element<'_>) -> Option<HandlerResult> {
    let content = handlers
        .walk_children(element.node, element.context)
        .content;
    let mark = if element.tag == "sup" { '^' } else { '_' };
    let markdown = match content.trim() {
        "" => content,
        text if matches!(element.tag, "del" | "s") => format!("~~{text}~~"),
        text if text.contains(' ') => format!("{mark}({text})"),
        text => format!("{mark}{text}"),
    };
    Some(markdown.into())
}

/// Removes Markdown's escapes from the URL of a link or an image, because a model copies a URL verbatim.
fn convert_link(handlers: &dyn Handlers, element: &Element<'_>) -> Option<HandlerResult> {
    let mut converted = handlers.fallback(element)?;
    let has_url = element.node.attr("href").is_some() || element.tag == "img";
    if has_url && let Some(start) = converted.content.rfind("](") {
        let url = converted.content[start..]
            .replace(r"\&", "&")
            .replace(r"\(", "(")
            .replace(r"\)", ")");
        converted.content.replace_range(start.., &url);
    }
    Some(converted)
}

/// Returns the HTML of the element that the page marks as its content, or else of the article that Readability finds,
/// or else of the whole body.
fn main_content(page: &Document) -> String {
    let body = page.select("body");
    for (selector, min_share) in CONTENT_MARKERS {
        let marked = page.select(selector);
        if marked.length() == 1 && text_length(&marked) >= min_share * text_length(&body) {
            return marked.html().into();
        }
    }
    if let Some(article) = find_article(page) {
        // Readability may drop code and tables, which are often what the page is read for.
        let kept = Document::from(article.as_str()).select("pre, th").length();
        if kept == body.select("pre, th").length() {
            return article;
        }
    }
    body.html().into()
}

/// Counts the bytes of text, without whitespace.
fn text_length(element: &Selection<'_>) -> f64 {
    let length: usize = element.text().split_whitespace().map(str::len).sum();
    length as f64
}

fn find_article(page: &Document) -> Option<String> {
    let config = Config {
        keep_classes: true,
        ..Default::default()
    };
    let mut readability = Readability::new(page.html(), None, Some(config)).ok()?;
    if !readability.is_probably_readable() {
        return None;
    }
    let article = readability.parse().ok()?;
    Some(article.content.into())
}
