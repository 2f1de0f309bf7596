//! Copies files from the host into a sandbox.

use std::io::{self, Write};

use sandboxctl_server::client::Client;
use sandboxd_archive::{Packer, SplitLinks, channel::Writer};
use sandboxd_proto::{
    Failure, Result,
    controller::UploadRequest,
    daemon::{Destination, UnpackRequest, unpack_request::Step},
    transport::CHUNK,
};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;

use super::{report_skipped, report_split_links};

pub(crate) type Archive = Packer<Box<dyn Write>>;

/// Uploads the archive that `pack` writes, as `name` at `path`. The sandbox changes only if `pack` succeeds.
pub(crate) async fn upload(
    client: &Client,
    sandbox: &str,
    name: &str,
    path: &str,
    pack: impl FnOnce(&mut Archive) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, requests) = mpsc::channel(8);
    let destination = Destination {
        path: path.into(),
        name: name.into(),
        ..Default::default()
    };
    let _ = sender.try_send(UploadRequest {
        sandbox: sandbox.into(),
        ..request(Step::Destination(destination))
    });
    let packing = spawn_blocking(move || send_archive(sender, pack));
    let response = client
        .transfers()
        .upload(ReceiverStream::new(requests))
        .await;
    let skipped = match packing.await.map_err(io::Error::other).flatten() {
        Ok(skipped) => skipped,
        // The controller stopped reading, and its response says why.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(error) => return Err(Failure::io("copy from the host", error)),
    };
    let unpacked = response?.into_inner().unpacked.unwrap_or_default();
    report_skipped(skipped);
    report_split_links(&SplitLinks {
        count: unpacked.split_count,
        paths: unpacked.split_paths,
    });
    Ok(())
}

/// Sends the archive and then the commit. Returns the number of files that were skipped.
fn send_archive(
    sender: mpsc::Sender<UploadRequest>,
    pack: impl FnOnce(&mut Archive) -> io::Result<()>,
) -> io::Result<u64> {
    let data_sender = sender.clone();
    let writer = Writer::new(CHUNK, move |chunk| {
        let sent = data_sender.blocking_send(request(Step::Data(chunk)));
        sent.is_ok()
    });
    let mut archive: Archive = Packer::new(Box::new(writer));
    pack(&mut archive)?;
    let skipped = archive.finish()?;
    let _ = sender.blocking_send(request(Step::Commit(true)));
    Ok(skipped)
}

/// Only the first request of an upload needs to name the sandbox.
fn request(step: Step) -> UploadRequest {
    UploadRequest {
        sandbox: String::new(),
        step: Some(UnpackRequest { step: Some(step) }),
    }
}
