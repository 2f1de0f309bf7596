//! Answers a sandbox's DNS lookups from its settings alone. No lookup leaves the controller.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use sandboxctl_config::{HostPattern, WEB_PORTS};
use sandboxctl_host::{lock, net::HOST_LOOPBACK_NAME};
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{AnswerRequest, Lookup},
};

use super::{Endpoint, Gateway, link::Link};

const REPEAT_WINDOW: Duration = Duration::from_millis(100);

impl Gateway {
    pub(super) async fn serve_lookup(
        &self,
        link: &Link,
        id: u64,
        lookup: Lookup,
        redirected: bool,
    ) {
        let mut answer = AnswerRequest {
            id,
            ..Default::default()
        };
        if let Some(name) = HostPattern::normalize(&lookup.name) {
            let resolved = match lookup.taken_port {
                Some(port) => Err(port_taken(&name, port)),
                None => self.resolve(link, &name, redirected).await,
            };
            match resolved {
                Ok(ports) => {
                    answer.resolved = true;
                    answer.ports = ports.into_iter().map(u32::from).collect();
                }
                Err(failure) => self.refuse_lookup(name, failure),
            }
        }
        link.answer(answer).await;
    }

    fn refuse_lookup(&self, name: String, failure: Failure) {
        // A resolver asks for the IPv4 and the IPv6 address at once, and one entry stands for both.
        let now = Instant::now();
        let previous = lock(&self.last_refused_lookup).replace((name.clone(), now));
        let is_repeat =
            previous.is_some_and(|(last, time)| last == name && now - time < REPEAT_WINDOW);
        if !is_repeat {
            // A refusal stands even if it cannot be recorded.
            let _ = self.record_refusal("lookup", &name, &failure);
        }
        // The port is not known yet, and the most likely ones need no mention.
        let endpoint = Endpoint {
            host: name,
            port: WEB_PORTS[0],
        };
        self.note_refusal(failure, Some(endpoint));
    }

    /// Returns the ports that a daemon without the redirect must listen on for `name`.
    async fn resolve(&self, link: &Link, name: &str, redirected: bool) -> Result<BTreeSet<u16>> {
        let settings = self.settings();
        let peer = self.find_peer(&settings, name);
        let mut ports = settings.ports_of(name);
        if self.asks_about(name) {
            // The approval needs the port, and a resolver would not wait for it. So the connection asks.
            ports.extend(WEB_PORTS);
        }
        if peer.is_none() && ports.is_empty() {
            return Err(self.unlisted_name_error(name));
        }
        if redirected || link.redirect().await {
            return Ok(BTreeSet::new());
        }
        match peer {
            Some(peer) => Box::pin(peer.ports_open_to_group()).await,
            None => Ok(ports),
        }
    }

    fn unlisted_name_error(&self, name: &str) -> Failure {
        let mut failure = self.unlisted_error(&HostPattern {
            host: name.into(),
            subdomains: false,
            port: None,
        });
        if self.settings().only.is_some() {
            return failure;
        }
        if name == HOST_LOOPBACK_NAME {
            return failure.hint(self.private_hint(name, "PORT"));
        }
        if let Some(hint) = &mut failure.hint {
            hint.push_str(". Add :PORT for a port other than 80 and 443");
        }
        failure
    }
}

fn port_taken(name: &str, port: u32) -> Failure {
    Reason::Unavailable
        .because(format!(
            "{name} cannot be reached while a server in this sandbox listens on port {port} on all addresses"
        ))
        .hint("bind that server to 127.0.0.1 or to another port, or connect through $http_proxy")
}
