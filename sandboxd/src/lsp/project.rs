//! Finds the file that a query is about, and the project that it belongs to.

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use grep_matcher::Matcher;
use grep_regex::RegexMatcher;
use sandboxd_proto::{Failure, Reason, Result, daemon::LanguageServer};

use super::watch;
use crate::{files, setup::DaemonContext};

pub(super) struct Subject {
    /// The file, with symlinks resolved.
    pub file: PathBuf,
    pub root: PathBuf,
}

/// Resolves `path`. With `any_file`, a directory stands for the shallowest file in it that the server handles.
pub(super) fn subject(
    path: &str,
    any_file: bool,
    server: &LanguageServer,
    context: &DaemonContext,
) -> Result<Subject> {
    let given = context.absolute(path);
    let mut file = fs::canonicalize(&given)
        .map_err(|error| Failure::io(format_args!("read {}", given.display()), error))?;
    if any_file && file.is_dir() {
        let no_source = || {
            Reason::NotFound.because(format!("{} holds no {} file", given.display(), server.name))
        };
        file = first_source(file, server).ok_or_else(no_source)?;
    }
    files::open(&file)?;
    let root = root_of(&file, server, context);
    Ok(Subject { file, root })
}

/// The root of the project that a file with a resolved path belongs to.
pub(super) fn root_of(file: &Path, server: &LanguageServer, context: &DaemonContext) -> PathBuf {
    let top = if file.starts_with(&context.workspace) {
        &context.workspace
    } else {
        Path::new("/")
    };
    let directories = || {
        file.ancestors()
            .skip(1)
            .take_while(|directory| directory.starts_with(top))
    };
    let mut markers = server
        .root_markers
        .iter()
        .map(String::as_str)
        .chain([".git"]);
    let marked =
        markers.find_map(|marker| directories().find(|directory| directory.join(marker).exists()));
    let fallback = [&context.workdir, &context.workspace]
        .into_iter()
        .find(|directory| file.starts_with(directory));
    marked
        .or(fallback.map(PathBuf::as_path))
        .or(file.parent())
        .unwrap_or(top)
        .to_owned()
}

pub(super) fn language<'a>(file: &Path, server: &'a LanguageServer) -> Option<&'a String> {
    server
        .extensions
        .get(&file.extension()?.to_str()?.to_lowercase())
}

pub(super) fn is_language(file: &Path, server: &LanguageServer, id: &str) -> bool {
    language(file, server).is_some_and(|language| language.starts_with(id))
}

fn first_source(top: PathBuf, server: &LanguageServer) -> Option<PathBuf> {
    let mut directories = VecDeque::from([top]);
    while let Some(directory) = directories.pop_front() {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let sorted: BTreeMap<_, _> = entries
            .filter_map(|entry| Some((entry.path(), entry.file_type().ok()?)))
            .collect();
        for (path, kind) in sorted {
            if kind.is_file() && language(&path, server).is_some() {
                return Some(path);
            }
            if kind.is_dir() && !watch::is_excluded(&path) {
                directories.push_back(path);
            }
        }
    }
    None
}

/// Fails if a settings file could make the server run the project's code. `hazards` maps file names to the patterns
/// that they must not contain. Checks `files`, and the `nearby` directories, which may be symlinks or unwatched.
pub(super) fn refuse_hazards(
    hazards: &BTreeMap<String, String>,
    files: impl Iterator<Item = PathBuf>,
    nearby: &[PathBuf],
) -> Result<()> {
    if hazards.is_empty() {
        return Ok(());
    }
    let near = nearby
        .iter()
        .flat_map(|directory| hazards.keys().map(|name| directory.join(name)));
    for file in near.chain(files) {
        let Some((_, pattern)) = hazards.iter().find(|(name, _)| file.ends_with(name)) else {
            continue;
        };
        let matcher = RegexMatcher::new(pattern)
            .map_err(|error| Reason::InvalidInput.because(error.to_string()))?;
        if !file.is_file() {
            continue;
        }
        // A file that is too large to look at may hold anything.
        let content = files::load(&file).map_err(|failure| {
            refusal(format!(
                "{} cannot be checked ({})",
                file.display(),
                failure.message
            ))
        })?;
        if let Ok(Some(found)) = matcher.find(&content) {
            let matched = String::from_utf8_lossy(&content[found.start()..found.end()]);
            return Err(refusal(format!("{} holds {matched:?}", file.display())));
        }
    }
    Ok(())
}

fn refusal(cause: String) -> Failure {
    Reason::Denied
        .because(format!("{cause}, which could have the server run the project's code"))
        .hint("use grep, or the compiler through bash; the server starts where the mode allows commands")
}

/// When each directory of packages last gained or lost an entry. One part of a pattern may be `*`.
pub(super) fn library_mtimes(patterns: &[PathBuf]) -> BTreeMap<PathBuf, (i64, i64)> {
    let mut mtimes = BTreeMap::new();
    for pattern in patterns {
        for directory in expand_wildcard(pattern) {
            if let Ok(metadata) = directory.metadata() {
                mtimes.insert(directory, (metadata.mtime(), metadata.mtime_nsec()));
            }
        }
    }
    mtimes
}

fn expand_wildcard(pattern: &Path) -> Vec<PathBuf> {
    let text = pattern.to_string_lossy();
    let Some((parent, rest)) = text.split_once("/*") else {
        return vec![pattern.to_owned()];
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path().join(rest.trim_start_matches('/')))
        .collect()
}
