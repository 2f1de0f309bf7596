//! Lays a request's options over its profile, and refuses what no backend could give.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Attachment, CreateRequest},
};

use super::{
    Host, attached, docker, local, shared,
    spec::{Backend, Local, Owner, Spec},
};
use crate::progress::Reporter;
use crate::{
    config::{self, BackendName, HostPattern, Mode, Origins, Permissions, SandboxSettings, Size, parse_choice},
    home::Home,
    net::Net,
    policy::Policy,
};

pub(super) const DEFAULT_PIDS: u64 = 4096;

pub(super) struct Wanted {
    pub settings: SandboxSettings,
    pub pull: bool,
    /// The caller's variables that locate an engine and toolchains.
    pub host_env: BTreeMap<String, String>,
    pub backend: Option<BackendName>,
    pub attachment: Option<Attachment>,
    /// See `CreateRequest`.
    pub trial: bool,
    pub mount: Option<PathBuf>,
    origins: Origins,
    /// What every backend starts from.
    pub spec: Spec,
}

impl Wanted {
    pub(super) fn new(request: CreateRequest, home: &Home) -> Result<Self> {
        let name = request.profile.clone().unwrap_or_else(|| "default".to_owned());
        let profile = config::load(&home.config, &name)?;
        let (has_sandbox, mut origins) = (profile.sandbox.is_some(), profile.origins);
        let mut settings = profile.sandbox.unwrap_or_default();
        let mut overridden = request.pull
            || request.mount.is_some()
            || request.repo.is_some()
            || request.attach.is_some()
            || !request.env.is_empty();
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
        let mut lsp = profile.lsp;
        for language in &request.languages {
            lsp.get_or_insert_default().languages.push(parse_choice("language", language)?);
        }
        let permissions = Policy::new(Permissions { mode, ..profile.permissions }, &origins)?.permissions;
        let spec = Spec {
            profile: name,
            permissions: if request.trial {
                Permissions { mode: Mode::AllowAll, ..Default::default() }
            } else {
                permissions
            },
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
            lsp,
            network,
        };
        let (backend, mount) =
            (has_sandbox.then(|| settings.backend.unwrap_or(implied)), request.mount.map(PathBuf::from));
        let CreateRequest { pull, host_env, attach: attachment, trial, .. } = request;
        let wanted = Self { settings, pull, host_env, attachment, trial, backend, mount, origins, spec };
        wanted.check()?;
        wanted.check_network()?;
        wanted.check_lsp()?;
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
        if let Some(attachment) = &self.attachment {
            return attached::settle(self, spec, attachment).await;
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
        let keys = [
            ("language server", "lsp"),
            ("no user", "user"),
            ("no group", "user"),
            ("no shell", "shell"),
            ("cannot work in", "working_directory"),
        ];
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
