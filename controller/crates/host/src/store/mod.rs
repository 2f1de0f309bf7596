//! What the controller remembers: sandboxes and calls in SQLite, and long output in a file for each call.
//!
//! A killed process loses nothing that was written. A power cut may lose the last moments, but never the store.

mod artifacts;
mod calls;
mod embeddings;
mod entry;
mod memories;
mod sandboxes;
mod snapshots;
mod tokens;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use rusqlite::Connection;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::sync::watch;

pub use self::{
    artifacts::Draft,
    calls::{Body, Scope},
    entry::{Entry, Key, Recorder, Status},
    memories::{MemoryRow, MemoryScope, Relation},
    sandboxes::{Notes, Phase, SandboxRow},
    snapshots::SnapshotRow,
    tokens::TokenRow,
};
use crate::{lock, stamp::now_ms};

/// Step N takes a store from format N to format N + 1. A released step never changes.
const MIGRATIONS: [&str; 2] = [include_str!("format-1.sql"), include_str!("format-2.sql")];

/// How long the history of a removed sandbox is kept.
pub const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct Store {
    database: Mutex<Connection>,
    outputs: PathBuf,
    state: PathBuf,
    /// Hears of each call as it ends.
    observer: Box<dyn Fn(&Entry) + Send + Sync>,
    /// Rises with each change to a call.
    revision: watch::Sender<i64>,
    /// The backlog: entries that could not be written, as on a full disk, oldest first.
    unsaved: Mutex<Vec<Entry>>,
}

impl Store {
    pub fn open(state: &Path, observer: impl Fn(&Entry) + Send + Sync + 'static) -> Result<Self> {
        let (path, outputs) = (state.join("state.db"), state.join("output"));
        fs::create_dir_all(&outputs)
            .map_err(|error| Failure::io(format_args!("make {}", outputs.display()), error))?;
        let unusable = |error| {
            Reason::Setup
                .because(format!("cannot open {}: {error}", path.display()))
                .hint("check its disk, or move the file aside to start afresh")
        };
        let mut database = Connection::open(&path).map_err(unusable)?;
        let format: u32 = database
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(unusable)?;
        if format as usize > MIGRATIONS.len() {
            return Err(Reason::Setup
                .because(format!(
                    "{} has format {format}, which a newer sandboxctl wrote",
                    path.display()
                ))
                .hint("upgrade sandboxctl, or set SANDBOXCTL_HOME to another folder"));
        }
        let revision = migrate(&mut database, format).map_err(unusable)?;
        // Pruning or a power cut may have taken the latest revisions, and a client's cursor must not be ahead.
        let revision = watch::Sender::new(revision.max(now_ms() * 1000));
        Ok(Self {
            database: Mutex::new(database),
            outputs,
            state: state.into(),
            observer: Box::new(observer),
            revision,
            unsaved: Mutex::default(),
        })
    }

    /// Where the output of a call goes if it is too long to show.
    pub fn output_path(&self, call_id: &str) -> PathBuf {
        self.outputs.join(call_id)
    }

    /// Makes all that is recorded so far outlast a power cut. For before and after an action outside the machine.
    pub fn sync(&self) -> Result<()> {
        self.with(|database| database.query_row("PRAGMA wal_checkpoint(FULL)", [], |_| Ok(())))
    }

    /// Forgets the sandboxes that were removed by `until_ms`, with their calls and output. Returns how many.
    pub fn prune(&self, until_ms: i64, team: Option<&str>) -> Result<usize> {
        const OLD: &str = "FROM sandboxes WHERE removed_ms <= ?1 AND team = coalesce(?2, team)";
        let calls: Vec<String> = self.with(|database| {
            let old = format!("SELECT id FROM calls WHERE sandbox IN (SELECT id {OLD})");
            database
                .prepare(&old)?
                .query_map((until_ms, team), |row| row.get(0))?
                .collect()
        })?;
        self.forget_embeddings(now_ms() - RETENTION.as_millis() as i64)?;
        for call in calls {
            // Most calls have no file.
            let _ = fs::remove_file(self.output_path(&call));
        }
        self.with(|database| database.execute(&format!("DELETE {OLD}"), (until_ms, team)))
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&lock(&self.database)).map_err(|error| {
            Reason::Internal
                .because(format!("the controller's store failed: {error}"))
                .hint("check that its disk has room")
        })
    }
}

/// Returns the latest revision.
fn migrate(database: &mut Connection, format: u32) -> rusqlite::Result<i64> {
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON",
    )?;
    for (next, step) in (1_u32..).zip(MIGRATIONS).skip(format as usize) {
        let transaction = database.transaction()?;
        transaction.execute_batch(step)?;
        transaction.pragma_update(None, "user_version", next)?;
        transaction.commit()?;
    }
    database.query_row("SELECT coalesce(max(revision), 0) FROM calls", [], |row| {
        row.get(0)
    })
}

/// Whether more `bytes` leave 256 MiB of a file's disk, or a twentieth of a small one, so that calls can still be recorded.
pub fn leaves_room(file: &fs::File, bytes: usize) -> bool {
    rustix::fs::fstatvfs(file).ok().is_none_or(|disk| {
        let [free, all] =
            [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        all == 0 || free.saturating_sub(bytes as u64) >= (all / 20).min(256 << 20)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{principal::Principal, secrets::Vault};

    fn open(state: &Path) -> Result<Store> {
        Store::open(state, |_| {})
    }

    fn sandbox_with_output(store: &Store, id: &str) -> PathBuf {
        store
            .put_sandbox(&SandboxRow {
                id: id.into(),
                ..Default::default()
            })
            .unwrap();
        let secrets = Vault::new(&store.outputs, false).of("a").unwrap();
        let entry = Recorder {
            sandbox: id.into(),
            team: "a".into(),
            secrets,
        }
        .call(&Principal::owner(), "bash", "{}")
        .unwrap();
        store.save(&entry).unwrap();
        fs::write(store.output_path(&entry.id), "output").unwrap();
        store.output_path(&entry.id)
    }

    #[test]
    fn only_the_history_of_sandboxes_removed_long_ago_is_pruned() {
        let state = tempfile::tempdir().unwrap();
        let store = open(state.path()).unwrap();
        let (kept, removed) = (
            sandbox_with_output(&store, "kept"),
            sandbox_with_output(&store, "removed"),
        );
        store.set_phase("removed", Phase::Removed).unwrap();

        assert_eq!(
            [
                store.prune(now_ms() - 60_000, None),
                store.prune(now_ms(), Some("other"))
            ],
            [Ok(0), Ok(0)]
        );
        assert!(removed.exists());
        assert_eq!(store.prune(now_ms(), None), Ok(1));

        assert!(kept.exists() && !removed.exists());
        let left: Vec<_> = store
            .history(&Scope::All, 0)
            .unwrap()
            .into_iter()
            .map(|(_, entry)| entry.sandbox)
            .collect();
        assert_eq!(left, ["kept"]);
    }

    #[test]
    fn a_result_that_could_not_be_saved_is_given_all_the_same_and_saved_later() {
        let state = tempfile::tempdir().unwrap();
        let store = open(state.path()).unwrap();
        sandbox_with_output(&store, "one");
        let recorder = Recorder {
            sandbox: "one".into(),
            team: "a".into(),
            secrets: Vault::new(state.path(), false).of("a").unwrap(),
        };
        let [mut first, second] =
            [(); 2].map(|()| recorder.call(&Principal::owner(), "bash", "{}").unwrap());
        let set_full = |is_full: bool| {
            store
                .with(|database| database.pragma_update(None, "query_only", is_full))
                .unwrap()
        };
        store.save(&first).unwrap();
        first.end(Status::Ok, "done");
        first.result = Some((Default::default(), Some(0)));

        set_full(true);
        assert!(store.save(&first).is_err() && store.result(&first.id).unwrap().is_some());
        set_full(false);
        store.save(&second).unwrap();

        assert_eq!(
            store.standing("one", &first.id),
            Ok(Some(("ok".into(), Some("done".into()))))
        );
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let state = tempfile::tempdir().unwrap();
        let path = state.path().join("state.db");
        Connection::open(&path)
            .unwrap()
            .pragma_update(None, "user_version", 99)
            .unwrap();
        let before = fs::read(&path).unwrap();
        assert!(
            open(state.path())
                .err()
                .unwrap()
                .message
                .contains("newer sandboxctl")
        );
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}
