//! The fixed addresses inside a sandbox, which the controller and the daemon share.

use std::net::Ipv4Addr;

/// The daemon's DNS responder.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
pub const DNS_PORT: u16 = 53;

/// The address of a sandbox that has the redirect. glibc takes a machine with only 127.0.0.1 to have no IPv4.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// What a chosen host name means in the sandbox's own `/etc/hosts`. Unlike 127.0.0.1, the sandbox's group can reach it.
pub const HOSTNAME_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// The value of `net.ipv4.tcp_syn_retries` with which a connection outlasts an approval's timeout of an hour.
pub const SYN_RETRIES: &str = "40";

/// The most ports of a member of its group that a sandbox without the redirect listens on.
pub const MAX_PEER_PORTS: usize = 64;
