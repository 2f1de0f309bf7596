//! Converts an HTML page, a PDF or a feed to text. The input is hostile, so it is parsed in a worker process.
//!
//! The parsers need the cargo feature `pages`. Without it, [`extract`] fails with [`Reason::Setup`].

#[cfg(feature = "pages")]
mod parsers;

#[cfg(not(feature = "pages"))]
mod parsers {
    use sandboxd_proto::{Reason, Result};

    pub(super) fn worker() -> Result<&'static super::ParserWorker> {
        Err(Reason::Setup
            .because("cannot parse HTML, PDFs or feeds: this build lacks the cargo feature `pages`")
            .hint("rebuild sandboxctl with `--features pages`"))
    }
}

use encoding_rs::Encoding;
use sandboxctl_host::worker::Worker;
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};
use url::Url;

type ParserWorker = Worker<ParseJob, Result<Extracted, ParseError>>;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Format {
    Html,
    Pdf,
    Feed,
    DuckDuckGoResults,
}

#[derive(Deserialize, Serialize)]
struct ParseJob {
    format: Format,
    url: String,
    /// The charset from the `Content-Type` header.
    charset: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub enum ParseError {
    /// DuckDuckGo sent a bot challenge in place of results.
    BotChallenge,
    /// The message is fixed text, and never quotes the untrusted document.
    Invalid(String),
}

impl From<ParseError> for Failure {
    fn from(error: ParseError) -> Self {
        match error {
            ParseError::BotChallenge => Reason::RateLimited.because("the page is a bot challenge"),
            ParseError::Invalid(message) => Reason::InvalidInput.because(message),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
pub struct Extracted {
    pub title: String,
    pub text: String,
    pub items: Vec<Item>,
    /// How many items there were before `items` was truncated.
    pub total: usize,
    /// Whether some of the text was unreadable or was truncated.
    pub partial: bool,
    /// Whether some bytes were not valid in the charset.
    pub malformed: bool,
}

/// A feed entry or a search result.
#[derive(Default, Deserialize, Serialize)]
pub struct Item {
    pub title: String,
    pub url: String,
    pub published: Option<String>,
    pub summary: String,
}

/// Converts `body` to text. `url` is the base of relative links, and `charset` comes from the `Content-Type` header.
pub async fn extract(
    format: Format,
    body: Vec<u8>,
    url: &Url,
    charset: Option<&'static Encoding>,
) -> Result<Extracted> {
    let parsed = parse_in_worker(format, body, url, charset).await?;
    Ok(parsed?)
}

/// Fails if this build has no parsers.
pub fn check_available() -> Result<()> {
    parsers::worker()?;
    Ok(())
}

/// Like [`extract`], but keeps the parser's error apart from a failure of the worker.
pub async fn parse_in_worker(
    format: Format,
    body: Vec<u8>,
    url: &Url,
    charset: Option<&'static Encoding>,
) -> Result<Result<Extracted, ParseError>> {
    let job = ParseJob {
        format,
        url: url.to_string(),
        charset: charset.map(|charset| charset.name().into()),
    };
    let response = parsers::worker()?.run(job, body).await?;
    response.ok_or_else(|| {
        Reason::LimitExceeded
            .because("it is damaged, or too complex to read")
            .hint("try another source")
    })
}
