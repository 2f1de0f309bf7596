//! The `attached` backend: a daemon that someone else started and isolates.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::Duration,
};

use sandboxctl_host::progress::ProgressReporter;
use sandboxd_proto::{Failure, Reason, Result, address::Address, transport::Channel};
use serde::{Deserialize, Serialize};

use super::{
    Backend, BackendFactory, BackendSpec, Capabilities, Host, Location, MachineRequest,
    MachineSource, MachineStatus, SandboxContext, StopMode, async_trait, state_write_error,
};
use crate::{Clock, Daemon, MachineSpec, with_timeout};

pub(crate) const NAME: &str = "attached";
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
const OBSERVE_TIMEOUT: Duration = Duration::from_secs(2);
/// The token is kept in this file of the sandbox's directory, because rows of the store are shown to users.
const TOKEN_FILE: &str = "token";

pub(super) struct AttachedFactory;

#[async_trait]
impl BackendFactory for AttachedFactory {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn resolve(
        &self,
        request: &MachineRequest,
        spec: MachineSpec,
        _: &str,
        _: &Host,
        _: &ProgressReporter,
    ) -> Result<MachineSpec> {
        refuse_unenforceable_settings(request)?;
        let Some(attachment) = &request.attachment else {
            return Err(Reason::Internal.because("the request names no daemon to attach"));
        };
        let address: Address = attachment.address.parse()?;
        let daemon = dial(&address, attachment.token.as_deref())
            .await
            .map_err(|failure| Failure {
                reason: Reason::Setup,
                ..failure
            })?;
        let sandbox_paths = daemon.sandbox_paths();
        let settings = AttachedBackend {
            address: address.to_string(),
        };
        Ok(MachineSpec {
            backend: BackendSpec::new(NAME, &settings)?,
            workspace: sandbox_paths.workspace,
            working_directory: sandbox_paths.workdir,
            ..spec
        })
    }

    fn load(&self, spec: &BackendSpec) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(spec.parse::<AttachedBackend>()?))
    }
}

fn refuse_unenforceable_settings(request: &MachineRequest) -> Result<()> {
    let settings = &request.settings;
    let has_idle_timeout = request.lifetimes.idle_ms.is_some_and(|idle| idle > 0);
    let unenforceable = [
        ("backend", settings.backend.is_some()),
        ("cpus", settings.cpus.is_some()),
        ("disk", settings.disk.is_some()),
        ("env", !settings.env.is_empty()),
        ("host_paths", !settings.host_paths.is_empty()),
        ("idle", has_idle_timeout),
        ("image", settings.image.is_some()),
        ("memory", settings.memory.is_some()),
        ("pids", settings.pids.is_some()),
        ("read_only_root", settings.read_only_root),
        ("shell", settings.shell.is_some()),
        ("toolchains", !settings.toolchains.is_empty()),
        ("user", settings.user.is_some()),
        ("working_directory", settings.working_directory.is_some()),
    ];
    for (key, is_set) in unenforceable {
        if is_set {
            return Err(request.refuse(
                key,
                format!("`{key}` cannot be enforced on a daemon that someone else started"),
                "use a profile without it, and set that where the daemon is started",
            ));
        }
    }
    Ok(())
}

#[derive(Deserialize, Serialize)]
struct AttachedBackend {
    address: String,
}

#[async_trait]
impl Backend for AttachedBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            stop_mode: StopMode::Unmanaged,
            external_daemon: true,
            ..Capabilities::default()
        }
    }

    async fn create(&self, sandbox: &SandboxContext, source: MachineSource<'_>) -> Result<()> {
        if let MachineSource::Attachment { token: Some(token) } = source {
            write_token(&sandbox.directory, token).map_err(state_write_error)?;
        }
        Ok(())
    }

    async fn connect(&self, sandbox: &SandboxContext) -> Result<Daemon> {
        let token = fs::read_to_string(sandbox.directory.join(TOKEN_FILE)).ok();
        if let Some(token) = &token {
            sandbox.redact(token)?;
        }
        dial(&self.address.parse()?, token.as_deref()).await
    }

    async fn observe(&self, sandbox: &SandboxContext) -> MachineStatus {
        let answer = tokio::time::timeout(OBSERVE_TIMEOUT, self.connect(sandbox)).await;
        MachineStatus {
            running: answer.ok().map(|daemon| daemon.is_ok()),
            ..MachineStatus::default()
        }
    }

    async fn stop(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    async fn remove(&self, _: &SandboxContext) -> Result<()> {
        Ok(())
    }

    fn directories_to_measure(&self, _: &SandboxContext) -> Vec<String> {
        vec![".".into()]
    }

    fn location(&self, _: &SandboxContext) -> Location {
        Location {
            address: Some(self.address.clone()),
            ..Location::default()
        }
    }
}

fn write_token(directory: &Path, token: &str) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    let mut file = fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(directory.join(TOKEN_FILE))?;
    file.write_all(token.as_bytes())?;
    file.sync_data()
}

async fn dial(address: &Address, token: Option<&str>) -> Result<Daemon> {
    let handshake = async {
        let mut channel = Channel::dial(address, true).await?;
        if let Some(token) = token {
            channel = channel.with_token(token)?;
        }
        Daemon::handshake_on(channel).await
    };
    let no_answer = || Reason::Unavailable.because(format!("{address} does not answer"));
    let daemon = with_timeout(Clock::Real, DIAL_TIMEOUT, handshake, no_answer).await;
    daemon.map_err(|failure| match failure.reason {
        Reason::Unauthorized => {
            failure.hint("attach it with the --token-file that the daemon was given")
        }
        Reason::Unavailable => {
            failure.hint("start `sandboxd --listen` there; nothing here can start it")
        }
        _ => failure,
    })
}
