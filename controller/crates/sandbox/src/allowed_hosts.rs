//! The hosts that options add to a sandbox's network, or remove from it.

use std::sync::Arc;

use sandboxctl_config::{HostPattern, NetworkSettings, Profile, WEB_PORTS};
use sandboxctl_host::{
    lock,
    net::{Guard, HOST_LOOPBACK_NAME, is_loopback},
    principal::{Principal, Role},
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{UpdateRequest, update_request::Restriction},
};

use crate::{Sandbox, Sandboxes, Spec, group};

pub fn parse_hosts(hosts: &[String]) -> Result<Vec<HostPattern>> {
    let mut patterns = Vec::new();
    for host in hosts {
        let invalid = |expected_form| {
            Reason::Setup
                .because(format!("{host:?} is not a host"))
                .hint(expected_form)
        };
        patterns.push(host.parse().map_err(invalid)?);
    }
    Ok(patterns)
}

/// The hosts of a request's `default_hosts` that are granted. A task can thus ask for a network, and never widens one that
/// the operator has set.
pub fn granted_default_hosts(
    principal: &Principal,
    profile: &Profile,
    hosts: &[String],
) -> Result<Vec<String>> {
    parse_hosts(hosts)?;
    if profile.network.is_some() || principal.role < Role::Operator {
        return Ok(Vec::new());
    }
    Ok(hosts.to_vec())
}

/// Refuses `only_hosts` for a sandbox whose connections need not pass through the controller.
pub(crate) fn check_restriction(has_own_network: bool) -> Result<()> {
    if !has_own_network {
        return Ok(());
    }
    Err(Reason::Setup
        .because("cannot restrict the hosts of a sandbox that has a network of its own")
        .hint(r#"use a profile without `network = "cluster"`, and no attached daemon"#))
}

impl Spec {
    /// The network settings that the gateway enforces.
    pub fn restricted_network(&self) -> NetworkSettings {
        let mut network = self.network.clone();
        network.only.clone_from(&self.only_hosts);
        network.ask &= network.only.is_none();
        network
    }
}

/// Refuses a loopback host, and a private address that is given with `--allow-host`. `network` must include the new hosts.
pub(crate) fn check_reachable(
    network: &NetworkSettings,
    allow: &[HostPattern],
    allow_private: &[HostPattern],
) -> Result<()> {
    for pattern in allow.iter().chain(allow_private) {
        if is_loopback(&pattern.host) && pattern.host != HOST_LOOPBACK_NAME {
            let of_host = HostPattern {
                host: HOST_LOOPBACK_NAME.into(),
                subdomains: false,
                port: pattern.port,
            };
            return Err(Reason::InvalidInput
                .because(format!("in a sandbox, {} is the sandbox itself", pattern.host))
                .hint(format!(
                    "to reach a server on this machine, use `--allow-private {of_host}`, and connect to that name"
                )));
        }
    }
    let guard = Guard::new("", &network.allow_private);
    for pattern in allow {
        let port = pattern.port.unwrap_or(WEB_PORTS[0]);
        if let Err(failure) = guard.check_name(&pattern.host, port) {
            return Err(Reason::InvalidInput
                .because(failure.message)
                .hint(format!("use `--allow-private {pattern}`")));
        }
    }
    Ok(())
}

/// A change to the hosts that a sandbox may reach.
pub struct HostChanges {
    allow: Vec<HostPattern>,
    allow_private: Vec<HostPattern>,
    remove: Vec<HostPattern>,
    restriction: Option<RestrictionChange>,
}

enum RestrictionChange {
    Set(Vec<HostPattern>),
    Lift,
}

impl HostChanges {
    /// Refuses a principal that may not make the changes.
    pub fn requested(principal: &Principal, request: &UpdateRequest) -> Result<Self> {
        if !request.allow_hosts.is_empty() {
            principal.require_role(Role::Operator, "allow hosts")?;
        }
        if !request.remove_hosts.is_empty() {
            principal.require_role(Role::Operator, "remove hosts")?;
        }
        if !request.allow_private.is_empty() {
            principal.require_host_owner("allow private hosts")?;
        }
        let restriction = match &request.restriction {
            Some(Restriction::OnlyHosts(only)) => {
                Some(RestrictionChange::Set(parse_hosts(&only.hosts)?))
            }
            Some(Restriction::LiftRestriction(true)) => Some(RestrictionChange::Lift),
            Some(Restriction::LiftRestriction(false)) | None => None,
        };
        Ok(Self {
            restriction,
            allow: parse_hosts(&request.allow_hosts)?,
            allow_private: parse_hosts(&request.allow_private)?,
            remove: parse_hosts(&request.remove_hosts)?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.allow.is_empty()
            && self.allow_private.is_empty()
            && self.remove.is_empty()
            && self.restriction.is_none()
    }

    fn summary(&self) -> String {
        let mut parts = Vec::new();
        for (verb, patterns) in [
            ("remove", &self.remove),
            ("allow", &self.allow),
            ("allow private", &self.allow_private),
        ] {
            if !patterns.is_empty() {
                parts.push(format!("{verb} {}", join(patterns)));
            }
        }
        match &self.restriction {
            Some(RestrictionChange::Set(hosts)) if hosts.is_empty() => {
                parts.push("restrict to no host".into())
            }
            Some(RestrictionChange::Set(hosts)) => {
                parts.push(format!("restrict to {}", join(hosts)))
            }
            Some(RestrictionChange::Lift) => parts.push("lift the restriction on hosts".into()),
            None => {}
        }
        parts.join("; ")
    }
}

impl Sandboxes {
    /// Makes all of the changes or none. Connections that are no longer allowed are closed.
    pub async fn change_hosts(
        &self,
        principal: &Principal,
        sandbox: &Arc<Sandbox>,
        changes: &HostChanges,
    ) -> Result<()> {
        if !sandbox.spec.has_files() {
            return Err(Reason::Setup
                .because(format!(
                    "{} runs no programs, so it has no network",
                    sandbox.name
                ))
                .hint("use a profile without `sandbox = false`"));
        }
        for pattern in changes.allow.iter().chain(&changes.allow_private) {
            if !pattern.subdomains && self.is_hostname_for(sandbox, &pattern.host) {
                return Err(group::shadow_error(&pattern.host));
            }
        }
        {
            let _updating = lock(&sandbox.locks.update);
            let mut spec = sandbox.current_spec();
            check_listed(&spec.network, &changes.remove)?;
            spec.remove_hosts(&changes.remove);
            check_gone(&spec.network, &changes.remove)?;
            spec.add_allowed_hosts(&changes.allow);
            spec.add_private_hosts(&changes.allow_private);
            check_reachable(&spec.network, &changes.allow, &changes.allow_private)?;
            match &changes.restriction {
                Some(RestrictionChange::Set(hosts)) => {
                    check_restriction(
                        spec.network.cluster || sandbox.capabilities().external_daemon,
                    )?;
                    spec.only_hosts = Some(hosts.clone());
                }
                Some(RestrictionChange::Lift) => spec.only_hosts = None,
                None => {}
            }
            self.apply_spec(principal, sandbox, &changes.summary(), spec)?;
        }
        sandbox.refresh_gateway().await
    }

    /// Allows a host whose connection was approved. The sandbox has its proxy already, so its daemon need not be told.
    pub fn allow_approved_host(
        &self,
        principal: &Principal,
        sandbox: &Sandbox,
        host: HostPattern,
    ) -> Result<()> {
        let summary = format!("always allow {host}");
        self.update(principal, sandbox, &summary, |spec| {
            spec.add_allowed_hosts(&[host])
        })
    }

    fn is_hostname_for(&self, sandbox: &Sandbox, name: &str) -> bool {
        match &sandbox.spec.group {
            Some(group) => self.find_in_group(sandbox.team(), group, name).is_some(),
            None => sandbox.context.hostname() == name,
        }
    }
}

fn check_listed(network: &NetworkSettings, removed: &[HostPattern]) -> Result<()> {
    for pattern in removed {
        if !network.listed_hosts().any(|listed| pattern.names(listed)) {
            check_gone(network, std::slice::from_ref(pattern))?;
            return Err(not_listed(network, pattern));
        }
    }
    Ok(())
}

/// Refuses a removal after which another pattern would still allow the host.
fn check_gone(network: &NetworkSettings, removed: &[HostPattern]) -> Result<()> {
    for pattern in removed {
        // For `*.example.com`, that text itself serves as a subdomain that only a wider pattern matches.
        let host = &HostPattern {
            port: None,
            ..pattern.clone()
        }
        .to_string();
        let ports = match pattern.port {
            Some(port) => [port].into(),
            None => network.ports_of(host),
        };
        if let Some(wider) = ports
            .iter()
            .find_map(|port| network.pattern_for(host, *port))
        {
            return Err(Reason::InvalidInput
                .because(format!("{wider} would still allow {pattern}"))
                .hint(format!(
                    "use `--remove-host '{wider}'`, and then allow the hosts that are still needed"
                )));
        }
    }
    Ok(())
}

fn not_listed(network: &NetworkSettings, pattern: &HostPattern) -> Failure {
    let listed: Vec<_> = network.listed_hosts().cloned().collect();
    let hint = if listed.is_empty() {
        "the sandbox has none".to_owned()
    } else {
        format!("the sandbox has {}", join(&listed))
    };
    Reason::NotFound
        .because(format!("{pattern} is not an allowed host"))
        .hint(hint)
}

fn join(patterns: &[HostPattern]) -> String {
    let names: Vec<_> = patterns.iter().map(ToString::to_string).collect();
    names.join(", ")
}
