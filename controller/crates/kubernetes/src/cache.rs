//! Opens each cluster once, and shares it between sandboxes.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use sandboxctl_host::{id::new_id, lock};
use sandboxctl_sandbox::backend::state_write_error;
use sandboxd_proto::{Failure, Result};
use tokio::time;

use crate::{
    cluster::{API_TIMEOUT, Cluster},
    errors::{no_credential, timeout_error},
    kubeconfig,
    settings::ClusterAddress,
};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The clusters that this controller has used.
#[derive(Default)]
pub(crate) struct ClusterCache {
    open: Mutex<BTreeMap<ClusterAddress, Arc<Cluster>>>,
    /// For each address, a lock that is held while its cluster is opened.
    opening: Mutex<BTreeMap<ClusterAddress, Arc<tokio::sync::Mutex<()>>>>,
}

impl ClusterCache {
    pub(crate) async fn get(
        &self,
        address: &ClusterAddress,
        state_dir: &Path,
    ) -> Result<Arc<Cluster>> {
        if let Some(cluster) = self.cached(address) {
            return Ok(cluster);
        }
        let open_lock = lock(&self.opening)
            .entry(address.clone())
            .or_default()
            .clone();
        let _guard = time::timeout(3 * API_TIMEOUT, open_lock.lock())
            .await
            .map_err(|_| timeout_error(&address.server))?;
        if let Some(cluster) = self.cached(address) {
            return Ok(cluster);
        }
        let cluster = self.connect(address.clone(), state_dir).await?;
        let previous = lock(&self.open).insert(address.clone(), cluster.clone());
        if previous.is_none() {
            // Any helper pods are left from an earlier controller.
            for (name, _) in cluster.watch.helpers() {
                cluster.watch.forget(&name);
                cluster.delete_pod_in_background(name);
            }
        }
        Ok(cluster)
    }

    fn cached(&self, address: &ClusterAddress) -> Option<Arc<Cluster>> {
        let cluster = lock(&self.open).get(address)?.clone();
        if cluster.has_expired() {
            None
        } else {
            Some(cluster)
        }
    }

    async fn connect(&self, address: ClusterAddress, state_dir: &Path) -> Result<Arc<Cluster>> {
        let config = kubeconfig::load(&address.kubeconfig, address.context.clone())
            .await?
            .config;
        let controller_id = self.controller_id(state_dir)?;
        // kube waits for a credential plugin without yielding.
        let task =
            tokio::task::spawn_blocking(move || Cluster::new(&address, config, controller_id));
        let Ok(Ok(result)) = time::timeout(API_TIMEOUT, task).await else {
            return Err(no_credential());
        };
        let cluster = Arc::new(result?);
        cluster.watch.wait_for_first_list().await?;
        Ok(cluster)
    }

    /// Deletes the helper pods of every cluster, as the controller ends.
    pub(crate) async fn close(&self) {
        let open = std::mem::take(&mut *lock(&self.open));
        let deletions = open.values().map(|cluster| cluster.delete_helpers());
        let _ = time::timeout(CLOSE_TIMEOUT, join_all(deletions)).await;
    }

    /// The ID that marks this controller's objects. It is created on first use, and kept in `state_dir`.
    fn controller_id(&self, state_dir: &Path) -> Result<String> {
        let id_file = state_dir.join("controller-id");
        let _guard = lock(&self.opening);
        match fs::read_to_string(&id_file) {
            Ok(id) => return Ok(id),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                return Err(Failure::io(
                    format_args!("read {}", id_file.display()),
                    error,
                ));
            }
        }
        let id = new_id(6)?;
        write_durably(&id_file, &id).map_err(state_write_error)?;
        Ok(id)
    }
}

fn write_durably(path: &Path, content: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(content.as_bytes())?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    fs::File::open(directory)?.sync_all()
}
