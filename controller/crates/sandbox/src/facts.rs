//! What can be told of a sandbox without starting it.

use std::path::PathBuf;

use sandboxctl_config as config;
use sandboxctl_host::principal::{DEFAULT_TEAM, Principal};
use sandboxd_proto::controller;

use super::{Backend, Sandbox, attached, docker, kubernetes, local};

/// What a backend can tell without the daemon.
#[derive(Default)]
pub(super) struct Observed {
    /// Absent if the backend does not answer.
    pub running: Option<bool>,
    pub daemon_pid: Option<u32>,
    pub relayed: bool,
    /// Its container or its pod is gone, with all its files.
    pub lost: bool,
}

impl Sandbox {
    /// A folder of the host is a team's to use only if the operator has named that team.
    pub(super) fn is_seen_by(&self, principal: &Principal) -> bool {
        let is_owners = self.spec.mount.is_some() && self.team() == DEFAULT_TEAM;
        self.is_ready()
            && principal.sees(self.team(), &self.id)
            && (!is_owners || principal.owns_host || principal.sandbox.is_some())
    }

    /// Whether a request with this key made it.
    pub fn has_key(&self, key: Option<&str>) -> bool {
        self.key.as_ref().is_some_and(|own| Some(&*own.text) == key)
    }

    /// `label` is NAME=VALUE, or NAME for any value.
    pub fn has_label(&self, label: &str) -> bool {
        match label.split_once('=') {
            Some((name, value)) => self.labels.get(name).is_some_and(|own| own == value),
            None => self.labels.contains_key(label),
        }
    }

    pub(super) async fn observe(&self) -> Observed {
        match &self.spec.backend {
            Backend::None => Observed {
                running: Some(true),
                ..Observed::default()
            },
            Backend::Local(_) => local::observe(self),
            Backend::Attached { address } => attached::observe(self, address).await,
            Backend::Docker(container) => docker::observe(self, container).await,
            Backend::Kubernetes(pod) => kubernetes::observe(self, pod).await,
        }
    }

    pub async fn describe(&self) -> controller::Sandbox {
        let (spec, observed) = (&self.current_spec(), self.observe().await);
        let life = *self.life.borrow();
        let state = match observed.running {
            _ if self.removed.is_cancelled() => "removing",
            _ if observed.lost => "lost",
            _ if self.is_suspended_in_place() => "stopped",
            _ if life.paused && !self.lease_has_ended() => "paused",
            Some(true) => "running",
            Some(false) => "stopped",
            None => "unknown",
        };
        let (
            has_files,
            config::Permissions {
                mode,
                allow,
                ask,
                deny,
                ..
            },
        ) = (spec.has_files(), self.policy().permissions.clone());
        let shown =
            |path: &PathBuf| Some(path.to_string_lossy().into_owned()).filter(|_| has_files);
        let pod = if let Backend::Kubernetes(pod) = &spec.backend {
            Some(pod)
        } else {
            None
        };
        controller::Sandbox {
            id: self.id.clone(),
            name: self.name.clone(),
            backend: spec.backend.name().into(),
            state: state.into(),
            team: self.team().into(),
            labels: self.labels.clone(),
            expires_ms: life.deadline(),
            idle_ms: life.idle_ms,
            lease_ms: life.lease_ms,
            lease_ended: self.lease_has_ended(),
            deletion_ms: life.deletion_time(),
            profile: spec.profile.clone(),
            mode: mode.to_string(),
            allow_hosts: spec.network.allow.iter().map(ToString::to_string).collect(),
            allow,
            ask,
            deny,
            created_ms: self.created_ms,
            image: spec.image().map(str::to_owned),
            workspace: shown(&spec.workspace),
            working_directory: shown(&spec.working_directory),
            mount: spec.mount.as_ref().and_then(|mount| shown(&mount.path)),
            withheld: self
                .withheld()
                .keys()
                .map(|path| path.to_string_lossy().into_owned())
                .collect(),
            user: spec.user.clone(),
            memory: spec.memory,
            cpus: spec.cpus,
            pids: spec.pids,
            container: matches!(spec.backend, Backend::Docker(_))
                .then(|| docker::container_name(self)),
            pod: pod.map(|pod| format!("{}/{}", pod.cluster.namespace, kubernetes::pod_name(self))),
            claim: pod
                .and_then(|pod| pod.claim.as_ref())
                .map(|_| kubernetes::pod_name(self)),
            transport: has_files.then(|| if observed.relayed { "relay" } else { "socket" }.into()),
            daemon_pid: observed.daemon_pid,
            language_servers: spec
                .language_servers(false)
                .into_iter()
                .map(|server| controller::LanguageSupport {
                    name: server.name,
                    extensions: server.extensions.into_keys().collect(),
                })
                .collect(),
            address: if let Backend::Attached { address } = &spec.backend {
                Some(address.clone())
            } else {
                None
            },
        }
    }
}
