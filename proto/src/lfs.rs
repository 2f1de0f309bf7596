//! Git LFS pointers, which both programs read.

use std::{
    fmt,
    path::{Path, PathBuf},
};

const VERSION: &str = "version https://git-lfs.github.com/spec/v1\n";

/// What git holds in place of a large file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer {
    /// A SHA-256 in lower-case hex.
    pub oid: String,
    pub size: u64,
}

impl Pointer {
    /// Every pointer is shorter than this.
    pub const MAX_BYTES: usize = 1024;

    pub fn parse(content: &[u8]) -> Option<Self> {
        if content.len() >= Self::MAX_BYTES {
            return None;
        }
        let text = str::from_utf8(content).ok()?.replace("\r\n", "\n");
        let field = |name: &str| {
            text.strip_prefix(VERSION)?
                .lines()
                .find_map(|line| line.strip_prefix(name))
        };
        Some(Self {
            oid: field("oid sha256:").filter(|oid| is_oid(oid))?.to_owned(),
            size: field("size ")?.parse().ok()?,
        })
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{VERSION}oid sha256:{}\nsize {}\n",
            self.oid, self.size
        )
    }
}

fn is_oid(text: &str) -> bool {
    text.len() == 64
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The path of an object in a git directory's LFS store. `None` if `oid` is not a valid object ID.
pub fn object_path(git_dir: &Path, oid: &str) -> Option<PathBuf> {
    if !is_oid(oid) {
        return None;
    }
    let directory = git_dir.join("lfs/objects").join(&oid[..2]).join(&oid[2..4]);
    Some(directory.join(oid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_pointers_name_only_an_object_and_read_back_the_same() {
        let sample = Pointer {
            oid: "0a".repeat(32),
            size: 12,
        }
        .to_string();
        sandboxd_fuzz::run(&[&sample, &sample.replace('\n', "\r\n")], |content| {
            let Some(pointer) = Pointer::parse(content) else {
                return false;
            };
            assert_eq!(
                object_path("git".as_ref(), &pointer.oid).map(|path| path.components().count()),
                Some(6)
            );
            assert_eq!(
                Pointer::parse(pointer.to_string().as_bytes()),
                Some(pointer)
            );
            true
        });
    }
}
