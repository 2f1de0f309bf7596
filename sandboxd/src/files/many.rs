//! Reads or writes several files in one call. Each file succeeds or fails by itself.

use std::{io::Write, mem, path::Path};

use sandboxd_proto::{
    Failure, Result,
    daemon::{FileChunk, FileContent, FileFailure, ReadManyResponse, Target, WriteManyResponse},
    transport::CHUNK,
};

use super::{
    Draft, PathLock,
    acting_user::ActingUser,
    io_failure, open,
    replace::{Committed, locate_as},
    text::next_chunk,
};
use crate::blocking::Replies;

/// The most text that the failure of one file carries. A controller takes 512 KiB for those of 1,024 files, with their hints.
const MAX_MESSAGE_BYTES: usize = 350;

pub(super) fn read(
    paths: &[String],
    user: &ActingUser<'_>,
    replies: &Replies<ReadManyResponse>,
) -> Result<()> {
    let mut batch = Batch {
        replies,
        response: ReadManyResponse::default(),
        bytes: 0,
    };
    for (index, path) in (0..).zip(paths) {
        if let Err(failure) = read_one(index, &user.absolute(path), &mut batch) {
            replies.check_cancelled()?;
            batch.response.failures.push(describe(index, failure));
            batch.count(MAX_MESSAGE_BYTES)?;
        }
    }
    replies.send(batch.response)
}

/// Collects small files into one message.
struct Batch<'a> {
    replies: &'a Replies<ReadManyResponse>,
    response: ReadManyResponse,
    bytes: usize,
}

impl Batch<'_> {
    /// Notes that the message has grown, and sends it once it is full.
    fn count(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes < CHUNK {
            return Ok(());
        }
        self.bytes = 0;
        self.replies.send(mem::take(&mut self.response))
    }
}

fn read_one(index: u32, path: &Path, batch: &mut Batch<'_>) -> Result<()> {
    let mut file = open(path)?;
    loop {
        let mut data = next_chunk(&mut file).map_err(io_failure("read", path))?;
        if data.is_empty() {
            return Ok(());
        }
        // A batch can hold a thousand chunks, and each was allocated at full size.
        data.shrink_to_fit();
        let bytes = data.len();
        batch.response.chunks.push(FileChunk {
            index,
            data: data.into(),
        });
        batch.count(bytes)?;
    }
}

pub(super) fn write(files: Vec<FileContent>, user: &ActingUser<'_>) -> WriteManyResponse {
    let mut response = WriteManyResponse::default();
    for (index, file) in (0..).zip(files) {
        match write_one(file, user) {
            Ok(committed) if committed.split_links > 0 => response.split.push(index),
            Ok(_) => {}
            Err(failure) => response.failures.push(describe(index, failure)),
        }
    }
    response
}

fn write_one(file: FileContent, user: &ActingUser<'_>) -> Result<Committed> {
    let target = Target {
        path: file.path,
        ..Default::default()
    };
    let path = locate_as(&target, user)?;
    let mut draft = Draft::beside(&path)?.without_sync();
    draft
        .file
        .write_all(&file.data)
        .map_err(io_failure("write", &path))?;
    draft.commit(&PathLock::acquire(&path))
}

fn describe(index: u32, mut failure: Failure) -> FileFailure {
    let length = failure.message.floor_char_boundary(MAX_MESSAGE_BYTES);
    failure.message.truncate(length);
    FileFailure {
        index,
        reason: failure.reason.name().into(),
        message: failure.message,
        hint: failure.hint,
        errno: failure.detail.and_then(|detail| detail.errno()),
    }
}
