//! Arguments of the commands that run a program in a sandbox, or connect to one that runs there.

use std::{ffi::OsString, time::Duration};

use clap::Args;

use super::{SandboxOptions, parse_key_value, parse_nonzero_duration};

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub options: SandboxOptions,
    /// Kill the command after this long, such as 30s or 5m
    #[arg(long, value_parser = parse_nonzero_duration)]
    pub timeout: Option<Duration>,
    /// Command to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Args, Default)]
pub(crate) struct Exec {
    /// Forward standard input to the command
    #[arg(long, short)]
    pub interactive: bool,
    /// Allocate a pseudo-terminal
    #[arg(long, short)]
    pub tty: bool,
    /// Working directory for the command
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set an environment variable. Can be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub env: Vec<(String, String)>,
    /// User to run as: NAME or UID, optionally followed by :GROUP
    #[arg(long, short)]
    pub user: Option<String>,
    /// Kill the command after this long, such as 30s or 5m
    #[arg(long, value_parser = parse_nonzero_duration)]
    pub timeout: Option<Duration>,
    /// Print the command's output and exit status as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Sandbox ID or name
    pub id: String,
    /// Command to run, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct Forward {
    /// Sandbox ID or name
    pub id: String,
    /// Port inside the sandbox
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub port: u16,
    /// Port to listen on, or 0 for any free port [default: the same as in the sandbox]
    #[arg(long, value_name = "PORT")]
    pub local_port: Option<u16>,
    /// Accept connections from all users of this machine [default: only your own]
    #[arg(long)]
    pub any_user: bool,
}
