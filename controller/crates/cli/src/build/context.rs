//! The Dockerfile and the files that a build sends to the controller.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use sandboxctl_build::{DockerIgnore, MAX_DOCKERFILE_BYTES};
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::{Backends, bundled_images};
use sandboxd_proto::{Failure, Reason, Result};

use crate::{copy::Archive, project::Project, sandboxes::report_withheld};

pub(super) enum Context {
    Bundled(Vec<bundled_images::BundledFile>),
    Directory(Project),
}

impl Context {
    /// Returns the Dockerfile's text too.
    pub(super) fn bundled(name: &str, backends: &Backends) -> Result<(String, Self)> {
        let files = bundled_images::files(name, backends.daemon())?;
        let dockerfile_name = format!("{name}.Dockerfile");
        let dockerfile = files.iter().find(|(name, _)| *name == dockerfile_name);
        let text = dockerfile.map(|(_, content)| String::from_utf8_lossy(content).into_owned());
        Ok((text.unwrap_or_default(), Self::Bundled(files)))
    }

    /// Returns the Dockerfile's text too. Credential files are withheld as for `--copy`, because each `RUN` is a sandbox.
    pub(super) fn of_directory(
        directory: &Path,
        dockerfile: Option<PathBuf>,
        share: &[String],
    ) -> Result<(String, Self)> {
        if !directory.is_dir() {
            return Err(Reason::InvalidInput
                .because(format!(
                    "{} is neither a directory nor a bundled image",
                    directory.display()
                ))
                .hint(format!(
                    "the bundled images are {}",
                    bundled_images::NAMES.join(", ")
                )));
        }
        let dockerfile = dockerfile.unwrap_or_else(|| directory.join("Dockerfile"));
        let text = read_text(&dockerfile)
            .map_err(|failure| failure.default_hint("name the Dockerfile with --file"))?;

        let project = open_context(directory, &dockerfile, share)?;
        Ok((text, Self::Directory(project)))
    }

    pub(super) fn pack(&self, archive: &mut Archive) -> io::Result<()> {
        match self {
            Self::Directory(project) => project.pack(archive),
            Self::Bundled(files) => {
                for (name, content) in files {
                    archive.executable(name.as_ref(), content)?;
                }
                Ok(())
            }
        }
    }
}

/// Selects the files of a build's context, and names those that are withheld.
pub(crate) fn open_context(
    directory: &Path,
    dockerfile: &Path,
    share: &[String],
) -> Result<Project> {
    // A Dockerfile's own list takes the place of the directory's.
    let lists = [
        dockerfile.with_added_extension("dockerignore"),
        directory.join(".dockerignore"),
    ];
    let ignore = match lists.iter().find(|list| list.exists()) {
        Some(list) => DockerIgnore::parse(&read_text(list)?)?,
        None => DockerIgnore::default(),
    };
    let mut project = Project::open(directory, share, &Home::from_env()?)?;
    let withheld = project.withheld.iter().map(PathBuf::as_path);
    report_withheld(withheld.filter(|path| !ignore.ignores(path)));
    project.docker_ignore = Some(ignore);
    Ok(project)
}

fn read_text(path: &Path) -> Result<String> {
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(MAX_DOCKERFILE_BYTES as u64 + 1)
                .read_to_end(&mut content)
        })
        .map_err(|error| Failure::io(format_args!("read {}", path.display()), error))?;
    if content.len() > MAX_DOCKERFILE_BYTES {
        return Err(Reason::LimitExceeded
            .because(format!("{} is larger than 1 MiB", path.display()))
            .hint("make it shorter"));
    }
    String::from_utf8(content).map_err(|_| {
        Reason::InvalidInput
            .because(format!("{} is not UTF-8 text", path.display()))
            .hint("save it as UTF-8")
    })
}
