//! Lets programs rename the directories of an overlay's lower layers.
//!
//! An overlay that is mounted in a user namespace refuses that with `EXDEV`, which breaks `git mv` and `os.rename` after a
//! snapshot. So a seccomp filter sends each rename to a broker thread. The kernel still renames files. For a directory,
//! the broker makes the call with the caller's credentials, and moves the [`directory`] itself if the overlay refuses.
//!
//! Only the broker keeps the capabilities for this.

mod directory;

use std::{
    io,
    os::fd::OwnedFd,
    panic,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use libc::{seccomp_notif, sock_filter};
use nix::unistd;
use rustix::{
    fs::{self, AtFlags, FileType, RenameFlags, StatxFlags},
    io::Errno,
    process::Gid,
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use sandboxd_proto::{Failure, Result};

use crate::{
    intercept::{
        bpf::{give, load, when_equal},
        caller::{Caller, Credentials},
        limits,
        listener::Listener,
        request::{PathAt, RENAME_CALLS, Request},
        resolve::{Entry, Resolver},
    },
    seccomp,
};

/// What the broker needs to read any caller's paths, and to move any user's files.
pub(crate) const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SYS_PTRACE);

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The number of calls that are moving a directory, or waiting behind one. A freeze does not stop these.
static UNANSWERED: AtomicUsize = AtomicUsize::new(0);

/// Call this before any other thread starts. Every later thread and process inherits the filter, and none of the broker's
/// capabilities. `has_other_users` says whether a caller can have other IDs than the daemon.
pub(crate) fn start(has_other_users: bool) -> Result<()> {
    let error = |error| Failure::io("intercept renames", error);
    // The broker's thread starts before the filter is installed, so that its own calls are not sent to it.
    let (sender, receiver) = mpsc::channel();
    let run = move || {
        if let Ok(listener) = receiver.recv() {
            let broker = Broker {
                listener,
                has_other_users,
            };
            Arc::new(broker).serve();
        }
    };
    thread::Builder::new().spawn(run).map_err(error)?;
    drop_broker_capabilities().map_err(error)?;
    let Ok(listener) = Listener::install(filter()) else {
        // An image must still run. Such renames then fail with `EXDEV`, as they do on Docker.
        return seccomp::forbid_limiting_others();
    };
    let _ = sender.send(listener);
    Ok(())
}

/// Whether [`start`] can intercept renames. The calling process can rename nothing afterwards.
pub(crate) fn is_possible() -> bool {
    Listener::install(filter()).is_ok()
}

/// Returns once no directory is half moved.
pub(crate) async fn wait_until_settled() {
    while UNANSWERED.load(Ordering::Acquire) > 0 {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The jail passes the broker's capabilities in the inheritable set. The bounding set has those that commands may have.
fn drop_broker_capabilities() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    for capability in sets.inheritable {
        if !rustix::thread::capability_is_in_bounding_set(capability)? {
            sets.permitted.remove(capability);
            sets.effective.remove(capability);
        }
    }
    sets.inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, sets)?)
}

fn filter() -> Vec<sock_filter> {
    let mut program = vec![load(std::mem::offset_of!(libc::seccomp_data, nr))];
    for call in RENAME_CALLS {
        program.extend(when_equal(*call, &[give(libc::SECCOMP_RET_USER_NOTIF)]));
    }
    program.extend(limits::filter_steps());
    program.push(give(libc::SECCOMP_RET_ALLOW));
    program
}

struct Broker {
    listener: Listener,
    has_other_users: bool,
}

impl Broker {
    /// Until a call has been received, any signal fails it with `EINTR`. So this thread never waits for a directory to
    /// move. Another thread does that, and takes the calls that arrive meanwhile in their order.
    fn serve(self: Arc<Self>) -> ! {
        // The thread has inherited the sandbox's user for file access.
        act_as_broker();
        let mut queue = None;
        loop {
            let Ok(call) = self.listener.receive() else {
                continue;
            };
            if limits::answer(&self.listener, &call) {
                continue;
            }
            if UNANSWERED.load(Ordering::Acquire) == 0 && decode_directory_rename(&call).is_none() {
                self.listener.proceed(call.id);
                continue;
            }
            queue = queue.or_else(|| self.clone().start_moving_thread().ok());
            UNANSWERED.fetch_add(1, Ordering::AcqRel);
            match &queue {
                Some(queue) => _ = queue.send(call),
                // The sandbox is at its limit of processes.
                None => self.answer(&call),
            }
        }
    }

    fn start_moving_thread(self: Arc<Self>) -> io::Result<mpsc::Sender<seccomp_notif>> {
        let (queue, calls) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            for call in calls {
                self.answer(&call);
            }
        })?;
        Ok(queue)
    }

    fn answer(&self, call: &seccomp_notif) {
        let outcome = panic::catch_unwind(|| rename_directory(call, self.has_other_users));
        match outcome.unwrap_or(Some(Err(Errno::IO))) {
            Some(result) => self.listener.answer(call.id, result.map(|()| 0)),
            None => self.listener.proceed(call.id),
        }
        UNANSWERED.fetch_sub(1, Ordering::AcqRel);
    }
}

/// Returns the source, the destination and the flags of a call that may move a directory.
fn decode_directory_rename(call: &seccomp_notif) -> Option<(PathAt, PathAt, RenameFlags)> {
    let caller = Caller {
        thread_id: call.pid,
    };
    let Ok(Request::Rename { from, to, flags }) = Request::decode(&call.data, caller) else {
        return None;
    };
    (flags.contains(RenameFlags::EXCHANGE) || is_directory(caller, &from))
        .then_some((from, to, flags))
}

/// Returns the call's result, or `None` to leave the call to the kernel.
fn rename_directory(call: &seccomp_notif, has_other_users: bool) -> Option<Result<(), Errno>> {
    let (from, to, flags) = decode_directory_rename(call)?;
    let caller = Caller {
        thread_id: call.pid,
    };
    let impersonation = Impersonation::begin(&caller.credentials()?, has_other_users).ok()?;
    let source = Resolver::new(caller).entry(&from).ok()?;
    let destination = Resolver::new(caller).entry(&to).ok()?;
    let renamed = fs::renameat_with(
        &source.directory,
        &source.name,
        &destination.directory,
        &destination.name,
        flags,
    );
    drop(impersonation);
    // The overlay gives `EXDEV` only after the kernel has checked the caller's permissions.
    if renamed == Err(Errno::XDEV) && is_on_one_mount(&source, &destination) {
        return Some(directory::rename(&source, &destination, flags));
    }
    Some(renamed)
}

fn is_directory(caller: Caller, path: &PathAt) -> bool {
    let stat = Resolver::new(caller)
        .entry(path)
        .and_then(|entry| entry.stat());
    stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
}

fn is_on_one_mount(source: &Entry, destination: &Entry) -> bool {
    let mount_id = |directory: &OwnedFd| {
        fs::statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)
            .map(|stat| stat.stx_mnt_id)
    };
    let source_mount = mount_id(&source.directory);
    source_mount.is_ok() && source_mount == mount_id(&destination.directory)
}

/// While this exists, the broker's thread accesses files as a caller does.
struct Impersonation;

impl Impersonation {
    fn begin(caller: &Credentials, has_other_users: bool) -> Result<Self, Errno> {
        let impersonation = Self;
        if has_other_users {
            let groups: Vec<_> = caller.groups.iter().copied().map(Gid::from_raw).collect();
            rustix::thread::set_thread_groups(&groups)?;
            unistd::setfsgid(caller.gid.into());
            unistd::setfsuid(caller.uid.into());
        }
        enable_only(CapabilitySet::from_bits_retain(caller.capabilities))?;
        Ok(impersonation)
    }
}

impl Drop for Impersonation {
    fn drop(&mut self) {
        act_as_broker();
    }
}

/// Makes this thread access files as the daemon's user, with all its capabilities.
fn act_as_broker() {
    unistd::setfsuid(unistd::geteuid());
    unistd::setfsgid(unistd::getegid());
    // A thread may always enable the capabilities that it is permitted.
    let _ = enable_only(CapabilitySet::all());
}

/// Sets this thread's effective capabilities, as far as they are permitted.
fn enable_only(wanted: CapabilitySet) -> Result<(), Errno> {
    let mut sets = capabilities(None)?;
    sets.effective = sets.permitted & wanted;
    set_capabilities(None, sets)
}
