//! The `pack` command, which gives API clients the archives that `--copy` and `image build` send.

use std::{
    io::{self, BufWriter, IsTerminal},
    path::PathBuf,
};

use sandboxctl_build::DockerIgnore;
use sandboxctl_host::home::Home;
use sandboxd_archive::Packer;
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};
use tokio::task::spawn_blocking;

use crate::{args::Pack, build, copy::Archive, project::Project, sandboxes::report_withheld};

pub(crate) async fn run(args: Pack) -> Result<()> {
    if io::stdout().is_terminal() {
        return Err(Reason::InvalidInput
            .because("the archive would be written to the terminal")
            .hint("redirect standard output to a file or a pipe"));
    }
    let project = match &args.dockerfile {
        Some(dockerfile) => build::open_context(&args.directory, dockerfile, &args.share)?,
        None => {
            let mut project = Project::open(&args.directory, &args.share, &Home::from_env()?)?;
            report_withheld(project.withheld.iter().map(PathBuf::as_path));
            if args.no_ignore {
                project.docker_ignore = Some(DockerIgnore::default());
            }
            project
        }
    };
    let packing = spawn_blocking(move || {
        let output = BufWriter::with_capacity(CHUNK, io::stdout());
        let mut archive: Archive = Packer::new(Box::new(output));
        project.pack(&mut archive)?;
        archive.finish()
    });
    let packed = packing.await.map_err(io::Error::other).flatten();
    packed
        .map_err(|error| Failure::io(format_args!("pack {}", args.directory.display()), error))?;
    Ok(())
}
