//! The values that profiles and options share.

use std::{fmt, str::FromStr, time::Duration};

use globset::{GlobBuilder, GlobMatcher};
use sandboxd_proto::{Reason, Result};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, DeserializeOwned, MapAccess, Visitor, value},
};

/// What runs without asking, where no rule decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// What only reads.
    #[default]
    Default,
    /// That, and edits inside the workspace.
    AcceptEdits,
    /// What only reads, and the rest is denied.
    ReadOnly,
    /// Everything.
    AllowAll,
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendName {
    Local,
    Docker,
    Kubernetes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Toolchain {
    Rust,
    Python,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Approver {
    Operator,
    /// The user of an MCP client too.
    Client,
}

/// Reads one of an enum's names.
pub fn parse_choice<T: DeserializeOwned>(what: &str, name: &str) -> Result<T> {
    T::deserialize(value::StrDeserializer::<value::Error>::new(name))
        .map_err(|error| Reason::Setup.because(error.to_string().replace("variant", what)))
}

/// A number of bytes, written with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let size = text.parse::<bytesize::ByteSize>();
        size.map(|size| Self(size.0))
            .map_err(|_| format!("{text:?} is not a size such as \"512MiB\" or \"4GiB\""))
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A length of time. A bare number is in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "WrittenSpan")]
pub struct Span(pub Duration);

#[derive(Deserialize)]
#[serde(untagged, expecting = "give a time such as 30s, 5m or 2h")]
enum WrittenSpan {
    Text(String),
    Seconds(f64),
}

impl Span {
    pub fn ms(self) -> u64 {
        self.0.as_millis().try_into().unwrap_or(u64::MAX)
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let span = seconds().or_else(|| humantime::parse_duration(text).ok());
        span.filter(|span| span.is_zero() || span.as_millis() > 0)
            .map(Self)
            .ok_or_else(|| "give a time such as 30s, 5m or 2h".into())
    }
}

impl TryFrom<WrittenSpan> for Span {
    type Error = String;

    fn try_from(written: WrittenSpan) -> Result<Self, String> {
        match written {
            WrittenSpan::Text(text) => text.parse(),
            WrittenSpan::Seconds(seconds) => seconds.to_string().parse(),
        }
    }
}

/// Names of images. `*` stops at a `/`, so that it cannot stand for another registry.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct ImagePattern(pub GlobMatcher);

impl TryFrom<String> for ImagePattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        GlobBuilder::new(&text)
            .literal_separator(true)
            .build()
            .map(|glob| Self(glob.compile_matcher()))
    }
}

/// Reads an option that is a table of settings, `true` for its defaults, or `false`.
pub(super) fn table_or_switch<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    table_or_word(deserializer, None)
}

/// The same, or a word that stands for some settings.
pub(super) fn table_or_word<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
    word: Option<(&'static str, T)>,
) -> Result<Option<T>, D::Error> {
    struct Either<T>(Option<(&'static str, T)>);

    impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for Either<T> {
        type Value = Option<T>;

        fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(
                out,
                "a table, {}or false",
                self.0
                    .as_ref()
                    .map(|(word, _)| format!("{word:?}, "))
                    .unwrap_or_default()
            )
        }

        fn visit_bool<E: de::Error>(self, on: bool) -> Result<Option<T>, E> {
            Ok(on.then(T::default))
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<Option<T>, E> {
            match self.0 {
                Some((word, settings)) if word == text => Ok(Some(settings)),
                _ => Err(E::invalid_type(de::Unexpected::Str(text), &self)),
            }
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Option<T>, A::Error> {
            T::deserialize(value::MapAccessDeserializer::new(table)).map(Some)
        }
    }

    deserializer.deserialize_any(Either(word))
}

/// `OWNER/NAME` with `*` in it as needed, or `*` alone.
pub fn is_repository_pattern(pattern: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && part
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.*".contains(&byte))
    };
    let open_inside = pattern.trim_end_matches("**").contains("**");
    matches!(pattern, "*" | "**")
        || (pattern.contains('/') && pattern.split('/').all(is_part) && !open_inside)
}

/// Whether `text` is these parts in order, with anything between them.
pub fn wildcard<'a>(parts: impl Iterator<Item = &'a str>, text: &str) -> bool {
    let mut parts = parts.peekable();
    let Some(mut rest) = text.strip_prefix(parts.next().unwrap_or_default()) else {
        return false;
    };
    while let Some(part) = parts.next() {
        match rest.find(part) {
            _ if parts.peek().is_none() => return rest.ends_with(part),
            Some(start) => rest = &rest[start + part.len()..],
            None => return false,
        }
    }
    rest.is_empty()
}

/// Whether a name, with `*` in it as needed, stands for `tool`. A provider's stands for all of its tools.
pub fn names_tool(pattern: &str, tool: &str) -> bool {
    let provider = tool.split_once(super::JOINT).map(|(provider, _)| provider);
    wildcard(pattern.split('*'), tool)
        || provider.is_some_and(|provider| wildcard(pattern.split('*'), provider))
}

/// What every model API takes as the name of a tool. It is safe as a file's name too.
pub fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}
