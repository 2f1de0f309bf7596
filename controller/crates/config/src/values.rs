//! The types of values that profiles and command-line options share.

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
    /// Calls that only read.
    #[default]
    Default,
    /// Calls that only read, and edits inside the workspace.
    AcceptEdits,
    /// Every call that stays inside the sandbox.
    AllowSandbox,
    /// Calls that only read. All others are denied.
    ReadOnly,
    /// Every call.
    AllowAll,
}

impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Toolchain {
    Rust,
    Python,
    Node,
    Go,
    Java,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Approver {
    Operator,
    /// The user of an MCP client, as well as an operator.
    Client,
}

/// Parses the name of an enum's variant. `what` names the kind of value in the error.
pub fn parse_choice<T: DeserializeOwned>(what: &str, name: &str) -> Result<T> {
    T::deserialize(value::StrDeserializer::<value::Error>::new(name))
        .map_err(|error| Reason::Setup.because(error.to_string().replace("variant", what)))
}

/// A number of bytes, written with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(pub u64);

impl std::fmt::Display for Size {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}", bytesize::ByteSize(self.0))
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<bytesize::ByteSize>() {
            Ok(size) => Ok(Self(size.0)),
            Err(_) => Err(format!(
                "{text:?} is not a size such as \"512MiB\" or \"4GiB\""
            )),
        }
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
pub struct DurationSetting(pub Duration);

#[derive(Deserialize)]
#[serde(untagged, expecting = "give a time such as 30s, 5m or 2h")]
enum WrittenSpan {
    Text(String),
    Seconds(f64),
}

impl DurationSetting {
    pub fn ms(self) -> u64 {
        self.0.as_millis().try_into().unwrap_or(u64::MAX)
    }
}

impl FromStr for DurationSetting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = parse_seconds(text).or_else(|| humantime::parse_duration(text).ok());
        match duration {
            // Times are passed on in milliseconds, where a shorter one would turn into zero.
            Some(duration) if duration.is_zero() || duration.as_millis() > 0 => Ok(Self(duration)),
            _ => Err("give a time such as 30s, 5m or 2h".into()),
        }
    }
}

fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

impl TryFrom<WrittenSpan> for DurationSetting {
    type Error = String;

    fn try_from(written: WrittenSpan) -> Result<Self, String> {
        match written {
            WrittenSpan::Text(text) => text.parse(),
            WrittenSpan::Seconds(seconds) => seconds.to_string().parse(),
        }
    }
}

/// A pattern for image names. `*` stops at a `/`, so that it cannot match another registry.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct ImagePattern(pub GlobMatcher);

impl TryFrom<String> for ImagePattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let glob = GlobBuilder::new(&text).literal_separator(true).build()?;
        Ok(Self(glob.compile_matcher()))
    }
}

/// Reads an option that is a table of settings, `true` for its defaults, or `false`.
pub(super) fn table_or_bool<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    table_or_word(deserializer, None)
}

/// Like [`table_or_bool`], and also accepts one word as a shorthand for the given settings.
pub(super) fn table_or_word<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
    word: Option<(&'static str, T)>,
) -> Result<Option<T>, D::Error> {
    struct TableVisitor<T>(Option<(&'static str, T)>);

    impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for TableVisitor<T> {
        type Value = Option<T>;

        fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
            match &self.0 {
                Some((word, _)) => write!(out, "a table, {word:?}, or false"),
                None => write!(out, "a table, or false"),
            }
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

    deserializer.deserialize_any(TableVisitor(word))
}
