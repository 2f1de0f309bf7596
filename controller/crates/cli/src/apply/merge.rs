//! Decides what becomes of each file, from three versions: the common base, the directory's and the sandbox's.

use std::{
    ffi::OsStr,
    fs::{self, Metadata},
    io::{self, ErrorKind, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::{fs::OFlags, io::Errno};
use sandboxctl_host::directory::Root;
use sandboxd_proto::lfs::Pointer;
use sha2::{Digest, Sha256};
use similar::{TextDiff, TextMerge};

use super::record::{Change, Changes, Kind, Record, Version};

/// A larger file is replaced whole or not at all.
const MAX_TEXT_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub conflicts: Vec<Conflict>,
}

pub(super) struct Step {
    pub path: PathBuf,
    /// The file that the step was planned for. `None` if there was none.
    pub current: Option<Metadata>,
    /// `None` deletes the file.
    pub new: Option<Version>,
    pub is_merged: bool,
    pub has_markers: bool,
}

pub(super) struct Conflict {
    pub path: PathBuf,
    pub cause: &'static str,
}

impl Step {
    pub(super) fn verb(&self) -> &'static str {
        match (&self.current, &self.new) {
            (_, None) => "deleted",
            (None, _) => "added",
            _ if self.has_markers => "conflict",
            _ if self.is_merged => "merged",
            _ => "modified",
        }
    }
}

/// A file of the directory.
struct HostFile {
    metadata: Metadata,
    version: Version,
    /// `None` if the file is too large to merge.
    content: Option<Vec<u8>>,
}

enum Outcome {
    Unchanged,
    Step(Box<Step>),
    Conflict(&'static str),
}

pub(super) fn plan(
    root: &Root,
    record: &Record,
    changes: &Changes,
    allow_markers: bool,
) -> io::Result<Plan> {
    let merger = Merger {
        root,
        record,
        changes,
        allow_markers,
    };
    let mut plan = Plan::default();
    for (path, change) in changes {
        let outcome = merger.merge(path, change);
        match outcome
            .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?
        {
            Outcome::Unchanged => {}
            Outcome::Step(step) => plan.steps.push(*step),
            Outcome::Conflict(cause) => plan.conflicts.push(Conflict {
                path: path.clone(),
                cause,
            }),
        }
    }
    Ok(plan)
}

struct Merger<'a> {
    root: &'a Root,
    record: &'a Record,
    changes: &'a Changes,
    allow_markers: bool,
}

impl Merger<'_> {
    fn merge(&self, path: &Path, change: &Change) -> io::Result<Outcome> {
        if change.new.is_some() && self.is_blocked(path)? {
            return Ok(Outcome::Conflict(
                "a file, a link or a directory is in its way",
            ));
        }
        let host = read_host_file(self.root, path)?;
        let step = |new| Step {
            path: path.to_owned(),
            current: host.as_ref().map(|host| host.metadata.clone()),
            new,
            is_merged: false,
            has_markers: false,
        };
        let Some(host) = &host else {
            return Ok(match (&change.old, &change.new) {
                (_, None) => Outcome::Unchanged,
                (None, new) => Outcome::Step(step(new.clone()).into()),
                _ => Outcome::Conflict("you deleted it, and the sandbox changed it"),
            });
        };
        let is_untouched = match &change.old {
            Some(base) => self.has_content_of(host, base)?,
            None => false,
        };
        let Some(theirs) = &change.new else {
            let outcome = if is_untouched {
                Outcome::Step(step(None).into())
            } else {
                Outcome::Conflict("you changed it, and the sandbox deleted it")
            };
            return Ok(outcome);
        };

        let keeps_kind = change
            .old
            .as_ref()
            .is_some_and(|base| base.kind == theirs.kind);
        let has_links = [Some(&host.version), change.old.as_ref(), Some(theirs)]
            .into_iter()
            .flatten()
            .any(|version| version.kind == Kind::Link);
        let kind = if keeps_kind && !has_links {
            host.version.kind
        } else {
            theirs.kind
        };
        let only_kind_differs = !has_links
            && change
                .old
                .as_ref()
                .is_some_and(|base| base.sha256 == theirs.sha256);
        let step = if is_untouched || self.has_content_of(host, theirs)? {
            step(Some(Version {
                kind,
                ..theirs.clone()
            }))
        } else if has_links {
            return Ok(Outcome::Conflict(
                "both sides changed it, and it is a symbolic link",
            ));
        } else if let Some((merged, has_markers)) =
            self.merge_text(host, change.old.as_ref(), theirs, only_kind_differs)?
        {
            if has_markers && !self.allow_markers {
                let cause = if change.old.is_some() {
                    "both sides changed the same lines"
                } else {
                    "both sides added it"
                };
                return Ok(Outcome::Conflict(cause));
            }
            let mut content = self.record.new_content()?;
            content.append(&merged)?;
            Step {
                is_merged: true,
                has_markers,
                ..step(Some(content.finish(kind)?))
            }
        } else {
            return Ok(Outcome::Conflict(
                "both sides changed it, and it is binary or too large to merge",
            ));
        };
        if step.new.as_ref() == Some(&host.version) {
            return Ok(Outcome::Unchanged);
        }
        Ok(Outcome::Step(step.into()))
    }

    /// Whether something that will still be there keeps a file from being written at `path`.
    fn is_blocked(&self, path: &Path) -> io::Result<bool> {
        for parent in path.ancestors().skip(1) {
            let is_leaf = match self.changes.get(parent) {
                Some(change) => change.new.is_some(),
                None => metadata(self.root, parent)?.is_some_and(|metadata| !metadata.is_dir()),
            };
            if is_leaf {
                return Ok(true);
            }
        }
        match metadata(self.root, path)? {
            Some(metadata) if metadata.is_dir() => Ok(!self.will_be_emptied(path)?),
            Some(metadata) => Ok(!metadata.is_file() && !metadata.is_symlink()),
            None => Ok(false),
        }
    }

    /// Whether the directory has files, and the changes delete them all.
    fn will_be_emptied(&self, directory: &Path) -> io::Result<bool> {
        let mut has_entries = false;
        for entry in fs::read_dir(self.root.path.join(directory))? {
            let entry = entry?;
            let path = directory.join(entry.file_name());
            let is_deleted = if entry.file_type()?.is_dir() {
                self.will_be_emptied(&path)?
            } else {
                self.changes
                    .get(&path)
                    .is_some_and(|change| change.new.is_none())
            };
            if !is_deleted {
                return Ok(false);
            }
            has_entries = true;
        }
        Ok(has_entries)
    }

    /// Git may store a file with other line endings than it has on disk, or as an LFS pointer.
    fn has_content_of(&self, host: &HostFile, version: &Version) -> io::Result<bool> {
        if (host.version.kind == Kind::Link) != (version.kind == Kind::Link) {
            return Ok(false);
        }
        if host.version.sha256 == version.sha256 {
            return Ok(true);
        }
        let Some(stored) = read_stored(self.record, version)? else {
            return Ok(false);
        };
        let is_its_pointer =
            Pointer::parse(&stored).is_some_and(|pointer| pointer.oid == host.version.sha256);
        Ok(is_its_pointer
            || host
                .content
                .as_ref()
                .is_some_and(|content| is_text(&stored) && *content == with_crlf(&stored)))
    }

    /// Returns the merged content, and whether it has conflict markers. `None` unless all the versions are text.
    fn merge_text(
        &self,
        host: &HostFile,
        base: Option<&Version>,
        theirs: &Version,
        keeps_content: bool,
    ) -> io::Result<Option<(Vec<u8>, bool)>> {
        if keeps_content {
            return Ok(host.content.clone().map(|content| (content, false)));
        }
        let base = match base {
            Some(base) => read_stored(self.record, base)?,
            None => Some(Vec::new()),
        };
        let (Some(mut base), Some(ours), Some(theirs)) =
            (base, &host.content, read_stored(self.record, theirs)?)
        else {
            return Ok(None);
        };
        if ![&base, ours, &theirs]
            .iter()
            .all(|content| is_text(content))
        {
            return Ok(None);
        }
        if has_only_crlf(ours) && has_only_crlf(&theirs) {
            base = with_crlf(&base);
        }
        let mut merge = TextMerge::from_lines(&base[..], &ours[..], &theirs[..]);
        let mut merged = Vec::new();
        merge
            .labels("base", "yours", "sandbox")
            .to_writer(&mut merged)?;
        Ok(Some((merged, merge.is_conflicted())))
    }
}

/// Shows a step as a diff, for the user to approve.
pub(super) fn describe(root: &Root, record: &Record, step: &Step) -> io::Result<String> {
    let old = read_host_file(root, &step.path)?.map_or(Some(Vec::new()), |file| file.content);
    let new = match &step.new {
        Some(version) => read_stored(record, version)?,
        None => Some(Vec::new()),
    };
    let kind = match step.new.as_ref().map(|version| version.kind) {
        Some(Kind::Link) => ", as a symbolic link to the path below",
        Some(Kind::Executable) => ", as an executable",
        _ => "",
    };
    let heading = format!("{} would be {}{kind}", step.path.display(), step.verb());
    let (Some(old), Some(new)) = (old, new) else {
        return Ok(format!("{heading}. It is too large to show."));
    };
    let difference = TextDiff::from_lines(&old[..], &new[..])
        .unified_diff()
        .to_string();
    Ok(format!("{heading}\n{difference}"))
}

/// Returns `None` if nothing is at `path`, or if a file or a link is in the place of one of its directories.
pub(super) fn metadata(root: &Root, path: &Path) -> io::Result<Option<Metadata>> {
    match root.metadata(path) {
        Ok(metadata) => Ok(Some(metadata)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns `None` unless there is a regular file or a link.
fn read_host_file(root: &Root, path: &Path) -> io::Result<Option<HostFile>> {
    let Some(metadata) = metadata(root, path)? else {
        return Ok(None);
    };
    let mut hasher = Sha256::new();
    let mut content = Vec::new();
    let kind;
    if metadata.is_symlink() {
        kind = Kind::Link;
        let link = root.open_file(path, OFlags::PATH)?;
        content = rustix::fs::readlinkat(link, OsStr::new(""), content)?.into_bytes();
        hasher.update(&content);
    } else if metadata.is_file() {
        kind = if metadata.mode() & 0o100 == 0 {
            Kind::File
        } else {
            Kind::Executable
        };
        let mut file = root.open_file(path, OFlags::RDONLY | OFlags::NONBLOCK)?;
        // A file that fits leaves its whole content in the buffer.
        let mut buffer = Vec::new();
        while (&mut file).take(MAX_TEXT_BYTES).read_to_end(&mut buffer)? > 0 {
            hasher.update(&buffer);
            content = std::mem::take(&mut buffer);
        }
    } else {
        return Ok(None);
    }
    Ok(Some(HostFile {
        version: Version {
            kind,
            sha256: hex::encode(hasher.finalize()),
        },
        content: (metadata.len() <= MAX_TEXT_BYTES).then_some(content),
        metadata,
    }))
}

/// Returns `None` if the content is too large to merge.
fn read_stored(record: &Record, version: &Version) -> io::Result<Option<Vec<u8>>> {
    let path = record.content_path(version);
    if fs::metadata(&path)?.len() > MAX_TEXT_BYTES {
        return Ok(None);
    }
    fs::read(path).map(Some)
}

fn is_text(content: &[u8]) -> bool {
    !content.contains(&0)
}

fn has_only_crlf(content: &[u8]) -> bool {
    content.contains(&b'\n') && content == with_crlf(content)
}

fn with_crlf(content: &[u8]) -> Vec<u8> {
    let mut converted = Vec::with_capacity(content.len());
    for &byte in content {
        if byte == b'\n' && converted.last() != Some(&b'\r') {
            converted.push(b'\r');
        }
        converted.push(byte);
    }
    converted
}
