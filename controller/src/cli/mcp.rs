//! `mcp`: which sandbox it serves, and its own descriptors.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex},
    time::Duration,
};

use rmcp::ServiceExt;
use sandboxd_proto::{
    Failure, Reason, Result,
    controller::{CreateRequest, ListToolsRequest, Progress, Tool},
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::{OnceCell, watch};

use super::{
    args::{Mcp, SandboxOptions},
    sandboxes,
};
use crate::{
    client::{Client, Target},
    lock,
    mcp::{Context, Server, Source},
};

/// How long the calls of a client that has gone have to be cancelled.
const FAREWELL: Duration = Duration::from_secs(2);

struct Own {
    target: Target,
    client: Mutex<Option<Client>>,
    options: SandboxOptions,
    /// It takes the sandbox that has the name in `options`, if there is one.
    reuses: bool,
    id: Arc<OnceCell<String>>,
}

pub(super) async fn serve(target: Target, Mcp { id, new, patience, mut options }: Mcp) -> Result<()> {
    let shape = shape(&options);
    if id.is_some() && (!shape.is_empty() || options.name.is_some()) {
        return Err(Reason::InvalidInput
            .because("options are for a new sandbox, and an ID is given")
            .hint("give one or the other"));
    }
    let here = std::env::current_dir().map_err(|error| Failure::io("find the working directory", error))?;
    let hash = Sha256::new()
        .chain_update(here.as_os_str().as_encoded_bytes())
        .chain_update(json!(shape).to_string())
        .finalize();
    options.name = options.name.or_else(|| (!new).then(|| format!("mcp-{}", hex::encode(&hash[..5]))));
    let folder = here.file_name().unwrap_or_default().to_string_lossy();
    options.label.insert(0, ("mcp".into(), format!("{folder:.60}")));

    let pipes = take_standard_streams().map_err(|error| Failure::io("take standard input and output", error))?;
    let own = Own { target, client: Mutex::default(), options, reuses: !new, id: Arc::new(OnceCell::new_with(id)) };
    let server = Server { source: Arc::new(own), patience, calls: Default::default() };
    let calls = server.calls.clone();
    let no_client = |error| {
        Reason::InvalidInput
            .because(format!("no MCP client has spoken: {error}"))
            .hint("name this command in an MCP client's settings")
    };
    let _ = server.serve(pipes).await.map_err(no_client)?.waiting().await;
    calls.close();
    let _ = tokio::time::timeout(FAREWELL, calls.wait()).await;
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
    let [copy, mount] = [copy, mount].map(|folder| folder.as_ref().map(|folder| folder.to_string_lossy()));
    let all = json!({
        "profile": profile.as_ref().filter(|name| *name != "default"), "backend": backend, "image": image, "mode": mode,
        "read_only_root": read_only_root, "copy": copy, "repo": repo, "mount": mount, "from": from, "workdir": workdir,
        "user": user, "env": env, "allow_host": options.allow_host, "lsp": options.lsp, "cpus": options.cpus,
        "memory": options.memory.map(|size| size.0), "pids": options.pids,
    });
    let given = all
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, value)| ![json!(null), json!([]), json!(false)].contains(value));
    given.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// From here on, whatever this process or a child prints goes to standard error, and whatever reads gets nothing.
fn take_standard_streams() -> io::Result<(tokio::fs::File, tokio::fs::File)> {
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    Ok((File::from(input).into(), File::from(output).into()))
}

impl Own {
    /// A caller's token names it.
    fn known(&self, client: &Client) -> Option<String> {
        self.id.get().cloned().or_else(|| client.status.sandbox.clone())
    }
}

#[tonic::async_trait]
impl Source for Own {
    async fn connect(&self, _: &Context) -> Result<Client> {
        if let Some(client) = lock(&self.client).clone().filter(|client| !client.is_closed()) {
            return Ok(client);
        }
        let client = self.target.connect().await?;
        Ok(lock(&self.client).insert(client).clone())
    }

    async fn tools(&self, client: &Client) -> Result<Vec<Tool>> {
        let list = async |sandbox, profile| {
            Ok(client.tools().list_tools(ListToolsRequest { sandbox, profile }).await?.into_inner().tools)
        };
        if let Some(id) = self.known(client) {
            return list(Some(id), None).await;
        }
        if self.reuses
            && let Ok(tools) = list(self.options.name.clone(), None).await
        {
            return Ok(tools);
        }
        if self.options.lsp.is_empty() && self.options.from.is_none() {
            return list(None, self.options.profile.clone()).await;
        }
        list(Some(self.sandbox(client, watch::Sender::default()).await?), None).await
    }

    async fn sandbox(&self, client: &Client, news: watch::Sender<String>) -> Result<String> {
        if let Some(id) = self.known(client) {
            return Ok(id);
        }
        let (id, client, options) = (self.id.clone(), client.clone(), self.options.clone());
        let request = CreateRequest { if_absent: self.reuses, ..Default::default() };
        let make = async move {
            news.send_replace("starting the sandbox".into());
            let show = |Progress { action, done, total, .. }| {
                let share = done.saturating_mul(100).checked_div(total).map(|share| format!(": {share}%"));
                news.send_replace(action + &share.unwrap_or_default());
            };
            let made = id
                .get_or_try_init(async || Ok(sandboxes::create(&client, options, request, &show).await?.id))
                .await
                .cloned();
            news.send_replace("running".into());
            made
        };
        tokio::spawn(make).await.map_err(|error| Reason::Internal.because(error.to_string()))?
    }
}
