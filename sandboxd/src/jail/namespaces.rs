//! The system calls of a jail that have no safe wrapper.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, openat},
    sched::CloneFlags,
    sys::stat::Mode,
    unistd::Pid,
};
use rustix::{
    net::{AddressFamily, SocketType},
    thread::CapabilitySet,
};
use sandboxd_proto::network::SYN_RETRIES;

/// Like `fork`, into new namespaces. The child gets `None`.
pub(super) fn fork(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    // SAFETY: with no new stack and no shared memory this is `fork`. The process has one thread, so the child finds no
    // lock held.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags.bits() | libc::SIGCHLD, 0, 0, 0, 0) };
    child_of_fork(pid)
}

/// Like [`fork`], but the child starts in a cgroup of v2. Moving it there afterwards would wait for a lock that takes milliseconds.
///
/// `flags` must have `CLONE_PARENT`, with which the child inherits its exit signal.
pub(super) fn fork_into_cgroup(flags: CloneFlags, cgroup: &File) -> nix::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: the structure has only integers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    arguments.flags = u64::from(flags.bits().cast_unsigned()) | CLONE_INTO_CGROUP;
    arguments.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: as in `fork`. The size is that of the arguments.
    let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    if Errno::result(pid) != Err(Errno::ENOSYS) {
        return child_of_fork(pid);
    }
    // A container's seccomp filter hides `clone3`. There, this process moves, and the child inherits its cgroup.
    let members = openat(
        cgroup,
        "cgroup.procs",
        OFlag::O_WRONLY | OFlag::O_CLOEXEC,
        Mode::empty(),
    )?;
    nix::unistd::write(members, b"0")?;
    fork(flags)
}

fn child_of_fork(result: libc::c_long) -> nix::Result<Option<Pid>> {
    match Errno::result(result)? {
        0 => Ok(None),
        child => Ok(Some(Pid::from_raw(child as i32))),
    }
}

/// Sets attributes on a mount, and with `recursive` on all mounts below it. Also makes their propagation private.
pub(super) fn restrict(
    mount: &OwnedFd,
    flags: u64,
    mapping: Option<&OwnedFd>,
    recursive: bool,
) -> nix::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags | mapping.map_or(0, |_| libc::MOUNT_ATTR_IDMAP),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: mapping.map_or(0, |namespace| namespace.as_raw_fd() as u64),
    };
    let at_flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path and the attributes outlive the call, and the size is that of the attributes.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            at_flags,
            &attributes,
            size_of_val(&attributes),
        )
    };
    Errno::result(outcome)?;
    Ok(())
}

pub(super) fn bring_up_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
    let flags = libc::__c_anonymous_ifr_ifru {
        ifru_flags: libc::IFF_UP as libc::c_short,
    };
    // SAFETY: this request reads the name and the flags of an `ifreq`, and both are set.
    let outcome = unsafe {
        libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as libc::Ioctl,
            &libc::ifreq {
                ifr_name: name,
                ifr_ifru: flags,
            },
        )
    };
    Errno::result(outcome)?;
    Ok(())
}

/// Lets servers take port 80, as in a container, and connections wait for an approval. A host may lock these settings.
pub(super) fn tune_network() {
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    let _ = fs::write("/proc/sys/net/ipv4/tcp_syn_retries", SYN_RETRIES);
}

/// Leaves `for_root` as the most that any program can have. The daemon alone also starts with `for_daemon`.
///
/// The other sets are computed anew at `exec`.
pub(super) fn limit_capabilities(
    for_root: CapabilitySet,
    for_daemon: CapabilitySet,
) -> io::Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.inheritable = for_daemon;
    rustix::thread::set_capabilities(None, sets)?;
    for capability in for_daemon {
        rustix::thread::configure_capability_in_ambient_set(capability, true)?;
    }
    for capability in 0..u64::from(u64::BITS) {
        if for_root.bits() & (1 << capability) != 0 {
            continue;
        }
        // SAFETY: this option takes a number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(Errno::EINVAL) if capability > 0 => break,
            other => other?,
        };
    }
    Ok(nix::sys::prctl::set_no_new_privs()?)
}

/// Marks inherited descriptors close-on-exec, so that none that the controller's parent left open reaches the sandbox.
pub(super) fn close_inherited_on_exec() -> nix::Result<()> {
    // SAFETY: with this flag the call closes nothing now, so no owner of a descriptor is left with a stale one.
    unsafe { close_above_standard_streams(libc::CLOSE_RANGE_CLOEXEC) }
}

/// Closes inherited descriptors. Call it before the program has opened any.
pub(crate) fn close_inherited() -> nix::Result<()> {
    // SAFETY: nothing in the program owns a descriptor yet.
    unsafe { close_above_standard_streams(0) }
}

unsafe fn close_above_standard_streams(flags: libc::c_uint) -> nix::Result<()> {
    // SAFETY: the call touches no memory, and the caller answers for the descriptors.
    let outcome = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, flags) };
    Errno::result(outcome)?;
    Ok(())
}
