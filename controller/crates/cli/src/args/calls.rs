//! Arguments of the commands that list, call, approve and audit tools.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use sandboxctl_config::DurationSetting;

use super::{MODES, OutputOptions, SandboxOptions, parse_nonzero_duration};

#[derive(Args)]
#[command(override_usage = "sandboxctl agent [OPTIONS] [ID] <TASK>")]
pub(crate) struct Agent {
    /// Task for the model, or - to read it from standard input. Put a sandbox ID first to continue that sandbox's
    /// conversation. Without an ID, a new sandbox is created and kept afterwards
    #[arg(required = true, value_name = "TASK")]
    pub words: Vec<String>,
    /// Start a new conversation, discarding the sandbox's earlier tasks
    #[arg(long)]
    pub fresh: bool,
    /// Maximum number of requests to the model [default: the profile's setting, otherwise 50]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_iterations: Option<u32>,
    /// File containing an end user's token, for tools whose `auth` is user_token
    #[arg(long, value_name = "FILE")]
    pub user_token_file: Option<PathBuf>,
    /// Print the answer, the stop reason and the token usage as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub options: SandboxOptions,
}

#[derive(Args)]
pub(crate) struct Mcp {
    /// Sandbox to serve [default: the sandbox for the current directory and these options, created on first use]
    pub id: Option<String>,
    /// Create a new sandbox instead of reusing the one from an earlier run. By default it stops 10 minutes after the session
    #[arg(long, conflicts_with = "id")]
    pub new: bool,
    /// How long to wait for a call's result. A slower call keeps running and returns its ID, to wait on with read_tool_result
    #[arg(long = "patience", value_name = "TIME", default_value = "50s", value_parser = parse_nonzero_duration)]
    pub response_timeout: Duration,
    /// Print the JSON configuration for an MCP client to run this command, with the environment variables it needs from this shell
    #[arg(long)]
    pub print_setting: bool,
    #[command(flatten)]
    pub options: SandboxOptions,
}

#[derive(Args)]
pub(crate) struct Tools {
    /// Sandbox ID or name
    #[arg(conflicts_with = "profile")]
    pub id: Option<String>,
    /// List the tools of this profile [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Show only this tool, with its parameters
    #[arg(long, value_name = "NAME")]
    pub tool: Option<String>,
    /// If the profile uses `selection`, list the tools that match this message. In a sandbox, this also binds them
    #[arg(long, value_name = "TEXT", conflicts_with = "tool")]
    pub message: Option<String>,
    /// In JSON output, include tools that are not currently offered to the model
    #[arg(long, conflicts_with = "message")]
    pub all: bool,
    /// Output format: a table, or JSON tool definitions for the given API
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
    /// Shorthand for --format mcp
    #[arg(long, conflicts_with = "format")]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Table,
    Mcp,
    Openai,
    Anthropic,
}

#[derive(Args)]
pub(crate) struct Call {
    /// Print the full result as JSON
    #[arg(long)]
    pub json: bool,
    /// If the call needs approval, leave it pending and exit with 3
    #[arg(long)]
    pub no_wait: bool,
    /// Make retries safe: repeating the call with the same key runs it only once. Interrupting this command does not cancel the call
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// File containing an end user's token, for tools whose `auth` is user_token
    #[arg(long, value_name = "FILE")]
    pub user_token_file: Option<PathBuf>,
    /// Call as the host, which can also use hidden and unbound tools. The policy still applies
    #[arg(long)]
    pub as_host: bool,
    /// Sandbox ID or name
    pub id: String,
    /// Tool name
    pub tool: String,
    /// Tool arguments: NAME=VALUE pairs, a JSON object, or `-` to read a JSON object from standard input
    pub input: Vec<String>,
}

#[derive(Subcommand)]
pub(crate) enum Policy {
    /// Show whether a call would run, need approval or be denied, and why. Runs nothing, resolves nothing and contacts no host
    Check(PolicyCheck),
}

#[derive(Args)]
pub(crate) struct PolicyCheck {
    /// Check against this profile [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Check against this sandbox's current mode and rules
    #[arg(long, value_name = "ID", conflicts_with = "profile")]
    pub sandbox: Option<String>,
    /// Override the permission mode for this check
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
    #[command(flatten)]
    pub listing: OutputOptions,
    /// Tool name
    pub tool: String,
    /// Tool arguments: NAME=VALUE pairs, a JSON object, or `-` to read a JSON object from standard input
    pub input: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Approvals {
    /// ID of a call to show in full
    #[arg(conflicts_with = "watch")]
    pub call_id: Option<String>,
    /// Print the patch of a push
    #[arg(long, requires = "call_id", conflicts_with = "json")]
    pub patch: bool,
    /// Keep running and show calls as they arrive. On a terminal, prompt for each one
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub listing: OutputOptions,
}

#[derive(Args)]
pub(crate) struct Log {
    /// Show only the history of this sandbox, even if it has been removed
    pub id: Option<String>,
    /// Keep running and print a line for each change
    #[arg(long, short)]
    pub follow: bool,
    /// Show only the last COUNT entries that match
    #[arg(long, short = 'n', value_name = "COUNT")]
    pub tail: Option<u64>,
    /// Show only the entries of these tools or commands, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub tool: Vec<String>,
    /// Show only the entries with these statuses, separated by commas
    #[arg(long, value_name = "STATUSES", value_delimiter = ',', value_parser = ["pending", "running", "ok", "error", "denied"])]
    pub status: Vec<String>,
    /// Show only the entries that started within this time, such as 10m
    #[arg(long, value_name = "TIME")]
    pub since: Option<DurationSetting>,
    /// Show only what end users may see, according to each tool's `activity` setting
    #[arg(long)]
    pub end_user: bool,
    #[command(flatten)]
    pub listing: OutputOptions,
}
