//! The `snapshot`, `fork` and `rollback` commands.

use bytesize::ByteSize;
use sandboxctl_config::DurationSetting;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Result,
    controller::{
        self, CreateSnapshotRequest, ForkRequest, ListSnapshotsRequest, RemoveSnapshotRequest,
        RollbackRequest,
    },
};
use serde_json::{Value, json};

use crate::{
    args::{CreateSnapshot, Fork, OutputOptions, Snapshot},
    display,
};

/// Returns the exit code.
pub(crate) async fn run(client: &Client, command: Snapshot) -> Result<u8> {
    match command {
        Snapshot::Create(args) => create(client, args).await?,
        Snapshot::Ls { label, listing } => list(client, label, listing).await?,
        Snapshot::Rm { ids, label } => return remove_all(client, ids, label).await,
    }
    Ok(0)
}

async fn create(client: &Client, args: CreateSnapshot) -> Result<()> {
    let request = CreateSnapshotRequest {
        sandbox: args.id,
        name: args.name,
        labels: args.label.into_iter().collect(),
        ttl_ms: args.ttl.map_or(0, DurationSetting::ms),
        lease_ms: args.lease.map_or(0, DurationSetting::ms),
    };
    let response = client.snapshots().create_snapshot(request).await?;
    display::line(&response.into_inner().snapshot.unwrap_or_default().id);
    Ok(())
}

async fn list(client: &Client, labels: Vec<String>, listing: OutputOptions) -> Result<()> {
    let request = ListSnapshotsRequest {
        labels,
        skip_sizes: false,
    };
    let response = client.snapshots().list_snapshots(request).await?;
    let snapshots = response.into_inner().snapshots;
    if listing.json {
        display::json(&snapshots.iter().map(to_json).collect());
    } else {
        let header = [
            "id", "name", "backend", "profile", "sandbox", "team", "created", "size", "expires",
        ];
        display::table_with_header(header, snapshots.into_iter().map(to_row));
    }
    Ok(())
}

fn to_json(snapshot: &controller::Snapshot) -> Value {
    json!({
        "id": snapshot.id,
        "name": snapshot.name,
        "backend": snapshot.backend,
        "profile": snapshot.profile,
        "sandbox": snapshot.sandbox,
        "team": snapshot.team,
        "created": display::time(snapshot.created_ms),
        "labels": snapshot.labels,
        "size_bytes": snapshot.size_bytes,
        "expires": snapshot.expires_ms.map(display::time),
        "lease_ms": snapshot.lease_ms,
    })
}

fn to_row(snapshot: controller::Snapshot) -> [String; 9] {
    [
        snapshot.id,
        snapshot.name,
        snapshot.backend,
        snapshot.profile,
        snapshot.sandbox,
        snapshot.team,
        display::time(snapshot.created_ms),
        snapshot
            .size_bytes
            .map(|bytes| ByteSize(bytes).to_string())
            .unwrap_or_default(),
        snapshot.expires_ms.map(display::time).unwrap_or_default(),
    ]
}

/// A snapshot that cannot be removed does not stop the removal of the others.
async fn remove_all(client: &Client, mut ids: Vec<String>, labels: Vec<String>) -> Result<u8> {
    if !labels.is_empty() {
        let request = ListSnapshotsRequest {
            labels,
            skip_sizes: true,
        };
        let response = client.snapshots().list_snapshots(request).await?;
        for snapshot in response.into_inner().snapshots {
            // A controller of an earlier release ignores the filter, and lists every snapshot without labels.
            if !snapshot.labels.is_empty() {
                display::line(&snapshot.id);
                ids.push(snapshot.id);
            }
        }
    }
    let mut exit_code = 0;
    for snapshot in ids {
        let request = RemoveSnapshotRequest { snapshot };
        if let Err(status) = client.snapshots().remove_snapshot(request).await {
            display::error(&status.into());
            exit_code = 1;
        }
    }
    Ok(exit_code)
}

pub(crate) async fn rollback(
    client: &Client,
    sandbox: String,
    snapshot: Option<String>,
    before_call: Option<String>,
) -> Result<()> {
    let request = RollbackRequest {
        sandbox,
        snapshot: snapshot.unwrap_or_default(),
        before_call: before_call.unwrap_or_default(),
    };
    client.snapshots().rollback(request).await?;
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
