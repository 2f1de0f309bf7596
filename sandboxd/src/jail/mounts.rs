//! The file system of a jail.
//!
//! All that comes from the host is first taken as detached mounts. Then the host's root is dropped, and only then are
//! the mounts put in place. So a link that the sandbox left in its own folders can lead nowhere but into the sandbox.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::Path,
};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use nix::unistd::Uid;
use rustix::{
    fs::{CWD, FileType, Mode, OFlags},
    mount::{
        self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
        MoveMountFlags, OpenTreeFlags, UnmountFlags,
    },
};
use sandboxd_proto::{
    Reason, Result,
    daemon::{Bind, Jail, node::Kind},
};

use super::{Step, binds, namespaces};

const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];
const LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The detached mounts of a jail.
pub(super) struct Sources {
    /// One for each node that is a bind.
    nodes: Vec<Option<OwnedFd>>,
    devices: Vec<OwnedFd>,
}

impl Sources {
    /// Takes what only the host's root can: ID-mapped folders, and folders below another user's closed one.
    pub(super) fn open_as_root(jail: &Jail) -> Result<Self> {
        let open = |bind: Option<&Bind>| {
            let Some(bind) = bind.filter(|_| Uid::effective().is_root()) else {
                return Ok(None);
            };
            let Some(owner) = bind.mapped_owner else {
                return Ok(detach_bind(bind, None).ok());
            };
            let mapped = namespaces::mapping(owner, jail.outside.unwrap_or_default());
            mapped
                .and_then(|mapping| detach_bind(bind, Some(&mapping)))
                .map(Some)
                .map_err(|error| {
                    Reason::Setup
                        .because(format!(
                            "{} belongs to root, and cannot be ID-mapped here: {error}",
                            bind.source
                        ))
                        .hint("use --copy, or give the folder to another user")
                })
        };
        Ok(Self {
            nodes: binds(jail).map(open).collect::<Result<_>>()?,
            devices: Vec::new(),
        })
    }

    /// Takes the rest, from inside the new mount namespace.
    pub(super) fn open_rest(&mut self, jail: &Jail) -> Result<()> {
        mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .step("mount in a user namespace")?;
        for (bind, source) in binds(jail).zip(&mut self.nodes) {
            if let (Some(bind), None) = (bind, &source) {
                *source =
                    Some(detach_bind(bind, None).step(format_args!("share {}", bind.source))?);
            }
        }
        let device = |path| {
            detach(path, MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY, None)
                .step(format_args!("share {path}"))
        };
        self.devices = DEVICES.into_iter().map(device).collect::<Result<_>>()?;
        Ok(())
    }
}

pub(super) fn build(jail: &Jail, sources: Sources) -> Result<()> {
    // The kernel gives out a new /proc only while the old one is in view.
    let proc = new_proc().step("mount /proc")?;
    replace_root().step("leave the host's root")?;
    devices(&sources.devices, jail.shared_memory).step("fill /dev")?;
    let mut covers = Vec::new();
    for (node, source) in jail.nodes.iter().zip(sources.nodes) {
        let path = Path::new(&node.path);
        let mut place = || {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            match (&node.kind, &source) {
                (_, Some(source)) => attach(source, path),
                // A link in the sandbox's own /tmp or home is still there from its last start.
                (Some(Kind::Link(_)), _) if path.symlink_metadata().is_ok() => Ok(()),
                (Some(Kind::Link(target)), _) => symlink(target, path),
                (Some(Kind::File(content)), _) => fs::write(path, content),
                _ => {
                    mount::mount("tmpfs", path, "tmpfs", PLAIN, c"mode=755")?;
                    covers.push(open_folder(path)?);
                    Ok(())
                }
            }
        };
        place().step(format_args!("place {}", node.path))?;
    }
    attach(&proc, "/proc".as_ref())
        .and_then(|()| hide_keys())
        .step("mount /proc")?;
    covers.push(open_folder("/".as_ref()).step("open the root")?);
    covers
        .iter()
        .try_for_each(|cover| namespaces::restrict(cover, MOUNT_ATTR_RDONLY, None, false))
        .step("seal the root")
}

fn detach_bind(bind: &Bind, mapping: Option<&OwnedFd>) -> io::Result<OwnedFd> {
    let access = if bind.writable { 0 } else { MOUNT_ATTR_RDONLY };
    detach(
        &bind.source,
        MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | access,
        mapping,
    )
}

/// The controller gives resolved paths. A link in the last place was put there since, and is not followed.
fn detach(path: &str, attributes: u64, mapping: Option<&OwnedFd>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = mount::open_tree(CWD, path, flags)?;
    namespaces::restrict(&tree, attributes, mapping, true)?;
    Ok(tree)
}

fn attach(source: &OwnedFd, path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_err() {
        match FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode) {
            FileType::Directory => fs::create_dir(path)?,
            _ => drop(File::create_new(path)?),
        }
    }
    Ok(mount::move_mount(
        source,
        "",
        CWD,
        path,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    )?)
}

fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        path,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

fn new_proc() -> io::Result<OwnedFd> {
    let context = mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", "proc")?;
    mount::fsconfig_create(&context)?;
    let flags = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(mount::fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        flags,
    )?)
}

/// The new root needs some folder to start on. Every host has /dev, and what the jail needs of it is already taken.
fn replace_root() -> io::Result<()> {
    mount::mount("tmpfs", "/dev", "tmpfs", PLAIN, c"mode=755")?;
    rustix::process::chdir("/dev")?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

fn devices(sources: &[OwnedFd], shared_memory: Option<u64>) -> io::Result<()> {
    ["/dev", "/dev/pts", "/dev/shm"]
        .into_iter()
        .try_for_each(fs::create_dir)?;
    sources
        .iter()
        .zip(DEVICES)
        .try_for_each(|(source, path)| attach(source, path.as_ref()))?;
    LINKS
        .into_iter()
        .try_for_each(|(path, target)| symlink(target, path))?;
    let terminals = c"newinstance,ptmxmode=0666,mode=620,max=256";
    mount::mount(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        terminals,
    )?;
    let options = CString::new(shared_memory.map_or("mode=1777".to_owned(), |bytes| {
        format!("mode=1777,size={bytes}")
    }))?;
    Ok(mount::mount(
        "shm",
        "/dev/shm",
        "tmpfs",
        PLAIN,
        options.as_c_str(),
    )?)
}

/// It lists the keys of the host user that the sandbox runs as.
fn hide_keys() -> io::Result<()> {
    match mount::mount_bind("/dev/null", "/proc/keys") {
        Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
