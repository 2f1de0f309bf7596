//! Packs files to send to an engine.

use std::io::{self, Read};

use flate2::{Compression, write::GzEncoder};

/// A gzipped tar archive in memory, whose files are executable and belong to root.
pub(crate) struct Archive(tar::Builder<GzEncoder<Vec<u8>>>);

impl Archive {
    pub(crate) fn new() -> Self {
        let encoder = GzEncoder::new(Vec::new(), Compression::fast());
        Self(tar::Builder::new(encoder))
    }

    pub(crate) fn append(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        self.0.append_data(&mut header, name, content)
    }

    pub(crate) fn finish(self) -> io::Result<Vec<u8>> {
        self.0.into_inner()?.finish()
    }
}
