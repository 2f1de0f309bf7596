//! The file system of a jail.
//!
//! Everything from the host is first opened as detached mounts. Then the host's root is dropped, and only then are the
//! mounts attached. So a symlink that the sandbox left in its own directories can only lead into the sandbox.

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
    daemon::{Bind, Jail, Node, node::Kind},
    layers::IMAGE_MOUNT_POINTS,
};

use super::{Step, binds, namespaces, overlay, users};
use crate::setup;

const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];
const DEV_SYMLINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
/// The new root is first mounted over the host's devices, which are already opened by then.
const NEW_ROOT: &str = overlay::MOUNT_POINT;
const NOSUID_NODEV: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The detached mounts of a jail.
pub(super) struct Sources {
    /// One entry for each node of the jail. It is `Some` for a bind mount that has been opened.
    nodes: Vec<Option<OwnedFd>>,
    devices: Vec<OwnedFd>,
    /// The layer store, if it must be ID-mapped.
    mapped_store: Option<OwnedFd>,
}

impl Sources {
    /// Opens the mounts that only the host's root can: ID-mapped directories, and directories inside another user's private
    /// one.
    pub(super) fn open_as_root(jail: &Jail) -> Result<Self> {
        let mut nodes = Vec::new();
        for bind in binds(jail) {
            let source = match bind {
                Some(bind) if Uid::effective().is_root() => detach_as_root(bind, jail)?,
                _ => None,
            };
            nodes.push(source);
        }
        let mapped_store = match &jail.overlay {
            Some(layers) => overlay::open_mapped_store(layers, jail.outside)?,
            None => None,
        };
        Ok(Self {
            nodes,
            devices: Vec::new(),
            mapped_store,
        })
    }

    /// Opens the remaining mounts, from inside the new mount namespace.
    pub(super) fn open_remaining(&mut self, jail: &Jail) -> Result<()> {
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
        for path in DEVICES {
            let device = detach(path, MOUNT_ATTR_NOSUID | MOUNT_ATTR_RDONLY, None)
                .step(format_args!("share {path}"))?;
            self.devices.push(device);
        }
        Ok(())
    }

    fn open_overlay_directories(&mut self, jail: &Jail) -> io::Result<()> {
        for (node, source) in jail.nodes.iter().zip(&mut self.nodes) {
            if let Some(Kind::OverlayDirectory(name)) = &node.kind {
                let path = format!("{}/{name}", overlay::MOUNT_POINT);
                *source = Some(detach(&path, 0, None)?);
            }
        }
        Ok(())
    }
}

pub(super) fn build(jail: &Jail, mut sources: Sources) -> Result<()> {
    // The kernel gives out a new /proc only while the old one is in view.
    let proc = new_proc().step("mount /proc")?;
    if let Some(layers) = &jail.overlay {
        overlay::mount(layers, sources.mapped_store.take()).step("mount the layers")?;
        sources
            .open_overlay_directories(jail)
            .step("mount the layers")?;
    }
    if jail.image.is_none() {
        mount_tmpfs(NEW_ROOT.as_ref()).step("leave the host's root")?;
    }
    enter_new_root().step("leave the host's root")?;

    let mut to_seal = Vec::new();
    if jail.image.is_some() {
        clear_mount_points().step("prepare the image's directories")?;
        to_seal.push(mount_tmpfs("/dev".as_ref()).step("fill /dev")?);
    }
    populate_dev(&sources.devices, jail.shared_memory).step("fill /dev")?;
    for (node, source) in jail.nodes.iter().zip(sources.nodes) {
        let cover = place(node, source, jail).step(format_args!("place {}", node.path))?;
        to_seal.extend(cover);
    }
    attach(&proc, "/proc".as_ref()).step("mount /proc")?;
    hide_keys().step("mount /proc")?;
    if jail.image.as_ref().is_none_or(|image| image.read_only) {
        to_seal.push(open_dir("/".as_ref()).step("open the root")?);
    }
    for mount in &to_seal {
        namespaces::restrict(mount, MOUNT_ATTR_RDONLY, None, false).step("seal the root")?;
    }
    Ok(())
}

/// Returns the node's mount if that must be made read-only once all nodes are in place.
fn place(node: &Node, source: Option<OwnedFd>, jail: &Jail) -> io::Result<Option<OwnedFd>> {
    let path = Path::new(&node.path);
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match (&node.kind, source) {
        (_, Some(source)) => attach(&source, path)?,
        (Some(Kind::Link(target)), _) if jail.image.is_some() => {
            setup::link_to_workspace(path, target.as_ref())?;
        }
        // A link in the sandbox's own /tmp or home is still there from its last start.
        (Some(Kind::Link(_)), _) if path.symlink_metadata().is_ok() => {}
        (Some(Kind::Link(target)), _) => symlink(target, path)?,
        (Some(Kind::File(content)), _) => fs::write(path, content)?,
        (Some(Kind::Writable(_)), _) => {
            fs::create_dir_all(path)?;
            mount::mount_bind_recursive(path, path)?;
        }
        _ => return mount_tmpfs(path).map(Some),
    }
    Ok(None)
}

/// Deletes any link or file that an image has where the jail needs a directory. A link there could lead a mount elsewhere.
fn clear_mount_points() -> io::Result<()> {
    for path in IMAGE_MOUNT_POINTS {
        if !fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir()) {
            let _ = fs::remove_file(path);
            fs::create_dir(path)?;
        }
    }
    Ok(())
}

fn mount_tmpfs(path: &Path) -> io::Result<OwnedFd> {
    mount::mount("tmpfs", path, "tmpfs", NOSUID_NODEV, c"mode=755")?;
    open_dir(path)
}

/// Returns `None` if a plain bind mount cannot be opened yet. [`Sources::open_remaining`] then tries again.
fn detach_as_root(bind: &Bind, jail: &Jail) -> Result<Option<OwnedFd>> {
    let Some(owner) = bind.mapped_owner else {
        return Ok(detach_bind(bind, None).ok());
    };
    let mapping_error = |error: io::Error| {
        Reason::Setup
            .because(format!(
                "the sandbox's user does not own {}, and it cannot be ID-mapped here: {error}",
                bind.source
            ))
            .hint("use --copy, or give the directory to another user")
    };
    let mapping = users::mapping(owner, jail.outside.unwrap_or_default()).map_err(mapping_error)?;
    let source = detach_bind(bind, Some(&mapping)).map_err(mapping_error)?;
    Ok(Some(source))
}

fn detach_bind(bind: &Bind, mapping: Option<&OwnedFd>) -> io::Result<OwnedFd> {
    let access = if bind.writable { 0 } else { MOUNT_ATTR_RDONLY };
    detach(
        &bind.source,
        MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | access,
        mapping,
    )
}

/// Opens `path` as a detached mount. The controller sends resolved paths, so a final symlink is new, and not followed.
pub(super) fn detach(
    path: &str,
    attributes: u64,
    mapping: Option<&OwnedFd>,
) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_RECURSIVE
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    let tree = mount::open_tree(CWD, path, flags)?;
    namespaces::restrict(&tree, attributes, mapping, true)?;
    Ok(tree)
}

pub(super) fn attach(source: &OwnedFd, path: &Path) -> io::Result<()> {
    if fs::symlink_metadata(path).is_err() {
        match FileType::from_raw_mode(rustix::fs::fstat(source)?.st_mode) {
            FileType::Directory => fs::create_dir(path)?,
            _ => {
                File::create_new(path)?;
            }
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

fn open_dir(path: &Path) -> io::Result<OwnedFd> {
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

fn enter_new_root() -> io::Result<()> {
    rustix::process::chdir(NEW_ROOT)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

fn populate_dev(sources: &[OwnedFd], shared_memory: Option<u64>) -> io::Result<()> {
    for path in ["/dev/pts", "/dev/shm"] {
        fs::create_dir_all(path)?;
    }
    for (source, path) in sources.iter().zip(DEVICES) {
        attach(source, path.as_ref())?;
    }
    for (path, target) in DEV_SYMLINKS {
        symlink(target, path)?;
    }
    let terminals = c"newinstance,ptmxmode=0666,mode=620,max=256";
    mount::mount(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::NOSUID | MountFlags::NOEXEC,
        terminals,
    )?;
    let options = match shared_memory {
        Some(bytes) => format!("mode=1777,size={bytes}"),
        None => "mode=1777".to_owned(),
    };
    let options = CString::new(options)?;
    Ok(mount::mount(
        "shm",
        "/dev/shm",
        "tmpfs",
        NOSUID_NODEV,
        options.as_c_str(),
    )?)
}

/// Hides `/proc/keys`, which lists the keys of the host user that the sandbox runs as.
fn hide_keys() -> io::Result<()> {
    match mount::mount_bind("/dev/null", "/proc/keys") {
        Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
