//! Yields the files of a scope, depth first and in name order.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    vec,
};

use sandboxd_proto::{
    Failure, Result,
    daemon::{Omissions, Scope},
};

use super::{
    Omission,
    ahead::{Ahead, Slot},
    omit,
    rules::rules_around,
    scope::{Filter, Withheld, shown},
    sieve::{Folder, Item, Sieve},
};
use crate::setup::DaemonContext;

type Items = vec::IntoIter<Item<Arc<Slot>>>;

pub(super) struct Walk<'a> {
    context: &'a DaemonContext,
    /// False once the caller has gone.
    wanted: &'a (dyn Fn() -> bool + Sync),
    /// Other threads may help with this until the walk is dropped.
    pub ahead: Arc<Ahead>,
    /// The scope is this one file.
    single: Option<PathBuf>,
    open: Vec<(Arc<Slot>, Items)>,
    pub omissions: Omissions,
    pub yielded: u64,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        scope: &Scope,
        lists_links: bool,
        context: &'a DaemonContext,
        wanted: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let (filter, named) = (Filter::new(&scope.glob)?, context.absolute(&scope.path));
        let cannot = |error| Failure::io(format_args!("search {}", named.display()), error);
        let is_folder = fs::metadata(&named).map_err(cannot)?.is_dir();
        let in_home = filter
            .prefix
            .starts_with("~")
            .then(|| context.absolute(&filter.prefix.to_string_lossy()));
        let mut root: PathBuf = in_home
            .unwrap_or_else(|| named.join(&filter.prefix))
            .components()
            .collect();
        if root.iter().any(|part| part == "..") {
            root = fs::canonicalize(&root).unwrap_or(root);
        }
        let withheld = Withheld::new(&scope.withheld, &root)?;
        let rules = if scope.include_ignored || !is_folder {
            None
        } else {
            rules_around(&root, context)
        };
        let sieve = Sieve {
            root: root.clone(),
            filter,
            withheld,
            obeys_rules: rules.is_some(),
            lists_links,
        };
        let (ahead, (open, omissions)) = (Arc::new(Ahead::new(sieve)), Default::default());
        let mut walk = Self {
            context,
            wanted,
            ahead,
            single: None,
            open,
            omissions,
            yielded: 0,
        };
        if !is_folder {
            (walk.single, walk.yielded) = (Some(named), 1);
            return Ok(walk);
        }
        match walk.enter(&Slot::new(Folder {
            path: root,
            rules: rules.unwrap_or_default(),
            depth: 1,
        })) {
            // A glob whose folder is missing matches nothing.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) => {}
            other => other.map_err(cannot)?,
        }
        Ok(walk)
    }

    fn enter(&mut self, slot: &Arc<Slot>) -> io::Result<()> {
        self.open
            .push((slot.clone(), self.ahead.take(slot)?.into_iter()));
        Ok(())
    }

    fn omit(&mut self, why: Omission, path: &Path) {
        let (shown, is_folder) = (
            shown(path, self.context),
            path.as_os_str().as_encoded_bytes().ends_with(b"/"),
        );
        omit(
            why(&mut self.omissions),
            shown.trim_end_matches('/').to_owned() + if is_folder { "/" } else { "" },
        );
    }
}

impl Iterator for Walk<'_> {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        while (self.wanted)() {
            let Some((slot, items)) = self.open.last_mut() else {
                return self.single.take();
            };
            match items.next() {
                None => drop(self.open.pop()),
                Some(Item::File(name)) => {
                    self.yielded += 1;
                    return Some(slot.folder.path.join(name));
                }
                Some(Item::Omitted(why, name)) => {
                    let path = slot.folder.path.join(name);
                    self.omit(why, &path);
                }
                Some(Item::Folder(inner)) => {
                    if self.enter(&inner).is_err() {
                        self.omit(|all| &mut all.unreadable, &inner.folder.path.join(""));
                    }
                }
            }
        }
        None
    }
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        self.ahead.end();
    }
}
