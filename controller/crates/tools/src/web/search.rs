//! Asks a search engine. Whatever an engine makes of the domain filters, they are applied here too.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Url, header};
use sandboxctl_config::{Engine, SearchSettings};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, Net},
    secrets::Secrets,
};
use sandboxd_proto::{Failure, Reason, Result};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::extract::{Format, Item, extract};

const TIME: Duration = Duration::from_secs(30);
const MAX_ANSWER: usize = 8 << 20;
/// How many to ask for when some may be filtered out.
const PLENTY: usize = 20;
const MAX_SNIPPET: usize = 1000;

pub struct Query {
    pub text: String,
    pub count: usize,
    /// Each stands for itself and the names below it.
    pub allowed: Vec<String>,
    pub blocked: Vec<String>,
}

pub struct Searcher<'a> {
    pub net: &'a Net,
    pub settings: &'a SearchSettings,
    pub secrets: &'a Secrets,
}

impl Query {
    fn admits(&self, url: &str) -> bool {
        let Some((host, _)) = Url::parse(url)
            .ok()
            .and_then(|url| net::endpoint(&url).ok())
        else {
            return false;
        };
        let covers = |domain: &String| {
            host.strip_suffix(domain)
                .is_some_and(|start| start.is_empty() || start.ends_with('.'))
        };
        (self.allowed.is_empty() || self.allowed.iter().any(covers))
            && !self.blocked.iter().any(covers)
    }

    /// For engines that take their filters in the query, as far as they fit.
    fn with_operators(&self) -> String {
        // DuckDuckGo answers a word that starts so with a redirect.
        let words: Vec<_> = self
            .text
            .split_whitespace()
            .map(|word| {
                if word.starts_with('!') {
                    format!("\"{word}\"")
                } else {
                    word.to_owned()
                }
            })
            .collect();
        let sites: Vec<_> = self
            .allowed
            .iter()
            .map(|domain| format!("site:{domain}"))
            .collect();
        let operators = [sites.join(" OR ")]
            .into_iter()
            .chain(self.blocked.iter().map(|domain| format!("-site:{domain}")));
        operators.filter(|operator| !operator.is_empty()).fold(
            words.join(" "),
            |query, operator| {
                Some(format!("{query} {operator}"))
                    .filter(|longer| longer.len() <= 400 && longer.split(' ').count() <= 50)
                    .unwrap_or(query)
            },
        )
    }
}

impl Searcher<'_> {
    /// Returns the hits, and how many more the filters took out.
    pub async fn search(&self, engine: Engine, query: &Query) -> Result<(Vec<Item>, usize)> {
        let asked = tokio::time::timeout(TIME, self.ask(engine, query)).await;
        let found = asked.unwrap_or_else(|_| {
            Err(Reason::Unavailable
                .because("no answer came in 30 seconds")
                .hint("try again"))
        });
        let found = found.map_err(|failure| Failure {
            message: format!("{engine}: {}", failure.message),
            ..failure
        })?;
        let (mut hits, others): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|hit| query.admits(&hit.url));
        hits.truncate(query.count);
        for text in hits
            .iter_mut()
            .flat_map(|hit| [&mut hit.title, &mut hit.summary])
        {
            *text = super::html::one_line(text)
                .chars()
                .take(MAX_SNIPPET)
                .collect();
        }
        Ok((hits, others.len()))
    }

    async fn ask(&self, engine: Engine, query: &Query) -> Result<Vec<Item>> {
        let response = net::send(self.request(engine, query)?).await?;
        let (status, url) = (response.status().as_u16(), response.url().clone());
        let wait = response
            .headers()
            .get(header::RETRY_AFTER)
            .and_then(|wait| wait.to_str().ok()?.parse().ok());
        let body = net::body(response, MAX_ANSWER).await?;
        if engine == Engine::DuckDuckGo {
            return match status {
                200 => extract(Format::Results, body, &url, None)
                    .await
                    .map(|page| page.items)
                    .map_err(|failure| match failure.message.as_str() {
                        "challenge" => refusal(Reason::RateLimited, status, wait),
                        _ => Failure {
                            reason: Reason::Unavailable,
                            ..failure
                        },
                    }),
                202 | 301 | 302 | 400 | 403 | 418 | 429 => {
                    Err(refusal(Reason::RateLimited, status, wait))
                }
                _ => Err(refusal(Reason::Unavailable, status, wait)),
            };
        }
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        // Bocha's own code, which is a string in an error, may differ from the status.
        let own = answer["code"]
            .as_u64()
            .or_else(|| answer["code"].as_str()?.parse().ok())
            .filter(|_| engine == Engine::Bocha && status == 200);
        let status = own.map_or(status, |code| code as u16);
        if status != 200 {
            return Err(refusal(classify(engine, status, &answer), status, wait));
        }
        hits(engine, &answer).ok_or_else(|| {
            Reason::Unavailable
                .because("its answer is not a list of results")
                .hint("check its base_url")
        })
    }

    fn request(&self, engine: Engine, query: &Query) -> Result<RequestBuilder> {
        let (default, path) = match engine {
            Engine::Tavily => ("https://api.tavily.com", "search"),
            Engine::Bocha => ("https://api.bochaai.com", "v1/web-search"),
            Engine::Exa => ("https://api.exa.ai", "search"),
            Engine::Brave => ("https://api.search.brave.com", "res/v1/web/search"),
            Engine::DuckDuckGo | Engine::Auto => ("https://html.duckduckgo.com", "html/"),
        };
        let (
            settings,
            Query {
                text,
                allowed,
                blocked,
                ..
            },
        ) = (self.settings.of(engine), query);
        let base = settings
            .base_url
            .as_ref()
            .map_or(default, |url| url.0.as_str())
            .trim_end_matches('/');
        let mut url = Url::parse(&format!("{base}/{path}"))
            .map_err(|error| Reason::Setup.because(error.to_string()))?;
        let key = settings
            .key
            .as_ref()
            .map(|name| self.secrets.get(&name.secret))
            .transpose()?
            .unwrap_or_default();
        let (key, count) = (
            key.expose_secret(),
            if allowed.is_empty() && blocked.is_empty() {
                query.count
            } else {
                PLENTY
            },
        );
        let start = |method, url| {
            self.net
                .request(method, url, &Guard::TRUSTING, Encoding::Decoded)
        };
        let (authorization, mut fields) = match engine {
            Engine::Tavily => {
                let fields = json!({"query": text, "max_results": count, "include_domains": allowed, "exclude_domains": blocked});
                (("authorization", format!("Bearer {key}")), fields)
            }
            Engine::Bocha => {
                let fields = json!({"query": text, "count": count, "summary": true, "include": allowed.join("|"), "exclude": blocked.join("|")});
                (("authorization", format!("Bearer {key}")), fields)
            }
            Engine::Exa => {
                let contents = json!({"highlights": {"maxCharacters": MAX_SNIPPET}});
                (
                    ("x-api-key", key.to_owned()),
                    json!({"query": text, "numResults": count, "includeDomains": allowed, "excludeDomains": blocked, "contents": contents}),
                )
            }
            Engine::Brave => {
                url.query_pairs_mut().extend_pairs([
                    ("q", query.with_operators()),
                    ("count", count.to_string()),
                    ("text_decorations", "false".into()),
                ]);
                return Ok(start(Method::GET, url)?
                    .header("x-subscription-token", net::sensitive(key)?)
                    .header(header::ACCEPT, "application/json"));
            }
            Engine::DuckDuckGo | Engine::Auto => {
                let form = url::form_urlencoded::Serializer::new(String::new())
                    .extend_pairs([
                        ("q", query.with_operators().as_str()),
                        ("b", ""),
                        ("kl", "wt-wt"),
                    ])
                    .finish();
                return Ok(start(Method::POST, url)?
                    .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(form));
            }
        };
        fields
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| *value != json!([]) && value != ""));
        let request =
            start(Method::POST, url)?.header(authorization.0, net::sensitive(&authorization.1)?);
        Ok(request
            .header(header::CONTENT_TYPE, "application/json")
            .body(fields.to_string()))
    }
}

fn hits(engine: Engine, answer: &Value) -> Option<Vec<Item>> {
    let nothing = Vec::new();
    // Brave and Bocha leave the list out when it is empty, but not what is around it.
    let (listed, title, summaries, date): (_, _, &[&str], _) = match engine {
        Engine::Tavily => (
            answer["results"].as_array()?,
            "title",
            &["/content"],
            "published_date",
        ),
        Engine::Exa => (
            answer["results"].as_array()?,
            "title",
            &["/highlights/0", "/summary", "/text"],
            "publishedDate",
        ),
        Engine::Brave => {
            let listed = answer["web"]["results"]
                .as_array()
                .or(answer["query"].is_object().then_some(&nothing))?;
            (listed, "title", &["/description"], "page_age")
        }
        _ => {
            let listed = answer["data"]["webPages"]["value"]
                .as_array()
                .or(answer["data"].is_object().then_some(&nothing))?;
            (listed, "name", &["/summary", "/snippet"], "datePublished")
        }
    };
    // Brave escapes its text for HTML.
    let escapes = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&#x27;", "'"),
        ("&amp;", "&"),
    ];
    let text = |text: Option<&str>| {
        let escapes = escapes.iter().filter(|_| engine == Engine::Brave);
        escapes.fold(
            text.unwrap_or_default().to_owned(),
            |text, (escape, plain)| text.replace(escape, plain),
        )
    };
    let hit = |hit: &Value| {
        let summary = summaries
            .iter()
            .find_map(|field| hit.pointer(field)?.as_str().filter(|text| !text.is_empty()));
        let (title, published) = (
            text(hit[title].as_str()),
            hit[date]
                .as_str()
                .map(|date| date.chars().take(40).collect()),
        );
        Some(Item {
            title,
            url: Url::parse(hit["url"].as_str()?).ok()?.into(),
            published,
            summary: text(summary),
        })
    };
    Some(listed.iter().filter_map(hit).collect::<Vec<_>>())
        .filter(|hits| hits.is_empty() == listed.is_empty())
}

fn classify(engine: Engine, status: u16, answer: &Value) -> Reason {
    let (error, meta) = (&answer["error"], &answer["error"]["meta"]);
    let quota_is_used = || {
        meta["quota_limit"]
            .as_u64()
            .is_some_and(|limit| limit > 0 && meta["quota_current"].as_u64() >= Some(limit))
    };
    match (engine, status) {
        (Engine::Brave, 422) if error["code"] == "SUBSCRIPTION_TOKEN_INVALID" => {
            Reason::Unauthorized
        }
        (Engine::Brave, 429) if error["code"] == "QUOTA_LIMITED" || quota_is_used() => {
            Reason::NoCredit
        }
        (_, 402) | (Engine::Tavily, 432 | 433) | (Engine::Bocha, 403) => Reason::NoCredit,
        (_, 401 | 403) => Reason::Unauthorized,
        (_, 429) => Reason::RateLimited,
        (_, 400..500) => Reason::Rejected,
        _ => Reason::Unavailable,
    }
}

/// The engine's own words are not repeated: an error has no wrapper around it.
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
