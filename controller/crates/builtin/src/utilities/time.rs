//! `get_current_time` and `format_datetime`. The time zones are built in.

use jiff::{SignedDuration, Timestamp, fmt::strtime, tz::TimeZone};
use sandboxctl_config as config;
use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, plan_is_input,
};
use sandboxd_proto::{Reason, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

const MAX_FORMAT_BYTES: usize = 500;

pub(crate) struct GetCurrentTime;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NowInput {
    /// An IANA time zone, such as Europe/Paris.
    #[serde(default = "utc")]
    timezone_name: String,
}

fn utc() -> String {
    "UTC".into()
}

impl Tool for GetCurrentTime {
    type Input = NowInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Returns the current date, time, weekday and Unix timestamp in a time zone. Use it before \
            calculating any date: you have no other way to know today's date.";
        ToolMetadata::new("get_current_time", description, Safety::Read)
    }

    fn intent(&self, input: &NowInput, _: &Spec) -> Result<Intent> {
        find_zone(&input.timezone_name)?;
        Ok(Intent::bare(Effect::Read, &input.timezone_name))
    }

    async fn run(
        &self,
        permit: Permit<NowInput>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let zone = find_zone(&permit.plan().timezone_name)?;
        let name = zone.iana_name().unwrap_or("UTC");
        let now = Timestamp::now().to_zoned_datetime(zone.clone());
        let [date, time, weekday, offset] = ["%F", "%T", "%A", "%:z"]
            .map(|format| strtime::format(format, &now).unwrap_or_default());
        let timestamp = now.timestamp().as_second();
        output.push(&format!(
            "{weekday} {date} {time} in {name} (UTC{offset}). Unix timestamp {timestamp}"
        ));
        Ok(ToolOutcome::new(
            &time,
            json!({"date": date, "time": time, "weekday": weekday, "timestamp": timestamp, "timezone": name, "utc_offset": offset}),
        ))
    }
}

pub(crate) struct FormatDatetime;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct FormatInput {
    /// Seconds since 1970 UTC. Defaults to now.
    timestamp: Option<f64>,
    /// A strftime format.
    #[serde(default = "default_format")]
    format_string: String,
    /// An IANA time zone, such as Europe/Paris.
    #[serde(default = "utc")]
    timezone_name: String,
}

fn default_format() -> String {
    "%Y-%m-%d %H:%M:%S".into()
}

impl Tool for FormatDatetime {
    type Input = FormatInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Formats a Unix timestamp as a date and time, in any format and time zone. Use it to read \
            a timestamp or find its weekday.";
        ToolMetadata::new("format_datetime", description, Safety::Read)
    }

    fn intent(&self, input: &FormatInput, _: &Spec) -> Result<Intent> {
        Ok(Intent::bare(Effect::Read, &input.format_string))
    }

    async fn run(
        &self,
        permit: Permit<FormatInput>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let FormatInput {
            timestamp,
            format_string,
            timezone_name,
        } = permit.into_plan();
        let moment = match timestamp {
            Some(seconds) => timestamp_from_seconds(seconds)?,
            None => Timestamp::now(),
        };
        let invalid_format = |problem: String| {
            Reason::InvalidInput
                .because(format!("format_string is wrong: {problem}"))
                .hint("use strftime's codes, as in %Y-%m-%d, and %% for a percent sign")
        };
        if format_string.len() > MAX_FORMAT_BYTES {
            return Err(invalid_format(format!(
                "it is longer than {MAX_FORMAT_BYTES} bytes"
            )));
        }
        let zoned = moment.to_zoned_datetime(find_zone(&timezone_name)?);
        let config = strtime::Config::new().custom(strtime::PosixCustom::new());
        let text = strtime::BrokenDownTime::from(&zoned)
            .to_string_with_config(&config, with_python_fractions(&format_string))
            .map_err(|error| invalid_format(error.to_string()))?;
        output.push(&text);
        Ok(ToolOutcome::new(
            &text,
            json!({"formatted": text, "timestamp": moment.as_second()}),
        ))
    }
}

fn timestamp_from_seconds(seconds: f64) -> Result<Timestamp> {
    // Digits finer than a microsecond are noise in a float.
    let duration = SignedDuration::from_micros((seconds * 1e6).round() as i64);
    Timestamp::from_duration(duration).map_err(|_| {
        Reason::InvalidInput
            .because("the timestamp lies beyond the year 9999")
            .hint("give seconds; divide milliseconds by 1000")
    })
}

/// Makes `%f` six digits, as in Python's strftime, which models know.
fn with_python_fractions(format: &str) -> String {
    let parts: Vec<_> = format
        .split("%%")
        .map(|part| part.replace("%f", "%6f"))
        .collect();
    parts.join("%%")
}

fn find_zone(name: &str) -> Result<TimeZone> {
    if let Ok(zone) = jiff::tz::db().get(name.trim())
        && !zone.is_unknown()
    {
        return Ok(zone);
    }
    let hint = match suggest_zone(name) {
        Some(suggestion) => format!("did you mean {suggestion}?"),
        None => "give an IANA name, such as America/New_York or UTC".to_owned(),
    };
    let shortened = format!("{name:.60}");
    Err(Reason::InvalidInput
        .because(format!("there is no time zone {shortened:?}"))
        .hint(hint))
}

/// Finds the zone whose city is spelled most like the one in `name`.
fn suggest_zone(name: &str) -> Option<String> {
    // An offset such as UTC+2 resembles Etc/GMT+2, whose sign means the opposite.
    if name.contains(['+', '-']) {
        return None;
    }
    let zones: Vec<_> = jiff::tz::db()
        .available()
        .map(|zone| zone.to_string())
        .collect();
    let cities: Vec<_> = zones.iter().map(|zone| city(zone).to_lowercase()).collect();
    let requested = city(name).trim().replace(' ', "_");
    let closest = config::closest(&requested, cities.iter().map(String::as_str))?;
    let index = cities.iter().position(|city| city == closest)?;
    Some(zones[index].clone())
}

fn city(zone: &str) -> &str {
    zone.rsplit('/').next().unwrap_or_default()
}
