//! The controller's persistent state: an SQLite database, with a file for each long output and each artifact.
//!
//! [`Store`] has one module of methods for each table. A killed process loses nothing that was written. A power cut may
//! lose the latest writes, but never corrupts the store.

mod artifacts;
mod calls;
mod embeddings;
mod entry;
mod history;
mod images;
mod layers;
mod memories;
mod sandboxes;
mod schema;
mod snapshots;
mod tokens;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use rusqlite::{Connection, OptionalExtension, Params, Row};
use sandboxd_proto::{Failure, Reason, Result};
use tokio::sync::watch;

pub use self::{
    artifacts::Draft,
    entry::{Entry, Key, NO_SANDBOX, NO_TEAM, Recorder, Status},
    history::{Body, Filter, Scope},
    memories::{Directions, MemoryRow, MemoryScope, Relation},
    sandboxes::{Notes, Phase, SandboxRow},
    snapshots::SnapshotRow,
    tokens::TokenRow,
};
use crate::{lock, time::now_ms};

/// How long the history of a removed sandbox is kept, and how long an administrative entry is.
pub const RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// Enough to keep every statement of the store prepared.
const STATEMENT_CACHE_CAPACITY: usize = 128;

pub struct Store {
    database: Mutex<Connection>,
    state_dir: PathBuf,
    output_dir: PathBuf,
    /// Called with each entry that has ended.
    on_call_ended: Box<dyn Fn(&Entry) + Send + Sync>,
    /// Increases with each change to a call.
    revision: watch::Sender<i64>,
    /// The entries that could not be written, as on a full disk, oldest first.
    backlog: Mutex<Vec<Entry>>,
}

impl Store {
    /// Opens or creates the store in the state directory. A store of an unsupported format is left untouched.
    pub fn open(
        state_dir: &Path,
        on_call_ended: impl Fn(&Entry) + Send + Sync + 'static,
    ) -> Result<Self> {
        let output_dir = state_dir.join("output");
        fs::create_dir_all(&output_dir)
            .map_err(|error| Failure::io(format_args!("make {}", output_dir.display()), error))?;

        let path = state_dir.join("state.db");
        let open_failure = |error| {
            Reason::Setup
                .because(format!("cannot open {}: {error}", path.display()))
                .hint("check its disk, or move the file aside to start afresh")
        };
        let mut database = Connection::open(&path).map_err(open_failure)?;
        let format = database
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(open_failure)?;
        // This comes before `configure`, which writes to the file.
        schema::validate_format(format, &path)?;
        configure(&database).map_err(open_failure)?;
        schema::migrate(&mut database, format).map_err(open_failure)?;
        let revision = initial_revision(&database).map_err(open_failure)?;

        Ok(Self {
            database: Mutex::new(database),
            state_dir: state_dir.into(),
            output_dir,
            on_call_ended: Box::new(on_call_ended),
            revision: watch::Sender::new(revision),
            backlog: Mutex::default(),
        })
    }

    /// The file for the output of a call, if that is too long to show.
    pub fn output_path(&self, call_id: &str) -> PathBuf {
        self.output_dir.join(call_id)
    }

    /// Makes all writes so far survive a power cut. Call this before and after an action outside the machine.
    pub fn sync(&self) -> Result<()> {
        self.query_one("PRAGMA wal_checkpoint(FULL)", [], |_| Ok(()))
    }

    /// Deletes the sandboxes that were removed by `until_ms`, with their calls and output, and returns how many. Also
    /// deletes the embeddings that have not been used for [`RETENTION`], and the administrative entries of that age.
    /// `until_ms` does not apply to those entries, so that no operator can erase the record of a change.
    pub fn prune(&self, until_ms: i64, team: Option<&str>) -> Result<usize> {
        const EXPIRED: &str = "FROM sandboxes WHERE removed_ms <= ?1 AND team = coalesce(?2, team)";
        let select = format!("SELECT id FROM calls WHERE sandbox IN (SELECT id {EXPIRED})");
        let call_ids: Vec<String> = self.query_all(&select, (until_ms, team), |row| row.get(0))?;
        let retained_since_ms = now_ms() - RETENTION.as_millis() as i64;
        self.delete_unused_embeddings(retained_since_ms)?;
        self.execute(
            "DELETE FROM calls WHERE sandbox = ? AND ended_ms < ?",
            (NO_SANDBOX, retained_since_ms),
        )?;
        for id in call_ids {
            // Most calls have no file.
            let _ = fs::remove_file(self.output_path(&id));
        }
        let delete = format!("DELETE {EXPIRED}");
        self.with_database(|database| database.execute(&delete, (until_ms, team)))
    }

    /// Runs `work` while the database is locked.
    fn with_database<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&lock(&self.database)).map_err(|error| {
            Reason::Internal
                .because(format!("the controller's store failed: {error}"))
                .hint("check that its disk has room")
        })
    }

    fn execute(&self, sql: &str, params: impl Params) -> Result<()> {
        self.with_database(|database| database.prepare_cached(sql)?.execute(params))?;
        Ok(())
    }

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        self.with_database(|database| database.prepare_cached(sql)?.exists(params))
    }

    /// Reads the first row of a query. Fails if there is none.
    fn query_one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.with_database(|database| database.prepare_cached(sql)?.query_row(params, read))
    }

    fn query_optional<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.with_database(|database| {
            let mut statement = database.prepare_cached(sql)?;
            statement.query_row(params, read).optional()
        })
    }

    fn query_all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.with_database(|database| {
            let mut statement = database.prepare_cached(sql)?;
            statement.query_map(params, read)?.collect()
        })
    }
}

fn configure(database: &Connection) -> rusqlite::Result<()> {
    database.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON",
    )
}

/// Returns a revision that no client's cursor is ahead of. Pruning or a power cut may have removed the latest stored
/// revisions, so the clock gives a lower bound.
fn initial_revision(database: &Connection) -> rusqlite::Result<i64> {
    let select = "SELECT coalesce(max(revision), 0) FROM calls";
    let stored: i64 = database.query_row(select, [], |row| row.get(0))?;
    Ok(stored.max(now_ms() * 1000))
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
        let secrets = Vault::new(&store.output_dir, false).for_team("a").unwrap();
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
        let kept = sandbox_with_output(&store, "kept");
        let removed = sandbox_with_output(&store, "removed");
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
            .history(&Scope::All, &Filter::default(), 0)
            .unwrap()
            .into_iter()
            .map(|(_, entry)| entry.sandbox)
            .collect();
        assert_eq!(left, ["kept"]);
    }

    #[test]
    fn an_administrative_entry_is_pruned_only_after_the_retention_period() {
        let state = tempfile::tempdir().unwrap();
        let store = open(state.path()).unwrap();
        let recorder = Recorder {
            sandbox: NO_SANDBOX.into(),
            team: "a".into(),
            secrets: Vault::new(state.path(), false).for_team("a").unwrap(),
        };
        for command in ["old", "recent"] {
            let entry = recorder.call(&Principal::owner(), command, "{}").unwrap();
            store.conclude(entry, Ok("done"));
        }
        let backdate = "UPDATE calls SET ended_ms = 0 WHERE tool = 'old'";
        store.execute(backdate, []).unwrap();

        assert_eq!(store.prune(now_ms(), None), Ok(0));

        let left = store.history(&Scope::All, &Filter::default(), 0).unwrap();
        let commands: Vec<_> = left.iter().map(|(_, entry)| entry.tool.as_str()).collect();
        assert_eq!(commands, ["recent"]);
        assert!(store.sandboxes().unwrap().is_empty());
    }

    #[test]
    fn a_result_that_could_not_be_saved_is_given_all_the_same_and_saved_later() {
        let state = tempfile::tempdir().unwrap();
        let store = open(state.path()).unwrap();
        sandbox_with_output(&store, "one");
        let recorder = Recorder {
            sandbox: "one".into(),
            team: "a".into(),
            secrets: Vault::new(state.path(), false).for_team("a").unwrap(),
        };
        let mut first = recorder.call(&Principal::owner(), "bash", "{}").unwrap();
        let second = recorder.call(&Principal::owner(), "bash", "{}").unwrap();
        let set_full = |is_full: bool| {
            store
                .with_database(|database| database.pragma_update(None, "query_only", is_full))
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
            store.call_status("one", &first.id),
            Ok(Some(("ok".into(), Some("done".into()))))
        );
    }

    #[test]
    fn a_new_store_has_format_3_and_opens_again() {
        let state = tempfile::tempdir().unwrap();
        for _ in 0..2 {
            let store = open(state.path()).unwrap();
            let format = store.query_one("PRAGMA user_version", [], |row| row.get::<_, u32>(0));
            assert_eq!(format, Ok(3));
        }
    }

    #[test]
    fn an_unsupported_format_is_refused_and_left_alone() {
        for (format, expected) in [(1, "development build"), (99, "newer sandboxctl")] {
            let state = tempfile::tempdir().unwrap();
            let path = state.path().join("state.db");
            Connection::open(&path)
                .unwrap()
                .pragma_update(None, "user_version", format)
                .unwrap();
            let before = fs::read(&path).unwrap();

            let failure = open(state.path()).err().unwrap();

            assert!(failure.message.contains(expected), "{failure:?}");
            assert_eq!(fs::read(&path).unwrap(), before);
        }
    }
}
