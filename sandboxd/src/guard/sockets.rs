//! Asks the kernel which Unix sockets the sandbox has bound. It lists only those of the sandbox's network namespace.
//!
//! The messages are those of `sock_diag(7)`.

use std::{fs, io, path::Path};

use rustix::{
    fs::{AtFlags, CWD, StatxFlags},
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink},
};

const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of `unix_diag_req`.
const REQUEST_BYTES: usize = 24;
/// The size of `unix_diag_msg`, which the attributes of a reply follow.
const REPLY_BYTES: usize = 16;
const UDIAG_SHOW_VFS: u32 = 2;
const UNIX_DIAG_VFS: u16 = 1;

/// The inode numbers of the sandbox's sockets on the file system of `directory`.
pub(super) fn bound_on(directory: &Path) -> io::Result<Vec<u32>> {
    let expected_device = kernel_device(directory)?;
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    net::send(&socket, &request(), SendFlags::empty())?;
    let mut inodes = Vec::new();
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut messages = &buffer[..length];
        while let Some(message_length) = u32_at(messages, 0) {
            if u16_at(messages, 4) != Some(SOCK_DIAG_BY_FAMILY) {
                return Ok(inodes);
            }
            let (message, rest) = messages.split_at(messages.len().min(message_length as usize));
            // Attributes come in a fixed order, and only those that were asked for come before this one.
            let attribute = message
                .get(HEADER_BYTES + REPLY_BYTES..)
                .unwrap_or_default();
            if u16_at(attribute, 2) == Some(UNIX_DIAG_VFS)
                && u32_at(attribute, 8) == Some(expected_device)
            {
                inodes.extend(u32_at(attribute, 4));
            }
            messages = rest;
        }
    }
}

fn request() -> Vec<u8> {
    let mut message = Vec::new();
    message.extend(((HEADER_BYTES + REQUEST_BYTES) as u32).to_ne_bytes());
    message.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    message.extend(((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
    message.resize(HEADER_BYTES, 0);
    let all_states = u32::MAX;
    let any_inode = 0_u32;
    message.extend([libc::AF_UNIX as u8, 0, 0, 0]);
    message.extend(all_states.to_ne_bytes());
    message.extend(any_inode.to_ne_bytes());
    message.extend(UDIAG_SHOW_VFS.to_ne_bytes());
    message.resize(HEADER_BYTES + REQUEST_BYTES, 0);
    message
}

/// The kernel's own number for the file system of a directory. On Btrfs, `stat` reports another.
fn kernel_device(directory: &Path) -> io::Result<u32> {
    let mount_id =
        rustix::fs::statx(CWD, directory, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
    let mounts = fs::read("/proc/self/mountinfo")?;
    let prefix = format!("{mount_id} ");
    let device = String::from_utf8_lossy(&mounts).lines().find_map(|line| {
        let (major, minor) = line
            .strip_prefix(&prefix)?
            .split(' ')
            .nth(1)?
            .split_once(':')?;
        Some((major.parse::<u32>().ok()? << 20) | minor.parse::<u32>().ok()?)
    });
    device.ok_or_else(|| io::ErrorKind::NotFound.into())
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
