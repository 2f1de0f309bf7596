//! The global options that select a controller, and the arguments of the commands that administer one.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Subcommand};

use super::{OutputOptions, parse_nonzero_duration};
use crate::logging::LOG_LEVELS;

#[derive(Args)]
#[command(next_help_heading = "Controller")]
pub(crate) struct ControllerOptions {
    /// URL of a remote controller, such as https://sandboxes.example.com:7443 [env: SANDBOXCTL_URL]
    #[arg(long, global = true)]
    pub url: Option<String>,
    /// File containing the token for the remote controller [env: SANDBOXCTL_TOKEN_FILE], or with `attach`, for the daemon
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// CA certificate to verify the remote controller with [env: SANDBOXCTL_CA_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Act on behalf of this team [env: SANDBOXCTL_TEAM]
    #[arg(long, global = true)]
    pub team: Option<String>,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// Also serve gRPC, /mcp and /metrics on this TCP address. Clients must authenticate with a token
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// TLS certificate chain, in PEM format. Required unless --listen is a loopback address
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listen"])]
    pub tls_cert: Option<PathBuf>,
    /// TLS private key, in PEM format
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Format of the log on standard error
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// Detail of the log. `debug` adds the duration of each step of a call [default: info] [env: SANDBOXCTL_LOG_LEVEL]
    #[arg(long, value_name = "LEVEL", value_parser = LOG_LEVELS)]
    pub log_level: Option<String>,
    /// Export traces to this collector, using OTLP over HTTP [env: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    pub otlp: Option<String>,
    /// If a controller is already running, stop it and take over
    #[arg(long)]
    pub replace: bool,
    /// Exit when idle. Set when another command starts the controller automatically
    #[arg(long, hide = true)]
    pub auto: bool,
}

#[derive(Subcommand)]
pub(crate) enum Token {
    /// Create a token and print it. The token cannot be shown again
    Create {
        /// Role to grant. An operator token is valid for all teams unless --team is set
        #[arg(long, default_value = "orchestrator", value_parser = ["operator", "orchestrator", "caller"])]
        role: String,
        /// Sandbox that a caller token is limited to
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
        /// Assign a name to the token, such as what it is used for
        #[arg(long)]
        name: Option<String>,
        /// Expire the token after this long, such as 30days [default: valid until revoked]
        #[arg(long, value_name = "TIME", value_parser = parse_nonzero_duration)]
        ttl: Option<Duration>,
    },
    /// List tokens
    Ls(OutputOptions),
    /// Revoke a token immediately, along with any tokens created with it
    Revoke {
        /// Token ID or name
        token: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum Secret {
    /// Store a secret, reading its value from standard input
    Set {
        /// Name that profiles use to refer to the secret
        name: String,
        /// Always rejected. Declared so that the usage error for an unexpected argument does not print the secret
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<OsString>,
    },
    /// List the names of the stored secrets
    Ls(OutputOptions),
    /// Remove a secret
    Rm {
        /// Secret name
        name: String,
    },
}
