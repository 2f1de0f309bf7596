//! Turns spreadsheets into Markdown tables, with each cell as the spreadsheet shows it.
//!
//! The readers [`xlsx`], [`xls`] and [`delimited`] each fill a [`table::Table`], and [`mod@format`] applies a cell's number
//! format. The files are hostile, so all of this runs in a worker process.

mod delimited;
mod format;
mod table;
mod workbook;
mod xls;
mod xlsx;

use sandboxctl_host::worker::{Worker, register_worker};
use sandboxd_proto::{Failure, Reason, Result};
use serde::{Deserialize, Serialize};

pub use self::workbook::Converted;
use self::workbook::SpreadsheetError;

static READER: Worker<Kind, Result<Option<Converted>, SpreadsheetError>> = Worker {
    name: "reader of spreadsheets",
    cpu_seconds: 30,
    work: read,
};
register_worker!(READER);

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Kind {
    /// An xlsx or xls file. Its content says which, since such files are often misnamed.
    Workbook,
    /// UTF-8 text whose delimiter is to be detected.
    Csv,
    /// UTF-8 text with tabs between the cells.
    Tsv,
}

/// Whether the file is a ZIP archive or a compound file, the two containers that workbooks come in.
pub fn may_be_workbook(bytes: &[u8]) -> bool {
    bytes.starts_with(xlsx::SIGNATURE) || bytes.starts_with(xls::SIGNATURE)
}

/// Returns `None` for a container that holds something other than a workbook.
pub async fn to_markdown(kind: Kind, bytes: Vec<u8>) -> Result<Option<Converted>> {
    let answer = READER.run(kind, bytes).await?;
    Ok(answer.unwrap_or(Err(SpreadsheetError::TooLarge))?)
}

fn read(kind: Kind, bytes: &[u8]) -> Result<Option<Converted>, SpreadsheetError> {
    match kind {
        Kind::Workbook if bytes.starts_with(xlsx::SIGNATURE) => xlsx::read(bytes),
        Kind::Workbook => xls::read(bytes),
        Kind::Csv => delimited::read(bytes, None).map(Some),
        Kind::Tsv => delimited::read(bytes, Some(b'\t')).map(Some),
    }
}

impl From<SpreadsheetError> for Failure {
    fn from(error: SpreadsheetError) -> Self {
        match error {
            SpreadsheetError::Damaged => Reason::InvalidInput.because("it is damaged").hint("get a new copy of it"),
            SpreadsheetError::Encrypted => {
                Reason::InvalidInput.because("it has a password").hint("save a copy without the password")
            }
            SpreadsheetError::Unsupported => Reason::InvalidInput
                .because("this kind of Excel file is not supported")
                .hint("save it as xlsx, and convert that"),
            SpreadsheetError::InArchive => Reason::InvalidInput
                .because("it is an archive with spreadsheets inside")
                .hint("unzip it, and convert the files themselves"),
            SpreadsheetError::TooLarge => Reason::LimitExceeded
                .because("it is too large to convert within 30 seconds, 2 GiB of memory and 20 MiB of text")
                .hint("split it, or read the part that you need with a script"),
        }
    }
}
