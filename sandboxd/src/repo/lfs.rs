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

use super::failed;
use crate::files::copy_hashed;

/// Puts content in the store of a git folder.
pub(super) fn store(git_folder: &Path, content: impl Read) -> io::Result<Pointer> {
    let scratch = git_folder.join("lfs/tmp");
    fs::create_dir_all(&scratch)?;
    let mut draft = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(scratch)?;
    let pointer = Pointer {
        oid: copy_hashed(content, &mut draft)?,
        size: draft.as_file().metadata()?.len(),
    };
    let path = object_path(git_folder, &pointer.oid).ok_or(io::ErrorKind::InvalidData)?;
    fs::create_dir_all(path.parent().unwrap_or(git_folder))?;
    draft.persist(path)?;
    Ok(pointer)
}

/// It takes the place of an installed `git-lfs`, which would try to reach the remote.
pub(super) fn install_filter(repository: &Repository) -> Result<(), git2::Error> {
    let (mut config, daemon) = (repository.config()?, env::current_exe().unwrap_or_default());
    config.set_str(
        "filter.lfs.process",
        &format!(
            "'{}' lfs-filter",
            daemon.to_string_lossy().replace('\'', r"'\''")
        ),
    )?;
    config.set_bool("filter.lfs.required", true)
}

pub(super) fn is_tracked(repository: &Repository, path: &Path) -> bool {
    repository.get_attr(path, "filter", AttrCheckFlags::FILE_THEN_INDEX) == Ok(Some("lfs"))
}

/// Replaces the pointers that were checked out, and tells the index that the files are still what it holds.
pub(super) fn put_in_work_tree(repository: &Repository, objects: &[LfsObject]) -> Result<()> {
    let (mut index, top) = (
        repository.index().map_err(failed)?,
        repository.workdir().unwrap_or(repository.path()),
    );
    for (object, path) in objects.iter().flat_map(|object| {
        object
            .paths
            .iter()
            .map(move |path| (object, Path::new(OsStr::from_bytes(path))))
    }) {
        let Some(entry) = index
            .get_path(path, 0)
            .filter(|_| is_tracked(repository, path))
        else {
            continue;
        };
        let fill = || {
            let mut file = File::options()
                .write(true)
                .truncate(true)
                .open(top.join(path))?;
            io::copy(
                &mut File::open(
                    object_path(repository.commondir(), &object.oid).unwrap_or_default(),
                )?,
                &mut file,
            )?;
            file.metadata()
        };
        let now =
            fill().map_err(|error| Failure::io(format_args!("write {}", path.display()), error))?;
        let (ctime, mtime) = (
            IndexTime::new(now.ctime() as i32, now.ctime_nsec() as u32),
            IndexTime::new(now.mtime() as i32, now.mtime_nsec() as u32),
        );
        index
            .add(&IndexEntry {
                ctime,
                mtime,
                file_size: now.len() as u32,
                ..entry
            })
            .map_err(failed)?;
    }
    if objects.is_empty() {
        Ok(())
    } else {
        index.write().map_err(failed)
    }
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
    let (time, path, mode) = (
        IndexTime::new(0, 0),
        path.as_os_str().as_bytes().to_vec(),
        mode.into(),
    );
    let entry = IndexEntry {
        ctime: time,
        mtime: time,
        dev: 0,
        ino: 0,
        mode,
        uid: 0,
        gid: 0,
        file_size: 0,
        id: Oid::ZERO_SHA1,
        flags: 0,
        flags_extended: 0,
        path,
    };
    index.add_frombuffer(
        &entry,
        &pointer.map_err(|error| git2::Error::from_str(&error.to_string()))?,
    )
}

/// What git is to hold of a file. An empty file, and one that is a pointer already, stay as they are.
fn clean(
    mut content: impl Read,
    keep: impl FnOnce(&mut dyn Read) -> io::Result<Pointer>,
) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    content
        .by_ref()
        .take(Pointer::MAX_BYTES as u64)
        .read_to_end(&mut start)?;
    if start.is_empty() || Pointer::parse(&start).is_some() {
        return Ok(start);
    }
    Ok(keep(&mut start.as_slice().chain(content))?
        .to_string()
        .into_bytes())
}

/// `sandboxd lfs-filter`: git's long-running filter protocol, on standard input and output.
pub(crate) fn filter() -> Result<()> {
    super::configure(&env::home_dir().unwrap_or_default());
    let repository = Repository::open_from_env().map_err(failed)?;
    serve(
        repository.commondir(),
        &mut io::stdin().lock(),
        &mut BufWriter::new(io::stdout().lock()),
    )
    .map_err(|error| Failure::io("filter for git", error))
}

fn serve(git_folder: &Path, git: &mut impl Read, answers: &mut impl Write) -> io::Result<()> {
    let mut section = |lines: &[&str], content: Option<&mut dyn Read>| {
        lines.iter().try_for_each(|line| {
            answers.write_all(&packets::frame(format!("{line}\n").as_bytes()))
        })?;
        answers.write_all(packets::FLUSH)?;
        if let Some(content) = content {
            let mut buffer = vec![0; packets::MAX_DATA];
            while let length @ 1.. = content.read(&mut buffer)? {
                answers.write_all(&packets::frame(&buffer[..length]))?;
            }
            // The end of the content, and then no change of status.
            answers.write_all(&packets::FLUSH.repeat(2))?;
        }
        answers.flush()
    };
    for greeting in [
        &["git-filter-server", "version=2"][..],
        &["capability=clean", "capability=smudge"],
    ] {
        io::copy(&mut Section::of(git), &mut io::sink())?;
        section(greeting, None)?;
    }
    loop {
        let mut request = Vec::new();
        match Section::of(git).read_to_end(&mut request) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            other => other?,
        };
        // Git sends all of a file before it reads any answer. What it stored in place of a pointer passes through the store.
        let stored = clean(Section::of(git), |content| store(git_folder, content))?;
        let object = Pointer::parse(&stored).filter(|_| request.starts_with(b"command=smudge"));
        let content = object
            .as_ref()
            .and_then(|pointer| File::open(object_path(git_folder, &pointer.oid)?).ok());
        if object.is_some() && content.is_none() {
            let request = String::from_utf8_lossy(&request);
            let path = request
                .lines()
                .find_map(|line| line.strip_prefix("pathname="))
                .unwrap_or_default();
            eprintln!(
                "{path} is only an LFS pointer. Use git_fetch with this ref, then delete the file and check it out again."
            );
        }
        match content {
            Some(mut content) => section(&["status=success"], Some(&mut content))?,
            None => section(&["status=success"], Some(&mut stored.as_slice()))?,
        }
    }
}

/// The data of the packets up to the next flush.
struct Section<'a, R> {
    input: &'a mut R,
    /// How much of the current packet is unread. `None` after the flush.
    left: Option<usize>,
}

impl<'a, R: Read> Section<'a, R> {
    fn of(input: &'a mut R) -> Self {
        Self {
            input,
            left: Some(0),
        }
    }
}

impl<R: Read> Read for Section<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == Some(0) {
            let mut header = [0; 4];
            self.input.read_exact(&mut header)?;
            self.left = packets::length(header)?;
        }
        let Some(left) = self.left else { return Ok(0) };
        let length = left.min(buffer.len());
        self.input.read_exact(&mut buffer[..length])?;
        self.left = Some(left - length);
        Ok(length)
    }
}
