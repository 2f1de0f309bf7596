//! Arguments of `image build`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueHint};

use super::{parse_key_value, parse_nonzero_duration};

#[derive(Args)]
pub(crate) struct Build {
    /// Directory to build from, or a bundled image: base, python, node, go, rust, all, documents, desktop, daemon or controller
    #[arg(value_name = "DIR|NAME", value_hint = ValueHint::DirPath)]
    pub source: String,
    /// Dockerfile to build [default: DIR/Dockerfile]
    #[arg(long, short, value_name = "PATH")]
    pub file: Option<PathBuf>,
    /// Tag for the new image. Required with a directory [default: sandboxd/NAME]
    #[arg(long, short)]
    pub tag: Option<String>,
    /// Backend to build the image for [default: docker for a bundled image if an engine is installed, otherwise local]
    #[arg(long, value_parser = ["local", "docker"])]
    pub backend: Option<String>,
    /// Base image for a bundled image. Must be Debian 13
    #[arg(long, value_name = "IMAGE")]
    pub base: Option<String>,
    /// Set a build argument. Can be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_key_value)]
    pub build_arg: Vec<(String, String)>,
    #[command(flatten)]
    pub local: LocalBuild,
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Options for a directory, or for the local backend")]
pub(crate) struct LocalBuild {
    /// Stage to build [default: the last]
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Run every step, even if its result is cached
    #[arg(long)]
    pub no_cache: bool,
    /// Pull the base images even if they are present
    #[arg(long)]
    pub pull: bool,
    /// Profile whose network rules and limits apply to each RUN [default: default]
    #[arg(long, short)]
    pub profile: Option<String>,
    /// Allow RUN to connect to a host, such as example.com, *.example.com or example.com:8080. Can be repeated
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Give the build a credential file from the directory, such as .npmrc. Can be repeated
    #[arg(long, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    pub share: Vec<String>,
    /// Cancel the build after this long [default: 2h]
    #[arg(long, value_name = "TIME", value_parser = parse_nonzero_duration)]
    pub timeout: Option<Duration>,
}
