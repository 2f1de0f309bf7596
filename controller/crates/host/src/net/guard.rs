//! Decides which addresses may be connected to. This module does no I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use sandboxctl_config::HostPattern;
use sandboxd_proto::{Reason, Result};

/// The IPv4 ranges that are not public unicast, as a first address and a prefix length.
const RESERVED_V4: [([u8; 4], u32); 14] = [
    ([0, 0, 0, 0], 8),       // This network
    ([10, 0, 0, 0], 8),      // Private
    ([100, 64, 0, 0], 10),   // Carrier-grade NAT
    ([127, 0, 0, 0], 8),     // Loopback
    ([169, 254, 0, 0], 16),  // Link-local, with the clouds' metadata services
    ([172, 16, 0, 0], 12),   // Private
    ([192, 0, 0, 0], 24),    // Protocol assignments
    ([192, 0, 2, 0], 24),    // Documentation
    ([192, 88, 99, 0], 24),  // 6to4 relays
    ([192, 168, 0, 0], 16),  // Private
    ([198, 18, 0, 0], 15),   // Benchmarking
    ([198, 51, 100, 0], 24), // Documentation
    ([203, 0, 113, 0], 24),  // Documentation
    ([224, 0, 0, 0], 3),     // Multicast, reserved and broadcast
];

/// The name under which a sandbox reaches the loopback interface of the controller's machine.
pub const HOST_LOOPBACK_NAME: &str = "host.sandbox.internal";

/// Whether a host in its normal form always means the machine that connects to it.
pub fn is_loopback(host: &str) -> bool {
    match parse_ip(host).map(|address| address.to_canonical()) {
        Some(address) => address.is_loopback() || address.is_unspecified(),
        None => ["localhost", HOST_LOOPBACK_NAME].contains(&host) || host.ends_with(".localhost"),
    }
}

/// Allows public addresses, and the private ones that the operator has listed.
#[derive(Clone)]
pub struct Guard {
    /// The private hosts that are allowed. `None` allows every address.
    pub(super) allowed_private: Option<Vec<HostPattern>>,
    /// The profile key that lists them, for the hint in a refusal.
    setting: &'static str,
}

impl Guard {
    /// Allows every address. Use it only for a service whose address the operator configured.
    pub const TRUSTING: Self = Self {
        allowed_private: None,
        setting: "",
    };

    pub fn new(setting: &'static str, allowed_private: &[HostPattern]) -> Self {
        Self {
            allowed_private: Some(allowed_private.to_vec()),
            setting,
        }
    }

    /// Checks a host that needs no DNS lookup: an IP address, or a name that always means this machine. Any other name
    /// passes here, and its addresses are checked when it is resolved.
    pub fn check_name(&self, host: &str, port: u16) -> Result<()> {
        if let Some(address) = parse_ip(host) {
            return self.check_address(host, address, port);
        }
        if is_loopback(host) {
            return self.check_address(host, Ipv4Addr::LOCALHOST.into(), port);
        }
        Ok(())
    }

    /// Checks one address that `host` resolves to.
    pub(super) fn check_address(&self, host: &str, address: IpAddr, port: u16) -> Result<()> {
        if is_global(address) || self.allows_private(host, address, port) {
            return Ok(());
        }
        Err(Reason::BlockedAddress
            .because(format!("{host} is not a public address"))
            .hint(format!(
                "the operator can open it with {} = [\"{host}:{port}\"] in the profile",
                self.setting
            )))
    }

    /// Whether the operator has listed the host, by its name or by its address.
    fn allows_private(&self, host: &str, address: IpAddr, port: u16) -> bool {
        let Some(patterns) = &self.allowed_private else {
            return true;
        };
        patterns.iter().any(|pattern| {
            let names_address = parse_ip(&pattern.host) == Some(address);
            pattern.admits(host, port) || (names_address && pattern.admits(&pattern.host, port))
        })
    }

    pub(super) fn allows_everything(&self) -> bool {
        self.allowed_private.is_none()
    }
}

/// Parses a host that is an IP address, with or without the brackets of IPv6.
pub(super) fn parse_ip(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Whether `address` is a unicast address of the public internet.
fn is_global(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => is_global_v4(address),
        IpAddr::V6(address) => is_global_v6(address),
    }
}

fn is_global_v4(address: Ipv4Addr) -> bool {
    for (first, prefix_length) in RESERVED_V4 {
        let host_bits = 32 - prefix_length;
        if address.to_bits() >> host_bits == u32::from_be_bytes(first) >> host_bits {
            return false;
        }
    }
    true
}

fn is_global_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // IPv4-mapped, NAT64 and 6to4 addresses are judged by the IPv4 address inside them.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            is_global_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        // Protocol assignments such as Teredo, and documentation.
        [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
        // Global unicast is 2000::/3.
        [first, ..] => first >> 13 == 1,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_private_address_passes_and_an_opened_one_is_opened_alone() {
        let guard = Guard::new("allow_private", &["10.0.0.1:8080".parse().unwrap()]);
        let passes = |host: &str, port| {
            guard
                .check_name(&HostPattern::normalize(host).unwrap(), port)
                .is_ok()
        };
        for host in [
            "2130706433",
            "0x7f.1",
            "017700000001",
            "127.1",
            "0",
            "１２７.０.０.１",
            "%31%32%37.0.0.1",
            "[::ffff:7f00:1]",
            "LOCALHOST.",
            "a.localhost",
            "10.0.0.2",
        ] {
            assert!(!passes(host, 8080), "{host}");
        }
        assert!(passes("10.0.0.1", 8080) && passes("0xa000001", 8080) && !passes("10.0.0.1", 8081));
    }

    #[test]
    fn only_public_unicast_addresses_are_global() {
        for address in [
            "8.8.8.8",
            "172.32.0.1",
            "2606:4700::1",
            "::ffff:8.8.8.8",
            "64:ff9b::808:808",
            "2002:808:808::",
        ] {
            assert!(is_global(address.parse().unwrap()), "{address}");
        }
        let private = [
            "0.0.0.0",
            "10.1.1.1",
            "100.127.0.1",
            "127.0.0.2",
            "169.254.1.1",
            "172.31.0.1",
            "192.168.1.1",
            "255.255.255.255",
        ];
        for address in private.into_iter().chain([
            "::",
            "::1",
            "fe80::1",
            "fd00::1",
            "ff02::1",
            "::ffff:10.0.0.1",
            "64:ff9b::a00:1",
            "2002:a00:1::",
            "2001::1",
        ]) {
            assert!(!is_global(address.parse().unwrap()), "{address}");
        }
    }
}
