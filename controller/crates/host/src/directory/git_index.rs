//! Reads which paths a repository tracks. A sandbox may have written the directory, so git itself is not run on it.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// What stands in an entry before its object's name: times, device, inode, mode, owner and size.
const STAT_BYTES: usize = 40;
const EXTENDED: u8 = 0x40;

/// The paths in the index of the git directory `directory`, relative to its working tree. A split index has two files.
pub(super) fn tracked(directory: &Path, hash_bytes: usize) -> Vec<PathBuf> {
    let files = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| {
            let name = entry.file_name();
            (name == "index" || name.as_bytes().starts_with(b"sharedindex."))
                && entry.file_type().is_ok_and(|kind| kind.is_file())
        });
    files
        .flat_map(|file| paths(&fs::read(file.path()).ok()?, hash_bytes))
        .flatten()
        .collect()
}

fn paths(index: &[u8], hash_bytes: usize) -> Option<Vec<PathBuf>> {
    let (&[_, _, _, version], rest) = index.strip_prefix(b"DIRC")?.split_first_chunk()?;
    let (count, mut rest) = rest.split_first_chunk()?;
    let mut paths = Vec::new();
    let mut name = Vec::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let mut start = STAT_BYTES + hash_bytes;
        start += if rest.get(start)? & EXTENDED == 0 {
            2
        } else {
            4
        };
        // From version 4, a name starts with how much to take off the end of the one before.
        let mut strip = name.len();
        if version >= 4 {
            let digits = 1 + rest
                .get(start..)?
                .iter()
                .take(4)
                .position(|byte| byte & 0x80 == 0)?;
            strip = rest[start..start + digits].iter().fold(0, |sum, byte| {
                (sum << 7) + usize::from(byte & 0x7f) + usize::from(byte >> 7)
            });
            start += digits;
        }
        let end = start + memchr::memchr(0, rest.get(start..)?)?;
        name.truncate(name.len().checked_sub(strip)?);
        name.extend_from_slice(&rest[start..end]);
        paths.push(
            OsStr::from_bytes(Some(&name).filter(|name| name.len() < libc::PATH_MAX as usize)?)
                .into(),
        );
        rest = rest.get(
            if version >= 4 {
                end + 1
            } else {
                (end + 1).next_multiple_of(8)
            }..,
        )?;
    }
    Some(paths)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn every_form_of_index_that_git_writes_gives_the_same_paths() {
        let names =
            ["a", &format!("b/{}", "long-".repeat(40)), "c/é d", "c/é e"].map(PathBuf::from);
        let forms = [
            ["--index-version", "2"],
            ["--index-version", "4"],
            ["--skip-worktree", "a"],
            ["--split-index", "--"],
        ];
        for (format, hash_bytes) in [("sha1", 20), ("sha256", 32)] {
            for form in forms {
                let tree = tempfile::tempdir().unwrap();
                for path in names.iter().map(|name| tree.path().join(name)) {
                    fs::create_dir_all(path.parent().unwrap())
                        .and_then(|()| fs::write(path, ""))
                        .unwrap();
                }
                for words in [
                    ["init", "--object-format", format],
                    ["add", "--force", "."],
                    ["update-index", form[0], form[1]],
                ] {
                    assert!(
                        Command::new("git")
                            .current_dir(&tree)
                            .args(words)
                            .output()
                            .unwrap()
                            .status
                            .success()
                    );
                }
                let mut found = tracked(&tree.path().join(".git"), hash_bytes);
                found.retain(|path| !path.as_os_str().is_empty());
                assert_eq!(found, names, "{format} {form:?}");
            }
        }
    }
}
