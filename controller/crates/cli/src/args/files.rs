//! Arguments of the commands that pack a directory, or get a repository or an artifact out of a sandbox.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::OutputOptions;

#[derive(Args)]
pub(crate) struct Repository {
    /// Sandbox ID or name
    pub id: String,
    /// Directory of the repository inside the sandbox, if there is more than one
    #[arg(long, value_name = "DIR")]
    pub path: Option<String>,
}

#[derive(Args)]
pub(crate) struct Apply {
    /// Sandbox ID or name
    pub id: String,
    /// Directory to change [default: the one given to --copy]
    #[arg(long, value_name = "DIR")]
    pub to: Option<PathBuf>,
    /// Leave this file or directory as it is. Can be repeated
    #[arg(long, value_name = "PATH")]
    pub exclude: Vec<PathBuf>,
    /// Write this file or directory without asking, even though your shell, editor or git may run it. Can be repeated
    #[arg(long, value_name = "PATH")]
    pub trust: Vec<PathBuf>,
    /// Write conflicts in text files with conflict markers, instead of changing nothing
    #[arg(long)]
    pub markers: bool,
    /// Include the changes that were applied before, to get back some that you have discarded
    #[arg(long)]
    pub again: bool,
    /// List the changes without making them
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub(crate) struct Pack {
    /// Directory to pack
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
    /// Pack the build context for this Dockerfile, which follows .dockerignore instead of git's ignore rules
    #[arg(long, value_name = "PATH")]
    pub dockerfile: Option<PathBuf>,
    /// Follow no ignore rules. Credential files are still withheld
    #[arg(long, conflicts_with = "dockerfile")]
    pub no_ignore: bool,
    /// Include a credential file, given relative to the directory. Can be repeated
    #[arg(long, value_name = "PATH")]
    pub share: Vec<String>,
}

#[derive(Subcommand)]
pub(crate) enum Artifacts {
    /// List artifacts
    Ls {
        /// Show only the artifacts of this sandbox, even if it has been removed
        id: Option<String>,
        #[command(flatten)]
        listing: OutputOptions,
    },
    /// Download an artifact to a file, and print the file's path
    Get {
        /// Artifact ID, or its name if that is unique
        artifact: String,
        /// Output file, or - for standard output. Given a directory, uses the artifact's name and never overwrites a file
        #[arg(default_value = ".")]
        path: PathBuf,
    },
    /// Remove artifacts
    Rm {
        /// Artifact IDs
        #[arg(required = true, value_name = "ARTIFACT")]
        artifacts: Vec<String>,
    },
}
