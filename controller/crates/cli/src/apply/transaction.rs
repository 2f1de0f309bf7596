//! Takes all the steps of a plan, or none. No step follows a symbolic link.
//!
//! New files are written to a staging directory first. Each old file is then moved there, and its successor takes its
//! place. If a move fails, the earlier ones are reversed.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, mkdirat, renameat, unlinkat},
    io::Errno,
};
use sandboxctl_host::directory::Root;

use super::{
    merge::{Step, metadata},
    record::{Kind, Record, Version},
};

/// Something that has been done, and can be reversed.
enum Done {
    MovedOut { path: PathBuf, backup: PathBuf },
    MovedIn(PathBuf),
    CreatedDirectory(PathBuf),
    RemovedDirectory(PathBuf, Mode),
}

pub(super) fn run(root: &Root, record: &Record, steps: &[Step]) -> io::Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    let staging = tempfile::Builder::new()
        .prefix(".sandboxctl-apply-")
        .tempdir_in(&root.path)?;
    let mut transaction = Transaction {
        root,
        staging: staging.path(),
        owner: root.metadata("".as_ref())?,
        done: Vec::new(),
    };
    let Err(error) = transaction.take_steps(record, steps) else {
        return Ok(());
    };
    if let Err(undo_error) = transaction.undo() {
        let kept = staging.keep();
        let message = format!(
            "{error}; undoing that failed too ({undo_error}), and your old files are in {}",
            kept.display()
        );
        return Err(io::Error::new(error.kind(), message));
    }
    Err(io::Error::new(
        error.kind(),
        format!("{error}; nothing was changed"),
    ))
}

struct Transaction<'a> {
    root: &'a Root,
    staging: &'a Path,
    /// The directory's own metadata. When root runs this, new files get its owner.
    owner: Metadata,
    done: Vec<Done>,
}

impl Transaction<'_> {
    fn take_steps(&mut self, record: &Record, steps: &[Step]) -> io::Result<()> {
        let naming = |step: &Step, error: io::Error| {
            io::Error::new(error.kind(), format!("{}: {error}", step.path.display()))
        };
        for (index, step) in steps.iter().enumerate() {
            if let Some(version) = &step.new {
                self.stage(index, step, version, record)
                    .map_err(|error| naming(step, error))?;
            }
        }
        // Deletions come first, because a file may take the place of a directory, and the reverse.
        for (index, step) in steps
            .iter()
            .enumerate()
            .filter(|(_, step)| step.new.is_none())
        {
            self.move_out(index, step)
                .map_err(|error| naming(step, error))?;
            self.remove_empty_parents(&step.path);
        }
        for (index, step) in steps
            .iter()
            .enumerate()
            .filter(|(_, step)| step.new.is_some())
        {
            self.move_out(index, step)
                .and_then(|()| self.move_in(index, &step.path))
                .map_err(|error| naming(step, error))?;
        }
        Ok(())
    }

    fn staged(&self, index: usize) -> PathBuf {
        self.staging.join(format!("new-{index}"))
    }

    fn stage(
        &self,
        index: usize,
        step: &Step,
        version: &Version,
        record: &Record,
    ) -> io::Result<()> {
        let staged = self.staged(index);
        let content = record.content_path(version);
        if version.kind == Kind::Link {
            symlink(OsStr::from_bytes(&fs::read(content)?), &staged)?;
        } else {
            let is_executable = version.kind == Kind::Executable;
            let mode = if is_executable { 0o777 } else { 0o666 };
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(mode)
                .open(&staged)?;
            io::copy(&mut File::open(content)?, &mut file)?;
            if let Some(current) = step.current.as_ref().filter(|current| current.is_file()) {
                file.set_permissions(Permissions::from_mode(with_executable(
                    current.mode() & 0o777,
                    is_executable,
                )))?;
            }
        }
        let owner = step.current.as_ref().unwrap_or(&self.owner);
        // Only root can give a file away, and anyone else keeps it.
        let _ = lchown(staged, Some(owner.uid()), Some(owner.gid()));
        Ok(())
    }

    /// Fails if the user has changed the file since the step was planned.
    fn move_out(&mut self, index: usize, step: &Step) -> io::Result<()> {
        let identity = |file: &Metadata| (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        if metadata(self.root, &step.path)?.as_ref().map(identity)
            != step.current.as_ref().map(identity)
        {
            return Err(io::Error::other("it changed in the meantime"));
        }
        if step.current.is_some() {
            let name = step.path.file_name().unwrap_or_default().to_string_lossy();
            let backup = self.staging.join(format!("old-{index}-{name:.50}"));
            let (parent, name) = self.open_parent(&step.path)?;
            renameat(parent, name, CWD, &backup)?;
            self.done.push(Done::MovedOut {
                path: step.path.clone(),
                backup,
            });
        }
        Ok(())
    }

    fn move_in(&mut self, index: usize, path: &Path) -> io::Result<()> {
        let parents = Vec::from_iter(
            path.ancestors()
                .skip(1)
                .filter(|parent| !parent.as_os_str().is_empty()),
        );
        for directory in parents.into_iter().rev() {
            let (parent, name) = self.open_parent(directory)?;
            match mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
                Err(Errno::EXIST) => continue,
                created => created?,
            }
            self.done.push(Done::CreatedDirectory(directory.to_owned()));
            let _ = lchown(
                self.root.path.join(directory),
                Some(self.owner.uid()),
                Some(self.owner.gid()),
            );
        }
        let (parent, name) = self.open_parent(path)?;
        renameat(CWD, self.staged(index), parent, name)?;
        self.done.push(Done::MovedIn(path.to_owned()));
        Ok(())
    }

    fn remove_empty_parents(&mut self, path: &Path) {
        for directory in path
            .ancestors()
            .skip(1)
            .filter(|parent| !parent.as_os_str().is_empty())
        {
            let remove = || {
                let mode = Mode::from_raw_mode(self.root.metadata(directory)?.mode());
                let (parent, name) = self.open_parent(directory)?;
                unlinkat(parent, name, AtFlags::REMOVEDIR)?;
                io::Result::Ok(mode)
            };
            let Ok(mode) = remove() else {
                return;
            };
            self.done
                .push(Done::RemovedDirectory(directory.to_owned(), mode));
        }
    }

    fn undo(&self) -> io::Result<()> {
        for done in self.done.iter().rev() {
            let (Done::MovedOut { path, .. }
            | Done::MovedIn(path)
            | Done::CreatedDirectory(path)
            | Done::RemovedDirectory(path, _)) = done;
            let (parent, name) = self.open_parent(path)?;
            match done {
                Done::MovedOut { backup, .. } => renameat(CWD, backup, parent, name)?,
                Done::MovedIn(_) => unlinkat(parent, name, AtFlags::empty())?,
                Done::CreatedDirectory(_) => unlinkat(parent, name, AtFlags::REMOVEDIR)?,
                Done::RemovedDirectory(_, mode) => mkdirat(parent, name, *mode)?,
            }
        }
        Ok(())
    }

    fn open_parent<'a>(&self, path: &'a Path) -> io::Result<(File, &'a OsStr)> {
        let parent = path.parent().unwrap_or(path);
        let directory = self
            .root
            .open_file(parent, OFlags::PATH | OFlags::DIRECTORY)?;
        Ok((directory, path.file_name().unwrap_or_default()))
    }
}

/// Whoever may read an executable file may also run it. A mode that already fits stays as it is.
fn with_executable(mode: u32, is_executable: bool) -> u32 {
    match (mode & 0o100 != 0, is_executable) {
        (false, true) => mode | (mode & 0o444) >> 2,
        (true, false) => mode & !0o111,
        _ => mode,
    }
}
