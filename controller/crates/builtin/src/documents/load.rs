//! Reads a document from the sandbox, or downloads it on the host.

use encoding_rs::Encoding;
use sandboxctl_parsers::spreadsheet;
use sandboxctl_tools::{
    tool::Context,
    web::fetch::{self, Fetched, Page},
};
use sandboxd_proto::{Reason, Result};
use url::Url;

use super::Source;
use crate::web::guard;

const MAX_FILE_BYTES: usize = 100 << 20;
/// The extensions that are inferred from a download's media type.
const INFERRED_EXTENSIONS: [&str; 9] = [
    "pdf", "docx", "pptx", "xlsx", "xls", "csv", "tsv", "html", "json",
];

pub(super) struct Document {
    pub bytes: Vec<u8>,
    /// The file extension, in lower case.
    pub extension: Option<String>,
    /// The charset that the server declared.
    pub charset: Option<&'static Encoding>,
}

pub(super) async fn load(source: &Source, context: &Context) -> Result<Document> {
    match source {
        Source::Url(url) => download(url, context).await,
        Source::Path { resolved, .. } => {
            let daemon = context.daemon().await?;
            let bytes = daemon.read_file(resolved, MAX_FILE_BYTES).await?;
            Ok(Document {
                bytes,
                extension: path_extension(resolved),
                charset: None,
            })
        }
    }
}

async fn download(url: &Url, context: &Context) -> Result<Document> {
    let net = context.sandbox.gateway.net()?;
    let mut page = match fetch::get(&net, url.clone(), &guard(&context.spec), "*/*").await? {
        Fetched::Page(page) => page,
        Fetched::Elsewhere(target) => {
            return Err(Reason::Rejected
                .because(format!("it redirects to {target}"))
                .hint("give that address if you want it"));
        }
    };
    let (bytes, stopped) = page.read().await;
    if let Some(why) = stopped {
        return Err(Reason::LimitExceeded.because(format!("the download was stopped: {why}")));
    }
    let extension = download_extension(&page, &bytes);
    Ok(Document {
        bytes,
        extension,
        charset: page.charset,
    })
}

/// Infers a download's extension from its media type, or else from its URL.
fn download_extension(page: &Page, bytes: &[u8]) -> Option<String> {
    let by_path = path_extension(page.url.path());
    let by_type = INFERRED_EXTENSIONS
        .into_iter()
        .find(|extension| mime_guess::from_ext(extension).first_raw() == Some(&page.media_type));
    match by_type {
        // Servers often label CSV with Excel's media type.
        Some("xls")
            if !spreadsheet::may_be_workbook(bytes) && by_path.as_deref() != Some("xls") =>
        {
            Some("csv".into())
        }
        Some(extension) => Some(extension.into()),
        None => by_path,
    }
}

fn path_extension(path: &str) -> Option<String> {
    let (_, extension) = path.rsplit_once('.')?;
    let extension = extension.to_lowercase();
    sandboxctl_config::is_valid_tool_name(&extension).then_some(extension)
}
