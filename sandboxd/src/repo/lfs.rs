//! Git LFS without `git-lfs`: the store of objects, and the filter that lets the image's git use it.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
};

use git2::{AttrCheckFlags, FileMode, Index, IndexEntry, IndexTime, Oid, Repository};
use sandboxd_proto::{
    Failure, Result,
    daemon::LfsObject,
    lfs::{Pointer, object_path},
    packets,
};

use super::git_error;
use crate::files::copy_hashed;

/// Puts content in the store of a git directory.
pub(super) fn store(git_dir: &Path, content: impl Read) -> io::Result<Pointer> {
    let scratch = git_dir.join("lfs/tmp");
    fs::create_dir_all(&scratch)?;
    let mut temporary = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(scratch)?;
    let pointer = Pointer {
        oid: copy_hashed(content, &mut temporary)?,
        size: temporary.as_file().metadata()?.len(),
    };
    let path = object_path(git_dir, &pointer.oid).ok_or(io::ErrorKind::InvalidData)?;
    fs::create_dir_all(path.parent().unwrap_or(git_dir))?;
    temporary.persist(path)?;
    Ok(pointer)
}

/// Configures the daemon as the LFS filter. It overrides an installed `git-lfs`, which would try to reach the remote.
pub(super) fn install_filter(repository: &Repository) -> Result<(), git2::Error> {
    let mut config = repository.config()?;
    let daemon = env::current_exe().unwrap_or_default();
    let quoted = daemon.to_string_lossy().replace('\'', r"'\''");
    config.set_str("filter.lfs.process", &format!("'{quoted}' lfs-filter"))?;
    config.set_bool("filter.lfs.required", true)
}

pub(super) fn is_tracked(repository: &Repository, path: &Path) -> bool {
    repository.get_attr(path, "filter", AttrCheckFlags::FILE_THEN_INDEX) == Ok(Some("lfs"))
}

/// Replaces checked-out pointers with their content, and updates the index so that git sees the files as unchanged.
pub(super) fn replace_pointers(repository: &Repository, objects: &[LfsObject]) -> Result<()> {
    let mut index = repository.index().map_err(git_error)?;
    if objects.is_empty() {
        return Ok(());
    }
    for object in objects {
        for path in &object.paths {
            let path = Path::new(OsStr::from_bytes(path));
            let Some(entry) = index.get_path(path, 0) else {
                continue;
            };
            if !is_tracked(repository, path) {
                continue;
            }
            let metadata = write_object(repository, &object.oid, path)
                .map_err(|error| Failure::io(format_args!("write {}", path.display()), error))?;
            let entry = IndexEntry {
                ctime: IndexTime::new(metadata.ctime() as i32, metadata.ctime_nsec() as u32),
                mtime: IndexTime::new(metadata.mtime() as i32, metadata.mtime_nsec() as u32),
                file_size: metadata.len() as u32,
                ..entry
            };
            index.add(&entry).map_err(git_error)?;
        }
    }
    index.write().map_err(git_error)
}

/// Overwrites the work tree's file at `path` with a stored object. Returns the file's new metadata.
fn write_object(repository: &Repository, oid: &str, path: &Path) -> io::Result<fs::Metadata> {
    let top = repository.workdir().unwrap_or(repository.path());
    let mut file = File::options()
        .write(true)
        .truncate(true)
        .open(top.join(path))?;
    let mut object = File::open(object_path(repository.commondir(), oid).unwrap_or_default())?;
    io::copy(&mut object, &mut file)?;
    file.metadata()
}

/// Adds a file to `index` as the filter would: as its pointer.
pub(super) fn add_pointer(
    repository: &Repository,
    index: &mut Index,
    path: &Path,
    mode: FileMode,
) -> Result<(), git2::Error> {
    let hash = |content: &mut dyn Read| {
        let mut counted = content.take(u64::MAX);
        Ok(Pointer {
            oid: copy_hashed(&mut counted, &mut io::sink())?,
            size: u64::MAX - counted.limit(),
        })
    };
    let pointer = File::open(repository.workdir().unwrap_or(path).join(path))
        .and_then(|file| clean(file, hash));
    let time = IndexTime::new(0, 0);
    let entry = IndexEntry {
        ctime: time,
        mtime: time,
        dev: 0,
        ino: 0,
        mode: mode.into(),
        uid: 0,
        gid: 0,
        file_size: 0,
        id: Oid::ZERO_SHA1,
        flags: 0,
        flags_extended: 0,
        path: path.as_os_str().as_bytes().to_vec(),
    };
    index.add_frombuffer(
        &entry,
        &pointer.map_err(|error| git2::Error::from_str(&error.to_string()))?,
    )
}

/// Git's `clean` step: returns the pointer to store for a file. An empty file or a pointer is returned unchanged.
fn clean(
    mut content: impl Read,
    store_content: impl FnOnce(&mut dyn Read) -> io::Result<Pointer>,
) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    content
        .by_ref()
        .take(Pointer::MAX_BYTES as u64)
        .read_to_end(&mut start)?;
    if start.is_empty() || Pointer::parse(&start).is_some() {
        return Ok(start);
    }
    Ok(store_content(&mut start.as_slice().chain(content))?
        .to_string()
        .into_bytes())
}

/// `sandboxd lfs-filter`: git's long-running filter protocol, on standard input and output.
pub(crate) fn filter() -> Result<()> {
    super::configure(&env::home_dir().unwrap_or_default());
    let repository = Repository::open_from_env().map_err(git_error)?;
    serve(
        repository.commondir(),
        &mut io::stdin().lock(),
        &mut BufWriter::new(io::stdout().lock()),
    )
    .map_err(|error| Failure::io("filter for git", error))
}

fn serve(git_dir: &Path, git: &mut impl Read, output: &mut impl Write) -> io::Result<()> {
    // Git sends its version and then its capabilities, and waits for ours after each.
    for handshake in [
        ["git-filter-server", "version=2"],
        ["capability=clean", "capability=smudge"],
    ] {
        io::copy(&mut SectionReader::new(git), &mut io::sink())?;
        write_lines(output, &handshake)?;
        output.flush()?;
    }
    loop {
        let mut request = Vec::new();
        match SectionReader::new(git).read_to_end(&mut request) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            other => other?,
        };
        // Git sends the whole file before it reads a reply. Content that git holds instead of a pointer is stored too.
        let cleaned = clean(SectionReader::new(git), |content| store(git_dir, content))?;
        if request.starts_with(b"command=smudge")
            && let Some(pointer) = Pointer::parse(&cleaned)
        {
            if let Some(path) = object_path(git_dir, &pointer.oid)
                && let Ok(object) = File::open(path)
            {
                write_success(output, object)?;
                continue;
            }
            warn_of_missing_object(&request);
        }
        write_success(output, cleaned.as_slice())?;
    }
}

fn warn_of_missing_object(request: &[u8]) {
    let request = String::from_utf8_lossy(request);
    let path = request
        .lines()
        .find_map(|line| line.strip_prefix("pathname="))
        .unwrap_or_default();
    eprintln!(
        "{path} is only an LFS pointer. Use git_fetch with this ref, then delete the file and check it out again."
    );
}

/// Writes one packet for each line, and then a flush packet.
fn write_lines(output: &mut impl Write, lines: &[&str]) -> io::Result<()> {
    for line in lines {
        output.write_all(&packets::frame(format!("{line}\n").as_bytes()))?;
    }
    output.write_all(packets::FLUSH)
}

fn write_success(output: &mut impl Write, mut content: impl Read) -> io::Result<()> {
    write_lines(output, &["status=success"])?;
    let mut buffer = vec![0; packets::MAX_DATA];
    while let length @ 1.. = content.read(&mut buffer)? {
        output.write_all(&packets::frame(&buffer[..length]))?;
    }
    // The first flush packet ends the content, and the second says that the status is unchanged.
    output.write_all(&packets::FLUSH.repeat(2))?;
    output.flush()
}

/// Reads the data of the packets up to the next flush packet.
struct SectionReader<'a, R> {
    input: &'a mut R,
    /// How much of the current packet is unread. `None` after the flush.
    remaining: Option<usize>,
}

impl<'a, R: Read> SectionReader<'a, R> {
    fn new(input: &'a mut R) -> Self {
        Self {
            input,
            remaining: Some(0),
        }
    }
}

impl<R: Read> Read for SectionReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.remaining == Some(0) {
            let mut header = [0; 4];
            self.input.read_exact(&mut header)?;
            self.remaining = packets::length(header)?;
        }
        let Some(remaining) = self.remaining else {
            return Ok(0);
        };
        let length = remaining.min(buffer.len());
        self.input.read_exact(&mut buffer[..length])?;
        self.remaining = Some(remaining - length);
        Ok(length)
    }
}
