//! `image pull`, `import`, `export`, `ls`, `rm` and `prune`, which manage the images of the `local` backend.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{pull_image_response::Event, *},
};
use serde_json::json;
use tokio::{fs::File, io::AsyncWriteExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::ReaderStream;

use crate::{
    args::{ImageStore, OutputOptions},
    bar::Bar,
    display, images,
};

const CHUNK_BYTES: usize = 256 << 10;
const SHORT_ID_DIGITS: usize = 12;

pub(crate) async fn run(client: &Client, backends: &Backends, command: ImageStore) -> Result<()> {
    match command {
        ImageStore::Pull { image } => {
            display::line(&pull(client, backends, image, false).await?.id)
        }
        ImageStore::Import { source, tag } => import(client, backends, &source, tag).await?,
        ImageStore::Export { image, path } => export(client, image, path).await?,
        ImageStore::Ls(listing) => list(client, listing).await?,
        ImageStore::Rm { images } => {
            for name in images {
                client
                    .images()
                    .remove_image(RemoveImageRequest { name })
                    .await?;
            }
        }
        ImageStore::Prune { all } => {
            let response = client
                .images()
                .prune_images(PruneImagesRequest { all })
                .await?;
            print_names(&response.into_inner().names);
        }
    }
    Ok(())
}

pub(crate) async fn pull(
    client: &Client,
    backends: &Backends,
    name: String,
    if_missing: bool,
) -> Result<PulledImage> {
    let mut request = PullImageRequest {
        name,
        if_missing,
        ..Default::default()
    };
    if client.is_local {
        request.host_env = backends.host_env();
    }
    let bar = Bar::default();
    let mut events = client.images().pull_image(request).await?.into_inner();
    while let Some(response) = events.message().await? {
        match response.event {
            Some(Event::Progress(progress)) => bar.show(progress),
            Some(Event::Pulled(image)) => return Ok(image),
            None => {}
        }
    }
    Err(Reason::Unavailable.because("the controller stopped"))
}

async fn import(
    client: &Client,
    backends: &Backends,
    source: &Path,
    tag: Option<String>,
) -> Result<()> {
    let mut content = open_source(backends, source).await?;
    let (sender, requests) = mpsc::channel(4);
    let send = async move {
        let progress = ProgressReporter::new(Bar::reporter());
        let mut request = ImportImagesRequest {
            tag,
            ..Default::default()
        };
        let mut sent = 0;
        // If the controller stops reading, its response says why.
        while sender.send(request).await.is_ok() {
            let Some(data) = content.try_next().await? else {
                let commit = ImportImagesRequest {
                    commit: true,
                    ..Default::default()
                };
                let _ = sender.send(commit).await;
                break;
            };
            sent += data.len() as u64;
            progress.bytes("Importing", sent, 0);
            request = ImportImagesRequest {
                data,
                ..Default::default()
            };
        }
        Ok::<_, Failure>(())
    };
    let receive = async {
        Ok(client
            .images()
            .import_images(ReceiverStream::new(requests))
            .await?)
    };
    let ((), response) = tokio::try_join!(send, receive)?;
    print_names(&response.into_inner().names);
    Ok(())
}

/// Opens standard input or a file. Anything else that could name an image is looked for in the engine.
async fn open_source(
    backends: &Backends,
    source: &Path,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let name = source.to_string_lossy().into_owned();
    if name == "-" {
        let input = io::stdin().as_fd().try_clone_to_owned();
        let input = input.map_err(|error| Failure::io("read standard input", error))?;
        return Ok(read_chunks(
            File::from_std(input.into()),
            "standard input".into(),
        ));
    }
    let could_be_image = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    match File::open(source).await {
        Ok(file) => return Ok(read_chunks(file, name)),
        Err(error) if error.kind() == io::ErrorKind::NotFound && could_be_image => {}
        Err(error) => return Err(Failure::io(format_args!("read {name}"), error)),
    }
    let save = async { images::builder(backends).await?.save(&name).await };
    save.await.map_err(|failure| {
        Reason::NotFound
            .because(format!(
                "there is no file {name}, and no engine has an image of that name: {}",
                failure.message
            ))
            .hint("check the name, or use `sandboxctl image pull` for an image in a registry")
    })
}

fn read_chunks(input: File, name: String) -> BoxStream<'static, Result<Bytes>> {
    let chunks = ReaderStream::with_capacity(input, CHUNK_BYTES);
    chunks
        .map_err(move |error| Failure::io(format_args!("read {name}"), error))
        .boxed()
}

async fn export(client: &Client, name: String, path: PathBuf) -> Result<()> {
    let is_stdout = path == Path::new("-");
    if is_stdout && io::stdout().is_terminal() {
        return Err(Reason::InvalidInput
            .because("an archive cannot be written to a terminal")
            .hint("name a file, or redirect the output"));
    }
    let mut chunks = client
        .images()
        .export_image(ExportImageRequest { name })
        .await?
        .into_inner();
    if is_stdout {
        while let Some(chunk) = chunks.message().await? {
            display::write(&chunk.data);
        }
        return Ok(());
    }

    // An existing file is replaced only by a whole archive.
    let write_error = |error| Failure::io(format_args!("write {}", path.display()), error);
    let (draft, target) = images::draft_beside(&path)?;
    let mut file = File::from_std(draft.reopen().map_err(write_error)?);
    let progress = ProgressReporter::new(Bar::reporter());
    let mut written = 0;
    while let Some(chunk) = chunks.message().await? {
        file.write_all(&chunk.data).await.map_err(write_error)?;
        written += chunk.data.len() as u64;
        progress.bytes("Exporting", written, 0);
    }
    file.flush().await.map_err(write_error)?;
    draft
        .persist(target)
        .map_err(|error| write_error(error.error))?;
    Ok(())
}

async fn list(client: &Client, listing: OutputOptions) -> Result<()> {
    let response = client.images().list_images(ListImagesRequest {}).await?;
    let images = response.into_inner().images.into_iter();
    if listing.json {
        let objects = images.map(|image| {
            json!({
                "name": (!image.name.is_empty()).then_some(image.name),
                "id": image.id,
                "team": image.team,
                "size_bytes": image.size_bytes,
                "created": display::time(image.created_ms),
            })
        });
        display::json(&objects.collect());
        return Ok(());
    }
    let rows = images.map(|image| {
        let digits = image.id.rsplit(':').next().unwrap_or_default();
        [
            image.name,
            format!("{digits:.SHORT_ID_DIGITS$}"),
            image.team,
            bytesize::ByteSize(image.size_bytes).to_string(),
            display::time(image.created_ms),
        ]
        .map(Some)
    });
    display::records(["name", "id", "team", "size", "created"], rows, listing);
    Ok(())
}

fn print_names(names: &[String]) {
    for name in names {
        display::untrusted(name);
    }
}
