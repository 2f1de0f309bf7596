//! Lets one file call run with the permissions of another user than the sandbox's.

use std::path::PathBuf;

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use sandboxd_proto::{Failure, Result};

use crate::{setup::DaemonContext, users::User};

/// The user that a request names.
pub(super) struct ActingUser<'a> {
    context: &'a DaemonContext,
    /// `None` for the sandbox's own user.
    other: Option<User>,
}

impl<'a> ActingUser<'a> {
    /// Reads the image's account files, so call it from a blocking job. An empty name means the sandbox's user.
    pub(super) fn find(name: &str, context: &'a DaemonContext) -> Result<Self> {
        let user = context.resolve_user(name)?;
        let is_other = context.privileged && user != context.user;
        Ok(Self {
            context,
            other: is_other.then_some(user),
        })
    }

    /// Makes a caller's path absolute. `~` is this user's home directory, as it is for a command.
    pub(super) fn absolute(&self, path: &str) -> PathBuf {
        let user = self.other.as_ref().unwrap_or(&self.context.user);
        self.context.absolute_for(user, path)
    }

    /// Runs `work` with this user's permissions. They apply to the current thread alone, so `work` must not start a
    /// thread or submit a job, which could inherit them.
    pub(super) fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(user) = &self.other else {
            return work();
        };
        let _restore = Restore(&self.context.user);
        set_thread_user(user)
            .map_err(|error| Failure::io(format_args!("act as {}", user.label()), error))?;
        work()
    }
}

/// Gives the thread back to the sandbox's user, even after a panic.
struct Restore<'a>(&'a User);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        // The thread goes on to serve other calls, which must never run as the wrong user.
        if set_thread_user(self.0).is_err() {
            std::process::abort();
        }
    }
}

fn set_thread_user(user: &User) -> std::io::Result<()> {
    let groups: Vec<_> = user
        .groups
        .iter()
        .map(|gid| rustix::fs::Gid::from_raw(*gid))
        .collect();
    // The C library's `setgroups` would change every thread.
    rustix::thread::set_thread_groups(&groups)?;
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    setfsgid(gid);
    setfsuid(uid);
    // Both functions return the previous value and never an error, so a second call checks the first.
    if setfsgid(gid) == gid && setfsuid(uid) == uid {
        Ok(())
    } else {
        Err(nix::Error::EPERM.into())
    }
}
