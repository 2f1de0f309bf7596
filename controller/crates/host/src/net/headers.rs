//! Parses and builds the HTTP headers that several tools need.

use std::time::Duration;

use encoding_rs::Encoding;
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use sandboxd_proto::{Reason, Result};

/// How long the server asks the client to wait before a retry.
///
/// `Retry-After` holds seconds or a date. `Retry-After-Ms`, which model APIs send, takes precedence.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    if let Some(milliseconds) = header("retry-after-ms")
        && let Some(delay) = parse_duration(milliseconds, 0.001)
    {
        return Some(delay);
    }
    let value = header("retry-after")?;
    if let Some(delay) = parse_duration(value, 1.0) {
        return Some(delay);
    }
    let date = DateTimeParser::new().parse_timestamp(value).ok()?;
    date.duration_since(Timestamp::now()).try_into().ok()
}

/// [`retry_after`], rounded up to whole seconds for a hint.
pub fn retry_after_seconds(headers: &HeaderMap) -> Option<u32> {
    let seconds = retry_after(headers)?.as_millis().div_ceil(1000);
    seconds.try_into().ok()
}

fn parse_duration(number: &str, seconds_per_unit: f64) -> Option<Duration> {
    let units: f64 = number.parse().ok()?;
    Duration::try_from_secs_f64(units * seconds_per_unit).ok()
}

/// The encoding that the `charset` parameter of `Content-Type` names, if it is a known one.
pub fn charset(headers: &HeaderMap) -> Option<&'static Encoding> {
    let content_type = headers.get(CONTENT_TYPE)?;
    let content_type = String::from_utf8_lossy(content_type.as_bytes()).to_lowercase();
    let label = content_type
        .split(';')
        .find_map(|parameter| parameter.trim().strip_prefix("charset="))?;
    Encoding::for_label(label.trim_matches(['"', '\'']).as_bytes())
}

/// Builds a header value for a credential, marked so that the HTTP client never logs it.
pub fn sensitive(value: &str) -> Result<HeaderValue> {
    let mut header = HeaderValue::from_str(value).map_err(|_| {
        Reason::Setup
            .because("the credential holds a line break or another character that is not valid in a header")
            .hint("set the secret again")
    })?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(name: &'static str, value: &str) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.parse().unwrap());
        headers
    }

    #[test]
    fn retry_after_takes_seconds_milliseconds_or_a_future_date() {
        let seconds = |name, value| retry_after_seconds(&headers(name, value));
        assert_eq!(seconds("retry-after", "17"), Some(17));
        assert_eq!(seconds("retry-after-ms", "1500"), Some(2));
        assert!(seconds("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT").is_some());
        for invalid in ["", "soon", "-1", "inf", "Thu, 01 Jan 1970 00:00:00 GMT"] {
            assert_eq!(seconds("retry-after", invalid), None, "{invalid}");
        }
    }

    #[test]
    fn a_charset_is_found_in_any_case_with_or_without_quotes() {
        let parse = |value| charset(&headers("content-type", value));
        for value in [
            "text/html; charset=Shift_JIS",
            "TEXT/HTML;CHARSET=\"shift_jis\"; a=b",
            "text/html; a=b; charset='x-sjis'",
        ] {
            assert_eq!(parse(value), Some(encoding_rs::SHIFT_JIS), "{value}");
        }
        for value in ["text/html", "text/html; charset=unknown"] {
            assert_eq!(parse(value), None, "{value}");
        }
    }
}
