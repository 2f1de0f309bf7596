//! Stores a work tree as a git tree, and lists what that tree cannot hold.
//!
//! This module walks the directories itself, because libgit2's comparison takes an unreadable directory for an empty one,
//! fails on an unreadable file, and believes `assume-unchanged`.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File, Metadata},
    io::ErrorKind,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use git2::{
    FileMode, Index, IndexEntry, IndexEntryExtendedFlag, IndexTime, ObjectType, Oid, Repository,
    Tree,
};
use nix::sys::statfs;

use super::{index, lfs};

const GITLINK: u32 = 0o160_000;

/// A work tree as it was read. Paths are relative to its top.
pub(super) struct Snapshot {
    pub tree: Oid,
    /// The tree holds only the commit that is staged for each.
    pub submodules: Vec<PathBuf>,
    /// Untracked repositories inside this one.
    pub nested: Vec<PathBuf>,
    /// Files and directories that cannot be read, and sockets, pipes and devices.
    pub unreadable: Vec<PathBuf>,
    /// Untracked files and directories that git ignores. A directory ends in a slash.
    pub ignored: Vec<PathBuf>,
}

/// Writes the tree that `git add --all` would give. The index on disk stays as it is.
///
/// Files of `base` count as tracked, and an unreadable file keeps its content from `base`. So a file that still exists
/// never looks deleted.
pub(super) fn snapshot(
    repository: &Repository,
    base: Option<&Tree>,
) -> Result<Snapshot, git2::Error> {
    let top = repository
        .workdir()
        .ok_or_else(|| git2::Error::from_str("the repository has no work tree"))?;
    let mut index = index::load(repository)?;
    let mut base_index = Index::new()?;
    if let Some(base) = base {
        base_index.read_tree(base)?;
    }
    let mut walk = Walk::new(repository, top, &index, &base_index);
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        directories.extend(walk.read_dir(&directory)?);
    }
    let Walk {
        present,
        changed,
        submodules,
        nested,
        unreadable,
        ignored,
        ..
    } = walk;

    let is_unreadable = |path: &Path| {
        path.ancestors()
            .any(|ancestor| unreadable.contains(ancestor))
    };
    for entry in Vec::from_iter(index.iter()) {
        let path = path_of(&entry);
        let is_sparse =
            IndexEntryExtendedFlag::from_bits_truncate(entry.flags_extended).is_skip_worktree();
        if !present.contains(path) && (!is_sparse || is_unreadable(path)) {
            index.remove_path(path)?;
        }
    }
    for entry in base_index.iter() {
        if is_unreadable(path_of(&entry)) {
            index.add(&entry)?;
        }
    }
    for (path, mode) in changed {
        // libgit2 would not convert the line endings of a file that takes the place of a link.
        if index
            .get_path(&path, 0)
            .is_some_and(|entry| entry.mode == u32::from(FileMode::Link))
        {
            index.remove_path(&path)?;
        }
        if mode != FileMode::Link && lfs::is_tracked(repository, &path) {
            lfs::add_pointer(repository, &mut index, &path, mode)?;
        } else {
            index.add_path(&path)?;
        }
    }
    Ok(Snapshot {
        tree: index.write_tree_to(repository)?,
        submodules,
        nested,
        unreadable: Vec::from_iter(unreadable),
        ignored: Vec::from_iter(ignored),
    })
}

pub(super) fn path_of(entry: &IndexEntry) -> &Path {
    Path::new(OsStr::from_bytes(&entry.path))
}

struct Walk<'a> {
    repository: &'a Repository,
    top: &'a Path,
    /// The device that holds `top`.
    device: u64,
    index: &'a Index,
    /// When the index was written, in seconds. It cannot vouch for a file that changed in or after that second.
    index_time: i64,
    tracked_files: BTreeSet<PathBuf>,
    tracked_dirs: BTreeSet<PathBuf>,
    present: BTreeSet<PathBuf>,
    /// Files that the index lacks, or holds with other content.
    changed: Vec<(PathBuf, FileMode)>,
    submodules: Vec<PathBuf>,
    nested: Vec<PathBuf>,
    unreadable: BTreeSet<PathBuf>,
    ignored: BTreeSet<PathBuf>,
}

impl<'a> Walk<'a> {
    fn new(repository: &'a Repository, top: &'a Path, index: &'a Index, base: &Index) -> Self {
        let mut tracked_files = BTreeSet::new();
        let mut tracked_dirs = BTreeSet::new();
        for entry in index.iter().chain(base.iter()) {
            let path = path_of(&entry);
            for directory in path.ancestors().skip(1) {
                if !tracked_dirs.insert(directory.to_owned()) {
                    break;
                }
            }
            tracked_files.insert(path.to_owned());
        }
        Self {
            repository,
            top,
            device: top.metadata().map_or(0, |metadata| metadata.dev()),
            index,
            index_time: repository
                .path()
                .join("index")
                .metadata()
                .map_or(0, |metadata| metadata.mtime()),
            tracked_files,
            tracked_dirs,
            present: BTreeSet::new(),
            changed: Vec::new(),
            submodules: Vec::new(),
            nested: Vec::new(),
            unreadable: BTreeSet::new(),
            ignored: BTreeSet::new(),
        }
    }

    /// Sorts the entries of one directory, and returns the subdirectories to read next.
    fn read_dir(&mut self, directory: &Path) -> Result<Vec<PathBuf>, git2::Error> {
        let entries = match fs::read_dir(self.top.join(directory))
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        {
            Ok(entries) => entries,
            Err(error) if directory.as_os_str().is_empty() => {
                return Err(git2::Error::from_str(&error.to_string()));
            }
            Err(_) => {
                self.unreadable.insert(directory.to_owned());
                return Ok(Vec::new());
            }
        };
        let mut subdirectories = Vec::new();
        for entry in entries.iter().filter(|entry| entry.file_name() != ".git") {
            let path = directory.join(entry.file_name());
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => subdirectories.extend(self.visit_dir(path)?),
                Ok(metadata) => self.visit_file(path, &metadata)?,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(_) => {
                    self.unreadable.insert(path);
                }
            }
        }
        Ok(subdirectories)
    }

    /// Returns the directory if its files belong to this repository.
    fn visit_dir(&mut self, path: PathBuf) -> Result<Option<PathBuf>, git2::Error> {
        if self
            .index
            .get_path(&path, 0)
            .is_some_and(|entry| entry.mode == GITLINK)
        {
            self.present.insert(path.clone());
            self.submodules.push(path);
        } else if self.tracked_dirs.contains(&path) {
            return Ok(Some(path));
        } else if self.repository.is_path_ignored(&path)? {
            self.ignored.insert(path.join(""));
        } else if self.top.join(&path).join(".git").exists() {
            self.nested.push(path);
        } else {
            return Ok(Some(path));
        }
        Ok(None)
    }

    fn visit_file(&mut self, path: PathBuf, metadata: &Metadata) -> Result<(), git2::Error> {
        if !self.tracked_files.contains(&path) && self.repository.is_path_ignored(&path)? {
            self.ignored.insert(path);
            return Ok(());
        }
        let file = self.top.join(&path);
        let entry = self.index.get_path(&path, 0);
        if entry
            .as_ref()
            .is_some_and(|entry| self.is_untouched(entry, metadata))
        {
            self.present.insert(path);
            return Ok(());
        }
        // A file of mode 000 counts as unreadable for root too.
        let is_readable = metadata.is_file()
            && metadata.mode() & 0o444 != 0
            && File::open(&file).is_ok_and(|opened| !self.is_withheld(&opened, metadata));
        let mode = if metadata.is_symlink() {
            FileMode::Link
        } else if !is_readable {
            self.unreadable.insert(path);
            return Ok(());
        } else if metadata.mode() & 0o100 != 0 {
            FileMode::BlobExecutable
        } else {
            FileMode::Blob
        };
        // Hashing is much cheaper than storing, and after a copy no file has the times that the index noted.
        let has_same_content = entry.is_some_and(|entry| {
            is_readable
                && entry.mode == u32::from(mode)
                && Oid::hash_file(ObjectType::Blob, &file) == Ok(entry.id)
        });
        if !has_same_content {
            self.changed.push((path.clone(), mode));
        }
        self.present.insert(path);
        Ok(())
    }

    /// Whether the file is a stand-in that has been mounted on one of the host's.
    fn is_withheld(&self, file: &File, metadata: &Metadata) -> bool {
        metadata.dev() != self.device
            && statfs::fstatfs(file).is_ok_and(|fs| fs.filesystem_type() == statfs::TMPFS_MAGIC)
    }

    fn is_untouched(&self, entry: &IndexEntry, metadata: &Metadata) -> bool {
        entry.mtime == IndexTime::new(metadata.mtime() as i32, metadata.mtime_nsec() as u32)
            && entry.ctime == IndexTime::new(metadata.ctime() as i32, metadata.ctime_nsec() as u32)
            && entry.file_size == metadata.len() as u32
            && metadata.ctime() < self.index_time
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Shell commands that change the path in `$p`.
    const STEPS: [&str; 10] = [
        "rm -rf $p; echo one >$p",
        "rm -rf $p; printf 'two\\r\\n' >$p",
        "rm -rf $p; mkdir $p",
        "rm -rf $p; ln -s b $p",
        "rm -rf $p",
        "chmod +x $p",
        "git add --force $p",
        "git add --all",
        "echo $p/ >>.gitignore",
        "printf '%s\\n' b '!'$p >>.gitignore",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_tree_is_the_one_that_git_add_gives(
            steps in prop::collection::vec((prop::sample::select(&STEPS[..]), "[ab](/[ab]){0,2}"), 1..12),
        ) {
            let top = tempfile::tempdir().unwrap();
            let run = |script: &str| {
                let mut shell = Command::new("sh");
                shell.current_dir(&top).env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-c", script]);
                String::from_utf8(shell.output().unwrap().stdout).unwrap()
            };
            let mut script = "git init -q; echo '* text=auto' >.gitattributes\n".to_owned();
            for (step, path) in steps {
                script += &format!("p={path}; mkdir -p $(dirname $p) && {{ {step}; }}\n");
            }
            run(&script);
            let tree = snapshot(&Repository::open(&top).unwrap(), None).unwrap().tree;
            let expected = run("git add --all; git ls-tree -r $(git write-tree)");
            prop_assert_eq!(run(&format!("git ls-tree -r {tree}")), expected);
        }
    }
}
