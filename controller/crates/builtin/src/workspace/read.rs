//! `read`.

use sandboxctl_policy::{Effect, Intent, Permit};
use sandboxctl_sandbox::{Daemon, Spec};
use sandboxctl_tools::tool::{
    Context, MAX_SHOWN, Output, Safety, Tool, ToolMetadata, ToolOutcome, Via, count, mebibytes,
    next,
};
use sandboxd_proto::{
    Reason, Result,
    controller::Image,
    daemon::{ReadRequest, ReadTextRequest, TextSummary, read_text_response::Event},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{cells, is_notebook, judged_path, on_path};

/// What the lines of one read may take. The rest of what is shown is for its notes.
const PAGE: usize = MAX_SHOWN - 600;
const DEFAULT_LINES: u64 = 2000;
/// A cell is no model, and takes the text as it is.
const PAGE_OF_CELL: u64 = 15 << 20;
/// The largest image that model APIs take.
const MAX_IMAGE: usize = 5 << 20;

pub(crate) struct Read;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Input {
    /// The file: absolute, or relative to the working directory.
    path: String,
    /// The first line to read, counting from 1.
    #[serde(default = "first_line")]
    #[schemars(range(min = 1))]
    offset: u64,
    /// How many lines to read at most.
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
        let description = "Reads a file in the sandbox. Use it before you edit a file, and to look at an image. \
            Returns each line after its number and a tab, which are not part of the file. If more follows, the result \
            gives the offset that reads on. PNG, JPEG, GIF and WebP files come back as images, and a notebook as its cells, \
            with their ids and short outputs. To find something in a long file, use grep.";
        ToolMetadata::new("read", description, Safety::Read)
    }

    fn intent(&self, input: &Input, _: &Spec) -> Result<Intent> {
        if input.limit == Some(0) {
            return Err(Reason::InvalidInput
                .because("limit is 0")
                .hint("give 1 or more, or leave it out"));
        }
        on_path(Effect::Read, &input.path)
    }

    async fn prepare(&self, input: Input, intent: &mut Intent, _: &Context) -> Result<Input> {
        Ok(Input {
            path: judged_path(intent),
            ..input
        })
    }

    async fn run(
        &self,
        permit: Permit<Input>,
        context: &Context,
        output: &mut Output,
    ) -> Result<ToolOutcome> {
        let (
            Input {
                path,
                offset,
                limit,
            },
            daemon,
        ) = (permit.into_plan(), context.daemon().await?);
        let (first, is_for_cell) = (offset.max(1), context.via == Via::Cell);
        let (limit, max_bytes) = if is_for_cell {
            (limit.unwrap_or(u64::MAX), PAGE_OF_CELL)
        } else {
            (limit.unwrap_or(DEFAULT_LINES), PAGE as u64)
        };
        let request = ReadTextRequest {
            path: path.clone(),
            skip_lines: first - 1,
            max_lines: limit,
            max_bytes,
        };
        let mut page = Page {
            output,
            first,
            lines: 0,
            bytes: 0,
            line: String::new(),
            inside_long_line: false,
            full: false,
            is_numbered: !is_notebook(&path),
            is_for_cell,
        };
        let as_cells = if page.is_numbered || is_for_cell {
            None
        } else {
            Some(
                cells::read(&daemon, path.clone(), first - 1, limit, |text| {
                    page.push(text)
                })
                .await,
            )
        };
        let summary = match as_cells {
            Some(Ok(summary)) => summary,
            Some(Err(failure))
                if ![Reason::InvalidInput, Reason::LimitExceeded].contains(&failure.reason) =>
            {
                return Err(failure);
            }
            // Only its lines can show what is wrong with it.
            unreadable => {
                page.is_numbered = true;
                let summary = read_text(&daemon, request, |text| page.push(text)).await?;
                unreadable.and_then(Result::err).iter().for_each(|failure| {
                    page.output
                        .note(format!("[Shown as text: {}]", failure.message))
                });
                summary
            }
        };
        let lines = page.finish();
        if summary.binary {
            return image(&daemon, path, summary, output).await;
        }
        let (last, total) = ((first - 1).saturating_add(lines), summary.total_lines);
        let next_offset = Some(last.saturating_add(1))
            .filter(|_| lines > 0 && total.is_none_or(|total| last < total));
        match (next_offset, total) {
            (Some(next), _) => {
                let of = total
                    .map(|total| format!(" of {total}"))
                    .unwrap_or_default();
                output.note(format!(
                    "[Lines {first} to {last}{of}. Read on with offset {next}]"
                ));
            }
            (None, Some(0)) => output.note("[The file is empty]"),
            (None, Some(total)) if lines == 0 => {
                let problem = format!("offset {first} is past the end of {path}");
                return Err(Reason::InvalidInput
                    .because(problem)
                    .hint(format!("it has {}", count(total, "line", "lines"))));
            }
            _ => {}
        }
        if summary.malformed {
            output.note(format!(
                "[The file is not valid {}. Each \u{fffd} stands for bytes of another encoding]",
                summary.encoding
            ));
        }
        let data = json!({
            "sha256": Some(summary.sha256).filter(|hash| !hash.is_empty()),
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

pub(super) async fn read_text(
    daemon: &Daemon,
    request: ReadTextRequest,
    mut take: impl FnMut(&str),
) -> Result<TextSummary> {
    let mut events = daemon.files().read_text(request).await?.into_inner();
    loop {
        match next(&mut events).await?.and_then(|message| message.event) {
            Some(Event::Text(text)) => take(&text),
            Some(Event::Summary(summary)) => return Ok(summary),
            None => return Err(Reason::Unavailable.because("the sandbox did not finish the read")),
        }
    }
}

/// Numbers whole lines for as long as they fit. A first line that does not fit goes out whole, to be trimmed and stored.
struct Page<'a> {
    output: &'a mut Output,
    first: u64,
    lines: u64,
    bytes: usize,
    line: String,
    inside_long_line: bool,
    full: bool,
    is_numbered: bool,
    is_for_cell: bool,
}

impl Page<'_> {
    fn push(&mut self, text: &str) {
        if self.is_for_cell && !text.is_empty() {
            (self.lines, self.inside_long_line) = (
                self.lines + text.matches('\n').count() as u64,
                !text.ends_with('\n'),
            );
            return self.output.push(text);
        }
        for piece in text.split_inclusive('\n') {
            if self.full {
                return;
            }
            if self.is_numbered && self.line.is_empty() && !self.inside_long_line {
                self.line = format!("{:>6}\t", self.first.saturating_add(self.lines));
            }
            self.line.push_str(piece);
            if self.bytes + self.line.len() > PAGE && self.lines > 0 {
                self.full = true;
            } else if piece.ends_with('\n') {
                self.end_line();
            } else if self.line.len() > PAGE {
                // A CR at the end may be half of a line ending.
                let sure = self.line.len() - usize::from(self.line.ends_with('\r'));
                self.output.push(self.line.drain(..sure).as_str());
                (self.bytes, self.inside_long_line) = (PAGE, true);
            }
        }
    }

    fn end_line(&mut self) {
        let text = self
            .line
            .strip_suffix("\r\n")
            .or(self.line.strip_suffix('\n'))
            .unwrap_or(&self.line);
        self.output.push(text);
        self.output.push("\n");
        (self.lines, self.bytes, self.inside_long_line) =
            (self.lines + 1, self.bytes + text.len() + 1, false);
        self.line.clear();
    }

    /// Returns how many lines went out.
    fn finish(mut self) -> u64 {
        if self.is_for_cell {
            return self.lines + u64::from(self.inside_long_line);
        }
        if !self.full && (self.inside_long_line || !self.line.is_empty()) {
            self.end_line();
        }
        self.lines
    }
}

async fn image(
    daemon: &Daemon,
    path: String,
    summary: TextSummary,
    output: &mut Output,
) -> Result<ToolOutcome> {
    let TextSummary {
        image_type,
        size,
        sha256,
        ..
    } = summary;
    if !["image/png", "image/jpeg", "image/gif", "image/webp"].contains(&image_type.as_str()) {
        return Err(Reason::InvalidInput
            .because(format!(
                "{path} ({size} bytes) holds NUL bytes: it is binary, or UTF-16 without a byte-order mark"
            ))
            .hint("look at it with a command, such as file, od or iconv"));
    }
    let too_large = || {
        Reason::LimitExceeded
            .because(format!(
                "{path} is an image of more than {}",
                mebibytes(MAX_IMAGE as u64)
            ))
            .hint("scale it down with a command")
    };
    let (mut pieces, mut data) = (
        daemon
            .files()
            .read(ReadRequest { path: path.clone() })
            .await?
            .into_inner(),
        Vec::new(),
    );
    while let Some(piece) = next(&mut pieces).await? {
        data.extend_from_slice(&piece.data);
        if data.len().max(size as usize) > MAX_IMAGE {
            return Err(too_large());
        }
    }
    output.note(format!("[{path} is an image: {image_type}, {size} bytes]"));
    let facts = json!({"sha256": sha256, "size": size, "media_type": image_type});
    Ok(ToolOutcome {
        images: vec![Image {
            media_type: image_type,
            data: data.into(),
        }],
        ..ToolOutcome::new("image", facts)
    })
}
