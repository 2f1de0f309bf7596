//! Builds each search engine's HTTP request.

use reqwest::{Method, RequestBuilder, Url, header};
use sandboxctl_config::Engine;
use sandboxctl_host::net::{Encoding, Guard, sensitive};
use sandboxd_proto::{Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::form_urlencoded;

use super::{MAX_SNIPPET_CHARS, Query, Searcher};

/// How many results to request when the domain filters may remove some.
const COUNT_WITH_FILTERS: usize = 20;
/// A `site:` operator is left out if it would take the query past either of these.
const MAX_QUERY_BYTES: usize = 400;
const MAX_QUERY_WORDS: usize = 50;

impl Searcher<'_> {
    pub(super) fn build_request(&self, engine: Engine, query: &Query) -> Result<RequestBuilder> {
        let mut url = self.endpoint_url(engine)?;
        let key = match &self.settings.of(engine).key {
            Some(name) => self.secrets.get(&name.secret)?,
            None => SecretString::default(),
        };
        let key = key.expose_secret();
        let Query {
            text,
            allowed,
            blocked,
            ..
        } = query;
        let has_filters = !allowed.is_empty() || !blocked.is_empty();
        let count = if has_filters {
            COUNT_WITH_FILTERS
        } else {
            query.count
        };
        match engine {
            Engine::Tavily => {
                let body = json!({
                    "query": text,
                    "max_results": count,
                    "include_domains": allowed,
                    "exclude_domains": blocked,
                });
                self.post_json(url, "authorization", &format!("Bearer {key}"), body)
            }
            Engine::Bocha => {
                let body = json!({
                    "query": text,
                    "count": count,
                    "summary": true,
                    "include": allowed.join("|"),
                    "exclude": blocked.join("|"),
                });
                self.post_json(url, "authorization", &format!("Bearer {key}"), body)
            }
            Engine::Exa => {
                // Exa accepts only one of the two lists. The blocked domains are still removed from its results.
                let excluded: &[String] = if allowed.is_empty() { blocked } else { &[] };
                let body = json!({
                    "query": text,
                    "numResults": count,
                    "includeDomains": allowed,
                    "excludeDomains": excluded,
                    "contents": {"highlights": {"maxCharacters": MAX_SNIPPET_CHARS}},
                });
                self.post_json(url, "x-api-key", key, body)
            }
            Engine::Brave => {
                url.query_pairs_mut()
                    .append_pair("q", &text_with_site_operators(query))
                    .append_pair("count", &count.to_string())
                    .append_pair("text_decorations", "false");
                Ok(self
                    .request(Method::GET, url)?
                    .header("x-subscription-token", sensitive(key)?)
                    .header(header::ACCEPT, "application/json"))
            }
            Engine::DuckDuckGo | Engine::Auto => {
                let form = form_urlencoded::Serializer::new(String::new())
                    .append_pair("q", &text_with_site_operators(query))
                    .append_pair("b", "")
                    .append_pair("kl", "wt-wt")
                    .finish();
                Ok(self
                    .request(Method::POST, url)?
                    .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(form))
            }
        }
    }

    fn endpoint_url(&self, engine: Engine) -> Result<Url> {
        let (default_base, path) = match engine {
            Engine::Tavily => ("https://api.tavily.com", "search"),
            Engine::Bocha => ("https://api.bochaai.com", "v1/web-search"),
            Engine::Exa => ("https://api.exa.ai", "search"),
            Engine::Brave => ("https://api.search.brave.com", "res/v1/web/search"),
            Engine::DuckDuckGo | Engine::Auto => ("https://html.duckduckgo.com", "html/"),
        };
        let settings = self.settings.of(engine);
        let base = match &settings.base_url {
            Some(url) => url.0.as_str().trim_end_matches('/'),
            None => default_base,
        };
        Url::parse(&format!("{base}/{path}"))
            .map_err(|error| Reason::Setup.because(error.to_string()))
    }

    /// Builds a POST of `body` without its empty fields.
    fn post_json(
        &self,
        url: Url,
        key_header: &str,
        key_value: &str,
        mut body: Value,
    ) -> Result<RequestBuilder> {
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| *value != json!([]) && value != "");
        }
        Ok(self
            .request(Method::POST, url)?
            .header(key_header, sensitive(key_value)?)
            .header(header::CONTENT_TYPE, "application/json")
            .body(body.to_string()))
    }

    fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        self.net
            .request(method, url, &Guard::TRUSTING, Encoding::Decoded)
    }
}

/// Appends the domain filters that fit as `site:` operators, for engines that have no parameter for them.
fn text_with_site_operators(query: &Query) -> String {
    let words: Vec<_> = query.text.split_whitespace().map(quote_bang).collect();
    let mut text = words.join(" ");
    let mut operators = Vec::new();
    if !query.allowed.is_empty() {
        operators.push(format!("site:{}", query.allowed.join(" OR site:")));
    }
    for domain in &query.blocked {
        operators.push(format!("-site:{domain}"));
    }
    for operator in operators {
        let longer = format!("{text} {operator}");
        if longer.len() <= MAX_QUERY_BYTES && longer.split(' ').count() <= MAX_QUERY_WORDS {
            text = longer;
        }
    }
    text
}

/// DuckDuckGo treats a word that starts with `!` as a command to redirect, unless it is quoted.
fn quote_bang(word: &str) -> String {
    if word.starts_with('!') {
        format!("\"{word}\"")
    } else {
        word.to_owned()
    }
}
