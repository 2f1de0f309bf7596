//! Where the configuration and the state are.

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

use sandboxd_proto::{Failure, Reason, Result};
use tokio::net::{UnixListener, UnixStream};

#[derive(Clone, Debug)]
pub struct Home {
    pub config: PathBuf,
    /// Only the controller's user may enter it.
    pub state: PathBuf,
}

impl Home {
    pub fn from_env() -> Result<Self> {
        let set = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        if let Some(home) = set("SANDBOXCTL_HOME") {
            let home =
                path::absolute(home).map_err(|error| Failure::io("find SANDBOXCTL_HOME", error))?;
            return Ok(Self {
                config: home.join("config.toml"),
                state: home.join("state"),
            });
        }
        let folder = |name, default| {
            let base = set(name)
                .filter(|base| base.is_absolute())
                .or_else(|| Some(env::home_dir()?.join(default)));
            base.map(|base| base.join("sandboxctl")).ok_or_else(|| {
                Reason::Setup
                    .because("this user has no home folder")
                    .hint("set SANDBOXCTL_HOME")
            })
        };
        Ok(Self {
            config: folder("XDG_CONFIG_HOME", ".config")?.join("config.toml"),
            state: folder("XDG_STATE_HOME", ".local/state")?,
        })
    }

    /// Makes the state folder, and resolves its links.
    pub fn prepare(&self) -> Result<Self> {
        let prepare = || {
            fs::create_dir_all(self.state.parent().unwrap_or(&self.state))?;
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.state)?;
            if fs::metadata(&self.state)?.uid() != nix::unistd::geteuid().as_raw() {
                return Err(io::Error::other("it belongs to another user"));
            }
            fs::set_permissions(&self.state, Permissions::from_mode(0o700))?;
            fs::canonicalize(&self.state)
        };
        let state = prepare().map_err(|error| {
            let message = Failure::io(
                format_args!("keep state in {}", self.state.display()),
                error,
            )
            .message;
            Reason::Setup
                .because(message)
                .hint("set SANDBOXCTL_HOME to a folder of your own")
        })?;
        Ok(Self {
            state,
            config: self.config.clone(),
        })
    }

    /// A folder that is emptied at each start.
    pub fn scratch(&self) -> PathBuf {
        self.state.join("scratch")
    }

    pub fn socket(&self) -> Socket {
        Socket(self.state.join("controller.sock"))
    }

    /// What no sandbox may see, with links resolved, and what to call each.
    pub fn private(&self) -> Vec<(PathBuf, &'static str)> {
        user_homes()
            .into_iter()
            .map(|home| (home, "your home folder"))
            .chain(self.own_files())
            .collect()
    }

    pub fn own_files(&self) -> [(PathBuf, &'static str); 2] {
        [
            (resolved(&self.state), "the controller's state"),
            (resolved(&self.config), "the controller's configuration"),
        ]
    }
}

/// By HOME and by the user's account, which may differ.
pub fn user_homes() -> Vec<PathBuf> {
    let account = nix::unistd::User::from_uid(nix::unistd::geteuid())
        .ok()
        .flatten()
        .map(|user| user.dir);
    [env::home_dir(), account]
        .into_iter()
        .flatten()
        .map(|home| resolved(&home))
        .collect()
}

/// Resolves as much of a path as exists.
fn resolved(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolved(parent).join(name),
        _ => path.to_owned(),
    })
}

/// A Unix socket at a path of any length. An address stops at 107 bytes, so it goes through the folder's descriptor.
pub struct Socket(pub PathBuf);

impl Socket {
    /// Replaces whatever is there. The folders above it decide who may connect.
    pub fn listen(&self) -> io::Result<UnixListener> {
        let (_folder, address) = self.address()?;
        let _ = fs::remove_file(&self.0);
        let listener = UnixListener::bind(address)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    pub async fn connect(&self) -> io::Result<UnixStream> {
        let (_folder, address) = self.address()?;
        UnixStream::connect(address).await
    }

    fn address(&self) -> io::Result<(File, PathBuf)> {
        let folder = File::open(self.0.parent().unwrap_or(&self.0))?;
        let address = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
        Ok((folder, address.join(self.0.file_name().unwrap_or_default())))
    }
}
