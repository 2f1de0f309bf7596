//! Reaches a daemon through an exec stream, for engines that share no directory with the controller.

use std::{fs::File, io, path::Path};

use bollard::{
    container::LogOutput,
    exec::{CreateExecOptions, StartExecOptions, StartExecResults},
    query_parameters::UploadToContainerOptions,
};
use flate2::{Compression, write::GzEncoder};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::{DAEMON, RUN, SOCKET, SandboxContext};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::StreamReader;

use super::{container_name, engine::Engine};

pub(super) async fn upload_daemon(engine: &Engine, sandbox: &SandboxContext) -> Result<()> {
    let program = sandbox.host.binary.path.clone();
    let archive = tokio::task::spawn_blocking(move || pack(&program))
        .await
        .map_err(io::Error::other)
        .flatten();
    let archive = bollard::body_full(
        archive
            .map_err(|error| Failure::io("pack the daemon", error))?
            .into(),
    );
    let options = UploadToContainerOptions {
        path: RUN.into(),
        ..Default::default()
    };
    let uploaded = engine
        .client
        .upload_to_container(&container_name(sandbox), Some(options), archive)
        .await;
    uploaded.map_err(|error| engine.failure("upload the daemon", error))
}

fn pack(program: &Path) -> io::Result<Vec<u8>> {
    let (file, mut header) = (File::open(program)?, tar::Header::new_gnu());
    header.set_size(file.metadata()?.len());
    header.set_mode(0o755);
    header.set_uid(0);
    header.set_gid(0);
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    archive.append_data(&mut header, "sandboxd", file)?;
    archive.into_inner()?.finish()
}

/// An exec stream is not logged, as an attached one would be.
pub(super) async fn open(
    engine: &Engine,
    container: &str,
) -> Result<impl AsyncRead + AsyncWrite + Unpin + Send + use<>> {
    let options = CreateExecOptions {
        cmd: Some(vec![DAEMON, "relay", SOCKET]),
        user: Some("0:0"),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        ..Default::default()
    };
    let start = async {
        let exec = engine.client.create_exec(container, options).await?;
        let options = StartExecOptions {
            detach: false,
            tty: false,
            output_capacity: Some(4 * CHUNK),
        };
        engine.client.start_exec(&exec.id, Some(options)).await
    };
    let started = start.await.map_err(|error| Failure {
        reason: Reason::Unavailable,
        ..engine.failure("start the relay", error)
    })?;
    let StartExecResults::Attached { output, input } = started else {
        return Err(Reason::Internal.because("the engine did not attach to the relay"));
    };
    let output = output.map(|frame| frame.map(LogOutput::into_bytes).map_err(io::Error::other));
    Ok(tokio::io::join(StreamReader::new(output), input))
}
