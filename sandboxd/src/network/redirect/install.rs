//! Sets up the redirect in a network namespace that has only a loopback interface. This needs `CAP_NET_ADMIN` and
//! `CAP_NET_RAW` there. The sockets that it returns work without them.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::OwnedFd,
};

use libc::{IPPROTO_TCP, IPPROTO_UDP, NF_ACCEPT, NF_DROP};
use nix::sys::socket::{setsockopt, sockopt::Mark};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};
use sandboxd_proto::network::{DNS_PORT, OWN_ADDRESS, RESOLVER};

use super::{
    netlink::{self, attribute},
    nftables::{
        self, Chain, destination, destination_port, log, mark, notrack, opens_connection, protocol,
        redirect_to, source, source_port, verdict,
    },
};

const LOG_GROUP: u16 = 1;
/// Marks the packets that the daemon sends. A command cannot set a mark.
const DAEMON_MARK: u32 = 1;
const LOOPBACK_INDEX: u32 = 1;

pub(crate) struct Sockets {
    /// Receives the DNS queries, and the first segment of each connection to an outside address.
    pub(super) log: OwnedFd,
    /// Sends IP packets.
    pub(super) raw: OwnedFd,
    /// Accepts the connections whose first segment the daemon has sent again.
    pub(super) listener: OwnedFd,
}

impl Sockets {
    pub(crate) fn install() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let raw = net::socket_with(
            AddressFamily::INET,
            SocketType::RAW,
            flags,
            Some(ipproto::RAW),
        )?;
        setsockopt(&raw, Mark, &DAEMON_MARK)?;
        // The rules go through the socket that stays open. Closing one of their own would wait for an RCU grace period.
        let log = netlink::open(Some(net::netlink::NETFILTER))?;
        netlink::send(&log, &[bind_to_log_group()])?;
        let chains = chains(listener.local_addr()?.port());
        netlink::send(&log, &nftables::transaction(&chains))?;
        netlink::send(&netlink::open(None)?, &[own_address(), default_route()])?;
        Ok(Self {
            log,
            raw,
            listener: listener.into(),
        })
    }

    pub(crate) fn into_descriptors(self) -> [OwnedFd; 3] {
        [self.log, self.raw, self.listener]
    }

    pub(crate) fn from_descriptors([log, raw, listener]: [OwnedFd; 3]) -> Self {
        Self { log, raw, listener }
    }
}

fn bind_to_log_group() -> Vec<u8> {
    let kind = libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG;
    let bind = [libc::NFULNL_CFG_CMD_BIND as u8];
    let command = attribute(libc::NFULA_CFG_CMD as u16, &bind);
    nftables::message(kind, 0, LOG_GROUP, &[command])
}

/// Only redirected connections are tracked, because all namespaces share the kernel's table of tracked connections.
fn chains(listener_port: u16) -> [Vec<u8>; 3] {
    let localhost = Ipv4Addr::LOCALHOST.octets();
    let tcp = || protocol(IPPROTO_TCP);
    let accept = || verdict(NF_ACCEPT);
    let drop = || verdict(NF_DROP);

    let output = Chain {
        name: "output",
        kind: "filter",
        hook: libc::NF_INET_LOCAL_OUT,
        priority: libc::NF_IP_PRI_RAW,
        policy: NF_DROP,
    }
    .with_rules(&[
        // The listener's replies must be tracked, so nothing may connect to it directly.
        &[
            source_port(listener_port),
            source(&localhost),
            tcp(),
            accept(),
        ],
        &[
            destination_port(listener_port),
            destination(&localhost),
            tcp(),
            drop(),
        ],
        // The sandbox's own traffic.
        &[destination(&localhost[..1]), notrack(), accept()],
        &[destination(&OWN_ADDRESS.octets()), notrack(), accept()],
        // A connection to any other address waits for the daemon.
        &[tcp(), opens_connection(), mark(0), log(LOG_GROUP), drop()],
        &[tcp(), accept()],
    ]);
    let redirect = Chain {
        name: "redirect",
        kind: "nat",
        hook: libc::NF_INET_LOCAL_OUT,
        priority: libc::NF_IP_PRI_NAT_DST,
        policy: NF_ACCEPT,
    }
    .with_rules(&[&[tcp(), mark(DAEMON_MARK), redirect_to(listener_port)]]);
    // A query is taken on its way in, since dropping it on its way out would fail the call that sends it.
    let input = Chain {
        name: "input",
        kind: "filter",
        hook: libc::NF_INET_LOCAL_IN,
        priority: libc::NF_IP_PRI_FILTER,
        policy: NF_ACCEPT,
    }
    .with_rules(&[&[
        destination(&RESOLVER.octets()),
        protocol(IPPROTO_UDP),
        destination_port(DNS_PORT),
        log(LOG_GROUP),
        drop(),
    ]]);
    [output, redirect, input]
}

/// `ip address add OWN_ADDRESS/32 dev lo`
fn own_address() -> Vec<u8> {
    let prefix_length = 32;
    let family_to_scope = [
        libc::AF_INET as u8,
        prefix_length,
        0,
        libc::RT_SCOPE_UNIVERSE,
    ];
    let header = [family_to_scope, LOOPBACK_INDEX.to_ne_bytes()].concat();
    let address = attribute(libc::IFA_LOCAL, &OWN_ADDRESS.octets());
    netlink::message(libc::RTM_NEWADDR, libc::NLM_F_CREATE, &header, &[address])
}

/// `ip route add default dev lo table default`. Without a route, a connection would fail before any rule saw it. The main
/// table stays empty, so that no program takes this for a way out.
fn default_route() -> Vec<u8> {
    let family_to_service = [libc::AF_INET as u8, 0, 0, 0];
    let table_to_type = [
        libc::RT_TABLE_DEFAULT,
        libc::RTPROT_BOOT,
        libc::RT_SCOPE_LINK,
        libc::RTN_UNICAST,
    ];
    let flags = [0; 4];
    let header = [family_to_service, table_to_type, flags].concat();
    let interface = attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
    netlink::message(
        libc::RTM_NEWROUTE,
        libc::NLM_F_CREATE,
        &header,
        &[interface],
    )
}
