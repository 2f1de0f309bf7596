//! Arguments of the `image` and `daemon` commands.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Build, OutputOptions, sandboxes::backend_names};

#[derive(Subcommand)]
pub(crate) enum Image {
    #[command(flatten)]
    Store(ImageStore),
    /// Build an image from a Dockerfile, or one of the bundled images, and print its tag
    Build(Build),
    /// Add the daemon to an image as one layer, at /usr/local/bin/sandboxd, and print the new image's tag
    Add {
        /// Image to start from. It is not modified
        image: String,
        /// Tag for the new image [default: the original tag with -sandboxd appended]
        #[arg(long, short)]
        tag: Option<String>,
    },
    /// Test a profile's tools in an image. Exits with 0 if all work, 1 if any fails, and 2 if none could be tested
    Check(Check),
}

#[derive(Args)]
pub(crate) struct Check {
    /// Image to test
    pub image: String,
    /// Backend to test the image on [default: the one that `create` would use]
    #[arg(long, value_parser = backend_names())]
    pub backend: Option<String>,
    /// Profile whose tools and languages to test [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Also run this shell command, which must exit with 0 within 10 minutes. Can be repeated
    #[arg(long, value_name = "COMMAND")]
    pub run: Vec<String>,
    #[command(flatten)]
    pub listing: OutputOptions,
}

#[derive(Subcommand)]
pub(crate) enum ImageStore {
    /// Download an image for the local backend, and print its ID
    Pull {
        /// Image to download, such as debian:13
        image: String,
    },
    /// Store images for the local backend from an archive or an engine, and print their names
    Import {
        /// A `docker save` or OCI archive, - for standard input, or the name of an image in the engine
        source: PathBuf,
        /// Name for the image [default: the names in the archive]
        #[arg(long, short)]
        tag: Option<String>,
    },
    /// Write an image of the local backend to an archive that `docker load` and OCI tools read
    Export {
        /// Name or ID of the image
        image: String,
        /// Output file, or - for standard output
        path: PathBuf,
    },
    /// List the images of the local backend
    Ls(OutputOptions),
    /// Remove images of the local backend. Sandboxes and snapshots keep their files
    Rm {
        /// Names to remove, or IDs of images to remove with all their names
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Remove the build cache and the unused images that have no name, and print what was removed
    Prune {
        /// Also remove the named images that no sandbox or snapshot uses
        #[arg(long)]
        all: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum Daemon {
    /// Write the daemon, a statically linked binary, to a file
    Export {
        /// Output file or directory, or - for standard output
        path: PathBuf,
    },
}
