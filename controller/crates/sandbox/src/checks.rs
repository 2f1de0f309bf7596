//! What makes a profile and its options a setup error, whatever the machine.

use std::path::{Component, Path};

use sandboxctl_config::{BackendName, Engine, ForgeKind};
use sandboxd_proto::Result;

use super::{Spec, wanted::SandboxRequest};

/// Below these the daemon itself would not run.
const MIN_MEMORY: u64 = 16 << 20;
const MIN_PIDS: u64 = 16;
/// The kernel's own bounds.
const MIN_CPUS: f64 = 0.01;
const MAX_PIDS: u64 = 1 << 22;

impl SandboxRequest {
    pub(super) fn check_lsp(&self) -> Result<()> {
        let Some(lsp) = &self.spec.lsp else {
            return Ok(());
        };
        let servers = lsp.servers(false);
        let (problem, hint) = match servers
            .iter()
            .find(|server| server.command.is_empty() || server.extensions.is_empty())
        {
            _ if self.backend.is_none() => (
                "lsp needs a sandbox, and this profile has none".to_owned(),
                "remove `sandbox = false`, or `lsp`",
            ),
            _ if servers.is_empty() => (
                "lsp names no language".into(),
                r#"add one, as in languages = ["python"]"#,
            ),
            Some(server) => (
                format!(
                    "the server {:?} lacks its command or its extensions",
                    server.name
                ),
                r#"give both, as in { command = ["clangd"], extensions = ["c", "h"] }"#,
            ),
            None => return Ok(()),
        };
        Err(self.refuse("lsp", problem, hint))
    }

    pub(super) fn check_network(&self) -> Result<()> {
        let Spec { network, web, .. } = &self.spec;
        if self.backend.is_none() && !(network.allow.is_empty() && network.routes.is_empty()) {
            return Err(self.refuse(
                "network",
                "`allow` and `routes` are for a sandbox, and this profile has none",
                "remove them, or `sandbox = false`",
            ));
        }
        if network
            .allow_private
            .iter()
            .chain(web.iter().flat_map(|web| &web.allow_private))
            .any(|pattern| pattern.below)
        {
            return Err(self.refuse(
                "allow_private",
                "allow_private opens single addresses, and takes no `*`",
                "name each, as in 10.0.0.5:8080",
            ));
        }
        if network
            .upstream_proxy
            .as_ref()
            .is_some_and(|proxy| proxy.0.scheme() != "http")
        {
            return Err(self.refuse(
                "upstream_proxy",
                "the upstream proxy must be spoken to in plain HTTP",
                "start its address with http://",
            ));
        }
        if network
            .ca_file
            .as_ref()
            .is_some_and(|file| file.is_relative())
        {
            return Err(self.refuse(
                "ca_file",
                "ca_file is a relative path",
                "give the whole path",
            ));
        }
        let mut variables = std::collections::BTreeSet::from(
            ["http_proxy", "https_proxy", "no_proxy"].map(str::to_owned),
        );
        for (name, route) in &network.routes {
            let variable = route.variable(name);
            let is_name = !variable.is_empty()
                && variable
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_name
                || !variables.insert(variable.to_lowercase())
                || route
                    .headers
                    .keys()
                    .any(|header| http::HeaderName::try_from(header).is_err())
            {
                let problem = format!(
                    "the route {name:?} has a variable or a header whose name is not valid, or shares its variable"
                );
                return Err(self.refuse(
                    "routes",
                    problem,
                    "use letters, digits and `_` in `env`, and letters, digits and `-` in a header",
                ));
            }
        }
        if web
            .as_ref()
            .is_some_and(|web| !web.fetch && !web.feeds && web.search.is_none())
            && !self.spec.options.documents
        {
            return Err(self.refuse(
                "web",
                "the web option turns on no tool",
                "set fetch, search or feeds to true",
            ));
        }
        match web.iter().flat_map(|web| &web.search).find(|search| {
            search.first() != Engine::DuckDuckGo && search.of(search.first()).key.is_none()
        }) {
            Some(search) => Err(self.refuse(
                "search",
                format!("{} needs a key", search.backend),
                format!(
                    r#"add {} = {{ key = {{ secret = "NAME" }} }}"#,
                    search.backend
                ),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { settings, spec, .. } = self;
        if let Some(git) = &spec.git {
            let name = &spec.profile;
            if self.backend.is_none() {
                let hint =
                    format!("remove `sandbox = false`, or remove the [profile.{name}.git] table");
                return Err(self.refuse(
                    "git",
                    format!("profile {name:?} turns on git, which needs a sandbox"),
                    hint,
                ));
            }
            if git.repos.is_empty() {
                return Err(self.refuse(
                    "git",
                    "git needs `repos`, the repositories that it may reach",
                    r#"add one, as in repos = ["OWNER/*"]"#,
                ));
            }
            // Without it, the credential would go to a public forge that it was not meant for.
            if git.forge_url.is_none() && (git.forge == ForgeKind::Gitea || git.api_url.is_some()) {
                return Err(self.refuse(
                    "git",
                    "this forge needs `forge_url`",
                    "add the address of its web pages",
                ));
            }
        }
        if spec
            .memory
            .is_some_and(|memory| !(MIN_MEMORY..=i64::MAX as u64).contains(&memory))
        {
            return Err(self.refuse(
                "memory",
                "the memory limit is out of range",
                "give at least 16MiB, with its unit",
            ));
        }
        if spec
            .pids
            .is_some_and(|pids| !(MIN_PIDS..=MAX_PIDS).contains(&pids))
        {
            return Err(self.refuse(
                "pids",
                "the process limit is out of range",
                format!("give {MIN_PIDS} to {MAX_PIDS}"),
            ));
        }
        if spec
            .cpus
            .is_some_and(|cpus| !(MIN_CPUS..=4096.0).contains(&cpus))
        {
            return Err(self.refuse(
                "cpus",
                "the CPU limit is out of range",
                "give a number of cores, from 0.01",
            ));
        }
        let unfit = |(name, value): &(&String, &String)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        };
        if let Some((name, _)) = spec.env.iter().find(unfit) {
            return Err(self.refuse(
                "env",
                format!("the variable {name:?} cannot be set"),
                "a name holds no `=`, and nothing holds NUL",
            ));
        }
        if Path::new(settings.working_directory.as_deref().unwrap_or(""))
            .components()
            .any(|part| part == Component::ParentDir)
        {
            return Err(self.refuse(
                "working_directory",
                "the working directory holds `..`",
                "write it without",
            ));
        }
        if self.mount.is_some() && spec.user.is_some() {
            return Err(self.refuse(
                "user",
                "with --mount, commands run as the folder's owner",
                "name no user, or use --copy",
            ));
        }
        if self.mount.is_none() && !self.share.is_empty() {
            return Err(self.refuse(
                "share",
                "there is no folder to share a file of",
                "add --mount or --copy",
            ));
        }
        self.check_backend()
    }

    /// Refuses the settings of other backends.
    fn check_backend(&self) -> Result<()> {
        let settings = &self.settings;
        let (is_pod, is_docker) = (
            self.backend == Some(BackendName::Kubernetes),
            self.backend == Some(BackendName::Docker),
        );
        let (local, docker, kubernetes) = (
            ("local", !is_pod && !is_docker),
            ("docker", is_pod || is_docker),
            ("kubernetes", is_pod),
        );
        let keys = [
            ("host_paths", !settings.host_paths.is_empty(), local),
            ("toolchains", !settings.toolchains.is_empty(), local),
            ("image", settings.image.is_some(), docker),
            ("runtime", settings.runtime.is_some(), docker),
            ("pull", self.pull, docker),
            ("kubernetes", settings.kubernetes.is_some(), kubernetes),
            ("network", self.spec.network.cluster, kubernetes),
        ];
        match keys
            .into_iter()
            .find(|(_, is_set, (_, fits))| *is_set && !fits)
        {
            Some((key, _, (owner, _))) => {
                let what = if key == "network" {
                    r#"network = "cluster""#
                } else {
                    key
                };
                let also = if owner == "docker" {
                    ", or with kubernetes"
                } else {
                    ""
                };
                Err(self.refuse(
                    key,
                    format!("`{what}` works only with the {owner} backend{also}"),
                    "remove it, or use that backend",
                ))
            }
            None => Ok(()),
        }
    }
}
