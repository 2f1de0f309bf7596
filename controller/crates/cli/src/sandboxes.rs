//! `create`, `ls`, `inspect`, `update`, `renew`, `rm` and `prune`.

use std::path::{Path, PathBuf};

use sandboxctl_config::Span;
use sandboxctl_host::home::Home;
use sandboxctl_sandbox as sandbox;
use sandboxctl_server::client::Client;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{create_response::Event, *},
    host_files::names,
};
use serde_json::{Value, json};
use tonic::Streaming;

use super::{
    args::{LifetimeOptions, Listing, SandboxOptions},
    copy, display,
    project::Project,
};

pub(super) struct Created {
    pub id: String,
    /// A throwaway sandbox lasts as long as this is open.
    _stream: Streaming<CreateResponse>,
}

impl From<LifetimeOptions> for Lifetimes {
    fn from(LifetimeOptions { ttl, idle, lease }: LifetimeOptions) -> Self {
        Self {
            ttl_ms: ttl.map(Span::ms),
            idle_ms: idle.map(Span::ms),
            lease_ms: lease.map(Span::ms),
        }
    }
}

/// `rest` has what the options do not say.
pub(super) async fn create(
    client: &Client,
    options: SandboxOptions,
    rest: CreateRequest,
    show: &(dyn Fn(Progress) + Sync),
) -> Result<Created> {
    let open_project = |folder| Project::open(folder, &options.share, &Home::from_env()?);
    let project = options.copy.as_deref().map(open_project).transpose()?;
    let repo = options.repo.map(repository).transpose()?;
    if !client.is_local
        && (options.mount.is_some() || repo.as_ref().is_some_and(|repo| repo.starts_with('/')))
    {
        return Err(Reason::InvalidInput
            .because("a remote controller does not see this machine's folders")
            .hint("use --copy"));
    }
    let request = CreateRequest {
        profile: options.profile,
        name: options.name,
        backend: options.backend,
        image: options.image,
        pull: options.pull,
        mode: options.mode,
        mount: options.mount.as_deref().map(absolute).transpose()?,
        share: if project.is_some() {
            Vec::new()
        } else {
            options.share
        },
        working_directory: options.workdir,
        user: options.user,
        env: options.env.into_iter().collect(),
        memory: options.memory.map(|size| size.0),
        cpus: options.cpus,
        pids: options.pids,
        memory_scope: options.memory_scope,
        read_only_root: options.read_only_root,
        provisional: project.is_some(),
        allow_hosts: options.allow_host,
        languages: options.lsp,
        repo,
        host_env: client.is_local.then(sandbox::host_env).unwrap_or_default(),
        labels: options.label.into_iter().collect(),
        lifetimes: Some(options.lifetimes.into()),
        snapshot: options.from,
        ..rest
    };
    let is_kept = !request.ephemeral;
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let (sandbox, existed) = ready(&mut stream, show).await?;
    if is_kept && ends_with_its_pod(&sandbox) {
        let action =
            "note: the workspace ends with the pod; `kubernetes.storage_class` puts it on a claim"
                .into();
        show(Progress {
            action,
            announcement: true,
            ..Default::default()
        });
    }
    report_withheld(sandbox.withheld.iter().map(Path::new));
    if let Some(project) = project.filter(|_| !existed) {
        report_withheld(project.withheld.iter().map(PathBuf::as_path));
        let copied = copy::upload(
            client,
            &sandbox.id,
            ".",
            sandbox.workspace(),
            move |packer| project.pack(packer),
        )
        .await;
        if let Err(failure) = copied {
            let _ = client
                .sandboxes()
                .remove(RemoveRequest {
                    sandbox: sandbox.id,
                    force: false,
                })
                .await;
            return Err(failure);
        }
        client
            .sandboxes()
            .keep(KeepRequest {
                sandbox: sandbox.id.clone(),
            })
            .await?;
    }
    Ok(Created {
        id: sandbox.id,
        _stream: stream,
    })
}

/// Names the files of a shared folder that the sandbox does not get.
fn report_withheld<'a>(paths: impl Iterator<Item = &'a Path>) {
    const MAX_NAMED: usize = 20;
    let list = |paths: &[&Path]| {
        let names: Vec<_> = paths
            .iter()
            .take(MAX_NAMED)
            .map(|path| path.display().to_string())
            .collect();
        let rest = if paths.len() > MAX_NAMED {
            format!(" and {} more", paths.len() - MAX_NAMED)
        } else {
            String::new()
        };
        names.join(", ") + &rest
    };
    let (in_git, files): (Vec<_>, Vec<_>) =
        paths.partition(|path| path.iter().any(names::is_dot_git));
    let has_pack = in_git
        .iter()
        .any(|path| path.extension() == Some("pack".as_ref()));
    if !files.is_empty() {
        display::tell(&format!(
            "Withheld from the sandbox: {}. To share one, add --share PATH.",
            list(&files)
        ));
    }
    if !in_git.is_empty() {
        display::tell(&format!(
            "Withheld from the sandbox: anything that may be a credential in {}.",
            list(&in_git)
        ));
    }
    if has_pack {
        display::tell(
            "That pack holds a copy of a credential file, so git in the sandbox cannot read the history in it. Use \
             --copy, or drop any stash of the file and run `git gc --prune=now`.",
        );
    }
}

pub(super) fn options_with_id() -> Failure {
    Reason::InvalidInput
        .because("options are for a new sandbox, and an ID is given")
        .hint("give one or the other")
}

/// A folder that exists is meant as a folder.
fn repository(given: String) -> Result<String> {
    match std::fs::canonicalize(given.strip_prefix("file://").unwrap_or(&given)) {
        Ok(folder) => absolute(&folder),
        Err(error) if given.starts_with(['.', '/']) => {
            Err(Reason::Setup.because(Failure::io(format_args!("clone {given}"), error).message))
        }
        Err(_) => Ok(given),
    }
}

fn absolute(folder: &Path) -> Result<String> {
    let path =
        std::path::absolute(folder).map_err(|error| Failure::io("find the folder", error))?;
    let not_text = |_| {
        Reason::InvalidInput
            .because(format!("the name of {} is not UTF-8", folder.display()))
            .hint("rename it")
    };
    path.into_os_string().into_string().map_err(not_text)
}

/// With whether it was there before.
pub(super) async fn ready(
    stream: &mut Streaming<CreateResponse>,
    show: &(dyn Fn(Progress) + Sync),
) -> Result<(Sandbox, bool)> {
    loop {
        let CreateResponse {
            event,
            existed,
            reloaded,
            ..
        } = stream.message().await?.unwrap_or_default();
        if let Some(reloaded) = reloaded {
            report_reload(&reloaded);
        }
        match event {
            Some(Event::Ready(sandbox)) => return Ok((sandbox, existed)),
            Some(Event::Progress(progress)) => show(progress),
            None => {
                return Err(Reason::Unavailable
                    .because("the controller stopped before the sandbox was ready"));
            }
        }
    }
}

pub(super) async fn list(client: &Client, labels: Vec<String>, listing: Listing) -> Result<()> {
    let sandboxes = client
        .sandboxes()
        .list_sandboxes(ListSandboxesRequest { labels })
        .await?
        .into_inner()
        .sandboxes;
    if listing.json {
        display::json(&sandboxes.iter().map(facts).collect());
        return Ok(());
    }
    let heading = [
        "ID", "NAME", "BACKEND", "STATE", "MODE", "TEAM", "CREATED", "IMAGE",
    ]
    .map(str::to_owned);
    let row = |s: Sandbox| {
        let state = if s.lease_ended {
            format!("{} (lease ended)", s.state)
        } else {
            s.state
        };
        [
            s.id,
            s.name,
            s.backend,
            state,
            s.mode,
            s.team,
            display::time(s.created_ms),
            s.image.unwrap_or_default(),
        ]
    };
    display::table([heading].into_iter().chain(sandboxes.into_iter().map(row)));
    Ok(())
}

pub(super) async fn inspect(client: &Client, sandbox: String, listing: Listing) -> Result<()> {
    let sandbox = client
        .sandboxes()
        .inspect(InspectRequest { sandbox })
        .await?
        .into_inner()
        .sandbox;
    display::facts(&facts(&sandbox.unwrap_or_default()), listing);
    Ok(())
}

pub(super) async fn update(client: &Client, request: UpdateRequest) -> Result<()> {
    let (sandbox, is_brake) = (request.sandbox.clone(), request.mode() == "read_only");
    if let Some(reloaded) = client
        .sandboxes()
        .update(request)
        .await?
        .into_inner()
        .reloaded
    {
        report_reload(&reloaded);
    }
    if is_brake {
        let allow = client
            .sandboxes()
            .inspect(InspectRequest { sandbox })
            .await?
            .into_inner()
            .sandbox
            .unwrap_or_default()
            .allow;
        allow.iter().for_each(|rule| {
            display::tell(&format!(
                "Rules come before the mode, so this still runs: {rule}"
            ))
        });
    }
    Ok(())
}

fn report_reload(reloaded: &Reloaded) {
    let changed = if reloaded.changed.is_empty() {
        "nothing".into()
    } else {
        reloaded.changed.join(", ")
    };
    display::tell(&format!("Reloaded the profile. Changed: {changed}."));
    if !reloaded.needs_new_sandbox.is_empty() {
        let settings = reloaded.needs_new_sandbox.join(", ");
        display::tell(&format!(
            "Not applied, because they need a new sandbox: {settings}."
        ));
    }
    for note in &reloaded.notes {
        display::tell(note);
    }
}

/// One that cannot be removed does not keep the others.
pub(super) async fn remove(
    client: &Client,
    mut ids: Vec<String>,
    labels: Vec<String>,
    force: bool,
) -> Result<u8> {
    if !labels.is_empty() {
        let labelled = client
            .sandboxes()
            .list_sandboxes(ListSandboxesRequest { labels })
            .await?
            .into_inner()
            .sandboxes;
        ids.extend(
            labelled
                .into_iter()
                .map(|sandbox| sandbox.id)
                .inspect(|id| display::line(id)),
        );
    }
    let removals = ids.into_iter().map(async |sandbox| {
        client
            .sandboxes()
            .remove(RemoveRequest { sandbox, force })
            .await
    });
    let failures = futures_util::future::join_all(removals)
        .await
        .into_iter()
        .filter_map(Result::err);
    Ok(u8::from(
        failures
            .map(|status| display::complain(&status.into()))
            .count()
            > 0,
    ))
}

pub(super) async fn renew(client: &Client, sandboxes: Vec<String>) -> Result<()> {
    let RenewResponse { missing, refused } = client
        .sandboxes()
        .renew(RenewRequest { sandboxes })
        .await?
        .into_inner();
    if let Some(name) = missing.first() {
        return Err(Reason::NotFound
            .because(format!("there is no sandbox {name:?}"))
            .hint("one is deleted when its TTL ends, or a day after its lease does"));
    }
    match refused.into_values().next() {
        Some(cause) => Err(Reason::LeaseEnded
            .because(cause)
            .hint("remove another sandbox, or raise `max_sandboxes`")),
        None => Ok(()),
    }
}

pub(super) async fn prune(client: &Client, older_than: Option<Span>) -> Result<()> {
    let request = PruneRequest {
        older_than_ms: older_than.map(Span::ms),
    };
    let PruneResponse {
        sandboxes,
        histories,
    } = client.controller().prune(request).await?.into_inner();
    sandboxes.iter().for_each(|id| display::line(id));
    display::tell(&format!(
        "Sandboxes removed: {}. Histories forgotten: {histories}.",
        sandboxes.len()
    ));
    Ok(())
}

fn ends_with_its_pod(sandbox: &Sandbox) -> bool {
    sandbox.pod.is_some() && sandbox.claim.is_none()
}

fn facts(sandbox: &Sandbox) -> Value {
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
        "withheld": sandbox.withheld,
        "user": sandbox.user,
        "memory": sandbox.memory,
        "cpus": sandbox.cpus,
        "pids": sandbox.pids,
        "container": sandbox.container,
        "pod": sandbox.pod,
        "claim": sandbox.claim,
        "storage": ends_with_its_pod(sandbox).then_some("the workspace ends with the pod"),
        "transport": sandbox.transport,
        "daemon_pid": sandbox.daemon_pid,
        "address": sandbox.address,
        "language_servers": Vec::from_iter(sandbox.language_servers.iter().map(|server| &server.name)),
        "allow_hosts": sandbox.allow_hosts,
        "allow": sandbox.allow,
        "ask": sandbox.ask,
        "deny": sandbox.deny,
    })
}
