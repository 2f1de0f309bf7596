//! The `attached` backend: a daemon that someone else started, and whose isolation is theirs.

use std::{fs, io::Write, os::unix::fs::OpenOptionsExt, time::Duration};

use sandboxd_proto::{
    Failure, Reason, Result, address::Address, controller::Attachment, transport::Channel,
};

use super::{
    Backend, Daemon, Sandbox, Spec, facts::Observed, lifecycle::unwritable, wanted::SandboxRequest,
};

const ANSWER: Duration = Duration::from_secs(10);

pub(super) async fn settle(
    wanted: &SandboxRequest,
    spec: Spec,
    attachment: &Attachment,
) -> Result<Spec> {
    let settings = &wanted.settings;
    let theirs = [
        ("backend", settings.backend.is_some()),
        ("cpus", settings.cpus.is_some()),
        ("env", !settings.env.is_empty()),
        ("host_paths", !settings.host_paths.is_empty()),
        (
            "idle",
            wanted.lifetimes.idle_ms.is_some_and(|idle| idle > 0),
        ),
        ("image", settings.image.is_some()),
        ("memory", settings.memory.is_some()),
        ("pids", settings.pids.is_some()),
        ("read_only_root", settings.read_only_root),
        ("shell", settings.shell.is_some()),
        ("toolchains", !settings.toolchains.is_empty()),
        ("user", settings.user.is_some()),
        ("working_directory", settings.working_directory.is_some()),
    ];
    if let Some((key, _)) = theirs.into_iter().find(|(_, is_set)| *is_set) {
        let problem = format!("`{key}` cannot be enforced on a daemon that someone else started");
        return Err(wanted.refuse(
            key,
            problem,
            "use a profile without it, and set that where the daemon is started",
        ));
    }
    let address: Address = attachment.address.parse()?;
    let places = dial(&address, attachment.token.as_deref())
        .await
        .map_err(|failure| Failure {
            reason: Reason::Setup,
            ..failure
        })?
        .places();
    Ok(Spec {
        backend: Backend::Attached {
            address: address.to_string(),
        },
        workspace: places.workspace,
        working_directory: places.workdir,
        ..spec
    })
}

/// The token stays out of the store, whose rows are shown.
pub(super) fn create(sandbox: &Sandbox, token: Option<&str>) -> Result<()> {
    let keep = |token: &str| {
        fs::create_dir_all(&sandbox.folder)?;
        let mut file = fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(sandbox.folder.join("token"))?;
        file.write_all(token.as_bytes())
            .and_then(|()| file.sync_data())
    };
    token.into_iter().try_for_each(keep).map_err(unwritable)
}

pub(super) async fn connect(sandbox: &Sandbox, address: &str) -> Result<Daemon> {
    let token = fs::read_to_string(sandbox.folder.join("token")).ok();
    token
        .iter()
        .try_for_each(|token| sandbox.recorder.secrets.watch_for(token))?;
    dial(&address.parse()?, token.as_deref()).await
}

pub(super) async fn observe(sandbox: &Sandbox, address: &str) -> Observed {
    let answer = tokio::time::timeout(Duration::from_secs(2), connect(sandbox, address)).await;
    Observed {
        running: answer.ok().map(|daemon| daemon.is_ok()),
        ..Default::default()
    }
}

async fn dial(address: &Address, token: Option<&str>) -> Result<Daemon> {
    let greet = async {
        Daemon::greet_on(
            token
                .into_iter()
                .try_fold(Channel::dial(address, true).await?, Channel::with_token)?,
        )
        .await
    };
    let silent = || Reason::Unavailable.because(format!("{address} does not answer"));
    tokio::time::timeout(ANSWER, greet)
        .await
        .unwrap_or_else(|_| Err(silent()))
        .map_err(|failure| match failure.reason {
            Reason::Unauthorized => {
                failure.hint("attach it with the --token-file that the daemon was given")
            }
            Reason::Unavailable => {
                failure.hint("start `sandboxd --listen` there; nothing here can start it")
            }
            _ => failure,
        })
}
