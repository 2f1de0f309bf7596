//! The system calls of a jail that have no safe wrapper, and the ID maps.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    errno::Errno,
    sched::CloneFlags,
    unistd::{Pid, Uid},
};
use rustix::net::{AddressFamily, SocketType};
use sandboxd_proto::daemon::Ids;

/// Like `fork`, into new namespaces. The child gets `None`.
pub(super) fn fork(flags: CloneFlags) -> nix::Result<Option<Pid>> {
    // SAFETY: with no new stack and no shared memory this is `fork`. The process has one thread, so the child finds no
    // lock held.
    let pid = unsafe { libc::syscall(libc::SYS_clone, flags.bits() | libc::SIGCHLD, 0, 0, 0, 0) };
    match Errno::result(pid)? {
        0 => Ok(None),
        child => Ok(Some(Pid::from_raw(child as i32))),
    }
}

/// Gives the user namespace of `process` its one user and one group.
pub(super) fn map_ids(process: Pid, inside: Ids, outside: Ids) -> io::Result<()> {
    if !Uid::effective().is_root() {
        fs::write(format!("/proc/{process}/setgroups"), "deny")?;
    }
    fs::write(
        format!("/proc/{process}/uid_map"),
        format!("{} {} 1", inside.uid, outside.uid),
    )?;
    fs::write(
        format!("/proc/{process}/gid_map"),
        format!("{} {} 1", inside.gid, outside.gid),
    )
}

/// A user namespace for an ID-mapped mount, which shows the files of `owner` as those of `shown`.
pub(super) fn mapping(owner: Ids, shown: Ids) -> io::Result<OwnedFd> {
    let (mut wait, done) = io::pipe()?;
    let Some(holder) = fork(CloneFlags::CLONE_NEWUSER)? else {
        drop(done);
        let _ = wait.read(&mut [0]);
        std::process::exit(0);
    };
    let namespace =
        map_ids(holder, owner, shown).and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
    drop(done);
    nix::sys::wait::waitpid(holder, None)?;
    Ok(namespace?.into())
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
            libc::SIOCSIFFLAGS,
            &libc::ifreq {
                ifr_name: name,
                ifr_ifru: flags,
            },
        )
    };
    Errno::result(outcome)?;
    // As in a container, servers may take port 80. A host that locks the setting leaves them the higher ports.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    Ok(())
}

/// Empties the bounding set. The other sets empty themselves at `exec`, as the user is not root.
pub(super) fn drop_capabilities() -> nix::Result<()> {
    for capability in 0_u64.. {
        // SAFETY: this option takes a number and touches no memory.
        match Errno::result(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) }) {
            Err(Errno::EINVAL) if capability > 0 => break,
            other => other?,
        };
    }
    nix::sys::prctl::set_no_new_privs()
}

/// Marks inherited descriptors close-on-exec, so that none that the controller's parent left open reaches the sandbox.
pub(super) fn close_inherited_on_exec() -> nix::Result<()> {
    // SAFETY: with this flag the call closes nothing now, so no owner of a descriptor is left with a stale one.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        )
    };
    Errno::result(outcome)?;
    Ok(())
}
