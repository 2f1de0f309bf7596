//! Queries a search engine. The domain filters are also applied to the results here, since an engine may ignore them.

mod request;
mod response;

use std::time::Duration;

use reqwest::Url;
use sandboxctl_config::{Engine, SearchSettings};
use sandboxctl_host::{
    net::{self, Net},
    secrets::Secrets,
};
use sandboxctl_parsers::web::{
    collapse_whitespace,
    extract::{self, Item},
};
use sandboxd_proto::{Reason, Result};

use self::response::EngineResponse;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 8 << 20;
const MAX_SNIPPET_CHARS: usize = 1000;

pub(crate) struct Query {
    pub text: String,
    pub count: usize,
    /// If not empty, only these domains and their subdomains are returned.
    pub allowed: Vec<String>,
    /// These domains and their subdomains are never returned.
    pub blocked: Vec<String>,
}

impl Query {
    fn allows(&self, url: &str) -> bool {
        let Ok(url) = Url::parse(url) else {
            return false;
        };
        let Ok((host, _)) = net::endpoint(&url) else {
            return false;
        };
        let matches_host = |domain: &String| {
            host.strip_suffix(domain)
                .is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        };
        let is_allowed = self.allowed.is_empty() || self.allowed.iter().any(matches_host);
        is_allowed && !self.blocked.iter().any(matches_host)
    }
}

pub(crate) struct Searcher<'a> {
    pub net: &'a Net,
    pub settings: &'a SearchSettings,
    pub secrets: &'a Secrets,
}

impl Searcher<'_> {
    /// Returns the results, and how many others the domain filters removed.
    pub(crate) async fn search(&self, engine: Engine, query: &Query) -> Result<(Vec<Item>, usize)> {
        let result = match tokio::time::timeout(TIMEOUT, self.query_engine(engine, query)).await {
            Ok(result) => result,
            Err(_) => Err(Reason::Unavailable
                .because("no answer came in 30 seconds")
                .hint("try again")),
        };
        let mut hits = result.map_err(|mut failure| {
            failure.message = format!("{engine}: {}", failure.message);
            failure
        })?;
        let unfiltered_count = hits.len();
        hits.retain(|hit| query.allows(&hit.url));
        let removed_count = unfiltered_count - hits.len();
        hits.truncate(query.count);
        for hit in &mut hits {
            hit.title = to_snippet(&hit.title);
            hit.summary = to_snippet(&hit.summary);
        }
        Ok((hits, removed_count))
    }

    async fn query_engine(&self, engine: Engine, query: &Query) -> Result<Vec<Item>> {
        // DuckDuckGo answers in HTML.
        if engine == Engine::DuckDuckGo {
            extract::check_available()?;
        }
        let response = net::send(self.build_request(engine, query)?).await?;
        let retry_after_seconds = net::retry_after_seconds(response.headers());
        let response = EngineResponse {
            status: response.status().as_u16(),
            url: response.url().clone(),
            retry_after_seconds,
            body: net::body(response, MAX_RESPONSE_BYTES).await?,
        };
        if engine == Engine::DuckDuckGo {
            response.parse_duckduckgo().await
        } else {
            response.parse_json(engine)
        }
    }
}

fn to_snippet(text: &str) -> String {
    collapse_whitespace(text)
        .chars()
        .take(MAX_SNIPPET_CHARS)
        .collect()
}
