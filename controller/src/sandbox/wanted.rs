//! Lays a request's options over its profile, and refuses what no backend could give.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use sandboxd_proto::{Failure, Reason, Result, controller::CreateRequest};

use super::{
    Host, docker, local, shared,
    spec::{Backend, Local, Owner, Spec},
};
use crate::progress::Reporter;
use crate::{
    config::{
        self, BackendName, Engine, ForgeKind, HostPattern, Origins, Permissions, SandboxSettings, Size, parse_choice,
    },
    home::Home,
    net::Net,
    policy::Policy,
};

/// Below these the daemon itself would not run.
const MIN_MEMORY: u64 = 16 << 20;
const MIN_PIDS: u64 = 16;
/// The kernel's own bounds.
const MIN_CPUS: f64 = 0.01;
const MAX_PIDS: u64 = 1 << 22;

pub(super) const DEFAULT_PIDS: u64 = 4096;

pub(super) struct Wanted {
    pub settings: SandboxSettings,
    pub pull: bool,
    /// The caller's variables that locate an engine and toolchains.
    pub host_env: BTreeMap<String, String>,
    backend: Option<BackendName>,
    mount: Option<PathBuf>,
    origins: Origins,
    /// What every backend starts from.
    spec: Spec,
}

impl Wanted {
    pub(super) fn new(request: CreateRequest, home: &Home) -> Result<Self> {
        let name = request.profile.clone().unwrap_or_else(|| "default".to_owned());
        let profile = config::load(&home.config, &name)?;
        let (has_sandbox, mut origins) = (profile.sandbox.is_some(), profile.origins);
        let mut settings = profile.sandbox.unwrap_or_default();
        let mut overridden =
            request.pull || request.mount.is_some() || request.repo.is_some() || !request.env.is_empty();
        macro_rules! lay_over {
            ($($key:ident = $value:expr),* $(,)?) => {$(
                if let Some(value) = $value {
                    settings.$key = value.into();
                    origins.forget(stringify!($key));
                    overridden = true;
                }
            )*};
        }
        // An image on the command line asks for a container, whatever the profile's backend.
        let backend = request.backend.as_deref().or(request.image.as_ref().map(|_| "docker"));
        if request.image.is_some() {
            // The image brings its own programs.
            (settings.host_paths, settings.toolchains) = Default::default();
        }
        lay_over! {
        backend = backend.map(|name| parse_choice::<BackendName>("backend", name)).transpose()?,
                   image = request.image,
                   read_only_root = request.read_only_root.then_some(true),
                   working_directory = request.working_directory,
                   user = request.user,
                   memory = request.memory.map(Size),
                   cpus = request.cpus,
                   pids = request.pids,
               }
        settings.env.extend(request.env);
        if overridden && !has_sandbox {
            let failure =
                Reason::Setup.because(format!("profile {name:?} has no sandbox for these options to apply to"));
            return Err(origins.blame("sandbox", failure.hint("remove `sandbox = false`, or leave the options out")));
        }
        let implied = if settings.image.is_some() { BackendName::Docker } else { BackendName::Local };
        let mode = request.mode.map_or(Ok(profile.permissions.mode), |mode| parse_choice("mode", &mode))?;
        let mut network = profile.network.unwrap_or_default();
        network.allow.extend(parse_hosts(&request.allow_hosts)?);
        let spec = Spec {
            profile: name,
            permissions: Policy::new(Permissions { mode, ..profile.permissions }, &origins)?.permissions,
            ephemeral: request.ephemeral,
            backend: Backend::None,
            workspace: "/workspace".into(),
            working_directory: "/workspace".into(),
            user: settings.user.clone(),
            shell: settings.shell.clone(),
            init: settings.init.clone(),
            env: settings.env.clone(),
            mount: None,
            memory: settings.memory.map(|size| size.0),
            cpus: settings.cpus,
            pids: settings.pids,
            git: profile.git,
            web: profile.web,
            network,
        };
        let (backend, mount) =
            (has_sandbox.then(|| settings.backend.unwrap_or(implied)), request.mount.map(PathBuf::from));
        let wanted = Self { settings, pull: request.pull, host_env: request.host_env, backend, mount, origins, spec };
        wanted.check()?;
        wanted.check_network()?;
        Ok(wanted)
    }

    /// Lets the backend check the rest and fill in its part. An image is pulled here.
    pub(super) async fn settle(&self, id: &str, host: &Host, progress: &Reporter) -> Result<Spec> {
        let mount = self.mount.as_deref().map(|folder| shared::mount(folder, host)).transpose()?;
        let spec = Spec { mount, ..self.spec.clone() };
        for (key, name) in spec.secrets() {
            host.secrets.get(name).map_err(|failure| self.blame(key, failure))?;
        }
        if spec.network.ca_file.is_some() {
            Net::new(&spec.network, host.secrets.clone(), &host.scratch)
                .map_err(|failure| self.blame("ca_file", failure))?;
        }
        match self.backend {
            None => Ok(spec),
            Some(BackendName::Local) => local::settle(self, spec, id, host).await,
            Some(BackendName::Docker) => docker::settle(self, spec, host, progress).await,
        }
    }

    /// A setup error about one setting.
    pub(super) fn refuse(&self, key: &str, problem: impl Into<String>, hint: impl Into<String>) -> Failure {
        self.blame(key, Reason::Setup.because(problem).hint(hint))
    }

    pub(super) fn blame(&self, key: &str, failure: Failure) -> Failure {
        self.origins.blame(key, failure)
    }

    /// What the daemon or the engine refuses at the start is some part of the `sandbox` table.
    pub(super) fn blame_start(&self, failure: Failure) -> Failure {
        let keys =
            [("no user", "user"), ("no group", "user"), ("no shell", "shell"), ("cannot work in", "working_directory")];
        let key = keys.iter().find(|(words, _)| failure.message.contains(words)).map_or("sandbox", |(_, key)| key);
        if failure.reason == Reason::Setup { self.blame(key, failure) } else { failure }
    }

    /// Sets the workspace and the working directory. A working directory outside `default` is the workspace too, where
    /// it `can_hold_work`.
    pub(super) fn place(&self, spec: &mut Spec, default: &Path, can_hold_work: impl Fn(&Path) -> bool) {
        let directory: PathBuf =
            default.join(self.settings.working_directory.as_deref().unwrap_or("")).components().collect();
        let apart = !directory.starts_with(default) && directory.parent().is_some() && can_hold_work(&directory);
        spec.workspace = if apart { directory.clone() } else { default.components().collect() };
        spec.working_directory = directory;
    }

    fn check_network(&self) -> Result<()> {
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
        if network.upstream_proxy.as_ref().is_some_and(|proxy| proxy.0.scheme() != "http") {
            return Err(self.refuse(
                "upstream_proxy",
                "the upstream proxy must be spoken to in plain HTTP",
                "start its address with http://",
            ));
        }
        if network.ca_file.as_ref().is_some_and(|file| file.is_relative()) {
            return Err(self.refuse("ca_file", "ca_file is a relative path", "give the whole path"));
        }
        let mut variables =
            std::collections::BTreeSet::from(["http_proxy", "https_proxy", "no_proxy"].map(str::to_owned));
        for (name, route) in &network.routes {
            let variable = route.variable(name);
            let is_name =
                !variable.is_empty() && variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            if !is_name
                || !variables.insert(variable.to_lowercase())
                || route.headers.keys().any(|header| http::HeaderName::try_from(header).is_err())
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
        if web.as_ref().is_some_and(|web| !web.fetch && !web.feeds && web.search.is_none()) {
            return Err(self.refuse("web", "the web option turns on no tool", "set fetch, search or feeds to true"));
        }
        match web
            .iter()
            .flat_map(|web| &web.search)
            .find(|search| search.first() != Engine::DuckDuckGo && search.of(search.first()).key.is_none())
        {
            Some(search) => Err(self.refuse(
                "search",
                format!("{} needs a key", search.backend),
                format!(r#"add {} = {{ key = {{ secret = "NAME" }} }}"#, search.backend),
            )),
            None => Ok(()),
        }
    }

    fn check(&self) -> Result<()> {
        let Self { settings, spec, .. } = self;
        if let Some(git) = &spec.git {
            let name = &spec.profile;
            if self.backend.is_none() {
                let hint = format!("remove `sandbox = false`, or remove the [profile.{name}.git] table");
                return Err(self.refuse("git", format!("profile {name:?} turns on git, which needs a sandbox"), hint));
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
                return Err(self.refuse("git", "this forge needs `forge_url`", "add the address of its web pages"));
            }
        }
        if spec.memory.is_some_and(|memory| !(MIN_MEMORY..=i64::MAX as u64).contains(&memory)) {
            return Err(self.refuse(
                "memory",
                "the memory limit is out of range",
                "give at least 16MiB, with its unit",
            ));
        }
        if spec.pids.is_some_and(|pids| !(MIN_PIDS..=MAX_PIDS).contains(&pids)) {
            return Err(self.refuse(
                "pids",
                "the process limit is out of range",
                format!("give {MIN_PIDS} to {MAX_PIDS}"),
            ));
        }
        if spec.cpus.is_some_and(|cpus| !(MIN_CPUS..=4096.0).contains(&cpus)) {
            return Err(self.refuse("cpus", "the CPU limit is out of range", "give a number of cores, from 0.01"));
        }
        let unfit =
            |(name, value): &(&String, &String)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0');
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
            return Err(self.refuse("working_directory", "the working directory holds `..`", "write it without"));
        }
        if self.mount.is_some() && spec.user.is_some() {
            return Err(self.refuse(
                "user",
                "with --mount, commands run as the folder's owner",
                "name no user, or use --copy",
            ));
        }
        let (foreign, owner): (&[(&str, bool)], _) = match self.backend {
            Some(BackendName::Docker) => (
                &[("host_paths", !settings.host_paths.is_empty()), ("toolchains", !settings.toolchains.is_empty())],
                "local",
            ),
            _ => (
                &[("image", settings.image.is_some()), ("runtime", settings.runtime.is_some()), ("pull", self.pull)],
                "docker",
            ),
        };
        match foreign.iter().find(|(_, set)| *set) {
            Some((key, _)) => Err(self.refuse(
                key,
                format!("`{key}` works only with the {owner} backend"),
                "remove it, or use that backend",
            )),
            None => Ok(()),
        }
    }
}

impl Spec {
    /// What a profile alone tells. Any backend stands for the real one, and an image's WORKDIR is not known.
    pub(crate) fn of_profile(profile: Option<String>, home: &Home) -> Result<Self> {
        let wanted = Wanted::new(CreateRequest { profile, ..Default::default() }, home)?;
        let unsettled = Backend::Local(Local { host_user: Owner { uid: 0, gid: 0 }, shares: Vec::new() });
        let mut spec = Self { backend: wanted.backend.map_or(Backend::None, |_| unsettled), ..wanted.spec.clone() };
        wanted.place(&mut spec, "/workspace".as_ref(), |_| true);
        Ok(spec)
    }
}

pub(crate) fn parse_hosts(hosts: &[String]) -> Result<Vec<HostPattern>> {
    hosts
        .iter()
        .map(|host| host.parse().map_err(|form| Reason::Setup.because(format!("{host:?} is not a host")).hint(form)))
        .collect()
}
