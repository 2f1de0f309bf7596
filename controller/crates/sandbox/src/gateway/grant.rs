//! What let a connection out, so that the connection can be closed when the settings no longer allow it.

use std::sync::Arc;

use sandboxctl_config::{HostPattern, NetworkSettings};
use serde_json::{Value, json};

#[derive(Clone)]
pub(super) struct Grant {
    /// The settings under which the connection was made.
    pub settings: Arc<NetworkSettings>,
    pub destination: Destination,
}

#[derive(Clone)]
pub(super) enum Destination {
    Host { name: String, port: u16 },
    Route(String),
}

impl Grant {
    pub(super) fn holds_under(&self, now: &NetworkSettings) -> bool {
        if transport(&self.settings) != transport(now) {
            return false;
        }
        match &self.destination {
            Destination::Route(name) => {
                json!(self.settings.routes.get(name)) == json!(now.routes.get(name))
            }
            Destination::Host { name, port } => {
                let mut closed = self
                    .settings
                    .allow_private
                    .iter()
                    .filter(|old| !now.allow_private.contains(old));
                listed_hosts(now).any(|pattern| pattern.admits(name, *port))
                    && !closed.any(|pattern| may_have_opened(pattern, name, *port))
            }
        }
    }
}

pub(super) fn listed_hosts(settings: &NetworkSettings) -> impl Iterator<Item = &HostPattern> {
    settings.allow.iter().chain(&settings.allow_private)
}

/// The settings that decide how a connection is made, as opposed to whether it may be.
pub(super) fn transport(settings: &NetworkSettings) -> Value {
    let NetworkSettings {
        cluster: _,
        allow: _,
        allow_private: _,
        routes: _,
        hosts,
        upstream_proxy,
        upstream_proxy_auth,
        no_proxy,
        ca_file,
    } = settings;
    json!([
        hosts,
        upstream_proxy,
        upstream_proxy_auth,
        no_proxy,
        ca_file
    ])
}

/// An address in `allow_private` also opens every name that resolves to it.
fn may_have_opened(private: &HostPattern, name: &str, port: u16) -> bool {
    let is_address = private
        .host
        .trim_matches(['[', ']'])
        .parse::<std::net::IpAddr>()
        .is_ok();
    private.admits(name, port) || is_address && private.admits(&private.host, port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_lasts_only_while_all_that_allowed_it_stands() {
        let parse = |text: &str| toml::from_str::<NetworkSettings>(text).unwrap();
        let named = "allow = ['db.example.com:81']";
        let opened = "allow = ['db.example.com:81']\nallow_private = ['10.0.0.5:81']";
        for (before, after, holds) in [
            (named, "allow = ['*.example.com:81', 'example.org']", true),
            (named, "allow = ['db.example.com']", false),
            (
                named,
                "allow = ['db.example.com:81']\nupstream_proxy = 'http://proxy.example.com'",
                false,
            ),
            (named, opened, true),
            (opened, named, false),
            ("allow_private = ['db.example.com:81']", named, false),
            (
                "allow = ['db.example.com:81']\nallow_private = ['10.0.0.5:82', 'other.example.com:81']",
                named,
                true,
            ),
        ] {
            let destination = Destination::Host {
                name: "db.example.com".into(),
                port: 81,
            };
            let grant = Grant {
                settings: Arc::new(parse(before)),
                destination,
            };
            assert_eq!(
                grant.holds_under(&parse(after)),
                holds,
                "{before} -> {after}"
            );
        }
    }
}
