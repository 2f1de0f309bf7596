//! The request of an `http` or a `webhook` tool. An argument is encoded for where it lands, and changes nothing around it.

use std::collections::BTreeSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{
    Method,
    header::{CONTENT_TYPE, COOKIE, HeaderMap, HeaderName, HeaderValue},
};
use sandboxctl_config::{BodyType, HeaderSetting, ServiceUrl, ToolType};
use sandboxd_proto::{Reason, Result};
use serde_json::{Map, Value};
use url::{Url, form_urlencoded};

use super::{
    build::Table,
    template::{self, PLACEHOLDER, Template},
};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// They say where a request goes, or where it ends.
const FRAMING: [&str; 4] = ["host", "content-length", "transfer-encoding", "connection"];

pub(super) struct Form {
    pub origin: Url,
    method: Method,
    path: Vec<Template>,
    query: Vec<(String, Template)>,
    headers: Vec<(HeaderName, Template)>,
    body: Option<(BodyType, Json)>,
}

enum Json {
    Fixed(Value),
    /// Takes the type of its value, if it is one placeholder.
    Open(Template),
    /// Always a string.
    Text(Template),
    List(Vec<Json>),
    Object(Vec<(String, Json)>),
    /// The input, less these fields.
    Rest(BTreeSet<String>),
}

pub(super) struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

impl Form {
    pub(super) fn new(table: &Table<'_>) -> Result<Self> {
        let declared = table.declared;
        let url = table.required("url", &declared.url)?;
        let (address, own_query) = url.split_once('?').unwrap_or((url, ""));
        let end = address
            .match_indices('/')
            .nth(2)
            .map_or(address.len(), |(end, _)| end);
        let (origin, path) = address.split_at(end);
        if origin.contains('{') || url.contains('#') {
            return Err(table.refuse(
                "url",
                "has a placeholder in its host, or a `#`",
                "declare one tool for each host",
            ));
        }
        let origin = ServiceUrl::try_from(origin.to_owned())
            .map_err(|form| table.refuse("url", "has a wrong url", form))?;
        let usual = if declared.kind == Some(ToolType::Webhook) || declared.body.is_some() {
            "POST"
        } else {
            "GET"
        };
        let method = declared.method.as_deref().unwrap_or(usual).to_uppercase();
        let methods = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"];
        let method = Some(method)
            .filter(|method| methods.contains(&method.as_str()))
            .and_then(|method| method.parse().ok());
        let method = method.ok_or_else(|| {
            table.refuse(
                "method",
                "has an unknown method",
                format!("give one of {}", methods.join(", ")),
            )
        })?;

        let in_url = form_urlencoded::parse(own_query.as_bytes())
            .map(|(name, value)| ("url", name.into_owned(), value));
        let in_table = declared
            .query
            .iter()
            .map(|(name, value)| ("query", name.clone(), template::text(value)));
        let query = in_url.chain(in_table).map(|(key, name, value)| {
            Ok((fixed_name(table, key, name)?, table.template(key, &value)?))
        });
        let headers = declared
            .headers
            .iter()
            .filter_map(|(name, setting)| match setting {
                HeaderSetting::Text(text) => Some(
                    header_name(table, "headers", name)
                        .and_then(|name| Ok((name, table.template("headers", text)?))),
                ),
                HeaderSetting::Secret { .. } => None,
            });
        let kind = declared.body_type.unwrap_or_default();
        let mut form = Self {
            origin: origin.0,
            method,
            path: path
                .split('/')
                .skip(1)
                .map(|part| table.template("url", part))
                .collect::<Result<_>>()?,
            query: query.collect::<Result<_>>()?,
            headers: headers.collect::<Result<_>>()?,
            body: declared
                .body
                .as_ref()
                .map(|body| body_of(table, kind, body).map(|body| (kind, body)))
                .transpose()?,
        };
        form.place_the_rest(table, kind).map(|()| form)
    }

    /// With no body declared, the fields that no template uses are the body, or for a method that has none the query.
    fn place_the_rest(&mut self, table: &Table<'_>, kind: BodyType) -> Result<()> {
        let templates = self
            .query
            .iter()
            .map(|(_, own)| own)
            .chain(self.headers.iter().map(|(_, own)| own));
        let used = BTreeSet::from_iter(
            templates
                .chain(&self.path)
                .flat_map(Template::fields)
                .map(str::to_owned),
        );
        if let Some(body) = &table.declared.body {
            let in_body = Template::parse(&body.to_string());
            let mut names = table.input["properties"]
                .as_object()
                .into_iter()
                .flat_map(Map::keys);
            let unused = names.find(|name| {
                !used.contains(*name) && !in_body.fields().any(|field| field == *name)
            });
            return unused.map_or(Ok(()), |name| {
                Err(table.refuse(
                    "body",
                    format_args!("sends its field {name:?} nowhere"),
                    "use it, or take it out of the input",
                ))
            });
        }
        if [Method::POST, Method::PUT, Method::PATCH].contains(&self.method) {
            self.body = Some((kind, Json::Rest(used)));
            return Ok(());
        }
        for name in table.input["properties"]
            .as_object()
            .into_iter()
            .flat_map(Map::keys)
        {
            if !used.contains(name) && !self.query.iter().any(|(own, _)| own == name) {
                self.query.push((name.clone(), Template::of_field(name)));
            }
        }
        Ok(())
    }

    pub(super) fn fill(&self, input: &Value) -> Result<Request> {
        let mut url = self.origin.clone();
        let parts = self
            .path
            .iter()
            .map(|part| part.fill_part(input, path_part));
        url.set_path(&parts.collect::<Result<Vec<_>>>()?.join("/"));
        for (name, template) in self
            .query
            .iter()
            .filter(|(_, template)| !template.lacks(input))
        {
            let value = Json::Open(template.clone())
                .fill(input)?
                .unwrap_or_default();
            url.query_pairs_mut().extend_pairs(pairs(name, &value));
        }
        let mut headers = HeaderMap::new();
        for (name, template) in self
            .headers
            .iter()
            .filter(|(_, template)| !template.lacks(input))
        {
            let value = template.fill(input, |text| match text {
                _ if name == COOKIE => Ok(utf8_percent_encode(text, RESERVED).to_string()),
                _ if text.contains(char::is_control) => {
                    Err("goes in a header, and so cannot hold a line break or another control character")
                }
                _ => Ok(text.into()),
            })?;
            let unfit = |_| {
                Reason::Setup.because(format!(
                    "the header {name} holds a character that no header can"
                ))
            };
            headers.insert(
                name,
                HeaderValue::from_bytes(value.as_bytes()).map_err(unfit)?,
            );
        }
        let Some((kind, body)) = &self.body else {
            return Ok(Request {
                method: self.method.clone(),
                url,
                headers,
                body: None,
            });
        };
        let body = body.fill(input)?.unwrap_or_default();
        let (media_type, body) = match kind {
            BodyType::Json => ("application/json", body.to_string()),
            BodyType::Text => (
                "text/plain; charset=utf-8",
                template::text(&body).into_owned(),
            ),
            BodyType::Form => {
                let fields = body
                    .as_object()
                    .into_iter()
                    .flatten()
                    .flat_map(|(name, value)| pairs(name, value));
                (
                    "application/x-www-form-urlencoded",
                    form_urlencoded::Serializer::new(String::new())
                        .extend_pairs(fields)
                        .finish(),
                )
            }
        };
        headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static(media_type));
        Ok(Request {
            method: self.method.clone(),
            url,
            headers,
            body: Some(body),
        })
    }
}

impl Json {
    fn new(table: &Table<'_>, template: &Value) -> Result<Self> {
        Ok(match template {
            Value::String(text) => match text.strip_prefix(QUOTED) {
                Some(text) => Self::Text(table.template("body", text)?),
                None => Self::Open(table.template("body", text)?),
            },
            Value::Array(items) => Self::List(
                items
                    .iter()
                    .map(|item| Self::new(table, item))
                    .collect::<Result<_>>()?,
            ),
            Value::Object(fields) => {
                let field = |(name, field): (&String, _)| {
                    Ok((
                        fixed_name(table, "body", name.trim_start_matches(QUOTED).into())?,
                        Self::new(table, field)?,
                    ))
                };
                Self::Object(fields.iter().map(field).collect::<Result<_>>()?)
            }
            fixed => Self::Fixed(fixed.clone()),
        })
    }

    /// `None` for a lone placeholder whose field is left out.
    fn fill(&self, input: &Value) -> Result<Option<Value>> {
        Ok(Some(match self {
            Self::Fixed(value) => value.clone(),
            Self::Open(template) if let Some(path) = template.sole() => {
                return Ok(template::find(input, path).or(input.get(path)).cloned());
            }
            Self::Text(template) if template.sole().is_some() && template.lacks(input) => {
                return Ok(None);
            }
            Self::Open(template) | Self::Text(template) => template.fill_plain(input)?.into(),
            Self::List(items) => items
                .iter()
                .map(|item| item.fill(input).map(Option::unwrap_or_default))
                .collect::<Result<_>>()?,
            Self::Object(fields) => {
                let filled = fields.iter().filter_map(|(name, field)| {
                    Some(field.fill(input).transpose()?.map(|field| (name, field)))
                });
                filled.collect::<Result<_>>()?
            }
            Self::Rest(used) => {
                let fields = input
                    .as_object()
                    .into_iter()
                    .flatten()
                    .filter(|(name, _)| !used.contains(*name));
                fields.map(|(name, field)| (name, field.clone())).collect()
            }
        }))
    }
}

/// Marks a string that stood in quotes in a body that is written as JSON text.
const QUOTED: char = '\u{0}';

fn body_of(table: &Table<'_>, kind: BodyType, body: &Value) -> Result<Json> {
    match (kind, body) {
        (BodyType::Text, Value::String(text)) => Ok(Json::Text(table.template("body", text)?)),
        (BodyType::Json, Value::String(text)) => {
            let pieces =
                regex::Regex::new(&format!(r#""(?:[^"\\]|\\.)*"|{}"#, PLACEHOLDER.as_str()));
            let quote = |found: &regex::Captures<'_>| match found[0].strip_prefix('"') {
                Some(rest) => format!("\"\\u0000{rest}"),
                None => format!("\"{}\"", &found[0]),
            };
            let parsed = pieces
                .ok()
                .and_then(|pieces| serde_json::from_str(&pieces.replace_all(text, quote)).ok());
            let hint = r#"write it as a table, or set body_type = "text""#;
            Json::new(
                table,
                &parsed.ok_or_else(|| table.refuse("body", "has a body that is not JSON", hint))?,
            )
        }
        (BodyType::Json, _) | (BodyType::Form, Value::Object(_)) => Json::new(table, body),
        _ => Err(table.refuse(
            "body",
            "has a body that is not of its body_type",
            "give a table for a form, and a string for text",
        )),
    }
}

fn fixed_name(table: &Table<'_>, key: &str, name: String) -> Result<String> {
    let is_fixed = Template::parse(&name).is_fixed();
    is_fixed.then_some(name).ok_or_else(|| {
        table.refuse(
            key,
            "has a placeholder in a name",
            "use one only in a value",
        )
    })
}

pub(super) fn header_name(table: &Table<'_>, key: &str, name: &str) -> Result<HeaderName> {
    let parsed = HeaderName::try_from(name)
        .ok()
        .filter(|name| !FRAMING.contains(&name.as_str()));
    parsed.ok_or_else(|| {
        table.refuse(
            key,
            format_args!("cannot set the header {name:?}"),
            "remove it, or correct its name",
        )
    })
}

/// Some servers decode `%2F` before they resolve `..`.
fn path_part(text: &str) -> Result<String, &'static str> {
    if text.split(['/', '\\', ';']).any(|part| part == "..") {
        return Err("is part of a path, and so cannot hold `..`");
    }
    Ok(utf8_percent_encode(text, RESERVED).to_string())
}

/// A list repeats its name.
fn pairs<'a>(
    name: &'a str,
    value: &'a Value,
) -> impl Iterator<Item = (&'a str, std::borrow::Cow<'a, str>)> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().map(move |item| (name, template::text(item)))
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::{prelude::*, test_runner::RngSeed};
    use sandboxctl_config::Declarations;
    use serde_json::json;

    use super::*;

    fn form(keys: &str) -> Form {
        let file = Declarations::parse("test".as_ref(), &format!("[tool.t]\n{keys}")).unwrap();
        let fields = ["a", "b", "c"].into_iter().filter(|name| {
            !keys.contains("body =")
                || keys.contains(&format!("{name}}}}}"))
                || keys.contains(&format!("{name} }}}}"))
        });
        let input = json!({"properties": Value::from_iter(fields.map(|name| (name, json!({}))))});
        Form::new(&Table {
            name: "t",
            declared: &file.tools["t"],
            file: &file,
            grants: &Default::default(),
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
                .fill(&input)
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
            static FORM: std::sync::LazyLock<Form> = std::sync::LazyLock::new(|| form(r#"
                url = 'https://example.com:8443/v1/{{a}}/end?q={{b}}&fixed=1'
                headers = { X-Note = '<{{c}}>', Cookie = 'id={{b}}; fixed=1' }
                body = '{"text": "<{{b}}>", "deep": [{"value": {{b}}}], "fixed": true}'"#));
            let is_unfit = ["", "."].contains(&&*a) || a.split(['/', '\\', ';']).any(|part| part == "..") || c.contains(['\r', '\0']);
            let Ok(request) = FORM.fill(&json!({"a": a, "b": b, "c": c})) else { prop_assert!(is_unfit); return Ok(()) };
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
