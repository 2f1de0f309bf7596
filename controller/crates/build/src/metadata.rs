//! The instructions that change only an image's configuration.

use parse_dockerfile::{Command, HealthcheckArguments, HealthcheckInstruction, UnescapedString};
use sandboxctl_images::RunConfig;
use sandboxd_proto::Result;
use serde_json::{Map, Value, json};

use crate::{dockerfile::flag_value, expand::Variables, invalid, unsupported};

pub(crate) fn env(config: &RunConfig) -> Variables {
    let pairs = config
        .env
        .iter()
        .flatten()
        .filter_map(|variable| variable.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// A variable that is already set keeps its position.
pub(crate) fn set_env(config: &mut RunConfig, name: &str, value: &str) -> Result<()> {
    if name.contains('=') {
        return Err(invalid("a variable's name has `=`"));
    }
    let env = config.env.get_or_insert_default();
    let prefix = format!("{name}=");
    let variable = format!("{prefix}{value}");
    match env.iter_mut().find(|old| old.starts_with(&prefix)) {
        Some(old) => *old = variable,
        None => env.push(variable),
    }
    Ok(())
}

pub(crate) fn strings(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

/// The arguments that run a script in the image's `SHELL`.
pub(crate) fn in_shell(config: &RunConfig, script: &str) -> Vec<String> {
    let configured = config.other.get("Shell").cloned().unwrap_or_default();
    let mut argv: Vec<String> = serde_json::from_value(configured).unwrap_or_default();
    if argv.is_empty() {
        argv = vec!["/bin/sh".into(), "-c".into()];
    }
    argv.push(script.into());
    argv
}

pub(crate) fn argv(config: &RunConfig, command: &Command<'_>) -> Result<Vec<String>> {
    match command {
        Command::Exec(words) => Ok(strings(&words.value)),
        Command::Shell(script) => Ok(in_shell(config, script.value)),
        _ => Err(unsupported("this form of command")),
    }
}

/// Adds to `Volumes` or `ExposedPorts`, which are objects whose values are empty.
pub(crate) fn add_to_set(config: &mut RunConfig, key: &str, member: String) {
    let set = config.other.entry(key).or_insert(Value::Null);
    if !set.is_object() {
        *set = json!({});
    }
    set[member] = json!({});
}

/// Reads `PORT` or `FIRST-LAST`, with an optional `/PROTOCOL`.
pub(crate) fn ports(spec: &str) -> Result<Vec<String>> {
    let (range, protocol) = spec.split_once('/').unwrap_or((spec, "tcp"));
    let protocol = protocol.to_lowercase();
    // Docker accepts the host's side of a mapping, and ignores it.
    let range = range.rsplit(':').next().unwrap_or(range);
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first), Ok(last))
            if first <= last && ["tcp", "udp", "sctp"].contains(&protocol.as_str()) =>
        {
            Ok((first..=last)
                .map(|port| format!("{port}/{protocol}"))
                .collect())
        }
        _ => Err(invalid(format!("{spec:.100} is not a port"))),
    }
}

pub(crate) fn healthcheck(instruction: &HealthcheckInstruction<'_>) -> Result<Value> {
    let test = match &instruction.arguments {
        HealthcheckArguments::Cmd {
            arguments: Command::Exec(words),
            ..
        } => [vec!["CMD".into()], strings(&words.value)].concat(),
        HealthcheckArguments::Cmd {
            arguments: Command::Shell(script),
            ..
        } => vec!["CMD-SHELL".into(), script.value.into()],
        _ => vec!["NONE".into()],
    };
    let mut check = Map::from_iter([("Test".into(), test.into())]);
    for flag in &instruction.options {
        let name = &*flag.name.value;
        let text = flag_value(flag)?;
        let nanoseconds = humantime::parse_duration(text)
            .ok()
            .and_then(|time| i64::try_from(time.as_nanos()).ok());
        let (key, value) = match name {
            "interval" => ("Interval", nanoseconds),
            "timeout" => ("Timeout", nanoseconds),
            "start-period" => ("StartPeriod", nanoseconds),
            "start-interval" => ("StartInterval", nanoseconds),
            "retries" => ("Retries", text.parse::<u32>().ok().map(i64::from)),
            _ => return Err(unsupported(format_args!("HEALTHCHECK --{name}"))),
        };
        let value = value.ok_or_else(|| invalid(format!("--{name} has an invalid value")))?;
        check.insert(key.into(), value.into());
    }
    Ok(check.into())
}
