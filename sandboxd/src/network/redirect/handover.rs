//! Passes the redirect's sockets to the daemon, which never has the capabilities to open them.
//!
//! A `local` jail opens them before it becomes the daemon. In a container, a helper that shares only the network namespace
//! opens them later.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::Arc,
};

use rustix::{
    io::{FdFlags, fcntl_setfd},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
};
use tokio::io::Interest;

use super::{Network, Sockets};

/// The abstract socket on which the daemon waits for the helper. Such a name belongs to a network namespace.
const HELPER_SOCKET: &str = "sandboxd-redirect";
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(3));

/// Lets the next program inherit `descriptors`, and returns the text for [`take_inherited`].
pub(crate) fn keep_across_exec(descriptors: &[OwnedFd]) -> io::Result<String> {
    let mut numbers = Vec::new();
    for descriptor in descriptors {
        fcntl_setfd(descriptor, FdFlags::empty())?;
        numbers.push(descriptor.as_raw_fd().to_string());
    }
    Ok(numbers.join(","))
}

/// Call it before the program has opened any file.
#[allow(unsafe_code, reason = "inherited descriptors are known only by number")]
pub(crate) fn take_inherited(numbers: &str) -> io::Result<Sockets> {
    let mut descriptors = Vec::new();
    for number in numbers.split(',') {
        let number: RawFd = number.parse().map_err(io::Error::other)?;
        // SAFETY: the jail has left this descriptor open for the daemon, and nothing else in the program owns it.
        let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
        descriptors.push(descriptor);
    }
    into_sockets(descriptors)
}

fn into_sockets(descriptors: Vec<OwnedFd>) -> io::Result<Sockets> {
    let descriptors = descriptors.try_into();
    let descriptors = descriptors.map_err(|_| io::ErrorKind::InvalidInput)?;
    Ok(Sockets::from_descriptors(descriptors))
}

/// `sandboxd redirect`: sets the redirect up, and returns once the daemon serves it.
pub(crate) fn run_helper() -> io::Result<()> {
    // Rules that no daemon serves would swallow every query, so this comes first.
    let mut daemon = UnixStream::connect_addr(&SocketAddr::from_abstract_name(HELPER_SOCKET)?)?;
    let descriptors = Sockets::install()?.into_descriptors();
    let descriptors = descriptors.each_ref().map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    let data = [IoSlice::new(&[0])];
    net::sendmsg(&daemon, &data, &mut ancillary, SendFlags::empty())?;
    daemon.read_exact(&mut [0])
}

/// Serves the redirect as soon as a helper brings its sockets.
pub(in crate::network) fn wait_for_helper(network: &Arc<Network>) -> io::Result<()> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(HELPER_SOCKET)?)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let network = network.clone();
    tokio::spawn(async move {
        while let Ok((helper, _)) = listener.accept().await {
            // The kernel reports no process ID for a peer outside the PID namespace.
            let is_from_outside = helper.peer_cred().is_ok_and(|peer| peer.pid() == Some(0));
            if is_from_outside && take_from(&helper, &network).await.is_ok() {
                return;
            }
        }
    });
    Ok(())
}

async fn take_from(helper: &tokio::net::UnixStream, network: &Arc<Network>) -> io::Result<()> {
    let sockets = helper.async_io(Interest::READABLE, || receive(helper));
    super::serve(network, sockets.await?)?;
    let _ = net::send(helper, &[0], SendFlags::NOSIGNAL);
    Ok(())
}

fn receive(helper: impl AsFd) -> io::Result<Sockets> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let mut data = [IoSliceMut::new(&mut byte)];
    net::recvmsg(helper, &mut data, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    into_sockets(descriptors)
}
