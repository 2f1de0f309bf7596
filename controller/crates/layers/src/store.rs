//! Creates layers, and records who holds them.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use sandboxctl_host::{blocking, id::new_id, keyed_locks::KeyedLocks, lock, store::Store};
use sandboxd_proto::{Failure, Result, daemon::Ids, layers::FILES};
use tokio::{runtime::Handle, sync::OnceCell};

use crate::{OverlaySupport, Owners, Stack, collect::Pins};

/// What a stack of layers belongs to. Each variant has an ID.
#[derive(Clone, Copy)]
pub enum Holder<'a> {
    Sandbox(&'a str),
    Snapshot(&'a str),
    Image(&'a str),
}

impl Holder<'_> {
    /// The store keeps this key, so a change here is a change of format.
    pub(crate) fn key(self) -> String {
        match self {
            Self::Sandbox(id) => format!("sandbox:{id}"),
            Self::Snapshot(id) => format!("snapshot:{id}"),
            Self::Image(id) => format!("image:{id}"),
        }
    }
}

pub struct Layers {
    pub(crate) directory: PathBuf,
    /// The daemon's executable, which has the helpers.
    pub(crate) program: PathBuf,
    pub(crate) store: Arc<Store>,
    pub(crate) pins: Mutex<Pins>,
    pub(crate) merge_locks: KeyedLocks,
    pub(crate) runtime: Handle,
    pub(crate) image_owners: OnceCell<Owners>,
    /// Set once an overlay has been mounted: at index 0 a plain one, and at index 1 an ID-mapped one.
    pub(crate) working_overlays: [OnceCell<OverlaySupport>; 2],
    to_drop_after_sync: mpsc::Sender<Box<dyn Send>>,
}

impl Layers {
    /// Opens the store in the state directory, and starts to delete what an earlier controller left half done.
    pub fn open(store: Arc<Store>, state: &Path, program: PathBuf) -> Result<Arc<Self>> {
        let directory = state.join("layers");
        // A sandbox's user starts in this directory, and never sees its parent.
        create_directory(&directory, None).map_err(write_error)?;
        let disk = File::open(&directory).map_err(write_error)?;
        let (to_drop_after_sync, queue) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || sync_and_drop(&disk, &queue))
            .map_err(|error| Failure::io("start a thread", error))?;
        let layers = Arc::new(Self {
            directory,
            program,
            store,
            pins: Mutex::default(),
            merge_locks: KeyedLocks::default(),
            runtime: Handle::current(),
            image_owners: OnceCell::new(),
            working_overlays: Default::default(),
            to_drop_after_sync,
        });
        let unheld = layers.store.unheld_layers()?;
        let leftovers = Stack::pin(&layers, &mut lock(&layers.pins), unheld);
        // Unpinning a layer that nothing holds deletes it.
        drop(leftovers);
        Ok(layers)
    }

    /// Creates an empty layer, as a stack of one.
    pub fn create(self: &Arc<Self>, owners: &Owners) -> Result<Stack> {
        let id = new_id(6)?;
        // The row comes first, because only a layer with a row is ever collected.
        self.store.add_layer(&id, owners.mode.is_some())?;
        let layer = Stack::pin(self, &mut lock(&self.pins), vec![id.clone()]);
        for directory in [self.path(&id), self.files(&id)] {
            create_directory(&directory, Some(owners.host_root)).map_err(write_error)?;
        }
        Ok(layer)
    }

    /// A stack of no layers.
    pub fn empty(self: &Arc<Self>) -> Stack {
        Stack::pin(self, &mut lock(&self.pins), Vec::new())
    }

    /// The layers of a holder. The stack is empty if it has none.
    pub fn stack(self: &Arc<Self>, holder: Holder<'_>) -> Result<Stack> {
        let mut pins = lock(&self.pins);
        let ids = self.store.stack(&holder.key())?;
        Ok(Stack::pin(self, &mut pins, ids))
    }

    /// Makes `stack` the layers of a holder. Those that it held before are deleted in the background, if nothing else uses them.
    pub fn set_stack(self: &Arc<Self>, holder: Holder<'_>, stack: &Stack) -> Result<()> {
        let previous = self.stack(holder)?;
        self.store.set_stack(&holder.key(), stack)?;
        if !previous.is_empty() {
            // A power cut could bring the previous list back, so its layers stay until the new one is on disk.
            self.drop_after_sync(previous);
        }
        Ok(())
    }

    /// Pins these layers, unless one of them has been deleted.
    pub fn find(self: &Arc<Self>, ids: &[String]) -> Result<Option<Stack>> {
        let mut pins = lock(&self.pins);
        for id in ids {
            if pins.is_doomed(id) || !self.store.has_layer(id)? {
                return Ok(None);
            }
        }
        Ok(Some(Stack::pin(self, &mut pins, ids.to_vec())))
    }

    /// Finds the layer that has this digest.
    pub fn find_by_digest(self: &Arc<Self>, digest: &str) -> Result<Option<Stack>> {
        match self.store.layer_by_digest(digest)? {
            Some(id) => self.find(&[id]),
            None => Ok(None),
        }
    }

    /// Records what `layer` was made from: the digest of an archive, or a list of merged layers. It must be on disk.
    ///
    /// Returns the layer to use, which is another if that got the digest first.
    pub fn set_digest(self: &Arc<Self>, layer: Stack, digest: &str) -> Result<Stack> {
        let mut pins = lock(&self.pins);
        match self.store.layer_by_digest(digest)? {
            Some(id) if !pins.is_doomed(&id) => Ok(Stack::pin(self, &mut pins, vec![id])),
            _ => {
                self.store.move_layer_digest(layer.top(), digest)?;
                Ok(layer)
            }
        }
    }

    /// The directory of a layer.
    pub fn path(&self, layer: &str) -> PathBuf {
        self.directory.join(layer)
    }

    /// The directory with a layer's files.
    pub fn files(&self, layer: &str) -> PathBuf {
        self.path(layer).join(FILES)
    }

    /// The owners of a layer that is no part of an image.
    pub fn single_owner(&self, layer: &str) -> Result<Owners> {
        let metadata = fs::metadata(self.path(layer))
            .map_err(|error| Failure::io(format_args!("find the layer {layer}"), error))?;
        Ok(Owners::single(Ids {
            uid: metadata.uid(),
            gid: metadata.gid(),
        }))
    }

    /// Writes all layers to disk, and the record of who holds them.
    pub async fn sync(&self) -> Result<()> {
        let disk = File::open(&self.directory).map_err(write_error)?;
        blocking(move || rustix::fs::syncfs(disk).map_err(write_error)).await
    }

    /// Writes the record of who holds which layers to disk. This does not wait for the layers' files.
    pub fn sync_holders(&self) -> Result<()> {
        self.store.sync()
    }

    /// Does what [`Self::sync`] does, without waiting for it.
    pub fn sync_in_background(&self) {
        self.drop_after_sync(());
    }

    /// Syncs in the background, and then drops `value`.
    pub fn drop_after_sync(&self, value: impl Send + 'static) {
        let _ = self.to_drop_after_sync.send(Box::new(value));
    }
}

/// One sync serves all the requests that were queued before it.
fn sync_and_drop(disk: &File, queue: &mpsc::Receiver<Box<dyn Send>>) {
    while let Ok(first) = queue.recv() {
        let others: Vec<_> = queue.try_iter().collect();
        if let Err(error) = rustix::fs::syncfs(disk) {
            tracing::error!("the layers were not written to disk: {error}");
        }
        drop(first);
        drop(others);
    }
}

pub(crate) fn create_directory(path: &Path, owner: Option<Ids>) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))?;
    chown(path, owner.map(|ids| ids.uid), owner.map(|ids| ids.gid))
}

pub(crate) fn write_error(error: impl Into<io::Error>) -> Failure {
    Failure::io("write the layer store", error)
}
