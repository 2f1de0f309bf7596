//! Provides the MCP server with its sandbox: finds or creates it on first use, and keeps its lease alive.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use sandboxctl_host::lock;
use sandboxctl_sandbox::Backends;
use sandboxctl_server::{
    client::{Client, Target},
    mcp::{Context, SandboxSource},
};
use sandboxd_proto::{
    Reason, Result,
    controller::{
        CreateRequest, GetInstructionsRequest, KeepRequest, Lifetimes, ListToolsRequest,
        ListToolsResponse, Progress, Sandbox, Tool, UpdateRequest, View,
    },
};
use tokio::{
    sync::{OnceCell, watch},
    time,
};

use super::identity::SandboxIdentity;
use crate::{display, sandboxes};

/// No later session reuses the sandbox of `--new`, so it stops after this long without one.
const IDLE_AFTER_SESSION: Duration = Duration::from_secs(600);

/// The sandbox of one `sandboxctl mcp` process, and the connection to its controller.
pub(super) struct SessionSandbox {
    target: Target,
    backends: Backends,
    identity: SandboxIdentity,
    client: Mutex<Option<Client>>,
    /// The ID of the sandbox that this session created or reused. The cell is replaced if that sandbox is removed.
    acquired: Mutex<Arc<OnceCell<String>>>,
    /// The lease that an earlier session gave the reused sandbox. This session must renew it too.
    inherited_lease_ms: OnceLock<u64>,
}

impl SessionSandbox {
    pub(super) fn new(target: Target, backends: Backends, identity: SandboxIdentity) -> Self {
        Self {
            target,
            backends,
            identity,
            client: Mutex::default(),
            acquired: Mutex::default(),
            inherited_lease_ms: OnceLock::new(),
        }
    }

    /// Returns the sandbox that the command line names, that a caller's token is for, or that was already acquired.
    fn known_id(&self, client: &Client) -> Option<String> {
        let explicit_id = self.identity.explicit_id.clone();
        explicit_id
            .or_else(|| client.status.sandbox.clone())
            .or_else(|| self.acquired_id())
    }

    fn acquired_id(&self) -> Option<String> {
        lock(&self.acquired).get().cloned()
    }

    /// Returns the connection to the controller, and reconnects if it has closed.
    async fn client(&self) -> Result<Client> {
        let cached = lock(&self.client).clone();
        if let Some(client) = cached
            && !client.is_closed()
        {
            return Ok(client);
        }
        let client = self.target.connect().await?;
        *lock(&self.client) = Some(client.clone());
        Ok(client)
    }

    /// Looks up the sandbox of an earlier session, if this one is to reuse it.
    async fn find_reusable(&self, client: &Client) -> Result<Option<Sandbox>> {
        let Some(name) = self.identity.reusable_name() else {
            return Ok(None);
        };
        match sandboxes::get(client, name.clone()).await {
            Ok(sandbox) if sandbox.name == *name && sandbox.state != "removing" => {
                Ok(Some(sandbox))
            }
            Err(failure) if failure.reason != Reason::NotFound => Err(failure),
            _ => Ok(None),
        }
    }

    /// Returns the shorter of this session's lease and the inherited one. Zero means no lease.
    fn lease_ms(&self) -> Option<u64> {
        let own = self
            .identity
            .options
            .lifetimes
            .lease
            .map(|lease| lease.ms());
        let inherited = self.inherited_lease_ms.get().copied();
        let leases = [own, inherited].into_iter().flatten();
        leases.filter(|ms| *ms > 0).min()
    }

    /// Renews the sandbox's lease, if it has one, for as long as this process runs.
    pub(super) async fn keep_lease_alive(self: Arc<Self>) {
        if self.identity.explicit_id.is_none()
            && let Ok(client) = self.client().await
            && let Ok(Some(existing)) = self.find_reusable(&client).await
        {
            let _ = self.inherited_lease_ms.set(existing.lease_ms.unwrap_or(0));
        }
        let Some(lease_ms) = self.lease_ms() else {
            return;
        };
        loop {
            if let Some(sandbox) = self.sandbox_to_renew()
                && let Ok(client) = self.client().await
            {
                let _ = sandboxes::renew(&client, vec![sandbox], Vec::new()).await;
            }
            time::sleep(Duration::from_millis(lease_ms / 3)).await;
        }
    }

    /// Keeps a sandbox that is to stop after its session from being idle, for as long as this process runs.
    pub(super) async fn keep_active(self: Arc<Self>) {
        while self.identity.stops_after_session() {
            time::sleep(IDLE_AFTER_SESSION / 3).await;
            if let Some(sandbox) = self.acquired_id()
                && let Ok(client) = self.client().await
                && let Ok(current) = sandboxes::get(&client, sandbox.clone()).await
                && current.idle_ms == Some(IDLE_AFTER_SESSION.as_millis() as u64)
            {
                // For a sandbox that is already kept, this does nothing but count as a use.
                let request = KeepRequest {
                    sandbox,
                    ..Default::default()
                };
                let _ = client.sandboxes().keep(request).await;
            }
        }
    }

    fn sandbox_to_renew(&self) -> Option<String> {
        let explicit_id = self.identity.explicit_id.clone();
        explicit_id
            .or_else(|| self.acquired_id())
            .or_else(|| self.identity.reusable_name().cloned())
    }

    /// Whether the profile may be enough to list the tools, so that no sandbox has to start yet.
    async fn can_list_from_profile(&self, client: &Client) -> Result<bool> {
        if self.acquired_id().is_some() {
            // The session's sandbox has been removed, and only a tool call creates another.
            return Ok(true);
        }
        let options = &self.identity.options;
        if !options.lsp.is_empty() || options.from.is_some() {
            return Ok(false);
        }
        // An earlier sandbox is acquired first, so that the list is that of its reloaded profile.
        Ok(self.find_reusable(client).await?.is_none())
    }
}

#[tonic::async_trait]
impl SandboxSource for SessionSandbox {
    async fn connect(&self, _: &Context) -> Result<Client> {
        self.client().await
    }

    async fn list_tools(&self, client: &Client) -> Result<Vec<Tool>> {
        if let Some(id) = self.known_id(client) {
            match request_tools(client, Some(id), None).await {
                Ok(response) => return Ok(log_notes(response)),
                Err(failure)
                    if failure.reason == Reason::NotFound && self.acquired_id().is_some() => {}
                Err(failure) => return Err(failure),
            }
        }
        if self.can_list_from_profile(client).await? {
            let profile = self.identity.options.profile.clone();
            let response = request_tools(client, None, profile).await?;
            if !response.needs_sandbox || self.acquired_id().is_some() {
                return Ok(log_notes(response));
            }
        }
        let id = self
            .ensure_sandbox(client, watch::Sender::default())
            .await?;
        let response = request_tools(client, Some(id), None).await?;
        Ok(log_notes(response))
    }

    async fn instructions_request(&self, client: &Client) -> Result<GetInstructionsRequest> {
        let existing = match self.known_id(client) {
            Some(id) => Some(id),
            None => self.find_reusable(client).await?.map(|sandbox| sandbox.id),
        };
        if let Some(sandbox) = existing {
            // The description must be that of the reloaded profile.
            let sandbox = self
                .ensure_sandbox(client, watch::Sender::default())
                .await
                .unwrap_or(sandbox);
            return Ok(GetInstructionsRequest {
                sandbox,
                options: None,
            });
        }
        let options = self.identity.options.clone();
        let request =
            sandboxes::create_request(client, &self.backends, options, CreateRequest::default())?;
        Ok(GetInstructionsRequest {
            sandbox: String::new(),
            options: Some(request),
        })
    }

    async fn ensure_sandbox(
        &self,
        client: &Client,
        status: watch::Sender<String>,
    ) -> Result<String> {
        if let Some(id) = self.known_id(client) {
            if self.lease_ms().is_some() {
                // The lease may have ended while the machine slept. If renewal fails, the call reports why.
                let _ = sandboxes::renew(client, vec![id.clone()], Vec::new()).await;
            }
            return Ok(id);
        }
        // Reject a sandbox with other options now, before the create request reloads it.
        if let Some(existing) = self.find_reusable(client).await? {
            self.identity.verify(&existing)?;
        }
        let acquired = lock(&self.acquired).clone();
        let client = client.clone();
        let backends = self.backends.clone();
        let identity = self.identity.clone();
        // A separate task, so that the sandbox is still created if this request times out.
        let task = tokio::spawn(async move {
            status.send_replace("starting the sandbox".into());
            let acquire = || create_or_reuse(&client, &backends, &identity, &status);
            let id = acquired.get_or_try_init(acquire).await.cloned();
            status.send_replace("running".into());
            id
        });
        task.await
            .map_err(|error| Reason::Internal.because(error.to_string()))?
    }

    fn forget_sandbox(&self, sandbox: &str) -> bool {
        let mut acquired = lock(&self.acquired);
        let is_acquired = acquired.get().is_some_and(|id| id == sandbox);
        if is_acquired {
            *acquired = Arc::default();
        }
        is_acquired
    }
}

/// Creates the sandbox, or reuses the one with its name if that has the same options. Returns its ID.
async fn create_or_reuse(
    client: &Client,
    backends: &Backends,
    identity: &SandboxIdentity,
    status: &watch::Sender<String>,
) -> Result<String> {
    let base = CreateRequest {
        if_absent: identity.reuse,
        reload: identity.reuse,
        ..Default::default()
    };
    let on_progress = |progress| {
        status.send_replace(format_progress(progress));
    };
    let options = identity.options.clone();
    let id = sandboxes::create(client, backends, options, base, &on_progress)
        .await?
        .id;
    let sandbox = sandboxes::get(client, id.clone()).await?;
    identity.verify(&sandbox)?;
    if identity.stops_after_session() && sandbox.idle_ms.is_none() {
        let lifetimes = Lifetimes {
            idle_ms: Some(IDLE_AFTER_SESSION.as_millis() as u64),
            ..Default::default()
        };
        let request = UpdateRequest {
            sandbox: id.clone(),
            lifetimes: Some(lifetimes),
            ..Default::default()
        };
        // A pod without a claim refuses, because it cannot be stopped. It then keeps running.
        let _ = client.sandboxes().update(request).await;
    }
    Ok(id)
}

fn format_progress(progress: Progress) -> String {
    match progress
        .done
        .saturating_mul(100)
        .checked_div(progress.total)
    {
        Some(percent) => format!("{}: {percent}%", progress.action),
        None => progress.action,
    }
}

async fn request_tools(
    client: &Client,
    sandbox: Option<String>,
    profile: Option<String>,
) -> Result<ListToolsResponse> {
    let request = ListToolsRequest {
        sandbox,
        profile,
        view: View::Fixed.into(),
        ..Default::default()
    };
    Ok(client.tools().list_tools(request).await?.into_inner())
}

/// Returns the tools. MCP has no field for the notes, so they go to standard error, which clients log.
fn log_notes(response: ListToolsResponse) -> Vec<Tool> {
    for note in &response.notes {
        display::notice(note);
    }
    response.tools
}
