//! Reaches a daemon through an exec stream, for engines that share no directory with the controller.

use std::{fs::File, io, path::Path};

use bollard::{
    container::LogOutput,
    exec::{CreateExecOptions, StartExecOptions, StartExecResults},
    query_parameters::UploadToContainerOptions,
};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::{DAEMON, RUN, SOCKET, SandboxContext};
use sandboxd_proto::{Failure, Reason, Result, transport::CHUNK};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::StreamReader;

use crate::{archive::Archive, engine::Engine};

pub(crate) async fn upload_daemon(
    engine: &Engine,
    sandbox: &SandboxContext,
    container: &str,
) -> Result<()> {
    let program = sandbox.host.binary.path.clone();
    let packed = tokio::task::spawn_blocking(move || pack(&program)).await;
    let archive = packed
        .map_err(io::Error::other)
        .flatten()
        .map_err(|error| Failure::io("pack the daemon", error))?;
    let archive = bollard::body_full(archive.into());
    let options = UploadToContainerOptions {
        path: RUN.into(),
        ..Default::default()
    };
    let uploaded = engine
        .client
        .upload_to_container(container, Some(options), archive)
        .await;
    uploaded.map_err(|error| engine.failure("upload the daemon", error))
}

fn pack(program: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(program)?;
    let mut archive = Archive::with_mode(0o755);
    archive.append("sandboxd", file.metadata()?.len(), file)?;
    archive.finish()
}

/// Runs `sandboxd relay` in the container, and returns its standard streams.
/// An exec stream is used because the engine would log an attached one.
pub(crate) async fn open(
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
