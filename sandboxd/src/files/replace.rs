//! Replaces a file's content atomically, under a lock, keeping its mode and owner. Every write and edit goes through here.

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

use nix::unistd::{Uid, setfsuid};
use rustix::{
    fs::{Access, AtFlags, CWD, FallocateFlags, Mode, OFlags, XattrFlags},
    io::Errno,
};
use sandboxd_proto::{
    Detail, Reason, Result,
    daemon::{Target, WriteResponse},
    transport::CHUNK,
};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::{acting_user::ActingUser, io_failure, open, require_regular, resolve::resolve};
use crate::{lock, setup::DaemonContext};

const TEMP_PREFIX: &str = ".sandboxd-";
/// The kernel's limit on the list of a file's extended attributes, and on the value of each.
const MAX_XATTR_BYTES: usize = 64 * 1024;

static LOCKED_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
static PATH_UNLOCKED: Condvar = Condvar::new();

/// An exclusive lock on one resolved path.
pub(crate) struct PathLock(PathBuf);

impl PathLock {
    pub(crate) fn acquire(path: &Path) -> Self {
        PATH_UNLOCKED
            .wait_while(lock(&LOCKED_PATHS), |locked| locked.contains(path))
            .unwrap_or_else(PoisonError::into_inner)
            .insert(path.to_owned());
        Self(path.to_owned())
    }
}

impl Drop for PathLock {
    fn drop(&mut self) {
        lock(&LOCKED_PATHS).remove(&self.0);
        PATH_UNLOCKED.notify_all();
    }
}

/// The resolved path of a target.
pub(crate) fn locate(target: &Target, context: &DaemonContext) -> Result<PathBuf> {
    if !target.user.is_empty() {
        return Err(Reason::InvalidInput.because("this call cannot act as another user"));
    }
    locate_as(target, &ActingUser::find("", context)?)
}

pub(super) fn locate_as(target: &Target, user: &ActingUser<'_>) -> Result<PathBuf> {
    if target.path.ends_with('/') {
        return Err(Reason::InvalidInput
            .because(format!("{} names a directory", target.path))
            .hint("name a file in it")
            .detail(Detail::File(libc::EISDIR)));
    }
    let given = user.absolute(&target.path);
    let path = resolve(&given).map_err(io_failure("find", &given))?;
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
    let actual = actual()?;
    if actual.eq_ignore_ascii_case(expected) {
        return Ok(());
    }
    let change = if actual.is_empty() {
        "does not exist".to_owned()
    } else {
        format!("has changed: its sha256 is now {actual}")
    };
    Err(Reason::StaleFile
        .because(format!("{} {change}", target.path))
        .hint("read it again, and work from what it holds now"))
}

/// Writes all of `content` to a target.
pub(super) fn write(
    target: &Target,
    content: impl Read,
    user: &ActingUser<'_>,
) -> Result<WriteResponse> {
    let path = locate_as(target, user)?;
    let mut draft = Draft::beside(&path)?;
    let sha256 = copy_hashed(content, &mut draft.file).map_err(io_failure("write", &path))?;
    let locked = PathLock::acquire(&path);
    check_hash(target, || match open(&path) {
        Err(failure) if failure.reason == Reason::NotFound => Ok(String::new()),
        file => copy_hashed(file?, &mut io::sink()).map_err(io_failure("read", &path)),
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

/// Copies all of `from` to `to`, and returns its SHA-256 in hex.
pub(crate) fn copy_hashed(mut from: impl Read, to: &mut impl Write) -> io::Result<String> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; CHUNK];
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
    /// `None` where the file system supports `O_TMPFILE`, so that a killed daemon leaves no partial file behind.
    name: Option<TempPath>,
    /// Whether a commit waits until the content is on the disk.
    syncs: bool,
}

impl Draft {
    /// Creates an empty draft for `path`, in the nearest directory above it that exists.
    pub(crate) fn beside(path: &Path) -> Result<Self> {
        let existing = fs::metadata(path).ok();
        if let Some(metadata) = &existing {
            require_regular(path, metadata)?;
        }
        let directory = path
            .ancestors()
            .skip(1)
            .find(|directory| directory.exists())
            .unwrap_or(path);
        if existing.is_none() {
            return Self::create_in(directory, 0o666).map_err(io_failure("write", path));
        }
        // A file may be writable in a directory that is not.
        Self::create_in(directory, 0o600)
            .or_else(|error| Self::create_in(Path::new("/tmp"), 0o600).map_err(|_| error))
            .map_err(io_failure("write", path))
    }

    fn create_in(directory: &Path, mode: u32) -> io::Result<Self> {
        let unnamed = rustix::fs::open(
            directory,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::from(mode),
        );
        // An unnamed file can only be linked through /proc.
        if let Ok(file) = unnamed.map(File::from)
            && proc_fd_path(&file).exists()
        {
            return Ok(Self {
                file,
                name: None,
                syncs: true,
            });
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
            .prefix(TEMP_PREFIX)
            .make_in(directory, create)?
            .into_parts();
        Ok(Self {
            file,
            name: Some(name),
            syncs: true,
        })
    }

    /// Leaves it to the kernel when the content reaches the disk, as an upload does.
    pub(super) fn without_sync(self) -> Self {
        Self {
            syncs: false,
            ..self
        }
    }

    fn sync(&self, file: &File) -> io::Result<()> {
        if self.syncs { file.sync_data() } else { Ok(()) }
    }

    /// Puts the draft in place at the locked path.
    pub(crate) fn commit(self, locked: &PathLock) -> Result<Committed> {
        let path = &locked.0;
        self.install(path).map_err(io_failure("write", path))
    }

    fn move_to(&mut self, path: &Path, is_new: bool) -> io::Result<()> {
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(
                CWD,
                proc_fd_path(&self.file),
                CWD,
                name,
                AtFlags::SYMLINK_FOLLOW,
            )?)
        };
        let name = match self.name.take() {
            Some(name) => name,
            None if is_new && link(path).is_ok() => return Ok(()),
            None => tempfile::Builder::new()
                .prefix(TEMP_PREFIX)
                .make_in(path.parent().unwrap_or(path), link)?
                .into_temp_path(),
        };
        Ok(name.persist(path)?)
    }

    fn install(mut self, path: &Path) -> io::Result<Committed> {
        // Renaming would bypass a file's own permissions, so they are checked first.
        match require_writable(path) {
            Err(Errno::NOENT) => {
                fs::create_dir_all(path.parent().unwrap_or(path))?;
                self.sync(&self.file)?;
                self.move_to(path, true)?;
                return Ok(Committed {
                    created: true,
                    split_links: 0,
                });
            }
            outcome => outcome?,
        }
        let metadata = fs::metadata(path)?;
        match self.replace_atomically(path, &metadata) {
            Ok(()) => Ok(Committed {
                created: false,
                split_links: metadata.nlink().saturating_sub(1),
            }),
            Err(error) if is_disk_failure(&error) => Err(error),
            // A new file cannot replace one that has another owner, or that is a mount point.
            Err(_) => {
                self.overwrite(path)?;
                Ok(Committed::default())
            }
        }
    }

    fn replace_atomically(&mut self, path: &Path, metadata: &Metadata) -> io::Result<()> {
        copy_attributes(path, metadata, &self.file)?;
        self.sync(&self.file)?;
        self.move_to(path, false)
    }

    /// Copies the draft into the file at `path`. Space is allocated first, so that a full disk does not leave half of each content.
    fn overwrite(&mut self, path: &Path) -> io::Result<()> {
        let mut old = open_for_writing(path)?;
        let length = self.file.metadata()?.len();
        let allocated = rustix::fs::fallocate(&old, FallocateFlags::KEEP_SIZE, 0, length);
        if let Err(error) = allocated.map_err(io::Error::from)
            && is_disk_failure(&error)
        {
            return Err(error);
        }
        self.file.rewind()?;
        io::copy(&mut self.file, &mut old)?;
        old.set_len(length)?;
        self.sync(&old)
    }
}

/// `access` is preferred because a mount's guard does not intercept it. But it goes by the real user, and a root daemon may
/// make its file calls as another.
fn require_writable(path: &Path) -> Result<(), Errno> {
    // An invalid ID changes nothing, and so only returns the current one.
    let file_user = setfsuid(Uid::from_raw(u32::MAX));
    if file_user != Uid::current() {
        match open_for_writing(path) {
            // A running program cannot be written to, but can be replaced.
            Ok(_) | Err(Errno::TXTBSY) => Ok(()),
            Err(errno) => Err(errno),
        }
    } else {
        rustix::fs::access(path, Access::WRITE_OK)
    }
}

fn open_for_writing(path: &Path) -> Result<File, Errno> {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).map(File::from)
}

/// Whether the disk is full or failing, so a write in place could stop halfway.
fn is_disk_failure(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    ) || Errno::from_io_error(error) == Some(Errno::IO)
}

fn proc_fd_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn copy_attributes(old: &Path, metadata: &Metadata, new: &File) -> io::Result<()> {
    let own = new.metadata()?;
    if (own.uid(), own.gid()) != (metadata.uid(), metadata.gid()) {
        std::os::unix::fs::fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    }
    new.set_permissions(metadata.permissions())?;
    let mut names = vec![0_u8; MAX_XATTR_BYTES];
    let mut value = Vec::new();
    let length = rustix::fs::listxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..length].split(|byte| *byte == 0) {
        // The kernel gives a new file its own security label.
        if name.is_empty() || name.starts_with(b"security.") {
            continue;
        }
        value.resize(MAX_XATTR_BYTES, 0);
        let length = rustix::fs::getxattr(old, name, &mut value[..])?;
        rustix::fs::fsetxattr(new, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
