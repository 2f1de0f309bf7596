//! Records why a connection was allowed, so that the connection can be closed when the settings no longer allow it.

use std::sync::Arc;

use sandboxctl_config::{HostPattern, NetworkSettings};
use serde_json::{Value, json};

use super::Endpoint;

#[derive(Clone)]
pub(super) struct Grant {
    /// The settings under which the connection was made.
    pub settings: Arc<NetworkSettings>,
    pub destination: Destination,
}

#[derive(Clone)]
pub(super) enum Destination {
    Host(Endpoint),
    /// A host that is not listed, and that an operator has approved for this connection.
    Approved(Endpoint),
    /// A sandbox of the same group. No setting affects it.
    Peer,
    Route(String),
}

impl Grant {
    /// Like [`Self::is_valid_under`], for each change of the settings. Once an approved host is listed, its connection
    /// depends on that, and so ends if the host is removed again.
    pub(super) fn follow(&mut self, current: &NetworkSettings) -> bool {
        if let Destination::Approved(endpoint) = &self.destination
            && current.pattern_for(&endpoint.host, endpoint.port).is_some()
        {
            self.destination = Destination::Host(endpoint.clone());
        }
        self.is_valid_under(current)
    }

    /// Whether the `current` settings still allow the connection, and would make it in the same way.
    fn is_valid_under(&self, current: &NetworkSettings) -> bool {
        match &self.destination {
            Destination::Peer => true,
            _ if transport_settings(&self.settings) != transport_settings(current) => false,
            Destination::Route(name) => {
                json!(self.settings.routes.get(name)) == json!(current.routes.get(name))
            }
            Destination::Host(endpoint) => {
                current.pattern_for(&endpoint.host, endpoint.port).is_some()
                    && self.keeps_private_access(current, endpoint)
            }
            Destination::Approved(endpoint) => {
                current.ask && self.keeps_private_access(current, endpoint)
            }
        }
    }

    fn keeps_private_access(&self, current: &NetworkSettings, endpoint: &Endpoint) -> bool {
        for pattern in &self.settings.allow_private {
            let was_removed = !current.allow_private.contains(pattern);
            if was_removed && may_have_allowed(pattern, &endpoint.host, endpoint.port) {
                return false;
            }
        }
        true
    }
}

/// The settings that decide how a connection is made, as opposed to whether it may be.
pub(super) fn transport_settings(settings: &NetworkSettings) -> Value {
    let NetworkSettings {
        cluster: _,
        allow: _,
        allow_private: _,
        ask: _,
        only: _,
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

/// An address in `allow_private` also allows every name that resolves to it.
fn may_have_allowed(private: &HostPattern, name: &str, port: u16) -> bool {
    let is_address = private
        .host
        .trim_matches(['[', ']'])
        .parse::<std::net::IpAddr>()
        .is_ok();
    private.admits(name, port) || (is_address && private.admits(&private.host, port))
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
            let destination = Destination::Host(Endpoint {
                host: "db.example.com".into(),
                port: 81,
            });
            let grant = Grant {
                settings: Arc::new(parse(before)),
                destination,
            };
            assert_eq!(
                grant.is_valid_under(&parse(after)),
                holds,
                "{before} -> {after}"
            );
        }
    }
}
