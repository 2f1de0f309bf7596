//! Changes a settings file in a mounted directory, once an operator has approved the change.
//!
//! The sandbox has such a file read-only, so the controller writes it on the host.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustix::fs::{Mode, OFlags};
use sandboxctl_host::{blocking, directory::Root};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{Sandbox, spec::Mount};

/// An operator must be able to read the whole change.
const MAX_BYTES: usize = 1 << 20;

/// A settings file, as it was when the change was prepared.
pub struct HostFile {
    mount: Mount,
    /// Relative to the mounted directory.
    path: PathBuf,
    /// Absent if there is no such file.
    pub content: Option<Vec<u8>>,
}

impl Sandbox {
    /// Reads the file at a resolved path of the sandbox, if that is a settings file in its mounted directory.
    pub async fn settings_file(self: &Arc<Self>, path: &str) -> Result<Option<HostFile>> {
        let (Some(mount), Some(rules)) = (self.spec.machine.mount.clone(), self.mount_rules())
        else {
            return Ok(None);
        };
        let daemon = self.daemon().await?;
        let Ok(relative) = Path::new(path).strip_prefix(&daemon.facts.workspace) else {
            return Ok(None);
        };
        if !rules.needs_approval(relative) {
            return Ok(None);
        }
        let path = relative.to_owned();
        blocking(move || {
            let content = read(&mount, &path)
                .map_err(|error| Failure::io(format_args!("change {}", path.display()), error))?;
            Ok(Some(HostFile {
                mount,
                path,
                content,
            }))
        })
        .await
    }
}

impl HostFile {
    pub fn check_size(&self, new_size: usize) -> Result<()> {
        if new_size.max(self.content.as_ref().map_or(0, Vec::len)) > MAX_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "{} is too large for an operator to review",
                    self.path.display()
                ))
                .hint("ask the user to change it on the host"));
        }
        Ok(())
    }

    /// Refuses if the file has changed since it was read.
    pub async fn replace(self, content: Vec<u8>) -> Result<()> {
        blocking(move || {
            let cannot_write =
                |error| Failure::io(format_args!("write {}", self.path.display()), error);
            if read(&self.mount, &self.path).map_err(cannot_write)? != self.content {
                return Err(Reason::StaleFile
                    .because(format!(
                        "{} has changed since the approval was asked for",
                        self.path.display()
                    ))
                    .hint("read it again, and work from what it holds now"));
            }
            self.write(&content).map_err(cannot_write)
        })
        .await
    }

    /// Writes in place. A temporary file beside it would be one that the sandbox can change before the rename.
    fn write(&self, content: &[u8]) -> io::Result<()> {
        let root = Root::open(&self.mount.path)?;
        let mut file = match self.content {
            Some(_) => root.open_file(&self.path, OFlags::WRONLY | OFlags::NONBLOCK)?,
            None => {
                self.make_dir(&root, self.path.parent().unwrap_or(Path::new("")))?;
                self.give_to_owner(
                    root.open_file(&self.path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?,
                )?
            }
        };
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        file.sync_data()
    }

    fn make_dir(&self, root: &Root, path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        match (root.open_file(path, flags), path.parent(), path.file_name()) {
            (Err(error), Some(parent), Some(name)) if error.kind() == ErrorKind::NotFound => {
                rustix::fs::mkdirat(
                    self.make_dir(root, parent)?,
                    name,
                    Mode::from_raw_mode(0o777),
                )?;
                self.give_to_owner(root.open_file(path, flags)?)
            }
            (opened, ..) => opened,
        }
    }

    fn give_to_owner(&self, file: File) -> io::Result<File> {
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::fchown(
                &file,
                Some(self.mount.owner.uid),
                Some(self.mount.owner.gid),
            )?;
        }
        Ok(file)
    }
}

fn read(mount: &Mount, path: &Path) -> io::Result<Option<Vec<u8>>> {
    let root = Root::open(&mount.path)?;
    if root
        .metadata(path)
        .is_ok_and(|metadata| metadata.is_file() && metadata.nlink() > 1)
    {
        let problem = "it has another hard link, which would change too; ask the user to change it on the host";
        return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
    }
    match root.read(path, MAX_BYTES as u64 + 1) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        content => content.map(Some),
    }
}
