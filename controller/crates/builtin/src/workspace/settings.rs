//! A change by `write` or `edit` to a settings file in a mounted directory, which the host would run.
//!
//! The approval is made here from the host's own file and the exact new bytes. So not even a hostile daemon can show one change
//! and have another written.

use sandboxctl_sandbox::HostFile;
use sandboxctl_tools::tool::Context;
use sandboxd_proto::{Reason, Result, daemon::WriteResponse};
use sha2::{Digest, Sha256};

use super::{diff, quote_name};

pub(super) struct SettingsChange {
    path: String,
    file: HostFile,
    content: Vec<u8>,
}

impl SettingsChange {
    pub(super) fn new(
        path: &str,
        file: HostFile,
        content: Vec<u8>,
        expected_sha256: Option<&str>,
    ) -> Result<Self> {
        file.check_size(content.len())?;
        let actual = file.content.as_deref().map(sha256).unwrap_or_default();
        if expected_sha256.is_some_and(|expected| !expected.eq_ignore_ascii_case(&actual)) {
            return Err(Reason::StaleFile
                .because(format!("{path} does not have the expected sha256"))
                .hint("read it again, and work from what it holds now"));
        }
        Ok(Self {
            path: path.to_owned(),
            file,
            content,
        })
    }

    pub(super) fn preview(&self) -> String {
        let text = |bytes| encoding_rs::UTF_8.decode(bytes).0;
        let old = self.file.content.as_deref();
        let verb = if old.is_some() { "changes" } else { "makes" };
        let diff_text = diff::whole_file(
            &self.path,
            &text(old.unwrap_or_default()),
            &text(&self.content),
        );
        format!(
            "# {verb} {} on the host\n{diff_text}",
            quote_name(&self.path)
        )
    }

    /// Writes the file on the host. Only `preview` creates a `SettingsChange`, so an operator has approved this change.
    pub(super) async fn write(self, context: &Context) -> Result<WriteResponse> {
        let written = WriteResponse {
            sha256: sha256(&self.content),
            created: self.file.content.is_none(),
            split_links: 0,
        };
        self.file.replace(self.content).await?;
        // Getting the daemon write-protects a newly created file, which must happen before the call returns.
        context.daemon().await?;
        Ok(written)
    }
}

fn sha256(content: &[u8]) -> String {
    hex::encode(Sha256::digest(content))
}
