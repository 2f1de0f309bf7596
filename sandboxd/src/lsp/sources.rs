//! Lists the source files in a directory, by project.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use ignore::WalkBuilder;
use sandboxd_proto::{Failure, Reason, Result, daemon::LanguageServer};

use super::{
    project,
    text::{self, Text},
    watch,
};
use crate::{process::CLOCK, setup::DaemonContext};

/// The files of one project that a query covers.
pub(super) struct Scope {
    /// The resolved path of the directory or file that was asked about.
    pub path: PathBuf,
    /// Never empty.
    pub files: Vec<PathBuf>,
}

#[derive(Default)]
pub(super) struct Sources {
    pub by_root: BTreeMap<PathBuf, Scope>,
    /// The number of files that are too large or cannot be read, and of directories that cannot be listed.
    pub unreadable: usize,
}

/// Lists the server's sources at `path`, except hidden and ignored files, installed packages and build products. With
/// `word`, lists only those that contain it.
pub(super) fn list(
    path: &Path,
    word: Option<&str>,
    server: &LanguageServer,
    context: &DaemonContext,
    deadline: Duration,
) -> Result<Sources> {
    let top = fs::canonicalize(path)
        .map_err(|error| Failure::io(format_args!("read {}", path.display()), error))?;
    let is_go = server.extensions.contains_key("go");
    let walk = WalkBuilder::new(&top)
        .require_git(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| {
            let is_directory = entry.file_type().is_some_and(|kind| kind.is_dir());
            !(is_directory
                && (watch::is_excluded(entry.path()) || (is_go && is_skipped_by_go(entry.path()))))
        })
        .build();
    let mut sources = Sources::default();
    let mut has_sources = false;
    for entry in walk {
        if CLOCK.now() >= deadline {
            return Err(Reason::TimedOut
                .because(format!(
                    "{} has too many files to list in time",
                    top.display()
                ))
                .hint("name a directory in it"));
        }
        let Ok(entry) = entry else {
            sources.unreadable += 1;
            continue;
        };
        let is_file = entry.file_type().is_some_and(|kind| kind.is_file());
        if !is_file || project::language(entry.path(), server).is_none() {
            continue;
        }
        has_sources = true;
        let file = entry.into_path();
        match is_wanted(&file, word) {
            Ok(true) => {}
            Ok(false) => continue,
            Err(_) => {
                sources.unreadable += 1;
                continue;
            }
        }
        let root = project::root_of(&file, server, context);
        let scope = sources.by_root.entry(root).or_insert_with(|| Scope {
            path: top.clone(),
            files: Vec::new(),
        });
        scope.files.push(file);
    }
    if !has_sources {
        return Err(Reason::NotFound
            .because(format!("{} holds no {} file", top.display(), server.name))
            .hint("hidden and ignored files do not count; name a file, or another directory"));
    }
    Ok(sources)
}

fn is_wanted(file: &Path, word: Option<&str>) -> Result<bool> {
    let text = Text::read(file)?;
    Ok(word.is_none_or(|word| text::occurrences(&text.content, word).next().is_some()))
}

/// The directories that `go build ./...` leaves out.
fn is_skipped_by_go(directory: &Path) -> bool {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    name == "testdata" || name == "vendor" || name.starts_with('_')
}
