//! Records what one sandbox has pushed to one repository. A later push may replace only those commits.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use sandboxd_proto::Result;
use sha2::{Digest, Sha256};

use super::{ObjectId, RefName, storage_error};

/// A file with a line `commit ID` for each commit that the forge first got from the sandbox, and `tip ID BRANCH` for each push.
pub(crate) struct PushLog {
    path: PathBuf,
}

impl PushLog {
    /// `directory` is the controller's own for the sandbox.
    pub(crate) fn new(directory: &Path, url: &str) -> Self {
        let name = hex::encode(&Sha256::digest(url.to_lowercase())[..16]);
        Self {
            path: directory.join("pushed").join(name),
        }
    }

    pub(super) fn add<'a>(
        &self,
        branch: &RefName,
        tip: &ObjectId,
        commits: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        // The first line break ends a line that a crash has cut off.
        let mut lines = format!("\ntip {tip} {branch}\n");
        lines.extend(commits.map(|commit| format!("commit {commit}\n")));
        let append = || {
            fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
            File::options()
                .create(true)
                .append(true)
                .open(&self.path)?
                .write_all(lines.as_bytes())
        };
        append().map_err(storage_error)
    }

    pub(super) fn read(&self) -> Result<Pushed> {
        let text = match fs::read_to_string(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => io::Result::Ok(String::new()),
            read => read,
        };
        Ok(Pushed(
            text.map_err(storage_error)?
                .lines()
                .map(str::to_owned)
                .collect(),
        ))
    }
}

pub(super) struct Pushed(HashSet<String>);

impl Pushed {
    pub(super) fn has_commit(&self, commit: &str) -> bool {
        self.0.contains(&format!("commit {commit}"))
    }

    pub(super) fn has_tip(&self, branch: &RefName, tip: &ObjectId) -> bool {
        self.0.contains(&format!("tip {tip} {branch}"))
    }
}
