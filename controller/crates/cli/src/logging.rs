//! The controller's log on standard error.

use sandboxd_proto::{Reason, Result};
use tracing::Level;
use tracing_subscriber::{
    filter::Targets, fmt::format::FmtSpan, layer::SubscriberExt, util::SubscriberInitExt,
};

use crate::{args::Serve, non_empty_env};

pub(crate) const LOG_LEVELS: [&str; 4] = ["error", "warn", "info", "debug"];
const LEVEL_VARIABLE: &str = "SANDBOXCTL_LOG_LEVEL";

pub(crate) fn init(options: &Serve) -> Result<()> {
    let level = resolve_level(options)?;
    // Log only our own crates: libraries log what clients send them.
    let filter = Targets::new().with_target("sandboxctl", level);
    let subscriber = tracing_subscriber::fmt()
        // Internal errors are reported with `eprintln!`, which panics when the error is a full disk.
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .with_target(false)
        // All spans have the debug level, so at any other level none is created.
        .with_span_events(FmtSpan::CLOSE)
        .with_max_level(level);
    if options.log_format == "json" {
        let subscriber = subscriber.json().flatten_event(true);
        subscriber.finish().with(filter).init();
    } else {
        subscriber.finish().with(filter).init();
    }
    Ok(())
}

fn resolve_level(options: &Serve) -> Result<Level> {
    let name = options
        .log_level
        .clone()
        .or_else(|| non_empty_env(LEVEL_VARIABLE));
    let Some(name) = name else {
        return Ok(if options.auto {
            Level::WARN
        } else {
            Level::INFO
        });
    };
    match name.parse() {
        Ok(level) if LOG_LEVELS.contains(&name.as_str()) => Ok(level),
        _ => Err(Reason::InvalidInput
            .because(format!(
                "{LEVEL_VARIABLE} is {name:?}, which is not a log level"
            ))
            .hint(format!("use one of {}", LOG_LEVELS.join(", ")))),
    }
}
