//! The body of an `http` or `webhook` tool's request.
//!
//! Values are substituted into a parsed JSON tree, and never into JSON text, so they cannot change its structure.

use std::collections::BTreeSet;

use regex::{Captures, Regex};
use sandboxctl_config::BodyType;
use sandboxd_proto::Result;
use serde_json::{Map, Value};
use url::form_urlencoded;

use super::{
    build::ToolTable,
    request::{form_pairs, validate_literal_name},
    template::{self, PLACEHOLDER, Template},
};

/// Marks a string that was in quotes in a body written as JSON text. See [`parse_json_text`].
const QUOTED: char = '\u{0}';

pub(super) struct BodyTemplate {
    kind: BodyType,
    content: JsonTemplate,
}

impl BodyTemplate {
    /// Parses a table's `body` according to its `body_type`.
    pub(super) fn parse(table: &ToolTable<'_>, body: &Value) -> Result<Self> {
        let kind = table.declared.body_type.unwrap_or_default();
        let content = match (kind, body) {
            (BodyType::Text, Value::String(text)) => {
                JsonTemplate::Text(table.template("body", text)?)
            }
            (BodyType::Json, Value::String(text)) => {
                let Some(json) = parse_json_text(text) else {
                    let hint = r#"write it as a table, or set body_type = "text""#;
                    return Err(table.setup_error("body", "has a body that is not JSON", hint));
                };
                JsonTemplate::parse(table, &json)?
            }
            (BodyType::Json, _) | (BodyType::Form, Value::Object(_)) => {
                JsonTemplate::parse(table, body)?
            }
            _ => {
                return Err(table.setup_error(
                    "body",
                    "has a body that is not of its body_type",
                    "give a table for a form, and a string for text",
                ));
            }
        };
        Ok(Self { kind, content })
    }

    /// A body that is the call's input without the `excluded` fields.
    pub(super) fn input_except(table: &ToolTable<'_>, excluded: BTreeSet<String>) -> Self {
        Self {
            kind: table.declared.body_type.unwrap_or_default(),
            content: JsonTemplate::InputExcept(excluded),
        }
    }

    pub(super) fn media_type(&self) -> &'static str {
        match self.kind {
            BodyType::Json => "application/json",
            BodyType::Text => "text/plain; charset=utf-8",
            BodyType::Form => "application/x-www-form-urlencoded",
        }
    }

    pub(super) fn render(&self, input: &Value) -> Result<String> {
        let value = self.content.render(input)?.unwrap_or_default();
        Ok(match self.kind {
            BodyType::Json => value.to_string(),
            BodyType::Text => template::text(&value).into_owned(),
            BodyType::Form => encode_form(&value),
        })
    }
}

fn encode_form(value: &Value) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    if let Value::Object(fields) = value {
        for (name, field) in fields {
            form.extend_pairs(form_pairs(name, field));
        }
    }
    form.finish()
}

/// Parses JSON text that may have bare placeholders, as in `{"id": {{id}}}`.
///
/// Each bare placeholder is put in quotes to make the text valid. Each real string gets the prefix [`QUOTED`], so that
/// the two can still be told apart.
fn parse_json_text(text: &str) -> Option<Value> {
    let pattern = format!(r#""(?:[^"\\]|\\.)*"|{}"#, PLACEHOLDER.as_str());
    let string_or_placeholder = Regex::new(&pattern).ok()?;
    let quote = |found: &Captures<'_>| match found[0].strip_prefix('"') {
        Some(rest) => format!("\"\\u0000{rest}"),
        None => format!("\"{}\"", &found[0]),
    };
    serde_json::from_str(&string_or_placeholder.replace_all(text, quote)).ok()
}

/// A JSON value with placeholders.
pub(super) enum JsonTemplate {
    Literal(Value),
    /// Keeps the type of the input's value if the template is exactly one placeholder. Otherwise gives a string.
    Typed(Template),
    /// Always gives a string.
    Text(Template),
    Array(Vec<JsonTemplate>),
    Object(Vec<(String, JsonTemplate)>),
    /// The whole input, without these fields.
    InputExcept(BTreeSet<String>),
}

impl JsonTemplate {
    fn parse(table: &ToolTable<'_>, value: &Value) -> Result<Self> {
        match value {
            Value::String(text) => match text.strip_prefix(QUOTED) {
                Some(text) => Ok(Self::Text(table.template("body", text)?)),
                None => Ok(Self::Typed(table.template("body", text)?)),
            },
            Value::Array(items) => {
                let mut templates = Vec::new();
                for item in items {
                    templates.push(Self::parse(table, item)?);
                }
                Ok(Self::Array(templates))
            }
            Value::Object(fields) => {
                let mut templates = Vec::new();
                for (name, field) in fields {
                    let name = name.trim_start_matches(QUOTED);
                    validate_literal_name(table, "body", name)?;
                    templates.push((name.to_owned(), Self::parse(table, field)?));
                }
                Ok(Self::Object(templates))
            }
            literal => Ok(Self::Literal(literal.clone())),
        }
    }

    /// Returns `None` for a single placeholder whose field is missing. An object leaves that out, and an array has
    /// null.
    pub(super) fn render(&self, input: &Value) -> Result<Option<Value>> {
        let value = match self {
            Self::Literal(value) => value.clone(),
            Self::Typed(template) if let Some(path) = template.sole_placeholder() => {
                // `find` treats a null as missing, but here an explicit null is sent.
                return Ok(template::find(input, path).or(input.get(path)).cloned());
            }
            Self::Text(template)
                if template.sole_placeholder().is_some() && template.has_missing_field(input) =>
            {
                return Ok(None);
            }
            Self::Typed(template) | Self::Text(template) => {
                template.render_unescaped(input)?.into()
            }
            Self::Array(items) => {
                let mut array = Vec::new();
                for item in items {
                    array.push(item.render(input)?.unwrap_or_default());
                }
                Value::Array(array)
            }
            Self::Object(fields) => {
                let mut object = Map::new();
                for (name, field) in fields {
                    if let Some(value) = field.render(input)? {
                        object.insert(name.clone(), value);
                    }
                }
                Value::Object(object)
            }
            Self::InputExcept(excluded) => {
                let mut object = Map::new();
                for (name, value) in input.as_object().into_iter().flatten() {
                    if !excluded.contains(name) {
                        object.insert(name.clone(), value.clone());
                    }
                }
                Value::Object(object)
            }
        };
        Ok(Some(value))
    }
}
