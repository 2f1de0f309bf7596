//! Gives history out.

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

use super::{failed, id};
use crate::blocking::Replies;

/// What is written goes to the caller in pieces. Flush it at the end.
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
        .map(|want| id(want))
        .collect::<Result<Vec<_>>>()?;
    let haves = range
        .haves
        .iter()
        .filter_map(|have| id(have).ok())
        .filter(|have| repository.find_commit(*have).is_ok());
    let mut output = writer(replies);
    let build = || {
        // The builder reads the whole tree of each commit that a walk hides, so the second walk hides only the edge.
        let new = walk(repository, &wants, haves)?.collect::<Result<HashSet<_>, _>>()?;
        let mut edge: HashSet<_> = wants.iter().copied().collect();
        for commit in &new {
            edge.extend(repository.find_commit(*commit)?.parent_ids());
        }
        let mut builder = repository.packbuilder()?;
        builder.set_threads(1);
        builder.insert_walk(&mut walk(
            repository,
            &wants,
            edge.difference(&new).copied(),
        )?)?;
        builder.foreach(|data| output.write_all(data).is_ok())
    };
    build().map_err(failed)?;
    output
        .flush()
        .map_err(|error| Failure::io("send the pack", error))
}

fn walk<'a>(
    repository: &'a Repository,
    wants: &[Oid],
    mut hidden: impl Iterator<Item = Oid>,
) -> Result<Revwalk<'a>, git2::Error> {
    let mut walk = repository.revwalk()?;
    wants.iter().try_for_each(|want| walk.push(*want))?;
    hidden.try_for_each(|have| walk.hide(have)).map(|()| walk)
}

pub(super) fn lfs_object(
    repository: &Repository,
    oid: &str,
    replies: &Replies<SendResponse>,
) -> Result<()> {
    let path = lfs::object_path(repository.commondir(), oid)
        .ok_or_else(|| Reason::InvalidInput.because("that is not an LFS object"))?;
    let mut output = writer(replies);
    let sent = File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut output))
        .and_then(|_| output.flush());
    sent.map_err(|error| Failure::io(format_args!("send the LFS object {oid}"), error))
}
