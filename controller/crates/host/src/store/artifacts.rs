//! Files that outlast their sandbox. Each has a row, and a file that is named by its ID.

use std::{fs, io::Write, path::PathBuf};

use rusqlite::{Row, params};
use sandboxd_proto::{Failure, Reason, Result, controller::Artifact};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{Store, leaves_room};
use crate::stamp::{new_id, now_ms};

const MAX_BYTES: u64 = 1 << 30;
const MAX_OF_TEAM: u64 = 32 << 30;
const COLUMNS: &str = "id, team, sandbox, name, media_type, size, sha256, created_ms";

/// An artifact that is being written. Dropping it leaves nothing.
pub struct Draft {
    file: NamedTempFile,
    hash: Sha256,
    facts: Artifact,
}

impl Draft {
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        self.facts.size += bytes.len() as u64;
        if self.facts.size > MAX_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!("{} is larger than 1 GiB", self.facts.name))
                .hint("split it, or compress it"));
        }
        if !leaves_room(self.file.as_file(), bytes.len()) {
            return Err(Reason::LimitExceeded
                .because("the controller's disk is full")
                .hint("the operator must make room"));
        }
        self.hash.update(bytes);
        self.file.write_all(bytes).map_err(cannot)
    }
}

impl Store {
    pub fn draft(&self, team: &str, sandbox: &str, name: &str) -> Result<Draft> {
        let media_type = mime_guess::from_path(name)
            .first_or_octet_stream()
            .to_string();
        let facts = Artifact {
            id: new_id(8)?,
            team: team.into(),
            sandbox: sandbox.into(),
            name: name.into(),
            media_type,
            ..Default::default()
        };
        Ok(Draft {
            file: NamedTempFile::new_in(self.state.join("scratch")).map_err(cannot)?,
            hash: Sha256::new(),
            facts,
        })
    }

    /// It waits for the disk.
    pub fn keep_artifacts(&self, drafts: Vec<Draft>) -> Result<Vec<Artifact>> {
        let Some(team) = drafts.first().map(|draft| draft.facts.team.clone()) else {
            return Ok(Vec::new());
        };
        let sum = "SELECT coalesce(sum(max(size, 4096)), 0) FROM artifacts WHERE team = ?";
        let used: i64 = self.with(|database| database.query_row(sum, [&team], |row| row.get(0)))?;
        if used as u64 + drafts.iter().map(|draft| draft.facts.size).sum::<u64>() > MAX_OF_TEAM {
            return Err(Reason::LimitExceeded
                .because("this team's artifacts would take more than 32 GiB")
                .hint("the operator can remove some with `sandboxctl artifacts rm`"));
        }
        fs::create_dir_all(self.state.join("artifacts")).map_err(cannot)?;
        let keep = |Draft { file, hash, facts }| {
            let kept = Artifact {
                sha256: hex::encode(hash.finalize()),
                created_ms: now_ms(),
                ..facts
            };
            let (
                Artifact {
                    id,
                    team,
                    sandbox,
                    name,
                    media_type,
                    size,
                    sha256,
                    created_ms,
                },
                path,
            ) = (&kept, self.artifact_path(&kept));
            file.as_file()
                .sync_data()
                .and_then(|()| Ok(file.persist(&path)?))
                .map_err(cannot)?;
            let values = params![
                id,
                team,
                sandbox,
                name,
                media_type,
                *size as i64,
                sha256,
                created_ms
            ];
            let inserted = self.with(|database| {
                database.execute(
                    "INSERT INTO artifacts VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    values,
                )
            });
            inserted
                .inspect_err(|_| drop(fs::remove_file(&path)))
                .map(|_| kept.clone())
        };
        let kept = drafts.into_iter().map(keep).collect::<Result<_>>()?;
        self.sync().map(|()| kept)
    }

    pub fn artifact_path(&self, artifact: &Artifact) -> PathBuf {
        self.state.join("artifacts").join(&artifact.id)
    }

    /// Oldest first. With no team, those of all.
    pub fn artifacts(&self, team: Option<&str>, sandbox: Option<&str>) -> Result<Vec<Artifact>> {
        let select = format!(
            "SELECT {COLUMNS} FROM artifacts WHERE team = coalesce(?1, team) AND sandbox = coalesce(?2, sandbox) ORDER BY rowid"
        );
        self.with(|database| {
            database
                .prepare(&select)?
                .query_map((team, sandbox), artifact)?
                .collect()
        })
    }

    /// By its ID, six or more characters of that, or a name that no other has. A name counts only in `own_team`.
    pub fn artifact(
        &self,
        (team, own_team): (Option<&str>, &str),
        wanted: &str,
    ) -> Result<Artifact> {
        let select = format!(
            "SELECT {COLUMNS} FROM artifacts WHERE team = coalesce(?1, team) AND (length(?2) >= 6 AND instr(id, ?2) = 1 OR name = ?2 AND team = ?3)
             ORDER BY id = ?2 DESC LIMIT 2"
        );
        let found: Vec<_> = self.with(|database| {
            database
                .prepare(&select)?
                .query_map((team, wanted, own_team), artifact)?
                .collect()
        })?;
        let hint = "`sandboxctl artifacts ls` lists their IDs";
        match &found[..] {
            [] => Err(Reason::NotFound
                .because(format!("there is no artifact {wanted:?}"))
                .hint(hint)),
            [one, rest @ ..] if rest.is_empty() || one.id == wanted => Ok(one.clone()),
            _ => Err(Reason::AmbiguousMatch
                .because(format!("{wanted:?} could be any of several artifacts"))
                .hint(hint)),
        }
    }

    /// The file goes first, which makes room on a full disk.
    pub fn remove_artifact(&self, artifact: &Artifact) -> Result<()> {
        std::fs::remove_file(self.artifact_path(artifact))
            .or_else(|error| {
                if error.kind() == std::io::ErrorKind::NotFound {
                    Ok(())
                } else {
                    Err(error)
                }
            })
            .map_err(|error| Failure::io("delete the artifact", error))?;
        self.with(|database| {
            database
                .execute("DELETE FROM artifacts WHERE id = ?", [&artifact.id])
                .map(drop)
        })
    }
}

fn artifact(row: &Row<'_>) -> rusqlite::Result<Artifact> {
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

fn cannot(error: std::io::Error) -> Failure {
    Failure::io("store the artifact", error)
}
