//! Lays a request's options over its profile, and refuses what no backend could give.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use sandboxctl_config as config;
use sandboxctl_config::{
    BackendName, HostPattern, Mode, Options, Origins, Permissions, Profile, SandboxSettings, Size,
    Span, parse_choice,
};
use sandboxctl_host::{
    home::Home,
    net::Net,
    principal::{Principal, Role},
    progress::ProgressReporter,
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{Attachment, CreateRequest, Lifetimes},
};

use super::{
    Host, attached, checks_of_tools, docker,
    fixed_settings::FixedSettings,
    kubernetes, local,
    provenance::{Overrides, Provenance},
    rights, shared,
    spec::{Backend, Local, Owner, Spec},
};

pub(super) const DEFAULT_PIDS: u64 = 4096;

pub(super) struct SandboxRequest {
    pub settings: SandboxSettings,
    pub pull: bool,
    /// The caller's variables that locate an engine and toolchains.
    pub host_env: BTreeMap<String, String>,
    pub backend: Option<BackendName>,
    pub attachment: Option<Attachment>,
    /// See `CreateRequest`.
    pub trial: bool,
    pub mount: Option<PathBuf>,
    /// The files of that folder that the operator shares by name.
    pub share: Vec<String>,
    /// The spec of the snapshot that it starts from.
    pub from: Option<Spec>,
    pub lifetimes: Lifetimes,
    pub max_sandboxes: usize,
    /// The profile has no limit on memory, so any is the request's.
    pub limits_memory_itself: bool,
    pub limits_cpus_itself: bool,
    pub principal: Principal,
    pub origins: Origins,
    /// What every backend starts from.
    pub spec: Spec,
}

impl SandboxRequest {
    pub(super) fn new(principal: &Principal, request: CreateRequest, home: &Home) -> Result<Self> {
        let profile = config::load(
            &home.config,
            request.profile.as_deref().unwrap_or("default"),
        )?;
        Self::of(principal, request, profile)
    }

    pub(super) fn of(
        principal: &Principal,
        request: CreateRequest,
        mut profile: Profile,
    ) -> Result<Self> {
        let name = request
            .profile
            .clone()
            .unwrap_or_else(|| "default".to_owned());
        rights::check(principal, &request, &profile)?;
        checks_of_tools::check(&profile)?;
        let overrides = Overrides::from_request(&request);
        profile.narrow_to(principal.own_team());
        let options = Options {
            memory_scope: request.memory_scope.clone(),
            ..profile.options()
        };
        if options
            .memory_scope
            .as_ref()
            .is_some_and(|scope| options.memory.is_none() || !(1..=256).contains(&scope.len()))
        {
            return Err(Reason::Setup
                .because("a memory scope is given, and it is empty or too long, or the profile has no memory")
                .hint("give 1 to 256 bytes, with a profile that has `memory = true`"));
        }
        let runs_cells = options.code_mode && !profile.has_cell_host;
        let (has_sandbox, mut origins) = (profile.sandbox.is_some(), profile.origins);
        let mut settings = profile.sandbox.unwrap_or_default();
        let (limits_memory_itself, limits_cpus_itself) =
            (settings.memory.is_none(), settings.cpus.is_none());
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
        // An image on the command line asks for a container, even if the profile's backend is `local`.
        let backend = request.backend.as_deref().or(request
            .image
            .as_ref()
            .map(|_| settings.backend_for_images()));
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
            let failure = Reason::Setup.because(format!(
                "profile {name:?} has no sandbox for these options to apply to"
            ));
            return Err(origins.blame(
                "sandbox",
                failure.hint("remove `sandbox = false`, or leave the options out"),
            ));
        }
        let implied = if settings.image.is_some() {
            BackendName::Docker
        } else {
            BackendName::Local
        };
        let mode = request.mode.map_or(Ok(profile.permissions.mode), |mode| {
            parse_choice("mode", &mode)
        })?;
        let mut network = profile.network.unwrap_or_default();
        network.allow.extend(parse_hosts(&request.allow_hosts)?);
        let mut lsp = profile.lsp;
        for language in &request.languages {
            lsp.get_or_insert_default()
                .languages
                .push(parse_choice("language", language)?);
        }
        let permissions = Permissions {
            mode,
            ..profile.permissions
        };
        let spec = Spec {
            profile: name,
            permissions: if request.trial {
                Permissions {
                    mode: Mode::AllowAll,
                    ..Default::default()
                }
            } else {
                permissions
            },
            ephemeral: request.ephemeral,
            backend: Backend::None,
            workspace: "/workspace".into(),
            workspace_alias: None,
            working_directory: "/workspace".into(),
            user: settings.user.clone(),
            shell: settings.shell.clone(),
            init: settings.init.clone(),
            env: settings.env.clone(),
            mount: None,
            original: Default::default(),
            memory: settings.memory.map(|size| size.0),
            cpus: settings.cpus,
            pids: settings.pids,
            git: profile.git,
            web: profile.web,
            lsp,
            network,
            options,
            provenance: Provenance {
                overrides,
                ..Default::default()
            },
        };
        let (backend, mount) = (
            has_sandbox.then(|| settings.backend.unwrap_or(implied)),
            request.mount.map(PathBuf::from),
        );
        let CreateRequest {
            pull,
            host_env,
            attach: attachment,
            trial,
            share,
            ..
        } = request;
        let host_env = host_env_of(if principal.owns_host {
            host_env
        } else {
            BTreeMap::new()
        });
        let Lifetimes {
            ttl_ms,
            idle_ms,
            lease_ms,
        } = request.lifetimes.unwrap_or_default();
        let (ttl_ms, idle_ms) = (
            ttl_ms.or(settings.ttl.map(Span::ms)),
            idle_ms.or(settings.idle.map(Span::ms)),
        );
        let mut wanted = Self {
            settings,
            pull,
            host_env,
            attachment,
            trial,
            backend,
            mount,
            share,
            origins,
            spec,
            from: None,
            limits_memory_itself,
            limits_cpus_itself,
            lifetimes: Lifetimes {
                ttl_ms,
                idle_ms,
                lease_ms,
            },
            max_sandboxes: profile.max_sandboxes,
            principal: principal.clone(),
        };
        wanted.check()?;
        wanted.check_network()?;
        wanted.check_lsp()?;
        if wanted.spec.options.computer {
            wanted
                .spec
                .env
                .entry("DISPLAY".into())
                .or_insert(super::desktop::DISPLAY.into());
        }
        // Cells need a sandbox, if only an empty one.
        wanted.backend = wanted.backend.or(runs_cells.then_some(BackendName::Local));
        wanted.spec.provenance.fixed = Some(FixedSettings::requested(&wanted));
        Ok(wanted)
    }

    /// What the profile and the options leave open is as it was in a snapshot.
    pub(super) fn start_from(&mut self, saved: &Spec) {
        self.spec.env = saved
            .env
            .clone()
            .into_iter()
            .chain(std::mem::take(&mut self.spec.env))
            .collect();
        // To choose the user takes an operator, and another may have chosen it for the original.
        self.spec.user = self.spec.user.take().or_else(|| {
            saved
                .user
                .clone()
                .filter(|_| self.principal.role == Role::Operator)
        });
        self.from = Some(saved.clone());
    }

    /// Lets the backend check the rest and fill in its part. An image is pulled here.
    pub(super) async fn settle(
        &self,
        id: &str,
        host: &Host,
        progress: &ProgressReporter,
    ) -> Result<Spec> {
        let mount = self
            .mount
            .as_deref()
            .map(|folder| shared::mount(folder, &self.share, host))
            .transpose()?;
        let spec = Spec {
            mount,
            ..self.spec.clone()
        };
        self.check_secrets(&spec, host)?;
        if let Some(attachment) = &self.attachment {
            return attached::settle(self, spec, attachment).await;
        }
        match self.backend {
            None => Ok(spec),
            Some(BackendName::Local) => local::settle(self, spec, id, host).await,
            Some(BackendName::Docker) => docker::settle(self, spec, host, progress).await,
            Some(BackendName::Kubernetes) => kubernetes::settle(self, spec, host, progress).await,
        }
    }

    /// Refuses a spec that names a secret or a `ca_file` that is missing.
    pub(super) fn check_secrets(&self, spec: &Spec, host: &Host) -> Result<()> {
        let secrets = host.vault.of(self.principal.own_team())?;
        for (key, name) in spec.secrets() {
            secrets
                .get(name)
                .map_err(|failure| self.blame(key, failure))?;
        }
        if spec.network.ca_file.is_some() {
            Net::new(&spec.network, secrets, &host.scratch)
                .map_err(|failure| self.blame("ca_file", failure))?;
        }
        Ok(())
    }

    /// Any backend stands for the real one, and an image's WORKDIR is not known.
    pub(super) fn unsettled(&self) -> Spec {
        let any = Backend::Local(Local {
            host_user: Owner { uid: 0, gid: 0 },
            shares: Vec::new(),
            toolchains: None,
        });
        let mut spec = Spec {
            backend: self.backend.map_or(Backend::None, |_| any),
            ..self.spec.clone()
        };
        self.place(&mut spec, "/workspace".as_ref(), |_| true);
        spec
    }

    /// A setup error about one setting.
    pub(super) fn refuse(
        &self,
        key: &str,
        problem: impl Into<String>,
        hint: impl Into<String>,
    ) -> Failure {
        self.blame(key, Reason::Setup.because(problem).hint(hint))
    }

    pub(super) fn blame(&self, key: &str, failure: Failure) -> Failure {
        self.origins.blame(key, failure)
    }

    /// What the daemon or the engine refuses at the start is some part of the `sandbox` table.
    pub(super) fn blame_start(&self, failure: Failure) -> Failure {
        let keys = [
            ("language server", "lsp"),
            ("markitdown", "documents"),
            ("desktop", "computer"),
            ("chromium", "tools"),
            ("no user", "user"),
            ("no group", "user"),
            ("no shell", "shell"),
            ("cannot work in", "working_directory"),
        ];
        let key = keys
            .iter()
            .find(|(words, _)| failure.message.contains(words))
            .map_or("sandbox", |(_, key)| key);
        if failure.reason == Reason::Setup {
            self.blame(key, failure)
        } else {
            failure
        }
    }

    /// Sets the workspace and the working directory. A working directory outside `default` is the workspace too, where
    /// it `can_hold_work`.
    pub(super) fn place(
        &self,
        spec: &mut Spec,
        default: &Path,
        can_hold_work: impl Fn(&Path) -> bool,
    ) {
        let directory: PathBuf = default
            .join(self.settings.working_directory.as_deref().unwrap_or(""))
            .components()
            .collect();
        let apart = !directory.starts_with(default)
            && directory.parent().is_some()
            && can_hold_work(&directory);
        spec.workspace = if apart {
            directory.clone()
        } else {
            default.components().collect()
        };
        spec.working_directory = directory;
    }
}

impl Spec {
    /// What a profile alone tells.
    pub fn of_profile(principal: &Principal, profile: Option<String>, home: &Home) -> Result<Self> {
        Ok(SandboxRequest::new(
            principal,
            CreateRequest {
                profile,
                ..Default::default()
            },
            home,
        )?
        .unsettled())
    }

    /// The same, for one that is in no file.
    pub fn of_settings(profile: Profile) -> Result<Self> {
        Ok(SandboxRequest::of(&Principal::owner(), CreateRequest::default(), profile)?.unsettled())
    }
}

pub fn parse_hosts(hosts: &[String]) -> Result<Vec<HostPattern>> {
    hosts
        .iter()
        .map(|host| {
            host.parse().map_err(|form| {
                Reason::Setup
                    .because(format!("{host:?} is not a host"))
                    .hint(form)
            })
        })
        .collect()
}

/// What locates this process's engine, cluster and toolchains. None of it enters a sandbox.
pub fn host_env() -> BTreeMap<String, String> {
    let set = |name: &str| {
        Some((
            name.to_owned(),
            std::env::var(name).ok().filter(|value| !value.is_empty())?,
        ))
    };
    let locators = [
        "DOCKER_CERT_PATH",
        "DOCKER_CONFIG",
        "DOCKER_TLS_VERIFY",
        "HOME",
        "KUBECONFIG",
        "PATH",
        "RUSTUP_HOME",
    ];
    let mut variables: BTreeMap<_, _> = locators.into_iter().filter_map(set).collect();
    if let Some(paths) = variables.get_mut("KUBECONFIG") {
        let whole = std::env::split_paths(paths).filter_map(|path| std::path::absolute(path).ok());
        *paths = std::env::join_paths(whole)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
    }
    // A context that cannot be read must fail where an engine is needed, and not fall to another engine.
    let engine = bollard::context::resolve_host("").unwrap_or_else(|error| format!("({error})"));
    variables
        .extend(Some(("DOCKER_HOST".to_owned(), engine)).filter(|(_, engine)| !engine.is_empty()));
    variables
}

/// The controller's own stand in for those that a caller does not give.
fn host_env_of(mut given: BTreeMap<String, String>) -> BTreeMap<String, String> {
    if !given.contains_key("DOCKER_HOST") {
        given = host_env().into_iter().chain(given).collect();
    }
    given
}
