//! The daemon's command line.

use std::path::PathBuf;

use sandboxd_proto::{Reason, Result, address::Address};

pub(crate) const USAGE: &str = "\
sandboxd serves shell, file, search, notebook and language-server calls inside a sandbox, over gRPC.

Usage: sandboxd --listen ADDRESS [OPTIONS]
       sandboxd --connect SOCKET [OPTIONS]
       sandboxd health ADDRESS
       sandboxd cell

  --listen ADDRESS      unix:PATH, or IP:PORT with a token
  --token-file FILE     Holds the token that every call except a health check must send
  --connect SOCKET      Dials a controller's Unix socket, which is how sandboxctl starts it
  --workspace DIR       The directory that holds the work [default: the current directory, or /workspace if that is /]
  --alias PATH          Replaces PATH with a symbolic link to the workspace
  --workdir DIR         Where relative paths start [default: the workspace]
  --user USER           NAME, UID, or either with :GROUP, for commands and file calls
  --shell SHELL         The shell that runs scripts [default: bash, else sh]
  --path PATH           The PATH of commands, in which $PATH stands for the daemon's own
  --main-git-dir DIR    The read-only repository of a shared workspace that is a linked worktree
  --sandbox-id ID       The sandbox's ID, if that is not its host name
  --redirect FDS        The inherited sockets that catch lookups and connections
  --keep-home           Leaves HOME as it is
  --bare                Creates no file but the working directory, and gives commands no default variables
  --user-path           Appends ~/.local/bin and similar directories to the PATH of commands
  --host-programs       Words hints for a sandbox that has the host's programs and no image
  --shared-workspace    Drops root permanently, and forbids creating setuid files
  --shared-cgroup       Counts usage by process, because the cgroup also holds others
  --confine             Forbids new user namespaces, mounts and other system calls that can gain privileges
  --emulate-root        Stays the only user, and makes changes of user and owner appear to succeed
  --broker-renames      Renames the directories that an overlay refuses to rename
  --exit-on-disconnect  Exits when the controller disconnects
";

#[derive(Default)]
pub(crate) struct Options {
    pub connect: PathBuf,
    pub listen: Option<Address>,
    pub token_file: Option<PathBuf>,
    pub workspace: PathBuf,
    pub alias: Option<PathBuf>,
    /// Relative to the workspace.
    pub workdir: PathBuf,
    pub user: Option<String>,
    pub shell: Option<String>,
    pub path: Option<String>,
    pub main_git_dir: Option<PathBuf>,
    pub sandbox_id: Option<String>,
    pub redirect: Option<String>,
    pub keep_home: bool,
    pub bare: bool,
    pub user_path: bool,
    pub host_programs: bool,
    pub shared_workspace: bool,
    pub shared_cgroup: bool,
    pub confine: bool,
    pub emulate_root: bool,
    pub broker_renames: bool,
    pub exit_on_disconnect: bool,
}

impl Options {
    pub(crate) fn parse(arguments: &[&str]) -> Result<Self> {
        let usage_error = |problem: String| {
            Reason::InvalidInput
                .because(problem)
                .hint("see `sandboxd --help`")
        };
        let workspace = match std::env::current_dir() {
            Ok(current) if current.parent().is_some() => current,
            _ => PathBuf::from("/workspace"),
        };
        let mut options = Self {
            workspace,
            ..Self::default()
        };
        let mut arguments = arguments.iter().copied();
        while let Some(flag) = arguments.next() {
            let mut value = || {
                arguments
                    .next()
                    .ok_or_else(|| usage_error(format!("{flag} needs a value")))
            };
            match flag {
                "--connect" => options.connect = value()?.into(),
                "--listen" => options.listen = Some(value()?.parse()?),
                "--token-file" => options.token_file = Some(value()?.into()),
                "--workspace" => options.workspace = value()?.into(),
                "--alias" => options.alias = Some(value()?.into()),
                "--workdir" => options.workdir = value()?.into(),
                "--user" => options.user = Some(value()?.into()),
                "--shell" => options.shell = Some(value()?.into()),
                "--path" => options.path = Some(value()?.into()),
                "--main-git-dir" => options.main_git_dir = Some(value()?.into()),
                "--sandbox-id" => options.sandbox_id = Some(value()?.into()),
                "--redirect" => options.redirect = Some(value()?.into()),
                "--keep-home" => options.keep_home = true,
                "--bare" => options.bare = true,
                "--user-path" => options.user_path = true,
                "--host-programs" => options.host_programs = true,
                "--shared-workspace" => options.shared_workspace = true,
                "--shared-cgroup" => options.shared_cgroup = true,
                "--confine" => options.confine = true,
                "--emulate-root" => options.emulate_root = true,
                "--broker-renames" => options.broker_renames = true,
                "--exit-on-disconnect" => options.exit_on_disconnect = true,
                _ => return Err(usage_error(format!("unknown argument {flag:?}"))),
            }
        }
        let connects = !options.connect.as_os_str().is_empty();
        if connects == options.listen.is_some() {
            return Err(usage_error("give one of --listen and --connect".into()));
        }
        Ok(options)
    }
}
