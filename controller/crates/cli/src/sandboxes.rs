//! The commands that create, list, change and remove sandboxes.

use std::path::{Path, PathBuf};

use sandboxctl_config::DurationSetting;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{create_response::Event, *},
    host_files::names,
};
use serde_json::{Value, json};
use tonic::Streaming;

use crate::{
    args::{Create, LifetimeOptions, List, OutputOptions, SandboxOptions, Update},
    bar::Bar,
    copy,
    display::{self, PathList},
    inherited_ignores,
    project::Project,
};

/// How many withheld files a notice names. The rest are counted.
const MAX_NAMED: usize = 20;

pub(crate) struct CreatedSandbox {
    pub id: String,
    /// The controller removes an ephemeral sandbox when this stream closes.
    _stream: Streaming<CreateResponse>,
}

impl From<LifetimeOptions> for Lifetimes {
    fn from(options: LifetimeOptions) -> Self {
        let LifetimeOptions { ttl, idle, lease } = options;
        Self {
            ttl_ms: ttl.map(DurationSetting::ms),
            idle_ms: idle.map(DurationSetting::ms),
            lease_ms: lease.map(DurationSetting::ms),
        }
    }
}

/// Runs the `create` command.
pub(crate) async fn create_and_print(
    client: &Client,
    backends: &Backends,
    args: Create,
) -> Result<()> {
    let base = CreateRequest {
        if_absent: args.if_absent,
        idempotency_key: args.idempotency_key,
        ..Default::default()
    };
    let created = create(client, backends, args.options, base, &Bar::reporter()).await?;
    display::line(&created.id);
    Ok(())
}

/// Creates a sandbox, and uploads the `--copy` directory. `base` has the request fields that no option sets.
pub(crate) async fn create(
    client: &Client,
    backends: &Backends,
    options: SandboxOptions,
    base: CreateRequest,
    on_progress: &(dyn Fn(Progress) + Sync),
) -> Result<CreatedSandbox> {
    let project = match &options.copy {
        Some(directory) => Some(Project::open(
            directory,
            &options.share,
            &Home::from_env()?,
        )?),
        None => None,
    };
    let request = create_request(client, backends, options, base)?;
    let is_kept = !request.ephemeral;
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, existed) = wait_until_ready(&mut stream, on_progress).await?;
    if is_kept && let Some(warning) = &sandbox.storage_warning {
        on_progress(Progress {
            action: format!("note: {}; {}", warning.message, warning.hint),
            announcement: true,
            ..Default::default()
        });
    }
    report_withheld(sandbox.withheld.iter().map(Path::new));
    if !existed && let Some(project) = project {
        upload_project(client, &sandbox, project).await?;
    }
    Ok(CreatedSandbox {
        id: sandbox.id,
        _stream: stream,
    })
}

pub(crate) fn create_request(
    client: &Client,
    backends: &Backends,
    options: SandboxOptions,
    base: CreateRequest,
) -> Result<CreateRequest> {
    // No `..` here: a new option must not compile until it is sent.
    let SandboxOptions {
        profile,
        name,
        backend,
        image,
        pull,
        read_only_root,
        mode,
        copy,
        repo,
        mount,
        share,
        from,
        workdir,
        user,
        env,
        allow_host,
        allow_private,
        group,
        hostname,
        lsp,
        toolchain,
        memory,
        cpus,
        pids,
        disk,
        memory_scope,
        label,
        lifetimes,
    } = options;
    let repo = repo.map(resolve_repository).transpose()?;
    let is_local_repo = repo.as_ref().is_some_and(|repo| repo.starts_with('/'));
    if !client.is_local && (mount.is_some() || is_local_repo) {
        return Err(Reason::InvalidInput
            .because("a remote controller cannot access directories on this machine")
            .hint("use --copy"));
    }
    let host_env = if client.is_local {
        backends.host_env()
    } else {
        Default::default()
    };
    Ok(CreateRequest {
        profile,
        name,
        backend,
        image,
        pull,
        mode,
        mount: mount.as_deref().map(absolute_utf8).transpose()?,
        // With `--copy`, the shared files are part of the upload.
        share: if copy.is_some() { Vec::new() } else { share },
        working_directory: workdir,
        user,
        env: env.into_iter().collect(),
        memory: memory.map(|size| size.0),
        cpus,
        pids,
        disk: disk.map(|size| size.0),
        memory_scope,
        read_only_root,
        provisional: copy.is_some(),
        allow_hosts: allow_host,
        allow_private,
        group,
        hostname,
        languages: lsp,
        toolchains: toolchain,
        repo,
        host_env,
        labels: label.into_iter().collect(),
        lifetimes: Some(lifetimes.into()),
        snapshot: from,
        ..base
    })
}

/// Uploads the `--copy` directory to a provisional sandbox. Keeps the sandbox if that works, and removes it if not.
async fn upload_project(client: &Client, sandbox: &Sandbox, project: Project) -> Result<()> {
    report_withheld(project.withheld.iter().map(PathBuf::as_path));
    let request = KeepRequest {
        sandbox: sandbox.id.clone(),
        copied_from: project
            .root
            .to_str()
            .filter(|_| client.is_local)
            .map(str::to_owned),
        ignore_rules: inherited_ignores::collect(&project.root),
    };
    let pack = move |archive: &mut copy::Archive| project.pack(archive);
    if let Err(failure) = copy::upload(client, &sandbox.id, ".", sandbox.workspace(), pack).await {
        let _ = remove(client, sandbox.id.clone()).await;
        return Err(failure);
    }
    client.sandboxes().keep(request).await?;
    Ok(())
}

/// Lists the files of a mounted or copied directory that the sandbox does not get.
pub(crate) fn report_withheld<'a>(paths: impl Iterator<Item = &'a Path>) {
    let mut files = PathList::<MAX_NAMED>::default();
    let mut git_files = PathList::<MAX_NAMED>::default();
    let mut has_pack = false;
    for path in paths {
        // Only the repository of a linked worktree lies outside the directory.
        if path.is_absolute() || path.iter().any(names::is_dot_git) {
            has_pack |= path.extension() == Some("pack".as_ref());
            git_files.push(path.display().to_string());
        } else {
            files.push(path.display().to_string());
        }
    }
    if !files.is_empty() {
        display::notice(&format!(
            "Withheld from the sandbox: {files}. To share one, add --share PATH."
        ));
    }
    if !git_files.is_empty() {
        display::notice(&format!(
            "Withheld from the sandbox: anything that may be a credential in {git_files}."
        ));
    }
    if has_pack {
        display::notice(
            "The withheld pack file contains a copy of a credential file, so git in the sandbox cannot read the \
             history in that pack. Use --copy, or drop any stash of the file and run \
             `git reflog expire --expire-unreachable=now --all && git gc --prune=now`.",
        );
    }
}

/// The failure for a command that got both a sandbox ID and options for creating a sandbox.
pub(crate) fn options_conflict_with_id() -> Failure {
    Reason::InvalidInput
        .because("options for a new sandbox cannot be used with a sandbox ID")
        .hint("remove either the options or the ID")
}

/// Resolves `--repo`. An existing directory becomes an absolute path, even if it also looks like OWNER/NAME.
fn resolve_repository(repo: String) -> Result<String> {
    match std::fs::canonicalize(repo.strip_prefix("file://").unwrap_or(&repo)) {
        Ok(directory) => absolute_utf8(&directory),
        Err(error) if repo.starts_with(['.', '/']) => {
            Err(Reason::Setup.because(Failure::io(format_args!("clone {repo}"), error).message))
        }
        Err(_) => Ok(repo),
    }
}

fn absolute_utf8(directory: &Path) -> Result<String> {
    let path = std::path::absolute(directory)
        .map_err(|error| Failure::io("resolve the directory", error))?;
    path.into_os_string().into_string().map_err(|_| {
        Reason::InvalidInput
            .because(format!("the path {} is not UTF-8", directory.display()))
            .hint("rename the directory")
    })
}

/// Follows a create stream until the sandbox is ready. Returns the sandbox, and whether it already existed.
pub(crate) async fn wait_until_ready(
    stream: &mut Streaming<CreateResponse>,
    on_progress: &(dyn Fn(Progress) + Sync),
) -> Result<(Sandbox, bool)> {
    loop {
        let response = stream.message().await?.unwrap_or_default();
        if let Some(reloaded) = &response.reloaded {
            report_reload(reloaded);
        }
        match response.event {
            Some(Event::Ready(sandbox)) => return Ok((sandbox, response.existed)),
            Some(Event::Progress(progress)) => on_progress(progress),
            None => {
                return Err(Reason::Unavailable
                    .because("the controller stopped before the sandbox was ready"));
            }
        }
    }
}

/// Looks up a sandbox by ID or name.
pub(crate) async fn get(client: &Client, sandbox: String) -> Result<Sandbox> {
    let request = InspectRequest {
        sandbox,
        usage: false,
    };
    let response = client.sandboxes().inspect(request).await?;
    Ok(response.into_inner().sandbox.unwrap_or_default())
}

pub(crate) async fn find_by_labels(client: &Client, labels: Vec<String>) -> Result<Vec<Sandbox>> {
    let request = ListSandboxesRequest { labels };
    let response = client.sandboxes().list_sandboxes(request).await?;
    Ok(response.into_inner().sandboxes)
}

pub(crate) async fn list(client: &Client, args: List) -> Result<()> {
    let sandboxes = find_by_labels(client, args.label).await?;
    if args.listing.json {
        display::json(&sandboxes.iter().map(to_json).collect());
    } else {
        let header = [
            "ID", "NAME", "BACKEND", "STATE", "MODE", "TEAM", "CREATED", "IMAGE", "FOLDER",
        ];
        display::table_with_header(header, sandboxes.into_iter().map(to_row));
    }
    Ok(())
}

fn to_row(sandbox: Sandbox) -> [String; 9] {
    let state = if sandbox.lease_ended {
        format!("{} (lease ended)", sandbox.state)
    } else {
        sandbox.state
    };
    [
        sandbox.id,
        sandbox.name,
        sandbox.backend,
        state,
        sandbox.mode,
        sandbox.team,
        display::time(sandbox.created_ms),
        sandbox.image.unwrap_or_default(),
        sandbox.mount.or(sandbox.copied_from).unwrap_or_default(),
    ]
}

pub(crate) async fn inspect(client: &Client, id: String, listing: OutputOptions) -> Result<()> {
    let request = InspectRequest {
        sandbox: id,
        usage: true,
    };
    let response = client.sandboxes().inspect(request).await?;
    let sandbox = response.into_inner().sandbox.unwrap_or_default();
    let mut object = to_json(&sandbox);
    object["redirected"] = sandbox.redirected.into();
    object["cpu_time_ms"] = sandbox.cpu_time_ms.into();
    object["peak_memory_bytes"] = sandbox.peak_memory_bytes.into();
    object["disk_used_bytes"] = sandbox.disk_used_bytes.into();
    display::object(&object, listing);
    Ok(())
}

pub(crate) async fn update(client: &Client, args: Update) -> Result<()> {
    let rules = [&args.allow, &args.ask, &args.deny, &args.remove_rule];
    if rules.iter().any(|rules| !rules.is_empty()) {
        client.require_current_api("change rules")?;
    }
    let becomes_read_only = args.mode.as_deref() == Some("read_only");
    let request = UpdateRequest {
        restriction: None,
        sandbox: args.id.clone(),
        mode: args.mode,
        allow_hosts: args.allow_host,
        allow_private: args.allow_private,
        remove_hosts: args.remove_host,
        reload: args.reload,
        allow_rules: args.allow,
        ask_rules: args.ask,
        deny_rules: args.deny,
        remove_rules: args.remove_rule,
        lifetimes: Some(args.lifetimes.into()),
    };
    let response = client.sandboxes().update(request).await?.into_inner();
    if let Some(reloaded) = &response.reloaded {
        report_reload(reloaded);
    }
    if becomes_read_only {
        for rule in get(client, args.id).await?.allow {
            display::notice(&format!(
                "Allow rules take precedence over the mode, so this still runs: {rule}"
            ));
        }
    }
    Ok(())
}

fn report_reload(reloaded: &Reloaded) {
    let changed = if reloaded.changed.is_empty() {
        "nothing".into()
    } else {
        reloaded.changed.join(", ")
    };
    display::notice(&format!("Reloaded the profile. Changed: {changed}."));
    if !reloaded.needs_new_sandbox.is_empty() {
        let settings = reloaded.needs_new_sandbox.join(", ");
        display::notice(&format!(
            "Not applied, because they need a new sandbox: {settings}."
        ));
    }
    for note in &reloaded.notes {
        display::notice(note);
    }
}

pub(crate) async fn pause(client: &Client, sandbox: String) -> Result<()> {
    client.sandboxes().pause(PauseRequest { sandbox }).await?;
    Ok(())
}

pub(crate) async fn resume(client: &Client, sandbox: String) -> Result<()> {
    client.sandboxes().resume(ResumeRequest { sandbox }).await?;
    Ok(())
}

pub(crate) async fn remove(client: &Client, sandbox: String) -> Result<()> {
    let request = RemoveRequest {
        sandbox,
        force: false,
    };
    client.sandboxes().remove(request).await?;
    Ok(())
}

pub(crate) async fn renew(
    client: &Client,
    sandboxes: Vec<String>,
    snapshots: Vec<String>,
) -> Result<()> {
    let request = RenewRequest {
        sandboxes,
        snapshots,
    };
    let response = client.sandboxes().renew(request).await?;
    let RenewResponse {
        missing,
        refused,
        missing_snapshots,
    } = response.into_inner();
    if let Some(name) = missing.first() {
        return Err(Reason::NotFound
            .because(format!("there is no sandbox {name:?}"))
            .hint("a sandbox is removed when its TTL expires, or a day after its lease ends"));
    }
    if let Some(name) = missing_snapshots.first() {
        return Err(Reason::NotFound
            .because(format!("there is no snapshot {name:?}"))
            .hint("a snapshot is removed when its TTL or its lease ends"));
    }
    if let Some(cause) = refused.into_values().next() {
        return Err(Reason::LeaseEnded
            .because(cause)
            .hint("remove another sandbox, or raise `max_sandboxes`"));
    }
    Ok(())
}

pub(crate) async fn prune(client: &Client, older_than: Option<DurationSetting>) -> Result<()> {
    let request = PruneRequest {
        older_than_ms: older_than.map(DurationSetting::ms),
    };
    let pruned = client.controller().prune(request).await?.into_inner();
    for id in &pruned.sandboxes {
        display::line(id);
    }
    display::notice(&format!(
        "Sandboxes removed: {}. Histories deleted: {}.",
        pruned.sandboxes.len(),
        pruned.histories
    ));
    Ok(())
}

fn to_json(sandbox: &Sandbox) -> Value {
    json!({
        "id": sandbox.id,
        "name": sandbox.name,
        "backend": sandbox.backend,
        "state": sandbox.state,
        "team": sandbox.team,
        "labels": sandbox.labels,
        "expires": sandbox.expires_ms.map(display::time),
        "idle_ms": sandbox.idle_ms,
        "lease_ms": sandbox.lease_ms,
        "lease_ended": sandbox.lease_ended.then_some(true),
        "kept_until": sandbox.deletion_ms.map(display::time),
        "profile": sandbox.profile,
        "mode": sandbox.mode,
        "created": display::time(sandbox.created_ms),
        "image": sandbox.image,
        "workspace": sandbox.workspace,
        "working_directory": sandbox.working_directory,
        "mount": sandbox.mount,
        "copied_from": sandbox.copied_from,
        "checkpoints": sandbox.checkpoints,
        "withheld": sandbox.withheld,
        "user": sandbox.user,
        "memory": sandbox.memory,
        "cpus": sandbox.cpus,
        "pids": sandbox.pids,
        "disk": sandbox.disk,
        "container": sandbox.container,
        "pod": sandbox.pod,
        "claim": sandbox.claim,
        "storage": sandbox.storage_warning.as_ref().map(|warning| &warning.message),
        "transport": sandbox.transport,
        "user_mode": sandbox.user_mode,
        "daemon_pid": sandbox.daemon_pid,
        "address": sandbox.address,
        "language_servers": Vec::from_iter(sandbox.language_servers.iter().map(|server| &server.name)),
        "allow_hosts": sandbox.allow_hosts,
        "allow_private": sandbox.allow_private,
        "only_hosts": sandbox.only_hosts.as_ref().map(|only| &only.hosts),
        "group": sandbox.group,
        "hostname": sandbox.hostname,
        "allow": sandbox.allow,
        "ask": sandbox.ask,
        "deny": sandbox.deny,
    })
}
