//! The mark: a ref to the work tree as it was when a repository arrived in the sandbox. Patches start from it.
//!
//! The ref names a tree, so it shows in no log, and keeps that tree from being collected. Where `.git` cannot be
//! written, the ref and its objects go to a side store in the user's home.
//!
//! A repository takes its refs along when it is copied. So a second ref names the ID of the sandbox that set the
//! mark, which tells a sandbox's own marks from those of another.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use git2::{ObjectType, Oid, Repository};
use sha1::{Digest, Sha1};

use super::worktree;
use crate::setup::DaemonContext;

pub(super) const MARK: &str = "refs/sandboxd/arrived";
const MARKED_BY: &str = "refs/sandboxd/marked-by";

/// Marks `tree`, which must be among the repository's own objects.
pub(super) fn set(repository: &Repository, tree: Oid) -> Result<(), git2::Error> {
    repository.reference(
        MARKED_BY,
        repository.blob(sandbox_id().as_bytes())?,
        true,
        "arrival",
    )?;
    repository.reference(&ref_name(repository), tree, true, "arrival")?;
    Ok(())
}

/// Whether the mark was set by a sandbox other than this one and its `ancestors`.
pub(super) fn is_foreign(
    repository: &Repository,
    ancestors: &[String],
    context: &DaemonContext,
) -> bool {
    let Ok(marked_by) = repository.refname_to_id(MARKED_BY) else {
        return false;
    };
    let has_marked =
        |name: &String| Oid::hash_object(ObjectType::Blob, name.as_bytes()) == Ok(marked_by);
    !has_marked(&sandbox_id())
        && !ancestors.iter().any(has_marked)
        && !side_store(repository, context).exists()
}

/// Set at startup if the sandbox's host name is not its ID.
pub(crate) static SANDBOX_ID: OnceLock<String> = OnceLock::new();

fn sandbox_id() -> String {
    if let Some(id) = SANDBOX_ID.get() {
        return id.clone();
    }
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// Marks the work tree as it is now, with any uncommitted changes, and returns the marked tree.
///
/// `known` is that tree, if the caller knows it. The files are then read only if the repository lacks its objects.
pub(super) fn set_to_work_tree(
    repository: &Repository,
    known: Option<Oid>,
    context: &DaemonContext,
) -> Result<Oid, git2::Error> {
    let mark_in = |store: &Repository| {
        let tree = match known {
            Some(tree) if repository.find_tree(tree).is_ok() => tree,
            _ => worktree::snapshot(repository, None)?.tree,
        };
        set(store, tree).map(|()| tree)
    };
    if let Some(top) = repository.workdir() {
        note_arrival_at(top, context);
    }
    let side_store = side_store(repository, context);
    let _ = sandboxd_archive::remove_tree(&side_store);
    if tempfile::tempfile_in(repository.commondir().join("objects")).is_ok() {
        // If the snapshot fails, no mark may remain that the repository brought along from another sandbox.
        if let Ok(mut earlier) = repository.find_reference(&ref_name(repository)) {
            earlier.delete()?;
        }
        return mark_in(repository);
    }
    mark_in(&redirect_writes(repository, &side_store)?)
}

/// Returns the marked tree, and makes its objects readable through `repository`.
pub(super) fn find(repository: &Repository, context: &DaemonContext) -> Option<Oid> {
    if let Ok(store) = Repository::open_bare(side_store(repository, context)) {
        repository
            .odb()
            .ok()?
            .add_disk_alternate(&store.path().join("objects").to_string_lossy())
            .ok()?;
        return store.refname_to_id(MARK).ok();
    }
    // A work tree that was added later shares the mark of the main one.
    repository
        .refname_to_id(&ref_name(repository))
        .or_else(|_| repository.refname_to_id(MARK))
        .ok()
}

/// Whether the mark was set at or after `time_ms`, in milliseconds since 1970.
pub(super) fn was_set_since(repository: &Repository, time_ms: i64) -> bool {
    repository
        .commondir()
        .join(ref_name(repository))
        .metadata()
        .is_ok_and(|metadata| {
            metadata.mtime() * 1000 + metadata.mtime_nsec() / 1_000_000 >= time_ms
        })
}

/// The mark, if its file was put in place at or after `time`, in seconds and nanoseconds.
pub(super) fn arrived_since(repository: &Repository, time: (i64, i64)) -> Option<Oid> {
    let name = ref_name(repository);
    let metadata = repository.commondir().join(&name).metadata().ok()?;
    if (metadata.ctime(), metadata.ctime_nsec()) >= time {
        repository.refname_to_id(&name).ok()
    } else {
        None
    }
}

/// Notes outside the repository that one arrived in `top`, so that the loss of its `.git` can be told later.
pub(super) fn note_arrival_at(top: &Path, context: &DaemonContext) {
    let note = cache_entry(top, context);
    if !note.starts_with(top) {
        let _ = fs::create_dir_all(note);
    }
}

pub(super) fn has_arrived_at(top: &Path, context: &DaemonContext) -> bool {
    cache_entry(top, context).exists()
}

/// Makes a bare repository in `directory`, which from now on takes the objects that `repository` writes.
pub(super) fn redirect_writes(
    repository: &Repository,
    directory: &Path,
) -> Result<Repository, git2::Error> {
    let store = Repository::init_bare(directory)?;
    {
        let objects = store.odb()?;
        objects.add_disk_alternate(&repository.commondir().join("objects").to_string_lossy())?;
        repository.set_odb(&objects)?;
    }
    Ok(store)
}

/// Linked work trees share their refs, so each needs a name of its own.
fn ref_name(repository: &Repository) -> String {
    match repository.path().file_name() {
        Some(name) if repository.is_worktree() => {
            format!("refs/sandboxd/worktrees/{}", name.to_string_lossy())
        }
        _ => MARK.to_owned(),
    }
}

fn side_store(repository: &Repository, context: &DaemonContext) -> PathBuf {
    cache_entry(repository.path(), context)
}

/// A place in the user's home that stands for `directory`.
fn cache_entry(directory: &Path, context: &DaemonContext) -> PathBuf {
    context
        .absolute("~/.cache/sandboxd/arrived")
        .join(entry_name(directory))
}

/// A file name that stands for `directory`.
pub(super) fn entry_name(directory: &Path) -> String {
    let directory = directory
        .canonicalize()
        .unwrap_or_else(|_| directory.to_owned());
    hex::encode(Sha1::digest(directory.as_os_str().as_bytes()))
}
