//! Suggests existing paths for one that is missing: similar names in its directory, and the same name elsewhere.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use sandboxctl_sandbox::Daemon;
use sandboxctl_tools::tool::{Context, next};
use sandboxd_proto::{
    Detail, Failure, Result,
    daemon::{GlobRequest, Scope},
};
use tokio::time::timeout;
use unicode_normalization::UnicodeNormalization;

use super::{MAX_PATH, quote_name};

const MAX_SUGGESTIONS: usize = 3;
/// How many candidates are checked against the rules, each with a call to the daemon.
const MAX_CHECKED: usize = 12;
const MAX_SIBLINGS: usize = 10_000;
const MAX_NAMESAKES: usize = 2000;
/// Comparing two names takes quadratic time.
const MAX_COMPARED_BYTES: usize = 100;
const MAX_TYPOS: usize = 3;
/// The time for finding candidates, and again for checking them.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);

/// Awaits `access`, and adds suggestions to its failure if `path` does not exist.
pub(super) async fn or_suggest<T>(
    access: impl Future<Output = Result<T>>,
    path: &str,
    context: &Context,
) -> Result<T> {
    match access.await {
        Ok(value) => Ok(value),
        Err(failure) => Err(suggest(failure, path, context).await),
    }
}

/// Adds suggestions to `failure` if it says that `path` does not exist. Only paths that `read` may read unasked are named.
pub(super) async fn suggest(failure: Failure, path: &str, context: &Context) -> Failure {
    let Some(Detail::File(errno)) = failure.detail else {
        return failure;
    };
    if io::Error::from_raw_os_error(errno).kind() != io::ErrorKind::NotFound {
        return failure;
    }
    let Ok(daemon) = context.daemon().await else {
        return failure;
    };
    let paths = daemon.sandbox_paths();
    let missing = paths.absolute(path);
    let (siblings, namesakes) = tokio::join!(
        timeout(STEP_TIMEOUT, similar_siblings(&missing, &daemon)),
        timeout(STEP_TIMEOUT, namesakes(&missing, &daemon)),
    );
    let found = |result: Result<Result<Vec<PathBuf>>, _>| match result {
        Ok(Ok(paths)) => paths,
        _ => Vec::new(),
    };
    // The two kinds alternate, so that many of one do not crowd out the other.
    let mut candidates: Vec<_> = found(siblings).into_iter().enumerate().collect();
    candidates.extend(found(namesakes).into_iter().enumerate());
    candidates.sort_by_key(|(rank, _)| *rank);

    let mut suggestions = Vec::new();
    let check = async {
        for (_, candidate) in candidates.iter().take(MAX_CHECKED) {
            let absolute = candidate.to_string_lossy();
            if context.authorize_path("read", &absolute).await.is_err() {
                continue;
            }
            let shown = candidate.strip_prefix(&paths.workdir).unwrap_or(candidate);
            suggestions.push(quote_name(&shown.to_string_lossy()).into_owned());
            if suggestions.len() == MAX_SUGGESTIONS {
                break;
            }
        }
    };
    let _ = timeout(STEP_TIMEOUT, check).await;
    if suggestions.is_empty() {
        return failure;
    }
    failure.hint(format!("did you mean {}?", suggestions.join(" or ")))
}

/// Returns the entries beside `missing` that have a similar name, the most similar first.
async fn similar_siblings(missing: &Path, daemon: &Daemon) -> Result<Vec<PathBuf>> {
    let (Some(directory), Some(name)) = (missing.parent(), missing.file_name()) else {
        return Ok(Vec::new());
    };
    let name = name.to_string_lossy();
    let listing = daemon.list(directory.to_string_lossy().into_owned());
    let mut pages = listing.await?.into_inner();
    let mut similar = Vec::new();
    let mut seen = 0;
    while seen < MAX_SIBLINGS
        && let Some(page) = next(&mut pages).await?
    {
        for entry in page.entries.iter().take(MAX_SIBLINGS - seen) {
            if entry.name != name
                && let Some(distance) = distance(&name, &entry.name)
            {
                similar.push((distance, directory.join(&entry.name)));
            }
        }
        seen += page.entries.len();
    }
    similar.sort();
    Ok(similar.into_iter().map(|(_, path)| path).collect())
}

/// How far apart two names are, if one could be a mistake for the other. Case and normalization form do not count.
fn distance(wanted: &str, name: &str) -> Option<usize> {
    if wanted.len().max(name.len()) > MAX_COMPARED_BYTES {
        return None;
    }
    let wanted: String = wanted.to_lowercase().nfc().collect();
    let name: String = name.to_lowercase().nfc().collect();
    let stem = |name: &str| Path::new(name).file_stem().map(ToOwned::to_owned);
    // The extension is left out of the allowance, or all short names of one type would be alike.
    let stem_length = stem(&wanted)?.to_string_lossy().chars().count();
    let allowed = stem_length.div_ceil(4).min(MAX_TYPOS);
    let typos = strsim::osa_distance(&wanted, &name);
    if typos <= allowed {
        Some(typos)
    } else if stem(&wanted) == stem(&name) {
        Some(MAX_TYPOS + 1)
    } else {
        None
    }
}

/// Returns the files and directories in the workspace that have the name of `missing`, those that share most of its path first.
async fn namesakes(missing: &Path, daemon: &Daemon) -> Result<Vec<PathBuf>> {
    let Some(name) = missing.file_name() else {
        return Ok(Vec::new());
    };
    let paths = daemon.sandbox_paths();
    let literal = escape_glob(&name.to_string_lossy());
    let scope = Scope {
        path: paths.workspace.to_string_lossy().into_owned(),
        // A glob finds only files, so a directory is found by the files in it.
        glob: format!("**/{{{literal},{literal}/*,{literal}/*/*}}"),
        ..Scope::default()
    };
    let request = GlobRequest { scope: Some(scope) };
    let mut pages = daemon.search().glob(request).await?.into_inner();
    let mut found = BTreeSet::new();
    let mut seen = 0;
    while seen < MAX_NAMESAKES
        && let Some(page) = next(&mut pages).await?
    {
        for file in page.paths.iter().take(MAX_NAMESAKES - seen) {
            let file = paths.workdir.join(file);
            let namesake = file.ancestors().find(|path| path.file_name() == Some(name));
            if let Some(namesake) = namesake
                && namesake != missing
                && namesake.as_os_str().len() < MAX_PATH
            {
                found.insert(namesake.to_owned());
            }
        }
        seen += page.paths.len();
    }
    let wanted: BTreeSet<_> = missing.iter().collect();
    let mut found = Vec::from_iter(found);
    found.sort_by_cached_key(|path| {
        let parts: BTreeSet<_> = path.iter().collect();
        parts.symmetric_difference(&wanted).count()
    });
    Ok(found)
}

fn escape_glob(name: &str) -> String {
    let mut escaped = String::new();
    for character in name.chars() {
        if r"\*?[]{},".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_near_by_its_case_a_typo_or_its_extension() {
        for (wanted, name, expected) in [
            ("readme.md", "README.md", Some(0)),
            ("caf\u{e9}.txt", "cafe\u{301}.txt", Some(0)),
            ("mian.rs", "main.rs", Some(1)),
            ("config.yml", "config.yaml", Some(1)),
            ("README", "README.md", Some(MAX_TYPOS + 1)),
            ("lib.rs", "mod.rs", None),
            (".env", ".git", None),
        ] {
            assert_eq!(distance(wanted, name), expected, "{wanted} {name}");
        }
    }
}
