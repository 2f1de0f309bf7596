//! Builds the request of an `http` or `webhook` tool from its input.
//!
//! Each argument is encoded for its position, so it cannot change the structure of the request.

use std::{borrow::Cow, collections::BTreeSet};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Method,
    header::{CONTENT_TYPE, COOKIE, HeaderMap, HeaderName, HeaderValue},
};
use sandboxctl_config::{HeaderSetting, ServiceUrl, ToolType};
use sandboxd_proto::{Reason, Result};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::{
    body::{BodyTemplate, JsonTemplate},
    build::ToolTable,
    template::{self, Template},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// Headers that a tool may not set, because they control where a request goes or where it ends.
const FORBIDDEN_HEADERS: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];
const METHODS: [&str; 6] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"];

/// A request with placeholders. The origin has none, so a call cannot choose the host.
pub(super) struct RequestTemplate {
    pub origin: Url,
    method: Method,
    path: Vec<Template>,
    query: Vec<(String, Template)>,
    headers: Vec<(HeaderName, Template)>,
    body: Option<BodyTemplate>,
}

pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

impl RequestTemplate {
    pub(super) fn new(table: &ToolTable<'_>) -> Result<Self> {
        let declared = table.declared;
        let url = table.required("url", &declared.url)?;
        let (address, url_query) = url.split_once('?').unwrap_or((url, ""));
        // The path starts at the first slash after the two in `scheme://`.
        let path_start = match address.match_indices('/').nth(2) {
            Some((index, _)) => index,
            None => address.len(),
        };
        let (origin, url_path) = address.split_at(path_start);
        if origin.contains('{') || url.contains('#') {
            return Err(table.setup_error(
                "url",
                "has a placeholder in its host, or a `#`",
                "declare one tool for each host",
            ));
        }
        let origin = ServiceUrl::try_from(origin.to_owned())
            .map_err(|hint| table.setup_error("url", "has a wrong url", hint))?;
        let method = parse_method(table)?;

        let mut path = Vec::new();
        for segment in url_path.split('/').skip(1) {
            path.push(table.template("url", segment)?);
        }
        let mut query = Vec::new();
        for (name, value) in form_urlencoded::parse(url_query.as_bytes()) {
            validate_literal_name(table, "url", &name)?;
            query.push((name.into_owned(), table.template("url", &value)?));
        }
        for (name, value) in &declared.query {
            validate_literal_name(table, "query", name)?;
            query.push((
                name.clone(),
                table.template("query", &template::text(value))?,
            ));
        }
        let mut headers = Vec::new();
        for (name, setting) in &declared.headers {
            if let HeaderSetting::Text(text) = setting {
                let name = header_name(table, "headers", name)?;
                headers.push((name, table.template("headers", text)?));
            }
        }

        let mut request = Self {
            origin: origin.0,
            method,
            path,
            query,
            headers,
            body: None,
        };
        match &declared.body {
            Some(body) => {
                request.body = Some(BodyTemplate::parse(table, body)?);
                request.reject_unused_fields(table, body)?;
            }
            None => request.add_unused_fields(table),
        }
        Ok(request)
    }

    /// The input fields that the path, the query and the headers use.
    fn used_fields(&self) -> BTreeSet<String> {
        let query = self.query.iter().map(|(_, value)| value);
        let headers = self.headers.iter().map(|(_, value)| value);
        let mut used = BTreeSet::new();
        for template in self.path.iter().chain(query).chain(headers) {
            used.extend(template.fields().map(str::to_owned));
        }
        used
    }

    /// Rejects an input field that neither the declared `body` nor any other template uses.
    fn reject_unused_fields(&self, table: &ToolTable<'_>, body: &Value) -> Result<()> {
        let used = self.used_fields();
        let body = Template::parse(&body.to_string());
        for name in table.input_fields() {
            if !used.contains(name) && !body.fields().any(|field| field == name) {
                return Err(table.setup_error(
                    "body",
                    format_args!("sends its field {name:?} nowhere"),
                    "use it, or take it out of the input",
                ));
            }
        }
        Ok(())
    }

    /// Sends the fields that no template uses as the body, or in the query if the method has no body.
    fn add_unused_fields(&mut self, table: &ToolTable<'_>) {
        let used = self.used_fields();
        if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) {
            self.body = Some(BodyTemplate::input_except(table, used));
            return;
        }
        for name in table.input_fields() {
            let is_in_query = self.query.iter().any(|(parameter, _)| parameter == name);
            if !used.contains(name) && !is_in_query {
                self.query.push((name.clone(), Template::for_field(name)));
            }
        }
    }

    /// Builds the request for one call. A query parameter or header is left out if the input lacks a field that it
    /// uses.
    pub(super) fn render(&self, input: &Value) -> Result<Request> {
        let url = self.render_url(input)?;
        let mut headers = self.render_headers(input)?;
        let mut body = None;
        if let Some(template) = &self.body {
            body = Some(template.render(input)?);
            headers
                .entry(CONTENT_TYPE)
                .or_insert(HeaderValue::from_static(template.media_type()));
        }
        Ok(Request {
            method: self.method.clone(),
            url,
            headers,
            body,
        })
    }

    fn render_url(&self, input: &Value) -> Result<Url> {
        let mut segments = Vec::new();
        for segment in &self.path {
            segments.push(segment.render_path_segment(input, encode_path_value)?);
        }
        let mut url = self.origin.clone();
        url.set_path(&segments.join("/"));
        for (name, template) in &self.query {
            if template.has_missing_field(input) {
                continue;
            }
            let value = JsonTemplate::Typed(template.clone())
                .render(input)?
                .unwrap_or_default();
            url.query_pairs_mut().extend_pairs(form_pairs(name, &value));
        }
        Ok(url)
    }

    fn render_headers(&self, input: &Value) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for (name, template) in &self.headers {
            if template.has_missing_field(input) {
                continue;
            }
            let text = template.render(input, |value| encode_header_value(name, value))?;
            let Ok(value) = HeaderValue::from_bytes(text.as_bytes()) else {
                return Err(Reason::Setup.because(format!(
                    "the header {name} holds a character that no header can"
                )));
            };
            headers.insert(name, value);
        }
        Ok(headers)
    }
}

fn parse_method(table: &ToolTable<'_>) -> Result<Method> {
    let declared = table.declared;
    let sends_body = declared.kind == Some(ToolType::Webhook) || declared.body.is_some();
    let default = if sends_body { "POST" } else { "GET" };
    let name = declared.method.as_deref().unwrap_or(default).to_uppercase();
    if METHODS.contains(&name.as_str())
        && let Ok(method) = name.parse()
    {
        return Ok(method);
    }
    let hint = format!("give one of {}", METHODS.join(", "));
    Err(table.setup_error("method", "has an unknown method", hint))
}

/// Rejects a placeholder in the name of a query parameter or a body field.
pub(super) fn validate_literal_name(table: &ToolTable<'_>, key: &str, name: &str) -> Result<()> {
    if Template::parse(name).is_literal() {
        return Ok(());
    }
    Err(table.setup_error(
        key,
        "has a placeholder in a name",
        "use one only in a value",
    ))
}

pub(super) fn header_name(table: &ToolTable<'_>, key: &str, name: &str) -> Result<HeaderName> {
    match HeaderName::try_from(name) {
        Ok(header) if !FORBIDDEN_HEADERS.contains(&header.as_str()) => Ok(header),
        _ => Err(table.setup_error(
            key,
            format_args!("cannot set the header {name:?}"),
            "remove it, or correct its name",
        )),
    }
}

fn encode_path_value(text: &str) -> Result<String, &'static str> {
    // Encoding the slashes is not enough, because some servers decode `%2F` before they resolve `..`.
    if text.split(['/', '\\', ';']).any(|part| part == "..") {
        return Err("is part of a path, and so cannot hold `..`");
    }
    Ok(utf8_percent_encode(text, RESERVED).to_string())
}

fn encode_header_value(name: &HeaderName, text: &str) -> Result<String, &'static str> {
    if name == COOKIE {
        return Ok(utf8_percent_encode(text, RESERVED).to_string());
    }
    if text.contains(char::is_control) {
        return Err(
            "goes in a header, and so cannot hold a line break or another control character",
        );
    }
    Ok(text.into())
}

/// The name and value pairs for a query or a form. An array gives one pair for each item.
pub(super) fn form_pairs<'a>(
    name: &'a str,
    value: &'a Value,
) -> impl Iterator<Item = (&'a str, Cow<'a, str>)> {
    let items = match value {
        Value::Array(items) => items.as_slice(),
        single => std::slice::from_ref(single),
    };
    items.iter().map(move |item| (name, template::text(item)))
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::{prelude::*, test_runner::RngSeed};
    use sandboxctl_config::Declarations;
    use serde_json::json;

    use super::*;

    fn form(keys: &str) -> RequestTemplate {
        let file = Declarations::parse("test".as_ref(), &format!("[tool.t]\n{keys}")).unwrap();
        let fields = ["a", "b", "c"].into_iter().filter(|name| {
            !keys.contains("body =")
                || keys.contains(&format!("{name}}}}}"))
                || keys.contains(&format!("{name} }}}}"))
        });
        let input = json!({"properties": Value::from_iter(fields.map(|name| (name, json!({}))))});
        RequestTemplate::new(&ToolTable {
            name: "t",
            declared: &file.tools["t"],
            file: &file,
            token_cache: &Default::default(),
            input,
        })
        .unwrap()
    }

    #[test]
    fn a_field_keeps_its_type_unless_it_is_quoted_and_one_that_is_left_out_is_not_sent() {
        let input = json!({"a": [1, "x"], "b": 2});
        for (keys, query, body) in [
            ("", Some("a=1&a=x&b=2"), None),
            (
                "method = 'post'\nquery = { n = '{{b}}', m = '{{c}}', k = 3 }",
                Some("k=3&n=2"),
                Some(r#"{"a":[1,"x"]}"#),
            ),
            (
                "body = { x = '{{a}}', y = 'n={{ b }}', z = '{{c}}' }",
                None,
                Some(r#"{"x":[1,"x"],"y":"n=2"}"#),
            ),
            (
                r#"body = '{"x": {{b}}, "y": {"z": "{{b}}"}}'"#,
                None,
                Some(r#"{"x":2,"y":{"z":"2"}}"#),
            ),
            (
                "body = { x = '{{a}}' }\nbody_type = 'form'",
                None,
                Some("x=1&x=x"),
            ),
        ] {
            let request = form(&format!("url = 'https://example.com/'\n{keys}"))
                .render(&input)
                .unwrap();
            assert_eq!(
                (request.url.query(), request.body.as_deref()),
                (query, body),
                "{keys}"
            );
        }
    }

    fn awkward() -> impl Strategy<Value = String> {
        let pieces =
            r#"/|\\|\.|\.\.|%|%2e|%2F|\?|#|&|=|@|:|;|"|'|\}|\{\{b\}\}|,|\r\n|\x00| |\+|é|😀|[a-z]"#;
        proptest::string::string_regex(&format!("({pieces}){{0,5}}")).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_argument_arrives_whole_where_it_was_put_or_is_refused(a in awkward(), b in awkward(), c in awkward()) {
            static FORM: std::sync::LazyLock<RequestTemplate> = std::sync::LazyLock::new(|| form(r#"
                url = 'https://example.com:8443/v1/{{a}}/end?q={{b}}&fixed=1'
                headers = { X-Note = '<{{c}}>', Cookie = 'id={{b}}; fixed=1' }
                body = '{"text": "<{{b}}>", "deep": [{"value": {{b}}}], "fixed": true}'"#));
            let is_unfit = ["", "."].contains(&&*a) || a.split(['/', '\\', ';']).any(|part| part == "..") || c.contains(['\r', '\0']);
            let Ok(request) = FORM.render(&json!({"a": a, "b": b, "c": c})) else { prop_assert!(is_unfit); return Ok(()) };
            prop_assert!(!is_unfit);

            let url = Url::parse(request.url.as_str()).unwrap();
            prop_assert_eq!((url.origin().ascii_serialization(), url.username(), url.fragment()), ("https://example.com:8443".into(), "", None));
            let decoded = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
            prop_assert_eq!(Vec::from_iter(url.path_segments().unwrap().map(decoded)), ["v1", &a, "end"]);
            prop_assert_eq!(Vec::from_iter(url.query_pairs().into_owned()), [("q".into(), b.clone()), ("fixed".into(), "1".into())]);
            prop_assert_eq!((request.headers.len(), request.headers["x-note"].as_bytes().to_vec()), (3, format!("<{c}>").into_bytes()));
            prop_assert_eq!(Vec::from_iter(request.headers["cookie"].to_str().unwrap().split(';').map(decoded)), [format!("id={b}"), " fixed=1".into()]);
            let body: Value = serde_json::from_str(&request.body.unwrap()).unwrap();
            prop_assert_eq!(body, json!({"text": format!("<{b}>"), "deep": [{"value": b}], "fixed": true}));
        }
    }
}
