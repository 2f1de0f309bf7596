//! Merges a request's options into its profile, and has a backend resolve the result.

use std::path::PathBuf;

use sandboxctl_config::{
    BackendName, DurationSetting, Mode, Options, Permissions, Profile, SandboxSettings,
    parse_choice,
};
use sandboxctl_host::{
    net::Net,
    principal::{Principal, Role},
    progress::ProgressReporter,
};
use sandboxd_proto::{Detail, Failure, Reason, Result, controller::CreateRequest};

use crate::{
    MachineSpec, SetupError, Spec, ToolSettings, ToolValidator,
    allowed_hosts::{check_restriction, granted_default_hosts, parse_hosts},
    backend::{BackendSpec, Host, HostEnv, MachineRequest, attached},
    desktop,
    fixed_settings::FixedSettings,
    host_paths,
    layout::WORKSPACE,
    provenance::{Overrides, Provenance},
    rights,
};

pub(crate) const DEFAULT_PROFILE: &str = "default";
const MAX_MEMORY_SCOPE_BYTES: usize = 256;

/// A create request that is merged with its profile and validated, but that no backend has seen yet.
pub(crate) struct SandboxRequest {
    pub machine: MachineRequest,
    /// `None` for a profile with no sandbox.
    pub backend: Option<BackendName>,
    /// The profile or an option names `backend`.
    names_backend: bool,
    /// The sandbox is for `image check`, which tests the image's programs itself.
    pub trial: bool,
    pub mount: Option<PathBuf>,
    /// The files of the mounted directory that the operator shares by name.
    pub share: Vec<String>,
    pub max_sandboxes: usize,
    /// The spec that the backend completes.
    pub spec: Spec,
}

/// The spec that a request gives before a backend resolves it. An image's WORKDIR is not known yet.
pub fn unresolved_spec(
    principal: &Principal,
    request: CreateRequest,
    profile: Profile,
    validator: &dyn ToolValidator,
) -> Result<Spec> {
    Ok(SandboxRequest::new(principal, request, profile, validator)?.unresolved_spec())
}

impl Host {
    /// Tells `profile` if the request's image would find no container engine. Call it before [`SandboxRequest::new`].
    pub(crate) fn look_for_engine(
        &self,
        principal: &Principal,
        request: &CreateRequest,
        profile: &mut Profile,
    ) {
        if let Some(settings) = &mut profile.sandbox
            && (request.image.is_some() || settings.image.is_some())
        {
            let caller_env = caller_env(principal, request.host_env.clone());
            settings.lacks_engine = !self
                .backends
                .has_engine(&self.backends.complete_host_env(caller_env));
        }
    }
}

/// Only the owner of the host may point the controller at an engine or at files.
pub(crate) fn caller_env(principal: &Principal, sent: HostEnv) -> HostEnv {
    if principal.owns_host {
        sent
    } else {
        HostEnv::new()
    }
}

impl SandboxRequest {
    pub(crate) fn new(
        principal: &Principal,
        mut request: CreateRequest,
        mut profile: Profile,
        validator: &dyn ToolValidator,
    ) -> Result<Self> {
        rights::check(principal, &request, &profile)?;
        let default_hosts = granted_default_hosts(principal, &profile, &request.default_hosts)?;
        // A reload grants them again with the controller's own rights, so only an operator's are recorded.
        if principal.role < Role::Operator {
            request.default_hosts.clear();
        }
        validator.validate_profile(&profile)?;
        let overrides = Overrides::from_request(&request);
        // No `..`, so that a new option cannot be ignored silently.
        let CreateRequest {
            profile: profile_name,
            pull,
            env,
            mount,
            share,
            repo,
            attach,
            mode,
            allow_hosts,
            allow_private,
            only_hosts,
            group,
            hostname,
            languages,
            memory_scope,
            lifetimes,
            ephemeral,
            trial,
            host_env,
            // The default hosts that the principal is granted are already known.
            default_hosts: _,
            // `overrides` applies these.
            backend: _,
            image: _,
            read_only_root: _,
            toolchains: _,
            working_directory: _,
            user: _,
            memory: _,
            cpus: _,
            pids: _,
            disk: _,
            // `Sandboxes::create` handles these.
            name: _,
            labels: _,
            if_absent: _,
            reload: _,
            idempotency_key: _,
            snapshot: _,
            provisional: _,
        } = request;
        let profile_name = profile_name.unwrap_or_else(|| DEFAULT_PROFILE.to_owned());

        profile.restrict_to_team(principal.own_team());
        let options = Options {
            memory_scope,
            ..profile.options()
        };
        validate_memory_scope(&options)?;
        let runs_cells = options.code_mode && !profile.has_cell_host;

        let has_sandbox = profile.sandbox.is_some();
        let mut origins = profile.origins;
        let mut settings = profile.sandbox.unwrap_or_default();
        let profile_limits_memory = settings.memory.is_some();
        let profile_limits_cpus = settings.cpus.is_some();
        let names_backend = settings.backend.is_some() || overrides.backend.is_some();
        let overrides_settings = overrides.replace_sandbox_keys(&mut settings, &mut origins)?;
        let needs_sandbox = overrides_settings
            || pull
            || mount.is_some()
            || repo.is_some()
            || attach.is_some()
            || group.is_some()
            || hostname.is_some()
            || !env.is_empty();
        settings.env.extend(env);
        if needs_sandbox && !has_sandbox {
            let failure = Reason::Setup
                .because(format!(
                    "profile {profile_name:?} has no sandbox for these options to apply to"
                ))
                .hint("remove `sandbox = false`, or leave the options out");
            return Err(origins.locate_error("sandbox", failure));
        }

        let mut permissions = profile.permissions;
        if let Some(mode) = &mode {
            permissions.mode = parse_choice("mode", mode)?;
        }
        if trial {
            permissions = Permissions {
                mode: Mode::AllowAll,
                ..Default::default()
            };
        }
        let mut network = profile.network.unwrap_or_default();
        network.allow.extend(parse_hosts(&default_hosts)?);
        network.allow.extend(parse_hosts(&allow_hosts)?);
        network.allow_private.extend(parse_hosts(&allow_private)?);
        let only_hosts = match only_hosts {
            Some(restriction) => {
                check_restriction(network.cluster || attach.is_some())?;
                Some(parse_hosts(&restriction.hosts)?)
            }
            None => None,
        };
        let mut lsp = profile.lsp;
        for language in &languages {
            let language = parse_choice("language", language)?;
            lsp.get_or_insert_default().languages.push(language);
        }
        let mut lifetimes = lifetimes.unwrap_or_default();
        lifetimes.ttl_ms = lifetimes.ttl_ms.or(settings.ttl.map(DurationSetting::ms));
        lifetimes.idle_ms = lifetimes.idle_ms.or(settings.idle.map(DurationSetting::ms));

        let spec = Spec {
            profile: profile_name,
            permissions,
            machine: initial_machine(&settings, ephemeral, hostname),
            original: Default::default(),
            spare_machine: None,
            tools: ToolSettings {
                git: profile.git,
                web: profile.web,
                lsp,
                options,
            },
            network,
            only_hosts,
            users: profile.users,
            group,
            checkpoints: settings.checkpoints,
            copied_from: None,
            provenance: Provenance {
                overrides,
                ..Default::default()
            },
        };
        let mut merged = Self {
            backend: has_sandbox.then(|| settings.effective_backend()),
            machine: MachineRequest {
                settings,
                pull,
                host_env: caller_env(principal, host_env),
                attachment: attach,
                snapshot: None,
                lifetimes,
                cluster_network: spec.network.cluster,
                profile_limits_memory,
                profile_limits_cpus,
                principal: principal.clone(),
                origins,
            },
            names_backend,
            trial,
            mount: mount.map(PathBuf::from),
            share,
            max_sandboxes: profile.max_sandboxes,
            spec,
        };
        merged.validate()?;
        merged.validate_checkpoints()?;
        validator.validate_settings(&merged.spec.tools, &merged.machine.origins)?;
        merged.add_implied_settings(runs_cells);
        Ok(merged)
    }

    fn validate_checkpoints(&self) -> Result<()> {
        let failure = if self.spec.checkpoints == 0 {
            return Ok(());
        } else if self.mount.is_some() {
            Reason::Setup
                .because("`checkpoints` cannot be used with --mount, because a rollback never changes a directory of the host")
                .hint("use --copy, and bring the changes back with `sandboxctl apply`")
        } else if self.machine.attachment.is_some() {
            Reason::Setup
                .because(
                    "`checkpoints` cannot be used with an attached daemon, which has no snapshots",
                )
                .hint("use a profile without `checkpoints`")
        } else {
            return Ok(());
        };
        Err(self.machine.blame("checkpoints", failure))
    }

    fn add_implied_settings(&mut self, runs_cells: bool) {
        if self.spec.tools.options.computer {
            self.spec
                .machine
                .env
                .entry("DISPLAY".into())
                .or_insert(desktop::DISPLAY.into());
        }
        // Cells need a sandbox, if only an empty one.
        if runs_cells && self.backend.is_none() {
            self.backend = Some(BackendName::DEFAULT);
        }
        self.spec.machine.backend = BackendSpec::unresolved(self.backend_name());
        self.spec.provenance.fixed = Some(FixedSettings::requested(self));
    }

    /// `None` if the request needs no machine.
    fn backend_name(&self) -> Option<&'static str> {
        if self.machine.attachment.is_some() {
            return Some(attached::NAME);
        }
        self.backend.map(BackendName::as_str)
    }

    /// Fills in the controller's own variables for those that the caller did not send.
    pub(crate) fn complete_host_env(&mut self, host: &Host) {
        let caller_env = std::mem::take(&mut self.machine.host_env);
        self.machine.host_env = host.backends.complete_host_env(caller_env);
    }

    /// Takes from a snapshot whatever the profile and the options leave open.
    pub(crate) fn start_from(&mut self, snapshot: &Spec) {
        self.spec.original = snapshot.original.clone();
        self.spec.copied_from = snapshot.copied_from.clone();
        let snapshot = &snapshot.machine;
        let machine = &mut self.spec.machine;
        let mut env = snapshot.env.clone();
        env.append(&mut machine.env);
        machine.env = env;
        // Another principal, with more rights, may have chosen the original's user.
        let may_choose_user = snapshot.user.as_ref().is_some_and(|user| {
            rights::check_user(&self.machine.principal, &self.spec.users, user).is_ok()
        });
        if machine.user.is_none() && may_choose_user {
            machine.user = snapshot.user.clone();
        }
        self.machine.snapshot = Some(snapshot.clone());
    }

    /// Has the backend validate the rest and complete the spec of the sandbox `id`. An image is pulled here.
    #[tracing::instrument(level = "debug", name = "resolve", skip_all, fields(backend = self.backend_name()))]
    pub(crate) async fn resolve_spec(
        &self,
        id: &str,
        host: &Host,
        progress: &ProgressReporter,
    ) -> Result<Spec> {
        let mut spec = self.spec.clone();
        if let Some(directory) = &self.mount {
            spec.machine.mount = Some(host_paths::resolve_mount(directory, &self.share, host)?);
        }
        self.check_secrets(&spec, host)?;
        let Some(backend_name) = self.backend_name() else {
            return Ok(spec);
        };
        if !self.names_backend
            && self.machine.settings.lacks_engine
            && self.backend == Some(BackendName::DEFAULT)
        {
            progress.announce(
                "No container engine is installed, so the image runs on the local backend",
            );
        }
        let factory = host
            .backends
            .factory(backend_name)
            .map_err(|failure| self.machine.blame("backend", failure))?;
        spec.machine = factory
            .resolve(&self.machine, spec.machine, id, host, progress)
            .await?;
        Ok(spec)
    }

    /// Refuses a spec that names a missing secret or `ca_file`.
    pub(crate) fn check_secrets(&self, spec: &Spec, host: &Host) -> Result<()> {
        let secrets = host.vault.for_team(self.machine.principal.own_team())?;
        for (key, name) in spec.secrets() {
            secrets
                .get(name)
                .map_err(|failure| self.machine.blame(key, failure))?;
        }
        if spec.network.ca_file.is_some() {
            Net::new(&spec.network, secrets, &host.scratch)
                .map_err(|failure| self.machine.blame("ca_file", failure))?;
        }
        Ok(())
    }

    /// The spec as far as it is known without the backend.
    pub(crate) fn unresolved_spec(&self) -> Spec {
        let mut spec = self.spec.clone();
        self.machine
            .place_workspace(&mut spec.machine, WORKSPACE.as_ref(), |_| true);
        spec
    }

    /// Points a setup error of the first start at the line of the configuration that caused it.
    pub(crate) fn locate_start_error(&self, error: SetupError) -> Failure {
        let SetupError { key, failure } = error;
        if failure.reason != Reason::Setup {
            return failure;
        }
        let key = key.or_else(|| setting_refused_by_daemon(&failure));
        self.machine.blame(key.unwrap_or("sandbox"), failure)
    }
}

/// The key of the `sandbox` table whose value a daemon has refused at its start.
fn setting_refused_by_daemon(failure: &Failure) -> Option<&'static str> {
    match failure.detail? {
        Detail::UnknownUser => Some("user"),
        Detail::MissingShell => Some("shell"),
        Detail::UnusableDirectory => Some("working_directory"),
        _ => None,
    }
}

fn initial_machine(
    settings: &SandboxSettings,
    ephemeral: bool,
    hostname: Option<String>,
) -> MachineSpec {
    MachineSpec {
        ephemeral,
        backend: BackendSpec::unresolved(None),
        workspace: WORKSPACE.into(),
        workspace_alias: None,
        working_directory: WORKSPACE.into(),
        hostname,
        user: settings.user.clone(),
        shell: settings.shell.clone(),
        init: settings.init.clone(),
        env: settings.env.clone(),
        mount: None,
        memory: settings.memory.map(|size| size.0),
        cpus: settings.cpus,
        pids: settings.pids,
        disk: settings.disk.map(|size| size.0),
        bare: settings.bare,
        image_config: None,
    }
}

fn validate_memory_scope(options: &Options) -> Result<()> {
    let Some(scope) = &options.memory_scope else {
        return Ok(());
    };
    if options.memory.is_some() && (1..=MAX_MEMORY_SCOPE_BYTES).contains(&scope.len()) {
        return Ok(());
    }
    Err(Reason::Setup
        .because(
            "a memory scope is given, and it is empty or too long, or the profile has no memory",
        )
        .hint("give 1 to 256 bytes, with a profile that has `memory = true`"))
}
