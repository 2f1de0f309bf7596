//! Copies files from a sandbox to the host, except those that would plant a credential or something that the host runs.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use sandboxctl_host::{
    directory,
    directory::{Plan, Root, Survey, repository},
};
use sandboxctl_server::client::Client;
use sandboxd_archive::{
    SplitLinks, Staged,
    channel::{self, Piece},
    item_name,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::DownloadRequest,
    host_files::{Rules, names},
};
use tokio::task::spawn_blocking;

use super::{MAX_NAMED, report_skipped, report_split_links};
use crate::display;

/// How many bytes one copy may write to the host's disk.
const MAX_DOWNLOAD: u64 = 32 << 30;

pub(super) async fn download(
    client: &Client,
    sandbox: &str,
    path: &str,
    destination: &str,
) -> Result<()> {
    let request = DownloadRequest {
        sandbox: sandbox.into(),
        path: path.into(),
        ..Default::default()
    };
    let mut stream = client.transfers().download(request).await?.into_inner();
    // Wait for the first chunk before creating anything, so that a missing source leaves no directory behind.
    let mut next = stream.message().await?;
    let (sender, archive) = channel::reader();
    let name = item_name(path).to_owned();
    let destination = PathBuf::from(destination);
    let unpacking = spawn_blocking(move || unpack(archive, &name, &destination));
    let receive = async move {
        let mut skipped = 0;
        while let Some(chunk) = next.and_then(|response| response.piece) {
            skipped = chunk.skipped;
            if sender.send(Piece::Data(chunk.data)).await.is_err() {
                break;
            }
            next = stream.message().await?;
        }
        let _ = sender.send(Piece::End).await;
        Ok::<_, Failure>(skipped)
    };
    let received = tokio::select! {
        received = receive => received,
        _ = tokio::signal::ctrl_c() => Err(Reason::Cancelled.because("the copy was interrupted; nothing was changed")),
    };
    let unpacked = unpacking.await.map_err(io::Error::other).flatten();
    let skipped = received?;
    let split_links = unpacked.map_err(|error| Failure::io("copy to the host", error))?;
    report_skipped(skipped);
    report_split_links(&split_links);
    Ok(())
}

/// Unpacks into a staging area, drops the protected files, and moves the rest into place.
fn unpack(archive: impl Read, name: &str, destination: &Path) -> io::Result<SplitLinks> {
    let dir_rules = rules_of_existing_dir(&destination.join(name))?;
    let staged = Staged::unpack(archive, name, destination, MAX_DOWNLOAD)?;
    let (parent, item) = staged.destination();
    let item = if item == "." {
        Path::new("")
    } else {
        Path::new(item)
    };
    // If the item itself is protected, the user has asked for it by name, so the repository's rules do not apply.
    let repository_rules =
        rules_of_enclosing_repository(parent)?.filter(|rules| rules.protection(item).is_none());
    if dir_rules.is_some() || repository_rules.is_some() {
        let protected = staged.exclude(|path, is_dir| {
            let is_new = parent.join(item).join(path).symlink_metadata().is_err();
            is_protected(dir_rules.as_ref(), path, is_dir)
                || is_protected(repository_rules.as_ref(), &item.join(path), is_dir)
                || (is_new && is_settings_or_credential(path, is_dir))
        })?;
        report_protected(&protected);
    }
    staged.commit()
}

/// Tells which files of a directory are credentials, or are run by the host.
pub(crate) struct HostFiles {
    own_rules: Option<Rules>,
    repository_rules: Option<Rules>,
    /// For a subdirectory of a repository: the rules of the whole repository, whose settings may be links into the
    /// subdirectory, and the subdirectory's path in it.
    outer: Option<(Rules, PathBuf)>,
}

impl HostFiles {
    pub(crate) fn of_directory(directory: &Path) -> io::Result<Self> {
        let mut outer = None;
        if let Some(top) = repository::enclosing_tree(directory).filter(|top| *top != directory)
            && let Ok(relative) = directory.strip_prefix(top)
        {
            outer = rules_of_existing_dir(top)?.map(|rules| (rules, relative.to_owned()));
        }
        Ok(Self {
            outer,
            own_rules: rules_of_existing_dir(directory)?,
            repository_rules: rules_of_enclosing_repository(directory)?,
        })
    }

    /// `path` is that of a file or a link, relative to the directory.
    pub(crate) fn is_protected(&self, path: &Path) -> bool {
        is_protected(self.own_rules.as_ref(), path, false)
            || is_protected(self.repository_rules.as_ref(), path, false)
            || self.outer.as_ref().is_some_and(|(rules, directory)| {
                is_protected(Some(rules), &directory.join(path), false)
            })
            || is_settings_or_credential(path, false)
            || path.ends_with(names::GIT_HEAD)
    }
}

/// Returns the rules of the directory that the copy is merged into. A new or empty one has nothing to protect.
fn rules_of_existing_dir(directory: &Path) -> io::Result<Option<Rules>> {
    let has_entries = fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_some());
    if !has_entries {
        return Ok(None);
    }
    let survey = Survey::once(&directory.canonicalize()?)?;
    let plan = Plan::new(&survey.root, &survey.found(), &[]);
    Ok(Some(Rules::new(&plan.rules(&[]))))
}

/// Returns the rules for new files in a repository at or above `directory`, whose git would obey a new submodule too.
fn rules_of_enclosing_repository(directory: &Path) -> io::Result<Option<Rules>> {
    let directory = directory.canonicalize()?;
    if repository::enclosing_tree(&directory).is_none() {
        return Ok(None);
    }
    let root = Root::open(&directory)?;
    let plan = Plan::new(&root, &[], &[]);
    Ok(Some(Rules::new(&plan.rules(&[]))))
}

fn is_protected(rules: Option<&Rules>, path: &Path, is_dir: bool) -> bool {
    let Some(rules) = rules else {
        return false;
    };
    // A link in place of a pinned directory could lead git to other hooks.
    rules.protection(path).is_some() || (!is_dir && rules.is_pinned(path))
}

/// Rules list only the settings and credential files that exist, so a new one has to be recognised by its name.
fn is_settings_or_credential(path: &Path, is_dir: bool) -> bool {
    if path.iter().any(directory::is_package_dir) {
        return false;
    }
    path.iter().any(names::is_settings) || (!is_dir && names::is_credential(path))
}

fn report_protected(paths: &[PathBuf]) {
    if paths.is_empty() {
        return;
    }
    for path in paths.iter().take(MAX_NAMED) {
        display::notice(&format!("Not copied: {}", path.display()));
    }
    if paths.len() > MAX_NAMED {
        display::notice(&format!("Not copied: {} more", paths.len() - MAX_NAMED));
    }
    display::notice(
        "These are credentials, or files that the host executes. To copy one anyway, name it as the source.",
    );
}
