//! A profile's `network` option. A sandbox stores it as it is, so it holds only the names of secrets.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    num::NonZeroU16,
    path::PathBuf,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use url::Host;

use super::{SecretName, ServiceUrl};

/// The ports that a host pattern without a port allows.
pub const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {
    /// A pod keeps the network that its cluster gives it.
    pub cluster: bool,
    pub allow: Vec<HostPattern>,
    pub allow_private: Vec<HostPattern>,
    /// A connection to a host that is not allowed waits for approval, instead of being refused.
    pub ask: bool,
    /// If set, a host must also match one of these. It is not a key: a sandbox's spec stores it, and fills it in.
    #[serde(skip)]
    pub only: Option<Vec<HostPattern>>,
    pub routes: BTreeMap<String, Route>,
    /// Fixed addresses for names, used in place of DNS.
    pub hosts: BTreeMap<String, IpAddr>,
    pub upstream_proxy: Option<ServiceUrl>,
    /// A secret whose value is `USER:PASSWORD`.
    pub upstream_proxy_auth: Option<SecretName>,
    pub no_proxy: Vec<HostPattern>,
    pub ca_file: Option<PathBuf>,
}

impl NetworkSettings {
    pub fn listed_hosts(&self) -> impl Iterator<Item = &HostPattern> {
        self.allow.iter().chain(&self.allow_private)
    }

    pub fn remove_hosts(&mut self, hosts: &[HostPattern]) {
        let is_kept = |listed: &HostPattern| !hosts.iter().any(|host| host.names(listed));
        self.allow.retain(is_kept);
        self.allow_private.retain(is_kept);
    }

    /// The first pattern that allows a connection.
    pub fn pattern_for(&self, host: &str, port: u16) -> Option<&HostPattern> {
        if let Some(only) = &self.only
            && !only.iter().any(|pattern| pattern.admits(host, port))
        {
            return None;
        }
        self.listed_hosts()
            .find(|pattern| pattern.admits(host, port))
    }

    /// The ports on which `host` is allowed.
    pub fn ports_of(&self, host: &str) -> BTreeSet<u16> {
        let listed = self.listed_hosts().filter_map(|pattern| pattern.port);
        listed
            .chain(WEB_PORTS)
            .filter(|port| self.pattern_for(host, *port).is_some())
            .collect()
    }

    /// Whether a pattern without a wildcard allows `host`, on any port.
    pub fn lists_by_name(&self, host: &str) -> bool {
        self.listed_hosts()
            .any(|pattern| !pattern.subdomains && pattern.host == host)
    }
}

/// `network = "cluster"` is short for `network.cluster = true`.
pub(super) fn table_or_cluster<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Option<NetworkSettings>, D::Error> {
    let cluster = NetworkSettings {
        cluster: true,
        ..Default::default()
    };
    super::values::table_or_word(input, Some(("cluster", cluster)))
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub url: ServiceUrl,
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderSetting>,
    /// The environment variable that gets the route's address.
    pub env: Option<String>,
}

impl Route {
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.headers.values().filter_map(|header| match header {
            HeaderSetting::Secret { secret, .. } => Some(secret.as_str()),
            HeaderSetting::Text(_) => None,
        })
    }

    pub fn variable(&self, name: &str) -> String {
        match &self.env {
            Some(variable) => variable.clone(),
            None => format!(
                "SANDBOX_ROUTE_{}",
                name.to_uppercase().replace(['-', '.'], "_")
            ),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"a header is text, or { secret = "NAME", prefix = "Bearer " }"#
)]
pub enum HeaderSetting {
    Text(String),
    Secret {
        secret: String,
        #[serde(default)]
        prefix: String,
    },
}

/// `example.com`, `*.example.com` or `*`, or an address, each perhaps with `:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern {
    /// The host in the form that [`HostPattern::normalize`] gives. Empty for every host.
    pub host: String,
    /// The pattern matches the subdomains of `host`, and not `host` itself.
    pub subdomains: bool,
    pub port: Option<u16>,
}

impl HostPattern {
    /// The normal form of a host: lower case, punycode, no final dot, and an address in its usual form.
    pub fn normalize(host: &str) -> Option<String> {
        let host = Host::parse(host).ok()?.to_string();
        let host = host.strip_suffix('.').unwrap_or(&host);
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte);
        // With an empty label, a numeric address would pass for a name.
        let has_empty_label = host.split('.').any(str::is_empty);
        if host.len() > 253 || !host.bytes().all(is_allowed) || has_empty_label {
            return None;
        }
        Some(host.to_owned())
    }

    /// For allow lists: a pattern without a port matches only ports 80 and 443.
    pub fn admits(&self, host: &str, port: u16) -> bool {
        self.matches(host, port) && (self.port.is_some() || WEB_PORTS.contains(&port))
    }

    /// For removing hosts: whether `listed` is this pattern. One without a port names it with every port.
    pub fn names(&self, listed: &Self) -> bool {
        self.host == listed.host
            && self.subdomains == listed.subdomains
            && (self.port.is_none() || self.port == listed.port)
    }

    /// For rules: a pattern without a port matches every port.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        if self.port.is_some_and(|required| required != port) {
            return false;
        }
        if !self.subdomains {
            return self.host == host;
        }
        self.host.is_empty()
            || host
                .strip_suffix(&self.host)
                .is_some_and(|subdomain| subdomain.ends_with('.'))
    }
}

impl FromStr for HostPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "a host is written as example.com, *.example.com or example.com:8080, with no scheme and no path";
        let mut host = text;
        let mut port = None;
        // The colons of an IPv6 address are inside its brackets.
        if !text.ends_with(']')
            && let Some((before, after)) = text.rsplit_once(':')
        {
            host = before;
            port = Some(after.parse::<NonZeroU16>().map_err(|_| FORM)?.get());
        }
        if host == "*" {
            return Ok(Self {
                host: String::new(),
                subdomains: true,
                port,
            });
        }
        let parent = host.strip_prefix("*.").or(host.strip_prefix('.'));
        Ok(Self {
            host: Self::normalize(parent.unwrap_or(host)).ok_or(FORM)?,
            subdomains: parent.is_some(),
            port,
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = match (self.subdomains, self.host.is_empty()) {
            (true, true) => "*",
            (true, false) => "*.",
            (false, _) => "",
        };
        write!(out, "{prefix}{}", self.host)?;
        if let Some(port) = self.port {
            write!(out, ":{port}")?;
        }
        Ok(())
    }
}

impl TryFrom<String> for HostPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        text.parse()
    }
}

impl From<HostPattern> for String {
    fn from(pattern: HostPattern) -> Self {
        pattern.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_its_host_in_any_spelling_and_no_neighbour() {
        for (pattern, host, port, expected) in [
            ("Example.com", "EXAMPLE.com.", 443, true),
            ("example.com", "example.com", 8080, false),
            ("example.com:8080", "example.com", 443, false),
            ("example.com", "a.example.com", 80, false),
            ("*.example.com", "a.b.example.com", 80, true),
            (".example.com", "a.example.com", 80, true),
            ("*.example.com", "example.com", 80, false),
            ("*.example.com", "badexample.com", 80, false),
            ("bücher.example", "xn--bcher-kva.example", 80, true),
            ("192.0.2.1:81", "0xc0.0.513", 81, true),
            ("[2001:db8::1]", "[2001:DB8:0::1]", 443, true),
            ("*", "example.org", 22, false),
        ] {
            let pattern: HostPattern = pattern.parse().unwrap();
            assert_eq!(
                pattern.admits(&HostPattern::normalize(host).unwrap(), port),
                expected,
                "{pattern} {host}:{port}"
            );
            assert_eq!(pattern.to_string().parse(), Ok(pattern));
        }
        for wrong in [
            "",
            "https://example.com",
            "example.com/a",
            "a*.example.com",
            "example.com:0",
            "a b",
            "a;b",
            "2130706433..",
        ] {
            assert!(wrong.parse::<HostPattern>().is_err(), "{wrong}");
        }
    }
}
