//! The `read` tool: returns a page of a text file, the cells of a notebook, or an image.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::{Daemon, Spec};
use sandboxctl_tools::tool::{
    Context, Output, Safety, Tool, ToolMetadata, ToolOutcome, Via, count, next,
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{ReadTextRequest, TextSummary, read_text_response::Event},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    cells, checked_path, is_notebook,
    near_names::or_suggest,
    non_empty,
    page::{MAX_PAGE_BYTES, Page, PageStyle},
    path_intent,
};

const DEFAULT_LINES: u64 = 2000;
/// The page size for a call from `run_code`, whose result does not go into a model's context.
const MAX_CODE_PAGE_BYTES: u64 = 15 << 20;

pub(crate) struct Read;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// File path, absolute or relative to the working directory.
    path: String,
    /// The first line to read, counting from 1.
    #[serde(default = "first_line")]
    #[schemars(range(min = 1))]
    offset: u64,
    /// The maximum number of lines.
    #[schemars(range(min = 1), extend("default" = DEFAULT_LINES))]
    limit: Option<u64>,
}

fn first_line() -> u64 {
    1
}

impl Tool for Read {
    type Input = Input;
    type Plan = Input;

    fn metadata(&self) -> ToolMetadata<'_> {
        let description = "Reads a file in the sandbox. Use it before editing a file, or to view an image. Each line \
            is prefixed with its number and a tab, which are not part of the file. If there is more, the result \
            gives the next offset. Returns PNG, JPEG, GIF and WebP files as images, and notebooks as cells with \
            their ids and short outputs. To search a long file, use grep.";
        ToolMetadata::new("read", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.limit == Some(0) {
            return Err(Reason::InvalidInput
                .because("limit is 0")
                .hint("give 1 or more, or leave it out"));
        }
        path_intent(Effect::Read, &input.path)
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, _: &Context) -> Result<Input> {
        Ok(Input {
            path: checked_path(intent),
            ..input
        })
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let Input {
            path,
            offset,
            limit,
        } = permit.into_plan();
        let daemon = context.daemon().await?;
        let first = offset.max(1);
        let from_code = context.via == Via::Cell;
        let limit = limit.unwrap_or(if from_code { u64::MAX } else { DEFAULT_LINES });
        let max_bytes = if from_code {
            MAX_CODE_PAGE_BYTES
        } else {
            MAX_PAGE_BYTES as u64
        };
        let request = ReadTextRequest {
            path: path.clone(),
            skip_lines: first - 1,
            max_lines: limit,
            max_bytes,
            convert_cr: !from_code,
            ..Default::default()
        };

        let style = if from_code {
            PageStyle::Raw
        } else if is_notebook(&path) {
            PageStyle::Outline
        } else {
            PageStyle::Numbered
        };
        let mut page = Page::new(output, first, style);
        let summary = if style == PageStyle::Outline {
            or_suggest(read_notebook(&daemon, request, &mut page), &path, context).await?
        } else {
            let read = read_text(&daemon, request, |text| page.push(text));
            or_suggest(read, &path, context).await?
        };
        let lines = page.finish();
        if summary.encoding.starts_with("UTF-32") {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{path} is in UTF-32, and only UTF-8 and UTF-16 are supported"
                ))
                .hint("read it with a command, such as `iconv -f utf-32 -t utf-8`"));
        }
        if summary.binary {
            return super::image::read_image(&daemon, path, summary, output).await;
        }

        let last = (first - 1).saturating_add(lines);
        let total = summary.total_lines;
        let has_more = lines > 0 && total.is_none_or(|total| last < total);
        let next_offset = has_more.then_some(last.saturating_add(1));
        if let Some(next) = next_offset {
            let of_total = match total {
                Some(total) => format!(" of {total}"),
                None => String::new(),
            };
            output.note(format!(
                "[Lines {first} to {last}{of_total}. Read on with offset {next}]"
            ));
        } else if total == Some(0) {
            output.note("[The file is empty]");
        } else if lines == 0
            && let Some(total) = total
        {
            return Err(Reason::InvalidInput
                .because(format!("offset {first} is past the end of {path}"))
                .hint(format!("it has {}", count(total, "line", "lines"))));
        }
        if summary.converted_cr {
            output.note("[The lines end in CR, so most commands see one line]");
        }
        if summary.malformed {
            output.note(format!(
                "[The file is not valid {}. Each \u{fffd} stands for bytes of another encoding]",
                summary.encoding
            ));
        }
        let data = json!({
            "sha256": non_empty(summary.sha256),
            "total_lines": total,
            "next_offset": next_offset,
            "encoding": summary.encoding,
            "size": summary.size,
        });
        Ok(ToolOutcome {
            cut_short: next_offset.is_some() && lines < limit,
            ..ToolOutcome::new(count(lines, "line", "lines"), data)
        })
    }
}

/// Reads a notebook as an outline of its cells. Falls back to numbered text for a notebook that is invalid or too
/// large, because only its lines can show what is wrong.
async fn read_notebook(
    daemon: &Daemon,
    request: ReadTextRequest,
    page: &mut Page<'_>,
) -> Result<TextSummary> {
    let outline = cells::read(
        daemon,
        request.path.clone(),
        request.skip_lines,
        request.max_lines,
        |text| page.push(text),
    );
    let failure = match outline.await {
        Ok(summary) => return Ok(summary),
        Err(failure) => failure,
    };
    if !matches!(failure.reason, Reason::InvalidInput | Reason::LimitExceeded) {
        return Err(failure);
    }
    page.style = PageStyle::Numbered;
    let summary = read_text(daemon, request, |text| page.push(text)).await?;
    page.output
        .note(format!("[Shown as text: {}]", failure.message));
    Ok(summary)
}

/// Streams a file's decoded text to `on_text`.
pub(super) async fn read_text(
    daemon: &Daemon,
    request: ReadTextRequest,
    mut on_text: impl FnMut(&str),
) -> Result<TextSummary> {
    let mut events = daemon.files().read_text(request).await?.into_inner();
    loop {
        match next(&mut events).await?.and_then(|message| message.event) {
            Some(Event::Text(text)) => on_text(&text),
            Some(Event::Summary(summary)) => return Ok(summary),
            None => return Err(Reason::Unavailable.because("the sandbox did not finish the read")),
        }
    }
}
