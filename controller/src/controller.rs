//! The core that the front ends share: one for each state folder.

use std::{
    fs::{File, TryLockError},
    sync::Arc,
};

use sandboxd_proto::{Failure, Reason, Result};
use tokio_util::sync::CancellationToken;

use crate::{
    approvals::Approvals,
    catalog,
    home::Home,
    sandbox::Sandboxes,
    store::{self, Store},
};

pub(crate) struct Controller {
    pub home: Home,
    pub store: Arc<Store>,
    pub sandboxes: Sandboxes,
    pub approvals: Approvals,
    pub started_ms: i64,
    /// Cancelled to make the controller end.
    pub stopping: CancellationToken,
    _sole: File,
}

impl Controller {
    /// Fails with `AlreadyExists` while another controller has the state. It tidies up after one that was killed.
    pub(crate) fn open(home: &Home) -> Result<Arc<Self>> {
        let home = home.prepare()?;
        let sole = take_lock(&home)?;
        let store = Arc::new(Store::open(&home.state)?);
        // On a full disk this fails, and the controller must still start so that `rm` can make room.
        if let Err(failure) = store.end_open_calls(catalog::cut_off) {
            tracing::error!("{}", failure.message);
        }
        let (sandboxes, abandoned) = Sandboxes::open(home.clone(), store.clone())?;
        let (approvals, stopping) = Default::default();
        let controller =
            Arc::new(Self { home, store, sandboxes, approvals, started_ms: store::now_ms(), stopping, _sole: sole });
        for sandbox in abandoned {
            let controller = controller.clone();
            tokio::spawn(async move { controller.sandboxes.discard(&sandbox).await });
        }
        Ok(controller)
    }

    /// Removes the throwaway sandboxes. The others keep running, for the next controller.
    pub(crate) async fn close(&self) {
        let sandboxes = self.sandboxes.list();
        let throwaway = sandboxes.iter().filter(|sandbox| sandbox.spec.ephemeral);
        futures_util::future::join_all(throwaway.map(|sandbox| self.sandboxes.discard(sandbox))).await;
    }
}

/// The lock ends with the process, however that ends.
pub(crate) fn take_lock(home: &Home) -> Result<File> {
    let path = home.state.join("controller.lock");
    let cannot = |error| Failure::io(format_args!("lock {}", path.display()), error);
    let file = File::create(&path).map_err(cannot)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(cannot(error)),
        Err(TryLockError::WouldBlock) => Err(Reason::AlreadyExists
            .because(format!("a controller is already running on {}", home.state.display()))
            .hint("run `sandboxctl stop` first; sandboxes keep running")),
    }
}
