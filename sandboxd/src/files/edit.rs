//! Replaces text in a file, and leaves every other byte as it was.

use std::{borrow::Cow, io::Write, ops::ControlFlow, path::Path};

use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{
        EditRequest, Edited, Hunk, NoMatch, SeveralMatches, TextChange, edit_response::Outcome,
    },
};
use sha2::{Digest, Sha256};

use super::{
    MAX_EDIT_BYTES,
    acting_user::ActingUser,
    closest,
    content::{Text, load},
    excerpts::{self, Hunks, MAX_CLOSEST_BYTES},
    io_failure,
    regions::{self, Region},
    replace::{Draft, PathLock, check_hash, locate_as},
    splice::{Search, Splice},
};
use crate::memory;

const MAX_LISTED_MATCHES: usize = 20;
const MAX_CHANGES: usize = 100;
/// With several changes, the place of every replacement is kept in memory until the last change has been made.
const MAX_TRACKED_REPLACEMENTS: u64 = 100_000;

pub(super) fn edit(request: &EditRequest, user: &ActingUser<'_>) -> Result<Outcome> {
    let changes = requested_changes(request)?;
    let target = request.target.clone().unwrap_or_default();
    let path = locate_as(&target, user)?;
    let locked = PathLock::acquire(&path);
    let raw = load(&path)?;
    check_hash(&target, || Ok(hex::encode(Sha256::digest(&raw))))?;
    let mut file = Text::decode(&raw, &path)?;
    let spells_out_cr =
        |change: &TextChange| change.old_text.contains('\r') || change.new_text.contains('\r');
    if !changes.iter().any(spells_out_cr) {
        file.convert_cr_endings();
    }
    let applied = match &changes[..] {
        [only] => apply_one(&file, only, &path)?,
        several => apply_several(&file, several, &path)?,
    };
    let Applied {
        content,
        hunks,
        replacements,
    } = match applied {
        ControlFlow::Continue(applied) => applied,
        ControlFlow::Break(mismatch) => return Ok(mismatch),
    };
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

fn requested_changes(request: &EditRequest) -> Result<Cow<'_, [TextChange]>> {
    let single = TextChange {
        old_text: request.old_text.clone(),
        new_text: request.new_text.clone(),
        replace_all: request.replace_all,
    };
    let changes = if request.changes.is_empty() {
        Cow::Owned(vec![single])
    } else if single == TextChange::default() {
        Cow::Borrowed(&request.changes[..])
    } else {
        return Err(Reason::InvalidInput
            .because("the request has both a list of changes and a change outside it")
            .hint("put every change in the list"));
    };
    if changes.len() > MAX_CHANGES {
        return Err(Reason::LimitExceeded
            .because(format!("an edit takes at most {MAX_CHANGES} changes"))
            .hint("split them over several calls"));
    }
    if changes.iter().any(|change| change.old_text.is_empty()) {
        return Err(Reason::InvalidInput.because("the text to replace is empty"));
    }
    Ok(changes)
}

/// A file's new content, which has not been written.
struct Applied {
    content: Vec<u8>,
    hunks: Hunks,
    replacements: u64,
}

/// Breaks with the outcome to report if the text is missing or ambiguous.
fn apply_one(
    file: &Text<'_>,
    change: &TextChange,
    path: &Path,
) -> Result<ControlFlow<Outcome, Applied>> {
    let step = Step::new(&file.content, file.malformed, change, path);
    if let Some(mismatch) = step.check_matches(0) {
        return Ok(ControlFlow::Break(mismatch));
    }
    let mut hunks = Hunks::default();
    let content = step.replace(|splice, _| hunks.add(&file.content, splice))?;
    Ok(ControlFlow::Continue(Applied {
        content,
        hunks,
        replacements: step.search.matches().count() as u64,
    }))
}

/// Like [`apply_one`], for changes that each apply to the result of the one before.
fn apply_several(
    file: &Text<'_>,
    changes: &[TextChange],
    path: &Path,
) -> Result<ControlFlow<Outcome, Applied>> {
    let mut content = Cow::Borrowed(&*file.content);
    let mut changed = Vec::new();
    let mut replacements = 0;
    for (index, change) in changes.iter().enumerate() {
        let name_change = |failure: Failure| Failure {
            message: format!(
                "change {} of {}: {}",
                index + 1,
                changes.len(),
                failure.message
            ),
            ..failure
        };
        let mut change = Cow::Borrowed(change);
        // Earlier changes may have removed every line ending. New lines then follow the original file.
        let has_lost_crlf = !content.contains(&b'\n') && super::splice::ends_in_crlf(&file.content);
        if has_lost_crlf && !change.old_text.contains('\r') && !change.new_text.contains('\r') {
            change.to_mut().new_text = change.new_text.replace('\n', "\r\n");
        }
        let step = Step::new(&content, file.malformed, &change, path);
        if let Some(mismatch) = step.check_matches(index as u32) {
            return Ok(ControlFlow::Break(mismatch));
        }
        replacements += step.search.matches().count() as u64;
        if replacements > MAX_TRACKED_REPLACEMENTS {
            let failure = Reason::LimitExceeded
                .because(format!(
                    "the changes make more than {MAX_TRACKED_REPLACEMENTS} replacements"
                ))
                .hint("make this change in a call of its own");
            return Err(name_change(failure));
        }
        let mut replaced = Vec::new();
        let next = step.replace(|splice, new_start| {
            replaced.push(Region {
                new: new_start..new_start + splice.bytes.len(),
                old: splice.range,
            });
        });
        content = Cow::Owned(next.map_err(name_change)?);
        changed = regions::compose(changed, replaced);
    }
    let mut hunks = Hunks::default();
    for region in changed {
        let splice = Splice {
            range: region.old,
            bytes: content[region.new].to_vec(),
        };
        hunks.add(&file.content, splice);
    }
    Ok(ControlFlow::Continue(Applied {
        content: content.into_owned(),
        hunks,
        replacements,
    }))
}

/// One change, and the content that it applies to.
struct Step<'a> {
    content: &'a [u8],
    /// Whether the content is not UTF-8.
    malformed: bool,
    change: &'a TextChange,
    path: &'a Path,
    search: Search<'a>,
}

impl<'a> Step<'a> {
    fn new(content: &'a [u8], malformed: bool, change: &'a TextChange, path: &'a Path) -> Self {
        Self {
            content,
            malformed,
            change,
            path,
            search: Search::new(content, &change.old_text),
        }
    }

    /// Returns the outcome to report if the text is missing or ambiguous, and `None` if the change can go ahead.
    fn check_matches(&self, index: u32) -> Option<Outcome> {
        let search = &self.search;
        let mut starts: Vec<_> = search.matches().take(MAX_LISTED_MATCHES).collect();
        match starts[..] {
            [] => return Some(Outcome::NoMatch(self.no_match(index))),
            _ if self.change.replace_all => return None,
            [only] => starts.push(search.overlapping(only)?),
            _ => {}
        }
        Some(Outcome::SeveralMatches(SeveralMatches {
            count: search.matches().count().max(2) as u64,
            matches: excerpts::lines_at(
                self.content,
                starts.into_iter().map(|start| search.content_offset(start)),
            ),
            change: index,
        }))
    }

    fn no_match(&self, index: u32) -> NoMatch {
        let mut no_match = NoMatch {
            malformed: self.malformed,
            binary: self.content.contains(&0),
            change: index,
            ..NoMatch::default()
        };
        if let Some(closest) = closest::find(self.content, &self.change.old_text) {
            no_match.closest = Some(excerpts::lines_around(self.content, &closest.range));
            if closest.is_aligned && closest.range.len() <= MAX_CLOSEST_BYTES {
                no_match.counterpart = Some(excerpts::exactly(self.content, closest.range));
            }
        }
        no_match
    }

    /// In an unknown multi-byte encoding, a byte that looks like ASCII may be the second half of a character.
    fn reject_match_inside_character(&self) -> Result<()> {
        let follows_non_ascii = |start| {
            self.content[..self.search.content_offset(start)]
                .last()
                .is_some_and(|byte| !byte.is_ascii())
        };
        if self.malformed
            && self.change.old_text.starts_with(|first| first >= '0')
            && self.search.matches().any(follows_non_ascii)
        {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{} is not UTF-8, and a match may start in the middle of one of its characters",
                    self.path.display()
                ))
                .hint(
                    "start the text earlier or later, or convert the file first, as with iconv",
                ));
        }
        Ok(())
    }

    /// Returns the content with every match replaced. `on_splice` gets each splice, and its offset in the new content.
    fn replace(&self, mut on_splice: impl FnMut(Splice, usize)) -> Result<Vec<u8>> {
        self.reject_match_inside_character()?;
        let max_size = (2 * MAX_EDIT_BYTES).min(memory::limit() / 4);
        let mut content = Vec::with_capacity(self.content.len());
        let mut copied = 0;
        for splice in self.search.splices(&self.change.new_text) {
            if self.malformed && !splice.bytes.is_ascii() {
                return Err(Reason::InvalidInput
                    .because(format!(
                        "{} is not UTF-8, so only ASCII text can be put in it",
                        self.path.display()
                    ))
                    .hint(
                        "convert it first, as with `iconv -f latin1 -t utf-8`, or keep to ASCII",
                    ));
            }
            content.extend_from_slice(&self.content[copied..splice.range.start]);
            let new_start = content.len();
            content.extend_from_slice(&splice.bytes);
            copied = splice.range.end;
            if content.len() as u64 > max_size {
                return Err(Reason::LimitExceeded
                    .because(format!(
                        "{} would grow too large to hold in memory",
                        self.path.display()
                    ))
                    .hint("use a command that streams"));
            }
            on_splice(splice, new_start);
        }
        content.extend_from_slice(&self.content[copied..]);
        Ok(content)
    }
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
