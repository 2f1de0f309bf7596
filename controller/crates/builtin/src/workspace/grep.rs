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
    /// A regular expression in ripgrep's syntax, which has no look-around and no back-references.
    pattern: String,
    /// The directory or file to search. By default, the working directory.
    path: Option<String>,
    /// Searches only files that match this, such as `*.{ts,tsx}`. With a leading `!`, only those that do not.
    glob: Option<String>,
    /// Matches either case.
    #[serde(default)]
    ignore_case: bool,
    /// Takes the pattern as plain text.
    #[serde(default)]
    literal: bool,
    /// Lets a match span lines. `\n` matches a line ending, and `(?s)` makes `.` match one too.
    #[serde(default)]
    multiline: bool,
    /// How many lines to show before and after each match, as `path-line-text`.
    #[serde(default)]
    #[schemars(range(max = 1000))]
    context: u32,
    /// Returns only the paths of the files that match.
    #[serde(default)]
    files_only: bool,
    /// Also searches what .gitignore and .ignore files exclude.
    #[serde(default)]
    include_ignored: bool,
}

impl Tool for Grep {
    type Input = GrepInput;
    type Plan = GrepRequest;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Searches inside files. Use it to find where something is defined or used, in place of \
            grep or rg in bash. Returns `path:line:text` for each matching line, in name order, and of a very long line \
            the part around the match. Hidden files are included. Binary files are left out, and so is what .gitignore \
            excludes unless you name it; the result says when something was left out.";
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
        // Only the last page has the final values of these two.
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
