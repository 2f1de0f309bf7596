//! Text with `{{field}}` in it. What is put in is never read as a template again.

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
    /// One more than there are `paths`.
    texts: Vec<String>,
    paths: Vec<String>,
}

impl Template {
    pub(super) fn parse(text: &str) -> Self {
        let paths = PLACEHOLDER
            .captures_iter(text)
            .map(|found| found[1].to_owned())
            .collect();
        Self {
            texts: PLACEHOLDER.split(text).map(str::to_owned).collect(),
            paths,
        }
    }

    pub(super) fn of_field(name: &str) -> Self {
        Self {
            texts: vec![String::new(); 2],
            paths: vec![name.into()],
        }
    }

    /// The fields of the input that it uses.
    pub(super) fn fields(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().filter_map(|path| path.split('.').next())
    }

    /// As in `${TOKEN}`, or with `any` also in `{id}`.
    pub(super) fn has_stray_brace(&self, any: bool) -> bool {
        self.texts
            .iter()
            .any(|text| text.contains(if any { "{" } else { "${" }))
    }

    pub(super) fn is_fixed(&self) -> bool {
        self.paths.is_empty()
    }

    /// The path of its placeholder, if it is nothing but that.
    pub(super) fn sole(&self) -> Option<&str> {
        self.paths
            .first()
            .filter(|_| self.texts == ["", ""])
            .map(String::as_str)
    }

    /// Whether it names a field that the call has left out.
    pub(super) fn lacks(&self, input: &Value) -> bool {
        self.paths.iter().any(|path| find(input, path).is_none())
    }

    /// `encode` is given each value as text, and fails with what it must not hold.
    pub(super) fn fill(
        &self,
        input: &Value,
        encode: impl Fn(&str) -> Result<String, &'static str>,
    ) -> Result<String> {
        let mut filled = self.texts[0].clone();
        for (path, after) in self.paths.iter().zip(&self.texts[1..]) {
            let value = find(input, path).ok_or_else(|| unfit(path, "is needed"))?;
            filled += &encode(&text(value)).map_err(|problem| unfit(path, problem))?;
            filled += after;
        }
        Ok(filled)
    }

    /// For where any text is safe.
    pub(super) fn fill_plain(&self, input: &Value) -> Result<String> {
        self.fill(input, |text| Ok(text.into()))
    }

    /// For one part of a path, which must stay one part.
    pub(super) fn fill_part(
        &self,
        input: &Value,
        encode: fn(&str) -> Result<String, &'static str>,
    ) -> Result<String> {
        let part = self.fill(input, encode)?;
        match self.paths.first() {
            Some(path) if ["", ".", ".."].contains(&&*part.to_lowercase().replace("%2e", ".")) => {
                Err(unfit(
                    path,
                    "is part of a path, and so cannot be empty, `.` or `..`",
                ))
            }
            _ => Ok(part),
        }
    }
}

pub(super) fn find<'a>(input: &'a Value, path: &str) -> Option<&'a Value> {
    input
        .get(path)
        .or_else(|| {
            path.split('.')
                .try_fold(input, |value, name| value.get(name))
        })
        .filter(|value| !value.is_null())
}

/// A string as it is, and all else as JSON.
pub(super) fn text(value: &Value) -> Cow<'_, str> {
    value
        .as_str()
        .map_or_else(|| value.to_string().into(), Into::into)
}

fn unfit(path: &str, problem: &str) -> Failure {
    Reason::InvalidInput
        .because(format!("`{path}` {problem}"))
        .hint("correct it, and make the call again")
}
