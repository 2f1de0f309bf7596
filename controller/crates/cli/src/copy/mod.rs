//! The `cp` command, and the upload that `--copy` also uses. This process reads and writes the host's files, so the
//! user's own permissions apply.

mod download;
mod upload;

use sandboxctl_server::client::Client;
use sandboxd_archive::{SplitLinks, item_name};
use sandboxd_proto::{Reason, Result};

pub(crate) use self::download::HostFiles;
use self::download::download;
pub(crate) use self::upload::{Archive, upload};
use crate::display;

/// How many files a notice names. The list may come from a sandbox.
const MAX_NAMED: usize = 20;

pub(crate) async fn run(client: &Client, source: &str, destination: &str) -> Result<()> {
    if source == "-" || destination == "-" {
        return Err(Reason::InvalidInput
            .because("cp does not support standard input or output")
            .hint("use `sandboxctl exec -i ID -- cat`"));
    }
    match (parse_sandbox_path(source), parse_sandbox_path(destination)) {
        (Some((sandbox, path)), None) => download(client, sandbox, path, destination).await,
        (None, Some((sandbox, path))) => {
            let name = item_name(source);
            let source = source.to_owned();
            let pack = move |archive: &mut Archive| {
                archive.tree(source.as_ref(), item_name(&source).as_ref())
            };
            upload(client, sandbox, name, path, pack).await
        }
        _ => Err(Reason::InvalidInput
            .because("exactly one of the two paths must be in a sandbox")
            .hint("write the sandbox path as ID:PATH, and a host path that contains a colon as ./NAME")),
    }
}

/// Splits `ID:PATH`. Returns `None` for a host path.
pub(crate) fn parse_sandbox_path(argument: &str) -> Option<(&str, &str)> {
    argument
        .split_once(':')
        .filter(|(sandbox, _)| !sandbox.contains('/'))
}

fn report_split_links(links: &SplitLinks) {
    let named = &links.paths[..links.paths.len().min(MAX_NAMED)];
    for path in named {
        display::notice(&format!(
            "note: {path:?} was split from its other hard links, which keep the old content"
        ));
    }
    let unnamed = links.count.saturating_sub(named.len() as u64);
    if unnamed > 0 {
        display::notice(&format!("note: the same applies to {unnamed} more"));
    }
}

fn report_skipped(skipped: u64) {
    if skipped > 0 {
        display::notice(&format!(
            "Left out {skipped} of the files, because they are sockets, pipes or devices, or are withheld"
        ));
    }
}
