//! `sandboxd relay`: replaces the controller's socket where no directory can be shared, and forwards the daemon's
//! connection over stdin and stdout.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    process, thread,
};

use rustix::{
    fs::FlockOperation,
    process::{Flock, FlockType, Signal},
};
use sandboxd_proto::{Failure, Result, transport::CHUNK};

pub(crate) fn run(socket: &Path) -> Result<()> {
    relay(socket).map_err(|error| Failure::io(format_args!("relay {}", socket.display()), error))
}

fn relay(socket: &Path) -> io::Result<()> {
    let _lock = replace_earlier_relay(&socket.with_extension("lock"))?;
    let (sender, receiver) = std::sync::mpsc::channel::<UnixStream>();
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    thread::Builder::new().spawn(move || {
        if let Ok(mut daemon) = receiver.recv() {
            let _ = copy(&mut input, &mut daemon);
        }
        process::exit(0)
    })?;
    let mut daemon = accept_daemon(socket)?;
    let _ = sender.send(daemon.try_clone()?);
    copy(
        &mut daemon,
        &mut File::from(io::stdout().as_fd().try_clone_to_owned()?),
    )
}

/// Kills any earlier relay, and takes its lock. A controller starts a relay only when it has no connection, so an
/// earlier one is stale. It can survive a network failure, and would keep the daemon from redialling.
fn replace_earlier_relay(path: &Path) -> io::Result<File> {
    let lock = File::create(path)?;
    if let Some(holder) =
        rustix::process::fcntl_getlk(&lock, &Flock::from(FlockType::WriteLock))?.and_then(|l| l.pid)
    {
        let _ = rustix::process::kill_process(holder, Signal::KILL);
    }
    rustix::fs::fcntl_lock(&lock, FlockOperation::LockExclusive)?;
    Ok(lock)
}

fn accept_daemon(socket: &Path) -> io::Result<UnixStream> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    loop {
        let (stream, _) = listener.accept()?;
        if rustix::net::sockopt::socket_peercred(&stream).is_ok_and(|peer| peer.pid.is_init()) {
            return Ok(stream);
        }
    }
}

/// `io::copy` would splice, which holds a pipe's lock while it waits and so stalls the other end.
fn copy(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 4 * CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
