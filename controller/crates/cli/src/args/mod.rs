//! The definition of the command line: the list of commands here, and their arguments in one file for each group.
//!
//! Doc comments on fields and variants are the help text, from which `docs/commands.md` is generated. The argument
//! types themselves take `//` comments, because clap would show a doc comment as the description of the command.

mod build;
mod calls;
#[allow(rustdoc::bare_urls, reason = "these comments are the help text")]
mod controller;
mod exec;
mod files;
mod images;
mod sandboxes;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use sandboxctl_config::DurationSetting;

pub(crate) use self::{
    build::*, calls::*, controller::*, exec::*, files::*, images::*, sandboxes::*,
};

const MODES: [&str; 5] = [
    "default",
    "accept_edits",
    "allow_sandbox",
    "read_only",
    "allow_all",
];

/// Run AI agents' tools in a sandbox, and keep your credentials out of it
#[derive(Parser)]
#[command(
    name = "sandboxctl",
    version,
    after_help = "Wherever a command takes an ID, you can also use a name or the first six characters of the ID."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub controller: ControllerOptions,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Run a command in a temporary sandbox, and exit with the command's exit code
    Run(Run),
    /// Create and start a sandbox, and print its ID
    Create(Create),
    /// List sandboxes
    Ls(List),
    /// Show the details of a sandbox
    Inspect {
        /// Sandbox ID or name
        id: String,
        #[command(flatten)]
        listing: OutputOptions,
    },
    /// Change the settings of a running sandbox
    Update(Update),
    /// Remove sandboxes, with their processes and files. A mounted directory is not deleted
    Rm(Remove),
    /// Remove expired and lost sandboxes, and delete old history
    Prune {
        /// Delete the history of sandboxes that were removed at least this long ago [default: 30days]
        #[arg(long, value_name = "TIME")]
        older_than: Option<DurationSetting>,
    },
    /// Renew the leases of sandboxes and snapshots. A sandbox's lease can be renewed after it has ended
    Renew {
        /// Sandbox IDs or names
        #[arg(required_unless_present = "snapshot", value_name = "ID")]
        ids: Vec<String>,
        /// Renew the lease of this snapshot. Can be repeated
        #[arg(long, value_name = "SNAPSHOT")]
        snapshot: Vec<String>,
    },
    /// Suspend a sandbox's processes, and reject its tool calls until it is resumed
    Pause {
        /// Sandbox ID or name
        id: String,
    },
    /// Resume a paused sandbox
    Resume {
        /// Sandbox ID or name
        id: String,
    },
    /// Manage snapshots: saved copies of a sandbox's files, for `create --from` and `rollback`
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Create a sandbox with the files and settings of another, and print its ID
    Fork(Fork),
    /// Replace a sandbox's files with those of a snapshot or a checkpoint. Its processes end, and its ID and settings stay
    Rollback {
        /// Sandbox ID or name
        id: String,
        /// Snapshot ID or name
        #[arg(required_unless_present = "before", conflicts_with = "before")]
        snapshot: Option<String>,
        /// Undo this call and all later ones. The profile must set `checkpoints`
        #[arg(long, value_name = "CALL")]
        before: Option<String>,
    },
    /// Run a task in a sandbox with the profile's model, and print the model's answer
    Agent(Agent),
    /// Serve a sandbox's tools to an MCP client over standard input and output
    Mcp(Mcp),
    /// Run a command in a sandbox. It is recorded in the history, and never needs approval
    Exec(Exec),
    /// Open an interactive shell in a sandbox
    Shell {
        /// Sandbox ID or name
        id: String,
        /// User to run as: NAME or UID, optionally followed by :GROUP
        #[arg(long, short)]
        user: Option<String>,
    },
    /// Copy a file or directory between this machine and a sandbox
    Cp {
        /// Path to copy from: a host path, or ID:PATH. Use `DIR/.` to copy the contents of DIR
        source: String,
        /// Path to copy to: ID:PATH, or a host path. If it is an existing directory or ends in `/`, the source is copied into it
        destination: String,
    },
    /// Write the tar archive that --copy or `image build` would send of a directory to standard output
    Pack(Pack),
    /// Print a patch of all changes since the repository was added to the sandbox, including uncommitted and new files
    Diff {
        #[command(flatten)]
        repository: Repository,
        /// Compare against this commit, branch or tag instead
        #[arg(long, value_name = "REF")]
        base: Option<String>,
        /// Print the number of changed lines in each file instead of the patch
        #[arg(long)]
        stat: bool,
    },
    /// Merge a sandbox's changes into the directory that it was copied from. If any file conflicts, nothing changes
    Apply(Apply),
    /// Fetch a sandbox's branches into the current repository, as sandbox/NAME/BRANCH
    Pull(Repository),
    /// Forward a port on localhost to a sandbox until interrupted, and print the local address
    Forward(Forward),
    /// Register a daemon started with `sandboxd --listen` as a sandbox, and print its ID
    Attach(Attach),
    /// Pull, import, build and check images
    #[command(subcommand)]
    Image(Image),
    /// Export the sandbox daemon as a standalone binary
    #[command(subcommand)]
    Daemon(Daemon),
    /// List the tools of a sandbox or a profile
    Tools(Tools),
    /// Call a tool as an agent would, subject to the sandbox's policy
    Call(Call),
    /// Wait for a tool call to finish, and print its result
    Result {
        /// Call ID
        call_id: String,
        #[command(flatten)]
        listing: OutputOptions,
    },
    /// Cancel a running or pending tool call
    Cancel {
        /// Call ID
        call_id: String,
    },
    /// List the tool calls that are waiting for approval, or show one in full
    Approvals(Approvals),
    /// Approve a pending tool call
    Approve {
        /// Call ID
        call_id: String,
        /// Also add the narrowest rule that allows this call to the sandbox's rules
        #[arg(long)]
        always: bool,
        /// Also add rules that allow this call's commands with any arguments, such as `bash(cargo test *)`
        #[arg(long)]
        prefix: bool,
    },
    /// Deny a pending tool call
    Deny {
        /// Call ID
        call_id: String,
        /// Explanation to send to the model
        #[arg(long)]
        reason: Option<String>,
    },
    /// Answer the questions of a pending ask_user call
    Answer {
        /// Call ID
        call_id: String,
        /// One answer per question: free text, a choice or its number, or a comma-separated list of choices or numbers
        #[arg(required = true, value_name = "ANSWER", allow_negative_numbers = true)]
        answers: Vec<String>,
    },
    /// Manage artifacts: files that agents have saved
    #[command(subcommand)]
    Artifacts(Artifacts),
    /// Test a tool call against a policy
    #[command(subcommand)]
    Policy(Policy),
    /// Manage the secrets that profiles refer to. Values are never printed
    #[command(subcommand)]
    Secret(Secret),
    /// Show the history of calls and approval decisions
    Log(Log),
    /// Show an agent's task list
    Todos {
        /// Sandbox ID or name
        id: String,
        #[command(flatten)]
        listing: OutputOptions,
    },
    /// Run the controller in the foreground. Other commands start one automatically
    Serve(Serve),
    /// Manage access tokens for remote clients
    #[command(subcommand)]
    Token(Token),
    /// Show the status of the controller. Exits with 1 if it is not running
    Status(OutputOptions),
    /// Stop the controller, giving running calls up to 20 seconds to finish. Sandboxes keep running
    Stop {
        /// Do not wait for running calls
        #[arg(long)]
        now: bool,
    },
    /// Write the man pages to a directory
    #[command(hide = true)]
    Manual {
        /// An existing directory
        directory: PathBuf,
    },
    /// Check what works on this machine, and suggest fixes for what does not
    Doctor(OutputOptions),
    /// Print a shell completion script
    Completions {
        /// Shell to generate the script for
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Clone, Copy)]
pub(crate) struct OutputOptions {
    /// Print the output as JSON
    #[arg(long)]
    pub json: bool,
}

/// Parses `NAME=VALUE`. Unlike in Docker, a bare `NAME` does not take the host's value, because that is how
/// credentials leak into sandboxes.
fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err("expected NAME=VALUE"),
    }
}

fn parse_nonzero_duration(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(DurationSetting(duration)) if !duration.is_zero() => Ok(duration),
        _ => Err("expected a duration above zero, such as 500ms, 30s or 5m"),
    }
}
