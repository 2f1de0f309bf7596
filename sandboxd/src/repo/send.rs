//! Sends history and LFS objects to the controller.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Write},
};

use git2::{Oid, Repository, Revwalk};
use sandboxd_archive::channel::Writer;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Range, SendResponse},
    lfs,
    transport::CHUNK,
};

use super::{git_error, parse_oid};
use crate::blocking::Replies;

/// Returns a writer that streams to the caller in chunks. It must be flushed at the end.
pub(super) fn writer(replies: &Replies<SendResponse>) -> impl Write {
    Writer::new(CHUNK, |data| {
        replies
            .send(SendResponse {
                data,
                ..Default::default()
            })
            .is_ok()
    })
}

pub(super) fn pack(
    repository: &Repository,
    range: &Range,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    let wants = range
        .wants
        .iter()
        .map(|want| parse_oid(want))
        .collect::<Result<Vec<_>>>()?;
    let haves = range
        .haves
        .iter()
        .filter_map(|have| parse_oid(have).ok())
        .filter(|have| repository.find_commit(*have).is_ok());
    let mut output = writer(replies);
    let build = || {
        // The builder reads the whole tree of each commit that a walk hides, so the second walk hides only the
        // boundary.
        let new = walk(repository, &wants, haves)?.collect::<Result<HashSet<_>, _>>()?;
        let mut boundary: HashSet<_> = wants.iter().copied().collect();
        for commit in &new {
            boundary.extend(repository.find_commit(*commit)?.parent_ids());
        }
        let mut builder = repository.packbuilder()?;
        builder.set_threads(1);
        builder.insert_walk(&mut walk(
            repository,
            &wants,
            boundary.difference(&new).copied(),
        )?)?;
        builder.foreach(|data| output.write_all(data).is_ok())
    };
    build().map_err(git_error)?;
    output
        .flush()
        .map_err(|error| Failure::io("send the pack", error))
}

fn walk<'a>(
    repository: &'a Repository,
    wants: &[Oid],
    hidden: impl Iterator<Item = Oid>,
) -> Result<Revwalk<'a>, git2::Error> {
    let mut walk = repository.revwalk()?;
    for want in wants {
        walk.push(*want)?;
    }
    for commit in hidden {
        walk.hide(commit)?;
    }
    Ok(walk)
}

pub(super) fn lfs_object(
    repository: &Repository,
    oid: &str,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    let path = lfs::object_path(repository.commondir(), oid)
        .ok_or_else(|| Reason::InvalidInput.because("that is not an LFS object"))?;
    let mut output = writer(replies);
    let send_error = |error| Failure::io(format_args!("send the LFS object {oid}"), error);
    let mut file = File::open(path).map_err(send_error)?;
    io::copy(&mut file, &mut output).map_err(send_error)?;
    output.flush().map_err(send_error)
}
