//! The jobs of an image build: `COPY`, `ADD` and `WORKDIR`, and storing the context that they read.
//!
//! A job that writes first makes its target the root of the process. So the links in an image resolve inside the image, and no
//! name in an archive can lead out of it.

mod extract;
mod source;
mod target;

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::process::{Resource, getrlimit, setrlimit};
use sandboxd_proto::{
    Reason, Result,
    daemon::{CopyFiles, Ids, LayerReport, SourceFiles, UserMapping},
};
use sha2::{Digest, Sha256};

use self::{
    source::{Content, Entry, Source},
    target::{Attributes, Target},
};
use super::{files::copy_extended_attributes, files_of, mounted};
use crate::{files::resolve::resolve, jail::Step, users::User};

/// A tar reader keeps an entry's name in memory however long it is, and `/etc/passwd` is read whole.
const MAX_MEMORY: u64 = 1 << 30;

pub(super) fn extract_context(layer: &str, archive: File) -> Result<()> {
    limit_memory()?;
    mounted::change_root(&files_of(layer)).step("open the context's layer")?;
    // The files of a context belong to root.
    let mut target = Target::new(false, None, None);
    let mut archive = BufReader::new(archive);
    extract::extract(&mut archive, "/".as_ref(), &mut target).step("store the context")?;
    io::copy(&mut archive, &mut io::sink()).step("store the context")?;
    target.finish().step("store the context").map(drop)
}

pub(super) fn hash_files(request: &SourceFiles) -> Result<LayerReport> {
    let source = Source::mount(request)?;
    let mut hasher = Sha256::new();
    for path in &source.paths {
        let mut add =
            |below: &Path, entry: &Entry| hash_entry(&mut hasher, &path.join(below), entry);
        let entry = source.open(path)?;
        add("".as_ref(), &entry)
            .and_then(|()| entry.walk("".as_ref(), &mut add))
            .step(format_args!("read {}", path.display()))?;
    }
    Ok(LayerReport {
        content_hash: hex::encode(hasher.finalize()),
        ..Default::default()
    })
}

fn hash_entry(hasher: &mut Sha256, path: &Path, entry: &Entry) -> io::Result<()> {
    let stat = &entry.stat;
    hasher.update(path.as_os_str().as_bytes());
    hasher.update(format!(
        "\0{} {} {}\0",
        stat.st_mode, stat.st_uid, stat.st_gid
    ));
    match &entry.content {
        Content::File(file) => {
            target::check_size(stat.st_size as u64)?;
            hasher.update(stat.st_size.to_le_bytes());
            let mut reader = BufReader::with_capacity(64 << 10, file);
            loop {
                let chunk = reader.fill_buf()?;
                if chunk.is_empty() {
                    break;
                }
                hasher.update(chunk);
                let length = chunk.len();
                reader.consume(length);
            }
        }
        Content::Link(destination) => {
            hasher.update(destination.as_os_str().as_bytes());
            hasher.update([0]);
        }
        Content::Directory(_) | Content::Pipe => {}
    }
    Ok(())
}

/// The report counts the entries that were written.
pub(super) fn copy_files(request: &CopyFiles, users: &UserMapping) -> Result<LayerReport> {
    limit_memory()?;
    let source = request.source.as_ref().map(Source::mount).transpose()?;
    mounted::enter(&request.target.clone().unwrap_or_default(), None).step("mount the image")?;
    let owner = find_owner(&request.owner)?;
    let paths = source.as_ref().map_or(&[][..], |source| &source.paths);
    let destination = Path::new(&request.destination);
    let copy_error = format!("write {}", request.destination);
    let mut copier = Copier {
        request,
        destination: resolve(destination).step(&copy_error)?,
        has_several_sources: paths.len() + request.heredocs.len() > 1,
        target: Target::new(users.others > 0, owner, request.mode),
        first_names: HashMap::new(),
    };

    if request.source.is_none() && request.destination.ends_with('/') {
        copier
            .target
            .create_directories(destination)
            .step(&copy_error)?;
    }
    if let Some(source) = &source {
        for path in paths {
            let action = format_args!("copy {} to {}", path.display(), request.destination);
            copier.copy(path, &source.open(path)?).step(action)?;
        }
    }
    for (name, content) in &request.heredocs {
        copier.write_heredoc(name, content).step(&copy_error)?;
    }
    copier.target.finish().step(&copy_error)
}

/// Reads `--chown`. A number with no group stands for the group too.
fn find_owner(spec: &str) -> Result<Option<Ids>> {
    if spec.is_empty() {
        return Ok(None);
    }
    let user = User::find(spec).map_err(|_| {
        Reason::InvalidInput
            .because(format!("the image has no user or group {spec:?}"))
            .hint("create it in an earlier step, or give a number")
    })?;
    Ok(Some(Ids {
        uid: user.uid,
        gid: spec.parse().unwrap_or(user.gid),
    }))
}

fn limit_memory() -> Result<()> {
    let mut limit = getrlimit(Resource::Data);
    limit.current = Some(limit.current.unwrap_or(MAX_MEMORY).min(MAX_MEMORY));
    setrlimit(Resource::Data, limit).step("limit memory")
}

struct Copier<'a> {
    request: &'a CopyFiles,
    /// The request's destination, with its links resolved.
    destination: PathBuf,
    has_several_sources: bool,
    target: Target,
    /// The first copy of each file that has several names, by its device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl Copier<'_> {
    /// Copies a file, or the content of a directory or an archive.
    fn copy(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let destination = self.destination.clone();
        self.first_names.clear();
        if let Content::Directory(_) = entry.content {
            self.target.create_directories(&destination)?;
            let mut copy_entry =
                |below: &Path, entry: &Entry| self.copy_entry(&destination.join(below), entry);
            return entry.walk("".as_ref(), &mut copy_entry);
        }
        if self.request.extract_archives
            && let Content::File(file) = &entry.content
            && let Some(archive) = extract::open_archive(file)?
        {
            self.target.create_directories(&destination)?;
            return extract::extract(archive, &destination, &mut self.target);
        }
        let copy = self.place_file(path)?;
        self.copy_entry(&copy, entry)
    }

    fn write_heredoc(&mut self, name: &str, content: &str) -> io::Result<()> {
        let path = self.place_file(name.as_ref())?;
        let attributes = Attributes {
            owner: Ids::default(),
            mode: 0o644,
            modified: None,
        };
        self.target
            .file(&path, content.len() as u64, attributes, |mut file| {
                file.write_all(content.as_bytes())
            })
    }

    /// Returns the path for the copy of a single file, and creates its directory.
    fn place_file(&mut self, source: &Path) -> io::Result<PathBuf> {
        let mut path = self.destination.clone();
        if self.request.destination.ends_with('/') || path.is_dir() {
            path.push(source.file_name().unwrap_or_default());
        } else if self.has_several_sources {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "with several sources, the destination must be a directory and end with /",
            ));
        }
        self.target
            .create_directories(path.parent().unwrap_or(&path))?;
        Ok(path)
    }

    fn copy_entry(&mut self, path: &Path, entry: &Entry) -> io::Result<()> {
        let stat = &entry.stat;
        let attributes = Attributes::of(stat);
        let from = match &entry.content {
            Content::Directory(_) => return self.target.directory(path, attributes),
            Content::Link(destination) => {
                return self.target.symlink(path, destination, attributes);
            }
            Content::Pipe => return self.target.pipe(path, attributes),
            Content::File(file) => file,
        };
        if stat.st_nlink > 1 {
            let first = self
                .first_names
                .entry((stat.st_dev, stat.st_ino))
                .or_insert(path.into());
            if first != path {
                return self.target.hard_link(path, first);
            }
        }
        let size = stat.st_size as u64;
        self.target.file(path, size, attributes, |to| {
            sandboxd_archive::copy_content(from, size, to, |_| Ok(()))?;
            Ok(copy_extended_attributes(from, to)?)
        })
    }
}
