//! Finds the user at the other end of a loopback TCP connection, in the kernel's tables of sockets.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    net::{IpAddr, SocketAddr},
};

const IPV4_TABLE: &str = "/proc/net/tcp";
/// Java and other dual-stack clients reach 127.0.0.1 from an IPv6 socket.
const IPV6_TABLE: &str = "/proc/net/tcp6";
/// A table is read in pieces, so a row can be missed while other sockets close.
const ATTEMPTS: usize = 3;

/// Fails on a machine where [`socket_owner`] cannot work.
pub(super) fn check_support() -> io::Result<()> {
    File::open(IPV4_TABLE)?;
    Ok(())
}

/// The ID of the user whose socket at `client` is connected to `server`. `None` if the client has closed that socket.
pub(super) fn socket_owner(client: SocketAddr, server: SocketAddr) -> io::Result<Option<u32>> {
    for _ in 0..ATTEMPTS {
        for path in [IPV4_TABLE, IPV6_TABLE] {
            let table = match File::open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                table => BufReader::new(table?),
            };
            for row in table.lines() {
                if let Some(owner) = owner_in_row(&row?, client, server) {
                    return Ok(Some(owner));
                }
            }
        }
    }
    Ok(None)
}

fn owner_in_row(row: &str, client: SocketAddr, server: SocketAddr) -> Option<u32> {
    let columns: Vec<&str> = row.split_ascii_whitespace().collect();
    let [_, local, remote, _, _, _, _, uid, _, inode, ..] = columns[..] else {
        return None;
    };
    // A socket that its process has closed has no inode, and is listed as root's whoever made it.
    if inode == "0" || parse_address(local)? != client || parse_address(remote)? != server {
        return None;
    }
    uid.parse().ok()
}

/// Parses `ADDRESS:PORT` in hex. The kernel prints the address as 32-bit words in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        let word = u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?;
        bytes.extend(word.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(bytes.as_slice()) {
        Ok(ipv4) => IpAddr::from(ipv4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes.as_slice()).ok()?).to_canonical(),
    };
    let port = u16::from_str_radix(port, 16).ok()?;
    Some(SocketAddr::new(address, port))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn an_open_socket_has_an_owner_and_a_closed_one_has_none() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let server = listener.local_addr().unwrap();
        let mut clients = vec![TcpStream::connect(server).unwrap()];
        // This fails on a machine without IPv6.
        if let Ok(client) =
            TcpStream::connect((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), server.port()))
        {
            clients.push(client);
        }
        for client in clients {
            let (_accepted, address) = listener.accept().unwrap();
            assert_eq!(
                socket_owner(address, server).unwrap(),
                Some(nix::unistd::geteuid().as_raw())
            );
            drop(client);
            assert_eq!(socket_owner(address, server).unwrap(), None);
        }
    }
}
