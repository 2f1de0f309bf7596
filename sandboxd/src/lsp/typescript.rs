//! Finds a TypeScript from outside the workspace for typescript-language-server.
//!
//! That server runs the copy in the project's `node_modules` whenever it cannot use the one that it is given. So it is
//! given only a `tsserver.js` that passes its own test: a file in the `lib` directory of a package that has a version.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

/// The `tsserver.js` of the package that holds `program`. A version manager's shim has none.
pub(super) fn tsserver_of(program: &Path, workspace: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    let package = program
        .ancestors()
        .find(|directory| directory.join("package.json").is_file())?;
    let manifest: Value =
        serde_json::from_slice(&fs::read(package.join("package.json")).ok()?).ok()?;
    let has_version = manifest["version"]
        .as_str()
        .is_some_and(|version| !version.is_empty());
    let tsserver = package.join("lib/tsserver.js");
    let is_outside = tsserver
        .canonicalize()
        .is_ok_and(|real| real.is_file() && !real.starts_with(workspace));
    (has_version && is_outside && !tsserver.is_symlink()).then_some(tsserver)
}
