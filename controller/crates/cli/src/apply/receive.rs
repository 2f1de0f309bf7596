//! Downloads the files that have changed in a sandbox, and validates their paths.

use std::{
    collections::HashSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use futures_util::{TryStreamExt, stream::BoxStream};
use sandboxctl_host::directory::Root;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::Sandbox,
    daemon::{FileVersion, Patch, PatchFormat, SendResponse, send_request::Item},
    host_files::names,
};

use super::{
    MAX_NAMED, host_error,
    record::{Change, Changes, Kind, Record, Version},
    show,
};
use crate::{
    display::{self, PathList},
    repository::export,
};

const MAX_FILES: usize = 1_000_000;
const MAX_BYTES: u64 = 32 << 30;
const MAX_PATH_BYTES: usize = 4096;
const PATHS_PER_REQUEST: usize = 250;

/// Returns the changes of the workspace, and those of each repository in it that the directory has too. A file that was
/// applied before is listed as it is now, even if it has no change.
pub(super) async fn changes(
    client: &Client,
    sandbox: &Sandbox,
    root: &Root,
    record: &Record,
) -> Result<Changes> {
    let mut receiver = Receiver {
        record,
        changes: Changes::new(),
        remaining_bytes: MAX_BYTES,
        nested: Vec::new(),
        unreadable: PathList::default(),
        ignored: PathList::default(),
    };
    let mut left_out = PathList::<MAX_NAMED>::default();
    let mut visited = HashSet::new();
    let mut next = Some(PathBuf::new());
    while let Some(prefix) = next {
        let is_top = prefix.as_os_str().is_empty();
        if !is_top && root.metadata(&prefix.join(".git")).is_err() {
            left_out.push(show(&prefix));
        } else if visited.insert(prefix.clone()) {
            let patch = Patch {
                format: PatchFormat::Files.into(),
                ..Default::default()
            };
            let path = Path::new(sandbox.workspace()).join(&prefix);
            let messages = export(
                client,
                &sandbox.id,
                &path.to_string_lossy(),
                Item::Patch(patch),
            );
            receiver.receive(messages, &prefix).await.map_err(|failure| match failure.reason {
                Reason::NotFound if is_top => failure.hint("the sandbox has no record of how the files arrived; take them with `sandboxctl cp`"),
                _ => failure,
            })?;
        }
        next = receiver.nested.pop();
    }
    // Such a file may be as it arrived again. But git may also ignore it by now, or store it in another form.
    let unlisted = record
        .applied_paths()
        .filter(|path| !receiver.changes.contains_key(*path));
    let unlisted = Vec::from_iter(unlisted.map(Path::to_owned));
    for paths in unlisted.chunks(PATHS_PER_REQUEST) {
        let patch = Patch {
            format: PatchFormat::Files.into(),
            paths: Vec::from_iter(
                paths
                    .iter()
                    .map(|path| path.as_os_str().as_bytes().to_vec().into()),
            ),
            ..Default::default()
        };
        let messages = export(client, &sandbox.id, sandbox.workspace(), Item::Patch(patch));
        receiver.receive(messages, "".as_ref()).await?;
    }
    if !receiver.ignored.is_empty() {
        display::notice(&format!(
            "Left out, because git ignores them: {}",
            receiver.ignored
        ));
    }
    if !left_out.is_empty() {
        display::notice(&format!(
            "Left out, because they are repositories that the directory does not have: {left_out}"
        ));
    }
    if !receiver.unreadable.is_empty() {
        display::notice(&format!(
            "Left out, because they are unreadable in the sandbox: {}",
            receiver.unreadable
        ));
    }
    Ok(receiver.changes)
}

type Messages = BoxStream<'static, Result<SendResponse>>;

struct Receiver<'a> {
    record: &'a Record,
    changes: Changes,
    remaining_bytes: u64,
    /// The repositories that are yet to be visited.
    nested: Vec<PathBuf>,
    unreadable: PathList<MAX_NAMED>,
    ignored: PathList<MAX_NAMED>,
}

impl Receiver<'_> {
    /// Receives the changes of the repository at `prefix`.
    async fn receive(&mut self, mut messages: Messages, prefix: &Path) -> Result<()> {
        while let Some(message) = messages.try_next().await? {
            if !message.data.is_empty() {
                return Err(malformed());
            }
            if self.changes.len() + self.nested.len() >= MAX_FILES {
                return Err(too_much());
            }
            for nested in &message.nested {
                self.nested.push(join(prefix, nested.as_bytes())?);
            }
            self.unreadable.extend(message.unreadable);
            self.ignored.extend(message.ignored);
            let Some(file) = message.changed else {
                continue;
            };
            let path = join(prefix, &file.path)?;
            let old = self.receive_content(file.old, &mut messages).await?;
            let new = self.receive_content(file.new, &mut messages).await?;
            // A file that has become a link, or the reverse, comes as a deletion and an addition.
            let change: &mut Change = self.changes.entry(path).or_default();
            change.old = old.or(change.old.take());
            change.new = new.or(change.new.take());
        }
        Ok(())
    }

    async fn receive_content(
        &mut self,
        file: Option<FileVersion>,
        messages: &mut Messages,
    ) -> Result<Option<Version>> {
        let Some(FileVersion { mode, mut size }) = file else {
            return Ok(None);
        };
        let kind = match mode {
            0o100644 | 0o100664 => Kind::File,
            0o100755 => Kind::Executable,
            0o120000 if size < MAX_PATH_BYTES as u64 => Kind::Link,
            _ => return Err(malformed()),
        };
        self.remaining_bytes = self
            .remaining_bytes
            .checked_sub(size)
            .ok_or_else(too_much)?;
        let mut content = self.record.new_content().map_err(host_error)?;
        while size > 0 {
            let data = messages.try_next().await?.ok_or_else(malformed)?.data;
            size = size.checked_sub(data.len() as u64).ok_or_else(malformed)?;
            content.append(&data).map_err(host_error)?;
        }
        content.finish(kind).map(Some).map_err(host_error)
    }
}

/// Fails unless `path` stays below the directory, and out of every repository's own files.
fn join(prefix: &Path, path: &[u8]) -> Result<PathBuf> {
    let is_unsafe = |name: &[u8]| {
        matches!(name, b"" | b"." | b"..") || names::is_dot_git(OsStr::from_bytes(name))
    };
    let joined = prefix.join(OsStr::from_bytes(path));
    if joined.as_os_str().len() >= MAX_PATH_BYTES
        || path.contains(&0)
        || path.split(|byte| *byte == b'/').any(is_unsafe)
    {
        return Err(Reason::InvalidInput
            .because(format!(
                "nothing was changed, because the sandbox sent the path {:.200}",
                show(&joined)
            ))
            .hint("delete or rename that file in the sandbox"));
    }
    Ok(joined)
}

fn malformed() -> Failure {
    Reason::Unavailable
        .because("nothing was changed, because the sandbox did not send its changes as whole files")
        .hint("if an earlier release started the sandbox, use `sandboxctl diff`")
}

fn too_much() -> Failure {
    Reason::LimitExceeded
        .because(format!(
            "nothing was changed, because the changes exceed {MAX_FILES} files or {} GiB",
            MAX_BYTES >> 30
        ))
        .hint("have git ignore the large files in the sandbox")
}
