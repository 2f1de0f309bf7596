//! What a sandbox owes to options and not to its profile, so that the profile can be reloaded underneath them.

use std::collections::BTreeMap;

use sandboxctl_config::{HostPattern, Mode, Origins, SandboxSettings, Size, parse_choice};
use sandboxctl_policy::Decision;
use sandboxd_proto::{
    Result,
    controller::{CreateRequest, Lifetimes},
};
use serde::{Deserialize, Serialize};

use crate::{Spec, fixed_settings::FixedSettings};

/// Part of the stored [`Spec`].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Provenance {
    pub(crate) overrides: Overrides,
    /// Absent for a sandbox from an earlier release, which recorded neither these settings nor its creation options.
    pub(crate) fixed: Option<FixedSettings>,
    /// Rises each time a reload changes the tools. A catalog built at another revision is out of date.
    pub tools_revision: u32,
}

/// The options of `create`, with what `update` and `approve --always` have added since.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Overrides {
    pub mode: Option<String>,
    pub allow_hosts: Vec<String>,
    pub allow_private: Vec<String>,
    /// Allowed for as long as the profile has no `network` table.
    default_hosts: Vec<String>,
    /// The hosts that `update` has removed, which stay so even if the profile lists them.
    pub removed_hosts: Vec<HostPattern>,
    pub allow_rules: Vec<String>,
    pub ask_rules: Vec<String>,
    pub deny_rules: Vec<String>,
    toolchains: Vec<String>,
    pub image: Option<String>,
    languages: Vec<String>,
    pub backend: Option<String>,
    read_only_root: bool,
    working_directory: Option<String>,
    user: Option<String>,
    env: BTreeMap<String, String>,
    memory: Option<u64>,
    cpus: Option<f64>,
    pids: Option<u64>,
    disk: Option<u64>,
    ttl_ms: Option<u64>,
    idle_ms: Option<u64>,
}

impl Overrides {
    pub(crate) fn from_request(request: &CreateRequest) -> Self {
        // No `..`, so that a reload cannot lose a new option silently.
        let CreateRequest {
            mode,
            allow_hosts,
            allow_private,
            default_hosts,
            image,
            languages,
            toolchains,
            backend,
            read_only_root,
            working_directory,
            user,
            env,
            memory,
            cpus,
            pids,
            disk,
            lifetimes,
            // These override no key of the profile, or the spec itself keeps them.
            profile: _,
            name: _,
            labels: _,
            group: _,
            only_hosts: _,
            hostname: _,
            memory_scope: _,
            if_absent: _,
            reload: _,
            idempotency_key: _,
            snapshot: _,
            ephemeral: _,
            provisional: _,
            host_env: _,
            pull: _,
            mount: _,
            share: _,
            repo: _,
            attach: _,
            trial: _,
        } = request.clone();
        let lifetimes = lifetimes.unwrap_or_default();
        Self {
            mode,
            allow_hosts,
            allow_private,
            default_hosts,
            removed_hosts: Vec::new(),
            allow_rules: Vec::new(),
            ask_rules: Vec::new(),
            deny_rules: Vec::new(),
            image,
            languages,
            toolchains,
            backend,
            read_only_root,
            working_directory,
            user,
            env,
            memory,
            cpus,
            pids,
            disk,
            ttl_ms: lifetimes.ttl_ms,
            idle_ms: lifetimes.idle_ms,
        }
    }

    /// The added rules of each kind.
    pub(crate) fn rules(&self) -> [(Decision, &[String]); 3] {
        [
            (Decision::Allow, &self.allow_rules),
            (Decision::Ask, &self.ask_rules),
            (Decision::Deny, &self.deny_rules),
        ]
    }

    /// Replaces keys of a profile's `sandbox` table, and returns whether there were any. Errors about such a key no
    /// longer point at the configuration.
    pub(crate) fn replace_sandbox_keys(
        &self,
        settings: &mut SandboxSettings,
        origins: &mut Origins,
    ) -> Result<bool> {
        let mut replaced = Vec::new();
        if let Some(name) = &self.backend {
            settings.backend = Some(parse_choice("backend", name)?);
            replaced.push("backend");
        } else if self.image.is_some() {
            settings.backend = Some(settings.backend_for_images());
            replaced.push("backend");
        }
        if self.image.is_some() {
            settings.image = self.image.clone();
            // The image brings its own programs.
            settings.host_paths.clear();
            settings.toolchains.clear();
            replaced.push("image");
        }
        for name in &self.toolchains {
            push_if_absent(&mut settings.toolchains, parse_choice("toolchain", name)?);
            replaced.push("toolchains");
        }
        if self.read_only_root {
            settings.read_only_root = true;
            replaced.push("read_only_root");
        }
        if self.working_directory.is_some() {
            settings.working_directory = self.working_directory.clone();
            replaced.push("working_directory");
        }
        if self.user.is_some() {
            settings.user = self.user.clone();
            replaced.push("user");
        }
        if let Some(bytes) = self.memory {
            settings.memory = Some(Size(bytes));
            replaced.push("memory");
        }
        if self.cpus.is_some() {
            settings.cpus = self.cpus;
            replaced.push("cpus");
        }
        if self.pids.is_some() {
            settings.pids = self.pids;
            replaced.push("pids");
        }
        if let Some(bytes) = self.disk {
            settings.disk = Some(Size(bytes));
            replaced.push("disk");
        }
        for key in &replaced {
            origins.forget(key);
        }
        Ok(!replaced.is_empty())
    }

    /// The request that lays these options over `profile`. No request can carry `removed_hosts` or rules.
    pub(crate) fn to_request(&self, profile: &str) -> CreateRequest {
        let Self {
            mode,
            allow_hosts,
            allow_private,
            default_hosts,
            removed_hosts: _,
            allow_rules: _,
            ask_rules: _,
            deny_rules: _,
            image,
            languages,
            toolchains,
            backend,
            read_only_root,
            working_directory,
            user,
            env,
            memory,
            cpus,
            pids,
            disk,
            ttl_ms,
            idle_ms,
        } = self.clone();
        CreateRequest {
            profile: Some(profile.into()),
            mode,
            allow_hosts,
            allow_private,
            default_hosts,
            image,
            languages,
            toolchains,
            backend,
            read_only_root,
            working_directory,
            user,
            env,
            memory,
            cpus,
            pids,
            disk,
            lifetimes: Some(Lifetimes {
                ttl_ms,
                idle_ms,
                lease_ms: None,
            }),
            ..Default::default()
        }
    }
}

/// An operator's changes to one sandbox. Each outlasts a reload.
impl Spec {
    pub fn override_mode(&mut self, mode: Mode) {
        self.permissions.mode = mode;
        self.provenance.overrides.mode = Some(mode.to_string());
    }

    pub(crate) fn add_allowed_hosts(&mut self, hosts: &[HostPattern]) {
        for host in hosts {
            push_if_absent(&mut self.network.allow, host.clone());
            push_if_absent(&mut self.provenance.overrides.allow_hosts, host.to_string());
        }
    }

    pub(crate) fn add_private_hosts(&mut self, hosts: &[HostPattern]) {
        for host in hosts {
            push_if_absent(&mut self.network.allow_private, host.clone());
            push_if_absent(
                &mut self.provenance.overrides.allow_private,
                host.to_string(),
            );
        }
    }

    pub(crate) fn remove_hosts(&mut self, hosts: &[HostPattern]) {
        let is_removed = |listed: HostPattern| hosts.iter().any(|host| host.names(&listed));
        let is_kept = |text: &String| !text.parse().is_ok_and(is_removed);
        let overrides = &mut self.provenance.overrides;
        overrides.allow_hosts.retain(is_kept);
        overrides.allow_private.retain(is_kept);
        overrides.default_hosts.retain(is_kept);
        for host in hosts {
            push_if_absent(&mut overrides.removed_hosts, host.clone());
        }
        self.network.remove_hosts(hosts);
    }

    pub fn add_rules(&mut self, decision: Decision, rules: &[String]) {
        let (current, added) = self.rule_lists(decision);
        for rule in rules {
            let rule = rule.trim().to_owned();
            // A rule that the profile has too is listed twice, so that removing this one leaves the profile's.
            if !added.contains(&rule) {
                current.push(rule.clone());
                added.push(rule);
            }
        }
    }

    /// Whether an update or an approval has added this rule.
    pub fn has_added_rule(&self, rule: &str) -> bool {
        let mut added = self
            .provenance
            .overrides
            .rules()
            .into_iter()
            .flat_map(|(_, rules)| rules);
        added.any(|added| added == rule.trim())
    }

    /// Removes a rule that an update or an approval has added.
    pub fn remove_added_rule(&mut self, rule: &str) {
        for decision in [Decision::Allow, Decision::Ask, Decision::Deny] {
            let (current, added) = self.rule_lists(decision);
            if let Some(index) = added.iter().position(|added| added == rule.trim()) {
                let rule = added.remove(index);
                if let Some(last) = current.iter().rposition(|current| *current == rule) {
                    current.remove(last);
                }
            }
        }
    }

    /// The rules that lead to `decision`, and those among them that were added to the profile's.
    fn rule_lists(&mut self, decision: Decision) -> (&mut Vec<String>, &mut Vec<String>) {
        let overrides = &mut self.provenance.overrides;
        match decision {
            Decision::Allow => (&mut self.permissions.allow, &mut overrides.allow_rules),
            Decision::Ask => (&mut self.permissions.ask, &mut overrides.ask_rules),
            Decision::Deny => (&mut self.permissions.deny, &mut overrides.deny_rules),
        }
    }
}

fn push_if_absent<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
