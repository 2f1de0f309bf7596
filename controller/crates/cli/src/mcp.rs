//! `mcp`: which sandbox it serves, and its own descriptors.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use rmcp::ServiceExt;
use sandboxctl_host::lock;
use sandboxctl_server::{
    client::{Client, Target},
    mcp::{Context, Server, Source, Stdio},
};
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{
        CreateRequest, InspectRequest, ListToolsRequest, ListToolsResponse, Progress, Sandbox,
        Tool, View,
    },
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{OnceCell, watch},
    time,
};
use tokio_util::sync::CancellationToken;

use super::{
    args::{Mcp, SandboxOptions},
    sandboxes,
};

/// How long the calls of a client that has gone have to be cancelled.
const FAREWELL: Duration = Duration::from_secs(2);
/// How long they may still take once the input has ended.
const GRACE: Duration = Duration::from_secs(1);
/// The label that holds a digest of the options.
const OPTIONS: &str = "mcp-options";

struct Own {
    target: Target,
    client: Mutex<Option<Client>>,
    options: SandboxOptions,
    /// It takes the sandbox that has the name in `options`, if there is one.
    reuses: bool,
    /// The label of a sandbox that is made with these options, if any is given with a name.
    digest: Option<String>,
    /// It serves this one and makes none.
    given: Option<String>,
    made: Mutex<Arc<OnceCell<String>>>,
    /// The lease that an earlier session gave the reused sandbox. This session must renew it too.
    inherited_lease_ms: OnceLock<u64>,
}

pub(super) async fn serve(
    target: Target,
    Mcp {
        id,
        new,
        patience,
        print_setting: _,
        mut options,
    }: Mcp,
) -> Result<()> {
    let shape = shape(&options);
    if id.is_some() && (!shape.is_empty() || options.name.is_some()) {
        return Err(sandboxes::options_with_id());
    }
    let here = std::env::current_dir()
        .map_err(|error| Failure::io("find the working directory", error))?;
    let hash = Sha256::new()
        .chain_update(here.as_os_str().as_encoded_bytes())
        .chain_update(json!(shape).to_string())
        .finalize();
    let is_named = options.name.is_some();
    options.name = options
        .name
        .or_else(|| (!new).then(|| format!("mcp-{}", hex::encode(&hash[..5]))));
    let folder = here.file_name().unwrap_or_default().to_string_lossy();
    options
        .label
        .insert(0, ("mcp".into(), format!("{folder:.60}")));

    let digest = Some(&shape)
        .filter(|shape| !shape.is_empty())
        .map(|shape| hex::encode(&Sha256::digest(json!(shape).to_string())[..8]));
    // A name that was not given already stands for the options.
    let digest = digest.filter(|_| is_named);
    options
        .label
        .extend(digest.clone().map(|digest| (OPTIONS.into(), digest)));

    let (input, output) = take_standard_streams()
        .map_err(|error| Failure::io("take standard input and output", error))?;
    let (ended, stop) = (CancellationToken::new(), CancellationToken::new());
    for kind in [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ] {
        let (mut signal, stop) = (
            signal(kind).map_err(|error| Failure::io("listen for signals", error))?,
            stop.clone(),
        );
        tokio::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
    }
    let own = Arc::new(Own {
        target,
        client: Mutex::default(),
        options,
        reuses: !new,
        digest,
        given: id,
        made: Mutex::default(),
        inherited_lease_ms: OnceLock::new(),
    });
    tokio::spawn(own.clone().hold_lease());
    let server = Server {
        source: own,
        patience,
        calls: Default::default(),
    };
    let calls = server.calls.clone();
    let no_client = |error| {
        Reason::InvalidInput
            .because(format!("no MCP client has spoken: {error}"))
            .hint("name this command in an MCP client's settings")
    };
    let serving = server
        .serve_with_ct(Stdio::new(input, output, ended.clone()), stop.clone())
        .await
        .map_err(no_client)?;
    tokio::spawn(async move {
        ended.cancelled().await;
        time::sleep(GRACE).await;
        stop.cancel();
    });
    let _ = serving.waiting().await;
    calls.close();
    let _ = time::timeout(FAREWELL, calls.wait()).await;
    Ok(())
}

/// The options that are given, of those that make one sandbox differ from another. A sandbox must not be reused with
/// rights that its options no longer give.
fn shape(options: &SandboxOptions) -> Vec<(String, serde_json::Value)> {
    let SandboxOptions {
        profile,
        backend,
        image,
        read_only_root,
        mode,
        copy,
        repo,
        mount,
        from,
        workdir,
        user,
        env,
        ..
    } = options;
    let [copy, mount] = [copy, mount].map(|folder| {
        folder.as_ref().map(|folder| {
            fs::canonicalize(folder)
                .unwrap_or_else(|_| folder.clone())
                .display()
                .to_string()
        })
    });
    let env = BTreeMap::from_iter(env.iter().cloned());
    let [hosts, languages] = [&options.allow_host, &options.lsp].map(BTreeSet::from_iter);
    let all = json!({
        "profile": profile.as_ref().filter(|name| *name != "default"), "backend": backend, "image": image, "mode": mode,
        "read_only_root": read_only_root, "copy": copy, "repo": repo, "mount": mount, "from": from, "workdir": workdir,
        "user": user, "env": env, "allow_host": hosts, "lsp": languages, "cpus": options.cpus,
        "memory": options.memory.map(|size| size.0), "pids": options.pids, "memory_scope": options.memory_scope,
        "share": BTreeSet::from_iter(&options.share),
    });
    let given =
        all.as_object().into_iter().flatten().filter(|(_, value)| {
            ![json!(null), json!([]), json!({}), json!(false)].contains(value)
        });
    given
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// From here on, whatever this process or a child prints goes to standard error, and whatever reads gets nothing.
fn take_standard_streams() -> io::Result<(File, File)> {
    let (input, output) = (
        io::stdin().as_fd().try_clone_to_owned()?,
        io::stdout().as_fd().try_clone_to_owned()?,
    );
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok((input.into(), output.into()))
}

impl Own {
    /// A caller's token names it.
    fn known(&self, client: &Client) -> Option<String> {
        self.given
            .clone()
            .or_else(|| client.status.sandbox.clone())
            .or_else(|| self.made())
    }

    fn made(&self) -> Option<String> {
        lock(&self.made).get().cloned()
    }

    async fn client(&self) -> Result<Client> {
        if let Some(client) = lock(&self.client)
            .clone()
            .filter(|client| !client.is_closed())
        {
            return Ok(client);
        }
        let client = self.target.connect().await?;
        Ok(lock(&self.client).insert(client).clone())
    }

    /// The sandbox that an earlier session made, if this one is to reuse it.
    async fn earlier_sandbox(&self, client: &Client) -> Result<Option<Sandbox>> {
        let Some(name) = self.options.name.as_ref().filter(|_| self.reuses) else {
            return Ok(None);
        };
        match inspect(client, name).await {
            Ok(sandbox) if sandbox.name == *name && sandbox.state != "removing" => {
                Ok(Some(sandbox))
            }
            Err(failure) if failure.reason != Reason::NotFound => Err(failure),
            _ => Ok(None),
        }
    }

    fn lease_ms(&self) -> Option<u64> {
        let own = self.options.lifetimes.lease.map(|lease| lease.ms());
        own.into_iter()
            .chain(self.inherited_lease_ms.get().copied())
            .filter(|ms| *ms > 0)
            .min()
    }

    async fn hold_lease(self: Arc<Self>) {
        if self.given.is_none()
            && let Ok(Some(earlier)) =
                async { self.earlier_sandbox(&self.client().await?).await }.await
        {
            let _ = self.inherited_lease_ms.set(earlier.lease_ms.unwrap_or(0));
        }
        let Some(lease) = self.lease_ms() else { return };
        loop {
            if let Some(id) = self
                .given
                .clone()
                .or_else(|| self.made())
                .or_else(|| self.options.name.clone().filter(|_| self.reuses))
            {
                let _ = async { sandboxes::renew(&self.client().await?, vec![id]).await }.await;
            }
            time::sleep(Duration::from_millis(lease / 3)).await;
        }
    }
}

/// Makes the sandbox, or takes the one that has its name if that was made with the options of `digest`.
async fn obtain(
    client: &Client,
    options: SandboxOptions,
    request: CreateRequest,
    digest: Option<String>,
    show: &(dyn Fn(Progress) + Sync),
) -> Result<String> {
    let id = sandboxes::create(client, options, request, show).await?.id;
    check_options(&inspect(client, &id).await?, digest.as_ref())?;
    Ok(id)
}

async fn inspect(client: &Client, sandbox: &str) -> Result<Sandbox> {
    let response = client
        .sandboxes()
        .inspect(InspectRequest {
            sandbox: sandbox.into(),
        })
        .await?;
    Ok(response.into_inner().sandbox.unwrap_or_default())
}

fn check_options(sandbox: &Sandbox, digest: Option<&String>) -> Result<()> {
    if sandbox.labels.get(OPTIONS) == digest {
        return Ok(());
    }
    Err(Reason::AlreadyExists
        .because(format!(
            "the sandbox {} was not made with the options of this `sandboxctl mcp`",
            sandbox.name
        ))
        .hint(format!(
            "give another --name, or serve it as it is with `sandboxctl mcp {}`",
            sandbox.name
        )))
}

/// A client has no place for the notes, so they go to its log.
fn noted(ListToolsResponse { tools, notes, .. }: ListToolsResponse) -> Vec<Tool> {
    notes.iter().for_each(|note| super::display::tell(note));
    tools
}

#[tonic::async_trait]
impl Source for Own {
    async fn connect(&self, _: &Context) -> Result<Client> {
        self.client().await
    }

    fn replace(&self, sandbox: &str) -> bool {
        let mut made = lock(&self.made);
        let is_own = made.get().is_some_and(|id| id == sandbox);
        if is_own {
            *made = Arc::default();
        }
        is_own
    }

    async fn tools(&self, client: &Client) -> Result<Vec<Tool>> {
        let list = async |sandbox, profile| {
            Ok(client
                .tools()
                .list_tools(ListToolsRequest {
                    sandbox,
                    profile,
                    view: View::Fixed.into(),
                    ..Default::default()
                })
                .await?
                .into_inner())
        };
        if let Some(id) = self.known(client) {
            let tools: Result<_> = list(Some(id), None).await.map(noted);
            if self.made().is_none()
                || !tools
                    .as_ref()
                    .is_err_and(|failure| failure.reason == Reason::NotFound)
            {
                return tools;
            }
        }
        // An earlier sandbox is taken over first, so that the list is that of its reloaded profile.
        let profile_tells_tools = self.options.lsp.is_empty() && self.options.from.is_none();
        if self.made().is_some()
            || profile_tells_tools && self.earlier_sandbox(client).await?.is_none()
        {
            let tools = list(None, self.options.profile.clone()).await?;
            if !tools.needs_sandbox || self.made().is_some() {
                return Ok(noted(tools));
            }
        }
        list(
            Some(self.sandbox(client, watch::Sender::default()).await?),
            None,
        )
        .await
        .map(noted)
    }

    async fn sandbox(&self, client: &Client, news: watch::Sender<String>) -> Result<String> {
        if let Some(id) = self.known(client) {
            if self.lease_ms().is_some() {
                // The lease may have ended while the machine slept. If this fails, the call says why.
                let _ = sandboxes::renew(client, vec![id.clone()]).await;
            }
            return Ok(id);
        }
        // A sandbox that was made with other options must be refused before it is reloaded.
        if let Some(earlier) = self.earlier_sandbox(client).await? {
            check_options(&earlier, self.digest.as_ref())?;
        }
        let (id, client, options, digest) = (
            lock(&self.made).clone(),
            client.clone(),
            self.options.clone(),
            self.digest.clone(),
        );
        let request = CreateRequest {
            if_absent: self.reuses,
            reload: self.reuses,
            ..Default::default()
        };
        let make = async move {
            news.send_replace("starting the sandbox".into());
            let show = |Progress {
                            action,
                            done,
                            total,
                            ..
                        }| {
                let share = done
                    .saturating_mul(100)
                    .checked_div(total)
                    .map(|share| format!(": {share}%"));
                news.send_replace(action + &share.unwrap_or_default());
            };
            let made = id
                .get_or_try_init(|| obtain(&client, options, request, digest, &show))
                .await
                .cloned();
            news.send_replace("running".into());
            made
        };
        tokio::spawn(make)
            .await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }
}
