//! The definitions of the images that come with the program.

use std::borrow::Cow;

use sandboxd_proto::{Failure, Result};

use crate::EmbeddedDaemon;

pub const NAMES: [&str; 10] = [
    "base",
    "python",
    "node",
    "go",
    "rust",
    "all",
    "documents",
    "desktop",
    "daemon",
    "controller",
];

/// Embeds files of the `images` directory, as pairs of name and content.
macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_bytes!(concat!("../../../../images/", $name)) as &[u8])),*] };
}

const DEFINITIONS: [(&str, &[u8]); 17] = files![
    "all.Dockerfile",
    "base.Dockerfile",
    "controller.Dockerfile",
    "daemon.Dockerfile",
    "desktop.Dockerfile",
    "documents.Dockerfile",
    "go.Dockerfile",
    "node.Dockerfile",
    "python.Dockerfile",
    "rust.Dockerfile",
    "install/base",
    "install/desktop",
    "install/documents",
    "install/go",
    "install/node",
    "install/python",
    "install/rust",
];

/// A file's name and content.
pub type BundledFile = (&'static str, Cow<'static, [u8]>);

/// The build context of an image. Its Dockerfile is `NAME.Dockerfile`, and every file must be
/// executable.
pub fn files(name: &str, daemon: EmbeddedDaemon) -> Result<Vec<BundledFile>> {
    let mut files = Vec::from(DEFINITIONS.map(|(name, content)| (name, content.into())));
    if name == "daemon" {
        files.push(("sandboxd", daemon.content()?));
    }
    if name == "controller" {
        let program = std::fs::read("/proc/self/exe")
            .map_err(|error| Failure::io("read this program", error))?;
        files.push(("sandboxctl", program.into()));
    }
    Ok(files)
}
