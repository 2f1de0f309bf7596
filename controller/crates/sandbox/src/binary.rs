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
        let content = content()?;
        let (name, architecture) = (
            if matches!(content, Cow::Owned(_)) {
                "supplied"
            } else {
                env!("SANDBOXD_HASH")
            },
            architecture(&content)?,
        );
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
    file.as_file()
        .set_permissions(Permissions::from_mode(0o755))?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    Ok(())
}

/// The embedded one, unless `SANDBOXD_BINARY` names another.
pub fn content() -> Result<Cow<'static, [u8]>> {
    let Some(path) = env::var_os("SANDBOXD_BINARY") else {
        return Ok(EMBEDDED.into());
    };
    Ok(fs::read(path)
        .map_err(|error| Failure::io("read SANDBOXD_BINARY", error))?
        .into())
}

pub(super) fn architecture(program: &[u8]) -> Result<&'static str> {
    match program
        .strip_prefix(b"\x7fELF")
        .and_then(|rest| rest.get(14..16))
    {
        Some([62, 0]) => Ok("amd64"),
        Some([183, 0]) => Ok("arm64"),
        Some([243, 0]) => Ok("riscv64"),
        _ => Err(Reason::Setup
            .because("SANDBOXD_BINARY is not a Linux program for a known architecture")
            .hint("name a static build of sandboxd")),
    }
}
