//! The `diff` command.

use std::{
    io::{self, IsTerminal},
    path::Path,
};

use futures_util::TryStreamExt;
use sandboxctl_host::directory::repository::enclosing_tree;
use sandboxctl_server::client::{Client, text::sanitize};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Patch, PatchFormat, SendResponse, send_request::Item},
};

use crate::{
    args::Repository,
    display::{self, PathList},
    repository::{export, survey},
    sandboxes,
};

/// How many omitted paths of each kind are named. The rest are counted.
const MAX_NAMED: usize = 50;

pub(crate) async fn run(
    client: &Client,
    args: Repository,
    base: Option<String>,
    stat: bool,
) -> Result<()> {
    let repository = survey(client, &args).await?.repository.unwrap_or_default();
    let path = &repository.path;
    let format = if stat {
        PatchFormat::Stat
    } else {
        PatchFormat::Unspecified
    };
    let sandbox = sandboxes::get(client, args.id.clone()).await?;
    let mut path_prefix = String::new();
    if repository.no_history && !stat {
        path_prefix = sandbox
            .copied_from
            .as_ref()
            .and_then(|directory| path_in_repository(directory.as_ref()))
            .unwrap_or_default();
    }
    let patch = Patch {
        base: base.clone(),
        format: format.into(),
        path_prefix,
        ..Default::default()
    };
    let mut chunks = export(client, &args.id, path, Item::Patch(patch));
    let mut next = chunks.try_next().await?;
    // A release that knows `base` echoes it. An older one would ignore it and send the wrong patch.
    if base.is_some() && next.as_ref().is_none_or(|first| first.base != base) {
        return Err(Reason::Setup
            .because("the sandbox's daemon or its controller is too old for --base")
            .hint("restart them with this release, or run `git diff` in the sandbox"));
    }
    let is_terminal = io::stdout().is_terminal();
    let mut decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
    let mut omitted = OmittedFiles::default();
    while let Some(chunk) = next {
        let SendResponse {
            data,
            nested,
            pointers,
            unreadable,
            ignored,
            base: _,
            changed: _,
        } = chunk;
        if is_terminal {
            write_sanitized(&mut decoder, &data);
        } else {
            display::write(&data);
        }
        for inner in nested {
            display::notice(&format!(
                "{inner} is a nested repository, so this patch omits its files. To see them, use --path {path}/{inner}"
            ));
        }
        omitted.lfs_pointers.extend(pointers);
        omitted.unreadable.extend(unreadable);
        omitted.ignored.extend(ignored);
        next = chunks.try_next().await?;
    }
    omitted.report();
    let workspace = sandbox.workspace();
    let is_part_of_copy = args.path.is_none() && sandbox.copied_from.is_some() && path != workspace;
    if is_part_of_copy && has_changes(client, &args.id, workspace).await {
        display::notice(&format!(
            "This patch is of {path}. To see the changes outside it, use --path {workspace}"
        ));
    }
    Ok(())
}

async fn has_changes(client: &Client, sandbox: &str, path: &str) -> bool {
    let patch = Patch {
        format: PatchFormat::Stat.into(),
        ..Default::default()
    };
    let chunks = export(client, sandbox, path, Item::Patch(patch));
    let has_data = chunks.try_any(async |chunk| !chunk.data.is_empty());
    has_data.await.unwrap_or(false)
}

/// `git apply` takes a patch's paths from the top of the repository, even in a subdirectory, and skips the others silently.
fn path_in_repository(directory: &Path) -> Option<String> {
    let relative = directory
        .strip_prefix(enclosing_tree(directory)?)
        .ok()?
        .to_str()?;
    (!relative.is_empty()).then(|| format!("{relative}/"))
}

/// `decoder` holds on to a character that is split between two chunks.
fn write_sanitized(decoder: &mut encoding_rs::Decoder, data: &[u8]) {
    let capacity = decoder.max_utf8_buffer_length(data.len());
    let mut text = String::with_capacity(capacity.unwrap_or_default());
    let _ = decoder.decode_to_string(data, &mut text, false);
    display::write(sanitize(&text).as_bytes());
}

/// The files whose content is not in the patch.
#[derive(Default)]
struct OmittedFiles {
    lfs_pointers: PathList<MAX_NAMED>,
    unreadable: PathList<MAX_NAMED>,
    ignored: PathList<MAX_NAMED>,
}

impl OmittedFiles {
    fn report(&self) {
        if !self.lfs_pointers.is_empty() {
            display::notice(&format!(
                "This patch has only LFS pointers for {} of its files, such as {}. To get their content, commit them \
                 and run `sandboxctl pull`",
                self.lfs_pointers.total,
                self.lfs_pointers.first.join(", ")
            ));
        }
        if !self.unreadable.is_empty() {
            display::notice(&format!(
                "Left out, because they are withheld or unreadable in the sandbox: {}",
                self.unreadable
            ));
        }
        if !self.ignored.is_empty() {
            display::notice(&format!(
                "Left out, because git ignores them: {}",
                self.ignored
            ));
        }
    }
}
