//! A profile's `network` option. A sandbox stores it as it is, so it holds only the names of secrets.

use std::{collections::BTreeMap, fmt, net::IpAddr, path::PathBuf, str::FromStr};

use serde::{Deserialize, Serialize};
use url::Host;

use super::{SecretName, ServiceUrl};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {
    /// A pod keeps the network that its cluster gives it.
    pub cluster: bool,
    pub allow: Vec<HostPattern>,
    pub allow_private: Vec<HostPattern>,
    pub routes: BTreeMap<String, Route>,
    /// Names that are not looked up.
    pub hosts: BTreeMap<String, IpAddr>,
    pub upstream_proxy: Option<ServiceUrl>,
    /// Its value is `USER:PASSWORD`.
    pub upstream_proxy_auth: Option<SecretName>,
    pub no_proxy: Vec<HostPattern>,
    pub ca_file: Option<PathBuf>,
}

/// `network = "cluster"` is short for `network.cluster = true`.
pub(super) fn table_or_cluster<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Option<NetworkSettings>, D::Error> {
    super::values::table_or_word(
        input,
        Some((
            "cluster",
            NetworkSettings {
                cluster: true,
                ..Default::default()
            },
        )),
    )
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub url: ServiceUrl,
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderSetting>,
    /// The variable that gets its address.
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
        self.env.clone().unwrap_or_else(|| {
            format!(
                "SANDBOX_ROUTE_{}",
                name.to_uppercase().replace(['-', '.'], "_")
            )
        })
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
    /// As [`HostPattern::spelling`] gives it. Empty for every host.
    pub host: String,
    /// It stands for the names below `host`, and not for `host` itself.
    pub below: bool,
    pub port: Option<u16>,
}

impl HostPattern {
    /// The one spelling of a host: lower case, punycode, no final dot, and an address in its usual form.
    pub fn spelling(host: &str) -> Option<String> {
        let host = Host::parse(host).ok()?.to_string();
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte);
        // With an empty label, a number would pass for a name.
        Some(host.strip_suffix('.').unwrap_or(&host).to_owned()).filter(|host| {
            host.len() <= 253 && host.bytes().all(plain) && !host.split('.').any(str::is_empty)
        })
    }

    /// With no port named, it takes 80 and 443.
    pub fn admits(&self, host: &str, port: u16) -> bool {
        self.matches(host, port) && (self.port.is_some() || [80, 443].contains(&port))
    }

    /// With no port named, it takes any.
    pub fn matches(&self, host: &str, port: u16) -> bool {
        let is_below = || {
            self.host.is_empty()
                || host
                    .strip_suffix(&self.host)
                    .is_some_and(|start| start.ends_with('.'))
        };
        self.port.is_none_or(|own| own == port)
            && if self.below {
                is_below()
            } else {
                self.host == host
            }
    }
}

impl FromStr for HostPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        const FORM: &str = "a host is written as example.com, *.example.com or example.com:8080, with no scheme and no path";
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (
                host,
                Some(port.parse().ok().filter(|port| *port != 0).ok_or(FORM)?),
            ),
            None => (text, None),
        };
        let (below, name) = host
            .strip_prefix("*.")
            .or(host.strip_prefix('.'))
            .map_or((host == "*", host), |name| (true, name));
        Ok(Self {
            host: if host == "*" {
                String::new()
            } else {
                Self::spelling(name).ok_or(FORM)?
            },
            below,
            port,
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = match (self.below, self.host.is_empty()) {
            (true, true) => "*",
            (true, false) => "*.",
            (false, _) => "",
        };
        write!(
            out,
            "{start}{}{}",
            self.host,
            self.port.map(|port| format!(":{port}")).unwrap_or_default()
        )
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
                pattern.admits(&HostPattern::spelling(host).unwrap(), port),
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
