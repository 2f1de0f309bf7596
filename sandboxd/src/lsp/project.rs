//! Which file a question is about, and which project that belongs to.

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
    /// With its links resolved.
    pub file: PathBuf,
    pub root: PathBuf,
}

/// With `any_file`, a folder stands for the server's file that is nearest to its top.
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
        let none = || {
            Reason::NotFound.because(format!("{} holds no {} file", given.display(), server.name))
        };
        file = first_source(file, server).ok_or_else(none)?;
    }
    files::open(&file)?;
    let top = if file.starts_with(&context.workspace) {
        &context.workspace
    } else {
        Path::new("/")
    };
    let folders = || {
        file.ancestors()
            .skip(1)
            .take_while(|folder| folder.starts_with(top))
    };
    let mut markers = server
        .root_markers
        .iter()
        .map(String::as_str)
        .chain([".git"]);
    let marked = markers.find_map(|marker| folders().find(|folder| folder.join(marker).exists()));
    let home = [&context.workdir, &context.workspace]
        .into_iter()
        .find(|folder| file.starts_with(folder));
    let root = marked
        .or(home.map(PathBuf::as_path))
        .or(file.parent())
        .unwrap_or(top)
        .to_owned();
    Ok(Subject { file, root })
}

pub(super) fn language<'a>(file: &Path, server: &'a LanguageServer) -> Option<&'a String> {
    server
        .extensions
        .get(&file.extension()?.to_str()?.to_lowercase())
}

fn first_source(top: PathBuf, server: &LanguageServer) -> Option<PathBuf> {
    let mut folders = VecDeque::from([top]);
    while let Some(folder) = folders.pop_front() {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for (path, kind) in entries
            .filter_map(|entry| Some((entry.path(), entry.file_type().ok()?)))
            .collect::<BTreeMap<_, _>>()
        {
            if kind.is_file() && language(&path, server).is_some() {
                return Some(path);
            }
            folders.extend(Some(path).filter(|path| kind.is_dir() && !watch::is_passed_over(path)));
        }
    }
    None
}

/// Looks among `files`, and in the folders `nearby`, which may be links or passed over.
pub(super) fn refuse_hazards(
    hazards: &BTreeMap<String, String>,
    files: impl Iterator<Item = PathBuf>,
    nearby: &[PathBuf],
) -> Result<()> {
    let near = nearby
        .iter()
        .flat_map(|folder| hazards.keys().map(|name| folder.join(name)));
    for file in near.chain(files.take_while(|_| !hazards.is_empty())) {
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
            let words = String::from_utf8_lossy(&content[found.start()..found.end()]);
            return Err(refusal(format!("{} holds {words:?}", file.display())));
        }
    }
    Ok(())
}

fn refusal(cause: String) -> Failure {
    Reason::Denied
        .because(format!("{cause}, which could have the server run the project's code"))
        .hint("use grep, or the compiler through bash; the server starts where the mode allows commands")
}

/// When each folder of packages last gained or lost an entry. One part of a pattern may be `*`.
pub(super) fn library_stamps(patterns: &[PathBuf]) -> BTreeMap<PathBuf, (i64, i64)> {
    let expand = |pattern: &PathBuf| match pattern.to_string_lossy().split_once("/*") {
        None => vec![pattern.clone()],
        Some((parent, rest)) => {
            let entries = fs::read_dir(parent).into_iter().flatten().flatten();
            entries
                .map(|entry| entry.path().join(rest.trim_start_matches('/')))
                .collect()
        }
    };
    let stamp = |folder: PathBuf| {
        folder
            .metadata()
            .ok()
            .map(|facts| (folder, (facts.mtime(), facts.mtime_nsec())))
    };
    patterns.iter().flat_map(expand).filter_map(stamp).collect()
}
