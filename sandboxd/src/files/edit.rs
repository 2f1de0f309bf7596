//! Replaces text in a file, and leaves every other byte as it was.

use std::{
    borrow::Cow,
    io::{Read, Write},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8, UTF_16LE};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{EditRequest, Edited, Hunk, NoMatch, SeveralMatches, edit_response::Outcome},
};
use sha2::{Digest, Sha256};

use super::{
    MAX_EDIT_BYTES,
    acting_user::ActingUser,
    excerpts::{self, Hunks},
    io_failure, open,
    replace::{Draft, PathLock, check_hash, locate_as},
    splice::Search,
};
use crate::memory;

const MAX_LISTED_MATCHES: usize = 20;
/// An edit's peak memory use as a multiple of the file's size, with a margin.
const MEMORY_FACTOR: u64 = 8;

pub(super) fn edit(request: &EditRequest, user: &ActingUser<'_>) -> Result<Outcome> {
    if request.old_text.is_empty() {
        return Err(Reason::InvalidInput.because("the text to replace is empty"));
    }
    let target = request.target.clone().unwrap_or_default();
    let path = locate_as(&target, user)?;
    let locked = PathLock::acquire(&path);
    let raw = load(&path)?;
    check_hash(&target, || Ok(hex::encode(Sha256::digest(&raw))))?;
    let file = Text::decode(&raw, &path)?;
    let search = Search::new(&file.content, &request.old_text);
    if let Some(outcome) = check_matches(&search, &file, request) {
        return Ok(outcome);
    }
    reject_match_inside_character(&search, &file, request, &path)?;
    let replacements = search.matches().count() as u64;
    let (content, hunks) = apply(&search, &file, request, &path)?;
    let content = file.encode(content);
    let not_shown = hunks.not_shown;
    let hunks = hunks.finish(&file.content);
    let places = hash_places(replacements, &hunks);
    if request
        .expected_places
        .as_ref()
        .is_some_and(|expected| *expected != places)
    {
        return Err(Reason::StaleFile
            .because(format!(
                "{} has changed around the text to replace since the edit was shown",
                path.display()
            ))
            .hint("read it again, and work from what it holds now"));
    }
    let mut split_links = 0;
    if !request.dry_run {
        let mut draft = Draft::beside(&path)?;
        draft
            .file
            .write_all(&content)
            .map_err(io_failure("write", &path))?;
        split_links = draft.commit(&locked)?.split_links;
    }
    let sha256 = hex::encode(Sha256::digest(&content));
    let content = if request.return_content {
        content.into()
    } else {
        Default::default()
    };
    Ok(Outcome::Edited(Edited {
        replacements,
        sha256,
        hunks,
        not_shown,
        places,
        split_links,
        content,
    }))
}

/// In an unknown multi-byte encoding, a byte that looks like ASCII may be the second half of a character.
fn reject_match_inside_character(
    search: &Search<'_>,
    file: &Text<'_>,
    request: &EditRequest,
    path: &Path,
) -> Result<()> {
    let follows_non_ascii = |start| {
        file.content[..search.content_offset(start)]
            .last()
            .is_some_and(|byte| !byte.is_ascii())
    };
    if file.malformed
        && request.old_text.starts_with(|first| first >= '0')
        && search.matches().any(follows_non_ascii)
    {
        return Err(Reason::InvalidInput
            .because(format!(
                "{} is not UTF-8, and a match may start in the middle of one of its characters",
                path.display()
            ))
            .hint("start the text earlier or later, or convert the file first, as with iconv"));
    }
    Ok(())
}

/// Returns the content with every match replaced, and the hunks that show the change.
fn apply(
    search: &Search<'_>,
    file: &Text<'_>,
    request: &EditRequest,
    path: &Path,
) -> Result<(Vec<u8>, Hunks)> {
    let max_size = (2 * MAX_EDIT_BYTES).min(memory::limit() / 4);
    let mut content = Vec::with_capacity(file.content.len());
    let mut copied = 0;
    let mut hunks = Hunks::default();
    for splice in search.splices(&request.new_text) {
        if file.malformed && !splice.bytes.is_ascii() {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{} is not UTF-8, so only ASCII text can be put in it",
                    path.display()
                ))
                .hint("convert it first, as with `iconv -f latin1 -t utf-8`, or keep to ASCII"));
        }
        content.extend_from_slice(&file.content[copied..splice.range.start]);
        content.extend_from_slice(&splice.bytes);
        copied = splice.range.end;
        if content.len() as u64 > max_size {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "{} would grow too large to hold in memory",
                    path.display()
                ))
                .hint("use a command that streams"));
        }
        hunks.add(&file.content, splice);
    }
    content.extend_from_slice(&file.content[copied..]);
    Ok((content, hunks))
}

/// Hashes the text around the matches, so that an edit can check that it still changes what its dry run showed.
fn hash_places(replacements: u64, hunks: &[Hunk]) -> String {
    let mut hash = Sha256::new_with_prefix(replacements.to_le_bytes());
    for hunk in hunks {
        if let Some(before) = &hunk.before {
            hash.update(&before.text);
        }
    }
    hex::encode(hash.finalize())
}

/// Returns the outcome to report if the text is missing or ambiguous, and `None` if the edit can go ahead.
fn check_matches(search: &Search<'_>, file: &Text<'_>, request: &EditRequest) -> Option<Outcome> {
    let mut starts: Vec<_> = search.matches().take(MAX_LISTED_MATCHES).collect();
    match starts[..] {
        [] => {
            let closest = excerpts::closest(&file.content, &request.old_text);
            return Some(Outcome::NoMatch(NoMatch {
                closest,
                malformed: file.malformed,
            }));
        }
        _ if request.replace_all => return None,
        [only] => starts.push(search.overlapping(only)?),
        _ => {}
    }
    Some(Outcome::SeveralMatches(SeveralMatches {
        count: search.matches().count().max(2) as u64,
        matches: excerpts::lines_at(
            &file.content,
            starts.into_iter().map(|start| search.content_offset(start)),
        ),
    }))
}

/// Reads a whole file for editing, within the size and memory limits.
pub(crate) fn load(path: &Path) -> Result<Vec<u8>> {
    let file = open(path)?;
    let size = file.metadata().map_err(io_failure("read", path))?.len();
    if size > MAX_EDIT_BYTES {
        return Err(too_large(path));
    }
    if size > memory::limit() / MEMORY_FACTOR {
        return Err(Reason::LimitExceeded
            .because(format!(
                "{} is too large to edit within the sandbox's memory limit",
                path.display()
            ))
            .hint("change it with a command that streams, such as sed"));
    }
    let mut raw = Vec::with_capacity(size as usize + 1);
    file.take(MAX_EDIT_BYTES + 1)
        .read_to_end(&mut raw)
        .map_err(io_failure("read", path))?;
    // The file may have grown since its size was read.
    if raw.len() as u64 > MAX_EDIT_BYTES {
        return Err(too_large(path));
    }
    Ok(raw)
}

fn too_large(path: &Path) -> Failure {
    Reason::LimitExceeded
        .because(format!(
            "{} is larger than the {} MiB that an edit takes",
            path.display(),
            MAX_EDIT_BYTES >> 20
        ))
        .hint("change it with a command that streams, such as sed")
}

/// A file's content without its byte-order mark. UTF-16 is turned into UTF-8, and any other bytes stay as they are.
pub(crate) struct Text<'a> {
    bom: &'a [u8],
    encoding: &'static Encoding,
    pub content: Cow<'a, [u8]>,
    malformed: bool,
}

impl<'a> Text<'a> {
    pub(crate) fn decode(raw: &'a [u8], path: &Path) -> Result<Self> {
        let (encoding, length) = Encoding::for_bom(raw).unwrap_or((UTF_8, 0));
        let (bom, body) = raw.split_at(length);
        if encoding == UTF_8 {
            return Ok(Self {
                bom,
                encoding,
                content: body.into(),
                malformed: str::from_utf8(body).is_err(),
            });
        }
        let text = encoding
            .decode_without_bom_handling_and_without_replacement(body)
            .ok_or_else(|| {
                Reason::InvalidInput
                    .because(format!(
                        "{} starts as {} but is not valid in it",
                        path.display(),
                        encoding.name()
                    ))
                    .hint("convert it first, as with iconv")
            })?;
        Ok(Self {
            bom,
            encoding,
            content: text.into_owned().into_bytes().into(),
            malformed: false,
        })
    }

    pub(crate) fn encode(&self, mut content: Vec<u8>) -> Vec<u8> {
        if self.encoding != UTF_8 {
            let to_bytes = if self.encoding == UTF_16LE {
                u16::to_le_bytes
            } else {
                u16::to_be_bytes
            };
            content = String::from_utf8_lossy(&content)
                .encode_utf16()
                .flat_map(to_bytes)
                .collect();
        }
        content.splice(..0, self.bom.iter().copied());
        content
    }
}
