//! Reads one folder, and says what a search makes of each name in it.

use std::{
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use super::{
    Omission,
    rules::Rules,
    scope::{Filter, Withheld},
};

const VCS_FOLDERS: [&str; 4] = [".git", ".hg", ".jj", ".svn"];
/// The kernel's own trees, some of whose files never end. They are searched only when named.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub(super) struct Sieve {
    pub root: PathBuf,
    pub filter: Filter,
    pub withheld: Withheld,
    pub obeys_rules: bool,
    /// Links whose names match count as files. No link is ever followed.
    pub lists_links: bool,
}

pub(super) struct Folder {
    pub path: PathBuf,
    /// Those that reach it from above.
    pub rules: Rules,
    /// The root has 1.
    pub depth: usize,
}

pub(super) enum Item<Inner> {
    File(OsString),
    /// The name of a folder, or of a link to one, ends in a slash.
    Omitted(Omission, OsString),
    Folder(Inner),
}

impl Sieve {
    /// In name order. `keep` gets each folder that is to be entered.
    pub(super) fn read<Inner>(
        &self,
        folder: &Folder,
        keep: impl Fn(Folder) -> Inner,
    ) -> io::Result<Vec<Item<Inner>>> {
        let entries = fs::read_dir(&folder.path)?
            .map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?))));
        let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let has = |name: &str| {
            entries
                .binary_search_by(|entry| entry.0.as_bytes().cmp(name.as_bytes()))
                .is_ok()
        };
        let rules = if self.obeys_rules {
            folder.rules.enter(&folder.path, has)
        } else {
            Rules::default()
        };

        // Paths are cut and joined as bytes: to parse each again would take longer than to read the folder.
        let (mut whole, root) = (
            folder.path.join("").into_os_string().into_encoded_bytes(),
            self.root.join(""),
        );
        let (start, may_descend, mut items) =
            (whole.len(), folder.depth < self.filter.depth, Vec::new());
        for (name, kind) in entries
            .into_iter()
            .filter(|(name, _)| !VCS_FOLDERS.iter().any(|vcs| name == vcs))
        {
            whole.truncate(start);
            whole.extend_from_slice(name.as_bytes());
            let [path, relative] = [0, root.as_os_str().len()]
                .map(|from| Path::new(OsStr::from_bytes(&whole[from..])));
            let omit = |why: Omission, is_folder: bool| {
                Item::Omitted(
                    why,
                    OsString::from_iter([&*name, if is_folder { "/" } else { "" }.as_ref()]),
                )
            };
            if kind.is_dir() {
                if may_descend && !self.filter.excludes_folder(relative) {
                    items.push(if rules.hides(path, true) {
                        omit(|all| &mut all.ignored, true)
                    } else if KERNEL_FOLDERS
                        .iter()
                        .any(|kernel| path.as_os_str() == *kernel)
                    {
                        omit(|all| &mut all.unreadable, true)
                    } else {
                        Item::Folder(keep(Folder {
                            path: path.into(),
                            rules: rules.clone(),
                            depth: folder.depth + 1,
                        }))
                    });
                }
                continue;
            }
            let (accepted, leads_on) = (
                self.filter.accepts(relative),
                kind.is_symlink() && may_descend && path.is_dir(),
            );
            if !accepted && !leads_on {
                continue;
            }
            if rules.hides(path, false) {
                items.push(omit(|all| &mut all.ignored, leads_on));
            } else if self.withheld.covers(path, relative) {
                items.push(omit(|all| &mut all.withheld, false));
            } else {
                if leads_on || (kind.is_symlink() && !self.lists_links) {
                    items.push(omit(|all| &mut all.links, leads_on));
                }
                items.extend(
                    Some(Item::File(name))
                        .filter(|_| accepted && (kind.is_file() || self.lists_links)),
                );
            }
        }
        Ok(items)
    }
}
