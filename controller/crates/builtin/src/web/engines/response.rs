//! Parses each search engine's results and errors.

use reqwest::Url;
use sandboxctl_config::Engine;
use sandboxctl_parsers::web::extract::{Format, Item, ParseError, parse_in_worker};
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

const MAX_DATE_CHARS: usize = 40;

pub(super) struct EngineResponse {
    pub status: u16,
    pub url: Url,
    pub retry_after_seconds: Option<u32>,
    pub body: Vec<u8>,
}

impl EngineResponse {
    pub(super) async fn parse_duckduckgo(self) -> Result<Vec<Item>> {
        let fail = |reason| Err(refusal(reason, self.status, self.retry_after_seconds));
        match self.status {
            200 => {}
            // DuckDuckGo throttles with any of these.
            202 | 301 | 302 | 400 | 403 | 418 | 429 => return fail(Reason::RateLimited),
            _ => return fail(Reason::Unavailable),
        }
        let parsed = parse_in_worker(Format::DuckDuckGoResults, self.body, &self.url, None).await;
        match parsed {
            Ok(Ok(page)) => Ok(page.items),
            Ok(Err(ParseError::BotChallenge)) => fail(Reason::RateLimited),
            Ok(Err(ParseError::Invalid(message))) => Err(Reason::Unavailable.because(message)),
            Err(failure) => Err(Failure {
                reason: Reason::Unavailable,
                ..failure
            }),
        }
    }

    pub(super) fn parse_json(&self, engine: Engine) -> Result<Vec<Item>> {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let mut status = self.status;
        if engine == Engine::Bocha
            && status == 200
            && let Some(code) = bocha_status(&body)
        {
            status = code as u16;
        }
        if status != 200 {
            let reason = classify_error(engine, status, &body);
            return Err(refusal(reason, status, self.retry_after_seconds));
        }
        parse_results(engine, &body).ok_or_else(|| {
            Reason::Unavailable
                .because("its answer is not a list of results")
                .hint("check its base_url")
        })
    }
}

/// Bocha's body has its own status code, which may differ from the HTTP status. In an error the code is a string.
fn bocha_status(body: &Value) -> Option<u64> {
    match &body["code"] {
        Value::String(code) => code.parse().ok(),
        code => code.as_u64(),
    }
}

/// Where an engine's JSON has each field.
struct ResultSchema {
    /// A JSON pointer to the list of results.
    list: &'static str,
    /// For an engine that omits an empty list, an object that a valid response has even then.
    envelope: Option<&'static str>,
    title: &'static str,
    /// JSON pointers within a result. The first that has text is used.
    summaries: &'static [&'static str],
    date: &'static str,
    is_html_escaped: bool,
}

impl ResultSchema {
    fn of(engine: Engine) -> Self {
        match engine {
            Engine::Tavily => Self {
                list: "/results",
                envelope: None,
                title: "title",
                summaries: &["/content"],
                date: "published_date",
                is_html_escaped: false,
            },
            Engine::Exa => Self {
                list: "/results",
                envelope: None,
                title: "title",
                summaries: &["/highlights/0", "/summary", "/text"],
                date: "publishedDate",
                is_html_escaped: false,
            },
            Engine::Brave => Self {
                list: "/web/results",
                envelope: Some("query"),
                title: "title",
                summaries: &["/description"],
                date: "page_age",
                is_html_escaped: true,
            },
            // Bocha, the only other engine that answers in JSON.
            _ => Self {
                list: "/data/webPages/value",
                envelope: Some("data"),
                title: "name",
                summaries: &["/summary", "/snippet"],
                date: "datePublished",
                is_html_escaped: false,
            },
        }
    }

    /// Returns `None` for a result without a valid URL.
    fn parse_item(&self, result: &Value) -> Option<Item> {
        let url = Url::parse(result["url"].as_str()?).ok()?;
        let summary = self
            .summaries
            .iter()
            .filter_map(|pointer| result.pointer(pointer)?.as_str())
            .find(|text| !text.is_empty());
        let date = result[self.date].as_str();
        Some(Item {
            title: self.unescape(result[self.title].as_str().unwrap_or_default()),
            url: url.into(),
            published: date.map(|date| date.chars().take(MAX_DATE_CHARS).collect()),
            summary: self.unescape(summary.unwrap_or_default()),
        })
    }

    fn unescape(&self, text: &str) -> String {
        if !self.is_html_escaped {
            return text.to_owned();
        }
        text.replace("&lt;", "<")
            .replace("&gt;", ">")
            .replace("&quot;", "\"")
            .replace("&#x27;", "'")
            .replace("&amp;", "&")
    }
}

/// Returns `None` if `body` does not have the engine's schema.
fn parse_results(engine: Engine, body: &Value) -> Option<Vec<Item>> {
    let schema = ResultSchema::of(engine);
    let Some(results) = body.pointer(schema.list).and_then(Value::as_array) else {
        let has_envelope = body[schema.envelope?].is_object();
        return has_envelope.then(Vec::new);
    };
    let items: Vec<_> = results
        .iter()
        .filter_map(|result| schema.parse_item(result))
        .collect();
    if items.is_empty() && !results.is_empty() {
        return None;
    }
    Some(items)
}

fn classify_error(engine: Engine, status: u16, body: &Value) -> Reason {
    let error = &body["error"];
    match (engine, status) {
        (Engine::Brave, 422) if error["code"] == "SUBSCRIPTION_TOKEN_INVALID" => {
            Reason::Unauthorized
        }
        (Engine::Brave, 429) if is_brave_quota_exhausted(error) => Reason::NoCredit,
        (_, 402) | (Engine::Tavily, 432 | 433) | (Engine::Bocha, 403) => Reason::NoCredit,
        (_, 401 | 403) => Reason::Unauthorized,
        (_, 429) => Reason::RateLimited,
        (_, 400..500) => Reason::Rejected,
        _ => Reason::Unavailable,
    }
}

fn is_brave_quota_exhausted(error: &Value) -> bool {
    let limit = error["meta"]["quota_limit"].as_u64().unwrap_or(0);
    let used = error["meta"]["quota_current"].as_u64().unwrap_or(0);
    error["code"] == "QUOTA_LIMITED" || (limit > 0 && used >= limit)
}

/// Builds the error for a refused search. The error never quotes the engine's response, because errors reach the model
/// without being marked as untrusted.
fn refusal(reason: Reason, status: u16, wait: Option<u32>) -> Failure {
    let (problem, hint) = match reason {
        Reason::Unauthorized => (
            "it refused the key",
            "the operator must set a valid one".to_owned(),
        ),
        Reason::NoCredit => (
            "the key has no credit left",
            "the operator must add credit, or choose another backend".to_owned(),
        ),
        Reason::RateLimited => (
            "it is throttling searches",
            format!("try again in {} seconds", wait.unwrap_or(60)),
        ),
        Reason::Rejected => (
            "it refused the query",
            "try a shorter or plainer one".to_owned(),
        ),
        _ => ("it failed", "try again".to_owned()),
    };
    reason
        .because(format!("{problem} (status {status})"))
        .hint(hint)
}
