//! The one way that a file's content changes: under a lock, keeping its mode and owner, and all at once.

use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Seek, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::{Condvar, Mutex, PoisonError},
};

use rustix::{
    fs::{AtFlags, CWD, FallocateFlags, Mode, OFlags, XattrFlags},
    io::Errno,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Target, WriteResponse},
    transport::CHUNK,
};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::{cannot, open, require_regular, resolve::resolve};
use crate::{lock, setup::DaemonContext};

const PREFIX: &str = ".sandboxd-";

static LOCKED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static UNLOCKED: Condvar = Condvar::new();

/// The sole right to change one resolved path.
pub(crate) struct Locked(PathBuf);

impl Locked {
    pub(crate) fn take(path: &Path) -> Self {
        let waited = UNLOCKED.wait_while(lock(&LOCKED), |locked| locked.contains(path));
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.to_owned());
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
pub(crate) fn locate(target: &Target, context: &DaemonContext) -> Result<PathBuf> {
    if target.path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{} names a directory", target.path))
            .hint("name a file in it"));
    }
    let given = context.absolute(&target.path);
    let path = resolve(&given).map_err(cannot("find", &given))?;
    if target.resolved && path != given {
        return Err(Reason::StaleFile
            .because(format!(
                "{} now leads through a link to {}",
                given.display(),
                path.display()
            ))
            .hint("make the call again if that file is the one you mean"));
    }
    Ok(path)
}

/// Refuses unless the file is as the caller saw it. `actual` is empty where there is no file.
pub(crate) fn check_hash(target: &Target, actual: impl FnOnce() -> Result<String>) -> Result<()> {
    let Some(expected) = &target.expected_sha256 else {
        return Ok(());
    };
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
pub(super) fn write(
    target: &Target,
    content: impl Read,
    context: &DaemonContext,
) -> Result<WriteResponse> {
    let path = locate(target, context)?;
    let mut draft = Draft::beside(&path)?;
    let sha256 = copy_hashed(content, &mut draft.file).map_err(cannot("write", &path))?;
    let locked = Locked::take(&path);
    check_hash(target, || match open(&path) {
        Err(failure) if failure.reason == Reason::NotFound => Ok(String::new()),
        file => copy_hashed(file?, &mut io::sink()).map_err(cannot("read", &path)),
    })?;
    let Committed {
        created,
        split_links,
    } = draft.commit(&locked)?;
    Ok(WriteResponse {
        sha256,
        created,
        split_links,
    })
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

/// What putting a [`Draft`] in place did.
#[derive(Default)]
pub(crate) struct Committed {
    /// There was no file before.
    pub created: bool,
    /// How many other hard links the old file had. They keep the old content.
    pub split_links: u64,
}

/// New content that is not yet in place. Dropping it changes nothing.
pub(crate) struct Draft {
    pub file: File,
    /// It has none where the file system allows that, so that a daemon that is killed leaves no part of it behind.
    name: Option<TempPath>,
}

impl Draft {
    pub(crate) fn beside(path: &Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        existing
            .iter()
            .try_for_each(|metadata| require_regular(path, metadata))?;
        let directory = path
            .ancestors()
            .skip(1)
            .find(|directory| directory.exists())
            .unwrap_or(path);
        match Self::inside(directory, if existing.is_some() { 0o600 } else { 0o666 }) {
            // A file may be writable in a directory that is not.
            Err(error) if existing.is_some() => {
                Self::inside(Path::new("/tmp"), 0o600).map_err(|_| error)
            }
            other => other,
        }
        .map_err(cannot("write", path))
    }

    fn inside(directory: &Path, mode: u32) -> io::Result<Self> {
        let nameless = rustix::fs::open(
            directory,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::from(mode),
        );
        if let Some(file) = nameless
            .ok()
            .map(File::from)
            .filter(|file| handle(file).exists())
        {
            return Ok(Self { file, name: None });
        }
        // `tempfile` would put the draft's name in an error that is about the file.
        let create = |name: &Path| {
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(mode)
                .open(name)
        };
        let (file, name) = tempfile::Builder::new()
            .prefix(PREFIX)
            .make_in(directory, create)?
            .into_parts();
        Ok(Self {
            file,
            name: Some(name),
        })
    }

    pub(crate) fn commit(self, Locked(path): &Locked) -> Result<Committed> {
        self.put(path).map_err(cannot("write", path))
    }

    fn take_place_of(&mut self, path: &Path, is_new: bool) -> io::Result<()> {
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(
                CWD,
                handle(&self.file),
                CWD,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = match self.name.take() {
            Some(name) => name,
            None if is_new && link(path).is_ok() => return Ok(()),
            None => tempfile::Builder::new()
                .prefix(PREFIX)
                .make_in(path.parent().unwrap_or(path), link)?
                .into_temp_path(),
        };
        Ok(name.persist(path)?)
    }

    fn put(mut self, path: &Path) -> io::Result<Committed> {
        // Renaming would get round a file's own permissions, so it must open for writing.
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut old = match rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(path))?;
                self.file.sync_data()?;
                self.take_place_of(path, true)?;
                return Ok(Committed {
                    created: true,
                    split_links: 0,
                });
            }
            old => File::from(old?),
        };
        let metadata = old.metadata()?;
        let replaced = copy_attributes(&old, &metadata, &self.file);
        match replaced
            .and_then(|()| self.file.sync_data())
            .and_then(|()| self.take_place_of(path, false))
        {
            Ok(()) => {
                return Ok(Committed {
                    created: false,
                    split_links: metadata.nlink().saturating_sub(1),
                });
            }
            Err(error) if is_trouble(&error) => return Err(error),
            Err(_) => {}
        }
        // No new file can stand in for one that has another owner, or is a mount point. Room is claimed first, so that
        // a full disk does not leave half of each.
        let length = self.file.metadata()?.len();
        match rustix::fs::fallocate(&old, FallocateFlags::KEEP_SIZE, 0, length)
            .map_err(io::Error::from)
        {
            Err(error) if is_trouble(&error) => return Err(error),
            _ => {}
        }
        self.file.rewind()?;
        io::copy(&mut self.file, &mut old)?;
        old.set_len(length)?;
        old.sync_data()?;
        Ok(Committed::default())
    }
}

/// The disk is full or failing, so a write in place could stop halfway.
fn is_trouble(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    ) || Errno::from_io_error(error) == Some(Errno::IO)
}

fn handle(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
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
    for name in names[..length]
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty() && !name.starts_with(b"security."))
    {
        value.resize(64 * 1024, 0);
        let length = rustix::fs::fgetxattr(old, name, &mut value[..])?;
        rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
