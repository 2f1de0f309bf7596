//! Remembers what has been applied from one sandbox to one directory, and stores the content of files by its hash.
//!
//! The record is on the host, so it outlasts a rollback. The next `apply` then takes the undone changes out of the directory.

use std::{
    collections::{BTreeMap, HashSet},
    ffi::OsString,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use sandboxctl_host::home::Home;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// The types in this file are stored as JSON, so a change to them is a change of format.
const RECORD_FILE: &str = "record.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    File,
    Executable,
    Link,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Version {
    pub kind: Kind,
    pub sha256: String,
}

/// Two versions of one file. `None` means that there is no file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Change {
    pub old: Option<Version>,
    pub new: Option<Version>,
}

/// By path, relative to the directory.
pub(super) type Changes = BTreeMap<PathBuf, Change>;

pub(super) struct Record {
    directory: PathBuf,
    /// For each file that was applied: how it arrived in the sandbox, and the version that was applied last.
    applied: Changes,
    /// Keeps a second `apply` of the same sandbox and directory waiting.
    _lock: File,
}

impl Record {
    pub(super) fn open(home: &Home, sandbox_id: &str, target: &Path) -> io::Result<Self> {
        let name = hex::encode(&Sha256::digest(target.as_os_str().as_bytes())[..16]);
        let directory = home.applied(sandbox_id).join(name);
        fs::create_dir_all(&directory)?;
        let lock = File::open(&directory)?;
        lock.lock()?;
        let entries: Vec<(Vec<u8>, Change)> = match fs::read(directory.join(RECORD_FILE)) {
            Ok(json) => serde_json::from_slice(&json)?,
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            Err(error) => return Err(error),
        };
        let applied = entries
            .into_iter()
            .map(|(path, change)| (OsString::from_vec(path).into(), change));
        Ok(Self {
            directory,
            applied: applied.collect(),
            _lock: lock,
        })
    }

    pub(super) fn applied_paths(&self) -> impl Iterator<Item = &Path> {
        self.applied.keys().map(PathBuf::as_path)
    }

    pub(super) fn forget(&mut self) {
        self.applied.clear();
    }

    /// Takes the sandbox's changes since the files arrived, and returns its changes since they were last applied.
    pub(super) fn pending(&self, mut changes: Changes) -> Changes {
        changes.retain(|path, change| {
            let Some(applied) = self.applied.get(path) else {
                return change.old != change.new;
            };
            // The file arrived and is gone, but git reports no deletion. A sparse checkout does that.
            let is_hidden = applied.old.is_some() && change.old.is_none() && change.new.is_none();
            change.old.clone_from(&applied.new);
            !is_hidden && change.old != change.new
        });
        changes
    }

    /// Records that the directory has had these changes, and deletes the content that is no longer needed.
    pub(super) fn save(&mut self, changes: Changes) -> io::Result<()> {
        for (path, change) in changes {
            let new = change.new.clone();
            self.applied.entry(path).or_insert(change).new = new;
        }
        self.applied.retain(|_, change| change.old != change.new);
        let entries = Vec::from_iter(
            self.applied
                .iter()
                .map(|(path, change)| (path.as_os_str().as_bytes(), change)),
        );
        let mut file = NamedTempFile::new_in(&self.directory)?;
        file.write_all(&serde_json::to_vec(&entries)?)?;
        file.as_file().sync_all()?;
        file.persist(self.directory.join(RECORD_FILE))?;

        let versions = self
            .applied
            .values()
            .flat_map(|change| change.old.iter().chain(&change.new));
        let mut needed: HashSet<&str> = versions.map(|version| version.sha256.as_str()).collect();
        needed.insert(RECORD_FILE);
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if !entry
                .file_name()
                .to_str()
                .is_some_and(|name| needed.contains(name))
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    pub(super) fn content_path(&self, version: &Version) -> PathBuf {
        self.directory.join(&version.sha256)
    }

    pub(super) fn new_content(&self) -> io::Result<ContentWriter<'_>> {
        Ok(ContentWriter {
            record: self,
            file: NamedTempFile::new_in(&self.directory)?,
            hasher: Sha256::new(),
        })
    }
}

/// Adds the content of one file to a record.
pub(super) struct ContentWriter<'a> {
    record: &'a Record,
    file: NamedTempFile,
    hasher: Sha256,
}

impl ContentWriter<'_> {
    pub(super) fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.hasher.update(data);
        self.file.write_all(data)
    }

    pub(super) fn finish(self, kind: Kind) -> io::Result<Version> {
        let version = Version {
            kind,
            sha256: hex::encode(self.hasher.finalize()),
        };
        self.file.persist(self.record.content_path(&version))?;
        Ok(version)
    }
}
