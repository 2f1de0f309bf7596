//! Arguments of the commands that create, change and remove sandboxes and snapshots.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint, builder::PossibleValuesParser};
use sandboxctl_config::{BackendName, DurationSetting, Size};

use super::{MODES, OutputOptions, parse_key_value};

// Shared by every command that can create a sandbox.
#[derive(Args, Clone, Debug, Default, PartialEq)]
pub(crate) struct SandboxOptions {
    /// Profile to use. The other options override its settings [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Assign a name to the sandbox
    #[arg(long)]
    pub name: Option<String>,
    /// Isolation backend [default: docker if an image is set, otherwise local]
    #[arg(long, value_parser = backend_names())]
    pub backend: Option<String>,
    /// Container image to run
    #[arg(long)]
    pub image: Option<String>,
    /// Pull the image even if it is already present
    #[arg(long)]
    pub pull: bool,
    /// Mount the image's root filesystem read-only
    #[arg(long)]
    pub read_only_root: bool,
    /// Permission mode: which tool calls run without approval
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
    /// Copy this directory in as the workspace, except git-ignored files and untracked credential files
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, conflicts_with = "mount")]
    pub copy: Option<PathBuf>,
    /// Clone this repository as the workspace: a directory, a URL, or OWNER/NAME on the profile's forge
    #[arg(long, value_name = "PATH_OR_URL", conflicts_with_all = ["copy", "mount"])]
    pub repo: Option<String>,
    /// Mount this directory as the workspace. Untracked credential files are hidden, and files that the host executes are read-only
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub mount: Option<PathBuf>,
    /// Give the sandbox a credential or settings file from the --mount or --copy directory, such as .env. Can be repeated
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub share: Vec<String>,
    /// Start from the files of this snapshot
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["copy", "mount", "repo", "image", "backend", "pull"])]
    pub from: Option<String>,
    /// Working directory inside the sandbox [default: the image's WORKDIR, otherwise /workspace]
    #[arg(long, short, value_name = "DIR")]
    pub workdir: Option<String>,
    /// User to run as: NAME or UID, optionally followed by :GROUP [default: the image's USER]
    #[arg(long, short)]
    pub user: Option<String>,
    /// Set an environment variable for every command. Can be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub env: Vec<(String, String)>,
    /// Allow network access to a host, such as example.com, *.example.com or example.com:8080. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Allow network access to a host with a private address. host.sandbox.internal:PORT is a port on this machine. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_private: Vec<String>,
    /// Join this group. A team's sandboxes in one group reach each other's ports by host name
    #[arg(long, value_name = "NAME")]
    pub group: Option<String>,
    /// Host name of the sandbox [default: its ID, or in a group, its name]
    #[arg(long, value_name = "NAME")]
    pub hostname: Option<String>,
    /// Enable the lsp tool for a comma-separated list of languages, such as python,go
    #[arg(long, value_name = "LANGUAGES", value_delimiter = ',', value_parser = ["typescript", "python", "go", "rust"])]
    pub lsp: Vec<String>,
    /// Share your own installation of each of these toolchains with a local sandbox, read-only, such as go,java
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = ["rust", "python", "node", "go", "java"])]
    pub toolchain: Vec<String>,
    /// Memory limit, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// CPU limit, in cores
    #[arg(long, value_name = "CORES")]
    pub cpus: Option<f64>,
    /// Maximum number of processes and threads [default: 4096]
    #[arg(long, value_name = "COUNT")]
    pub pids: Option<u64>,
    /// Limit on the size of the sandbox's files, such as 10GiB. Beyond it, writes fail or the sandbox is stopped
    #[arg(long, value_name = "SIZE")]
    pub disk: Option<Size>,
    /// Use a separate part of the profile's agent memory, for example one per end user
    #[arg(long, value_name = "NAME")]
    pub memory_scope: Option<String>,
    /// Set a label on the sandbox, to filter by later. Can be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub lifetimes: LifetimeOptions,
}

#[derive(Args, Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LifetimeOptions {
    /// Remove the sandbox after this long, such as 90m. 0 means never
    #[arg(long, value_name = "TIME")]
    pub ttl: Option<DurationSetting>,
    /// Stop the sandbox when it has been idle for this long, keeping its files. 0 means never
    #[arg(long, value_name = "TIME")]
    pub idle: Option<DurationSetting>,
    /// Stop the sandbox if it is not renewed within this time, and remove it a day later. 0 means never
    #[arg(long, value_name = "TIME")]
    pub lease: Option<DurationSetting>,
}

#[derive(Args)]
pub(crate) struct Create {
    #[command(flatten)]
    pub options: SandboxOptions,
    /// If a sandbox with this --name exists, print its ID instead of creating one
    #[arg(long, requires = "name")]
    pub if_absent: bool,
    /// Make retries safe: repeating the command with the same key creates only one sandbox
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
}

#[derive(Args)]
pub(crate) struct List {
    /// Show only sandboxes with this label. Can be repeated
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    pub label: Vec<String>,
    #[command(flatten)]
    pub listing: OutputOptions,
}

#[derive(Args)]
pub(crate) struct Update {
    /// Sandbox ID or name
    pub id: String,
    /// Permission mode: which tool calls run without approval
    #[arg(long, required_unless_present_any = ["reload", "allow", "ask", "deny", "remove_rule", "allow_host", "allow_private", "remove_host", "ttl", "idle", "lease"], value_parser = MODES)]
    pub mode: Option<String>,
    /// Add an allow rule, such as 'bash(cargo test *)'. Can be repeated
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// Add an ask rule. Can be repeated
    #[arg(long, value_name = "RULE")]
    pub ask: Vec<String>,
    /// Add a deny rule. Can be repeated
    #[arg(long, value_name = "RULE")]
    pub deny: Vec<String>,
    /// Remove a rule that `update` or an approval has added. Can be repeated
    #[arg(long, value_name = "RULE")]
    pub remove_rule: Vec<String>,
    /// Also allow network access to this host. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Also allow network access to this host with a private address. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_private: Vec<String>,
    /// No longer allow this host, and close the open connections to it. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub remove_host: Vec<String>,
    /// Reload the rules, mode, network and tools from the sandbox's profile. Command-line options still override the profile
    #[arg(long)]
    pub reload: bool,
    #[command(flatten)]
    pub lifetimes: LifetimeOptions,
}

#[derive(Args)]
pub(crate) struct Remove {
    /// Sandbox IDs or names
    #[arg(
        required_unless_present = "label",
        conflicts_with = "label",
        value_name = "ID"
    )]
    pub ids: Vec<String>,
    /// Remove all sandboxes with this label. If repeated, a sandbox must have every label
    #[arg(long, short, value_name = "NAME[=VALUE]")]
    pub label: Vec<String>,
    /// Remove a sandbox even if its container engine or cluster is unreachable. Its container or pod may be left behind
    #[arg(long)]
    pub force: bool,
    /// On a terminal, do not ask before removing commits that exist nowhere else
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub(crate) enum Snapshot {
    /// Take a snapshot of a sandbox, and print the snapshot's ID
    Create(CreateSnapshot),
    /// List snapshots
    Ls {
        /// Show only snapshots with this label. Can be repeated
        #[arg(long, short, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        #[command(flatten)]
        listing: OutputOptions,
    },
    /// Remove snapshots. Sandboxes created from them are not affected
    Rm {
        /// Snapshot IDs or names
        #[arg(
            required_unless_present = "label",
            conflicts_with = "label",
            value_name = "SNAPSHOT"
        )]
        ids: Vec<String>,
        /// Remove all snapshots with this label. If repeated, a snapshot must have every label
        #[arg(long, short, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
    },
}

#[derive(Args)]
pub(crate) struct CreateSnapshot {
    /// Sandbox ID or name
    pub id: String,
    /// Assign a name to the snapshot
    #[arg(long)]
    pub name: Option<String>,
    /// Set a label on the snapshot, to filter by later. Can be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub label: Vec<(String, String)>,
    /// Remove the snapshot after this long, such as 90m. 0 means never
    #[arg(long, value_name = "TIME")]
    pub ttl: Option<DurationSetting>,
    /// Remove the snapshot if `renew --snapshot` does not renew it within this time. 0 means never
    #[arg(long, value_name = "TIME")]
    pub lease: Option<DurationSetting>,
}

#[derive(Args)]
pub(crate) struct Fork {
    /// ID or name of the sandbox to fork
    pub id: String,
    /// Number of forks to create
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub count: u32,
    /// Assign a name to the fork. Multiple forks are named NAME-1, NAME-2 and so on
    #[arg(long)]
    pub name: Option<String>,
    /// Set a label, in addition to those of the original sandbox. Can be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub lifetimes: LifetimeOptions,
}

#[derive(Args)]
pub(crate) struct Attach {
    /// Address of the daemon: unix:PATH or HOST:PORT
    pub address: String,
    /// Profile that defines the sandbox's tools and rules [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Assign a name to the sandbox
    #[arg(long)]
    pub name: Option<String>,
    /// Permission mode: which tool calls run without approval
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
}

pub(super) fn backend_names() -> PossibleValuesParser {
    PossibleValuesParser::new(BackendName::ALL.iter().map(|backend| backend.as_str()))
}
