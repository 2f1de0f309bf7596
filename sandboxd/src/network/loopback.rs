//! DNS and plain TCP in a sandbox without the redirect. This needs no capability.
//!
//! Each made-up address is a loopback address, with a listener on each of its allowed ports. A server in the sandbox
//! cannot bind such a port on all addresses.

use std::{
    collections::VecDeque,
    io,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sandboxd_proto::network::{DNS_PORT, RESOLVER};
use tokio::net::{TcpListener, TcpSocket, UdpSocket};
use tokio_util::task::AbortOnDropHandle;

use super::Network;
use crate::lock;

/// Each listener takes a file descriptor, so those of the least recently resolved names are closed.
const MAX_LISTENERS: usize = 256;
const BACKLOG: u32 = 1024;
const MAX_QUERY_BYTES: usize = 1500;

/// The task that accepts on each address, the most recently resolved first.
pub(super) type Listeners = VecDeque<(SocketAddrV4, AbortOnDropHandle<()>)>;

impl Network {
    pub(super) fn serve_dns_on_loopback(self: &Arc<Self>) -> io::Result<()> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::INET, SocketType::DGRAM, flags, None)?;
        // A DNS server in the sandbox that also sets this can still bind all addresses.
        net::sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &SocketAddrV4::new(RESOLVER, DNS_PORT))?;
        let socket = Arc::new(UdpSocket::from_std(socket.into())?);
        let network = self.clone();
        tokio::spawn(async move {
            let mut datagram = [0; MAX_QUERY_BYTES];
            while let Ok((length, client)) = socket.recv_from(&mut datagram).await {
                let socket = socket.clone();
                network.serve_query(&datagram[..length], move |reply| {
                    let _ = net::sendto(&socket, reply, net::SendFlags::empty(), &client);
                });
            }
        });
        Ok(())
    }

    /// Listens on these ports of `address`, and on no other. Fails with a port that cannot be bound.
    pub(super) fn listen_at(self: &Arc<Self>, address: Ipv4Addr, ports: &[u16]) -> Result<(), u16> {
        let mut listeners = lock(&self.loopback_listeners);
        listeners.retain(|(bound, _)| *bound.ip() != address || ports.contains(&bound.port()));
        for &port in ports {
            let wanted = SocketAddrV4::new(address, port);
            let index = listeners.iter().position(|(bound, _)| *bound == wanted);
            let task = match index.and_then(|index| listeners.remove(index)) {
                Some((_, task)) => task,
                None => {
                    let listener = bind(wanted).map_err(|_| port)?;
                    let announce = self
                        .clone()
                        .announce_all(listener, self.connection_to(wanted));
                    AbortOnDropHandle::new(tokio::spawn(announce))
                }
            };
            listeners.push_front((wanted, task));
            listeners.truncate(MAX_LISTENERS);
        }
        Ok(())
    }
}

fn bind(address: SocketAddrV4) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address.into())?;
    socket.listen(BACKLOG)
}
