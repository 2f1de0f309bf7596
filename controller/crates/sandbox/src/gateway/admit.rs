//! Decides whether a sandbox may connect to a host, and makes the connection.

use std::{fmt, sync::Arc};

use sandboxctl_config::{HostPattern, NetworkSettings, WEB_PORTS};
use sandboxctl_host::net::{Guard, HOST_LOOPBACK_NAME, is_loopback};
use sandboxd_proto::{Failure, Reason, Result, pipe::Pipe};
use tokio::net::TcpStream;

use super::{
    Gateway,
    grant::{Destination, Grant},
    record::ConnectionRecord,
};
use crate::{InUse, Sandbox};

/// A host, in its normal form, and a port.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// The pattern that an operator would write to allow this endpoint.
    pub fn pattern(&self) -> HostPattern {
        HostPattern {
            host: self.host.clone(),
            subdomains: false,
            port: (!WEB_PORTS.contains(&self.port)).then_some(self.port),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}

/// A connection that may be made, and whose history entry is saved.
pub(super) struct Admission {
    pub record: ConnectionRecord,
    pub grant: Grant,
    /// The member of the sandbox's group that the host name belongs to. `None` for a host outside.
    pub peer: Option<Arc<Sandbox>>,
}

/// The far end of a connection.
pub(super) enum Server {
    Outside(TcpStream),
    /// An open connection keeps a peer from counting as idle.
    Peer(Pipe, InUse),
}

impl Gateway {
    /// Records the request as `summary`, and refuses it unless its host is allowed. Another host is not even resolved,
    /// because the DNS query itself could carry data out.
    pub(super) async fn admit(
        self: &Arc<Self>,
        endpoint: &Endpoint,
        summary: &str,
    ) -> Result<Admission> {
        let mut approval_id = None;
        let mut has_waited_for_rate = false;
        loop {
            let settings = self.settings();
            let peer = self.find_peer(&settings, &endpoint.host);
            let pattern = settings.pattern_for(&endpoint.host, endpoint.port);
            let (rule, destination) = match (&self.group, &peer, pattern, &approval_id) {
                (Some(group), Some(_), ..) => (format!("group {group}"), Destination::Peer),
                (_, _, Some(pattern), _) => (
                    format!("network {pattern}"),
                    Destination::Host(endpoint.clone()),
                ),
                (.., Some(id)) if settings.ask => (
                    format!("approval {id}"),
                    Destination::Approved(endpoint.clone()),
                ),
                _ => {
                    approval_id = self.ask_or_refuse(&settings, endpoint, summary).await?;
                    continue;
                }
            };
            if !has_waited_for_rate {
                self.limits.allowed.wait().await;
                has_waited_for_rate = true;
                // The settings may have changed meanwhile.
                continue;
            }
            return Ok(Admission {
                record: self.record("connect", summary, rule)?,
                grant: Grant {
                    settings,
                    destination,
                },
                peer,
            });
        }
    }

    /// Returns the ID of the approval, or `None` if the settings have changed so that none is needed.
    async fn ask_or_refuse(
        self: &Arc<Self>,
        settings: &NetworkSettings,
        endpoint: &Endpoint,
        summary: &str,
    ) -> Result<Option<String>> {
        // Neither `--allow-host` nor an approval would help with a private address, so that error comes first.
        let failure = match guard(settings).check_name(&endpoint.host, endpoint.port) {
            Err(failure) => failure,
            Ok(()) => match self.ask(endpoint) {
                Some(answer) => return answer.await,
                None => self.unlisted_error(&endpoint.pattern()),
            },
        };
        self.record_refusal("connect", summary, &failure)?;
        Err(failure)
    }

    /// A host that the settings allow by its name comes before a peer of that name.
    pub(super) fn find_peer(&self, settings: &NetworkSettings, host: &str) -> Option<Arc<Sandbox>> {
        let group = self.group.as_ref()?;
        if settings.lists_by_name(host) {
            return None;
        }
        let sandboxes = self.host.sandboxes.get()?.upgrade()?;
        sandboxes.find_in_group(&self.recorder.team, group, host)
    }

    pub(super) async fn connect(
        &self,
        endpoint: &Endpoint,
        admission: &mut Admission,
    ) -> Result<Server> {
        let connect = async {
            if let Some(peer) = &admission.peer {
                let pipe = peer.accept_from_group(endpoint.port).await?;
                return Ok(Server::Peer(pipe, InUse::new(peer.clone())));
            }
            let guard = guard(&admission.grant.settings);
            let net = self.net()?;
            let stream = net.connect(&endpoint.host, endpoint.port, &guard).await?;
            Ok(Server::Outside(stream))
        };
        let server = connect.await;
        admission.record.end_on_error(server)
    }

    pub(super) fn unlisted_error(&self, pattern: &HostPattern) -> Failure {
        let mut message = format!("{pattern} is not an allowed host");
        if let Some(group) = &self.group
            && !pattern.host.contains(['.', ':'])
        {
            message += &format!(", and no sandbox in the group {group} has that host name");
        }
        if self.settings().only.is_some() {
            return Reason::Denied
                .because(message)
                .hint("the sandbox's orchestrator has restricted its network with `only_hosts`");
        }
        let command = self.update_command("--allow-host", pattern);
        Reason::Denied
            .because(message)
            .hint(format!("the operator can allow it with {command}"))
    }

    /// How to reach `port` of a host that has a private address.
    pub(super) fn private_hint(&self, host: &str, port: impl fmt::Display) -> String {
        if is_loopback(host) && host != HOST_LOOPBACK_NAME {
            let pattern = format!("{HOST_LOOPBACK_NAME}:{port}");
            let command = self.update_command("--allow-private", &pattern);
            return format!("the operator can open the host's port as {pattern} with {command}");
        }
        let command = self.update_command("--allow-private", format_args!("{host}:{port}"));
        format!("the operator can open it with {command}")
    }

    fn update_command(&self, option: &str, value: impl fmt::Display) -> String {
        let sandbox = &self.recorder.sandbox;
        format!("`sandboxctl update {sandbox} {option} {value}`")
    }
}

pub(super) fn guard(settings: &NetworkSettings) -> Guard {
    Guard::new("network.allow_private", &settings.allow_private)
}
