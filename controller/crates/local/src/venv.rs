//! Finds the Python installation that a mounted project's virtual environment was made from.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::symlinks;

/// The paths outside `project` through which its virtual environments reach their interpreters.
///
/// A sandbox may have changed those links. So a path counts only if it ends at the interpreter of a real installation.
pub(crate) fn interpreter_paths(project: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in entries(project) {
        let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
        if !is_directory || !entry.path().join("pyvenv.cfg").is_file() {
            continue;
        }
        let python = entry.path().join("bin/python");
        let Ok(interpreter) = fs::canonicalize(&python) else {
            continue;
        };
        if is_installed_interpreter(&interpreter, project) {
            paths.extend(symlinks::chain(python).filter(|path| !path.starts_with(project)));
        }
    }
    paths
}

/// Whether `path` is `PREFIX/bin/python*` outside `project`, with a standard library in `PREFIX/lib`.
fn is_installed_interpreter(path: &Path, project: &Path) -> bool {
    let (Some(bin), Some(name)) = (path.parent(), path.file_name()) else {
        return false;
    };
    bin.ends_with("bin")
        && name.as_encoded_bytes().starts_with(b"python")
        && !path.starts_with(project)
        && entries(&bin.with_file_name("lib")).any(|library| library.path().join("os.py").is_file())
}

/// Lists `directory`, skipping whatever cannot be read.
fn entries(directory: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}
