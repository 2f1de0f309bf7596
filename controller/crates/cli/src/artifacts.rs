//! The `artifacts` commands.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxctl_server::client::{Client, text};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        Artifact, GetArtifactRequest, GetArtifactResponse, ListArtifactsRequest,
        RemoveArtifactRequest,
    },
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tonic::Streaming;

use crate::{
    args::{Artifacts, OutputOptions},
    display,
};

type Chunks = Streaming<GetArtifactResponse>;

pub(crate) async fn run(client: &Client, command: Artifacts) -> Result<()> {
    match command {
        Artifacts::Ls { id, listing } => list(client, id, listing).await,
        Artifacts::Get { artifact, path } => get(client, artifact, path).await,
        Artifacts::Rm { artifacts } => {
            for artifact in artifacts {
                let request = RemoveArtifactRequest { artifact };
                client.artifacts().remove_artifact(request).await?;
            }
            Ok(())
        }
    }
}

async fn list(client: &Client, sandbox: Option<String>, listing: OutputOptions) -> Result<()> {
    let request = ListArtifactsRequest { sandbox };
    let response = client.artifacts().list_artifacts(request).await?;
    let artifacts = response.into_inner().artifacts.into_iter();
    if listing.json {
        display::json(&artifacts.map(to_json).collect());
    } else {
        let header = ["ID", "NAME", "SIZE", "SANDBOX", "TEAM", "CREATED"];
        display::table_with_header(header, artifacts.map(to_row));
    }
    Ok(())
}

fn to_row(artifact: Artifact) -> [String; 6] {
    [
        artifact.id,
        artifact.name,
        bytesize::ByteSize(artifact.size).to_string(),
        artifact.sandbox,
        artifact.team,
        display::time(artifact.created_ms),
    ]
}

fn to_json(artifact: Artifact) -> Value {
    json!({
        "id": artifact.id,
        "name": artifact.name,
        "size": artifact.size,
        "media_type": artifact.media_type,
        "sha256": artifact.sha256,
        "sandbox": artifact.sandbox,
        "team": artifact.team,
        "created": display::time(artifact.created_ms),
    })
}

async fn get(client: &Client, artifact: String, mut path: PathBuf) -> Result<()> {
    let request = GetArtifactRequest { artifact };
    let mut chunks = client.artifacts().get_artifact(request).await?.into_inner();
    let header = chunks.message().await?.unwrap_or_default();
    let name = header.artifact.unwrap_or_default().name;
    if path == Path::new("-") {
        while let Some(chunk) = chunks.message().await? {
            display::write(&chunk.data);
        }
        return Ok(());
    }
    // A model chose the artifact's name, so a file of that name must not be hidden or replace another.
    let uses_artifact_name = path.is_dir();
    if uses_artifact_name {
        validate_file_name(&name)?;
        path.push(name);
    } else if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        // A pipe or a device is written in place, since a rename would replace it with a regular file.
        let opened = File::options().write(true).open(&path);
        let mut device = opened.map_err(|error| write_failure(&path, error))?;
        return write_chunks(&mut chunks, &mut device, &path).await;
    }
    let mut file = temp_file_beside(&path).map_err(|error| write_failure(&path, error))?;
    write_chunks(&mut chunks, &mut file, &path).await?;
    let persisted = if uses_artifact_name {
        file.persist_noclobber(&path)
    } else {
        file.persist(&path)
    };
    persisted.map_err(|error| write_failure(&path, error.into()))?;
    display::line(&text::sanitize_line(&path.to_string_lossy()));
    Ok(())
}

fn validate_file_name(name: &str) -> Result<()> {
    if name.starts_with(['.', '-']) || name.contains('/') || name.contains(text::is_deceptive) {
        return Err(Reason::InvalidInput
            .because(format!(
                "the artifact's name {name:?} is not a safe file name"
            ))
            .hint("specify the path of the output file"));
    }
    Ok(())
}

fn temp_file_beside(path: &Path) -> io::Result<NamedTempFile> {
    let directory = match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    };
    tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(directory)
}

async fn write_chunks(chunks: &mut Chunks, file: &mut impl Write, path: &Path) -> Result<()> {
    while let Some(chunk) = chunks.message().await? {
        file.write_all(&chunk.data)
            .map_err(|error| write_failure(path, error))?;
    }
    Ok(())
}

fn write_failure(path: &Path, error: io::Error) -> Failure {
    Failure::io(format_args!("write {}", path.display()), error).hint("choose another path")
}
