//! Reads an image for the `read` tool, and returns it in a form that model APIs accept.

use sandboxctl_parsers::image::{Fitted, fit};
use sandboxctl_sandbox::Daemon;
use sandboxctl_tools::tool::{Output, ToolOutcome, mebibytes, next};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ReadRequest, TextSummary},
};
use serde_json::json;

/// The largest file that is read in order to scale it.
const MAX_FILE_BYTES: u64 = 32 << 20;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// Returns a binary file as an image, or fails if it is not one.
pub(super) async fn read_image(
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
    if !IMAGE_TYPES.contains(&image_type.as_str()) {
        return Err(Reason::InvalidInput
            .because(format!(
                "{path} ({size} bytes) holds NUL bytes: it is binary, or UTF-16 without a byte-order mark"
            ))
            .hint("look at it with a command, such as file, od or iconv"));
    }
    let data = read_bytes(daemon, &path, size).await?;
    let Fitted { image, change } = fit(data.into()).await.map_err(|failure| Failure {
        message: format!("cannot show {path}: {}", failure.message),
        ..failure
    })?;
    let mut note = format!("{path} is an image: {image_type}, {size} bytes");
    if let Some(change) = change {
        note += &format!(". {change}. For more detail, crop it with a command and read that");
    }
    output.note(format!("[{note}]"));
    let facts = json!({"sha256": sha256, "size": size, "media_type": image_type});
    Ok(ToolOutcome {
        images: vec![image],
        ..ToolOutcome::new("image", facts)
    })
}

async fn read_bytes(daemon: &Daemon, path: &str, size: u64) -> Result<Vec<u8>> {
    let request = ReadRequest {
        path: path.into(),
        ..Default::default()
    };
    let mut chunks = daemon.files().read(request).await?.into_inner();
    let mut data = Vec::new();
    while let Some(chunk) = next(&mut chunks).await? {
        data.extend_from_slice(&chunk.data);
        if size.max(data.len() as u64) > MAX_FILE_BYTES {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "{path} is an image of more than {}",
                    mebibytes(MAX_FILE_BYTES)
                ))
                .hint("scale it down with a command"));
        }
    }
    Ok(data)
}
