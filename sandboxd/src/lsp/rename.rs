//! Asks a server for a rename, and turns its answer into replacements in the files as they are on disk.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use encoding_rs::{Encoding, UTF_8};
use prost::Message;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{Excerpt, Hunk, RenamedFile, TextReplacement},
};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{
    connection::list,
    dialect::Dialect,
    findings::RawAnswer,
    rewrite::splice,
    session::Session,
    survey,
    text::{self, Text},
};
use crate::{blocking, files};

pub(super) const METHOD: &str = "textDocument/rename";
pub(super) const MAX_FILES: usize = 500;
/// The limit on the replacements and their diff.
const MAX_BYTES: usize = 1536 << 10;
const CONTEXT_LINES: usize = 3;

/// The protocol's `TextEdit`s for each file.
type Edits = BTreeMap<PathBuf, Vec<Value>>;

impl Session {
    pub(super) async fn plan_rename(&mut self, params: Value) -> Result<RawAnswer> {
        self.check_name(params["newName"].as_str().unwrap_or_default())?;
        let mut edits = self.ask_for_edits(&params).await?;
        // Some servers count a byte-order mark as a column of a file that they read by themselves.
        let mut marked = self.closed_among(&Vec::from_iter(edits.keys().cloned()));
        marked =
            blocking::run(move || Ok(marked.into_iter().filter(|file| has_bom(file)).collect()))
                .await?;
        if !marked.is_empty() {
            for file in &marked {
                let text = survey::read(file).await?;
                self.sync_document(file, text);
            }
            edits = self.ask_for_edits(&params).await?;
        }
        let mut open = BTreeMap::new();
        for file in edits.keys() {
            if let Some(document) = self.documents.get(file) {
                open.insert(file.clone(), document.text.clone());
            }
        }
        Ok(RawAnswer {
            renamed_files: blocking::run(move || plan_files(edits, &open)).await?,
            complaint: self.complaint(),
            ..Default::default()
        })
    }

    /// pyright and TypeScript take any text for a name.
    fn check_name(&self, name: &str) -> Result<()> {
        let is_allowed = |character: char| {
            text::in_word(character) || "$#'".contains(character) || !character.is_ascii()
        };
        let is_identifier =
            name.chars().all(is_allowed) && !name.starts_with(|first: char| first.is_ascii_digit());
        if is_identifier || self.dialect == Dialect::Unknown {
            return Ok(());
        }
        Err(Reason::InvalidInput
            .because(format!("{name:?} is not an identifier"))
            .hint("give the new name alone, without its type or module"))
    }

    async fn ask_for_edits(&self, params: &Value) -> Result<Edits> {
        let answer = self.ask(METHOD, params.clone()).await;
        self.require_running().await?;
        let answer = answer.map_err(|failure| match failure.reason {
            Reason::Unavailable => Reason::InvalidInput
                .because(format!("nothing was renamed: {}", failure.message))
                .hint("choose another name, or use references and edit"),
            _ => failure,
        })?;
        let edits = edits_of(&answer)?;
        if edits.len() > MAX_FILES {
            return Err(too_large());
        }
        Ok(edits)
    }
}

fn has_bom(file: &Path) -> bool {
    let mut start = [0; 3];
    files::open(file).is_ok_and(|mut file| file.read_exact(&mut start).is_ok())
        && Encoding::for_bom(&start).is_some()
}

/// Reads either form of a `WorkspaceEdit`.
fn edits_of(answer: &Value) -> Result<Edits> {
    let mut by_uri = Vec::new();
    if answer["documentChanges"].is_array() {
        for change in list(&answer["documentChanges"]) {
            if change["kind"].is_string() {
                return Err(Reason::InvalidInput
                    .because("this rename would also move, create or delete a file, so nothing was renamed")
                    .hint("move the file through bash, and then use references and edit"));
            }
            by_uri.push((change["textDocument"]["uri"].clone(), &change["edits"]));
        }
    } else if let Some(changes) = answer["changes"].as_object() {
        by_uri.extend(
            changes
                .iter()
                .map(|(uri, edits)| (Value::from(uri.as_str()), edits)),
        );
    }
    let mut edits = Edits::new();
    for (uri, changes) in by_uri {
        let path =
            text::path_of(&uri).ok_or_else(|| invalid("changes something that is not a file"))?;
        edits
            .entry(path)
            .or_default()
            .extend(list(changes).cloned());
    }
    Ok(edits)
}

/// `open` holds the text that the server has for the files that are open.
fn plan_files(edits: Edits, open: &BTreeMap<PathBuf, Arc<Text>>) -> Result<Vec<RenamedFile>> {
    // A server may know one file by several names, through links.
    let mut resolved = BTreeMap::<PathBuf, (Vec<Value>, Option<&Arc<Text>>)>::new();
    for (path, changes) in edits {
        let target = path
            .canonicalize()
            .map_err(files::io_failure("read", &path))?;
        let (all_changes, known) = resolved.entry(target).or_default();
        all_changes.extend(changes);
        *known = known.or(open.get(&path));
    }
    let mut planned = Vec::new();
    let mut bytes = 0;
    for (path, (changes, known)) in resolved {
        let file = plan_file(&path, &changes, known.map(Arc::as_ref))?;
        bytes += file.encoded_len();
        if bytes > MAX_BYTES {
            return Err(too_large());
        }
        if !file.replacements.is_empty() {
            planned.push(file);
        }
    }
    Ok(planned)
}

fn plan_file(path: &Path, edits: &[Value], known: Option<&Text>) -> Result<RenamedFile> {
    let name = path
        .to_str()
        .ok_or_else(|| invalid("changes a file whose name is not UTF-8"))?;
    let raw = files::load(path)?;
    let file = files::Text::decode(&raw, path)?;
    let text = Text::new(String::from_utf8_lossy(&file.content).into_owned());
    if known.is_some_and(|known| known.content != UTF_8.decode(&raw).0) {
        return Err(Reason::StaleFile
            .because("a file changed while the server computed the rename")
            .hint("make the call again"));
    }
    let mut replacements = replacements(edits, &text)?;
    let hunks = hunks(&text.content, &replacements)?;
    if str::from_utf8(&file.content).is_err() {
        for replacement in &mut replacements {
            if !replacement.text.is_ascii() {
                return Err(Reason::InvalidInput
                    .because("a file is not UTF-8, so only an ASCII name can be put in it")
                    .hint("choose another name, or convert the file first, as with iconv"));
            }
            replacement.start = raw_offset(&file.content, replacement.start);
            replacement.end = raw_offset(&file.content, replacement.end);
        }
    }
    Ok(RenamedFile {
        path: name.into(),
        sha256: hex::encode(Sha256::digest(&raw)),
        replacements,
        hunks,
    })
}

/// Converts edits to replacements in `text`, in order. Drops those that change nothing.
fn replacements(edits: &[Value], text: &Text) -> Result<Vec<TextReplacement>> {
    let offset =
        |position: &Value| match (position["line"].as_u64(), position["character"].as_u64()) {
            (Some(line), Some(units)) if text.has_lsp_line(line) => Ok(text.offset(line, units)),
            (Some(_), Some(0)) => Ok(text.content.len()),
            _ => Err(invalid("has a position outside its file")),
        };
    let line_ending = if text.content.contains("\r\n") {
        "\r\n"
    } else {
        "\n"
    };
    let mut replacements = Vec::new();
    for edit in edits {
        let start = offset(&edit["range"]["start"])?;
        let end = offset(&edit["range"]["end"])?;
        let (Some(old), Some(new)) = (text.content.get(start..end), edit["newText"].as_str())
        else {
            return Err(invalid("has a malformed edit"));
        };
        let new = new.replace("\r\n", "\n").replace('\n', line_ending);
        if old != new {
            replacements.push(TextReplacement {
                start: start as u64,
                end: end as u64,
                text: new,
            });
        }
    }
    replacements.sort_by_key(|replacement| (replacement.start, replacement.end));
    replacements.dedup();
    if replacements
        .windows(2)
        .any(|pair| pair[0].end > pair[1].start)
    {
        return Err(invalid("has edits that overlap"));
    }
    Ok(replacements)
}

/// Converts an offset in the lossy decoding of `content` to one in `content`.
fn raw_offset(content: &[u8], lossy_offset: u64) -> u64 {
    let mut remaining = lossy_offset as usize;
    let mut offset = 0;
    for chunk in content.utf8_chunks() {
        if remaining <= chunk.valid().len() {
            break;
        }
        remaining =
            remaining.saturating_sub(chunk.valid().len() + char::REPLACEMENT_CHARACTER.len_utf8());
        offset += chunk.valid().len() + chunk.invalid().len();
    }
    (offset + remaining) as u64
}

/// The lines around the replacements, before and after them.
fn hunks(content: &str, replacements: &[TextReplacement]) -> Result<Vec<Hunk>> {
    let mut starts = vec![0];
    starts.extend(memchr::memchr_iter(b'\n', content.as_bytes()).map(|end| end + 1));
    let line_of = |offset: u64| starts.partition_point(|start| *start as u64 <= offset) - 1;
    let start_of = |line: usize| starts.get(line).copied().unwrap_or(content.len());
    let are_near = |one: &TextReplacement, next: &TextReplacement| {
        line_of(next.start) - line_of(one.end) <= 2 * CONTEXT_LINES
    };

    let mut hunks = Vec::new();
    let mut added_lines = 0;
    for group in replacements.chunk_by(are_near) {
        let first_line = line_of(group[0].start).saturating_sub(CONTEXT_LINES);
        let end_line = line_of(group[group.len() - 1].end) + CONTEXT_LINES + 1;
        let before = &content[start_of(first_line)..start_of(end_line)];
        let after = splice(before.as_bytes(), start_of(first_line) as u64, group)?;
        let after = String::from_utf8_lossy(&after).into_owned();
        let line = first_line as u64 + 1;
        let new_line = line.saturating_add_signed(added_lines);
        added_lines += after.matches('\n').count() as i64 - before.matches('\n').count() as i64;
        hunks.push(Hunk {
            before: Some(Excerpt {
                line,
                text: before.into(),
            }),
            after: Some(Excerpt {
                line: new_line,
                text: after,
            }),
        });
    }
    Ok(hunks)
}

fn invalid(problem: &str) -> Failure {
    Reason::Unavailable
        .because(format!(
            "the server's rename {problem}, so nothing was renamed"
        ))
        .hint("use references and edit")
}

fn too_large() -> Failure {
    Reason::LimitExceeded
        .because(format!("the rename would change more than {MAX_FILES} files, or have a diff of more than 1.5 MiB"))
        .hint("use the language's own tools through bash")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn edit(text: &Text, start: usize, end: usize) -> Value {
        let [start, end] = [start, end].map(|offset| {
            let (line, character) = text.lsp_position(offset);
            json!({"line": line, "character": character})
        });
        json!({"range": {"start": start, "end": end}, "newText": "longer"})
    }

    #[test]
    fn edits_that_overlap_or_move_a_file_are_refused() {
        let text = Text::new("abcdef".into());
        assert!(replacements(&[edit(&text, 0, 3), edit(&text, 2, 4)], &text).is_err());
        assert!(replacements(&[edit(&text, 3, 1)], &text).is_err());
        assert_eq!(
            replacements(&[edit(&text, 0, 3), edit(&text, 0, 3)], &text)
                .unwrap()
                .len(),
            1
        );
        assert!(edits_of(&json!({"documentChanges": [{"kind": "rename"}]})).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_rename_changes_only_the_names_and_shows_each(pieces in prop::collection::vec(0..8_usize, 0..60)) {
            let bytes_with = |name: &'static [u8]| {
                let choices: [&[u8]; 8] = [name, b"\n", b"\r\n", b"\r", b" ", "😀".as_bytes(), b"\xe9", b"\xf0\x9f"];
                pieces.iter().flat_map(|piece| choices[*piece]).copied().collect::<Vec<u8>>()
            };
            let content = bytes_with(b"old");
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &content).unwrap();
            let text = Text::read(file.path()).unwrap();
            let edits = Vec::from_iter(text.content.rmatch_indices("old").map(|(start, _)| edit(&text, start, start + 3)));

            let planned = plan_file(file.path(), &edits, Some(&text)).unwrap();
            prop_assert_eq!(splice(&content, 0, &planned.replacements).unwrap(), bytes_with(b"longer"));
            let shown = planned.hunks.iter().map(|hunk| hunk.after.as_ref().unwrap().text.matches("longer").count());
            prop_assert_eq!(shown.sum::<usize>(), edits.len());
        }
    }
}
