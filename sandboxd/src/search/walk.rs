//! Yields the files of a scope, depth first and in name order.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    vec,
};

use sandboxd_proto::{
    Result,
    daemon::{Omissions, Scope},
};

use super::{
    OmissionKind,
    dir_filter::{DirFilter, Directory, Item},
    prefetch::{Prefetcher, Slot},
    record_omission,
    rules::inherited_rules,
    scope::{GlobFilter, Withheld, display_path},
};
use crate::setup::DaemonContext;

type Items = vec::IntoIter<Item<Arc<Slot>>>;

pub(super) struct Walk<'a> {
    context: &'a DaemonContext,
    is_cancelled: &'a (dyn Fn() -> bool + Sync),
    /// Helper threads may run this until the walk is dropped.
    pub prefetcher: Arc<Prefetcher>,
    /// Set if the scope is one file instead of a directory.
    single_file: Option<PathBuf>,
    /// The directories being walked, outermost first, each with its remaining items.
    stack: Vec<(Arc<Slot>, Items)>,
    pub omissions: Omissions,
    pub yielded: u64,
}

impl<'a> Walk<'a> {
    pub(super) fn new(
        scope: &Scope,
        list_symlinks: bool,
        context: &'a DaemonContext,
        is_cancelled: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let filter = GlobFilter::new(&scope.glob)?;
        let requested = context.absolute(&scope.path);
        let search_error = |error| crate::files::io_failure("search", &requested)(error);
        let is_dir = fs::metadata(&requested).map_err(search_error)?.is_dir();
        let root = if filter.prefix.starts_with("~") {
            context.absolute(&filter.prefix.to_string_lossy())
        } else {
            requested.join(&filter.prefix)
        };
        let mut root: PathBuf = root.components().collect();
        if root.iter().any(|part| part == "..") {
            root = fs::canonicalize(&root).unwrap_or(root);
        }
        let withheld = Withheld::new(&scope.withheld, &root)?;
        let rules = if scope.include_ignored || !is_dir {
            None
        } else {
            inherited_rules(&root, context)
        };
        let dir_filter = DirFilter {
            root: root.clone(),
            filter,
            withheld,
            use_ignore_rules: rules.is_some(),
            list_symlinks,
        };
        let mut walk = Self {
            context,
            is_cancelled,
            prefetcher: Arc::new(Prefetcher::new(dir_filter)),
            single_file: None,
            stack: Vec::new(),
            omissions: Omissions::default(),
            yielded: 0,
        };
        if !is_dir {
            walk.single_file = Some(requested);
            walk.yielded = 1;
            return Ok(walk);
        }
        let root = Slot::new(Directory {
            path: root,
            rules: rules.unwrap_or_default(),
            depth: 1,
        });
        match walk.enter(&root) {
            // A glob whose directory is missing matches nothing.
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) => {}
            other => other.map_err(search_error)?,
        }
        Ok(walk)
    }

    fn enter(&mut self, slot: &Arc<Slot>) -> io::Result<()> {
        let items = self.prefetcher.take(slot)?;
        self.stack.push((slot.clone(), items.into_iter()));
        Ok(())
    }

    fn omit(&mut self, kind: OmissionKind, path: &Path) {
        let mut name = display_path(path, self.context)
            .trim_end_matches('/')
            .to_owned();
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            name.push('/');
        }
        record_omission(&mut self.omissions, kind, name);
    }
}

impl Iterator for Walk<'_> {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        while !(self.is_cancelled)() {
            let Some((slot, items)) = self.stack.last_mut() else {
                return self.single_file.take();
            };
            match items.next() {
                None => {
                    self.stack.pop();
                }
                Some(Item::File(name)) => {
                    self.yielded += 1;
                    return Some(slot.directory.path.join(name));
                }
                Some(Item::Omitted(kind, name)) => {
                    let path = slot.directory.path.join(name);
                    self.omit(kind, &path);
                }
                Some(Item::Directory(inner)) => {
                    if self.enter(&inner).is_err() {
                        self.omit(OmissionKind::Unreadable, &inner.directory.path.join(""));
                    }
                }
            }
        }
        None
    }
}

impl Drop for Walk<'_> {
    fn drop(&mut self) {
        self.prefetcher.stop();
    }
}
