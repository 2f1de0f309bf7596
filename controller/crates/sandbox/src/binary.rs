//! The daemon's executable, as a file that sandboxes can run.

use std::{
    borrow::Cow,
    env,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxd_proto::{Failure, Reason, Result};

/// The daemon that the program was built with.
#[derive(Clone, Copy)]
pub struct EmbeddedDaemon {
    pub bytes: &'static [u8],
    /// A hash of `bytes`, which names the installed file.
    pub hash: &'static str,
}

impl EmbeddedDaemon {
    pub const BUILT_IN: Self = Self {
        bytes: sandboxctl_embedded::DAEMON,
        hash: sandboxctl_embedded::DAEMON_HASH,
    };

    /// The embedded executable, unless `SANDBOXD_BINARY` names another.
    pub fn content(self) -> Result<Cow<'static, [u8]>> {
        let Some(path) = env::var_os("SANDBOXD_BINARY") else {
            return Ok(Cow::Borrowed(self.bytes));
        };
        let content = fs::read(path).map_err(|error| Failure::io("read SANDBOXD_BINARY", error))?;
        Ok(Cow::Owned(content))
    }
}

/// The daemon as it is installed in the controller's state.
pub struct Binary {
    pub path: PathBuf,
    /// The architecture as images name it, such as `amd64`.
    pub architecture: &'static str,
}

impl Binary {
    /// Call this before the controller starts any process: a file that a child holds open for writing cannot be run.
    pub(crate) fn install(daemon: EmbeddedDaemon, state: &Path) -> Result<Self> {
        let content = daemon.content()?;
        let architecture = architecture(&content)?;
        let is_supplied = matches!(content, Cow::Owned(_));
        let directory = state.join("daemon");
        let path = directory.join(if is_supplied { "supplied" } else { daemon.hash });
        if is_supplied || !path.exists() {
            write(&directory, &path, &content)
                .map_err(|error| Failure::io(format_args!("write {}", path.display()), error))?;
        }
        Ok(Self { path, architecture })
    }

    /// Links the daemon into a sandbox's own directory, where it stays whatever a later controller installs.
    pub fn link_into(&self, directory: &Path) -> io::Result<()> {
        let link = directory.join("sandboxd");
        let _ = fs::remove_file(&link);
        fs::hard_link(&self.path, link)
    }
}

/// Writes the executable, and deletes those of earlier controllers.
fn write(directory: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    sandboxd_archive::remove_tree(directory)?;
    fs::create_dir(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o755))?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

/// Refuses an image for another architecture than the daemon's. An image may leave its own empty.
pub fn require_architecture(
    image: &str,
    image_architecture: &str,
    daemon_architecture: &str,
) -> Result<()> {
    if image_architecture.is_empty() || image_architecture == daemon_architecture {
        return Ok(());
    }
    Err(Reason::Setup
        .because(format!(
            "the image {image} is for {image_architecture}, and the daemon for {daemon_architecture}"
        ))
        .hint("use a matching image, or set SANDBOXD_BINARY to a daemon built for it"))
}

/// Reads an executable's architecture from the `e_machine` field of its ELF header.
pub fn architecture(program: &[u8]) -> Result<&'static str> {
    let machine = program
        .strip_prefix(b"\x7fELF")
        .and_then(|header| header.get(14..16));
    match machine {
        Some([62, 0]) => Ok("amd64"),
        Some([183, 0]) => Ok("arm64"),
        Some([243, 0]) => Ok("riscv64"),
        _ => Err(Reason::Setup
            .because("SANDBOXD_BINARY is not a Linux program for a known architecture")
            .hint("name a static build of sandboxd")),
    }
}
