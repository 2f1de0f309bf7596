//! Which addresses may be connected to. It does no I/O.

use std::net::{IpAddr, Ipv4Addr};

use sandboxctl_config::HostPattern;
use sandboxd_proto::{Reason, Result};

/// Lets through public addresses, and the private ones that the operator opened.
#[derive(Clone)]
pub struct Guard {
    /// `None` for an address that the operator configured as a service, which is trusted.
    pub(super) opened: Option<Vec<HostPattern>>,
    /// The setting that opens more.
    setting: &'static str,
}

impl Guard {
    pub const TRUSTING: Self = Self {
        opened: None,
        setting: "",
    };

    pub fn new(setting: &'static str, opened: &[HostPattern]) -> Self {
        Self {
            opened: Some(opened.to_vec()),
            setting,
        }
    }

    /// Judges what needs no lookup: an address, or a name that always stands for this machine.
    pub fn check_name(&self, host: &str, port: u16) -> Result<()> {
        match address_of(host) {
            Some(address) => self.check(host, address, port),
            None if host == "localhost" || host.ends_with(".localhost") => {
                self.check(host, Ipv4Addr::LOCALHOST.into(), port)
            }
            None => Ok(()),
        }
    }

    /// Judges an address that `host` stands for.
    pub(super) fn check(&self, host: &str, address: IpAddr, port: u16) -> Result<()> {
        let opens = |pattern: &HostPattern| {
            pattern.admits(host, port)
                || (address_of(&pattern.host) == Some(address)
                    && pattern.admits(&pattern.host, port))
        };
        if is_global(address)
            || self
                .opened
                .as_ref()
                .is_none_or(|opened| opened.iter().any(opens))
        {
            return Ok(());
        }
        Err(Reason::BlockedAddress
            .because(format!("{host} is not a public address"))
            .hint(format!(
                "the operator can open it with {} = [\"{host}:{port}\"] in the profile",
                self.setting
            )))
    }
}

pub(super) fn address_of(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

/// Whether it is a unicast address of the public internet. An IPv4 address inside an IPv6 one is judged as itself.
fn is_global(address: IpAddr) -> bool {
    const SPECIAL: [([u8; 4], u32); 14] = [
        ([0, 0, 0, 0], 8),
        ([10, 0, 0, 0], 8),
        ([100, 64, 0, 0], 10),
        ([127, 0, 0, 0], 8),
        ([169, 254, 0, 0], 16),
        ([172, 16, 0, 0], 12),
        ([192, 0, 0, 0], 24),
        ([192, 0, 2, 0], 24),
        ([192, 88, 99, 0], 24),
        ([192, 168, 0, 0], 16),
        ([198, 18, 0, 0], 15),
        ([198, 51, 100, 0], 24),
        ([203, 0, 113, 0], 24),
        ([224, 0, 0, 0], 3),
    ];
    match address {
        IpAddr::V4(address) => SPECIAL.iter().all(|(start, bits)| {
            (address.to_bits() ^ u32::from_be_bytes(*start)) >> (32 - bits) != 0
        }),
        IpAddr::V6(address) => match address.segments() {
            // Mapped, NAT64 and 6to4.
            [0, 0, 0, 0, 0, 0xffff, high, low]
            | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
            | [0x2002, high, low, ..] => {
                is_global(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
            }
            // Protocol assignments such as Teredo, and documentation.
            [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => first >> 13 == 1,
        },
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
                .check_name(&HostPattern::spelling(host).unwrap(), port)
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
