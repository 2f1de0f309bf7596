//! Reads one folder, and decides for each entry whether a search yields it, enters it or skips it.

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

const VCS_FOLDERS: [&str; 4] = [".git", ".hg", ".jj", ".svn"];
/// Kernel file systems, some of whose files never end. They are searched only when named.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub(super) struct DirFilter {
    pub root: PathBuf,
    pub filter: GlobFilter,
    pub withheld: Withheld,
    pub use_ignore_rules: bool,
    /// Links whose names match count as files. No link is ever followed.
    pub list_symlinks: bool,
}

pub(super) struct Folder {
    pub path: PathBuf,
    /// The ignore rules that the folder inherits.
    pub rules: Rules,
    /// The root has 1.
    pub depth: usize,
}

pub(super) enum Item<F> {
    File(OsString),
    /// The name of a folder, or of a link to one, ends in a slash.
    Omitted(OmissionKind, OsString),
    Folder(F),
}

impl<F> Item<F> {
    fn omitted(kind: OmissionKind, name: &OsStr, is_folder: bool) -> Self {
        let suffix = if is_folder { "/" } else { "" };
        Self::Omitted(kind, OsString::from_iter([name, suffix.as_ref()]))
    }
}

impl DirFilter {
    /// Lists `folder` in name order. `wrap_folder` is applied to each subfolder that the search will enter.
    pub(super) fn read<F>(
        &self,
        folder: &Folder,
        wrap_folder: impl Fn(Folder) -> F,
    ) -> io::Result<Vec<Item<F>>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(&folder.path)? {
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
            folder.rules.enter(&folder.path, has)
        } else {
            Rules::default()
        };

        // Paths are sliced and joined as bytes, because parsing each one would take longer than reading the folder.
        let mut path_bytes = folder.path.join("").into_os_string().into_encoded_bytes();
        let folder_length = path_bytes.len();
        let root_length = self.root.join("").as_os_str().len();
        let may_descend = folder.depth < self.filter.depth;
        let mut items = Vec::new();
        for (name, kind) in entries {
            if VCS_FOLDERS.iter().any(|vcs| name == *vcs) {
                continue;
            }
            path_bytes.truncate(folder_length);
            path_bytes.extend_from_slice(name.as_bytes());
            let path = Path::new(OsStr::from_bytes(&path_bytes));
            let relative = Path::new(OsStr::from_bytes(&path_bytes[root_length..]));
            if kind.is_dir() {
                if !may_descend || self.filter.excludes_folder(relative) {
                    continue;
                }
                if rules.ignores(path, true) {
                    items.push(Item::omitted(OmissionKind::Ignored, &name, true));
                } else if KERNEL_FOLDERS
                    .iter()
                    .any(|kernel| path.as_os_str() == *kernel)
                {
                    items.push(Item::omitted(OmissionKind::Unreadable, &name, true));
                } else {
                    let subfolder = Folder {
                        path: path.into(),
                        rules: rules.clone(),
                        depth: folder.depth + 1,
                    };
                    items.push(Item::Folder(wrap_folder(subfolder)));
                }
                continue;
            }
            let accepted = self.filter.accepts(relative);
            let links_to_folder = kind.is_symlink() && may_descend && path.is_dir();
            if !accepted && !links_to_folder {
                continue;
            }
            if rules.ignores(path, false) {
                items.push(Item::omitted(OmissionKind::Ignored, &name, links_to_folder));
            } else if self.withheld.covers(path, relative) {
                items.push(Item::omitted(OmissionKind::Withheld, &name, false));
            } else {
                if links_to_folder || (kind.is_symlink() && !self.list_symlinks) {
                    items.push(Item::omitted(OmissionKind::Link, &name, links_to_folder));
                }
                if accepted && (kind.is_file() || self.list_symlinks) {
                    items.push(Item::File(name));
                }
            }
        }
        Ok(items)
    }
}
