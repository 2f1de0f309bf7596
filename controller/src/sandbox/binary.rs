//! The daemon's program, as a file that sandboxes can run.

use std::{
    borrow::Cow,
    env,
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxd_proto::{Failure, Reason, Result};

static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandboxd"));

pub(super) struct Binary {
    pub path: PathBuf,
    /// In the words that images use.
    pub architecture: &'static str,
}

impl Binary {
    /// Call it before the controller starts any process: a file that a child holds open for writing cannot be run.
    pub(super) fn install(state: &Path) -> Result<Self> {
        let (name, content) = match env::var_os("SANDBOXD_BINARY") {
            None => (env!("SANDBOXD_HASH"), Cow::Borrowed(EMBEDDED)),
            Some(path) => {
                ("supplied", fs::read(path).map_err(|error| Failure::io("read SANDBOXD_BINARY", error))?.into())
            }
        };
        let architecture = architecture(&content).ok_or_else(|| {
            Reason::Setup
                .because("SANDBOXD_BINARY is not a Linux program for a known architecture")
                .hint("name a static build of sandboxd")
        })?;
        let folder = state.join("daemon");
        let path = folder.join(name);
        if matches!(content, Cow::Owned(_)) || !path.exists() {
            write(&folder, &path, &content)
                .map_err(|error| Failure::io(format_args!("write {}", path.display()), error))?;
        }
        Ok(Self { path, architecture })
    }

    /// Puts the program in a sandbox's own folder, where it stays whatever a later controller installs.
    pub(super) fn link_into(&self, folder: &Path) -> io::Result<()> {
        let link = folder.join("sandboxd");
        let _ = fs::remove_file(&link);
        fs::hard_link(&self.path, link)
    }
}

/// Also deletes the programs of earlier controllers.
fn write(folder: &Path, path: &Path, content: &[u8]) -> io::Result<()> {
    sandboxd_archive::remove_tree(folder)?;
    fs::create_dir(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(0o755))?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

fn architecture(program: &[u8]) -> Option<&'static str> {
    match program.strip_prefix(b"\x7fELF")?.get(14..16)? {
        [62, 0] => Some("amd64"),
        [183, 0] => Some("arm64"),
        [243, 0] => Some("riscv64"),
        _ => None,
    }
}
