//! Arguments of the commands for image builders.

use std::path::PathBuf;

use clap::Subcommand;

use super::{OutputOptions, parse_key_value};

#[derive(Subcommand)]
pub(crate) enum Image {
    /// Build one of the bundled images, and print its tag
    Build {
        /// Image to build
        #[arg(value_parser = ["base", "python", "node", "go", "rust", "all", "documents", "desktop", "daemon", "controller"])]
        name: String,
        /// Base image to build on. Must be Debian 13
        #[arg(long, value_name = "IMAGE")]
        base: Option<String>,
        /// Tag for the new image [default: sandboxd/NAME]
        #[arg(long, short)]
        tag: Option<String>,
        /// Set a build argument, such as https_proxy. Can be repeated
        #[arg(long, value_name = "NAME=VALUE", value_parser = parse_key_value)]
        build_arg: Vec<(String, String)>,
    },
    /// Add the daemon to an image as one layer, at /usr/local/bin/sandboxd, and print the new image's tag
    Add {
        /// Image to start from. It is not modified
        image: String,
        /// Tag for the new image [default: the original tag with -sandboxd appended]
        #[arg(long, short)]
        tag: Option<String>,
    },
    /// Test a profile's tools in an image. Exits with 0 if all work, 1 if any fails, and 2 if none could be tested
    Check {
        /// Image to test
        image: String,
        /// Profile whose tools and languages to test [default: default]
        #[arg(long, short)]
        profile: Option<String>,
        #[command(flatten)]
        listing: OutputOptions,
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
