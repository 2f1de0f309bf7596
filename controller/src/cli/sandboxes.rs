//! `create`, `ls`, `inspect` and `rm`.

use std::{collections::BTreeMap, env, path::Path};

use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{create_response::Event, *},
};
use serde_json::{Value, json};
use tonic::Streaming;

use super::{
    args::{Listing, SandboxOptions},
    bar::Bar,
    client::Client,
    copy, display,
    project::Project,
};

/// What locates the user's engine and toolchains. None of it enters a sandbox.
const LOCATORS: [&str; 6] = ["DOCKER_CERT_PATH", "DOCKER_CONFIG", "DOCKER_TLS_VERIFY", "HOME", "PATH", "RUSTUP_HOME"];

pub(super) struct Created {
    pub id: String,
    /// A throwaway sandbox lasts as long as this is open.
    _stream: Streaming<CreateResponse>,
}

pub(super) async fn create(client: &Client, options: SandboxOptions, ephemeral: bool) -> Result<Created> {
    let project = options.copy.as_deref().map(|folder| Project::open(folder, &client.home)).transpose()?;
    let request = CreateRequest {
        profile: options.profile,
        name: options.name,
        backend: options.backend,
        image: options.image,
        pull: options.pull,
        mode: options.mode,
        mount: options.mount.as_deref().map(absolute).transpose()?,
        working_directory: options.workdir,
        user: options.user,
        env: options.env.into_iter().collect(),
        memory: options.memory.map(|size| size.0),
        cpus: options.cpus,
        pids: options.pids,
        read_only_root: options.read_only_root,
        ephemeral,
        provisional: project.is_some(),
        allow_hosts: options.allow_host,
        languages: options.lsp,
        attach: None,
        trial: false,
        repo: options.repo.map(repository).transpose()?,
        host_env: host_env(),
    };
    let mut stream = client.sandboxes().create(request).await?.into_inner();
    let sandbox = ready(&mut stream).await?;
    if let Some(project) = project {
        let copied =
            copy::upload(client, &sandbox.id, ".", sandbox.workspace(), move |packer| project.pack(packer)).await;
        if let Err(failure) = copied {
            let _ = client.sandboxes().remove(RemoveRequest { sandbox: sandbox.id }).await;
            return Err(failure);
        }
        client.sandboxes().keep(KeepRequest { sandbox: sandbox.id.clone() }).await?;
    }
    Ok(Created { id: sandbox.id, _stream: stream })
}

pub(super) fn host_env() -> BTreeMap<String, String> {
    let set = |name: &str| Some((name.to_owned(), env::var(name).ok().filter(|value| !value.is_empty())?));
    let mut variables: BTreeMap<_, _> = LOCATORS.into_iter().filter_map(set).collect();
    // A context that cannot be read must fail where an engine is needed, and not fall to another engine.
    let engine = bollard::context::resolve_host("").unwrap_or_else(|error| format!("({error})"));
    variables.extend(Some(("DOCKER_HOST".to_owned(), engine)).filter(|(_, engine)| !engine.is_empty()));
    variables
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
    let path = std::path::absolute(folder).map_err(|error| Failure::io("find the folder", error))?;
    let not_text =
        |_| Reason::InvalidInput.because(format!("the name of {} is not UTF-8", folder.display())).hint("rename it");
    path.into_os_string().into_string().map_err(not_text)
}

pub(super) async fn ready(stream: &mut Streaming<CreateResponse>) -> Result<Sandbox> {
    let bar = Bar::default();
    loop {
        match stream.message().await?.and_then(|message| message.event) {
            Some(Event::Ready(sandbox)) => return Ok(sandbox),
            Some(Event::Progress(progress)) => bar.show(progress),
            None => return Err(Reason::Unavailable.because("the controller stopped before the sandbox was ready")),
        }
    }
}

pub(super) async fn list(client: &Client, listing: Listing) -> Result<()> {
    let sandboxes = client.sandboxes().list_sandboxes(ListSandboxesRequest {}).await?.into_inner().sandboxes;
    if listing.json {
        display::json(&sandboxes.iter().map(facts).collect());
        return Ok(());
    }
    let heading = ["ID", "NAME", "BACKEND", "STATE", "MODE", "CREATED", "IMAGE"].map(str::to_owned);
    let row = |s: Sandbox| {
        [s.id, s.name, s.backend, s.state, s.mode, display::time(s.created_ms), s.image.unwrap_or_default()]
    };
    display::table([heading].into_iter().chain(sandboxes.into_iter().map(row)));
    Ok(())
}

pub(super) async fn inspect(client: &Client, sandbox: String, listing: Listing) -> Result<()> {
    let sandbox = client.sandboxes().inspect(InspectRequest { sandbox }).await?.into_inner().sandbox;
    display::facts(&facts(&sandbox.unwrap_or_default()), listing);
    Ok(())
}

pub(super) async fn update(client: &Client, request: UpdateRequest) -> Result<()> {
    let (sandbox, is_brake) = (request.sandbox.clone(), request.mode() == "read_only");
    client.sandboxes().update(request).await?;
    if is_brake {
        let allow = client
            .sandboxes()
            .inspect(InspectRequest { sandbox })
            .await?
            .into_inner()
            .sandbox
            .unwrap_or_default()
            .allow;
        allow.iter().for_each(|rule| display::tell(&format!("Rules come before the mode, so this still runs: {rule}")));
    }
    Ok(())
}

/// One that cannot be removed does not keep the others.
pub(super) async fn remove(client: &Client, ids: Vec<String>) -> u8 {
    let removals = ids.into_iter().map(async |sandbox| client.sandboxes().remove(RemoveRequest { sandbox }).await);
    let failures = futures_util::future::join_all(removals).await.into_iter().filter_map(Result::err);
    u8::from(failures.map(|status| display::complain(&status.into())).count() > 0)
}

fn facts(sandbox: &Sandbox) -> Value {
    json!({
        "id": sandbox.id,
        "name": sandbox.name,
        "backend": sandbox.backend,
        "state": sandbox.state,
        "profile": sandbox.profile,
        "mode": sandbox.mode,
        "created": display::time(sandbox.created_ms),
        "image": sandbox.image,
        "workspace": sandbox.workspace,
        "working_directory": sandbox.working_directory,
        "mount": sandbox.mount,
        "user": sandbox.user,
        "memory": sandbox.memory,
        "cpus": sandbox.cpus,
        "pids": sandbox.pids,
        "container": sandbox.container,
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
