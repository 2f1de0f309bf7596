//! What can be told about a sandbox without starting it.

use std::{path::Path, sync::atomic::Ordering};

use sandboxctl_host::principal::{DEFAULT_TEAM, Principal, Role};
use sandboxd_proto::controller;

use crate::{
    Sandbox, Spec,
    backend::{Location, MachineStatus},
    labels,
};

impl Sandbox {
    pub(crate) fn is_visible_to(&self, principal: &Principal) -> bool {
        // A directory of the host is a team's to use only if the operator has named that team.
        let is_for_host_owner = self.spec.machine.mount.is_some() && self.team() == DEFAULT_TEAM;
        // Whoever can use the sandbox of a build can change the image.
        let is_for_operator = self.spec.machine.bare;
        self.state().is_listed()
            && (!is_for_operator || principal.role == Role::Operator)
            && principal.sees(self.team(), &self.id)
            && (!is_for_host_owner || principal.owns_host || principal.sandbox.is_some())
    }

    /// Whether a request with this idempotency key created the sandbox.
    pub fn has_key(&self, key: Option<&str>) -> bool {
        self.idempotency_key
            .as_ref()
            .is_some_and(|own| Some(&*own.text) == key)
    }

    /// `label` is NAME=VALUE, or NAME for any value.
    pub fn has_label(&self, label: &str) -> bool {
        labels::matches(&self.labels, label)
    }

    pub async fn describe(&self) -> controller::Sandbox {
        self.stop_if_limits_lapsed().await;
        let spec = self.current_spec();
        let status = self.observe().await;
        let life = self.life();
        let machine = &spec.machine;
        let permissions = self.policy().permissions.clone();
        let has_files = spec.has_files();
        let transport = if status.relayed { "relay" } else { "socket" };
        let Location {
            container,
            pod,
            claim,
            address,
        } = self.backend().location(&self.context);
        controller::Sandbox {
            id: self.id.clone(),
            name: self.name.clone(),
            backend: machine.backend.name().into(),
            state: self.state_name(&status).into(),
            team: self.team().into(),
            labels: self.labels.clone(),
            expires_ms: life.deadline(),
            idle_ms: life.idle_ms,
            lease_ms: life.lease_ms,
            lease_ended: self.lease_has_ended(),
            deletion_ms: life.deletion_time(),
            profile: spec.profile.clone(),
            mode: permissions.mode.to_string(),
            allow_hosts: spec.network.allow.iter().map(ToString::to_string).collect(),
            only_hosts: spec
                .only_hosts
                .as_ref()
                .map(|hosts| controller::HostRestriction {
                    hosts: hosts.iter().map(ToString::to_string).collect(),
                }),
            allow_private: spec
                .network
                .allow_private
                .iter()
                .map(ToString::to_string)
                .collect(),
            group: spec.group.clone(),
            copied_from: spec.copied_from.clone(),
            checkpoints: self.checkpoint_calls(),
            hostname: machine.hostname.clone(),
            redirected: self
                .connected()
                .map(|_| self.gateway.is_redirected.load(Ordering::Relaxed)),
            allow: permissions.allow,
            ask: permissions.ask,
            deny: permissions.deny,
            created_ms: self.created_ms,
            image: self.image(),
            workspace: has_files.then(|| path_text(&machine.workspace)),
            working_directory: has_files.then(|| path_text(&machine.working_directory)),
            mount: machine.mount.as_ref().map(|mount| path_text(&mount.path)),
            withheld: self
                .withheld_paths()
                .iter()
                .map(|path| path_text(path))
                .collect(),
            user: machine.user.clone(),
            memory: machine.memory,
            cpus: machine.cpus,
            pids: machine.pids,
            disk: machine.disk,
            container,
            pod,
            claim,
            transport: has_files.then(|| transport.into()),
            daemon_pid: status.daemon_pid,
            language_servers: language_support(&spec),
            user_mode: self
                .backend()
                .stored_settings()
                .user_mode
                .map(str::to_owned),
            storage_warning: self.backend().storage_warning(),
            address,
            cpu_time_ms: None,
            peak_memory_bytes: None,
            disk_used_bytes: None,
        }
    }

    /// Like [`Self::describe`], with the resource usage. This may walk all the sandbox's files.
    pub async fn describe_with_usage(&self) -> controller::Sandbox {
        let description = self.describe().await;
        // A backend that has just failed to answer would only make the caller wait again.
        if description.state == "unknown" {
            return description;
        }
        let usage = self.resource_usage().await;
        controller::Sandbox {
            cpu_time_ms: usage.cpu_time_ms(),
            peak_memory_bytes: usage.peak_memory,
            disk_used_bytes: self.measure_disk_usage().await,
            ..description
        }
    }

    /// The state as the API names it.
    fn state_name(&self, status: &MachineStatus) -> &'static str {
        if self.is_being_removed() {
            return "removing";
        }
        if status.lost {
            return "lost";
        }
        if self.is_suspended_in_place() {
            return "stopped";
        }
        if self.life().paused && !self.lease_has_ended() {
            return "paused";
        }
        match status.running {
            Some(true) => "running",
            Some(false) => "stopped",
            None => "unknown",
        }
    }
}

fn language_support(spec: &Spec) -> Vec<controller::LanguageSupport> {
    let mut support = Vec::new();
    for server in spec.language_servers(false) {
        support.push(controller::LanguageSupport {
            name: server.name,
            extensions: server.extensions.into_keys().collect(),
        });
    }
    support
}

fn path_text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
