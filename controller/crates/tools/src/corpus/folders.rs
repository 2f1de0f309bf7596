//! The operator's folders on the host. A sandbox may have one mounted, so no link in them or above them is followed.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandboxd_proto::{Failure, Reason, Result};

use super::Corpora;

const MAX_FILES: usize = 200_000;

impl Corpora {
    pub fn check(&self, roots: &[PathBuf]) -> Result<()> {
        if roots.is_empty() {
            return Err(Reason::Setup
                .because("`paths` is empty")
                .hint("name a folder"));
        }
        for root in roots {
            let refuse = |problem: String, hint: String| {
                Err(Reason::Setup
                    .because(format!("cannot use {}: {problem}", root.display()))
                    .hint(hint))
            };
            let real = fs::canonicalize(root).map_err(|error| {
                Reason::Setup
                    .because(Failure::io(format_args!("use {}", root.display()), error).message)
                    .hint("check the path")
            })?;
            if let Some((_, name)) = self.private.iter().find(|(private, name)| {
                private.starts_with(&real) || real.starts_with(private) && name.ends_with("state")
            }) {
                return refuse(
                    format!("it holds {name}"),
                    "name a folder that holds only what agents may read".into(),
                );
            }
            if real != *root {
                return refuse(
                    "it is relative, or leads through a link or `..`".into(),
                    format!("if that is meant, write {:?}", real),
                );
            }
        }
        Ok(())
    }
}

/// All below `root` but its folders and what is hidden, in order of name. What cannot be looked at has an error.
pub(super) fn walk(root: &Path) -> Result<Vec<(PathBuf, io::Result<Metadata>)>> {
    let (mut open, mut found) = (vec![(root.to_owned(), root.symlink_metadata())], Vec::new());
    while let Some((path, facts)) = open.pop() {
        if !facts.as_ref().is_ok_and(Metadata::is_dir) {
            found.push((path, facts));
            continue;
        }
        match fs::read_dir(&path) {
            Ok(entries) => {
                let mut shown = Vec::from_iter(
                    entries
                        .flatten()
                        .map(|entry| (entry.file_name(), entry))
                        .filter(|(name, _)| !name.as_encoded_bytes().starts_with(b".")),
                );
                shown.sort_unstable_by(|one, other| other.0.cmp(&one.0));
                open.extend(
                    shown
                        .into_iter()
                        .map(|(name, entry)| (path.join(name), entry.metadata())),
                );
            }
            Err(error) => found.push((path, Err(error))),
        }
        if found.len() + open.len() > MAX_FILES {
            return Err(Reason::LimitExceeded
                .because(format!("{} holds more than 200,000 files", root.display()))
                .hint("name a smaller folder"));
        }
    }
    Ok(found)
}

/// A plain file of up to `limit` bytes. Fails with why it cannot be read, completing "it ...".
pub(super) fn read(path: &Path, limit: u64) -> Result<Vec<u8>, String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        .map(File::from)
        .map_err(|error| match error {
            rustix::io::Errno::LOOP => "is a link, and links are not followed".into(),
            other => format!("cannot be opened ({})", io::Error::from(other).kind()),
        })?;
    let (facts, mut bytes) = (
        file.metadata()
            .ok()
            .filter(Metadata::is_file)
            .ok_or("is not a plain file")?,
        Vec::new(),
    );
    if facts.len() > limit {
        return Err(format!("is larger than {}", bytesize::ByteSize(limit)));
    }
    file.take(limit)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("cannot be read ({})", error.kind()))?;
    Ok(bytes)
}

/// With `\n` for every kind of line ending, and whether some bytes were not valid.
pub(super) fn text(bytes: &[u8]) -> (String, bool) {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (text.replace("\r\n", "\n").replace('\r', "\n"), malformed)
}
