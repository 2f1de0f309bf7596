//! Yields the files of a scope, depth first and in name order.

use std::{
    ffi::OsString,
    fs::{self, FileType},
    io,
    path::{Path, PathBuf},
};

use sandboxd_proto::{
    Failure, Result,
    daemon::{Omissions, Omitted, Scope},
};

use super::{
    omit,
    rules::Rules,
    scope::{Filter, Withheld, shown},
};
use crate::setup::Surroundings;

const VCS_FOLDERS: [&str; 4] = [".git", ".hg", ".jj", ".svn"];
/// The kernel's own trees, some of whose files never end. They are searched only when named.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

pub(super) struct Walk<'a> {
    around: &'a Surroundings,
    /// False once the caller has gone.
    wanted: &'a (dyn Fn() -> bool + Sync),
    root: PathBuf,
    filter: Filter,
    withheld: Withheld,
    obeys_rules: bool,
    lists_links: bool,
    /// The scope is this one file.
    single: Option<PathBuf>,
    open: Vec<Folder>,
    pub omissions: Omissions,
    pub yielded: u64,
}

struct Folder {
    path: PathBuf,
    rules: Rules,
    /// Last name first.
    entries: Vec<(OsString, FileType)>,
}

impl<'a> Walk<'a> {
    pub(super) fn new(scope: &Scope, around: &'a Surroundings, wanted: &'a (dyn Fn() -> bool + Sync)) -> Result<Self> {
        let (filter, named) = (Filter::new(&scope.glob)?, around.absolute(&scope.path));
        let cannot = |error| Failure::io(format_args!("search {}", named.display()), error);
        let is_folder = fs::metadata(&named).map_err(cannot)?.is_dir();
        let in_home = filter.prefix.starts_with("~").then(|| around.absolute(&filter.prefix.to_string_lossy()));
        let mut root: PathBuf = in_home.unwrap_or_else(|| named.join(&filter.prefix)).components().collect();
        if root.iter().any(|part| part == "..") {
            root = fs::canonicalize(&root).unwrap_or(root);
        }
        let ((open, omissions), withheld) = (Default::default(), Withheld::new(&scope.withheld, &root)?);
        let mut walk = Self {
            around,
            wanted,
            root,
            filter,
            withheld,
            obeys_rules: false,
            lists_links: false,
            single: None,
            open,
            omissions,
            yielded: 0,
        };
        if !is_folder {
            (walk.single, walk.yielded) = (Some(named), 1);
            return Ok(walk);
        }
        let rules = if scope.include_ignored { None } else { rules_around(&walk.root, around) };
        walk.obeys_rules = rules.is_some();
        match walk.enter(walk.root.clone(), &rules.unwrap_or_default()) {
            // A glob whose folder is missing matches nothing.
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {}
            other => other.map_err(cannot)?,
        }
        Ok(walk)
    }

    /// Also yields links whose names match. No link is ever followed.
    pub(super) fn listing_links(self) -> Self {
        Self { lists_links: true, ..self }
    }

    fn enter(&mut self, path: PathBuf, outer: &Rules) -> io::Result<()> {
        let entries =
            fs::read_dir(&path)?.map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?))));
        let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        let has =
            |name: &str| entries.binary_search_by(|entry| name.as_bytes().cmp(entry.0.as_encoded_bytes())).is_ok();
        let rules = if self.obeys_rules { outer.enter(&path, has) } else { Rules::default() };
        self.open.push(Folder { path, rules, entries });
        Ok(())
    }

    fn omit(&mut self, kind: fn(&mut Omissions) -> &mut Option<Omitted>, path: &Path, is_folder: bool) {
        omit(kind(&mut self.omissions), shown(path, self.around) + if is_folder { "/" } else { "" });
    }

    fn visit_folder(&mut self, path: PathBuf, rules: &Rules) {
        if rules.hides(&path, true) {
            self.omit(|all| &mut all.ignored, &path, true);
        } else if KERNEL_FOLDERS.iter().any(|kernel| path.as_os_str() == *kernel)
            || self.enter(path.clone(), rules).is_err()
        {
            self.omit(|all| &mut all.unreadable, &path, true);
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        while (self.wanted)() {
            let may_descend = self.open.len() < self.filter.depth;
            let Some(folder) = self.open.last_mut() else { return self.single.take() };
            let Some((name, kind)) = folder.entries.pop() else {
                self.open.pop();
                continue;
            };
            if VCS_FOLDERS.iter().any(|vcs| name == *vcs) {
                continue;
            }
            let (path, rules) = (folder.path.join(name), folder.rules.clone());
            let relative = path.strip_prefix(&self.root).unwrap_or(&path);
            if kind.is_dir() {
                if may_descend && !self.filter.excludes_folder(relative) {
                    self.visit_folder(path, &rules);
                }
                continue;
            }
            let accepted = self.filter.accepts(relative);
            let leads_on = kind.is_symlink() && may_descend && path.is_dir();
            if !accepted && !leads_on {
                continue;
            }
            if rules.hides(&path, false) {
                self.omit(|all| &mut all.ignored, &path, leads_on);
                continue;
            }
            if self.withheld.covers(&path, relative) {
                self.omit(|all| &mut all.withheld, &path, false);
                continue;
            }
            if leads_on || (kind.is_symlink() && !self.lists_links) {
                self.omit(|all| &mut all.links, &path, leads_on);
            }
            if accepted && (kind.is_file() || self.lists_links) {
                self.yielded += 1;
                return Some(path);
            }
        }
        None
    }
}

/// The rules that reach `root` from above. There are none to obey if the caller named a folder that they hide or empty.
fn rules_around(root: &Path, around: &Surroundings) -> Option<Rules> {
    let enter = |rules: &Rules, folder: &Path| rules.enter(folder, |name| folder.join(name).exists());
    let named = |folder: &Path| !around.workdir.starts_with(folder);
    let mut folders: Vec<_> = root.ancestors().collect();
    let top = folders.iter().position(|folder| *folder == around.workspace || folder.join(".git").exists());
    folders.truncate(top.map_or(1, |top| top + 1));
    let mut rules = Rules::default();
    for pair in folders.windows(2).rev() {
        rules = enter(&rules, pair[1]);
        if named(pair[0]) && rules.hides(pair[0], true) {
            return None;
        }
    }
    let hides_any_name = named(root) && enter(&rules, root).hides(&root.join("\u{1}"), false);
    (!hides_any_name).then_some(rules)
}
