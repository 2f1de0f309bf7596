//! Groups. A team's sandboxes in one group reach each other's ports by host name, through their gateways.
//!
//! A group is only a name in the specs of its members, so it needs no cleanup.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use sandboxctl_config::HostPattern;
use sandboxctl_host::lock;
use sandboxd_proto::{
    Failure, Reason, Result,
    daemon::{ListPortsRequest, carry_request::Step},
    network::MAX_PEER_PORTS,
    pipe::Pipe,
};

use crate::{Daemon, Sandbox, Sandboxes, Spec, sandboxes::SandboxMap, with_daemon_timeout};

const MAX_HOSTNAME_BYTES: usize = 63;
const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// A host name has no dot, so it can never pass for a public host.
pub(crate) fn validate_hostname(name: &str) -> Result<()> {
    if is_valid_hostname(name) {
        return Ok(());
    }
    Err(Reason::InvalidInput
        .because(format!("{name:?} cannot be a sandbox's host name"))
        .hint("use up to 63 lowercase letters, digits, - and _, with no dot. It cannot be a number or localhost"))
}

fn is_valid_hostname(name: &str) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    name.len() <= MAX_HOSTNAME_BYTES
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && !name.contains(['.', ':'])
        && name != "localhost"
        // This also refuses capitals, and numbers that programs read as an address.
        && HostPattern::normalize(name).as_deref() == Some(name)
}

impl Spec {
    /// Gives a member of a group its sandbox's name as its host name, unless it has one.
    pub(crate) fn name_in_group(&mut self, id: &str, name: Option<&str>) {
        if self.group.is_none() || self.machine.hostname.is_some() {
            return;
        }
        self.machine.hostname = match name {
            Some(name) if is_valid_hostname(name) => Some(name.to_owned()),
            // An ID alone may be a number.
            _ => Some(format!("sandbox-{id}")),
        };
    }
}

/// Refuses a new sandbox whose host name is taken in its group, or if a host name there would equal an allowed host.
pub(crate) fn check_hostnames(all: &SandboxMap, team: &str, spec: &Spec) -> Result<()> {
    let Some(hostname) = &spec.machine.hostname else {
        return Ok(());
    };
    if spec.network.lists_by_name(hostname) {
        return Err(shadow_error(hostname));
    }
    let Some(group) = &spec.group else {
        return Ok(());
    };
    for member in members(all, team, group) {
        let taken = member.context.hostname();
        if taken == hostname {
            return Err(Reason::AlreadyExists
                .because(format!(
                    "the sandbox {} has the host name {hostname} in the group {group}",
                    member.name
                ))
                .hint("choose another name or --hostname"));
        }
        if member.gateway.settings().lists_by_name(hostname) {
            return Err(shadow_error(hostname));
        }
        if spec.network.lists_by_name(taken) {
            return Err(shadow_error(taken));
        }
    }
    Ok(())
}

pub(crate) fn shadow_error(name: &str) -> Failure {
    Reason::InvalidInput
        .because(format!(
            "{name} cannot be both a sandbox's host name and an allowed host"
        ))
        .hint("choose another --hostname, or allow the host by its full name")
}

fn members<'a>(
    all: &'a SandboxMap,
    team: &'a str,
    group: &'a str,
) -> impl Iterator<Item = &'a Arc<Sandbox>> {
    all.values()
        .filter(move |other| other.spec.group.as_deref() == Some(group) && other.team() == team)
}

impl Sandboxes {
    pub(crate) fn find_in_group(
        &self,
        team: &str,
        group: &str,
        hostname: &str,
    ) -> Option<Arc<Sandbox>> {
        let all = lock(&self.all);
        let member =
            members(&all, team, group).find(|other| other.context.hostname() == hostname)?;
        (member.state().is_listed() && !member.is_being_removed()).then(|| member.clone())
    }
}

impl Sandbox {
    /// Connects a member of this sandbox's group to `port`.
    pub(crate) async fn accept_from_group(self: &Arc<Self>, port: u16) -> Result<Pipe> {
        let hint = "a server must listen on 0.0.0.0, and not only on localhost";
        self.accept(port, Step::PeerPort(port.into()), hint).await
    }

    /// Connects this sandbox to its own `port`, for a program that has asked the proxy for localhost.
    pub(crate) async fn accept_from_itself(self: &Arc<Self>, port: u16) -> Result<Pipe> {
        let hint = "in a sandbox, localhost is the sandbox itself";
        self.accept(port, Step::Port(port.into()), hint).await
    }

    async fn accept(self: &Arc<Self>, port: u16, target: Step, hint: &str) -> Result<Pipe> {
        let hostname = self.context.hostname();
        let Ok(slot) = self
            .gateway
            .limits
            .incoming_slots
            .clone()
            .try_acquire_owned()
        else {
            return Err(Reason::LimitExceeded
                .because(format!(
                    "{hostname} has too many connections from its group"
                ))
                .hint("close some, and try again"));
        };
        let daemon = self.daemon_for_group().await?;
        let dial = daemon.open_tunnel(target, Some(slot));
        // The peer's own words are not passed on to another sandbox.
        with_daemon_timeout(PEER_TIMEOUT, dial).await?.map_err(|_| {
            Reason::Unavailable
                .because(format!("nothing listens on port {port} of {hostname}"))
                .hint(hint)
        })
    }

    pub(crate) async fn ports_open_to_group(self: &Arc<Self>) -> Result<BTreeSet<u16>> {
        let mut tunnels = self.daemon_for_group().await?.tunnel_control();
        let list = tunnels.list_ports(ListPortsRequest {});
        let Ok(listed) = with_daemon_timeout(PEER_TIMEOUT, list).await? else {
            let hostname = self.context.hostname();
            return Err(Reason::Unavailable.because(format!("{hostname} does not answer")));
        };
        let ports = listed.into_inner().ports.into_iter().take(MAX_PEER_PORTS);
        Ok(ports.flat_map(u16::try_from).collect())
    }

    /// A stopped sandbox has no servers, so a peer does not start it.
    ///
    /// The future is boxed because it is recursive: connecting to a daemon opens its gateway, which calls this.
    fn daemon_for_group(self: &Arc<Self>) -> BoxFuture<'_, Result<Daemon>> {
        Box::pin(async {
            let daemon = self.running_daemon().await.ok().flatten();
            daemon.ok_or_else(|| {
                Reason::Unavailable
                    .because(format!("{} is not running", self.context.hostname()))
                    .hint("start its server again")
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_name_is_one_label_that_no_program_reads_as_an_address() {
        for name in ["db", "my_db", "web-2", "3d"] {
            assert!(is_valid_hostname(name), "{name}");
        }
        let too_long = "a".repeat(64);
        for name in [
            "",
            "DB",
            "db.example.com",
            "db.",
            "localhost",
            "123",
            "0x7f",
            "999999999999",
            "-a",
            "a b",
            "a\n",
            "[::1]",
            "bücher",
            &too_long,
        ] {
            assert!(!is_valid_hostname(name), "{name}");
        }
    }
}
