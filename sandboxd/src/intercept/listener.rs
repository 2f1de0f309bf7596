//! The descriptor on which suspended system calls are received and answered.
#![allow(unsafe_code, reason = "seccomp notifications have no safe wrapper")]

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    time::Duration,
};

use libc::{c_long, seccomp_notif, sock_filter};
use nix::poll::{PollFd, PollFlags, PollTimeout};
use rustix::{fs::FileType, io::Errno};

/// Runs the broker on the caller's own core, from Linux 6.6. The `libc` crate does not have this flag.
const SYNC_WAKE_UP: u64 = 1;

pub(crate) struct Listener {
    descriptor: OwnedFd,
    /// Once a call has been received, only a fatal signal interrupts it.
    is_uninterruptible: bool,
}

impl Listener {
    /// Installs a filter on the calling thread. A thread can have only one filter with a listener.
    pub(crate) fn install(mut steps: Vec<sock_filter>) -> io::Result<Self> {
        nix::sys::prctl::set_no_new_privs()?;
        let program = libc::sock_fprog {
            len: steps.len() as u16,
            filter: steps.as_mut_ptr(),
        };
        let install = |flags: libc::c_ulong| {
            // SAFETY: `program` and its steps outlive the call, and the kernel copies them.
            checked(unsafe {
                libc::syscall(
                    libc::SYS_seccomp,
                    libc::SECCOMP_SET_MODE_FILTER,
                    flags,
                    &program,
                )
            })
        };
        // With the second flag, from Linux 5.19, a signal cannot restart a call that the broker has already made.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let (descriptor, is_uninterruptible) = match install(flags) {
            Err(Errno::INVAL) => (install(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)?, false),
            installed => (installed?, true),
        };
        // SAFETY: the kernel has just opened this descriptor, and nothing else owns it.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
        // SAFETY: this request takes its flags by value. An older kernel refuses it, and is only slower.
        unsafe {
            libc::ioctl(
                descriptor.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
        Ok(Self {
            descriptor,
            is_uninterruptible,
        })
    }

    /// Waits for the next call. This fails if its caller was killed or interrupted meanwhile.
    pub(crate) fn receive(&self) -> Result<seccomp_notif, Errno> {
        let data = libc::seccomp_data {
            nr: 0,
            arch: 0,
            instruction_pointer: 0,
            args: [0; 6],
        };
        let mut notification = seccomp_notif {
            id: 0,
            pid: 0,
            flags: 0,
            data,
        };
        // SAFETY: this request fills in a zeroed `seccomp_notif`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) }?;
        Ok(notification)
    }

    /// Whether a call arrives within `timeout`.
    pub(crate) fn has_call_within(&self, timeout: Duration) -> bool {
        let mut descriptors = [PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN)];
        nix::poll::poll(
            &mut descriptors,
            PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX),
        ) == Ok(1)
    }

    /// Whether the caller still waits for its answer.
    pub(crate) fn is_waiting(&self, mut id: u64) -> bool {
        // SAFETY: this request reads one `u64`.
        unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok()
    }

    /// Ends a call with a result or with an error. A caller that has died needs no answer.
    pub(crate) fn answer(&self, id: u64, outcome: Result<c_long, Errno>) {
        let error = outcome.err().map_or(0, |errno| -errno.raw_os_error());
        let mut response = libc::seccomp_notif_resp {
            id,
            val: outcome.unwrap_or(0),
            error,
            flags: 0,
        };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        let _ = unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Lets the kernel make the call. The caller can change its arguments first, so this is no way to enforce a check of a path.
    pub(crate) fn proceed(&self, id: u64) {
        let mut response = libc::seccomp_notif_resp {
            id,
            val: 0,
            error: 0,
            flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        let _ = unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Ends a call to `open` by giving the caller `file`.
    ///
    /// The broker closes its own copy of a regular file before the caller goes on. Otherwise a caller that writes a program
    /// and runs it at once would fail with `ETXTBSY`. That takes two steps, between which no signal may interrupt the call.
    pub(crate) fn answer_with_file(&self, id: u64, file: OwnedFd, close_on_exec: bool) {
        let closes_first = self.is_uninterruptible
            && super::resolve::file_type(&file).is_ok_and(FileType::is_file);
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: if closes_first {
                0
            } else {
                libc::SECCOMP_ADDFD_FLAG_SEND as u32
            },
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if close_on_exec {
                libc::O_CLOEXEC as u32
            } else {
                0
            },
        };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        let added = unsafe { self.ioctl(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) };
        drop(file);
        if closes_first || added.is_err() {
            self.answer(id, added);
        }
    }

    /// # Safety
    ///
    /// `T` must be the type that `request` reads or writes.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<c_long, Errno> {
        // SAFETY: the caller has matched the argument to the request.
        checked(
            unsafe {
                libc::ioctl(
                    self.descriptor.as_raw_fd(),
                    request,
                    std::ptr::from_mut(argument),
                )
            }
            .into(),
        )
    }
}

fn checked(result: c_long) -> Result<c_long, Errno> {
    if result < 0 {
        Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw()))
    } else {
        Ok(result)
    }
}
