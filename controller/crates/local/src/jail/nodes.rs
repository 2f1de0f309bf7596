//! Constructors for the entries of a jail's file system.

use std::{fs, path::Path};

use sandboxctl_sandbox::backend::Owner;
use sandboxd_proto::{
    Reason, Result,
    daemon::{Bind, Ids, Node, node::Kind},
};

use crate::settings::Share;

#[derive(PartialEq)]
pub(super) enum Access {
    ReadOnly,
    Writable,
}

pub(super) fn bind_read_only(source: impl AsRef<Path>, path: impl AsRef<Path>) -> Node {
    bind(source, path, Access::ReadOnly, None)
}

pub(super) fn bind_writable(source: impl AsRef<Path>, path: impl AsRef<Path>) -> Node {
    bind(source, path, Access::Writable, None)
}

pub(super) fn bind(
    source: impl AsRef<Path>,
    path: impl AsRef<Path>,
    access: Access,
    mapped_owner: Option<Owner>,
) -> Node {
    let bind = Bind {
        source: path_string(source.as_ref()),
        writable: access == Access::Writable,
        mapped_owner: mapped_owner.map(ids),
    };
    node(path, Kind::Bind(bind))
}

pub(super) fn node(path: impl AsRef<Path>, kind: Kind) -> Node {
    Node {
        path: path_string(path.as_ref()),
        kind: Some(kind),
    }
}

fn ids(Owner { uid, gid }: Owner) -> Ids {
    Ids { uid, gid }
}

pub(super) fn path_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub(super) fn bind_share(share: &Share) -> Result<Node> {
    // Another sandbox may share a parent directory, and have replaced the source with a link.
    if fs::canonicalize(&share.source).ok().as_ref() != Some(&share.source) {
        return Err(Reason::Setup
            .because(format!(
                "{} has been moved or deleted",
                share.source.display()
            ))
            .hint("put it back"));
    }
    Ok(bind_read_only(&share.source, &share.path))
}
