//! `glob` and `grep`.

use std::fmt::Write as _;

use sandboxd_proto::{
    Reason, Result,
    daemon::{FileMatches, GlobRequest, GrepRequest, Omissions, Scope},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{listed, on_path, or_here};
use crate::{
    policy::{Effect, Intent, Permit},
    sandbox::Spec,
    tool::{Context, Done, Output, Safety, Tool, count, next},
};

const MAX_CONTEXT: u32 = 1000;

pub(crate) struct Glob;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GlobInput {
    /// Such as `*.rs`, `src/**/test_*.py` or `*.{yml,yaml}`. Without a slash it matches names at any depth.
    pattern: String,
    /// The folder to search. By default, the working directory.
    path: Option<String>,
    /// Also lists what .gitignore and .ignore files exclude.
    #[serde(default)]
    include_ignored: bool,
}

impl Tool for Glob {
    const NAME: &str = "glob";
    const DESCRIPTION: &str = "Finds files, and not folders, by name. Use it when you know part of a name or an extension; to search \
        inside files, use grep. Returns a path on each line, in name order. Hidden files are included. What .gitignore \
        excludes is left out unless you name its folder, and the result says when something was left out.";
    const SAFETY: Safety = Safety::Read;

    type Input = GlobInput;
    type Plan = GlobRequest;

    fn intent(input: &GlobInput, _: &Spec) -> Result<Intent> {
        if input.pattern.is_empty() {
            return Err(Reason::InvalidInput.because("the pattern is empty").hint("`*` matches every file"));
        }
        search_of(&input.pattern, &input.path)
    }

    async fn prepare(&self, input: GlobInput, _: &mut Intent, _: &Context) -> Result<GlobRequest> {
        let GlobInput { pattern: glob, path, include_ignored } = input;
        Ok(GlobRequest {
            scope: Some(Scope { path: path.unwrap_or_default(), glob, include_ignored, withheld: Vec::new() }),
        })
    }

    async fn run(&self, permit: Permit<GlobRequest>, context: &Context, output: &mut Output) -> Result<Done> {
        let request = permit.into_plan();
        let advice = glob_advice(request.scope.as_ref());
        let (mut pages, mut files, mut omissions) =
            (context.daemon().await?.search().glob(request).await?.into_inner(), 0, None);
        while let Some(page) = next(&mut pages).await? {
            output.push(&page.paths.iter().fold(String::new(), |text, path| text + &listed(path) + "\n"));
            (files, omissions) = (files + page.paths.len() as u64, page.omissions);
        }
        if files == 0 {
            output.note(format!("No files match.{advice}"));
        }
        Ok(Done::new(count(files, "file", "files"), with_omissions(json!({"files": files}), omissions, output)?))
    }
}

pub(crate) struct Grep;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GrepInput {
    /// A regular expression in ripgrep's syntax, which has no look-around and no back-references.
    pattern: String,
    /// The folder or file to search. By default, the working directory.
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
    const NAME: &str = "grep";
    const DESCRIPTION: &str = "Searches inside files. Use it to find where something is defined or used, in place of \
        grep or rg in bash. Returns `path:line:text` for each matching line, in name order, and of a very long line \
        the part around the match. Hidden files are included. Binary files are left out, and so is what .gitignore \
        excludes unless you name it; the result says when something was left out.";
    const SAFETY: Safety = Safety::Read;

    type Input = GrepInput;
    type Plan = GrepRequest;

    fn intent(input: &GrepInput, _: &Spec) -> Result<Intent> {
        if input.context > MAX_CONTEXT {
            return Err(Reason::InvalidInput
                .because(format!("context is above {MAX_CONTEXT}"))
                .hint("use read to see more of a file"));
        }
        search_of(&input.pattern, &input.path)
    }

    async fn prepare(&self, input: GrepInput, intent: &mut Intent, context: &Context) -> Result<GrepRequest> {
        let withheld = context.policy().withheld(&intent.subject, &context.daemon().await?.places());
        let GrepInput { pattern, path, glob, ignore_case, literal, multiline, context, files_only, include_ignored } =
            input;
        let scope =
            Some(Scope { path: path.unwrap_or_default(), glob: glob.unwrap_or_default(), include_ignored, withheld });
        Ok(GrepRequest { scope, pattern, ignore_case, literal, multiline, context, files_only })
    }

    async fn run(&self, permit: Permit<GrepRequest>, context: &Context, output: &mut Output) -> Result<Done> {
        let request = permit.into_plan();
        let (advice, mut in_scope) = (glob_advice(request.scope.as_ref()), 0);
        let mut printer = Printer { separates: request.context > 0, ..Printer::default() };
        let (mut pages, mut omissions) = (context.daemon().await?.search().grep(request).await?.into_inner(), None);
        while let Some(page) = next(&mut pages).await? {
            page.files.into_iter().for_each(|file| printer.print(file, output));
            (omissions, in_scope) = (page.omissions, page.files_in_scope);
        }
        let Printer { files, matches, .. } = printer;
        if files == 0 {
            output.note(if in_scope > 0 {
                "No matches.".into()
            } else {
                format!("No matches: the path and the glob pick no file.{advice}")
            });
        }
        let data = with_omissions(json!({"files": files, "matches": matches}), omissions, output)?;
        Ok(Done::new(format!("matches in {}", count(files, "file", "files")), data))
    }
}

#[derive(Default)]
struct Printer {
    /// Puts `--` between lines that do not follow each other.
    separates: bool,
    path: String,
    line: u64,
    files: u64,
    matches: u64,
}

impl Printer {
    fn print(&mut self, file: FileMatches, output: &mut Output) {
        let path = &file.path[..file.path.floor_char_boundary(super::MAX_PATH)];
        let (path, mut same_file, mut text) = (listed(path), file.path == self.path, String::new());
        if file.lines.is_empty() {
            output.push(&format!("{path}\n"));
        }
        for line in &file.lines {
            text.clear();
            if self.separates && self.line > 0 && !(same_file && line.number.checked_sub(1) == Some(self.line)) {
                text += "--\n";
            }
            let mark = if line.context { '-' } else { ':' };
            let cut =
                |characters| if characters > 0 { format!("[…{characters} characters…]") } else { String::new() };
            let _ = writeln!(
                text,
                "{path}{mark}{}{mark}{}{}{}",
                line.number,
                cut(line.characters_before),
                line.text,
                cut(line.characters_after)
            );
            output.push(&text);
            (self.line, same_file) = (line.number, true);
            self.matches += u64::from(!line.context);
        }
        self.files += u64::from(file.path != self.path);
        self.path = file.path;
    }
}

/// For a glob that picked nothing, the slip that it most likely holds.
fn glob_advice(scope: Option<&Scope>) -> &'static str {
    match scope {
        Some(Scope { glob, .. }) if glob.contains('[') => {
            r" Brackets pick one character; for a name that holds them, write \[ and \]."
        }
        Some(Scope { glob, .. }) if glob.contains(',') && !glob.contains('{') => {
            " Put alternatives in braces, as in *.{c,h}."
        }
        Some(Scope { glob, path, .. }) if glob.contains('/') && !path.is_empty() => {
            " The glob is relative to the path."
        }
        _ => "",
    }
}

fn search_of(pattern: &str, path: &Option<String>) -> Result<Intent> {
    let summary = path.as_ref().map_or_else(|| pattern.to_owned(), |path| format!("{pattern} in {path}"));
    Ok(Intent { summary, ..on_path(Effect::Read, or_here(path))? })
}

/// Says what a search left out, in the text and in `data`.
fn with_omissions(mut data: Value, omissions: Option<Omissions>, output: &mut Output) -> Result<Value> {
    let all = omissions.ok_or_else(|| Reason::Unavailable.because("the sandbox did not finish the search"))?;
    let kinds = [
        ("ignored", all.ignored, "hidden by ignore rules", "; set include_ignored to true, or name the path"),
        ("withheld", all.withheld, "withheld by a permission rule", ""),
        ("binary", all.binary, "binary", ""),
        ("links", all.links, "symbolic links", "; name one as the path to follow it"),
        ("unreadable", all.unreadable, "unreadable", ""),
        ("too_large", all.too_large, "with too much to hold in memory at once", ""),
        ("not_utf8", all.not_utf8, "not in UTF-8, where only an ASCII pattern can match", ""),
    ];
    data["omitted"] = json!({});
    for (key, omitted, why, advice) in kinds {
        let Some(mut omitted) = omitted else { continue };
        omitted.examples.truncate(5);
        // Ignored files are many and seldom wanted. Ignored folders say more.
        let named: Vec<_> = omitted
            .examples
            .iter()
            .filter(|path| key != "ignored" || path.ends_with('/'))
            .map(|path| listed(path))
            .collect();
        let more = if omitted.count > named.len() as u64 { ", …" } else { "" };
        let named = if named.is_empty() { String::new() } else { format!(" ({}{more})", named.join(", ")) };
        output.note(format!("[Not searched: {}, {why}{named}{advice}]", count(omitted.count, "path", "paths")));
        data["omitted"][key] = json!({"count": omitted.count, "examples": omitted.examples});
    }
    data["complete"] = (data["omitted"] == json!({})).into();
    Ok(data)
}
