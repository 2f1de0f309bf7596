//! `snapshot` and `fork`.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{CreateSnapshotRequest, ForkRequest, ListSnapshotsRequest, RemoveSnapshotRequest},
};

use super::{
    args::{Fork, Snapshot},
    display,
};

pub(super) async fn snapshot(client: &Client, command: Snapshot) -> Result<()> {
    let mut snapshots = client.snapshots();
    match command {
        Snapshot::Create { id, name } => {
            let taken = snapshots
                .create_snapshot(CreateSnapshotRequest { sandbox: id, name })
                .await?;
            display::line(&taken.into_inner().snapshot.unwrap_or_default().id);
        }
        Snapshot::Ls(listing) => {
            let all = snapshots
                .list_snapshots(ListSnapshotsRequest {})
                .await?
                .into_inner()
                .snapshots
                .into_iter();
            let rows = all.map(|s| {
                [
                    s.id,
                    s.name,
                    s.backend,
                    s.profile,
                    s.sandbox,
                    s.team,
                    display::time(s.created_ms),
                ]
                .map(Some)
            });
            display::records(
                [
                    "id", "name", "backend", "profile", "sandbox", "team", "created",
                ],
                rows,
                listing,
            );
        }
        Snapshot::Rm { ids } => {
            for snapshot in ids {
                snapshots
                    .remove_snapshot(RemoveSnapshotRequest { snapshot })
                    .await?;
            }
        }
    }
    Ok(())
}

pub(super) async fn fork(
    client: &Client,
    Fork {
        id,
        count,
        name,
        label,
        lifetimes,
    }: Fork,
) -> Result<()> {
    let request = ForkRequest {
        sandbox: id,
        count,
        name,
        labels: label.into_iter().collect(),
        lifetimes: Some(lifetimes.into()),
    };
    client
        .snapshots()
        .fork(request)
        .await?
        .into_inner()
        .sandboxes
        .iter()
        .for_each(|fork| display::line(&fork.id));
    Ok(())
}
