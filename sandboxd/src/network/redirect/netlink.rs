//! Encodes netlink requests, and finds attributes in the kernel's messages.

use std::{io, os::fd::OwnedFd};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType},
};

const MESSAGE_HEADER_LENGTH: usize = 16;
const ATTRIBUTE_HEADER_LENGTH: usize = 4;
const ALIGNMENT: usize = 4;

/// Opens a socket to the kernel. `None` is the routing protocol.
pub(super) fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        flags,
        protocol,
    )?)
}

/// Sends messages that ask for no acknowledgement, and returns the first error.
pub(super) fn send(socket: &OwnedFd, messages: &[Vec<u8>]) -> io::Result<()> {
    net::send(socket, &messages.concat(), SendFlags::empty())?;
    // The kernel handles the messages during the call, so any error is already waiting.
    let mut reply = [0; MESSAGE_HEADER_LENGTH + size_of::<i32>()];
    match net::recv(socket, &mut reply, RecvFlags::empty()) {
        Ok(_) => {
            let [.., a, b, c, d] = reply;
            let negative_errno = i32::from_ne_bytes([a, b, c, d]);
            Err(io::Error::from_raw_os_error(-negative_errno))
        }
        Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A request with the fixed `header` of its protocol, followed by `attributes`.
pub(super) fn message(kind: u16, flags: i32, header: &[u8], attributes: &[Vec<u8>]) -> Vec<u8> {
    let body = [header, &attributes.concat()].concat();
    let length = (MESSAGE_HEADER_LENGTH + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    let sequence_and_port = [0; 8];
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_port,
        &body,
    ]
    .concat()
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (ATTRIBUTE_HEADER_LENGTH + value.len()) as u16;
    let mut encoded = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(encoded.len().next_multiple_of(ALIGNMENT), 0);
    encoded
}

pub(super) fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

pub(super) fn text(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, &[value.as_bytes(), b"\0"].concat())
}

/// The value of an attribute in the first message of `datagram`, whose protocol has a header of `header_length` bytes.
pub(super) fn find_attribute(datagram: &[u8], header_length: usize, kind: u16) -> Option<&[u8]> {
    let mut rest = datagram.get(MESSAGE_HEADER_LENGTH + header_length..)?;
    loop {
        let [a, b, c, d] = *rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(ATTRIBUTE_HEADER_LENGTH..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        rest = rest.get(length.next_multiple_of(ALIGNMENT)..)?;
    }
}
