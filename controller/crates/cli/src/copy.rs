//! `cp`, and the upload that `--copy` shares with it. The host's files are read and written here, with the user's rights.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use sandboxctl_host::{
    folder,
    folder::{Plan, Root, Survey, repository},
};
use sandboxctl_server::client::Client;
use sandboxd_archive::{
    Packer, SplitLinks, Staged,
    channel::{self, Piece, Writer},
    item_name,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{DownloadRequest, UploadRequest},
    daemon::{Destination, UnpackRequest, unpack_request::Step},
    host_files::{Rules, names},
    transport::CHUNK,
};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

use super::display;

/// What one copy may bring to the host's disk.
const MAX_DOWNLOAD: u64 = 32 << 30;

/// How many files a note names. The list may come from a sandbox.
const MAX_NAMED: usize = 20;

pub(super) type Archive = Packer<Box<dyn Write>>;

pub(super) async fn cp(client: &Client, source: &str, destination: &str) -> Result<()> {
    match (in_sandbox(source), in_sandbox(destination)) {
        _ if source == "-" || destination == "-" => Err(Reason::InvalidInput
            .because("cp takes files, and not standard input or output")
            .hint("use `sandboxctl exec -i ID -- cat`")),
        (Some((sandbox, path)), None) => download(client, sandbox, path, destination).await,
        (None, Some((sandbox, path))) => {
            let (name, source) = (item_name(source), source.to_owned());
            upload(client, sandbox, name, path, move |packer| {
                packer.tree(source.as_ref(), item_name(&source).as_ref())
            })
            .await
        }
        _ => Err(Reason::InvalidInput
            .because("exactly one of the two paths must be in a sandbox")
            .hint("write that one as ID:PATH, and a host path that holds a colon as ./NAME")),
    }
}

fn in_sandbox(argument: &str) -> Option<(&str, &str)> {
    argument
        .split_once(':')
        .filter(|(sandbox, _)| !sandbox.contains('/'))
}

/// Sends what `pack` writes. Nothing lands unless all of it was read.
pub(super) async fn upload(
    client: &Client,
    sandbox: &str,
    name: &str,
    path: &str,
    pack: impl FnOnce(&mut Archive) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, steps) = mpsc::channel(8);
    let request = |step| UploadRequest {
        sandbox: String::new(),
        step: Some(UnpackRequest { step: Some(step) }),
    };
    let first = UploadRequest {
        sandbox: sandbox.into(),
        ..request(Step::Destination(Destination {
            path: path.into(),
            name: name.into(),
        }))
    };
    let _ = sender.try_send(first);
    let packing = spawn_blocking(move || {
        let data = sender.clone();
        let mut packer: Archive = Packer::new(Box::new(Writer::new(CHUNK, move |piece| {
            data.blocking_send(request(Step::Data(piece))).is_ok()
        })));
        pack(&mut packer)?;
        let skipped = packer.finish()?;
        let _ = sender.blocking_send(request(Step::Commit(true)));
        Ok(skipped)
    });
    let sent = client.transfers().upload(ReceiverStream::new(steps)).await;
    let skipped = match packing.await.map_err(io::Error::other).flatten() {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            return Err(Failure::io("copy from the host", error));
        }
        packed => packed.unwrap_or(0),
    };
    let unpacked = sent?.into_inner().unpacked.unwrap_or_default();
    report_skipped(skipped);
    report_split_links(&SplitLinks {
        count: unpacked.split_count,
        paths: unpacked.split_paths,
    });
    Ok(())
}

async fn download(client: &Client, sandbox: &str, path: &str, destination: &str) -> Result<()> {
    let mut stream = client
        .transfers()
        .download(DownloadRequest {
            sandbox: sandbox.into(),
            path: path.into(),
        })
        .await?
        .into_inner();
    // A source that is missing must leave no folder behind, so the first piece comes before anything is made.
    let mut next = stream.message().await?;
    let ((pieces, archive), name, destination) = (
        channel::reader(),
        item_name(path).to_owned(),
        Path::new(destination).to_owned(),
    );
    let unpacking = spawn_blocking(move || {
        let inside = rules_of_existing_folder(&destination.join(&name))?;
        let staged = Staged::unpack(archive, &name, &destination, MAX_DOWNLOAD)?;
        let (parent, item) = staged.destination();
        let item = if item == "." {
            Path::new("")
        } else {
            Path::new(item)
        };
        // An item that is itself protected is what the user has asked for by name.
        let around =
            rules_of_enclosing_repository(parent)?.filter(|rules| rules.protection(item).is_none());
        if inside.is_some() || around.is_some() {
            report_spared(&staged.spare(|path, is_folder| {
                let is_new = parent.join(item).join(path).symlink_metadata().is_err();
                is_protected(inside.as_ref(), path, is_folder)
                    || is_protected(around.as_ref(), &item.join(path), is_folder)
                    || (is_new && is_settings_or_credential(path, is_folder))
            })?);
        }
        staged.commit()
    });
    let receive = async move {
        let mut skipped = 0;
        while let Some(piece) = next.and_then(|message| message.piece) {
            skipped = piece.skipped;
            if pieces.send(Piece::Data(piece.data)).await.is_err() {
                break;
            }
            next = stream.message().await?;
        }
        let _ = pieces.send(Piece::End).await;
        Ok::<_, Failure>(skipped)
    };
    let received = tokio::select! {
        received = receive => received,
        _ = tokio::signal::ctrl_c() => Err(Reason::Cancelled.because("the copy was interrupted, and nothing was changed")),
    };
    let unpacked = unpacking.await.map_err(io::Error::other).flatten();
    let skipped = received?;
    let split_links = unpacked.map_err(|error| Failure::io("copy to the host", error))?;
    report_skipped(skipped);
    report_split_links(&split_links);
    Ok(())
}

/// The rules of the folder that a copy will be merged into. A new or an empty folder has nothing to protect.
fn rules_of_existing_folder(folder: &Path) -> io::Result<Option<Rules>> {
    if !fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Ok(None);
    }
    let survey = Survey::once(&folder.canonicalize()?)?;
    Ok(Some(Rules::new(
        &Plan::new(&survey.root, &survey.found(), &[]).rules(&[]),
    )))
}

/// The rules that a repository at or above `folder` sets for what is put into it. Its git would obey a new submodule too.
fn rules_of_enclosing_repository(folder: &Path) -> io::Result<Option<Rules>> {
    let folder = folder.canonicalize()?;
    if repository::enclosing_tree(&folder).is_none() {
        return Ok(None);
    }
    Ok(Some(Rules::new(
        &Plan::new(&Root::open(&folder)?, &[], &[]).rules(&[]),
    )))
}

/// A link in the place of a pinned folder could lead git to other hooks.
fn is_protected(rules: Option<&Rules>, path: &Path, is_folder: bool) -> bool {
    rules.is_some_and(|rules| {
        rules.protection(path).is_some() || (!is_folder && rules.is_pinned(path))
    })
}

/// Rules list the settings and credentials that exist, so one that a copy would add is known only by its name.
fn is_settings_or_credential(path: &Path, is_folder: bool) -> bool {
    !path.iter().any(folder::is_package_folder)
        && (path.iter().any(names::is_settings) || (!is_folder && names::is_credential(path)))
}

fn report_spared(paths: &[PathBuf]) {
    for path in paths.iter().take(MAX_NAMED) {
        display::tell(&format!("Not copied: {}", path.display()));
    }
    if paths.len() > MAX_NAMED {
        display::tell(&format!("Not copied: {} more", paths.len() - MAX_NAMED));
    }
    if !paths.is_empty() {
        display::tell(
            "Those are credentials, or files that the host runs. To copy one, name it as the source.",
        );
    }
}

fn report_split_links(SplitLinks { count, paths }: &SplitLinks) {
    let named = &paths[..paths.len().min(MAX_NAMED)];
    for path in named {
        display::tell(&format!(
            "note: {path:?} was split from its other hard links, which keep the old content"
        ));
    }
    let unnamed = count.saturating_sub(named.len() as u64);
    if unnamed > 0 {
        display::tell(&format!("note: the same goes for {unnamed} more"));
    }
}

fn report_skipped(skipped: u64) {
    if skipped > 0 {
        display::tell(&format!(
            "Left out {skipped} of the files, which are sockets, pipes, devices or withheld"
        ));
    }
}
