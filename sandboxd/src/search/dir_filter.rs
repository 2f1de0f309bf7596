//! Reads one directory, and decides for each entry whether a search yields it, enters it or skips it.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    OmissionKind,
    rules::Rules,
    scope::{GlobFilter, Withheld},
};

const VCS_DIRS: [&str; 4] = [".git", ".hg", ".jj", ".svn"];
/// Kernel file systems, some of whose files never end. They are searched only when named.
const KERNEL_DIRS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub(super) struct DirFilter {
    pub root: PathBuf,
    pub filter: GlobFilter,
    pub withheld: Withheld,
    pub use_ignore_rules: bool,
    /// Links whose names match count as files. No link is ever followed.
    pub list_symlinks: bool,
}

pub(super) struct Directory {
    pub path: PathBuf,
    /// The ignore rules that the directory inherits.
    pub rules: Rules,
    /// The root has 1.
    pub depth: usize,
}

pub(super) enum Item<F> {
    File(OsString),
    /// The name of a directory, or of a link to one, ends in a slash.
    Omitted(OmissionKind, OsString),
    Directory(F),
}

impl<F> Item<F> {
    fn omitted(kind: OmissionKind, name: &OsStr, is_dir: bool) -> Self {
        let suffix = if is_dir { "/" } else { "" };
        Self::Omitted(kind, OsString::from_iter([name, suffix.as_ref()]))
    }
}

impl DirFilter {
    /// Lists `directory` in name order. `wrap_dir` is applied to each subdirectory that the search will enter.
    pub(super) fn read<F>(
        &self,
        directory: &Directory,
        wrap_dir: impl Fn(Directory) -> F,
    ) -> io::Result<Vec<Item<F>>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&directory.path)? {
            let entry = entry?;
            entries.push((entry.file_name(), entry.file_type()?));
        }
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let has = |name: &str| {
            entries
                .binary_search_by(|entry| entry.0.as_bytes().cmp(name.as_bytes()))
                .is_ok()
        };
        let rules = if self.use_ignore_rules {
            directory.rules.enter(&directory.path, has)
        } else {
            Rules::default()
        };

        // Paths are sliced and joined as bytes, because parsing each one would take longer than reading the directory.
        let mut path_bytes = directory
            .path
            .join("")
            .into_os_string()
            .into_encoded_bytes();
        let dir_length = path_bytes.len();
        let root_length = self.root.join("").as_os_str().len();
        let may_descend = directory.depth < self.filter.depth;
        let mut items = Vec::new();
        for (name, kind) in entries {
            if VCS_DIRS.iter().any(|vcs| name == *vcs) {
                continue;
            }
            path_bytes.truncate(dir_length);
            path_bytes.extend_from_slice(name.as_bytes());
            let path = Path::new(OsStr::from_bytes(&path_bytes));
            let relative = Path::new(OsStr::from_bytes(&path_bytes[root_length..]));
            if kind.is_dir() {
                if !may_descend || self.filter.excludes_dir(relative) {
                    continue;
                }
                if rules.ignores(path, true) {
                    items.push(Item::omitted(OmissionKind::Ignored, &name, true));
                } else if KERNEL_DIRS.iter().any(|kernel| path.as_os_str() == *kernel) {
                    items.push(Item::omitted(OmissionKind::Unreadable, &name, true));
                } else {
                    let subdirectory = Directory {
                        path: path.into(),
                        rules: rules.clone(),
                        depth: directory.depth + 1,
                    };
                    items.push(Item::Directory(wrap_dir(subdirectory)));
                }
                continue;
            }
            let accepted = self.filter.accepts(relative);
            let links_to_dir = kind.is_symlink() && may_descend && path.is_dir();
            if !accepted && !links_to_dir {
                continue;
            }
            if rules.ignores(path, false) {
                items.push(Item::omitted(OmissionKind::Ignored, &name, links_to_dir));
            } else if self.withheld.covers(path, relative) {
                items.push(Item::omitted(OmissionKind::Withheld, &name, false));
            } else {
                if links_to_dir || (kind.is_symlink() && !self.list_symlinks) {
                    items.push(Item::omitted(OmissionKind::Link, &name, links_to_dir));
                }
                if accepted && (kind.is_file() || self.list_symlinks) {
                    items.push(Item::File(name));
                }
            }
        }
        Ok(items)
    }
}
