//! Starts the daemon's program on the host, for one of its helper subcommands.

use std::{io, path::Path, process::Stdio, time::Duration};

use sandboxd_proto::{Failure, Reason, Result};
use tokio::process::{Child, Command};

const MAX_SPAWN_RETRIES: u32 = 500;
const SPAWN_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Starts a subcommand with no environment, and with pipes for its three streams. Dropping the child kills it.
pub async fn spawn(program: &Path, subcommand: &str) -> Result<Child> {
    let mut command = Command::new(program);
    command
        .arg(subcommand)
        .env_clear()
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    spawn_when_not_busy(&mut command).await.map_err(|error| {
        let message = Failure::io(format_args!("run {}", program.display()), error).message;
        Reason::Setup
            .because(message)
            .hint("the state must be on a disk that lets programs run; see SANDBOXCTL_HOME")
    })
}

/// Retries while the program is busy. When the controller is used as a library, a child that another thread forked may
/// still hold the file open for writing.
async fn spawn_when_not_busy(command: &mut Command) -> io::Result<Child> {
    for _ in 0..MAX_SPAWN_RETRIES {
        match command.spawn() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {}
            result => return result,
        }
        tokio::time::sleep(SPAWN_RETRY_DELAY).await;
    }
    command.spawn()
}
