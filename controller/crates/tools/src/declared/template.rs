//! Templates: text with `{{field}}` placeholders. A substituted value is never parsed as a template again.

use std::{borrow::Cow, sync::LazyLock};

use regex::Regex;
use sandboxd_proto::{Failure, Reason, Result};
use serde_json::Value;

/// `{{id}}`, or `{{order.id}}` for a field of a field.
pub(super) static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{\s*([\w-]+(?:\.[\w-]+)*)\s*\}\}").expect("the pattern is fixed")
});

#[derive(Clone, Debug)]
pub(super) struct Template {
    /// The literal text around the placeholders. Has one more element than `paths`.
    literals: Vec<String>,
    /// The field path in each placeholder.
    paths: Vec<String>,
}

impl Template {
    pub(super) fn parse(text: &str) -> Self {
        let paths = PLACEHOLDER
            .captures_iter(text)
            .map(|found| found[1].to_owned())
            .collect();
        Self {
            literals: PLACEHOLDER.split(text).map(str::to_owned).collect(),
            paths,
        }
    }

    pub(super) fn for_field(name: &str) -> Self {
        Self {
            literals: vec![String::new(); 2],
            paths: vec![name.into()],
        }
    }

    /// The top-level input fields that the template uses.
    pub(super) fn fields(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().filter_map(|path| path.split('.').next())
    }

    /// Whether the text outside the placeholders contains `needle`.
    pub(super) fn literal_contains(&self, needle: &str) -> bool {
        self.literals.iter().any(|text| text.contains(needle))
    }

    pub(super) fn is_literal(&self) -> bool {
        self.paths.is_empty()
    }

    /// The placeholder's path, if the template is exactly one placeholder.
    pub(super) fn sole_placeholder(&self) -> Option<&str> {
        if self.literals != ["", ""] {
            return None;
        }
        self.paths.first().map(String::as_str)
    }

    /// Whether the template uses a field that `input` does not have.
    pub(super) fn has_missing_field(&self, input: &Value) -> bool {
        self.paths.iter().any(|path| find(input, path).is_none())
    }

    /// Substitutes the input's values. `encode` escapes each value, or returns the reason why the value is not allowed.
    pub(super) fn render(
        &self,
        input: &Value,
        encode: impl Fn(&str) -> Result<String, &'static str>,
    ) -> Result<String> {
        let mut filled = self.literals[0].clone();
        for (path, after) in self.paths.iter().zip(&self.literals[1..]) {
            let value = find(input, path).ok_or_else(|| invalid_field(path, "is needed"))?;
            filled += &encode(&text(value)).map_err(|problem| invalid_field(path, problem))?;
            filled += after;
        }
        Ok(filled)
    }

    /// Substitutes values without escaping them. Only for places where any text is safe.
    pub(super) fn render_unescaped(&self, input: &Value) -> Result<String> {
        self.render(input, |text| Ok(text.into()))
    }

    /// Renders one segment of a path, and rejects values that would make it empty, `.` or `..`.
    pub(super) fn render_path_segment(
        &self,
        input: &Value,
        encode: fn(&str) -> Result<String, &'static str>,
    ) -> Result<String> {
        let segment = self.render(input, encode)?;
        if let Some(path) = self.paths.first() {
            let decoded = segment.to_lowercase().replace("%2e", ".");
            if matches!(decoded.as_str(), "" | "." | "..") {
                return Err(invalid_field(
                    path,
                    "is part of a path, and so cannot be empty, `.` or `..`",
                ));
            }
        }
        Ok(segment)
    }
}

/// Looks up `path` as one field name, and then as a dotted path. A null counts as missing.
pub(super) fn find<'a>(input: &'a Value, path: &str) -> Option<&'a Value> {
    let value = input.get(path).or_else(|| find_nested(input, path))?;
    if value.is_null() { None } else { Some(value) }
}

fn find_nested<'a>(mut value: &'a Value, path: &str) -> Option<&'a Value> {
    for name in path.split('.') {
        value = value.get(name)?;
    }
    Some(value)
}

/// Returns a string without its quotes, and any other value as JSON.
pub(super) fn text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        other => other.to_string().into(),
    }
}

fn invalid_field(path: &str, problem: &str) -> Failure {
    Reason::InvalidInput
        .because(format!("`{path}` {problem}"))
        .hint("correct it, and make the call again")
}
