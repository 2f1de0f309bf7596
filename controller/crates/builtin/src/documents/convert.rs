//! Converts a document, usually by running the `markitdown` program in the sandbox.
//!
//! That program shows cells as pandas infers them, so spreadsheets go to [`spreadsheet`] instead.

use sandboxctl_parsers::{
    spreadsheet::{self, Kind},
    web::html,
};
use sandboxctl_sandbox::{ProgramOutput, describe_exit};
use sandboxctl_tools::{
    tool::{Context, Output, count},
    web::charset,
};
use sandboxd_proto::{Failure, Reason, Result, daemon::StartRequest};

use super::{CONVERT_TIMEOUT, load::Document};

const MAX_MARKDOWN_BYTES: usize = 20 << 20;
/// The magic bytes for each extension. Given a file that lacks them, markitdown prints its raw bytes as text.
const SIGNATURES: [(&str, &[u8]); 3] = [("pdf", b"%PDF-"), ("docx", b"PK"), ("pptx", b"PK")];
const WORKBOOK_EXTENSIONS: [&str; 2] = ["xlsx", "xls"];
const TEXT_EXTENSIONS: [&str; 6] = ["csv", "tsv", "html", "json", "md", "txt"];

/// Returns the document as Markdown, and adds any caveats about the conversion to `output` as notes.
pub(super) async fn to_markdown(
    document: Document,
    name: &str,
    context: &Context,
    output: &mut Output,
) -> Result<String> {
    let bytes = &document.bytes;
    if context.secrets.redactor().finds(bytes) {
        return Err(Reason::SecretFound.because("it holds one of the operator's secrets"));
    }
    let extension = document.extension.as_deref();
    if let Some((kind, signature)) = SIGNATURES
        .into_iter()
        .find(|(kind, _)| Some(*kind) == extension)
    {
        if memchr::memmem::find(&bytes[..bytes.len().min(1024)], signature).is_none() {
            return Err(wrong_format(kind));
        }
        return run_markitdown(bytes, extension, &[], context).await;
    }
    if spreadsheet::may_be_workbook(bytes)
        && let Some(workbook) = spreadsheet::to_markdown(Kind::Workbook, bytes.clone()).await?
    {
        if workbook.uncalculated_formulas > 0 {
            let formulas = count(workbook.uncalculated_formulas, "formula", "formulas");
            output.note(format!(
                "[{name} was saved without the result of {formulas}. Such a cell starts with =]"
            ));
        }
        return Ok(workbook.markdown);
    }
    if let Some(kind) = extension.filter(|extension| WORKBOOK_EXTENSIONS.contains(extension)) {
        return Err(wrong_format(kind));
    }
    convert_text(&document, name, context, output).await
}

fn wrong_format(extension: &str) -> Failure {
    Reason::InvalidInput
        .because(format!(
            "it is damaged, has a password, or is no {extension} file"
        ))
        .hint("check the file")
}

/// Converts a document that is probably text. Binary data with an unknown extension goes to markitdown unchanged.
async fn convert_text(
    document: &Document,
    name: &str,
    context: &Context,
    output: &mut Output,
) -> Result<String> {
    let bytes = &document.bytes;
    let extension = document.extension.as_deref();
    let mut encoding = document.charset;
    if encoding.is_none() && extension == Some("html") {
        encoding = html::declared_charset(bytes);
    }
    let decoded = charset::decode(bytes, encoding);
    let is_binary = decoded.is_malformed || decoded.text.contains('\0');
    let has_text_extension =
        extension.is_some_and(|extension| TEXT_EXTENSIONS.contains(&extension));
    if !has_text_extension && (is_binary || decoded.guessed.is_some()) {
        return run_markitdown(bytes, extension, &[], context).await;
    }
    if is_binary {
        return Err(Reason::InvalidInput
            .because("it is not text, or mixes encodings")
            .hint("convert it to UTF-8 first, as with iconv"));
    }
    if let Some(encoding) = decoded.guessed {
        output.note(format!(
            "[{name} is not UTF-8, and was read as {}]",
            encoding.name()
        ));
    }
    let text = decoded.text;
    match extension {
        Some("csv") => convert_table(Kind::Csv, text.into_owned(), name, output).await,
        Some("tsv") => convert_table(Kind::Tsv, text.into_owned(), name, output).await,
        _ => {
            // With no extension, markitdown may take plain text for CSV and split it at its decimal commas.
            let is_plain = !text.trim_start().starts_with(['<', '{', '[', '%']);
            let extension = extension.or(is_plain.then_some("txt"));
            // By default markitdown guesses the encoding, and for a short text often wrongly.
            run_markitdown(text.as_bytes(), extension, &["--charset=utf-8"], context).await
        }
    }
}

async fn convert_table(
    kind: Kind,
    text: String,
    name: &str,
    output: &mut Output,
) -> Result<String> {
    let table = spreadsheet::to_markdown(kind, text.into_bytes())
        .await?
        .unwrap_or_default();
    if let Some(unclosed) = table.unclosed_quotes {
        let row = unclosed.first_row;
        let problem = match unclosed.count {
            1 => format!("a quote in row {row} that is never closed"),
            quotes => format!("{quotes} quotes that are never closed, the first in row {row}"),
        };
        output.note(format!(
            "[{name} has {problem}. Such a quote is shown as text, so its cell may be split, or the file cut short]"
        ));
    }
    Ok(table.markdown)
}

async fn run_markitdown(
    bytes: &[u8],
    extension: Option<&str>,
    options: &[&str],
    context: &Context,
) -> Result<String> {
    let mut argv = vec!["markitdown".to_owned()];
    if let Some(extension) = extension {
        argv.push(format!("--extension={extension}"));
    }
    argv.extend(options.iter().map(ToString::to_string));
    let request = StartRequest {
        argv: argv.into_iter().map(Into::into).collect(),
        env: [
            ("PYTHONIOENCODING".into(), "utf-8".into()),
            ("PYTHONWARNINGS".into(), "ignore".into()),
        ]
        .into(),
        init: context
            .sandbox
            .spec
            .machine
            .init
            .clone()
            .unwrap_or_default(),
        timeout_ms: CONVERT_TIMEOUT.as_millis() as u64,
        ..Default::default()
    };
    let ProgramOutput {
        stdout,
        stderr_tail,
        exit,
    } = context
        .daemon()
        .await?
        .run(request, bytes, MAX_MARKDOWN_BYTES)
        .await?;
    if exit.code == Some(0) {
        return Ok(String::from_utf8_lossy(&stdout).into_owned());
    }
    let cause = match last_python_error(&stderr_tail) {
        Some(line) => line.to_owned(),
        None => describe_exit(&exit),
    };
    Err(Reason::InvalidInput
        .because(format!("markitdown failed: {cause:.300}"))
        .hint("it may be damaged, have a password, or be of a kind that is not installed"))
}

/// Finds the last line of markitdown's stderr that names an error. A line that ends in a colon is only a heading.
fn last_python_error(stderr: &str) -> Option<&str> {
    let line = stderr.lines().rfind(|line| {
        let names_error =
            line.contains("Exception") || line.contains("Error") || line.contains(" threw ");
        names_error && !line.ends_with(':')
    })?;
    Some(line.trim_start_matches([' ', '-']))
}
