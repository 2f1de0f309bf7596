//! Gives the owner of a mounted directory an account in the container, for `whoami`, ssh and whatever else looks it up.

use std::io::{self, Read};

use bollard::{
    models::Mount,
    query_parameters::{
        ContainerArchiveInfoOptions, DownloadFromContainerOptions, UploadToContainerOptions,
    },
};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::{HOME, SandboxContext, resolver_file, state_write_error};
use sandboxd_proto::{Failure, Result};

use crate::{
    archive::Archive,
    backend::DockerBackend,
    config::write_readable,
    engine::{Engine, http_status},
    mounts::bind_read_only,
};

const NAME: &str = "sandbox";
const PASSWD: &str = "passwd";
const GROUP: &str = "group";
const MAX_TABLE_BYTES: usize = 16 << 20;
const ACTION: &str = "add an account for the directory's owner";

/// A file in `/etc`, with its new content.
pub(crate) struct Table {
    name: &'static str,
    content: Vec<u8>,
}

impl Table {
    pub(crate) fn resolver() -> Self {
        Self {
            name: "resolv.conf",
            content: resolver_file().into(),
        }
    }
}

/// Reads the user and group tables of a container that has not started, and returns those that need an entry, with it added.
pub(crate) async fn changed_tables(
    engine: &Engine,
    sandbox: &SandboxContext,
    backend: &DockerBackend,
) -> Result<Vec<Table>> {
    let user = sandbox.spec.user.as_deref().unwrap_or_default();
    let Some((uid, gid)) = numeric_ids(user) else {
        return Ok(Vec::new());
    };
    let container = backend.container_name(sandbox);
    if !backend.settings.adds_account || is_link(engine, &container, "/etc").await? {
        return Ok(Vec::new());
    }
    let home = backend.settings.home.as_deref().unwrap_or(HOME);
    let mut tables = Vec::new();
    for (name, id, last_fields) in [
        (PASSWD, uid, format!("{gid}::{home}:/bin/sh")),
        (GROUP, gid, String::new()),
    ] {
        if let Some(old) = download(engine, &container, name).await?
            && let Some(content) = with_entry(&old, id, &last_fields)
        {
            tables.push(Table { name, content });
        }
    }
    Ok(tables)
}

fn numeric_ids(user: &str) -> Option<(u32, u32)> {
    let (uid, gid) = user.split_once(':')?;
    Some((uid.parse().ok()?, gid.parse().ok()?))
}

/// An image's `/etc` or its files can be links into the mounted directory, where the controller must write nothing.
async fn is_link(engine: &Engine, container: &str, path: &str) -> Result<bool> {
    let options = ContainerArchiveInfoOptions { path: path.into() };
    let found = engine
        .client
        .get_container_archive_info(container, Some(options))
        .await;
    match found {
        // For what is no link, Docker gives no target and Podman gives the path itself.
        Ok(file) => Ok(!file.link_target.is_empty() && file.link_target != path),
        Err(error) if http_status(&error) == Some(404) => Ok(false),
        Err(error) => Err(engine.failure(ACTION, error)),
    }
}

/// Returns the content of `/etc/NAME`, which is empty if the file is missing. `None` if it is too large or no regular file.
async fn download(engine: &Engine, container: &str, name: &str) -> Result<Option<Vec<u8>>> {
    let path = format!("/etc/{name}");
    if is_link(engine, container, &path).await? {
        return Ok(None);
    }
    let options = DownloadFromContainerOptions { path };
    let mut chunks = engine
        .client
        .download_from_container(container, Some(options));
    let mut archive = Vec::new();
    while let Some(chunk) = chunks.next().await {
        match chunk {
            Ok(chunk) => archive.extend(chunk),
            Err(error) if http_status(&error) == Some(404) => return Ok(Some(Vec::new())),
            Err(error) => return Err(engine.failure(ACTION, error)),
        }
        if archive.len() > MAX_TABLE_BYTES {
            return Ok(None);
        }
    }
    first_file(&archive).map_err(|error| Failure::io(ACTION, error))
}

fn first_file(archive: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let mut archive = tar::Archive::new(archive);
    let Some(mut entry) = archive.entries()?.next().transpose()? else {
        return Ok(None);
    };
    if !entry.header().entry_type().is_file() {
        return Ok(None);
    }
    let mut content = Vec::new();
    entry.read_to_end(&mut content)?;
    Ok(Some(content))
}

/// Returns `table` with an entry for `id`, or `None` if it has one. Both tables start their entries with `NAME:x:ID:`.
fn with_entry(table: &[u8], id: u32, last_fields: &str) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(table);
    let has = |column: usize, value: &str| {
        text.lines()
            .any(|line| line.split(':').nth(column) == Some(value))
    };
    if has(2, &id.to_string()) {
        return None;
    }
    let name = if id == 0 {
        "root".to_owned()
    } else if has(0, NAME) {
        format!("{NAME}-{id}")
    } else {
        NAME.to_owned()
    };
    let mut content = table.to_vec();
    if content.last().is_some_and(|last| *last != b'\n') {
        content.push(b'\n');
    }
    content.extend(format!("{name}:x:{id}:{last_fields}\n").bytes());
    Some(content)
}

/// Replaces the tables in a container whose root can be written.
pub(crate) async fn upload(engine: &Engine, container: &str, tables: &[Table]) -> Result<()> {
    let archive = pack(tables).map_err(|error| Failure::io(ACTION, error))?;
    let options = UploadToContainerOptions {
        path: "/".into(),
        ..Default::default()
    };
    engine
        .client
        .upload_to_container(container, Some(options), bollard::body_full(archive.into()))
        .await
        .map_err(|error| engine.failure(ACTION, error))
}

fn pack(tables: &[Table]) -> io::Result<Vec<u8>> {
    let mut archive = Archive::with_mode(0o644);
    for Table { name, content } in tables {
        archive.append(&format!("etc/{name}"), content.len() as u64, &content[..])?;
    }
    archive.finish()
}

/// Stores the tables where [`mounts`] finds them.
pub(crate) fn save_for_mounting(sandbox: &SandboxContext, tables: &[Table]) -> Result<()> {
    for Table { name, content } in tables {
        write_readable(&sandbox.run_dir().join(name), content).map_err(state_write_error)?;
    }
    Ok(())
}

/// The mounts that cover the tables of a read-only root.
pub(crate) fn mounts(sandbox: &SandboxContext) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for name in [PASSWD, GROUP] {
        let source = sandbox.run_dir().join(name);
        if source.exists() {
            mounts.push(bind_read_only(&source, format!("/etc/{name}")));
        }
    }
    mounts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_added_only_for_an_unknown_id_and_under_a_free_name() {
        for (table, id, expected) in [
            ("", 7, Some("sandbox:x:7:\n")),
            ("", 0, Some("root:x:0:\n")),
            ("app:x:7:\n", 7, None),
            ("app:x:70:7", 7, Some("app:x:70:7\nsandbox:x:7:\n")),
            ("sandbox:x:1:\n", 7, Some("sandbox:x:1:\nsandbox-7:x:7:\n")),
        ] {
            let changed = with_entry(table.as_bytes(), id, "");
            assert_eq!(changed.as_deref(), expected.map(str::as_bytes), "{table}");
        }
    }
}
