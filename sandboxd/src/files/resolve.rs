//! Resolves symlinks in a path, even if the file does not exist yet.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Component, Path, PathBuf},
};

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;

/// Resolves an absolute path as the kernel would. A dangling link resolves to where its target would be.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    walk(&mut resolved, path, &mut 0)?;
    Ok(resolved)
}

fn walk(resolved: &mut PathBuf, path: &Path, links: &mut u32) -> io::Result<()> {
    for part in path.components() {
        match part {
            Component::CurDir => continue,
            Component::ParentDir => {
                resolved.pop();
                continue;
            }
            _ => resolved.push(part),
        }
        match fs::read_link(&resolved) {
            Ok(_) if *links == MAX_LINKS => {
                return Err(io::Error::new(
                    ErrorKind::InvalidInput,
                    "its links form a loop",
                ));
            }
            Ok(target) => {
                *links += 1;
                resolved.pop();
                walk(resolved, &target, links)?;
            }
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    || error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_from_the_directory_that_really_holds_them() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("real/inner")).unwrap();
        symlink("real/inner", root.join("short")).unwrap();
        symlink("../new/file", root.join("real/inner/up")).unwrap();
        symlink("loop", root.join("loop")).unwrap();

        assert_eq!(
            resolve(&root.join("short/up")).unwrap(),
            root.join("real/new/file")
        );
        assert_eq!(
            resolve(&root.join("missing/../short/../x")).unwrap(),
            root.join("real/x")
        );
        assert_eq!(
            resolve(&root.join("loop")).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}
