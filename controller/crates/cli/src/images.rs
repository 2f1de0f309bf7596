//! `image add`, `daemon export` and `attach`.

use std::{
    fs::Permissions,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandboxctl_host::progress::ProgressReporter;
use sandboxctl_sandbox::{Backends, backend::ImageBuilder};
use sandboxctl_server::client::Client;
use sandboxctl_tools::tool::TerminalText;
use sandboxd_proto::{
    Failure, Reason, Result,
    address::{Address, read_token},
    controller::{Attachment, CreateRequest, Progress},
};
use tempfile::NamedTempFile;

use super::{args::Attach, bar::Bar, display, sandboxes};

/// An image builder that shows its progress on a bar.
pub(super) async fn builder(backends: &Backends) -> Result<Box<dyn ImageBuilder>> {
    let bar = Bar::default();
    let show = move |mut progress: Progress| {
        progress.action = strip_terminal_codes(&progress.action);
        if !progress.action.is_empty() {
            bar.show(progress);
        }
    };
    backends
        .image_builder(&backends.host_env(), ProgressReporter::new(show))
        .await
}

fn strip_terminal_codes(raw: &str) -> String {
    let mut terminal = TerminalText::default();
    let mut plain = String::new();
    terminal.push(raw.as_bytes(), &mut |text| plain.push_str(text));
    terminal.finish(&mut |text| plain.push_str(text));
    plain
}

pub(super) async fn add(backends: &Backends, image: &str, tag: Option<String>) -> Result<()> {
    let tag = tag.unwrap_or_else(|| default_tag(image));
    builder(backends).await?.add_daemon(image, &tag).await?;
    display::line(&tag);
    Ok(())
}

/// `NAME:sandboxd`, or `NAME:TAG-sandboxd` for an image that has a tag.
fn default_tag(image: &str) -> String {
    let name = image.split('@').next().unwrap_or(image);
    let has_tag = name
        .rsplit('/')
        .next()
        .is_some_and(|last| last.contains(':'));
    let separator = if has_tag { '-' } else { ':' };
    format!("{name}{separator}sandboxd")
}

/// Writes the daemon to `path`.
pub(super) fn export(backends: &Backends, path: PathBuf) -> Result<()> {
    let daemon = backends.daemon().content()?;
    let path = if path.is_dir() {
        path.join("sandboxd")
    } else {
        path
    };
    if path == Path::new("-") {
        display::write(&daemon);
        return Ok(());
    }
    // An existing file is replaced by a rename, because a running executable cannot be written to.
    let (mut draft, target) = draft_beside(&path)?;
    let write = || -> io::Result<()> {
        draft.write_all(&daemon)?;
        draft
            .as_file()
            .set_permissions(Permissions::from_mode(0o755))?;
        draft.persist(target)?;
        Ok(())
    };
    write().map_err(|error| Failure::io(format_args!("write {}", path.display()), error))
}

/// Creates a temporary file that is to replace `path`. Also returns the path to rename it to, with links resolved.
pub(super) fn draft_beside(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    if path.metadata().is_ok_and(|old| !old.is_file()) {
        return Err(Reason::InvalidInput
            .because(format!("{} is not a file", path.display()))
            .hint("give `-` for standard output"));
    }
    let create = || -> io::Result<_> {
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let directory = target.parent().unwrap_or(&target).canonicalize()?;
        Ok((NamedTempFile::new_in(directory)?, target))
    };
    create().map_err(|error| Failure::io(format_args!("write {}", path.display()), error))
}

pub(super) async fn attach(
    client: &Client,
    args: Attach,
    token_file: Option<PathBuf>,
) -> Result<()> {
    let Attach {
        address,
        profile,
        name,
        mode,
    } = args;
    // Parsing makes a socket path absolute, since the controller has another working directory.
    let address = address.parse::<Address>()?.to_string();
    let token = token_file.as_deref().map(read_token).transpose()?;
    let request = CreateRequest {
        profile,
        name,
        mode,
        attach: Some(Attachment { address, token }),
        ..Default::default()
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, _) = sandboxes::wait_until_ready(&mut stream, &Bar::reporter()).await?;
    display::line(&sandbox.id);
    Ok(())
}
