//! Gives each thing that a server found its line, its column and its source, within what one message can hold.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandboxd_proto::daemon::{Finding, QueryResponse};
use serde_json::Value;

use super::text::Text;

const MAX_FINDINGS: usize = 500;
const MAX_MESSAGE: usize = 2000;
const MAX_HOVER: usize = 256 << 10;

/// An answer, in the server's positions.
#[derive(Default)]
pub(super) struct Raw {
    pub findings: Vec<Unplaced>,
    pub text: String,
    pub uncompiled: bool,
    /// Nothing ties the list of problems to the content that was asked about.
    pub unversioned: bool,
    pub complaint: String,
}

pub(super) struct Unplaced {
    /// Or a URI that is not a file's.
    pub path: Result<PathBuf, String>,
    pub position: (u64, u64),
    pub finding: Finding,
}

impl Unplaced {
    pub(super) fn new(path: Result<PathBuf, String>, range: &Value, finding: Finding) -> Self {
        let [line, units] =
            ["line", "character"].map(|field| range["start"][field].as_u64().unwrap_or(0));
        Self {
            path,
            position: (line, units),
            finding,
        }
    }
}

impl Raw {
    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.findings
            .iter()
            .take(MAX_FINDINGS)
            .filter_map(|found| found.path.as_deref().ok())
    }

    /// `open` has the files whose text the server got from us. The others are read.
    pub(super) fn place(self, open: BTreeMap<PathBuf, Arc<Text>>) -> QueryResponse {
        let cut = |text: &str, most| text[..text.floor_char_boundary(most)].to_owned();
        let mut last: Option<(PathBuf, Option<Arc<Text>>)> = None;
        let omitted = self.findings.len().saturating_sub(MAX_FINDINGS) as u64;
        let place = |Unplaced {
                         path,
                         position: (line, units),
                         finding,
                     }: Unplaced| {
            let text = path.as_ref().ok().and_then(|path| {
                let read = || {
                    (
                        path.clone(),
                        open.get(path)
                            .cloned()
                            .or_else(|| Text::read(path).ok().map(Arc::new)),
                    )
                };
                let known = last.take().filter(|(same, _)| same == path);
                last.insert(known.unwrap_or_else(read)).1.clone()
            });
            let as_given = || {
                (
                    (line as u32).saturating_add(1),
                    (units as u32).saturating_add(1),
                    String::new(),
                )
            };
            let (line, column, source) = text.map_or_else(as_given, |text| text.place(line, units));
            // Rules about paths are about where a link leads.
            let path = path.map_or_else(
                |uri| uri,
                |path| {
                    path.canonicalize()
                        .unwrap_or(path)
                        .to_string_lossy()
                        .into_owned()
                },
            );
            Finding {
                path: cut(&path, 1024),
                line,
                column,
                source,
                text: cut(&finding.text, MAX_MESSAGE),
                code: cut(&finding.code, 100),
                ..finding
            }
        };
        let findings = self
            .findings
            .into_iter()
            .take(MAX_FINDINGS)
            .map(place)
            .collect();
        QueryResponse {
            findings,
            omitted,
            text: cut(&self.text, MAX_HOVER),
            uncompiled: self.uncompiled,
            unversioned: self.unversioned,
            complaint: cut(self.complaint.trim(), MAX_MESSAGE),
            ..Default::default()
        }
    }
}
