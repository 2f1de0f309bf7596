//! Streams refs, packs and LFS files to a sandbox's daemon, in one `Receive` call.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        Arrival, LfsObject, Part, ReceiveRequest, ReceiveResponse, StatRequest, part::Kind,
        receive_request::Step,
    },
    lfs::{Pointer, object_path},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Delivery, DeliveryReport};
use crate::git::{
    ObjectId, RefName,
    contents::{ExternalContents, Submodule},
    lfs::LfsClient,
    pack::PackStream,
    source::Source,
    storage_error,
};

const CHUNK_BYTES: u64 = 256 * 1024;
const MAX_QUEUED_STEPS: usize = 8;

pub(super) type Branches<'a> = BTreeMap<&'a RefName, &'a ObjectId>;

pub(super) struct Transfer<'a> {
    pub source: &'a Source,
    /// The first message, which describes the refs.
    pub arrival: Arrival,
    /// Pack files that are sent unchanged, with their indexes.
    pub existing_packs: Vec<PathBuf>,
    /// A pack made for this transfer. May be empty.
    pub pack: PackStream,
    /// The commit whose LFS files are sent.
    pub commit: Option<&'a ObjectId>,
    /// For a fetch, the clone's path in the sandbox. LFS files that it already has are skipped.
    pub existing_clone: Option<&'a str>,
}

pub(super) struct TransferResult {
    /// Only `bytes`, `missing` and `kept_tags` are set.
    pub report: DeliveryReport,
    /// The submodules of [`Transfer::commit`].
    pub submodules: Vec<Submodule>,
}

impl Delivery<'_> {
    pub(super) async fn send(&self, transfer: Transfer<'_>) -> Result<TransferResult> {
        let (channel, steps) = mpsc::channel(MAX_QUEUED_STEPS);
        let mut repos = self.daemon.repos();
        let (sent, received) = tokio::join!(
            self.send_steps(transfer, channel),
            repos.receive(ReceiverStream::new(steps))
        );
        match (sent, received) {
            (Ok(mut result), Ok(response)) => {
                let ReceiveResponse { kept_tags } = response.into_inner();
                result.report.kept_tags = kept_tags;
                Ok(result)
            }
            // `Cancelled` only means that the daemon stopped reading. The daemon's error then says why.
            (Err(failure), _) if failure.reason != Reason::Cancelled => Err(failure),
            (_, Err(status)) => Err(status.into()),
            (Err(_), Ok(_)) => Err(receiver_closed()),
        }
    }

    /// Takes `channel` by value, so that the daemon's stream ends when this returns, even with an error.
    async fn send_steps(
        &self,
        transfer: Transfer<'_>,
        channel: mpsc::Sender<ReceiveRequest>,
    ) -> Result<TransferResult> {
        let Transfer {
            source,
            arrival,
            existing_packs,
            mut pack,
            commit,
            existing_clone,
        } = transfer;
        let mut sender = StepSender {
            channel,
            sent_bytes: 0,
            total_bytes: 0,
            progress: self.progress,
        };
        let ((), mut contents) = tokio::try_join!(
            sender.send_history(arrival, &existing_packs, &mut pack),
            ExternalContents::list(source, commit)
        )?;
        if let Some(clone_path) = existing_clone {
            let pointers: Vec<_> = contents.lfs_files.keys().cloned().collect();
            for pointer in pointers {
                if self.clone_has_lfs_object(clone_path, &pointer).await {
                    contents.lfs_files.remove(&pointer);
                }
            }
        }
        let missing = self.send_lfs_files(source, &contents, &mut sender).await?;
        sender.send(Step::Commit(true)).await?;
        Ok(TransferResult {
            report: DeliveryReport {
                bytes: sender.sent_bytes,
                missing,
                ..Default::default()
            },
            submodules: contents.submodules,
        })
    }

    async fn clone_has_lfs_object(&self, clone_path: &str, pointer: &Pointer) -> bool {
        let git_dir = Path::new(clone_path).join(".git");
        let path = object_path(&git_dir, &pointer.oid).unwrap_or_default();
        let request = StatRequest {
            path: path.to_string_lossy().into_owned(),
        };
        let Ok(response) = self.daemon.files().stat(request).await else {
            return false;
        };
        let entry = response.into_inner().entry;
        entry.is_some_and(|entry| entry.size == pointer.size)
    }

    /// Sends the LFS files, after downloading those that a mirror lacks. Returns the value of [`DeliveryReport::missing`].
    async fn send_lfs_files(
        &self,
        source: &Source,
        contents: &ExternalContents,
        sender: &mut StepSender<'_>,
    ) -> Result<Vec<(String, String)>> {
        let mut to_download = Vec::new();
        sender.total_bytes = sender.sent_bytes;
        for pointer in contents.lfs_files.keys() {
            sender.total_bytes = sender.total_bytes.saturating_add(pointer.size);
            if stored_lfs_object(source, pointer).is_none() {
                to_download.push(pointer.clone());
            }
        }
        let mut failures = BTreeMap::new();
        if let Some(lease) = &source.lease {
            let lfs = LfsClient {
                host: self.host,
                remote: &lease.remote,
            };
            failures = lfs
                .download(&source.git_dir, &to_download, self.progress)
                .await;
        }
        let mut missing = Vec::new();
        for (pointer, paths) in &contents.lfs_files {
            if let Some(file) = stored_lfs_object(source, pointer) {
                let object = LfsObject {
                    oid: pointer.oid.clone(),
                    paths: paths.clone(),
                };
                sender.send_file(Kind::Lfs(object), &file).await?;
                continue;
            }
            let reason = match failures.get(pointer) {
                Some(failure) => &failure.message,
                None => "the repository on the host does not have it",
            };
            for path in paths {
                let item = format!("LFS file {}", String::from_utf8_lossy(path));
                missing.push((item, reason.to_owned()));
            }
        }
        Ok(missing)
    }
}

fn stored_lfs_object(source: &Source, pointer: &Pointer) -> Option<PathBuf> {
    object_path(&source.git_dir, &pointer.oid).filter(|path| path.exists())
}

/// Builds the fields of the first message that a clone and a fetch share.
pub(super) fn new_arrival(
    source: &Source,
    path: &str,
    remote: &str,
    branches: &Branches<'_>,
    pack: &PackStream,
) -> Arrival {
    let to_strings = |(name, object): (&RefName, &ObjectId)| (name.to_string(), object.to_string());
    let default_branch = source.refs.default_branch.as_ref().map(ToString::to_string);
    Arrival {
        path: path.into(),
        remote: remote.into(),
        url: source.url.clone(),
        branches: branches
            .iter()
            .map(|(name, commit)| to_strings((name, commit)))
            .collect(),
        default_branch: default_branch.unwrap_or_default(),
        tags: source.refs.tags.iter().map(to_strings).collect(),
        shallow: pack.shallow.clone(),
        unshallow: pack.unshallow.clone(),
        ..Default::default()
    }
}

/// Queues messages for the daemon, and reports progress.
struct StepSender<'a> {
    channel: mpsc::Sender<ReceiveRequest>,
    sent_bytes: u64,
    /// The expected total, as far as it is known.
    total_bytes: u64,
    progress: &'a ProgressReporter,
}

impl StepSender<'_> {
    async fn send_history(
        &mut self,
        arrival: Arrival,
        existing_packs: &[PathBuf],
        pack: &mut PackStream,
    ) -> Result<()> {
        let mut files = Vec::new();
        for existing_pack in existing_packs {
            files.push(existing_pack.clone());
            files.push(existing_pack.with_extension("idx"));
        }
        for file in &files {
            self.total_bytes += file.metadata().map_or(0, |metadata| metadata.len());
        }
        self.send(Step::Arrival(arrival)).await?;
        for file in &files {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            self.send_file(Kind::Indexed(name.into_owned()), file)
                .await?;
        }
        // An empty pack is not announced.
        let mut is_announced = false;
        while let Some(chunk) = pack.next_chunk().await? {
            if !is_announced {
                self.start_part(Kind::Pack(true)).await?;
                is_announced = true;
            }
            self.send(Step::Data(chunk)).await?;
        }
        Ok(())
    }

    async fn send_file(&mut self, kind: Kind, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(storage_error)?;
        self.start_part(kind).await?;
        loop {
            let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
            (&file)
                .take(CHUNK_BYTES)
                .read_to_end(&mut chunk)
                .map_err(storage_error)?;
            if chunk.is_empty() {
                return Ok(());
            }
            self.send(Step::Data(chunk.into())).await?;
        }
    }

    async fn start_part(&mut self, kind: Kind) -> Result<()> {
        self.send(Step::Part(Part { kind: Some(kind) })).await
    }

    async fn send(&mut self, step: Step) -> Result<()> {
        if let Step::Data(data) = &step {
            self.sent_bytes += data.len() as u64;
            self.progress
                .bytes("Sending to the sandbox", self.sent_bytes, self.total_bytes);
        }
        let request = ReceiveRequest { step: Some(step) };
        self.channel
            .send(request)
            .await
            .map_err(|_| receiver_closed())
    }
}

fn receiver_closed() -> Failure {
    Reason::Cancelled.because("the sandbox stopped taking the transfer")
}
