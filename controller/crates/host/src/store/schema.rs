//! Creates the database's tables, and migrates them between formats.
//!
//! The format of a store is SQLite's `user_version`, which is 0 in a new database.

use std::path::Path;

use rusqlite::Connection;
use sandboxd_proto::{Reason, Result};

const BASE_SCHEMA: &str = include_str!("schema.sql");
/// The format that [`BASE_SCHEMA`] creates, and the oldest that can be opened.
const BASE_FORMAT: u32 = 2;

/// SQL scripts, of which the one at index N takes a store from `BASE_FORMAT + N` to the next format. To change the
/// schema, append a script. A released script never changes.
const MIGRATIONS: &[&str] = &[include_str!("format_3.sql"), include_str!("format_4.sql")];

const CURRENT_FORMAT: u32 = BASE_FORMAT + MIGRATIONS.len() as u32;

/// Fails if this version cannot open a store of `format`. `path` is for the message.
pub(super) fn validate_format(format: u32, path: &Path) -> Result<()> {
    let path = path.display();
    match format {
        0 | BASE_FORMAT..=CURRENT_FORMAT => Ok(()),
        1..BASE_FORMAT => Err(Reason::Setup
            .because(format!(
                "{path} has format {format}, which is from a development build and is not supported"
            ))
            .hint("move the state directory aside to start afresh, or set SANDBOXCTL_HOME to another directory")),
        _ => Err(Reason::Setup
            .because(format!(
                "{path} has format {format}, which a newer sandboxctl wrote"
            ))
            .hint("upgrade sandboxctl, or set SANDBOXCTL_HOME to another directory")),
    }
}

/// Brings a database from `format`, which has passed [`validate_format`], to the current format.
pub(super) fn migrate(database: &mut Connection, mut format: u32) -> rusqlite::Result<()> {
    if format == 0 {
        format = BASE_FORMAT;
        apply(database, BASE_SCHEMA, format)?;
    }
    let already_applied = (format - BASE_FORMAT) as usize;
    for script in &MIGRATIONS[already_applied..] {
        format += 1;
        apply(database, script, format)?;
    }
    Ok(())
}

/// Runs a script and records the new format in one transaction, so that a crash leaves no step half done.
fn apply(database: &mut Connection, script: &str, new_format: u32) -> rusqlite::Result<()> {
    let transaction = database.transaction()?;
    transaction.execute_batch(script)?;
    transaction.pragma_update(None, "user_version", new_format)?;
    transaction.commit()
}
