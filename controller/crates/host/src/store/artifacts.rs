//! Artifacts: files that outlive their sandbox. Each has a row in the `artifacts` table, and a file named by its ID.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use rusqlite::{Row, params};
use sandboxd_proto::{Failure, Reason, Result, controller::Artifact};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::Store;
use crate::{id::new_id, time::now_ms};

const MAX_ARTIFACT_BYTES: u64 = 1 << 30;
const MAX_BYTES_PER_TEAM: u64 = 32 << 30;
/// The columns that [`read_artifact`] reads, in order.
const COLUMNS: &str = "id, team, sandbox, name, media_type, size, sha256, created_ms";

/// An artifact that is being written. Dropping the draft deletes its file.
pub struct Draft {
    file: NamedTempFile,
    hash: Sha256,
    metadata: Artifact,
}

impl Draft {
    /// Appends bytes. Fails if the artifact gets too large, or the disk too full.
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.metadata.size += bytes.len() as u64;
        if self.metadata.size > MAX_ARTIFACT_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!("{} is larger than 1 GiB", self.metadata.name))
                .hint("split it, or compress it"));
        }
        if !sandboxd_archive::has_disk_space(self.file.as_file(), bytes.len()) {
            return Err(Reason::LimitExceeded
                .because("the controller's disk is full")
                .hint("the operator must make room"));
        }
        self.hash.update(bytes);
        self.file.write_all(bytes).map_err(storage_failure)
    }
}

impl Store {
    /// Starts an artifact, which [`Self::commit_artifacts`] stores once it is complete.
    pub fn draft(&self, team: &str, sandbox: &str, name: &str) -> Result<Draft> {
        let media_type = mime_guess::from_path(name)
            .first_or_octet_stream()
            .to_string();
        let metadata = Artifact {
            id: new_id(8)?,
            team: team.into(),
            sandbox: sandbox.into(),
            name: name.into(),
            media_type,
            ..Default::default()
        };
        Ok(Draft {
            file: NamedTempFile::new_in(self.state_dir.join("scratch")).map_err(storage_failure)?,
            hash: Sha256::new(),
            metadata,
        })
    }

    /// Stores drafts, which must all belong to one team. Blocks until they are on disk.
    pub fn commit_artifacts(&self, drafts: Vec<Draft>) -> Result<Vec<Artifact>> {
        let Some(first) = drafts.first() else {
            return Ok(Vec::new());
        };
        let new_bytes = drafts.iter().map(|draft| draft.metadata.size).sum();
        self.check_artifact_quota(&first.metadata.team, new_bytes)?;
        fs::create_dir_all(self.artifact_dir()).map_err(storage_failure)?;
        let mut artifacts = Vec::new();
        for draft in drafts {
            artifacts.push(self.persist_draft(draft)?);
        }
        self.sync()?;
        Ok(artifacts)
    }

    fn check_artifact_quota(&self, team: &str, new_bytes: u64) -> Result<()> {
        // Even an empty file counts as one block, which bounds the number of artifacts.
        let select = "SELECT coalesce(sum(max(size, 4096)), 0) FROM artifacts WHERE team = ?";
        let used_bytes: i64 = self.query_one(select, [team], |row| row.get(0))?;
        if used_bytes as u64 + new_bytes > MAX_BYTES_PER_TEAM {
            return Err(Reason::LimitExceeded
                .because("this team's artifacts would take more than 32 GiB")
                .hint("the operator can remove some with `sandboxctl artifacts rm`"));
        }
        Ok(())
    }

    /// Moves a draft's file into place, and then inserts its row.
    fn persist_draft(&self, draft: Draft) -> Result<Artifact> {
        let artifact = Artifact {
            sha256: hex::encode(draft.hash.finalize()),
            created_ms: now_ms(),
            ..draft.metadata
        };
        let path = self.artifact_path(&artifact);
        draft.file.as_file().sync_data().map_err(storage_failure)?;
        draft
            .file
            .persist(&path)
            .map_err(|error| storage_failure(error.into()))?;
        if let Err(failure) = self.insert_artifact(&artifact) {
            let _ = fs::remove_file(&path);
            return Err(failure);
        }
        Ok(artifact)
    }

    fn insert_artifact(&self, artifact: &Artifact) -> Result<()> {
        let insert = format!("INSERT INTO artifacts ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)");
        let values = params![
            artifact.id,
            artifact.team,
            artifact.sandbox,
            artifact.name,
            artifact.media_type,
            artifact.size as i64,
            artifact.sha256,
            artifact.created_ms
        ];
        self.execute(&insert, values)
    }

    pub fn artifact_path(&self, artifact: &Artifact) -> PathBuf {
        self.artifact_dir().join(&artifact.id)
    }

    fn artifact_dir(&self) -> PathBuf {
        self.state_dir.join("artifacts")
    }

    /// Lists artifacts, oldest first. A filter that is `None` matches every artifact.
    pub fn artifacts(&self, team: Option<&str>, sandbox: Option<&str>) -> Result<Vec<Artifact>> {
        let select = format!(
            "SELECT {COLUMNS} FROM artifacts
             WHERE team = coalesce(?1, team) AND sandbox = coalesce(?2, sandbox) ORDER BY rowid"
        );
        self.query_all(&select, (team, sandbox), read_artifact)
    }

    /// Finds an artifact by its ID, by six or more leading characters of its ID, or by a unique name.
    ///
    /// Only the artifacts of `visible_team` are searched, or all if that is `None`. A name matches only in `own_team`.
    pub fn artifact(
        &self,
        visible_team: Option<&str>,
        own_team: &str,
        id_or_name: &str,
    ) -> Result<Artifact> {
        let select = format!(
            "SELECT {COLUMNS} FROM artifacts
             WHERE team = coalesce(?1, team)
               AND ((length(?2) >= 6 AND instr(id, ?2) = 1) OR (name = ?2 AND team = ?3))
             ORDER BY id = ?2 DESC LIMIT 2"
        );
        let values = (visible_team, id_or_name, own_team);
        let matches = self.query_all(&select, values, read_artifact)?;
        let hint = "`sandboxctl artifacts ls` lists their IDs";
        let Some(first) = matches.first() else {
            return Err(Reason::NotFound
                .because(format!("there is no artifact {id_or_name:?}"))
                .hint(hint));
        };
        if matches.len() == 1 || first.id == id_or_name {
            return Ok(first.clone());
        }
        Err(Reason::AmbiguousMatch
            .because(format!("{id_or_name:?} could be any of several artifacts"))
            .hint(hint))
    }

    /// Deletes an artifact. The file goes first, which makes room for the database's write on a full disk.
    pub fn remove_artifact(&self, artifact: &Artifact) -> Result<()> {
        if let Err(error) = fs::remove_file(self.artifact_path(artifact))
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(Failure::io("delete the artifact", error));
        }
        self.execute("DELETE FROM artifacts WHERE id = ?", [&artifact.id])
    }
}

fn read_artifact(row: &Row<'_>) -> rusqlite::Result<Artifact> {
    Ok(Artifact {
        id: row.get(0)?,
        team: row.get(1)?,
        sandbox: row.get(2)?,
        name: row.get(3)?,
        media_type: row.get(4)?,
        size: row.get::<_, i64>(5)? as u64,
        sha256: row.get(6)?,
        created_ms: row.get(7)?,
    })
}

fn storage_failure(error: io::Error) -> Failure {
    Failure::io("store the artifact", error)
}
