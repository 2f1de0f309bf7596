//! Writes the changes of a rename: to every file, or to none.

use std::{
    collections::BTreeMap,
    io::Write,
    path::{Path, PathBuf},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{RenamedFile, Target, TextReplacement},
};
use sha2::{Digest, Sha256};

use super::rename::MAX_FILES;
use crate::{
    files::{self, Draft, PathLock},
    setup::DaemonContext,
};

/// The limit on the old contents, which stay in memory so that they can be put back.
const MAX_TOTAL_BYTES: usize = 64 << 20;

/// A file that is locked, and still has the content that the rename was planned for.
struct LockedFile {
    path: PathBuf,
    lock: PathLock,
    original: Vec<u8>,
}

/// Returns the number of other hard links that the files were split from.
pub(super) fn apply(renamed: Vec<RenamedFile>, context: &DaemonContext) -> Result<u64> {
    // Locks are taken in the order of their paths, so that two renames cannot wait for each other.
    let mut by_path = BTreeMap::new();
    for file in renamed {
        let target = Target {
            path: file.path,
            resolved: true,
            expected_sha256: Some(file.sha256),
            ..Default::default()
        };
        let path = files::locate(&target, context)?;
        if by_path.insert(path, (target, file.replacements)).is_some() {
            return Err(Reason::InvalidInput.because("the rename names a file twice"));
        }
    }
    let file_count = by_path.len();
    let mut total_bytes = 0;
    let mut locked = Vec::new();
    let mut drafts = Vec::new();
    for (path, (target, replacements)) in by_path {
        let lock = PathLock::acquire(&path);
        let original = files::load(&path)?;
        total_bytes += original.len();
        if total_bytes > MAX_TOTAL_BYTES || file_count > MAX_FILES {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "a rename can change at most {MAX_FILES} files of 64 MiB in all"
                ))
                .hint("use the language's own tools through bash"));
        }
        files::check_hash(&target, || Ok(hex::encode(Sha256::digest(&original))))
            .map_err(|failure| failure.hint("nothing was renamed; make the call again"))?;
        let text = files::Text::decode(&original, &path)?;
        drafts.push(draft(
            &path,
            &text.encode(splice(&text.content, 0, &replacements)?),
        )?);
        locked.push(LockedFile {
            path,
            lock,
            original,
        });
    }

    let mut split_links = 0;
    for (index, draft) in drafts.into_iter().enumerate() {
        match draft.commit(&locked[index].lock) {
            Ok(committed) => split_links += committed.split_links,
            Err(failure) => return Err(roll_back(&locked[..index], failure)),
        }
    }
    Ok(split_links)
}

fn draft(path: &Path, content: &[u8]) -> Result<Draft> {
    let mut draft = Draft::beside(path)?;
    draft
        .file
        .write_all(content)
        .map_err(files::io_failure("write", path))?;
    Ok(draft)
}

/// Restores the files that were written before `failure`, and returns the failure to report.
fn roll_back(written: &[LockedFile], failure: Failure) -> Failure {
    let mut unrestored = Vec::new();
    for file in written {
        if draft(&file.path, &file.original)
            .and_then(|draft| draft.commit(&file.lock))
            .is_err()
        {
            unrestored.push(file.path.to_string_lossy());
        }
    }
    if unrestored.is_empty() {
        return failure
            .hint("nothing was renamed; make the file writable, and make the call again");
    }
    Reason::OutcomeUnknown
        .because(format!(
            "{}, and these files keep the new name: {}",
            failure.message,
            unrestored.join(", ")
        ))
        .hint("finish or undo the rename with edit")
}

/// Applies `replacements` to `content`, which starts at offset `base` of its file.
pub(super) fn splice(
    content: &[u8],
    base: u64,
    replacements: &[TextReplacement],
) -> Result<Vec<u8>> {
    let misfit =
        || Reason::InvalidInput.because("the replacements overlap, or lie outside the file");
    let mut result = Vec::with_capacity(content.len());
    let mut copied = 0;
    for replacement in replacements {
        let start = replacement.start.saturating_sub(base) as usize;
        result.extend_from_slice(content.get(copied..start).ok_or_else(misfit)?);
        result.extend_from_slice(replacement.text.as_bytes());
        copied = start.max(replacement.end.saturating_sub(base) as usize);
    }
    result.extend_from_slice(content.get(copied..).ok_or_else(misfit)?);
    Ok(result)
}
