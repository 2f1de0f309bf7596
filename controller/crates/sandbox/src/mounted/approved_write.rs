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
        let Some(mount) = self.spec.machine.mount.clone() else {
            return Ok(None);
        };
        let Some(rules) = self.mount_rules() else {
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
    /// Refuses a change whose old or new content is too large to review.
    pub fn check_size(&self, new_size: usize) -> Result<()> {
        let old_size = self.content.as_ref().map_or(0, Vec::len);
        if new_size.max(old_size) > MAX_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "{} is too large for an operator to review",
                    self.path.display()
                ))
                .hint("ask the user to change it on the host"));
        }
        Ok(())
    }

    /// Writes the new content, unless the file has changed since it was read.
    pub async fn replace(self, content: Vec<u8>) -> Result<()> {
        blocking(move || {
            let write_error =
                |error| Failure::io(format_args!("write {}", self.path.display()), error);
            if read(&self.mount, &self.path).map_err(write_error)? != self.content {
                return Err(Reason::StaleFile
                    .because(format!(
                        "{} has changed since the approval was asked for",
                        self.path.display()
                    ))
                    .hint("read it again, and work from what it holds now"));
            }
            self.write(&content).map_err(write_error)
        })
        .await
    }

    /// Writes in place. The sandbox could change a temporary file beside it before the rename.
    fn write(&self, content: &[u8]) -> io::Result<()> {
        let root = Root::open(&self.mount.path)?;
        let mut file = match self.content {
            Some(_) => root.open_file(&self.path, OFlags::WRONLY | OFlags::NONBLOCK)?,
            None => {
                self.create_dir_all(&root, self.path.parent().unwrap_or(Path::new("")))?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                self.chown_to_mount_owner(root.open_file(&self.path, flags)?)?
            }
        };
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        file.sync_data()
    }

    /// Opens a directory, first creating it and its parents if they are missing.
    fn create_dir_all(&self, root: &Root, path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        let opened = root.open_file(path, flags);
        if let Err(error) = &opened
            && error.kind() == ErrorKind::NotFound
            && let Some(parent) = path.parent()
            && let Some(name) = path.file_name()
        {
            rustix::fs::mkdirat(
                self.create_dir_all(root, parent)?,
                name,
                Mode::from_raw_mode(0o777),
            )?;
            return self.chown_to_mount_owner(root.open_file(path, flags)?);
        }
        opened
    }

    /// Gives a file that a root controller has created to the owner of the mounted directory.
    fn chown_to_mount_owner(&self, file: File) -> io::Result<File> {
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

/// Returns `None` if there is no such file.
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
