//! `web_search`, against a stand-in for each engine that answers in that engine's shapes.

use std::sync::{Arc, Mutex};

use sandboxd_tests::{
    Rig, Sandbox,
    loopback::{self, Request, Response},
};
use serde_json::{Value, json};

use super::{agent, html, unwrapped};

const KEY: &str = "made-up-search-key";
const KEYED: [&str; 4] = ["tavily", "bocha", "exa", "brave"];
const HITS: [&str; 4] = [
    "https://example.com/a?b=%20c&d",
    "https://docs.example.com/",
    "https://notexample.com/",
    "https://example.org/",
];

struct Engines {
    agent: Sandbox,
    requests: Arc<Mutex<Vec<Request>>>,
    /// The responses to send to the next requests instead of results, last first.
    planned: Arc<Mutex<Vec<Response>>>,
}

impl Engines {
    fn new(backend: &str, keyed: &[&str]) -> Self {
        let rig = Rig::default();
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let planned = Arc::<Mutex<Vec<Response>>>::default();
        let seen = requests.clone();
        let next = planned.clone();
        let address = loopback::http(move |request| {
            seen.lock().unwrap().push(request.clone());
            next.lock()
                .unwrap()
                .pop()
                .unwrap_or_else(|| answer(request, &HITS))
        });
        rig.run_with_input(&["secret", "set", "KEY"], KEY.as_bytes())
            .ok();
        let engines = KEYED.iter().chain(&["duckduckgo"]).map(|name| {
            let key = if keyed.contains(name) {
                ", key.secret = 'KEY'"
            } else {
                ""
            };
            format!(", {name} = {{ base_url = 'http://{address}/{name}'{key} }}")
        });
        Self {
            agent: agent(
                rig,
                &format!(
                    "search = {{ backend = '{backend}'{} }}",
                    engines.collect::<String>()
                ),
                "",
            ),
            requests,
            planned,
        }
    }

    fn search_with(&self, answers: Vec<Response>) -> Value {
        self.requests.lock().unwrap().clear();
        *self.planned.lock().unwrap() = answers.into_iter().rev().collect();
        self.agent.call("web_search", json!({"query": "a query"}))
    }

    fn last_request(&self) -> Request {
        self.requests.lock().unwrap().pop().unwrap()
    }
}

fn reply(status: u16, body: Value) -> Response {
    Response::new(status, "application/json", body.to_string())
}

/// Answers a search. Accepts only the engine's own method, path and header, and ignores domain filters.
fn answer(request: &Request, urls: &[&str]) -> Response {
    let hits = |hit: fn(&str) -> Value| Value::from_iter(urls.iter().map(|url| hit(url)));
    let bearer = request.header("authorization") == format!("Bearer {KEY}");
    match (
        request.method.as_str(),
        request.path.split('?').next().unwrap(),
    ) {
        ("POST", "/tavily/search") if bearer => {
            let results = hits(
                |url| json!({"title": "A & B", "url": url, "content": "The\nexcerpt", "score": 1, "published_date": "2024-01-02"}),
            );
            reply(200, json!({"query": "", "images": [], "results": results}))
        }
        ("POST", "/bocha/v1/web-search") if bearer => {
            let value = hits(
                |url| json!({"name": "A & B", "url": url, "snippet": "The excerpt", "summary": null, "datePublished": "2024-01-02"}),
            );
            reply(
                200,
                json!({"code": 200, "msg": null, "data": {"webPages": (!urls.is_empty()).then(|| json!({"value": value}))}}),
            )
        }
        ("POST", "/exa/search") if request.header("x-api-key") == KEY => {
            let results = hits(
                |url| json!({"title": "A & B", "url": url, "highlights": ["The excerpt"], "author": null, "publishedDate": "2024-01-02"}),
            );
            reply(200, json!({"requestId": "1", "results": results}))
        }
        ("GET", "/brave/res/v1/web/search") if request.header("x-subscription-token") == KEY => {
            let results = hits(
                |url| json!({"title": "A &amp; B", "url": url, "description": "The excerpt", "page_age": "2024-01-02"}),
            );
            reply(
                200,
                if urls.is_empty() {
                    json!({"query": {}})
                } else {
                    json!({"query": {}, "web": {"results": results}})
                },
            )
        }
        ("POST", "/duckduckgo/html/") if !request.headers.contains(KEY) => {
            let hit = |class: &str, link: &str| {
                format!(
                    "<div class='web-result {class}'><h2><a class=result__a href='{link}'>A &amp; B</a></h2><a class=result__snippet>The <b>excerpt</b></a></div>"
                )
            };
            let link = |(index, url): (usize, &&str)| match index % 2 {
                0 => format!(
                    "//duckduckgo.com/l/?uddg={}&amp;rut=1",
                    url.bytes()
                        .map(|byte| format!("%{byte:02X}"))
                        .collect::<String>()
                ),
                _ => url.to_string(),
            };
            let results: String = urls
                .iter()
                .enumerate()
                .map(link)
                .map(|link| hit("", &link))
                .collect();
            let ads = hit("result--ad", "https://example.com/ad")
                + &hit("", "https://duckduckgo.com/y.js?ad=1");
            html(format!(
                "<div id=links>{ads}{}</div>",
                if urls.is_empty() {
                    "No  results."
                } else {
                    &results
                }
            ))
        }
        _ => reply(404, json!({})),
    }
}

fn urls(result: &Value) -> Vec<&str> {
    result["data"]["results"]
        .as_array()
        .unwrap_or_else(|| panic!("{result}"))
        .iter()
        .map(|hit| hit["url"].as_str().unwrap())
        .collect()
}

#[test]
fn each_backend_gives_its_hits_and_keeps_to_the_domain_filters() {
    for (backend, sent) in [
        ("tavily", r#""include_domains":["example.com"]"#),
        ("bocha", r#""include":"example.com""#),
        ("exa", r#""includeDomains":["example.com"]"#),
        (
            "brave",
            "q=a+%26b%3D%22+site%3Aexample.com+-site%3Adocs.example.com&",
        ),
        (
            "duckduckgo",
            "q=a+%26b%3D%22+site%3Aexample.com+-site%3Adocs.example.com&",
        ),
    ] {
        let engines = Engines::new(backend, &KEYED);
        let search = |input| engines.agent.call("web_search", input);
        let result = search(json!({"query": "a", "num_results": 1}));
        let date = if backend == "duckduckgo" {
            ""
        } else {
            "   2024-01-02\n"
        };
        assert_eq!(
            unwrapped(result["text"].as_str().unwrap()),
            format!("1. A & B\n   {}\n{date}   The excerpt", HITS[0])
        );
        assert_eq!(
            urls(&search(json!({"query": "a", "num_results": 99}))),
            HITS,
            "{backend}"
        );
        assert_eq!(
            urls(&search(
                json!({"query": "a", "allowed_domains": ["Example.com"]})
            )),
            HITS[..2]
        );
        assert_eq!(
            urls(&search(
                json!({"query": "a", "blocked_domains": [".example.com"]})
            )),
            HITS[2..]
        );
        let both = json!({"query": "a &b=\"", "allowed_domains": ["example.com"], "blocked_domains": ["docs.example.com"]});
        assert_eq!(urls(&search(both)), HITS[..1]);
        let request = engines.last_request();
        let whole = request.path.clone() + str::from_utf8(&request.body).unwrap();
        assert!(whole.contains(sent) && !whole.contains(KEY), "{whole}");
        assert_eq!(
            engines.search_with(vec![answer(&request, &[])])["text"],
            format!("[0 results from {backend}]")
        );
    }
}

#[test]
fn a_bad_key_no_credit_and_throttling_differ_and_a_forced_backend_never_falls_back() {
    let brave = |status, code: &str, used| {
        reply(
            status,
            json!({"type": "ErrorResponse", "error": {"code": code, "detail": KEY, "meta": {"quota_limit": 2000, "quota_current": used}}}),
        )
    };
    let tavily = |status| reply(status, json!({"detail": {"error": KEY}}));
    let bocha =
        |status, code: &str| reply(status, json!({"code": code, "message": KEY, "log_id": "1"}));
    let exa =
        |status, tag: &str| reply(status, json!({"requestId": "1", "error": KEY, "tag": tag}));
    let bad_key = "unauthorized";
    let no_credit = "no_credit";
    let throttled = "rate_limited";
    for (backend, cases) in [
        (
            "tavily",
            vec![
                (tavily(401), bad_key),
                (tavily(432), no_credit),
                (tavily(433), no_credit),
                (tavily(429), throttled),
            ],
        ),
        (
            "bocha",
            vec![
                (bocha(401, "401"), bad_key),
                (bocha(403, "403"), no_credit),
                (bocha(200, "403"), no_credit),
                (bocha(429, "429"), throttled),
            ],
        ),
        (
            "exa",
            vec![
                (exa(401, ""), bad_key),
                (exa(402, "NO_MORE_CREDITS"), no_credit),
                (exa(429, ""), throttled),
            ],
        ),
        (
            "brave",
            vec![
                (brave(422, "SUBSCRIPTION_TOKEN_INVALID", 0), bad_key),
                (brave(422, "VALIDATION", 0), "rejected"),
                (brave(429, "RATE_LIMITED", 2000), no_credit),
                (brave(429, "RATE_LIMITED", 5), throttled),
            ],
        ),
        (
            "duckduckgo",
            vec![
                (Response::new(202, "text/html", "No  results."), throttled),
                (html("<form id=challenge-form></form>"), throttled),
            ],
        ),
    ] {
        let engines = Engines::new(backend, &KEYED);
        let unknown = [
            html("<h1>Sign in to the network</h1>"),
            reply(200, json!({"results": [{"link": "a"}]})),
            Response::new(502, "text/html", "<h1>Bad gateway"),
        ];
        for (response, reason) in cases
            .into_iter()
            .chain(unknown.map(|response| (response, "unavailable")))
        {
            let result = engines.search_with(vec![response]);
            let error = &result["error"];
            let text = result["text"].as_str().unwrap();
            assert!(
                error["reason"] == reason && text.contains(backend) && !text.contains(KEY),
                "{backend} {reason}: {result}"
            );
            assert_eq!(
                error["retryable"],
                [throttled, "unavailable"].contains(&reason),
                "{result}"
            );
            assert_eq!(engines.requests.lock().unwrap().len(), 1);
        }
    }
}

#[test]
fn auto_takes_the_first_with_a_key_and_says_when_it_falls_back() {
    for (index, first) in KEYED.into_iter().enumerate() {
        let engines = Engines::new("auto", &KEYED[index..]);
        assert_eq!(engines.search_with(vec![])["data"]["backend"], first);
        let result = engines.search_with(vec![reply(401, json!({}))]);
        let note = format!(
            "[4 results from duckduckgo, as a fallback. {first}: it refused the key (status 401)]"
        );
        assert!(
            result["text"].as_str().unwrap().ends_with(&note) && urls(&result) == HITS,
            "{result}"
        );
        let message =
            engines.search_with(vec![reply(401, json!({})), reply(202, json!({}))])["error"]["message"].to_string();
        assert!(
            message.contains("refused the key") && message.contains("duckduckgo: it is throttling"),
            "{message}"
        );
    }
    let engines = Engines::new("auto", &[]);
    let text = engines
        .agent
        .text("web_search", json!({"query": "!g rust"}));
    assert!(
        text.ends_with("from duckduckgo, since no other backend has a key]"),
        "{text}"
    );
    assert!(
        engines
            .last_request()
            .body
            .starts_with(b"q=%22%21g%22+rust&")
    );
    for input in [
        json!({"query": " "}),
        json!({"query": "a".repeat(401)}),
        json!({"query": "a", "allowed_domains": ["https://example.com/"]}),
    ] {
        engines.agent.failure("web_search", input, "invalid_input");
    }
}

#[test]
fn exa_is_sent_only_one_list_of_domains() {
    let engines = Engines::new("exa", &["exa"]);
    let both = json!({"query": "a", "allowed_domains": ["example.com"], "blocked_domains": ["docs.example.com"]});
    let results = &engines.agent.data("web_search", both)["results"];
    assert_eq!(
        (&results[0]["url"], &results[1]),
        (&json!(HITS[0]), &Value::Null)
    );
    let sent = engines.last_request().json();
    assert_eq!(sent["includeDomains"], json!(["example.com"]));
    assert_eq!(sent.get("excludeDomains"), None);

    let blocked = json!({"query": "a", "blocked_domains": ["example.com"]});
    engines.agent.data("web_search", blocked);
    let sent = engines.last_request().json();
    assert_eq!(sent["excludeDomains"], json!(["example.com"]));
}
