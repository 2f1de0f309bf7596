//! The `grep` tool: searches the content of files.

use std::{borrow::Cow, fmt::Write as _};

use sandboxctl_policy::{Intent, Permit};
use sandboxctl_sandbox::Spec;
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, count, next,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{FileMatches, GrepRequest, Scope},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    grep_hints,
    near_names::or_suggest,
    quote_name,
    search::{glob_advice, search_intent, with_omissions},
};

const MAX_CONTEXT: u32 = 1000;

pub(crate) struct Grep;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GrepInput {
    /// A regular expression in ripgrep syntax: no look-around or backreferences.
    pattern: String,
    /// The directory or file to search. Defaults to the working directory.
    path: Option<String>,
    /// Search only files that match this glob, such as `*.{ts,tsx}`. A leading `!` excludes them instead.
    glob: Option<String>,
    /// Match case-insensitively.
    #[serde(default)]
    ignore_case: bool,
    /// Treat the pattern as plain text.
    #[serde(default)]
    literal: bool,
    /// Let a match span lines. `\n` matches a line ending, and so does `.` after `(?s)`.
    #[serde(default)]
    multiline: bool,
    /// Lines to show before and after each match, as `path-line-text`.
    #[serde(default)]
    #[schemars(range(max = 1000))]
    context: u32,
    /// Return only the paths of matching files.
    #[serde(default)]
    files_only: bool,
    /// Return `path:N` for each matching file, where N is its number of matching lines.
    #[serde(default)]
    count: bool,
    /// Stop after this many matching lines, or files with files_only or count. The result says if there are more.
    #[schemars(range(min = 1))]
    limit: Option<u64>,
    /// Include files excluded by .gitignore and .ignore.
    #[serde(default)]
    include_ignored: bool,
}

impl Tool for Grep {
    type Input = GrepInput;
    type Plan = GrepRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Searches file contents. Use it instead of grep or rg in bash, to find where something is \
            defined or used. Returns `path:line:text` for each matching line, sorted by path. Very long lines are \
            cut around the match. Includes hidden files. Skips binary files. Also skips paths that .gitignore \
            excludes, unless you name them. The result says if anything was skipped.";
        ToolMetadata::new("grep", description, Safety::Read)
    }

    fn intent(&self, input: &GrepInput, _: &Spec) -> Result<Intent> {
        if input.context > MAX_CONTEXT {
            return Err(Reason::InvalidInput
                .because(format!("context is above {MAX_CONTEXT}"))
                .hint("use read to see more of a file"));
        }
        if input.limit == Some(0) {
            return Err(Reason::InvalidInput
                .because("limit is 0")
                .hint("give 1 or more, or leave it out"));
        }
        search_intent(&input.pattern, input.path.as_deref())
    }

    async fn prepare(
        &self,
        input: GrepInput,
        intent: &mut Intent,
        context: &Context,
    ) -> Result<GrepRequest> {
        let withheld = context
            .policy()
            .withheld_globs(&intent.subject, &context.daemon().await?.sandbox_paths());
        let GrepInput {
            pattern,
            path,
            glob,
            ignore_case,
            literal,
            multiline,
            context,
            files_only,
            count: count_only,
            limit,
            include_ignored,
        } = input;
        let scope = Some(Scope {
            path: path.unwrap_or_default(),
            glob: glob.unwrap_or_default(),
            include_ignored,
            withheld,
        });
        Ok(GrepRequest {
            scope,
            pattern,
            ignore_case,
            literal,
            multiline,
            context: if count_only { 0 } else { context },
            files_only: files_only && !count_only,
            count_only,
            // One result beyond the limit shows that there are more.
            stop_after: limit.map_or(0, |limit| limit.saturating_add(1)),
        })
    }

    async fn run(
        &self,
        permit: Permit<GrepRequest>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let request = permit.into_plan();
        let advice = glob_advice(request.scope.as_ref());
        let path = request.scope.clone().unwrap_or_default().path;
        let mut printer = Printer::new(&request);
        let mut pages = context
            .daemon()
            .await?
            .search()
            .grep(request.clone())
            .await?
            .into_inner();
        // Only the last page has the final values of these two fields.
        let mut omissions = None;
        let mut files_in_scope = 0;
        while let Some(page) = or_suggest(next(&mut pages), &path, context).await? {
            for file in page.files {
                printer.print(file, output);
            }
            omissions = page.omissions;
            files_in_scope = page.files_in_scope;
        }
        printer.finish_count(output);
        let Printer {
            files,
            matches,
            has_more,
            ..
        } = printer;
        if has_more {
            let shown = if request.files_only || request.count_only {
                count(files, "file", "files")
            } else {
                count(matches, "match", "matches")
            };
            output.note(format!("[Stopped at the limit of {shown}. There are more]"));
        } else if request.count_only && files > 0 {
            output.note(format!(
                "[{} in {}]",
                count(matches, "matching line", "matching lines"),
                count(files, "file", "files")
            ));
        }
        if files == 0 {
            if files_in_scope > 0 {
                output.note("No matches.");
            } else {
                output.note(format!(
                    "No matches: the path and the glob pick no file.{advice}"
                ));
            }
        }
        if files_in_scope > 0 && !has_more {
            grep_hints::note_near_misses(&request, files > 0, context, output).await;
        }
        let mut data = with_omissions(
            json!({"files": files, "matches": matches}),
            omissions,
            files > 0,
            output,
        )?;
        if request.stop_after > 0 {
            data["has_more"] = has_more.into();
        }
        if has_more {
            data["complete"] = false.into();
        }
        Ok(ToolOutcome::new(
            format!("matches in {}", count(files, "file", "files")),
            data,
        ))
    }
}

/// Prints matches in grep's format, and counts them. One file's matches can span several pages.
///
/// A daemon of an earlier release ignores `stop_after` and `count_only`, so this applies the limit and can count lines.
#[derive(Default)]
struct Printer {
    context_lines: u64,
    files_only: bool,
    count_only: bool,
    limit: Option<u64>,
    last_path: String,
    /// The number of the last line printed, or 0 before the first.
    last_line: u64,
    /// The number of the last matching line printed.
    last_match: u64,
    /// The count for `last_path`, until it is printed.
    pending_count: Option<u64>,
    files: u64,
    matches: u64,
    /// Whether a result beyond the limit has arrived.
    has_more: bool,
}

impl Printer {
    fn new(request: &GrepRequest) -> Self {
        Self {
            context_lines: request.context.into(),
            files_only: request.files_only,
            count_only: request.count_only,
            limit: request.stop_after.checked_sub(1),
            ..Self::default()
        }
    }

    fn is_at_limit(&self) -> bool {
        let results = if self.files_only || self.count_only {
            self.files
        } else {
            self.matches
        };
        self.limit.is_some_and(|limit| results >= limit)
    }

    fn print(&mut self, file: FileMatches, output: &mut Output) {
        let same_file = file.path == self.last_path;
        self.has_more |= !same_file && self.is_at_limit();
        if self.has_more {
            return;
        }
        if !same_file {
            self.finish_count(output);
            self.files += 1;
        }
        if self.count_only {
            let lines = file.count.saturating_add(file.lines.len() as u64);
            self.pending_count = Some(self.pending_count.unwrap_or(0).saturating_add(lines));
            self.matches = self.matches.saturating_add(lines);
        } else if file.lines.is_empty() {
            output.push(&format!("{}\n", shown_path(&file.path)));
        } else {
            self.print_lines(&file, same_file, output);
        }
        self.last_path = file.path;
    }

    fn print_lines(&mut self, file: &FileMatches, mut same_file: bool, output: &mut Output) {
        let path = shown_path(&file.path);
        let mut text = String::new();
        for line in &file.lines {
            let follows_last_match =
                line.context && line.number <= self.last_match.saturating_add(self.context_lines);
            if self.is_at_limit() && !follows_last_match {
                self.has_more = true;
                return;
            }
            text.clear();
            let is_adjacent = same_file && line.number.checked_sub(1) == Some(self.last_line);
            if self.context_lines > 0 && self.last_line > 0 && !is_adjacent {
                text += "--\n";
            }
            let mark = if line.context { '-' } else { ':' };
            let before = omission_marker(line.characters_before);
            let after = omission_marker(line.characters_after);
            let _ = writeln!(
                text,
                "{path}{mark}{}{mark}{before}{}{after}",
                line.number, line.text
            );
            output.push(&text);
            self.last_line = line.number;
            same_file = true;
            if !line.context {
                self.matches += 1;
                self.last_match = line.number;
            }
        }
    }

    /// Prints the count for the last file, if there is one.
    fn finish_count(&mut self, output: &mut Output) {
        if let Some(lines) = self.pending_count.take() {
            output.push(&format!("{}:{lines}\n", shown_path(&self.last_path)));
        }
    }
}

pub(super) fn shown_path(path: &str) -> Cow<'_, str> {
    quote_name(&path[..path.floor_char_boundary(super::MAX_PATH)])
}

fn omission_marker(characters: u64) -> String {
    if characters > 0 {
        format!("[…{characters} characters…]")
    } else {
        String::new()
    }
}
