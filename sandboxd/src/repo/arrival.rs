//! Finds the repositories that came with an image or an upload, and sets their [`mark`].
//!
//! A repository that cannot be marked fails neither the sandbox nor the upload. A patch of it is refused instead.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::OsStr,
    fs::{self, File},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use git2::{Index, Oid, Repository};
use rustix::fs::{MemfdFlags, memfd_create};
use sandboxd_proto::daemon::{MarkAllRequest, MarkAllResponse, MarkedRepository, Patch};

use super::{base, configure, mark, open, worktree};
use crate::setup::DaemonContext;

/// How many directories one search reads. It takes the shallow ones first.
const MAX_DIRS: usize = 5000;

/// Marks the repositories in the workspace and the working directory.
pub(super) fn mark_all(context: &DaemonContext, request: MarkAllRequest) -> MarkAllResponse {
    if let Some(original) = &request.original {
        for repository in find_all(context).iter().filter_map(|top| open(top).ok()) {
            let _ = mark_as_in_original(&repository, original, context);
        }
        return MarkAllResponse::default();
    }
    let mut repositories = match request.earlier {
        Some(earlier) => earlier.repositories,
        None => Vec::from_iter(find_all(context).into_iter().map(|top| MarkedRepository {
            top: top.into_os_string().into_vec().into(),
            tree: String::new(),
        })),
    };
    for marked in &mut repositories {
        if let Ok(repository) = open(OsStr::from_bytes(&marked.top).as_ref())
            && let Ok(tree) = mark::set_to_work_tree(&repository, marked.tree.parse().ok(), context)
        {
            marked.tree = tree.to_string();
        }
    }
    MarkAllResponse { repositories }
}

pub(super) fn find_all(context: &DaemonContext) -> Vec<PathBuf> {
    let mut tops = repositories_in(&context.workspace);
    if !context.workdir.starts_with(&context.workspace) {
        tops.extend(repositories_in(&context.workdir));
    }
    tops
}

/// The work that was done before the copy stays in the patch. Where the original's start is not known, no mark is set.
fn mark_as_in_original(
    repository: &Repository,
    original: &Patch,
    context: &DaemonContext,
) -> Result<(), git2::Error> {
    let start = match base::choose(repository, original, context) {
        Ok(Some(tree)) => tree.id(),
        Ok(None) => repository.treebuilder(None)?.write()?,
        Err(_) => return Ok(()),
    };
    if mark::find(repository, context) == Some(start) && !original.from_head {
        return Ok(());
    }
    mark::set(repository, start)
}

/// Marks the repositories that one upload brings. Files that are uploaded into a repository without its `.git` are
/// changes like any other.
pub(crate) struct Upload<'a> {
    context: &'a DaemonContext,
    /// The file or directory that the upload becomes, or is merged into.
    target: PathBuf,
    /// Every file that the upload writes has this change time or a later one.
    started: (i64, i64),
}

/// A repository that was there before an upload.
struct Earlier {
    head_inode: Option<u64>,
    mark: Option<Oid>,
}

impl<'a> Upload<'a> {
    /// Call it before any file is unpacked. `name` and `destination` are those of `Staged::unpack`.
    pub(crate) fn begin(name: &str, destination: &Path, context: &'a DaemonContext) -> Self {
        let takes_item = destination.is_dir() || destination.as_os_str().as_bytes().ends_with(b"/");
        let mut target = if takes_item {
            destination.join(name)
        } else {
            destination.to_owned()
        };
        if target.ends_with(".git") {
            target.pop();
        }
        Self {
            context,
            target,
            started: file_time_now().unwrap_or_default(),
        }
    }

    /// Runs `commit`, which moves the files into place, and marks each repository whose `.git` it brought.
    pub(crate) fn finish<T, E>(self, commit: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mut before = BTreeMap::new();
        for top in repositories_in(&self.target) {
            let mark = self
                .open(&top)
                .and_then(|repository| mark::find(&repository, self.context));
            before.insert(
                top.clone(),
                Earlier {
                    head_inode: head_inode(&top),
                    mark,
                },
            );
        }
        let committed = commit()?;
        for top in repositories_in(&self.target) {
            let earlier = before.get(&top);
            if earlier.is_some_and(|earlier| earlier.head_inode == head_inode(&top)) {
                continue;
            }
            let Some(repository) = self.open(&top) else {
                continue;
            };
            let _ = match earlier.and_then(|earlier| earlier.mark) {
                // The upload is this sandbox's own copy coming back, so the work in it has not been applied anywhere.
                Some(earlier_mark)
                    if mark::arrived_since(&repository, self.started) == Some(earlier_mark) =>
                {
                    Ok(())
                }
                Some(earlier_mark) => self.advance_mark(&repository, &top, earlier_mark),
                None => mark::set_to_work_tree(&repository, None, self.context).map(drop),
            };
        }
        Ok(committed)
    }

    fn open(&self, top: &Path) -> Option<Repository> {
        configure(&self.context.absolute("~"));
        open(top).ok()
    }

    /// For a repository that was uploaded over its earlier copy. Changes that were made in the sandbox, and that the
    /// upload did not overwrite, stay out of the mark and so in the patch.
    fn advance_mark(
        &self,
        repository: &Repository,
        top: &Path,
        earlier_mark: Oid,
    ) -> Result<(), git2::Error> {
        mark::set(repository, earlier_mark)?;
        let earlier_tree = repository.find_tree(earlier_mark)?;
        let current_tree =
            repository.find_tree(worktree::snapshot(repository, Some(&earlier_tree))?.tree)?;
        let mut earlier = Index::new()?;
        earlier.read_tree(&earlier_tree)?;
        let mut advanced = Index::new()?;
        advanced.read_tree(&current_tree)?;
        for entry in Vec::from_iter(advanced.iter()) {
            let path = worktree::path_of(&entry);
            let Ok(metadata) = top.join(path).symlink_metadata() else {
                continue;
            };
            if metadata.is_dir() || (metadata.ctime(), metadata.ctime_nsec()) >= self.started {
                continue;
            }
            match earlier.get_path(path, 0) {
                Some(earlier_entry) => advanced.add(&earlier_entry)?,
                None => advanced.remove_path(path)?,
            }
        }
        mark::set(repository, advanced.write_tree_to(repository)?)
    }
}

/// The time that a file written now would get. The kernel's clock for files lags behind the system's.
fn file_time_now() -> Option<(i64, i64)> {
    let metadata = File::from(memfd_create("clock", MemfdFlags::CLOEXEC).ok()?)
        .metadata()
        .ok()?;
    Some((metadata.ctime(), metadata.ctime_nsec()))
}

/// An upload replaces files, so this number changes when it brings the repository's `.git`.
fn head_inode(top: &Path) -> Option<u64> {
    let metadata = top
        .join(".git/HEAD")
        .metadata()
        .or_else(|_| top.join(".git").metadata());
    metadata.ok().map(|metadata| metadata.ino())
}

/// The top directories of the repositories at and below `start`. The search follows no link and enters no other mount.
fn repositories_in(start: &Path) -> Vec<PathBuf> {
    let device_of = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    let device = device_of(start);
    let mut tops = Vec::new();
    let mut directories = VecDeque::from([start.to_owned()]);
    for _ in 0..MAX_DIRS {
        let Some(directory) = directories.pop_front() else {
            break;
        };
        if device_of(&directory) != device {
            continue;
        }
        for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let is_staged_upload = name.as_bytes().starts_with(b".sandboxd-");
            if name == ".git" {
                tops.push(directory.clone());
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir())
                && !is_staged_upload
                && name != "node_modules"
            {
                directories.push_back(entry.path());
            }
        }
    }
    tops
}
