//! The `snapshot` and `fork` commands.

use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{CreateSnapshotRequest, ForkRequest, ListSnapshotsRequest, RemoveSnapshotRequest},
};

use crate::{
    args::{Fork, OutputOptions, Snapshot},
    display,
};

pub(crate) async fn run(client: &Client, command: Snapshot) -> Result<()> {
    match command {
        Snapshot::Create { id, name } => {
            let request = CreateSnapshotRequest { sandbox: id, name };
            let response = client.snapshots().create_snapshot(request).await?;
            display::line(&response.into_inner().snapshot.unwrap_or_default().id);
        }
        Snapshot::Ls(listing) => list(client, listing).await?,
        Snapshot::Rm { ids } => {
            for snapshot in ids {
                let request = RemoveSnapshotRequest { snapshot };
                client.snapshots().remove_snapshot(request).await?;
            }
        }
    }
    Ok(())
}

async fn list(client: &Client, listing: OutputOptions) -> Result<()> {
    let request = ListSnapshotsRequest {};
    let response = client.snapshots().list_snapshots(request).await?;
    let fields = [
        "id", "name", "backend", "profile", "sandbox", "team", "created",
    ];
    let rows = response.into_inner().snapshots.into_iter().map(|snapshot| {
        [
            snapshot.id,
            snapshot.name,
            snapshot.backend,
            snapshot.profile,
            snapshot.sandbox,
            snapshot.team,
            display::time(snapshot.created_ms),
        ]
        .map(Some)
    });
    display::records(fields, rows, listing);
    Ok(())
}

pub(crate) async fn fork(client: &Client, args: Fork) -> Result<()> {
    let request = ForkRequest {
        sandbox: args.id,
        count: args.count,
        name: args.name,
        labels: args.label.into_iter().collect(),
        lifetimes: Some(args.lifetimes.into()),
    };
    let response = client.snapshots().fork(request).await?;
    for fork in response.into_inner().sandboxes {
        display::line(&fork.id);
    }
    Ok(())
}
