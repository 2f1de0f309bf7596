//! Reads the operator's directories on the host. A sandbox may have one mounted, so no symlink in or above them is followed.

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
    /// Fails unless there is at least one root, and each is a canonical path that exposes nothing private.
    pub fn check(&self, roots: &[PathBuf]) -> Result<()> {
        if roots.is_empty() {
            return Err(Reason::Setup
                .because("`paths` is empty")
                .hint("name a directory"));
        }
        for root in roots {
            self.check_root(root)?;
        }
        Ok(())
    }

    fn check_root(&self, root: &Path) -> Result<()> {
        let shown = root.display();
        let canonical = fs::canonicalize(root).map_err(|error| {
            let failure = Failure::io(format_args!("use {shown}"), error);
            Reason::Setup
                .because(failure.message)
                .hint("check the path")
        })?;
        for (private_path, description) in &self.private_paths {
            let contains_private = private_path.starts_with(&canonical);
            let is_inside_state =
                canonical.starts_with(private_path) && *private_path == self.state_dir;
            if contains_private || is_inside_state {
                return Err(Reason::Setup
                    .because(format!("cannot use {shown}: it holds {description}"))
                    .hint("name a directory that holds only what agents may read"));
            }
        }
        if canonical != root {
            return Err(Reason::Setup
                .because(format!(
                    "cannot use {shown}: it is relative, or leads through a link or `..`"
                ))
                .hint(format!("if that is meant, write {canonical:?}")));
        }
        Ok(())
    }
}

pub(super) struct WalkEntry {
    pub path: PathBuf,
    /// An error if the file cannot be examined, or if `path` is a directory that cannot be listed.
    pub metadata: io::Result<Metadata>,
}

/// Lists the files below `root` in order of name. Skips hidden files and directories.
pub(super) fn walk(root: &Path) -> Result<Vec<WalkEntry>> {
    let mut stack = vec![WalkEntry {
        path: root.to_owned(),
        metadata: root.symlink_metadata(),
    }];
    let mut files = Vec::new();
    while let Some(entry) = stack.pop() {
        if !entry.metadata.as_ref().is_ok_and(Metadata::is_dir) {
            files.push(entry);
            continue;
        }
        match list_visible(&entry.path) {
            Ok(children) => stack.extend(children.into_iter().rev()),
            Err(error) => files.push(WalkEntry {
                path: entry.path,
                metadata: Err(error),
            }),
        }
        if files.len() + stack.len() > MAX_FILES {
            return Err(Reason::LimitExceeded
                .because(format!("{} holds more than 200,000 files", root.display()))
                .hint("name a smaller directory"));
        }
    }
    Ok(files)
}

/// Lists the entries of one directory that are not hidden, in order of name.
fn list_visible(directory: &Path) -> io::Result<Vec<WalkEntry>> {
    let mut named = Vec::new();
    for entry in fs::read_dir(directory)?.flatten() {
        let name = entry.file_name();
        if !name.as_encoded_bytes().starts_with(b".") {
            named.push((name, entry));
        }
    }
    named.sort_unstable_by(|(left, _), (right, _)| left.cmp(right));
    let entries = named.into_iter().map(|(name, entry)| WalkEntry {
        path: directory.join(name),
        metadata: entry.metadata(),
    });
    Ok(entries.collect())
}

/// Reads a regular file of at most `max_bytes`. An error is a phrase that follows the file's name, such as "is a link".
pub(super) fn read_file(path: &Path, max_bytes: u64) -> Result<Vec<u8>, String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
    {
        Ok(descriptor) => File::from(descriptor),
        Err(rustix::io::Errno::LOOP) => return Err("is a link, and links are not followed".into()),
        Err(errno) => {
            return Err(format!(
                "cannot be opened ({})",
                io::Error::from(errno).kind()
            ));
        }
    };
    let size = match file.metadata() {
        Ok(metadata) if metadata.is_file() => metadata.len(),
        _ => return Err("is not a plain file".into()),
    };
    if size > max_bytes {
        return Err(format!("is larger than {}", bytesize::ByteSize(max_bytes)));
    }
    let mut bytes = Vec::new();
    file.take(max_bytes)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("cannot be read ({})", error.kind()))?;
    Ok(bytes)
}

pub(super) struct DecodedText {
    pub text: String,
    /// Whether some bytes were not valid, and became U+FFFD.
    pub is_malformed: bool,
}

/// Decodes UTF-8, or the encoding that a byte-order mark names, and converts every line ending to `\n`.
pub(super) fn decode_text(bytes: &[u8]) -> DecodedText {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    DecodedText {
        text: text.replace("\r\n", "\n").replace('\r', "\n"),
        is_malformed,
    }
}
