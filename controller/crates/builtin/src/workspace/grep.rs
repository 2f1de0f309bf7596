//! The `grep` tool: searches the content of files.

use std::fmt::Write as _;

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
            context,
            files_only,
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
        let mut printer = Printer {
            use_separators: request.context > 0,
            ..Printer::default()
        };
        let mut pages = context
            .daemon()
            .await?
            .search()
            .grep(request)
            .await?
            .into_inner();
        // Only the last page has the final values of these two fields.
        let mut omissions = None;
        let mut files_in_scope = 0;
        while let Some(page) = next(&mut pages).await? {
            for file in page.files {
                printer.print(file, output);
            }
            omissions = page.omissions;
            files_in_scope = page.files_in_scope;
        }
        let Printer { files, matches, .. } = printer;
        if files == 0 {
            if files_in_scope > 0 {
                output.note("No matches.");
            } else {
                output.note(format!(
                    "No matches: the path and the glob pick no file.{advice}"
                ));
            }
        }
        let data = with_omissions(
            json!({"files": files, "matches": matches}),
            omissions,
            output,
        )?;
        Ok(ToolOutcome::new(
            format!("matches in {}", count(files, "file", "files")),
            data,
        ))
    }
}

/// Prints matches in grep's format, and counts them. One file's matches can span several pages.
#[derive(Default)]
struct Printer {
    /// Whether to put `--` between lines that are not adjacent.
    use_separators: bool,
    last_path: String,
    /// The number of the last line printed, or 0 before the first.
    last_line: u64,
    files: u64,
    matches: u64,
}

impl Printer {
    fn print(&mut self, file: FileMatches, output: &mut Output) {
        let path = quote_name(&file.path[..file.path.floor_char_boundary(super::MAX_PATH)]);
        let mut same_file = file.path == self.last_path;
        if !same_file {
            self.files += 1;
        }
        if file.lines.is_empty() {
            output.push(&format!("{path}\n"));
        }
        let mut text = String::new();
        for line in &file.lines {
            text.clear();
            let is_adjacent = same_file && line.number.checked_sub(1) == Some(self.last_line);
            if self.use_separators && self.last_line > 0 && !is_adjacent {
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
            }
        }
        self.last_path = file.path;
    }
}

fn omission_marker(characters: u64) -> String {
    if characters > 0 {
        format!("[…{characters} characters…]")
    } else {
        String::new()
    }
}
