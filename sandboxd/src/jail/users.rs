//! User namespaces, and the host IDs behind their users.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::OwnedFd,
};

use nix::{
    sched::{self, CloneFlags},
    sys::prctl,
    unistd::{self, Gid, Pid, Uid},
};
use sandboxd_proto::daemon::{Ids, UserMapping};

use super::namespaces;

const ROOT: Ids = Ids { uid: 0, gid: 0 };
const FIRST_OTHER: Ids = Ids { uid: 1, gid: 1 };

/// The content of a namespace's `uid_map` and `gid_map`.
pub(super) struct IdMaps {
    users: String,
    groups: String,
}

impl IdMaps {
    /// Maps `count` users and groups, from `inside` on, to those from `outside` on.
    pub(super) fn range(inside: Ids, outside: Ids, count: u32) -> Self {
        Self {
            users: format!("{} {} {count}\n", inside.uid, outside.uid),
            groups: format!("{} {} {count}\n", inside.gid, outside.gid),
        }
    }

    pub(super) fn of(mapping: &UserMapping) -> Self {
        let mut maps = Self::range(ROOT, mapping.root.unwrap_or_default(), 1);
        if mapping.others > 0 {
            let others = Self::range(
                FIRST_OTHER,
                mapping.first_other.unwrap_or_default(),
                mapping.others,
            );
            maps.users += &others.users;
            maps.groups += &others.groups;
        }
        maps
    }

    /// Gives the user namespace of `process` its users and groups.
    pub(super) fn write(&self, process: Pid) -> io::Result<()> {
        if !Uid::effective().is_root() {
            fs::write(format!("/proc/{process}/setgroups"), "deny")?;
        }
        fs::write(format!("/proc/{process}/uid_map"), &self.users)?;
        fs::write(format!("/proc/{process}/gid_map"), &self.groups)
    }

    /// Creates a user namespace with these maps. Only a process outside a namespace can map more than one user.
    fn create_namespace(&self) -> io::Result<OwnedFd> {
        let (mut wait, done) = io::pipe()?;
        let Some(holder) = namespaces::fork(CloneFlags::CLONE_NEWUSER)? else {
            drop(done);
            let _ = wait.read(&mut [0]);
            std::process::exit(0);
        };
        let namespace = self
            .write(holder)
            .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
        drop(done);
        nix::sys::wait::waitpid(holder, None)?;
        Ok(namespace?.into())
    }
}

/// A user namespace for an ID-mapped mount, which shows the files of `owner` as those of `shown`.
pub(super) fn mapping(owner: Ids, shown: Ids) -> io::Result<OwnedFd> {
    IdMaps::range(owner, shown, 1).create_namespace()
}

/// Enters the namespace that the IDs of `mapping` belong to, if that is not the host's.
pub(super) fn enter_parent(mapping: &UserMapping) -> io::Result<()> {
    match &mapping.namespace {
        Some(path) => Ok(sched::setns(File::open(path)?, CloneFlags::CLONE_NEWUSER)?),
        None => Ok(()),
    }
}

/// Makes this process root of a namespace that has the users of `mapping`, and no other.
pub(crate) fn become_root_of(mapping: &UserMapping) -> io::Result<()> {
    if mapping.namespace.is_some() {
        enter_parent(mapping)?;
    } else {
        let namespace = IdMaps::of(mapping).create_namespace()?;
        sched::setns(namespace, CloneFlags::CLONE_NEWUSER)?;
    }
    become_user(ROOT)
}

/// Takes on IDs of the current namespace. The capabilities in that namespace stay until `exec`.
pub(super) fn become_user(ids: Ids) -> io::Result<()> {
    // Only a namespace that root created may drop its supplementary groups. No other inherits root's groups.
    if fs::read("/proc/self/setgroups")?.starts_with(b"allow") {
        unistd::setgroups(&[])?;
    }
    let uid = Uid::from_raw(ids.uid);
    let gid = Gid::from_raw(ids.gid);
    unistd::setresgid(gid, gid, gid)?;
    Ok(unistd::setresuid(uid, uid, uid)?)
}

/// Moves into a new user namespace that has the same root and `others` further users.
///
/// `RLIMIT_NPROC` counts each user's processes apart, so root could exceed it by switching users. But all the processes
/// in a namespace also count against the limit that its creator had.
pub(super) fn share_process_limit(others: u32) -> io::Result<()> {
    // A change of user has made this process undumpable, and so its child's maps could not be written.
    prctl::set_dumpable(true)?;
    // A range must lie within one of the parent's, so root keeps a line of its own.
    let same_users = UserMapping {
        root: Some(ROOT),
        first_other: Some(FIRST_OTHER),
        others,
        namespace: None,
    };
    let namespace = IdMaps::of(&same_users).create_namespace()?;
    Ok(sched::setns(namespace, CloneFlags::CLONE_NEWUSER)?)
}

/// `sandboxd user-namespace`: holds a new user namespace until standard input closes, for the controller to map and open.
pub(crate) fn hold_namespace() -> io::Result<()> {
    sched::unshare(CloneFlags::CLONE_NEWUSER)?;
    println!("ready");
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}
