//! Packs files to send to an engine.

use std::io::{self, Read};

use flate2::{Compression, write::GzEncoder};

/// A gzipped tar archive in memory, whose files belong to root.
pub(crate) struct Archive {
    builder: tar::Builder<GzEncoder<Vec<u8>>>,
    mode: u32,
}

impl Archive {
    /// An archive whose files all have the permissions `mode`.
    pub(crate) fn with_mode(mode: u32) -> Self {
        let encoder = GzEncoder::new(Vec::new(), Compression::fast());
        Self {
            builder: tar::Builder::new(encoder),
            mode,
        }
    }

    pub(crate) fn append(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(0);
        header.set_gid(0);
        self.builder.append_data(&mut header, name, content)
    }

    pub(crate) fn finish(self) -> io::Result<Vec<u8>> {
        self.builder.into_inner()?.finish()
    }
}
