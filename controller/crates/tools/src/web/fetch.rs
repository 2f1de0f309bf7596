//! Gets one page, within limits. It follows redirects only on the same host, and the guard judges every hop.

use std::time::Duration;

use encoding_rs::Encoding as Charset;
use reqwest::{Method, Response, StatusCode, Url, header};
use sandboxctl_host::{
    net,
    net::{Encoding, Guard, Net},
};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::time::{Instant, timeout_at};

const MAX_BYTES: usize = 20 << 20;
const TIME: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
const MAX_URL: usize = 8192;

pub enum Fetched {
    /// Its body is yet to be read.
    Page(Box<Page>),
    /// It redirects to another host or port, or from HTTPS to HTTP.
    Elsewhere(Url),
}

pub struct Page {
    pub url: Url,
    /// In lower case, without its parameters. Empty if the server gave none.
    pub media_type: String,
    pub charset: Option<&'static Charset>,
    pub length: Option<u64>,
    response: Response,
    deadline: Instant,
}

/// Reads a caller's address.
pub fn parse_url(text: &str) -> Result<Url> {
    let wrong = |problem: &str, hint: &str| Reason::InvalidInput.because(problem).hint(hint);
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.as_str().len() <= MAX_URL);
    let url = url.ok_or_else(|| {
        wrong(
            "the url is not a whole address, or is too long",
            "give one that starts with https:// or http://",
        )
    })?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err(wrong(
            "the url holds a user or a password",
            "leave them out; only public pages can be fetched",
        ));
    }
    net::endpoint(&url).map(|_| url)
}

pub async fn get(net: &Net, mut url: Url, guard: &Guard, accept: &str) -> Result<Fetched> {
    let deadline = Instant::now() + TIME;
    for _ in 0..=MAX_REDIRECTS {
        let request = net
            .request(Method::GET, url.clone(), guard, Encoding::Decoded)?
            .header(header::ACCEPT, accept);
        let late = |_| {
            Reason::Unavailable
                .because(format!("no answer came in {} seconds", TIME.as_secs()))
                .hint("try again")
        };
        let response = timeout_at(deadline, net::send(request))
            .await
            .map_err(late)??;
        let text = |name| {
            response
                .headers()
                .get(name)
                .map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let Some(location) = text(header::LOCATION).filter(|_| response.status().is_redirection())
        else {
            if !response.status().is_success() {
                return Err(refusal(response.status(), text(header::RETRY_AFTER)));
            }
            let kind = text(header::CONTENT_TYPE)
                .unwrap_or_default()
                .to_lowercase();
            let label = kind
                .split(';')
                .find_map(|parameter| parameter.trim().strip_prefix("charset="));
            let charset = label
                .and_then(|label| Charset::for_label(label.trim_matches(['"', '\'']).as_bytes()));
            let is_type = |name: &&str| {
                name.len() < 100
                    && name
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"/+-.".contains(&byte))
            };
            let media_type = kind
                .split(';')
                .next()
                .map(str::trim)
                .filter(is_type)
                .unwrap_or_default()
                .to_owned();
            return Ok(Fetched::Page(
                Page {
                    url,
                    media_type,
                    charset,
                    length: response.content_length(),
                    response,
                    deadline,
                }
                .into(),
            ));
        };
        let next = url
            .join(&location)
            .ok()
            .and_then(|next| parse_url(next.as_str()).ok());
        let next = next.ok_or_else(|| {
            Reason::Rejected
                .because("the page redirects to something that is not a plain web address")
        })?;
        let keeps_safe = url.scheme() == next.scheme() || next.scheme() == "https";
        let ((host, port), (next_host, next_port)) = (net::endpoint(&url)?, net::endpoint(&next)?);
        if host != next_host
            || !keeps_safe
            || (port != next_port && url.scheme() == next.scheme())
            || (port != next_port && next_port != 443)
        {
            let private = |_| {
                Reason::BlockedAddress
                    .because("the page redirects to an address that is not public")
            };
            guard.check_name(&next_host, next_port).map_err(private)?;
            return Ok(Fetched::Elsewhere(next));
        }
        url = next;
    }
    Err(Reason::LimitExceeded
        .because(format!(
            "the page redirects more than {MAX_REDIRECTS} times"
        ))
        .hint("it may be a loop, or need cookies"))
}

impl Page {
    /// The body, and if it was not read to its end, why.
    pub async fn read(&mut self) -> (Vec<u8>, Option<&'static str>) {
        let mut body = Vec::new();
        loop {
            match timeout_at(self.deadline, net::piece(&mut self.response)).await {
                Ok(Ok(None)) => return (body, None),
                Ok(Ok(Some(piece))) if body.len() + piece.len() <= MAX_BYTES => {
                    body.extend_from_slice(&piece)
                }
                Ok(Ok(Some(piece))) => {
                    body.extend_from_slice(&piece[..MAX_BYTES - body.len()]);
                    return (body, Some("it is larger than 20 MiB"));
                }
                Ok(Err(_)) => {
                    return (
                        body,
                        Some("the connection broke, or the compression is damaged"),
                    );
                }
                Err(_) => return (body, Some("it took more than 30 seconds")),
            }
        }
    }

    pub fn is_still_encoded(&self) -> bool {
        self.response
            .headers()
            .get(header::CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
    }
}

/// The server's own words are not repeated: an error has no wrapper around it.
fn refusal(status: StatusCode, retry_after: Option<String>) -> Failure {
    let (reason, hint) = match status.as_u16() {
        404 | 410 => (Reason::NotFound, "check the address".to_owned()),
        407 => return net::proxy_refusal(407),
        401 | 403 => (
            Reason::Unauthorized,
            "it needs a login, or turns programs away; try another source".to_owned(),
        ),
        429 => (
            Reason::RateLimited,
            format!(
                "try again in {} seconds",
                retry_after
                    .and_then(|wait| wait.parse().ok())
                    .unwrap_or(60_u32)
            ),
        ),
        500.. => (Reason::Unavailable, "try again".to_owned()),
        _ => (Reason::Rejected, "check the address".to_owned()),
    };
    reason
        .because(format!("the server answered {status}"))
        .hint(hint)
}
