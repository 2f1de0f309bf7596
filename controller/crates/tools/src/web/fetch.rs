//! Downloads one URL, with limits on size and time. Follows redirects only on the same host, and the guard checks
//! every hop.

use std::time::Duration;

use encoding_rs::Encoding as Charset;
use reqwest::{Method, Response, StatusCode, Url, header};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, Net},
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::{Instant, timeout_at};

const MAX_BODY_BYTES: usize = 20 << 20;
/// Covers all redirects and the body.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const MAX_URL_BYTES: usize = 8192;

pub enum Fetched {
    /// A successful response, whose body has not been read yet.
    Page(Box<Page>),
    /// A redirect that was not followed: to another host or port, or from HTTPS to HTTP.
    Elsewhere(Url),
}

pub struct Page {
    pub url: Url,
    /// The media type in lower case, without parameters. Empty if the server gave no valid one.
    pub media_type: String,
    pub charset: Option<&'static Charset>,
    pub length: Option<u64>,
    response: Response,
    deadline: Instant,
}

/// Parses an untrusted URL, and refuses one with credentials.
pub fn parse_url(text: &str) -> Result<Url> {
    let url = match Url::parse(text) {
        Ok(url) if url.as_str().len() <= MAX_URL_BYTES => url,
        _ => {
            return Err(Reason::InvalidInput
                .because("the url is not a whole address, or is too long")
                .hint("give one that starts with https:// or http://"));
        }
    };
    if !url.username().is_empty() || url.password().is_some() {
        return Err(Reason::InvalidInput
            .because("the url holds a user or a password")
            .hint("leave them out; only public pages can be fetched"));
    }
    net::endpoint(&url)?;
    Ok(url)
}

pub async fn get(net: &Net, mut url: Url, guard: &Guard, accept: &str) -> Result<Fetched> {
    let deadline = Instant::now() + TIMEOUT;
    for _ in 0..=MAX_REDIRECTS {
        let request = net
            .request(Method::GET, url.clone(), guard, Encoding::Decoded)?
            .header(header::ACCEPT, accept);
        let Ok(response) = timeout_at(deadline, net::send(request)).await else {
            return Err(Reason::Unavailable
                .because(format!("no answer came in {} seconds", TIMEOUT.as_secs()))
                .hint("try again"));
        };
        let response = response?;
        let Some(target) = redirect_target(&url, &response)? else {
            let page = Page::new(url, response, deadline)?;
            return Ok(Fetched::Page(page.into()));
        };
        if !may_follow(&url, &target)? {
            let (host, port) = net::endpoint(&target)?;
            if guard.check_name(&host, port).is_err() {
                return Err(Reason::BlockedAddress
                    .because("the page redirects to an address that is not public"));
            }
            return Ok(Fetched::Elsewhere(target));
        }
        url = target;
    }
    Err(Reason::LimitExceeded
        .because(format!(
            "the page redirects more than {MAX_REDIRECTS} times"
        ))
        .hint("it may be a loop, or need cookies"))
}

/// Returns `None` if `response` is not a redirect.
fn redirect_target(url: &Url, response: &Response) -> Result<Option<Url>> {
    if !response.status().is_redirection() {
        return Ok(None);
    }
    let Some(location) = header_text(response, header::LOCATION) else {
        return Ok(None);
    };
    if let Ok(target) = url.join(&location)
        && let Ok(target) = parse_url(target.as_str())
    {
        return Ok(Some(target));
    }
    Err(Reason::Rejected.because("the page redirects to something that is not a plain web address"))
}

/// A redirect is followed if it keeps the host, and either keeps the scheme and the port or upgrades to HTTPS.
fn may_follow(from: &Url, to: &Url) -> Result<bool> {
    let (from_host, from_port) = net::endpoint(from)?;
    let (to_host, to_port) = net::endpoint(to)?;
    if from_host != to_host {
        return Ok(false);
    }
    if from.scheme() == to.scheme() {
        return Ok(from_port == to_port);
    }
    Ok(to.scheme() == "https" && (to_port == from_port || to_port == 443))
}

fn header_text(response: &Response, name: header::HeaderName) -> Option<String> {
    let value = response.headers().get(name)?;
    Some(String::from_utf8_lossy(value.as_bytes()).into_owned())
}

/// Strips the parameters from a `Content-Type`. Returns an empty string if the rest does not look like a media type.
fn media_type(content_type: &str) -> &str {
    let name = content_type.split(';').next().unwrap_or_default().trim();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"/+-.".contains(&byte);
    if name.len() < 100 && name.bytes().all(is_allowed) {
        name
    } else {
        ""
    }
}

impl Page {
    /// Fails unless the status of `response` is a success.
    fn new(url: Url, response: Response, deadline: Instant) -> Result<Self> {
        if !response.status().is_success() {
            let retry_after = net::retry_after_seconds(response.headers());
            return Err(refusal(response.status(), retry_after));
        }
        let content_type = header_text(&response, header::CONTENT_TYPE)
            .unwrap_or_default()
            .to_lowercase();
        let charset = net::charset(response.headers());
        Ok(Self {
            url,
            media_type: media_type(&content_type).to_owned(),
            charset,
            length: response.content_length(),
            response,
            deadline,
        })
    }

    /// Reads the body. If the body is incomplete, also returns the reason.
    pub async fn read(&mut self) -> (Vec<u8>, Option<&'static str>) {
        let mut body = Vec::new();
        let stop_reason = loop {
            let chunk = match timeout_at(self.deadline, net::next_chunk(&mut self.response)).await {
                Ok(Ok(Some(chunk))) => chunk,
                Ok(Ok(None)) => break None,
                Ok(Err(_)) => break Some("the connection broke, or the compression is damaged"),
                Err(_) => break Some("it took more than 30 seconds"),
            };
            let room = MAX_BODY_BYTES - body.len();
            if chunk.len() > room {
                body.extend_from_slice(&chunk[..room]);
                break Some("it is larger than 20 MiB");
            }
            body.extend_from_slice(&chunk);
        };
        (body, stop_reason)
    }

    /// Whether the body has a `Content-Encoding` that the HTTP client could not decode.
    pub fn is_still_encoded(&self) -> bool {
        self.response
            .headers()
            .get(header::CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
    }
}

/// Never quotes the server's response, because an error reaches the model without being marked as untrusted.
fn refusal(status: StatusCode, retry_after: Option<u32>) -> Failure {
    let (reason, hint) = match status.as_u16() {
        404 | 410 => (Reason::NotFound, "check the address".to_owned()),
        407 => return net::proxy_refusal(407),
        401 | 403 => (
            Reason::Unauthorized,
            "it needs a login, or turns programs away; try another source".to_owned(),
        ),
        429 => (
            Reason::RateLimited,
            format!("try again in {} seconds", retry_after.unwrap_or(60)),
        ),
        500.. => (Reason::Unavailable, "try again".to_owned()),
        _ => (Reason::Rejected, "check the address".to_owned()),
    };
    reason
        .because(format!("the server answered {status}"))
        .hint(hint)
}
