//! The command line. The reference page is generated from it.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use sandboxctl_config::{Size, Span};

const MODES: [&str; 4] = ["default", "accept_edits", "read_only", "allow_all"];

/// Gives AI agents real tools in a sandbox, and none of the keys
#[derive(Parser)]
#[command(
    name = "sandboxctl",
    version,
    after_help = "Wherever an ID is asked for, a name works too, or the first six characters of the ID."
)]
pub(super) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub controller: ControllerOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Controller")]
pub(super) struct ControllerOptions {
    /// A remote controller, such as https://sandboxes.example.com:7443 [or SANDBOXCTL_URL]
    #[arg(long, global = true)]
    pub url: Option<String>,
    /// Holds the token for it, or for the daemon that `attach` names [or SANDBOXCTL_TOKEN_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The authority that signed its certificate [or SANDBOXCTL_CA_FILE]
    #[arg(long, global = true, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Act for this team [or SANDBOXCTL_TEAM]
    #[arg(long, global = true)]
    pub team: Option<String>,
}

#[derive(Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Run one command in a throwaway sandbox, and exit with its code
    Run {
        #[command(flatten)]
        options: SandboxOptions,
        /// Kill the command after this long, such as 30s or 5m
        #[arg(long, value_parser = duration)]
        timeout: Option<Duration>,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        argv: Vec<OsString>,
    },
    /// Start a sandbox, and print its ID
    Create {
        #[command(flatten)]
        options: SandboxOptions,
        /// If a sandbox has this --name, print its ID and make none
        #[arg(long, requires = "name")]
        if_absent: bool,
        /// The same command with the same key makes one sandbox, however often it is run
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
    /// List the sandboxes
    Ls {
        /// Only those with this label. May be repeated
        #[arg(long, short, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Describe a sandbox
    Inspect {
        /// The sandbox
        id: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Change a running sandbox
    Update {
        /// The sandbox
        id: String,
        /// What runs without asking
        #[arg(long, required_unless_present_any = ["reload", "allow_host", "ttl", "idle", "lease"], value_parser = MODES)]
        mode: Option<String>,
        /// Let it reach this host too. May be repeated
        #[arg(long, value_name = "HOST")]
        allow_host: Vec<String>,
        /// Apply its profile as it is now: rules, mode, network and tools. Options still override it
        #[arg(long)]
        reload: bool,
        #[command(flatten)]
        lifetimes: LifetimeOptions,
    },
    /// Delete sandboxes with their processes and files. A mounted folder stays
    Rm {
        /// The sandboxes
        #[arg(
            required_unless_present = "label",
            conflicts_with = "label",
            value_name = "ID"
        )]
        ids: Vec<String>,
        /// All that have this label. May be repeated, for those that have each
        #[arg(long, short, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        /// Forget one even if its engine or cluster is out of reach. Its container or pod may then stay
        #[arg(long)]
        force: bool,
    },
    /// Delete sandboxes that have expired or are lost, and old history
    Prune {
        /// Forget the sandboxes that were removed this long ago [default: 30days]
        #[arg(long, value_name = "TIME")]
        older_than: Option<Span>,
    },
    /// Start the leases of sandboxes afresh, even if they have ended
    Renew {
        /// The sandboxes
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Stop a sandbox's processes where they are, and refuse its calls
    Pause {
        /// The sandbox
        id: String,
    },
    /// Let a paused sandbox go on
    Resume {
        /// The sandbox
        id: String,
    },
    /// Keep copies of a sandbox's files, for `create --from`
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Make a sandbox with the files and settings of another, and print its ID
    Fork(Fork),
    /// Have the profile's model do a task in a sandbox, and print its answer
    Agent(Agent),
    /// Serve a sandbox's tools to an MCP client, on standard input and output
    Mcp(Mcp),
    /// Run your own command in a sandbox: recorded, and never asked about
    Exec(Exec),
    /// Open a terminal in a sandbox
    Shell {
        /// The sandbox
        id: String,
        /// NAME, UID, or either with :GROUP
        #[arg(long, short)]
        user: Option<String>,
    },
    /// Copy a file or folder into or out of a sandbox
    Cp {
        /// A host path, or ID:PATH. `DIR/.` stands for what is in DIR
        source: String,
        /// The other of the two. An existing folder, or a path that ends in `/`, takes the item
        destination: String,
    },
    /// Print all that has changed since the repository arrived, as a patch. Uncommitted and new files count
    Diff {
        #[command(flatten)]
        repository: Repository,
        /// Compare with this commit, branch or tag instead
        #[arg(long, value_name = "REF")]
        base: Option<String>,
    },
    /// Bring a sandbox's branches into the current repository, as sandbox/NAME/BRANCH
    Pull(Repository),
    /// Bring a sandbox's port to this machine's loopback, until interrupted. Prints the address
    Forward {
        /// The sandbox
        id: String,
        /// The port in the sandbox
        #[arg(value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
        /// The port on this machine, or 0 for any [default: the same]
        #[arg(long, value_name = "PORT")]
        local_port: Option<u16>,
        /// Accept connections from every user of this machine [default: only yours]
        #[arg(long)]
        any_user: bool,
    },
    /// Adopt a daemon that was started with `sandboxd --listen`, and print its ID
    Attach(Attach),
    /// Build and check images
    #[command(subcommand)]
    Image(Image),
    /// Get the daemon by itself
    #[command(subcommand)]
    Daemon(Daemon),
    /// List the tools of a sandbox or a profile
    Tools(Tools),
    /// Make one tool call as an agent would, under policy
    Call(Call),
    /// Wait for a call to end, and print its result
    Result {
        /// The call
        call_id: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Cancel a call that runs or waits
    Cancel {
        /// The call
        call_id: String,
    },
    /// List the calls that wait for approval, or show one whole
    Approvals {
        /// The call to show
        #[arg(conflicts_with = "watch")]
        call_id: Option<String>,
        /// Keep going as calls arrive. On a terminal, ask about each
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// Let a waiting call run
    Approve {
        /// The call
        call_id: String,
        /// Also add the narrowest rule that allows it, for that sandbox
        #[arg(long)]
        always: bool,
    },
    /// Refuse a waiting call
    Deny {
        /// The call
        call_id: String,
        /// What to tell the model
        #[arg(long)]
        reason: Option<String>,
    },
    /// Answer the questions of a waiting ask_user call
    Answer {
        /// The call
        call_id: String,
        /// One for each question: text, a choice or its number, or several of those with commas between
        #[arg(required = true, value_name = "ANSWER", allow_negative_numbers = true)]
        answers: Vec<String>,
    },
    /// List and get the files that agents have kept
    #[command(subcommand)]
    Artifacts(Artifacts),
    /// Ask what policy would make of a call
    #[command(subcommand)]
    Policy(Policy),
    /// Keep secrets for profiles to name. Values are never printed
    #[command(subcommand)]
    Secret(Secret),
    /// Show the history of calls and decisions
    Log {
        /// One sandbox's, even a removed one's
        id: Option<String>,
        /// Keep going, with a line for each change
        #[arg(long, short)]
        follow: bool,
        /// Show only what each tool's `activity` lets end users see
        #[arg(long)]
        end_user: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// Show an agent's task list
    Todos {
        /// The sandbox
        id: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Run the controller in the foreground. Other commands start one by themselves
    Serve(Serve),
    /// Make, list and revoke the tokens that remote clients bring
    #[command(subcommand)]
    Token(Token),
    /// Describe the running controller. Exits with 1 if there is none
    Status(Listing),
    /// End the controller, once running calls have had 20 seconds to end. Sandboxes keep running
    Stop {
        /// Wait for no call
        #[arg(long)]
        now: bool,
    },
    /// Write the manual's pages to a folder
    #[command(hide = true)]
    Manual {
        /// It must exist
        folder: PathBuf,
    },
    /// Say what works on this machine, and how to mend the rest
    Doctor(Listing),
    /// Print a completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args, Clone, Copy)]
pub(super) struct Listing {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args, Clone, Debug, Default, PartialEq)]
pub(super) struct SandboxOptions {
    /// The profile that the other options override [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// A name to call it by
    #[arg(long)]
    pub name: Option<String>,
    /// What isolates it [default: docker with an image, else local]
    #[arg(long, value_parser = ["local", "docker", "kubernetes"])]
    pub backend: Option<String>,
    /// Run in this container image
    #[arg(long)]
    pub image: Option<String>,
    /// Pull the image even if the engine has it
    #[arg(long)]
    pub pull: bool,
    /// Make the image's files read-only
    #[arg(long)]
    pub read_only_root: bool,
    /// What runs without asking
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
    /// Copy this folder in as the workspace, less what git ignores and untracked credential files
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, conflicts_with = "mount")]
    pub copy: Option<PathBuf>,
    /// Clone this repository as the workspace: a folder, an address, or OWNER/NAME on the profile's forge
    #[arg(long, value_name = "PATH_OR_URL", conflicts_with_all = ["copy", "mount"])]
    pub repo: Option<String>,
    /// Share this folder as the workspace. Untracked credential files are hidden, and files that the host runs are read-only
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub mount: Option<PathBuf>,
    /// Give it this credential or settings file of the --mount or --copy folder, such as .env. May be repeated
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub share: Vec<String>,
    /// Start with the files of this snapshot
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["copy", "mount", "repo", "image", "backend", "pull"])]
    pub from: Option<String>,
    /// The working directory [default: the image's WORKDIR, else /workspace]
    #[arg(long, short, value_name = "DIR")]
    pub workdir: Option<String>,
    /// NAME, UID, or either with :GROUP [default: the image's USER]
    #[arg(long, short)]
    pub user: Option<String>,
    /// Set a variable for every command. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = assignment)]
    pub env: Vec<(String, String)>,
    /// Let it reach this host, such as example.com, *.example.com or example.com:8080. May be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Offer the lsp tool for these languages, as in python,go
    #[arg(long, value_name = "LANGUAGES", value_delimiter = ',', value_parser = ["typescript", "python", "go", "rust"])]
    pub lsp: Vec<String>,
    /// The memory limit, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Size>,
    /// How many cores it may keep busy
    #[arg(long, value_name = "CORES")]
    pub cpus: Option<f64>,
    /// How many processes and threads it may have [default: 4096]
    #[arg(long, value_name = "COUNT")]
    pub pids: Option<u64>,
    /// Give it a part of the profile's memory to itself, such as one end user's
    #[arg(long, value_name = "NAME")]
    pub memory_scope: Option<String>,
    /// A label to find it by. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = assignment)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub lifetimes: LifetimeOptions,
}

#[derive(Args, Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct LifetimeOptions {
    /// Delete it after this long, such as 90m. 0 for never
    #[arg(long, value_name = "TIME")]
    pub ttl: Option<Span>,
    /// Stop it, and keep its files, when it has been unused for this long. 0 for never
    #[arg(long, value_name = "TIME")]
    pub idle: Option<Span>,
    /// Stop it when it has not been renewed for this long, and delete it a day later. 0 for never
    #[arg(long, value_name = "TIME")]
    pub lease: Option<Span>,
}

#[derive(Subcommand)]
pub(super) enum Snapshot {
    /// Take a snapshot of a sandbox, and print its ID
    Create {
        /// The sandbox
        id: String,
        /// A name to call it by
        #[arg(long)]
        name: Option<String>,
    },
    /// List the snapshots
    Ls(Listing),
    /// Delete snapshots. The sandboxes that were made from them stay
    Rm {
        /// Their IDs or names
        #[arg(required = true, value_name = "SNAPSHOT")]
        ids: Vec<String>,
    },
}

#[derive(Subcommand)]
pub(super) enum Artifacts {
    /// List the artifacts
    Ls {
        /// One sandbox's, even a removed one's
        id: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Write an artifact to a file, and print its path
    Get {
        /// Its ID, or a name that no other has
        artifact: String,
        /// The file, or - for standard output. In a folder it takes its own name, and replaces nothing
        #[arg(default_value = ".")]
        path: PathBuf,
    },
    /// Delete artifacts
    Rm {
        /// Their IDs
        #[arg(required = true, value_name = "ARTIFACT")]
        artifacts: Vec<String>,
    },
}

#[derive(Args)]
pub(super) struct Fork {
    /// The sandbox
    pub id: String,
    /// How many to make
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub count: u32,
    /// A name to call it by. Several get -1, -2 and so on added
    #[arg(long)]
    pub name: Option<String>,
    /// A label on top of the original's. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = assignment)]
    pub label: Vec<(String, String)>,
    #[command(flatten)]
    pub lifetimes: LifetimeOptions,
}

#[derive(Args)]
#[command(override_usage = "sandboxctl agent [OPTIONS] [ID] <TASK>")]
pub(super) struct Agent {
    /// What is to be done, or - to read that from standard input. An ID before it names a sandbox, whose conversation goes on.
    /// Otherwise a new one is made, and kept
    #[arg(required = true, value_name = "TASK")]
    pub words: Vec<String>,
    /// Forget the sandbox's earlier tasks first
    #[arg(long)]
    pub fresh: bool,
    /// How often the model may be asked [default: the profile's, or 50]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_iterations: Option<u32>,
    /// Holds an end user's token, for a tool whose auth is user_token
    #[arg(long, value_name = "FILE")]
    pub user_token_file: Option<PathBuf>,
    /// Print the answer, how it ended and the tokens as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub options: SandboxOptions,
}

#[derive(Args)]
pub(super) struct Mcp {
    /// The sandbox [default: the one of these options and this folder, made on first use]
    pub id: Option<String>,
    /// Make a fresh sandbox in place of the one that an earlier run made
    #[arg(long, conflicts_with = "id")]
    pub new: bool,
    /// A call that takes longer is answered with its ID, for read_tool_result to wait on
    #[arg(long, value_name = "TIME", default_value = "50s", value_parser = duration)]
    pub patience: Duration,
    /// Print a client's JSON setting for this command, with the variables that it needs from this shell
    #[arg(long)]
    pub print_setting: bool,
    #[command(flatten)]
    pub options: SandboxOptions,
}

#[derive(Args)]
pub(super) struct Serve {
    /// Also serve gRPC, /mcp and /metrics on this TCP address, to clients that bring a token
    #[arg(long, value_name = "HOST:PORT")]
    pub listen: Option<String>,
    /// Its certificate chain, in PEM. Any address but loopback needs one
    #[arg(long, value_name = "FILE", requires_all = ["tls_key", "listen"])]
    pub tls_cert: Option<PathBuf>,
    /// The key of that, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// How to log to standard error
    #[arg(long, default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
    /// Send traces to this collector, as OTLP over HTTP [or OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    pub otlp: Option<String>,
    /// Stop the controller that runs, and take its place
    #[arg(long)]
    pub replace: bool,
    /// Another command started it, so it leaves when it is idle
    #[arg(long, hide = true)]
    pub auto: bool,
}

#[derive(Subcommand)]
pub(super) enum Token {
    /// Make a token, and print it. It cannot be shown again
    Create {
        /// What it may do. An operator's is for every team, unless --team is given
        #[arg(long, default_value = "orchestrator", value_parser = ["operator", "orchestrator", "caller"])]
        role: String,
        /// The sandbox of a caller
        #[arg(long, value_name = "ID")]
        sandbox: Option<String>,
        /// What it is for
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts, such as 30days [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = duration)]
        ttl: Option<Duration>,
    },
    /// List the tokens
    Ls(Listing),
    /// End a token at once, with those that it made
    Revoke {
        /// Its ID or its name
        token: String,
    },
}

#[derive(Args)]
pub(super) struct Attach {
    /// unix:PATH, or HOST:PORT
    pub address: String,

    /// The profile that gives its tools and rules [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// A name to call it by
    #[arg(long)]
    pub name: Option<String>,
    /// What runs without asking
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
}

#[derive(Subcommand)]
pub(super) enum Image {
    /// Build one of the images that come with this program, and print its tag
    Build {
        /// Which one
        #[arg(value_parser = ["base", "python", "node", "go", "rust", "all", "documents", "desktop", "daemon", "controller"])]
        name: String,
        /// A Debian 13 image to start from
        #[arg(long, value_name = "IMAGE")]
        base: Option<String>,
        /// What to call it [default: sandboxd/NAME]
        #[arg(long, short)]
        tag: Option<String>,
        /// A build argument, such as https_proxy. May be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
        build_arg: Vec<(String, String)>,
    },
    /// Add the daemon to an image as one layer, at /usr/local/bin/sandboxd, and print the new tag
    Add {
        /// The image, which stays as it is
        image: String,
        /// What to call the new one [default: the image's tag, followed by -sandboxd]
        #[arg(long, short)]
        tag: Option<String>,
    },
    /// Run a profile's tools in an image. Exits with 0 if all work, 1 if one fails, and 2 if none could be tried
    Check {
        /// The image
        image: String,
        /// The profile whose tools and languages to try [default: default]
        #[arg(long, short)]
        profile: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
}

#[derive(Subcommand)]
pub(super) enum Daemon {
    /// Write the daemon, a static program, to a file
    Export {
        /// The file, a folder for it, or - for standard output
        path: PathBuf,
    },
}

#[derive(Args, Default)]
pub(super) struct Exec {
    /// Pass standard input on
    #[arg(long, short)]
    pub interactive: bool,
    /// Run on a terminal
    #[arg(long, short)]
    pub tty: bool,
    /// The folder to run in
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// Set a variable. May be repeated
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = assignment)]
    pub env: Vec<(String, String)>,
    /// NAME, UID, or either with :GROUP
    #[arg(long, short)]
    pub user: Option<String>,
    /// Kill the command after this long, such as 30s or 5m
    #[arg(long, value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Print one object with the output and the way that the command ended
    #[arg(long)]
    pub json: bool,
    /// The sandbox
    pub id: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub argv: Vec<OsString>,
}

#[derive(Args)]
pub(super) struct Tools {
    /// The sandbox
    #[arg(conflicts_with = "profile")]
    pub id: Option<String>,
    /// The profile [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Show only this tool, with its parameters
    #[arg(long, value_name = "NAME")]
    pub tool: Option<String>,
    /// Under `selection`, list the tools that fit this message. In a sandbox that binds them
    #[arg(long, value_name = "TEXT", conflicts_with = "tool")]
    pub message: Option<String>,
    /// In JSON, also list those that a model is not given now
    #[arg(long, conflicts_with = "message")]
    pub all: bool,
    /// A table, or the JSON that an API takes
    #[arg(long, value_enum, default_value_t = Format::Table)]
    pub format: Format,
    /// The same as --format mcp
    #[arg(long, conflicts_with = "format")]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Format {
    Table,
    Mcp,
    Openai,
    Anthropic,
}

#[derive(Args)]
pub(super) struct Call {
    /// Print the whole result as JSON
    #[arg(long)]
    pub json: bool,
    /// If the call needs approval, exit with 3 and leave it waiting
    #[arg(long)]
    pub no_wait: bool,
    /// The same call with the same key runs once, however often it is made. Ending this command does not cancel it
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Holds an end user's token, for a tool whose auth is user_token
    #[arg(long, value_name = "FILE")]
    pub user_token_file: Option<PathBuf>,
    /// Call as the host, which reaches hidden and unbound tools too. Policy still applies
    #[arg(long)]
    pub as_host: bool,
    /// The sandbox
    pub id: String,
    /// The tool
    pub tool: String,
    /// A JSON object, `-` to read one from standard input, or NAME=VALUE pairs
    pub input: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum Policy {
    /// Say whether a call would run, ask or be denied, and why. Nothing is run, resolved or dialled
    Check(Check),
}

#[derive(Args)]
pub(super) struct Check {
    /// The profile [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Use this sandbox's mode and rules as they are now
    #[arg(long, value_name = "ID", conflicts_with = "profile")]
    pub sandbox: Option<String>,
    /// Use this mode
    #[arg(long, value_parser = MODES)]
    pub mode: Option<String>,
    #[command(flatten)]
    pub listing: Listing,
    /// The tool
    pub tool: String,
    /// A JSON object, `-` to read one from standard input, or NAME=VALUE pairs
    pub input: Vec<String>,
}

#[derive(Subcommand)]
pub(super) enum Secret {
    /// Store a secret, whose value is read from standard input
    Set {
        /// What profiles call it
        name: String,
        /// Refused, without being printed as an unexpected argument would be
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Vec<OsString>,
    },
    /// List the names of the secrets
    Ls(Listing),
    /// Delete a secret
    Rm {
        /// Its name
        name: String,
    },
}

#[derive(Args)]
pub(super) struct Repository {
    /// The sandbox
    pub id: String,
    /// The repository's folder in the sandbox, where it has several
    #[arg(long, value_name = "DIR")]
    pub path: Option<String>,
}

/// A name alone does not take the host's value, as it does in Docker: that is how keys get into sandboxes.
fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("write it as NAME=VALUE")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .map(|Span(span)| span)
        .filter(|span| !span.is_zero())
        .ok_or("give a time such as 500ms, 30s or 5m")
}
