//! The checks of a merged request that need no backend and no I/O.

use std::{
    collections::BTreeSet,
    path::{Component, Path},
};

use sandboxctl_config::{BackendName, ForgeKind, RefusedKey};
use sandboxctl_host::principal::validate_name;
use sandboxd_proto::{Reason, Result};

use crate::{group::validate_hostname, request::SandboxRequest};

// Below these two the daemon itself would not run.
const MIN_MEMORY: u64 = 16 << 20;
const MIN_PIDS: u64 = 16;
/// A smaller limit is most likely a number without its unit.
const MIN_DISK: u64 = 1 << 20;
// These are the kernel's own bounds.
const MIN_CPUS: f64 = 0.01;
const MAX_PIDS: u64 = 1 << 22;
const MAX_MEMORY: u64 = i64::MAX as u64;
const MAX_CPUS: f64 = 4096.0;

impl SandboxRequest {
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_git()?;
        self.validate_limits()?;
        self.validate_environment()?;
        self.validate_backend_keys()?;
        self.validate_network()?;
        self.validate_group()?;
        self.validate_routes()
    }

    fn validate_group(&self) -> Result<()> {
        let hostname = &self.spec.machine.hostname;
        if let Some(hostname) = hostname {
            validate_hostname(hostname)?;
        }
        if let Some(group) = &self.spec.group {
            validate_name("group", group)?;
        }
        if self.machine.attachment.is_some() && (hostname.is_some() || self.spec.group.is_some()) {
            return Err(Reason::Setup
                .because("an attached daemon keeps its own host name and network")
                .hint("leave out --group and --hostname"));
        }
        let network = &self.spec.network;
        if network.cluster && self.spec.group.is_some() {
            return self.refuse(
                "network",
                "a pod on the cluster's network cannot join a group, because any pod can reach it",
                r#"remove network = "cluster", or leave out --group"#,
            );
        }
        Ok(())
    }

    fn refuse(&self, key: &str, problem: impl Into<String>, hint: impl Into<String>) -> Result<()> {
        Err(self.machine.refuse(key, problem, hint))
    }

    fn validate_git(&self) -> Result<()> {
        let Some(git) = &self.spec.tools.git else {
            return Ok(());
        };
        let name = &self.spec.profile;
        if self.backend.is_none() {
            return self.refuse(
                "git",
                format!("profile {name:?} turns on git, which needs a sandbox"),
                format!("remove `sandbox = false`, or remove the [profile.{name}.git] table"),
            );
        }
        if git.repos.is_empty() {
            return self.refuse(
                "git",
                "git needs `repos`, the repositories that it may reach",
                r#"add one, as in repos = ["OWNER/*"]"#,
            );
        }
        // Without `forge_url`, the credential would go to a public forge that it was not meant for.
        if git.forge_url.is_none() && (git.forge == ForgeKind::Gitea || git.api_url.is_some()) {
            return self.refuse(
                "git",
                "this forge needs `forge_url`",
                "add the address of its web pages",
            );
        }
        Ok(())
    }

    fn validate_limits(&self) -> Result<()> {
        let machine = &self.spec.machine;
        if let Some(memory) = machine.memory
            && !(MIN_MEMORY..=MAX_MEMORY).contains(&memory)
        {
            return self.refuse(
                "memory",
                "the memory limit is out of range",
                "give at least 16MiB, with its unit",
            );
        }
        if machine.disk.is_some_and(|disk| disk < MIN_DISK) {
            return self.refuse(
                "disk",
                "the disk limit is out of range",
                "give at least 1MiB, with its unit",
            );
        }
        if let Some(pids) = machine.pids
            && !(MIN_PIDS..=MAX_PIDS).contains(&pids)
        {
            return self.refuse(
                "pids",
                "the process limit is out of range",
                format!("give {MIN_PIDS} to {MAX_PIDS}"),
            );
        }
        if let Some(cpus) = machine.cpus
            && !(MIN_CPUS..=MAX_CPUS).contains(&cpus)
        {
            return self.refuse(
                "cpus",
                "the CPU limit is out of range",
                "give a number of cores, from 0.01",
            );
        }
        Ok(())
    }

    fn validate_environment(&self) -> Result<()> {
        let machine = &self.spec.machine;
        for (name, value) in &machine.env {
            if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
                return self.refuse(
                    "env",
                    format!("the variable {name:?} cannot be set"),
                    "a name holds no `=`, and nothing holds NUL",
                );
            }
        }
        if let Some(path) = self.machine.settings.env.get("PATH")
            && let Some(entry) = path
                .split(':')
                .find(|entry| entry.contains('$') && !["$PATH", "${PATH}"].contains(entry))
        {
            return self.refuse(
                "env",
                format!("PATH cannot have the entry {entry:?}, because only a whole entry $PATH is expanded"),
                "write the directory out, or set PATH in the profile's `init`",
            );
        }
        if let Some(directory) = &self.machine.settings.working_directory
            && Path::new(directory)
                .components()
                .any(|part| part == Component::ParentDir)
        {
            return self.refuse(
                "working_directory",
                "the working directory holds `..`",
                "write it without",
            );
        }
        if self.mount.is_some() && machine.user.is_some() {
            return self.refuse(
                "user",
                "with --mount, commands run as the directory's owner",
                "name no user, or use --copy",
            );
        }
        if self.mount.is_none() && !self.share.is_empty() {
            return self.refuse(
                "share",
                "there is no directory to share a file of",
                "add --mount or --copy",
            );
        }
        Ok(())
    }

    /// Refuses the settings that only other backends take.
    fn validate_backend_keys(&self) -> Result<()> {
        let backend = self.backend.unwrap_or(BackendName::DEFAULT);
        let machine = &self.machine;
        match backend.first_refused_key(&machine.settings, &self.spec.network, machine.pull) {
            Some(RefusedKey { key, problem }) => {
                self.refuse(key, problem, "remove it, or use that backend")
            }
            None => Ok(()),
        }
    }

    fn validate_network(&self) -> Result<()> {
        let network = &self.spec.network;
        let has_egress = !network.allow.is_empty() || network.ask || !network.routes.is_empty();
        if has_egress && self.backend.is_none() {
            return self.refuse(
                "network",
                "`allow`, `ask` and `routes` are for a sandbox, and this profile has none",
                "remove them, or `sandbox = false`",
            );
        }
        let private_for_web = self
            .spec
            .tools
            .web
            .iter()
            .flat_map(|web| &web.allow_private);
        if network
            .allow_private
            .iter()
            .chain(private_for_web)
            .any(|pattern| pattern.subdomains)
        {
            return self.refuse(
                "allow_private",
                "allow_private opens single addresses, and takes no `*`",
                "name each, as in 10.0.0.5:8080",
            );
        }
        if let Some(proxy) = &network.upstream_proxy
            && proxy.0.scheme() != "http"
        {
            return self.refuse(
                "upstream_proxy",
                "the upstream proxy must be spoken to in plain HTTP",
                "start its address with http://",
            );
        }
        if let Some(file) = &network.ca_file
            && file.is_relative()
        {
            return self.refuse(
                "ca_file",
                "ca_file is a relative path",
                "give the whole path",
            );
        }
        Ok(())
    }

    fn validate_routes(&self) -> Result<()> {
        let mut taken_variables =
            BTreeSet::from(["http_proxy", "https_proxy", "no_proxy"].map(str::to_owned));
        for (name, route) in &self.spec.network.routes {
            let variable = route.variable(name);
            let is_unique = taken_variables.insert(variable.to_lowercase());
            let has_valid_headers = route
                .headers
                .keys()
                .all(|header| http::HeaderName::try_from(header).is_ok());
            if !is_variable_name(&variable) || !is_unique || !has_valid_headers {
                let problem = format!(
                    "the route {name:?} has a variable or a header whose name is not valid, or shares its variable"
                );
                let hint =
                    "use letters, digits and `_` in `env`, and letters, digits and `-` in a header";
                return self.refuse("routes", problem, hint);
            }
        }
        Ok(())
    }
}

fn is_variable_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
