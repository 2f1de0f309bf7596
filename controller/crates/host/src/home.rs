//! Locates the controller's configuration file and state directory.

use std::{
    env,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{self, Path, PathBuf},
};

use nix::unistd::{User, geteuid};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::net::{UnixListener, UnixStream};

#[derive(Clone, Debug)]
pub struct Home {
    /// The configuration file.
    pub config: PathBuf,
    /// The state directory, which only the controller's user may enter.
    pub state: PathBuf,
}

impl Home {
    /// Uses `SANDBOXCTL_HOME` if it is set, and the XDG base directories otherwise.
    pub fn from_env() -> Result<Self> {
        if let Some(home) = path_from_env("SANDBOXCTL_HOME") {
            let home =
                path::absolute(home).map_err(|error| Failure::io("find SANDBOXCTL_HOME", error))?;
            return Ok(Self {
                config: home.join("config.toml"),
                state: home.join("state"),
            });
        }
        Ok(Self {
            config: xdg_dir("XDG_CONFIG_HOME", ".config")?.join("config.toml"),
            state: xdg_dir("XDG_STATE_HOME", ".local/state")?,
        })
    }

    /// Creates the state directory, and returns this home with the directory's symbolic links resolved.
    pub fn prepare(&self) -> Result<Self> {
        let state = create_private_dir(&self.state).map_err(|error| {
            let message = Failure::io(
                format_args!("keep state in {}", self.state.display()),
                error,
            )
            .message;
            Reason::Setup
                .because(message)
                .hint("set SANDBOXCTL_HOME to a directory of your own")
        })?;
        Ok(Self {
            state,
            config: self.config.clone(),
        })
    }

    /// A directory for temporary files, which is emptied when the controller starts.
    pub fn scratch(&self) -> PathBuf {
        self.state.join("scratch")
    }

    /// Where `sandboxctl apply` records what it has taken from a sandbox.
    pub fn applied(&self, sandbox_id: &str) -> PathBuf {
        self.state.join("applied").join(sandbox_id)
    }

    pub fn socket(&self) -> Socket {
        Socket(self.state.join("controller.sock"))
    }

    /// The resolved paths that no sandbox may see, each with a description for error messages.
    pub fn private_paths(&self) -> Vec<(PathBuf, &'static str)> {
        let mut paths = Vec::new();
        for home in user_homes() {
            paths.push((home, "your home directory"));
        }
        paths.extend(self.own_files());
        paths
    }

    /// The part of [`Self::private_paths`] that belongs to the controller.
    pub fn own_files(&self) -> [(PathBuf, &'static str); 2] {
        [
            (resolved(&self.state), "the controller's state"),
            (resolved(&self.config), "the controller's configuration"),
        ]
    }
}

/// The user's home directory according to `HOME` and according to their account. The two may differ.
pub fn user_homes() -> Vec<PathBuf> {
    let mut homes = Vec::new();
    if let Some(home) = env::home_dir() {
        homes.push(resolved(&home));
    }
    if let Ok(Some(user)) = User::from_uid(geteuid()) {
        homes.push(resolved(&user.dir));
    }
    homes
}

/// Reads a path from an environment variable. An empty variable counts as unset.
fn path_from_env(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Our directory in the XDG base directory that `variable` names. `default` is relative to the user's home directory.
fn xdg_dir(variable: &str, default: &str) -> Result<PathBuf> {
    if let Some(base) = path_from_env(variable)
        && base.is_absolute()
    {
        return Ok(base.join("sandboxctl"));
    }
    let Some(home) = env::home_dir() else {
        return Err(Reason::Setup
            .because("this user has no home directory")
            .hint("set SANDBOXCTL_HOME"));
    };
    Ok(home.join(default).join("sandboxctl"))
}

/// Ensures that `path` is a directory that only this user can enter, and returns its canonical path.
fn create_private_dir(path: &Path) -> io::Result<PathBuf> {
    // The parents keep the default mode.
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    if fs::metadata(path)?.uid() != geteuid().as_raw() {
        return Err(io::Error::other("it belongs to another user"));
    }
    fs::set_permissions(path, Permissions::from_mode(0o700))?;
    fs::canonicalize(path)
}

/// Resolves the symbolic links in as much of a path as exists.
fn resolved(path: &Path) -> PathBuf {
    if let Ok(canonical) = fs::canonicalize(path) {
        return canonical;
    }
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolved(parent).join(name),
        _ => path.to_owned(),
    }
}

/// A Unix socket at a path of any length. A socket address holds only 107 bytes, so the socket is reached through a
/// file descriptor of its directory.
pub struct Socket(pub PathBuf);

impl Socket {
    /// Listens at the path, replacing any file there. The permissions of the parent directories decide who may connect.
    pub fn listen(&self) -> io::Result<UnixListener> {
        let (_directory, address) = self.address()?;
        let _ = fs::remove_file(&self.0);
        let listener = UnixListener::bind(address)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (_directory, address) = self.address()?;
        UnixStream::connect(address).await
    }

    /// Returns the open directory and a short address, which is valid only while the directory stays open.
    fn address(&self) -> io::Result<(File, PathBuf)> {
        let directory = File::open(self.0.parent().unwrap_or(&self.0))?;
        let address = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string());
        Ok((
            directory,
            address.join(self.0.file_name().unwrap_or_default()),
        ))
    }
}
