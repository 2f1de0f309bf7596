//! The one way that a file's content changes: under a lock, keeping its mode and owner, and all at once.

use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Seek, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Condvar, Mutex, PoisonError},
};

use rustix::{
    fs::{FallocateFlags, Mode, OFlags, XattrFlags},
    io::Errno,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Target, WriteResponse},
    transport::CHUNK,
};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{cannot, open, require_regular, resolve::resolve};
use crate::{lock, setup::Surroundings};

static LOCKED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static UNLOCKED: Condvar = Condvar::new();

/// The sole right to change one resolved path.
pub(crate) struct Locked(PathBuf);

impl Locked {
    pub(crate) fn take(path: &Path) -> Self {
        let waited = UNLOCKED.wait_while(lock(&LOCKED), |locked| locked.contains(path));
        waited.unwrap_or_else(PoisonError::into_inner).insert(path.to_owned());
        Self(path.to_owned())
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        lock(&LOCKED).remove(&self.0);
        UNLOCKED.notify_all();
    }
}

/// The resolved path of a target.
pub(crate) fn locate(target: &Target, around: &Surroundings) -> Result<PathBuf> {
    let given = around.absolute(&target.path);
    let path = resolve(&given).map_err(cannot("find", &given))?;
    if target.resolved && path != given {
        return Err(Reason::StaleFile
            .because(format!("{} now leads through a link to {}", given.display(), path.display()))
            .hint("make the call again if that file is the one you mean"));
    }
    Ok(path)
}

/// Refuses unless the file is as the caller saw it. `actual` is empty where there is no file.
pub(crate) fn check_hash(target: &Target, actual: impl FnOnce() -> Result<String>) -> Result<()> {
    let Some(expected) = &target.expected_sha256 else { return Ok(()) };
    let change = match actual()? {
        actual if actual.eq_ignore_ascii_case(expected) => return Ok(()),
        actual if actual.is_empty() => "does not exist".to_owned(),
        actual => format!("has changed: its sha256 is now {actual}"),
    };
    Err(Reason::StaleFile
        .because(format!("{} {change}", target.path))
        .hint("read it again, and work from what it holds now"))
}

/// Writes all of `content` to a target.
pub(super) fn write(target: &Target, content: impl Read, around: &Surroundings) -> Result<WriteResponse> {
    let path = locate(target, around)?;
    let mut draft = Draft::beside(&path)?;
    let sha256 = copy_hashed(content, &mut draft.file).map_err(cannot("write", &path))?;
    let locked = Locked::take(&path);
    check_hash(target, || match open(&path) {
        Err(failure) if failure.reason == Reason::NotFound => Ok(String::new()),
        file => copy_hashed(file?, &mut io::sink()).map_err(cannot("read", &path)),
    })?;
    Ok(WriteResponse { sha256, created: draft.commit(&locked)? })
}

/// Returns the SHA-256 in hex.
pub(crate) fn copy_hashed(mut from: impl Read, to: &mut impl Write) -> io::Result<String> {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; CHUNK]);
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            return Ok(hex::encode(hash.finalize()));
        }
        hash.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
}

/// New content that is not yet in place. Dropping it changes nothing.
pub(crate) struct Draft {
    pub file: NamedTempFile,
}

impl Draft {
    pub(crate) fn beside(path: &Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        existing.iter().try_for_each(|metadata| require_regular(path, metadata))?;
        let mut builder = tempfile::Builder::new();
        builder.prefix(".sandboxd-");
        let folder = path.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(path);
        let file = match builder.make_in(folder, |name| create(name, existing.is_some())) {
            // A file may be writable in a folder that is not.
            Err(error) if existing.is_some() => builder.tempfile_in("/tmp").map_err(|_| error),
            other => other,
        };
        Ok(Self { file: file.map_err(cannot("write", path))? })
    }

    /// Returns whether the file is new.
    pub(crate) fn commit(self, Locked(path): &Locked) -> Result<bool> {
        self.put(path).map_err(cannot("write", path))
    }

    fn put(self, path: &Path) -> io::Result<bool> {
        // Renaming would get round a file's own permissions, so it must open for writing.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut old = match rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(path))?;
                self.file.as_file().sync_data()?;
                self.file.persist(path)?;
                return Ok(true);
            }
            old => File::from(old?),
        };
        let mut draft = self.file;
        if copy_attributes(&old, &old.metadata()?, draft.as_file()).is_ok() {
            draft.as_file().sync_data()?;
            match draft.persist(path) {
                Ok(_) => return Ok(false),
                Err(refused) => draft = refused.file,
            }
        }
        // No new file can stand in for one that has another owner, or is a mount point. Room is claimed first, so that
        // a full disk does not leave half of each.
        let length = draft.as_file().metadata()?.len();
        if let Err(error @ Errno::NOSPC) = rustix::fs::fallocate(&old, FallocateFlags::KEEP_SIZE, 0, length) {
            return Err(error.into());
        }
        draft.rewind()?;
        io::copy(draft.as_file_mut(), &mut old)?;
        old.set_len(length)?;
        old.sync_data().map(|()| false)
    }
}

/// Opens the draft itself, because `tempfile` would put the draft's name in an error that is about the file.
fn create(name: &Path, private: bool) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(if private { 0o600 } else { 0o666 }).open(name)
}

fn copy_attributes(old: &File, metadata: &Metadata, new: &File) -> io::Result<()> {
    let own = new.metadata()?;
    if (own.uid(), own.gid()) != (metadata.uid(), metadata.gid()) {
        std::os::unix::fs::fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    }
    new.set_permissions(metadata.permissions())?;
    let (mut names, mut value) = (vec![0_u8; 64 * 1024], Vec::new());
    let length = rustix::fs::flistxattr(old, &mut names[..]).unwrap_or(0);
    // The kernel gives a new file its own security label.
    for name in
        names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty() && !name.starts_with(b"security."))
    {
        value.resize(64 * 1024, 0);
        let length = rustix::fs::fgetxattr(old, name, &mut value[..])?;
        rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
