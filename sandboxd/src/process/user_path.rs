//! Adds the directories that users install programs in to a command's `PATH`.
//!
//! Commands can write to these directories. So they come last, where they shadow none of the system's programs,
//! and the daemon never searches them for its shell or a language server.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    path::Path,
};

/// Relative to the home directory. pip, pipx, uv and npm use the first.
const DIRECTORIES: [&str; 4] = [".local/bin", ".cargo/bin", "go/bin", ".gem/bin"];

pub(super) fn append(variables: &mut BTreeMap<OsString, OsString>, workspace: &Path) {
    let Some(home) = variables.get(OsStr::new("HOME")) else {
        return;
    };
    let Some(path) = variables.get(OsStr::new("PATH")) else {
        return;
    };
    let mut directories: Vec<_> = env::split_paths(path).collect();
    for name in DIRECTORIES {
        let directory = Path::new(home).join(name);
        // A home in the workspace would let a repository supply programs.
        let is_outside_project = directory.is_absolute() && !directory.starts_with(workspace);
        if is_outside_project && !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    if let Ok(path) = env::join_paths(directories) {
        variables.insert("PATH".into(), path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn appended(home: &str, path: &str) -> OsString {
        let mut variables =
            BTreeMap::from([("HOME".into(), home.into()), ("PATH".into(), path.into())]);
        append(&mut variables, "/workspace".as_ref());
        variables[OsStr::new("PATH")].clone()
    }

    #[test]
    fn each_directory_is_added_once_at_the_end() {
        assert_eq!(
            appended("/h", "/h/go/bin:/bin"),
            "/h/go/bin:/bin:/h/.local/bin:/h/.cargo/bin:/h/.gem/bin"
        );
    }

    #[test]
    fn a_home_that_could_lead_into_the_project_adds_nothing() {
        for home in ["/workspace", "/workspace/home", "relative", "", "/a:b"] {
            assert_eq!(appended(home, "/bin"), "/bin");
        }
    }
}
