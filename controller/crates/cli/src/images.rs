//! `image build`, `image add`, `daemon export` and `attach`.

use std::{
    fs::Permissions,
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox as sandbox;
use sandboxctl_sandbox::Images;
use sandboxctl_server::client::Client;
use sandboxctl_tools::tool::TerminalText;
use sandboxd_proto::{
    Failure, Reason, Result,
    address::{Address, read_token},
    controller::{Attachment, CreateRequest},
};

use super::{args::Attach, bar::Bar, display, sandboxes};

pub(super) async fn engine() -> Result<Images> {
    let bar = Bar::default();
    let show = move |mut progress: sandboxd_proto::controller::Progress| {
        let (mut cleaner, mut plain) = (TerminalText::default(), String::new());
        cleaner.push(progress.action.as_bytes(), &mut |text| plain.push_str(text));
        cleaner.finish(&mut |text| plain.push_str(text));
        progress.action = plain;
        if !progress.action.is_empty() {
            bar.show(progress);
        }
    };
    Images::open(sandboxctl_sandbox::host_env(), ProgressReporter::new(show)).await
}

pub(super) async fn build(
    name: &str,
    base: Option<String>,
    tag: Option<String>,
    arguments: Vec<(String, String)>,
) -> Result<()> {
    let (tag, base) = (
        tag.unwrap_or_else(|| format!("sandboxd/{name}")),
        base.map(|base| ("BASE".to_owned(), base)),
    );
    engine()
        .await?
        .build(name, &tag, arguments.into_iter().chain(base).collect())
        .await
        .map(|()| display::line(&tag))
}

pub(super) async fn add(image: &str, tag: Option<String>) -> Result<()> {
    let tag = tag.unwrap_or_else(|| {
        let name = image.split('@').next().unwrap_or(image);
        format!(
            "{name}{}sandboxd",
            if name
                .rsplit('/')
                .next()
                .is_some_and(|last| last.contains(':'))
            {
                '-'
            } else {
                ':'
            }
        )
    });
    engine()
        .await?
        .add_daemon(image, &tag)
        .await
        .map(|()| display::line(&tag))
}

/// A file is replaced at once, since one that runs cannot be written to.
pub(super) fn export(path: PathBuf) -> Result<()> {
    let (daemon, path) = (
        sandbox::daemon_program()?,
        if path.is_dir() {
            path.join("sandboxd")
        } else {
            path
        },
    );
    if path == Path::new("-") {
        display::write(&daemon);
        return Ok(());
    }
    if path.metadata().is_ok_and(|old| !old.is_file()) {
        return Err(Reason::InvalidInput
            .because(format!("{} is not a file", path.display()))
            .hint("give `-` for standard output"));
    }
    let write = || {
        let path = path
            .canonicalize()
            .or_else(|_| std::path::absolute(&path))?;
        let mut file =
            tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path).canonicalize()?)?;
        file.write_all(&daemon).and_then(|()| {
            file.as_file()
                .set_permissions(Permissions::from_mode(0o755))
        })?;
        std::io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|error| Failure::io(format_args!("write {}", path.display()), error))
}

pub(super) async fn attach(
    client: &Client,
    Attach {
        address,
        profile,
        name,
        mode,
    }: Attach,
    token_file: Option<PathBuf>,
) -> Result<()> {
    // A relative path is this program's, and not the controller's.
    let (address, token) = (
        address.parse::<Address>()?.to_string(),
        token_file.as_deref().map(read_token).transpose()?,
    );
    let request = CreateRequest {
        profile,
        name,
        mode,
        attach: Some(Attachment { address, token }),
        ..Default::default()
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    sandboxes::ready(&mut stream, &Bar::reporter())
        .await
        .map(|(sandbox, _)| display::line(&sandbox.id))
}
