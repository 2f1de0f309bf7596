//! Lists all that a sandbox can write to, for the disk watchdogs.

use sandboxctl_sandbox::backend::{Footprint, SandboxContext};
use sandboxd_proto::{Result, layers::WORK};

use crate::{jail, machine, settings::LocalSettings, storage};

pub(crate) async fn find(sandbox: &SandboxContext, settings: &LocalSettings) -> Result<Footprint> {
    let layers = &sandbox.host.layers;
    let stack = storage::stack(sandbox, settings)?;
    let owners = storage::owners(layers, settings, &stack).await?;
    let snapshot_layers = &stack[settings.image_layer_count()..stack.len() - 1];
    Ok(Footprint {
        daemon_pid: machine::observe(sandbox).daemon_pid,
        top_layer: layers.files(stack.top()),
        snapshot_layers: snapshot_layers
            .iter()
            .map(|layer| layers.files(layer))
            .collect(),
        other_paths: vec![
            layers.path(stack.top()).join(WORK),
            jail::hosts_path(sandbox),
        ],
        inherited_bytes: 0,
        owners: Some(owners),
        quota: storage::quota(sandbox, &stack),
    })
}
