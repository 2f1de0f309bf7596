//! Streams a container's volume as a tar archive.
//!
//! Docker writes the archive itself. Podman's would give every file to root, so there the daemon's program writes it.

use std::{path::Path, time::Duration};

use bollard::{
    container::LogOutput,
    exec::{CreateExecOptions, StartExecResults},
    query_parameters::DownloadFromContainerOptions,
};
use futures_util::StreamExt;
use sandboxctl_sandbox::backend::DAEMON;
use sandboxd_proto::{Failure, Reason, Result};
use tokio::time;

use crate::{
    engine::Engine,
    snapshot::{COPY_TIMEOUT, long_timeout_client},
};

const ACTION: &str = "copy the container";
const MAX_ERROR_BYTES: usize = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Passes the archive of `volume` to `write`. Its entries are under `.` if `contents_only`, and otherwise under the volume's name.
/// On Podman the container must be running.
pub(crate) async fn archive(
    engine: &Engine,
    container: &str,
    volume: &Path,
    contents_only: bool,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut path = volume.display().to_string();
    if engine.is_podman {
        let top = match volume.file_name() {
            Some(name) if !contents_only => name.to_string_lossy(),
            _ => ".".into(),
        };
        let command = vec![DAEMON, "pack-volume", &path, &top];
        return time::timeout(COPY_TIMEOUT, run(engine, container, command, write))
            .await
            .map_err(|_| Reason::TimedOut.because(format!("cannot {ACTION} in time")))?;
    }
    if contents_only {
        path.push_str("/.");
    }
    let client = long_timeout_client(engine);
    let mut chunks =
        client.download_from_container(container, Some(DownloadFromContainerOptions { path }));
    while let Some(chunk) = chunks.next().await {
        write(&chunk.map_err(|error| engine.failure(ACTION, error))?)?;
    }
    Ok(())
}

/// Runs `command` as root in the container, and passes its standard output to `write`.
async fn run(
    engine: &Engine,
    container: &str,
    command: Vec<&str>,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let engine_error = |error| engine.failure(ACTION, error);
    let client = &engine.client;
    let options = CreateExecOptions {
        cmd: Some(command),
        user: Some("0:0"),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..Default::default()
    };
    let created = client.create_exec(container, options).await;
    let id = created.map_err(engine_error)?.id;
    let started = client.start_exec(&id, None).await.map_err(engine_error)?;
    let StartExecResults::Attached {
        mut output,
        input: _input,
    } = started
    else {
        return Err(Reason::Internal.because("the engine did not attach to the archiver"));
    };
    let mut printed = Vec::new();
    while let Some(frame) = output.next().await {
        match frame.map_err(engine_error)? {
            LogOutput::StdOut { message } => write(&message)?,
            other => printed.extend(other.into_bytes()),
        }
        printed.truncate(MAX_ERROR_BYTES);
    }
    loop {
        let state = client.inspect_exec(&id).await.map_err(engine_error)?;
        if state.running == Some(true) {
            time::sleep(POLL_INTERVAL).await;
        } else if state.exit_code == Some(0) {
            return Ok(());
        } else {
            return Err(archiver_error(&printed));
        }
    }
}

fn archiver_error(printed: &[u8]) -> Failure {
    let printed = String::from_utf8_lossy(printed);
    let cause = printed.lines().next().unwrap_or("its archiver was killed");
    Reason::Setup.because(format!("cannot {ACTION}: {cause}"))
}
