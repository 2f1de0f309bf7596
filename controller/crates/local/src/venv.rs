//! Shows a sandbox the Python installation that a mounted project's virtual environment was made from.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// The paths outside `project` through which its virtual environments reach their interpreters.
///
/// A sandbox may have changed those links. So a path counts only if it ends at the interpreter of a real installation.
pub(super) fn interpreter_paths(project: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(project).into_iter().flatten().flatten() {
        if !entry.file_type().is_ok_and(|kind| kind.is_dir())
            || !entry.path().join("pyvenv.cfg").is_file()
        {
            continue;
        }
        let python = entry.path().join("bin/python");
        if !fs::canonicalize(&python)
            .is_ok_and(|interpreter| is_installed_interpreter(&interpreter, project))
        {
            continue;
        }
        let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
        paths.extend(
            std::iter::successors(Some(python), next)
                .take(MAX_LINKS)
                .filter(|path| !path.starts_with(project)),
        );
    }
    paths
}

/// Whether this is `PREFIX/bin/python*`, with a standard library in `PREFIX/lib`.
fn is_installed_interpreter(path: &Path, project: &Path) -> bool {
    let is_named_python = path
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"));
    let Some(bin) = path.parent().filter(|directory| directory.ends_with("bin")) else {
        return false;
    };
    let mut libraries = fs::read_dir(bin.with_file_name("lib"))
        .into_iter()
        .flatten()
        .flatten();
    is_named_python
        && !path.starts_with(project)
        && libraries.any(|library| library.path().join("os.py").is_file())
}
