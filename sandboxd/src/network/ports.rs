//! Connects the controller to the servers that run in the sandbox.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufRead, BufReader},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    network::{HOSTNAME_ADDRESS, OWN_ADDRESS},
};
use tokio::net::{TcpSocket, TcpStream};

/// Connects to a port on loopback. A server that listens on `localhost` may have bound IPv4 or IPv6.
pub(super) async fn dial_loopback(port: u32) -> Result<TcpStream> {
    let port = parse_port(port)?;
    let addresses = [
        SocketAddr::from((Ipv4Addr::LOCALHOST, port)),
        SocketAddr::from((Ipv6Addr::LOCALHOST, port)),
        SocketAddr::from((HOSTNAME_ADDRESS, port)),
    ];
    let stream = TcpStream::connect(&addresses[..]).await;
    stream.map_err(|_| nothing_listens(port))
}

/// Connects as another sandbox would over a network, so neither end is 127.0.0.1.
///
/// That keeps a peer from every server that is only for the sandbox itself, which includes all of the daemon's listeners.
/// Nor does a server mistake the peer for a trusted local client.
pub(super) async fn dial_as_peer(port: u32, is_redirected: bool) -> Result<TcpStream> {
    let port = parse_port(port)?;
    let addresses: &[_] = if is_redirected {
        &[OWN_ADDRESS, HOSTNAME_ADDRESS]
    } else {
        &[HOSTNAME_ADDRESS]
    };
    for &address in addresses {
        if let Ok(stream) = dial_from(addresses[0], (address, port).into()).await {
            return Ok(stream);
        }
    }
    Err(nothing_listens(port))
}

async fn dial_from(source: Ipv4Addr, destination: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    // A server may be about to bind the port that this socket is given.
    socket.set_reuseaddr(true)?;
    socket.bind((source, 0).into())?;
    let stream = socket.connect(destination).await?;
    // A socket that is given the very port that it dials connects to itself.
    if stream.local_addr()? == destination {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

fn parse_port(port: u32) -> Result<u16> {
    u16::try_from(port).map_err(|_| Reason::InvalidInput.because(format!("{port} is not a port")))
}

fn nothing_listens(port: u16) -> Failure {
    Reason::Unavailable.because(format!("nothing listens on port {port} in the sandbox"))
}

/// The ports on which [`dial_as_peer`] would find a server.
pub(super) fn open_to_peers() -> BTreeSet<u32> {
    const LISTENING: &str = "0A";
    let in_table_form = |address: Ipv4Addr| format!("{:08X}", u32::from_ne_bytes(address.octets()));
    let named = [HOSTNAME_ADDRESS, OWN_ADDRESS].map(in_table_form);
    let mut ports = BTreeSet::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let Ok(table) = File::open(table) else {
            continue;
        };
        for line in BufReader::new(table).lines().map_while(Result::ok).skip(1) {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, local, _, LISTENING, ..] = fields[..] else {
                continue;
            };
            let Some((address, port)) = local.split_once(':') else {
                continue;
            };
            let is_every_address = address.bytes().all(|digit| digit == b'0');
            if is_every_address || named.iter().any(|own| address.ends_with(own)) {
                ports.extend(u32::from_str_radix(port, 16));
            }
        }
    }
    ports
}
