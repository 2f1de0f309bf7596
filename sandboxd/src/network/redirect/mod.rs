//! Catches DNS queries and TCP connections to outside addresses, without taking a port from the sandbox's own servers.
//!
//! Firewall rules drop the SYN that opens a connection, and log a copy to the daemon. The program goes on waiting, as it
//! would on a slow network. If the controller reaches the server, the daemon sends the SYN again with a mark, and a NAT rule
//! leads it to the daemon's one listener. Otherwise the daemon sends a reset. So `connect` succeeds only if the real server
//! has accepted, which port checks such as `nc -z` rely on.

mod handover;
mod install;
mod netlink;
mod nftables;

use std::{
    collections::BTreeSet,
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::OwnedFd,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

use etherparse::{NetSlice, PacketBuilder, SlicedPacket, TcpHeader, TransportSlice};
use rustix::{
    io::Errno,
    net::{self, RecvFlags, SendFlags},
};
use sandboxd_proto::network::RESOLVER;
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::{TcpListener, TcpStream},
    sync::oneshot,
};

pub(super) use self::handover::wait_for_helper;
pub(crate) use self::{
    handover::{keep_across_exec, run_helper, take_inherited},
    install::Sockets,
};
use super::{
    Network,
    link::{self, Verdict},
};
use crate::lock;

/// Further connections are ignored, and the kernel tries them again.
const MAX_HELD: usize = 1024;
/// A handshake on loopback takes this long only if its program has given up.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LOG_BYTES: usize = 8192;
const TIME_TO_LIVE: u8 = 64;

/// The first segment of a connection.
struct Syn {
    client: SocketAddrV4,
    server: SocketAddrV4,
    header: TcpHeader,
}

struct Redirect {
    network: Arc<Network>,
    raw: OwnedFd,
    /// The client, the server and the sequence number of each SYN that waits for the controller.
    held: Mutex<BTreeSet<(SocketAddrV4, SocketAddrV4, u32)>>,
    /// Who waits for a connection that was meant for each server. NAT may change a client's port, so any of those will do.
    expected: Mutex<Vec<(SocketAddrV4, oneshot::Sender<TcpStream>)>>,
}

pub(super) fn serve(network: &Arc<Network>, sockets: Sockets) -> io::Result<()> {
    #[allow(
        unsafe_code,
        reason = "tokio has no safe way to watch a netlink socket"
    )]
    // SAFETY: an `OwnedFd` stays open and keeps its number for as long as the `AsyncFd` owns it.
    let log = unsafe { AsyncFd::register_with_interest(sockets.log, Interest::READABLE) }?;
    let listener = TcpListener::from_std(sockets.listener.into())?;
    let redirect = Arc::new(Redirect {
        network: network.clone(),
        raw: sockets.raw,
        held: Mutex::default(),
        expected: Mutex::default(),
    });
    tokio::spawn(redirect.clone().read_log(log));
    tokio::spawn(redirect.accept_all(listener));
    network.is_redirected.store(true, Ordering::Relaxed);
    Ok(())
}

impl Redirect {
    async fn read_log(self: Arc<Self>, log: AsyncFd<OwnedFd>) {
        let mut buffer = vec![0; MAX_LOG_BYTES];
        loop {
            let receive = |log: &OwnedFd| Ok(net::recv(log, &mut buffer[..], RecvFlags::empty())?);
            match log.async_io(Interest::READABLE, receive).await {
                Ok((length, _)) => self.handle_logged(&buffer[..length]),
                // A flood has overrun the socket, and its senders will try again.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => {}
                Err(_) => return,
            }
            // A flood must not keep the daemon from its calls.
            tokio::task::yield_now().await;
        }
    }

    fn handle_logged(self: &Arc<Self>, message: &[u8]) {
        let kind = libc::NFULA_PAYLOAD as u16;
        let packet = netlink::find_attribute(message, nftables::HEADER_LENGTH, kind);
        let Some(Ok(SlicedPacket {
            net: Some(NetSlice::Ipv4(ip)),
            transport: Some(transport),
            ..
        })) = packet.map(SlicedPacket::from_ip)
        else {
            return;
        };
        let source = |port| SocketAddrV4::new(ip.header().source_addr(), port);
        let destination = |port| SocketAddrV4::new(ip.header().destination_addr(), port);
        match transport {
            TransportSlice::Tcp(tcp) => self.hold(Syn {
                client: source(tcp.source_port()),
                server: destination(tcp.destination_port()),
                header: tcp.to_header(),
            }),
            TransportSlice::Udp(udp) => {
                let redirect = self.clone();
                let client = source(udp.source_port());
                let port = udp.destination_port();
                self.network.serve_query(udp.payload(), move |reply| {
                    redirect.send_udp(SocketAddrV4::new(RESOLVER, port), client, reply);
                });
            }
            _ => {}
        }
    }

    /// Asks the controller about a connection, unless this SYN only repeats one that waits already.
    fn hold(self: &Arc<Self>, syn: Syn) {
        let key = (syn.client, syn.server, syn.header.sequence_number);
        let mut held = lock(&self.held);
        if held.len() >= MAX_HELD || !held.insert(key) {
            return;
        }
        let redirect = self.clone();
        tokio::spawn(async move {
            let network = &redirect.network;
            match network.link.ask(network.connection_to(syn.server)).await {
                Verdict::Carry(taker) => {
                    if let Some(stream) = redirect.complete(syn).await {
                        let _ = taker.send(stream);
                    }
                }
                _ => redirect.reset(&syn),
            }
            lock(&redirect.held).remove(&key);
        });
    }

    async fn complete(&self, syn: Syn) -> Option<TcpStream> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.expected).push((syn.server, sender));
        self.send_tcp(*syn.client.ip(), *syn.server.ip(), syn.header);
        let accepted = tokio::time::timeout(HANDSHAKE_TIMEOUT, receiver).await;
        lock(&self.expected).retain(|(_, sender)| !sender.is_closed());
        accepted.ok()?.ok()
    }

    async fn accept_all(self: Arc<Self>, listener: TcpListener) {
        loop {
            let stream = link::accept(&listener).await;
            let server = net::sockopt::ip_original_dst(&stream).ok();
            let mut expected = lock(&self.expected);
            // The newest is the least likely to be about to time out.
            let index = expected
                .iter()
                .rposition(|(meant, _)| Some(*meant) == server);
            if let Some(index) = index {
                let (_, sender) = expected.remove(index);
                let _ = sender.send(stream);
            } else {
                let _ = stream.set_zero_linger();
            }
        }
    }

    fn reset(&self, syn: &Syn) {
        let header = TcpHeader {
            rst: true,
            ack: true,
            acknowledgment_number: syn.header.sequence_number.wrapping_add(1),
            ..TcpHeader::new(syn.server.port(), syn.client.port(), 0, 0)
        };
        self.send_tcp(*syn.server.ip(), *syn.client.ip(), header);
    }

    fn send_tcp(&self, from: Ipv4Addr, to: Ipv4Addr, header: TcpHeader) {
        let mut packet = Vec::new();
        let ip = PacketBuilder::ipv4(from.octets(), to.octets(), TIME_TO_LIVE);
        if ip.tcp_header(header).write(&mut packet, &[]).is_ok() {
            self.send(&packet, to);
        }
    }

    fn send_udp(&self, from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) {
        let mut packet = Vec::new();
        let ip = PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), TIME_TO_LIVE);
        if ip
            .udp(from.port(), to.port())
            .write(&mut packet, payload)
            .is_ok()
        {
            self.send(&packet, *to.ip());
        }
    }

    /// If a packet is lost, its program's kernel or resolver tries again.
    fn send(&self, packet: &[u8], to: Ipv4Addr) {
        let _ = net::sendto(
            &self.raw,
            packet,
            SendFlags::empty(),
            &SocketAddrV4::new(to, 0),
        );
    }
}
