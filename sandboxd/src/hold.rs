//! `sandboxd hold`: a host process whose only job is to keep a systemd scope from being empty, which would end it.

use std::{
    fs::File,
    io::{self, Read, Seek},
    os::fd::AsFd,
    path::Path,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::jail;

/// Runs until standard input closes. If the input is the path of a cgroup, also runs until that cgroup has no process.
pub(crate) fn run() -> io::Result<()> {
    // This process may outlast the controller, so it keeps nothing of the controller's open.
    nix::unistd::setsid()?;
    std::env::set_current_dir("/")?;
    jail::close_inherited()?;

    let cgroup = io::read_to_string(io::stdin())?;
    if cgroup.is_empty() {
        return Ok(());
    }
    wait_until_empty(cgroup.as_ref())
}

fn wait_until_empty(cgroup: &Path) -> io::Result<()> {
    let mut events = File::open(cgroup.join("cgroup.events"))?;
    if events.try_lock().is_err() {
        // An earlier controller's process already waits, and one is enough.
        return Ok(());
    }
    loop {
        let mut text = String::new();
        events.rewind()?;
        events.read_to_string(&mut text)?;
        if text.lines().any(|line| line == "populated 0") {
            return Ok(());
        }
        let changed = PollFd::new(events.as_fd(), PollFlags::POLLPRI);
        poll(&mut [changed], PollTimeout::NONE)?;
    }
}
