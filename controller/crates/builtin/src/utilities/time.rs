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

const MAX_FORMAT: usize = 500;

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
        let description = "Gives the date, the time, the weekday and the Unix timestamp, now, in a time zone. Use it \
            before you work out any date: you cannot know today's otherwise.";
        ToolMetadata::new("get_current_time", description, Safety::Read)
    }

    fn intent(&self, input: &NowInput, _: &Spec) -> Result<Intent> {
        zone(&input.timezone_name).map(|_| Intent::bare(Effect::Read, &input.timezone_name))
    }

    async fn run(
        &self,
        permit: Permit<NowInput>,
        _: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let zone = zone(&permit.plan().timezone_name)?;
        let (name, now) = (
            zone.iana_name().unwrap_or("UTC"),
            Timestamp::now().to_zoned_datetime(zone.clone()),
        );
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
    /// Seconds since 1970 in UTC. By default, now.
    timestamp: Option<f64>,
    /// As for strftime.
    #[serde(default = "usual_format")]
    format_string: String,
    /// An IANA time zone, such as Europe/Paris.
    #[serde(default = "utc")]
    timezone_name: String,
}

fn usual_format() -> String {
    "%Y-%m-%d %H:%M:%S".into()
}

impl Tool for FormatDatetime {
    type Input = FormatInput;
    plan_is_input!();

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Writes a Unix timestamp as a date and a time, in any format and time zone. Use it to read a \
            timestamp, or to find the weekday of one.";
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
        // Finer digits than these are noise in a float.
        let moment = |seconds: f64| {
            Timestamp::from_duration(SignedDuration::from_micros((seconds * 1e6).round() as i64))
                .ok()
        };
        let moment = timestamp
            .map_or_else(|| Some(Timestamp::now()), moment)
            .ok_or_else(|| {
                Reason::InvalidInput
                    .because("the timestamp lies beyond the year 9999")
                    .hint("give seconds; divide milliseconds by 1000")
            })?;
        let wrong = |problem: String| {
            Reason::InvalidInput
                .because(format!("format_string is wrong: {problem}"))
                .hint("use strftime's codes, as in %Y-%m-%d, and %% for a percent sign")
        };
        if format_string.len() > MAX_FORMAT {
            return Err(wrong(format!("it is longer than {MAX_FORMAT} bytes")));
        }
        // In Python's strftime, which models know, `%f` is six digits.
        let format = Vec::from_iter(
            format_string
                .split("%%")
                .map(|part| part.replace("%f", "%6f")),
        )
        .join("%%");
        let time = strtime::BrokenDownTime::from(&moment.to_zoned_datetime(zone(&timezone_name)?));
        let text = time
            .to_string_with_config(
                &strtime::Config::new().custom(strtime::PosixCustom::new()),
                format,
            )
            .map_err(|error| wrong(error.to_string()))?;
        output.push(&text);
        Ok(ToolOutcome::new(
            &text,
            json!({"formatted": text, "timestamp": moment.as_second()}),
        ))
    }
}

fn zone(name: &str) -> Result<TimeZone> {
    jiff::tz::db()
        .get(name.trim())
        .ok()
        .filter(|zone| !zone.is_unknown())
        .ok_or_else(|| {
            let all = Vec::from_iter(
                jiff::tz::db()
                    .available()
                    .map(|own| (own.as_str().to_lowercase(), own.to_string())),
            );
            let city = name
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .trim()
                .replace(' ', "_");
            let near = config::closest(
                &city,
                all.iter().filter_map(|(own, _)| own.rsplit('/').next()),
            );
            let near = near.and_then(|city| {
                all.iter()
                    .find(|(own, _)| own.rsplit('/').next() == Some(city))
            });
            let hint = near.filter(|_| !name.contains(['+', '-'])).map_or(
                "give an IANA name, such as America/New_York or UTC".into(),
                |(_, own)| format!("did you mean {own}?"),
            );
            Reason::InvalidInput
                .because(format!("there is no time zone {:?}", format!("{name:.60}")))
                .hint(hint)
        })
}
