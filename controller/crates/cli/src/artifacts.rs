//! `artifacts`.

use std::{
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxctl_server::client::{Client, text};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Artifact, GetArtifactRequest, ListArtifactsRequest, RemoveArtifactRequest},
};
use serde_json::json;

use super::{args::Artifacts, display};

pub(super) async fn artifacts(client: &Client, command: Artifacts) -> Result<()> {
    match command {
        Artifacts::Ls {
            id: sandbox,
            listing,
        } => {
            let all = client
                .artifacts()
                .list_artifacts(ListArtifactsRequest { sandbox })
                .await?
                .into_inner()
                .artifacts
                .into_iter();
            if listing.json {
                let facts = |Artifact {
                                 id,
                                 team,
                                 sandbox,
                                 name,
                                 media_type,
                                 size,
                                 sha256,
                                 created_ms,
                             }| json!({"id": id, "name": name, "size": size, "media_type": media_type, "sha256": sha256, "sandbox": sandbox, "team": team, "created": display::time(created_ms)});
                display::json(&all.map(facts).collect());
            } else {
                let rows = all.map(|one| {
                    [
                        one.id,
                        one.name,
                        bytesize::ByteSize(one.size).to_string(),
                        one.sandbox,
                        one.team,
                        display::time(one.created_ms),
                    ]
                    .map(Some)
                });
                display::records(
                    ["id", "name", "size", "sandbox", "team", "created"],
                    rows,
                    listing,
                );
            }
        }
        Artifacts::Get { artifact, path } => get(client, artifact, path).await?,
        Artifacts::Rm { artifacts } => {
            for artifact in artifacts {
                client
                    .artifacts()
                    .remove_artifact(RemoveArtifactRequest { artifact })
                    .await?;
            }
        }
    }
    Ok(())
}

async fn get(client: &Client, artifact: String, path: PathBuf) -> Result<()> {
    let mut pieces = client
        .artifacts()
        .get_artifact(GetArtifactRequest { artifact })
        .await?
        .into_inner();
    let name = pieces
        .message()
        .await?
        .and_then(|first| first.artifact)
        .unwrap_or_default()
        .name;
    if path == Path::new("-") {
        while let Some(piece) = pieces.message().await? {
            display::write(&piece.data);
        }
        return Ok(());
    }
    // A model chose the name, so that replaces nothing and hides nothing.
    let is_named_by_model = path.is_dir();
    if is_named_by_model
        && (name.starts_with(['.', '-']) || name.contains('/') || name.contains(text::is_deceptive))
    {
        return Err(Reason::InvalidInput
            .because(format!("the artifact is named {name:?}"))
            .hint("give the file's path yourself"));
    }
    let path = if is_named_by_model {
        path.join(name)
    } else {
        path
    };
    let cannot = |error| {
        Failure::io(format_args!("write {}", path.display()), error).hint("give another path")
    };
    // A pipe or a device must stay what it is.
    if !is_named_by_model && path.metadata().is_ok_and(|facts| !facts.is_file()) {
        let mut device = std::fs::File::options()
            .write(true)
            .open(&path)
            .map_err(cannot)?;
        while let Some(piece) = pieces.message().await? {
            device.write_all(&piece.data).map_err(cannot)?;
        }
        return Ok(());
    }
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(".".as_ref());
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(folder)
        .map_err(cannot)?;
    while let Some(piece) = pieces.message().await? {
        file.write_all(&piece.data).map_err(cannot)?;
    }
    if is_named_by_model {
        file.persist_noclobber(&path)
    } else {
        file.persist(&path)
    }
    .map_err(|error| cannot(error.into()))?;
    display::line(&text::cell(&path.to_string_lossy()));
    Ok(())
}
